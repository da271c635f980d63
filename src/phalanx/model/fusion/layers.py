"""Finds the layers that a kernel can serve, and wraps them.

A class of transformers' is an RMSNorm or a SwiGLU MLP if its `forward`, given an object with nothing but that layer's
parts, returns what the plain formula does. So no list of models is kept, and one that changes is no longer recognised.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from phalanx.model.fusion.attention import AttentionBackend, DocumentMask, causal_attention
from phalanx.model.fusion.dispatch import has_kernels, trial_values
from phalanx.model.fusion.matmul import has_large_gradient, is_faster_than_torchs, linear, traced_linear
from phalanx.model.fusion.overrides import with_globals
from phalanx.model.fusion.projections import GATE_UP, QKV, Projections, find_projections
from phalanx.model.fusion.residual import NORMS, as_pre_norm_block
from phalanx.model.fusion.rotary import plain_rotate, rotate
from phalanx.model.fusion.rowwise import packed_swiglu, plain_rms_norm, plain_swiglu, rms_norm, swiglu
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.observers import is_unobserved
from phalanx.model.patching import Order, untraced, wrap_method
from phalanx.runtime.native import KERNEL_TYPES
from phalanx.runtime.torch_private import function_mode_stack, is_any_autocast_enabled

_ATTENTION_NAMES = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
_OWN_MODES = ("phalanx.", "torch.utils._device")
_ROTARY = "apply_rotary_pos_emb"


def fuse_layers(
    model: nn.Module, undo: ExitStack, *, on_gpu: bool, linear_layers: bool = False, sinks: bool = False
) -> "Fusion | None":
    """Wraps the layers that have a kernel. It skips a replaced `forward`, and a model that the script compiled.

    `linear_layers` get our bf16 matmul. With `sinks`, large ones write their weights' gradients straight to ZeRO,
    and those that read the same input share their matmuls.
    """
    if any(module._compiled_call_impl or type(module).__name__ == "OptimizedModule" for module in model.modules()):
        return None
    has_layer_kernels = on_gpu or has_kernels()
    linear_layers &= not on_gpu and is_faster_than_torchs()
    fusion = Fusion(AttentionBackend(model))

    def wrap(module: nn.Module, fused: Callable[..., Any], *first: Any, in_graph: Any = untraced) -> None:
        wrapper = partial(fusion.choose, module, partial(fused, *first))
        wrap_method(module, "forward", wrapper, undo, Order.KERNEL, role="shortcut", in_graph=in_graph)

    def join(module: nn.Module, projections: Projections | None) -> None:
        if projections:
            joined.update({layer: partial(projections.call, index) for index, layer in enumerate(projections.layers)})
            wrap_method(module, "forward", projections.around, undo, Order.KERNEL, role="optional", in_graph=untraced)

    joined: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in (module for module in model.modules() if "forward" not in vars(module)):
        forward = inspect.getattr_static(type(module), "forward")
        kind = _kind(forward)
        if forward is nn.Linear.forward and type(weight := module._parameters.get("weight")) is nn.Parameter:
            fused = partial(_linear, module)
            fused = partial(joined[module], fused) if module in joined else fused
            if linear_layers:
                wrap(module, fused, in_graph=lambda own: MethodType(traced_linear, own.__self__))
            elif module in joined or (sinks and has_large_gradient(weight)):
                wrap(module, fused)
        elif kind == "attention":
            if has_layer_kernels and (with_fused_rotary := _fuse_rotary(forward)):
                wrap(module, with_fused_rotary)
            if module not in fusion.attention.layers and not on_gpu:  # torch's GPU kernels skip masked tiles already
                wrap(module, _redirect_sdpa)
            join(module, find_projections(module, QKV) if sinks else None)
        elif kind == "rms_norm" and has_layer_kernels:
            wrap(module, _rms_norm, module)
        elif kind == "swiglu" and has_layer_kernels:
            gate_up = find_projections(module, GATE_UP) if sinks else None
            wrap(module, _swiglu, module, gate_up)
            join(module, gate_up)
        elif has_layer_kernels and (block := as_pre_norm_block(forward)):
            norms = {type(getattr(module, name, None)) for name in NORMS}
            if len(norms) == 1 and _kind(norm_forward := getattr(norms.pop(), "forward", None)) == "rms_norm":
                wrap(module, block.run, module, norm_forward)
    fusion.attention.attach(fusion.wants_attention, undo)
    return fusion


class Fusion:
    """Chooses between the kernels and the model's own code. `predict` runs the latter, to match an exported model."""

    def __init__(self, attention: AttentionBackend) -> None:
        self.attention, self._is_validating = attention, False
        # A script's mode may change the calls that a kernel would hide. It stays set, since a recomputed forward must
        # save what the first did, and runs outside the mode.
        self._saw_foreign_mode = False

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Validation uses our attention too, since a dense mask could take more memory than training does."""
        self._is_validating = True
        try:
            yield
        finally:
            self._is_validating = False

    def wants_attention(self, model: nn.Module) -> bool:
        is_wanted = model.training or torch.is_grad_enabled() or self._is_validating
        return is_wanted and self._may_fuse() and not is_any_autocast_enabled()

    def choose(self, module: nn.Module, fused: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (module.training or torch.is_grad_enabled()) and self._may_fuse():
            return fused(forward, *args, **kwargs)
        return forward(*args, **kwargs)

    def _may_fuse(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        modules = (type(mode).__module__ for mode in function_mode_stack())
        self._saw_foreign_mode |= not all(home.startswith(_OWN_MODES) for home in modules)
        return not self._saw_foreign_mode


@cache
def _kind(forward: Callable[..., Tensor]) -> str | None:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code and _ATTENTION_NAMES.intersection(code.co_names):
        return "attention"
    is_transformers = code and code.co_argcount == 2 and str(forward.__module__).startswith("transformers.models.")
    return _kind_by_trial(forward) if is_transformers else None


def _kind_by_trial(forward: Callable[..., Tensor]) -> str | None:
    hidden, weight = trial_values(2, 3, 8), trial_values(8)
    norm = SimpleNamespace(weight=weight, variance_epsilon=0.25)
    mlp = SimpleNamespace(gate_proj=weight.mul, up_proj=weight.add, down_proj=weight.sub, act_fn=functional.silu)
    trials = {
        "rms_norm": (norm, plain_rms_norm(hidden, weight, 0.25)),
        "swiglu": (mlp, weight - plain_swiglu(weight * hidden, weight + hidden)),
    }
    for kind, (parts, expected) in trials.items():
        with suppress(Exception):  # it needs more than these parts
            if torch.equal(forward(parts, hidden), expected):
                return kind
    return None


@cache
def _is_half_rotation(function: Any) -> bool:
    """Whether a model's rotary function rotates the two halves of each whole head into each other."""
    heads, angles = (trial_values(2, 4, 3, 8), trial_values(2, 2, 3, 8)), trial_values(2, 2, 3, 8).unbind()
    with suppress(Exception):  # it takes other arguments
        pairs = zip(function(*heads, *angles), heads, strict=True)
        return all(torch.equal(rotated, plain_rotate(given, *angles)) for rotated, given in pairs)
    return False


