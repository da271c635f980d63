"""Converts between a model's own state dict and the engine's parameters. Buffers are always rank 0's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.runtime.buffers import overwrite


def share_buffers(model: nn.Module, mesh: Mesh) -> None:
    """Gives every rank rank 0's buffers. Collective."""
    for name, buffer in model.named_buffers():
        overwrite(buffer, _from_rank_0(name, buffer, mesh).to(buffer.device))


def whole_state(entries: Mapping[str, Any], values: Mapping[nn.Parameter, Tensor], mesh: Mesh) -> dict[str, Any]:
    """Returns the state dict `entries`, with its parameters replaced by `values`. Collective."""
    state = {}
    for name, entry in entries.items():
        if isinstance(entry, nn.Parameter):
            state[name] = values.get(entry)
        else:
            state[name] = _from_rank_0(name, entry, mesh) if isinstance(entry, Tensor) else entry
    return state


def split_state(
    entries: Mapping[str, Any], shapes: Mapping[Any, torch.Size], state: Mapping[str, Any]
) -> tuple[dict[nn.Parameter, Tensor], dict[str, Any]]:
    """Returns the parameters' values in `state`, and the rest of it. One name is enough for a tied parameter.

    `shapes` are the parameters' whole ones.
    """
    if unknown := [name for name in state if name not in entries]:
        raise UsageError(f"the state has {len(unknown)} keys that the model lacks, such as {unknown[0]}")
    values, rest = {}, {}
    for name, value in state.items():
        entry = entries[name]
        shape = shapes.get(entry, entry.shape) if isinstance(entry, Tensor) else ()
        if isinstance(entry, Tensor) and (not isinstance(value, Tensor) or value.shape != shape):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise UsageError(f"{name} should have shape {tuple(shape)}, but the state holds {found}")
        if isinstance(entry, nn.Parameter):
            values[entry] = value
        else:
            rest[name] = value
    absent = [(name, entry) for name, entry in entries.items() if name not in state]
    if missing := [name for name, entry in absent if not (isinstance(entry, nn.Parameter) and entry in values)]:
        raise UsageError(f"the state lacks {len(missing)} of the model's keys, such as {missing[0]}")
    return values, rest


def _from_rank_0(name: str, tensor: Tensor, mesh: Mesh) -> Tensor:
    copy = tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
    mesh.host.broadcast(copy, 0, what=f"broadcast of {name}").wait()
    return copy.to_sparse(layout=tensor.layout) if tensor.layout != torch.strided else copy
