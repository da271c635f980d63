"""Runs a task's probes on rank 0, against weights that are sharded over all ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from typing import Any

import torch
from torch import nn

from phalanx.engine import Engine, EngineInternals
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.isolation_probe import choose_isolation
from phalanx.finetune.tasks.interface import ProbeResults, ReadFp32, Task
from phalanx.model.packing import Isolation, isolate_documents
from phalanx.parallel.head import LogitTransform


def probe_model(
    task: Task, model: Any, engine: Engine, group: JobGroup, *, length: int, pack: bool, longest: int | None = None
) -> ProbeResults:
    """Returns the results on every rank, and warns of each short cut that the model rules out. Collective.

    A sequence has up to `length` tokens, and a document up to `longest`. If the results allow packing, the model's
    layers keep packed documents apart from here on.
    """

    def probe() -> list[Any] | None:
        with EngineInternals(engine).unwrapped(), _serving_weights(engine, group) as read_fp32, ExitStack() as undo:
            if not group.is_main:
                return None
            isolation = None
            if pack:
                whole_sequences = not engine.config.tensor.sequence_parallel
                isolation = choose_isolation(model, read_fp32, length, longest or length, in_blocks=whole_sequences)
            if isolation:
                isolate_documents(model, isolation, undo)
            found = task.probe(model, length, read_fp32, pack=bool(isolation), on_gpu=engine.device.type == "cuda")
            return [found.transform and astuple(found.transform), isolation, *found[1:]]

    results = group.exchange(group.run_on_all("probing the model", probe), "the probes' results")
    transform, isolation, packed, *others = results[0]
    if packed:
        isolate_documents(model, Isolation(*isolation), ExitStack())  # the model ends with the job
    name = type(model).__name__
    if not transform:
        group.log(f"warning: the head of {name} cannot be chunked, so each step holds all its logits")
    if packed != pack:
        group.log(f"warning: {name} does not isolate packed documents, so each gets a sequence of its own")
    return ProbeResults(LogitTransform(*transform) if transform else None, packed, *others)


@contextmanager
def _serving_weights(engine: Engine, group: JobGroup) -> Iterator[ReadFp32]:
    """Lets rank 0 read every parameter inside the block. The other ranks serve it as they leave the block."""
    if not engine.config.splits_model and engine.config.context.size == 1:  # whose ranks must predict alike
        try:
            yield torch.Tensor.float
        finally:  # the others serve while they wait in an engine call, and its forward frees what was all-gathered
            engine.predict({"input_ids": torch.zeros(int(group.is_main), 2, dtype=torch.long), "use_cache": False})
        return
    parameters, internals = list(engine.model.parameters()), EngineInternals(engine)
    indices = {parameter: index for index, parameter in enumerate(parameters)}

    def fetch(parameter: nn.Parameter | None) -> Any:
        index = group.exchange(indices.get(parameter), "the probes' next parameter")[0]  # type: ignore[arg-type]
        return None if index is None else internals.gather(parameters[index]).to(engine.device, torch.float32)

    try:
        yield fetch
    finally:
        while fetch(None) is not None:
            pass