def _fuse_rotary(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns a wrapper for an attention class's `forward` that runs a copy of it which calls the rotary kernel.

    transformers calls its rotary function by a global name, which all models of the family share. So only the copy's
    own globals name the kernel.
    """
    inner = inspect.unwrap(function)
    module_globals, own = inner.__globals__, inner.__globals__.get(_ROTARY)
    is_transformers = module_globals.get("__name__", "").startswith("transformers.models.")
    if not (is_transformers and _ROTARY in inner.__code__.co_names and _is_half_rotation(own)):
        return None
    copy = _copy_with_kernel(function, own)
    if copy is None:
        return None

    def wrapper(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module_globals[_ROTARY] is own and getattr(forward, "__func__", None) is function:
            return copy(forward.__self__, *args, **kwargs)
        return forward(*args, **kwargs)  # other code has replaced one of the two

    return wrapper


@cache
def _copy_with_kernel(function: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any] | None:
    return with_globals(function, {_ROTARY: partial(_rotate_both, own)})


def _rotate_both(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and len(args) == 4 and all(each.dim() == 4 and not each.shape[3] % 2 for each in args[:2]):
        *both, cos, sin = args
        fits = all(cos.shape[1:] == x.shape[2:] and cos.shape[0] in (1, x.shape[0]) for x in both)
        if fits and cos.shape == sin.shape and _have_one_kernel_dtype(*args):
            return rotate(tuple(both), cos, sin)
    return own(*args, **kwargs)


def _linear(module: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """A pipeline's placeholder must take the real tensor's path. Another library's subclass keeps torch's."""
    if kwargs or len(args) != 1 or not (type(args[0]) is Tensor or type(args[0]).__module__.startswith("phalanx.")):
        return forward(*args, **kwargs)
    return linear(args[0], module.weight, module.bias)


def _rms_norm(module: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    weight, eps = module.weight, module.variance_epsilon
    if kwargs or len(args) != 1 or isinstance(eps, Tensor) or not _have_one_kernel_dtype(args[0], weight):
        return forward(*args, **kwargs)
    return rms_norm(args[0], weight, eps)


def _have_one_kernel_dtype(*tensors: Tensor) -> bool:
    """Whether no cast is needed. Models that agree in fp32 differ on mixed dtypes and on float64."""
    return tensors[0].dtype in KERNEL_TYPES and all(each.dtype == tensors[0].dtype for each in tensors)


def _swiglu(
    module: Any, projections: Projections | None, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    activation = module.act_fn
    is_silu = type(activation) is nn.SiLU or is_hugging_face(activation, "SiLUActivation")
    if kwargs or len(args) != 1 or not (is_silu and is_unobserved(activation)):
        return forward(*args, **kwargs)
    halves = module.gate_proj(args[0]), module.up_proj(args[0])
    packed = projections.packed(halves) if projections else None
    hidden = swiglu(*halves) if packed is None else packed_swiglu(packed)
    del halves, packed  # without gradients, they are freed before the next matmul
    return module.down_proj(hidden)


def _redirect_sdpa(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _RedirectSdpa():
        return forward(*args, **kwargs)


class _RedirectSdpa(TorchFunctionMode):
    """Gives our kernel to a layer that calls torch's attention itself, and not through transformers' interface."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention and (causal := _as_causal(*args, **kwargs)):
            return causal_attention(*causal)
        return function(*args, **kwargs)


def _as_causal(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...] | None:
    """Returns the arguments of `causal_attention`, or None. It goes by shapes, which all pipeline stages know."""
    if dropout_p or isinstance(scale, Tensor) or attn_mask is not None or not is_causal:
        return None
    if any(each.is_nested or each.dim() != 4 or not each.numel() for each in (query, key, value)):
        return None
    (batch, heads, length, width), kv_heads = query.shape, key.shape[1]
    scale = width**-0.5 if scale is None else scale
    is_grouped = heads % kv_heads == 0 if enable_gqa else heads == kv_heads
    if not (is_grouped and key.shape == value.shape == (batch, kv_heads, length, width) and scale > 0):
        return None
    return query, key, value, DocumentMask.of(range(0, batch * length + 1, length), length, query.device), scale
