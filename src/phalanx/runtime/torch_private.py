"""The private functions and classes of torch that Phalanx uses. Other modules import them from here.

`tests/test_private_api.py` names any that a new release has moved, and lists the private attributes that we read on
the objects of torch and transformers.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DisableTorchFunctionSubclass as DisableTorchFunctionSubclass
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as temporarily_clear_interpreter_stack
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._mode_utils import no_dispatch as no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Base classes of layers
BatchNormBase = _BatchNorm
NormBase = _NormBase
ConvBase = _ConvNd

# Modes and tensor subclasses
current_function_mode = _get_current_function_mode
function_mode_stack = _get_current_function_mode_stack
pop_mode_temporarily = _pop_mode_temporarily
never_compiled = torch._disable_dynamo  # like `torch.compiler.disable`, but it imports the compiler only when called
pop_function_mode: Any = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
current_dispatch_mode = _get_current_dispatch_mode
disable_dispatch_modes = _disable_current_modes
function_stack_depth = torch._C._len_torch_function_stack
dispatch_stack_depth = torch._C._len_torch_dispatch_stack
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass

# Autograd and function transforms
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
is_legacy_batched_tensor = torch._C._functorch.is_legacy_batchedtensor
top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
preserve_version_counter = torch.autograd._unsafe_preserve_version_counter

# Storage
swap_tensor_impl = torch._C._swap_tensor_impl
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
storage_use_count = torch._C._storage_Use_Count
throw_on_mutable_data_ptr = torch._C._set_throw_on_mutable_data_ptr
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

# Operators
assert_async = torch._assert_async
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
grouped_mm = torch._grouped_mm

global_optimizer_pre_hooks = _global_optimizer_pre_hooks

# The two parts of `torch.optim.Muon` that depend on a whole matrix
newton_schulz = _zeropower_via_newtonschulz
muon_learning_rate = _adjust_lr


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_accumulate(node: Any) -> bool:
    """Whether the running backward adds to this leaf's `.grad`, which `autograd.grad` does not."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # the leaf is an input of `autograd.grad`
        return False


def is_in_custom_function() -> bool:
    """Whether the `forward` of a custom autograd function is running. Unlike `no_grad`, it turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_python_dispatch(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def init_amx() -> bool:
    return torch.cpu._init_amx()


# The compiler, whose import takes seconds


def maybe_mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def guarding_module_hooks() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)


def default_inductor_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def assuming_all_nonzero() -> AbstractContextManager[Any]:
    """Lets `nonzero` run on the meta device, as if no element were zero."""
    from torch.fx.experimental._config import patch  # type: ignore[attr-defined]

    return patch(meta_nonzero_assume_all_nonzero=True)
