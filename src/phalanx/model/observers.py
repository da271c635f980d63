"""Tells whether other code would notice if a module's call were skipped, or were made ahead of time."""

from torch import nn
from torch.nn.modules import module as torch_modules

from phalanx.model.patching import has_own_forward

_GLOBAL_HOOKS = [
    getattr(torch_modules, f"_global_{kind}_hooks") for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


def is_unobserved(module: nn.Module) -> bool:
    """Whether it has no hook and no replaced `forward`.

    The watchdog's global hook does not count. It comes and goes, and a recomputation must take the first run's path.
    """
    if module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks:
        return False
    for hooks in filter(None, _GLOBAL_HOOKS):
        if not all(str(getattr(hook, "__module__", "")).startswith("phalanx.") for hook in list(hooks.values())):
            return False
    return not has_own_forward(module)
