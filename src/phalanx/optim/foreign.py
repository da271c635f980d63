"""Recognises bitsandbytes' optimizers, without importing it."""

from typing import Any

from phalanx.errors import UsageError


def is_bitsandbytes_adam(optimizer: Any) -> bool:
    """Whether it is one of the Adam classes. Their weight decay is always AdamW's."""
    if not _is_bitsandbytes(optimizer) or getattr(optimizer, "optimizer_name", None) != "adam":
        return False
    return not (optimizer.args.max_unorm or optimizer.args.skip_zeros)


def is_8bit_adam(optimizer: Any) -> bool:
    return is_bitsandbytes_adam(optimizer) and optimizer.args.optim_bits == 8


def check_bitsandbytes(optimizer: Any, *, is_fused: bool, in_parts: bool) -> None:
    """Refuses what would not follow the script. If it `is_fused`, the engine's Adam takes its place."""
    if not _is_bitsandbytes(optimizer):
        return
    name, overridden = f"bitsandbytes' {type(optimizer).__name__}", _overridden_settings(optimizer)
    if is_8bit_adam(optimizer) and not is_fused and (in_parts or overridden):
        raise UsageError(
            f"{name} cannot keep its own 8-bit state in this engine; set optimizer_state: int8, and the engine's "
            "8-bit AdamW runs with its settings"
        )
    if lost := overridden - ({"optim_bits"} if is_fused else set()):
        raise UsageError(
            f"{name} finds GlobalOptimManager's overrides of {', '.join(sorted(lost))} by a parameter's identity, "
            "which the engine's master weights do not share; use parameter groups"
        )
    if is_fused and any(optimizer.state.values()):
        raise UsageError(f"{name} has already stepped, and optimizer_state cannot take over its state; make a new one")


def _is_bitsandbytes(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes.")


def _overridden_settings(optimizer: Any) -> set[str]:
    manager, ours = optimizer.mng, {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    overrides = [(id(getattr(module, name)), config) for module, name, config in manager.module_weight_config_triple]
    return {key for identity, config in (*overrides, *manager.pid2config.items()) if identity in ours for key in config}
