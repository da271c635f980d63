"""A step of `phalanx train`, and of its peers on the very same packed sequences, with the model's own layers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from contenders import RANKS, RESHARDING, SMALL_BUCKETS, Step, Workload, compiled_fsdp, deepspeed_zero, fsdp
from torch import nn

from phalanx.data.loader import Loader
from phalanx.finetune.config import read_job
from phalanx.finetune.data.batches import Batches
from phalanx.finetune.data.packing import IGNORED, collate, pack
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.history import new_history
from phalanx.finetune.preparation import prepare, read_inputs
from phalanx.finetune.steps import take_steps

FOLDER = "PHALANX_BENCHMARK_JOB"  # the variable that names the folder of job.yaml and batches.pt


@dataclass(frozen=True)
class JobWorkload(Workload):
    def model(self) -> nn.Module:
        model = super().model()
        model.register_forward_pre_hook(lambda _, args, __: ((), args[0]), with_kwargs=True)
        return model

    def batch(self, step: int, rank: int) -> Any:
        return torch.load(Path(os.environ[FOLDER], "batches.pt"), mmap=True)[step][rank]


# At a learning rate of 1e-4 this model is chaotic: in plain PyTorch, one other rounding moves the sixth loss by 1%.
WORKLOADS = {"job": JobWorkload("HuggingFaceTB/SmolLM2-135M-Instruct", length=512, rows=1, rounds=8, lr=1e-5, heat=3)}


def write_batches(folder: Path, steps: int, ranks: int = RANKS) -> str:
    """Saves the batches that the job takes, and describes what they hold."""
    inputs = read_inputs(job := read_job(str(folder / "job.yaml"), []), JobGroup())
    rows = pack(inputs.corpus.train, inputs.length, keep_order=False)
    meshes: Any = [SimpleNamespace(data_size=ranks, share=rank) for rank in range(ranks)]
    loaders = [Loader(rows, job.batch_size, True, job.seed, mesh, {"collate_fn": list}) for mesh in meshes]
    batches, taken, trained = [], [], 0
    for shares in islice(zip(*loaders, strict=True), steps):
        collated = [collate(share, packed=True) for share in shares]
        count = sum(int((target["labels"] != IGNORED).sum()) for _, target in collated)
        batches.append([(given, (target["labels"], count / ranks)) for given, target in collated])
        taken, trained = [*taken, *chain(*shares)], trained + count
    torch.save(batches, folder / "batches.pt")
    documents, tokens = sum(map(len, taken)), sum(map(len, chain(*taken)))
    row = f"{documents / len(taken):.1f} documents and {tokens / len(taken):.0f} tokens a sequence"
    return f"{row}, {trained / tokens:.0%} trained"


def ours(_: Any, __: Workload, *, transport: str) -> Step:
    """The job's own preparation and loop. Only its files and its guard are left out."""
    job, group = read_job(f"{os.environ[FOLDER]}/job.yaml", [f"engine.transport={transport}"]), JobGroup()
    run = prepare(read_inputs(job, group), group)
    assert run.engine.transport == (transport if group.size > 1 else "solo")

    def losses() -> Any:
        with run.loss_fn.installed():
            for metrics in take_steps(run, new_history(run, group.size), Batches(run), group, bool):
                yield metrics["loss"]

    each = losses()
    return lambda *_: next(each)


_DEEPSPEED = partial(deepspeed_zero, **SMALL_BUCKETS)
CONTENDERS: dict[str, dict[str, Callable[[nn.Module, Workload], Step]]] = {
    "phalanx train": {"on shm": partial(ours, transport="shm"), "on Gloo": partial(ours, transport="torch")},
    "FSDP2 or DeepSpeed": {
        "FSDP2, compiled, loss in 2 chunks": partial(compiled_fsdp, chunks=2),
        "FSDP2, compiled, loss in 4 chunks, resharding": partial(compiled_fsdp, chunks=4, reshard=True),
        "FSDP2, resharding": partial(fsdp, blocks_a_group=1),
        "FSDP2, not resharding": partial(fsdp, blocks_a_group=1, reshard=False),
        "DeepSpeed ZeRO-1": partial(_DEEPSPEED, stage=1, torch_adam=True),
        "DeepSpeed ZeRO-2": partial(_DEEPSPEED, stage=2, torch_adam=True),
        "DeepSpeed ZeRO-2, its own Adam": partial(_DEEPSPEED, stage=2, torch_adam=False),
        "DeepSpeed ZeRO-3, resharding": partial(_DEEPSPEED, torch_adam=False, **RESHARDING),
    },
}
