"""`deepspeed.zero`: building a model that is too large for one rank, and working on whole parameters under ZeRO-3."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from phalanx.compat.deepspeed import comm
from phalanx.compat.deepspeed.sharded import ZeroParamStatus, engine_of, mark_as_sharded
from phalanx.compat.deepspeed_config import ZERO, read_json
from phalanx.config import Config
from phalanx.distributed.world import join_with_a_group
from phalanx.errors import UsageError
from phalanx.model.spilling import Spill

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]

_CALL = "zero.GatheredParameters"
_PLACEMENT_OPTIONS = {"mem_efficient_linear", "remote_device", "pin_memory", "param_swapper"}  # they change no result


@contextmanager
def Init(
    module: nn.Module | None = None,
    *,
    config_dict_or_path: Mapping[str, Any] | str | PathLike[str] | None = None,
    config: Mapping[str, Any] | str | PathLike[str] | None = None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    data_parallel_group: Any = None,
    **options: Any,
) -> Iterator[None]:
    """Builds the block's modules with their usual values, in files where host memory would not suffice.

    `initialize` then gives each rank its shard of rank 0's values. `dtype` is left to the config's precision.
    """
    if not enabled:
        yield
        return
    if refused := [name for name, value in options.items() if value is not None and name not in _PLACEMENT_OPTIONS]:
        raise UsageError(f"zero.Init({refused[0]}=...) is not supported; remove it, and configure the engine instead")
    world = join_with_a_group(Config().timeout)
    if data_parallel_group is not None and comm.get_world_size(data_parallel_group) != world.size:
        raise UsageError(
            "zero.Init(data_parallel_group=...) must hold all ranks; for copies of the shards, use replicas"
        )
    spill = Spill(_nvme_path(config_dict_or_path or config), world.local_size)
    marking = register_module_parameter_registration_hook(lambda _, __, parameter: mark_as_sharded([parameter]))
    with marking, spill.new_parameters():
        yield


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Makes sharded parameters whole inside the block, and keeps what `modifier_rank` writes to them. Collective."""
    given = [params] if params is None or isinstance(params, Tensor) else params
    parameters: list[Any] = list(dict.fromkeys(each for each in given if hasattr(each, "ds_id"))) if enabled else []
    parameters = [each for each in parameters if each.ds_status is not ZeroParamStatus.AVAILABLE]  # by an outer block
    owners = [engine_of(parameter) for parameter in parameters]
    with ExitStack() as undo:
        for owner in dict.fromkeys(filter(None, owners)):
            own = [parameter for parameter, its in zip(parameters, owners, strict=True) if its is owner]
            undo.enter_context(owner.gathered(own, modifier_rank, _CALL))
        yield
    if modifier_rank is not None:
        for parameter in (parameter for parameter, owner in zip(parameters, owners, strict=True) if owner is None):
            comm.broadcast(parameter.data, modifier_rank)  # before `initialize`, every rank has it whole


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Has no effect, since the engine gathers a parameter wherever it is read."""


def _nvme_path(config: Mapping[str, Any] | str | PathLike[str] | None) -> str | None:
    zero = (read_json(config) if isinstance(config, str | PathLike) else config or {}).get(ZERO)
    offload = zero.get("offload_param") if isinstance(zero, Mapping) else None
    return offload.get("nvme_path") if isinstance(offload, Mapping) and offload.get("device") == "nvme" else None
