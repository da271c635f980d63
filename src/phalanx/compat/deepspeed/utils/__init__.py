"""`deepspeed.utils`: logging, a repeating loader, and access to the master weights."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from phalanx.compat.deepspeed import comm
from phalanx.compat.deepspeed.sharded import engine_of
from phalanx.compat.deepspeed.utils import zero_to_fp32
from phalanx.errors import UsageError

__all__ = [
    "RepeatingLoader",
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "set_z3_leaf_modules",
    "zero_to_fp32",
]

logger = logging.getLogger("DeepSpeed")
if not logger.handlers:  # scripts expect it to print without being configured
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on these ranks, or on all if they are [-1]."""
    rank = comm.get_rank() if comm.is_initialized() else None
    if rank is None or rank in (ranks or ()) or -1 in (ranks or ()):
        logger.log(level, "[Rank %s] %s", -1 if rank is None else rank, message)


class RepeatingLoader:
    """Starts a loader again whenever it has run out."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor | None:
    """Returns the whole master weights, or None for a parameter that no engine holds. Collective."""
    owner = engine_of(param)
    return owner.lender.master(param, "safe_get_full_fp32_param()").to(param.device).float() if owner else None


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    """Sets the master weights to rank 0's value. Collective."""
    if not (owner := engine_of(param)):
        raise UsageError("safe_set_full_fp32_param needs a parameter of an engine; before initialize, copy into it")
    owner.require_none_gathered("safe_set_full_fp32_param()")
    owner.lender.set_masters({param: value}, "safe_set_full_fp32_param()")


def safe_get_full_grad(param: nn.Parameter) -> NoReturn:
    raise UsageError(
        "safe_get_full_grad is not supported, since gradients are complete only inside step(); read "
        "get_global_grad_norm() after it, or watch a rank's own gradient with param.register_hook"
    )


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> NoReturn:
    raise UsageError("safe_get_full_optimizer_state is not supported; a checkpoint holds that state, as safetensors")


def set_z3_leaf_modules(model: nn.Module, leaf_module_classes: Sequence[type | str], **options: Any) -> list[nn.Module]:
    """Returns the modules of these classes. It has no effect, since ranks may use different parts of any module."""
    return [module for module in model.modules() if {type(module), type(module).__name__} & set(leaf_module_classes)]
