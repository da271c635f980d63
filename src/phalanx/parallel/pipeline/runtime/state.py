"""Merges the parts of a model's state that the ranks of a pipeline each hold."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed import Group, all_or_none
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError, failing_as
from phalanx.parallel.pipeline.replay.pickling import dump, load
from phalanx.parallel.pipeline.runtime.driver import PipelineRuntime
from phalanx.parallel.zero import ParamRegistry
from phalanx.runtime.buffers import overwrite


def merge_across_stages(
    pipeline_runtime: PipelineRuntime | None, mesh: Mesh, own: Mapping[str, Any], what: str
) -> dict[str, Any]:
    """Returns the union of the mappings of this rank's pipeline; for an idle rank, of rank 0's. Collective."""
    if pipeline_runtime is None:
        return dict(own)
    with all_or_none(mesh.host, f"the {what}"), failing_as(UsageError, f"the {what} failed"):
        ours = _packed(dict(own))
    parts = [_broadcast(mesh.headers, ours, source, what) for source in range(mesh.headers.size)]
    if mesh.has_idle_ranks:
        first = [_broadcast(mesh.host, parts[place % len(parts)], 0, what) for place in range(mesh.pipeline_size)]
        parts = first if mesh.idle else parts
    return {name: value for mapping in map(_unpacked, parts) for name, value in mapping.items()} | dict(own)


def share_stage_buffers(pipeline_runtime: PipelineRuntime | None, mesh: Mesh, registry: ParamRegistry) -> None:
    """Gives every rank the buffers and extra state of all stages, since only their own updates them. Collective."""
    if pipeline_runtime is None:
        return
    model, plan = registry.model, pipeline_runtime.plan
    numbered = reversed(list(enumerate(plan.split.stages)))
    stages = {inner: number for number, stage in numbered for module in stage.modules for inner in module.modules()}
    by_name = {name: stages.get(module, 0) for name, module in model.named_modules(remove_duplicate=False)}
    writers, entries = pipeline_runtime.dataflow.writers, registry.state_entries()
    stored, buffers = set(map(id, entries.values())), set(map(id, model.buffers()))

    def is_ours(name: str) -> bool:
        stage = writers.get(name, by_name.get(name.rpartition(".")[0], 0))
        return not mesh.idle and plan.ranks[stage] == mesh.pipeline.rank

    own = {name: b.detach() for name, b in model.named_buffers() if id(b) in stored or name in writers}
    own |= {name: e for name, e in entries.items() if not isinstance(e, nn.Parameter) and id(e) not in buffers}
    own = {name: value for name, value in own.items() if is_ours(name)}
    extra = {}
    for name, value in merge_across_stages(pipeline_runtime, mesh, own, "exchange of buffers and extra state").items():
        path, _, key = name.rpartition(".")
        if name in own:
            continue
        if path in by_name and key in (table := model.get_submodule(path)._buffers):
            if (buffer := table[key]) is None:  # a forward pass made it
                table[key] = value.to(mesh.device)
            else:
                overwrite(buffer, value.to(mesh.device))
        else:
            extra[name] = value
    if extra:
        model.load_state_dict(extra, strict=False)


def _packed(value: Any) -> Tensor:
    tensors: list[Tensor] = []

    def number(tensor: Tensor) -> int:
        tensors.append(tensor.detach())
        return len(tensors) - 1

    outline = torch.frombuffer(bytearray(dump(value, number)), dtype=torch.uint8)
    torch.save([outline, tensors], buffer := io.BytesIO())
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _unpacked(data: Tensor) -> Any:
    outline, tensors = torch.load(io.BytesIO(data.numpy().data), "cpu", weights_only=True)
    return load(outline.numpy().tobytes(), tensors.__getitem__)


def _broadcast(group: Group, data: Tensor, source: int, what: str) -> Tensor:
    length = torch.tensor([len(data)])
    group.broadcast(length, source, what=what).wait()
    data = data if group.rank == source else torch.empty(int(length), dtype=torch.uint8)
    group.broadcast(data, source, what=what).wait()
    return data
