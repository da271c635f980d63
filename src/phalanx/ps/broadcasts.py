"""Broadcasts one worker's values to all. They are sent as bytes, so any dtype arrives exactly."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from phalanx.distributed import serialization
from phalanx.errors import UsageError
from phalanx.ps.ops import current_session
from phalanx.ps.values import require_dense


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Any], root_rank: int, prefix: str = "Parameter."
) -> None:
    """Broadcasts tensors in place. `params` is a state dict, or holds (name, tensor) pairs or tensors."""
    session = current_session()
    if root_rank not in range(session.info.workers):
        raise UsageError(f"root_rank should be a worker's, from 0 to {session.info.workers - 1}, not {root_rank!r}")
    if not isinstance(params, Iterable):
        raise UsageError(f"broadcast_parameters needs a state dict or named tensors, not {type(params).__name__}")
    items = params.items() if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (index, item) for index, item in enumerate(items)]
    for name, tensor in named:
        require_dense(tensor, f"the broadcast of {name!r}")
    is_absent, suffix = session.info.rank != root_rank, f" from rank {root_rank}"
    started = [
        session.submit(tensor, f"{prefix}{name}", "broadcast", in_place=True, is_absent=is_absent, suffix=suffix)
        for name, tensor in named
    ]
    for pending in started:
        pending.result()


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Returns the root's object. It is sent as a pickle that may name any class, and so can run code."""
    is_root = current_session().info.rank == root_rank
    data = _broadcast_bytes(cloudpickle.dumps(obj) if is_root else b"", root_rank, name or "")
    return obj if is_root else cloudpickle.loads(data)


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, prefix: str = "Parameter.") -> None:
    """Broadcasts the optimizer's state and hyperparameters, even if only the root has any state yet."""
    is_root = current_session().info.rank == root_rank
    tensors: list[Tensor] = []

    def describe(tensor: Tensor) -> Any:
        tensors.append(tensor)
        return tuple(tensor.shape), tensor.dtype

    def build(description: Any) -> Tensor:
        tensors.append(torch.empty(description[0], dtype=description[1], device="cpu"))
        return tensors[-1]

    try:
        pickled = serialization.dumps(optimizer.state_dict(), describe) if is_root else b""
        data = _broadcast_bytes(pickled, root_rank, f"{prefix}optimizer")
        state = {} if is_root else serialization.loads(data, build)
    except pickle.PickleError as error:
        raise UsageError(f"the optimizer's state cannot be broadcast: {error}") from None
    broadcast_parameters(tensors, root_rank, f"{prefix}optimizer.")
    if not is_root:
        for ours, theirs in zip(optimizer.param_groups, state["param_groups"], strict=False):
            for key, value in theirs.items():
                if isinstance(value, Tensor) and isinstance(ours.get(key), Tensor):  # such as a learning rate on a GPU
                    theirs[key] = value.to(ours[key].device)
        optimizer.load_state_dict(state)
        _restore_types(optimizer, state["state"])


def _broadcast_bytes(ours: bytes, root_rank: int, name: str) -> bytearray:
    length, prefix = torch.tensor(len(ours), device="cpu"), f"Object.{name}."
    broadcast_parameters({"length": length}, root_rank, prefix)
    data = bytearray(ours or int(length))
    broadcast_parameters({"bytes": torch.frombuffer(data, dtype=torch.uint8)}, root_rank, prefix)
    return data


def _restore_types(optimizer: Optimizer, states: Mapping[Any, Any]) -> None:
    """Undoes `load_state_dict`'s cast to the parameter's dtype. The root loads nothing, and would step differently."""
    for index, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"]):
        for key, value in states.get(index, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(key)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)
