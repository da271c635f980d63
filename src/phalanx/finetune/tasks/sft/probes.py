"""Finds out by experiment, on a few tokens in fp32, which short cuts give this model's own numbers.

Nothing here knows a model by name, so a new architecture gets the same checks. The model may be sharded and in any
precision: its weights are cast to fp32 as they are read.
"""

import inspect
from collections import UserDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import ConfigError
from phalanx.finetune.data.packing import IGNORED
from phalanx.finetune.tasks.interface import LossOptions, ReadFp32
from phalanx.finetune.tasks.sft.loss import CausalLMLoss
from phalanx.model.huggingface import inside_token_wrapper
from phalanx.model.packing import takes_position_ids
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.head import LogitTransform

_SLICE = 2**24  # elements


def probe_head(model: Any, length: int, read_fp32: ReadFp32 = Tensor.float) -> LogitTransform | None:
    """Returns the transform with which a chunked head gives the model's own loss, or None if only its logits do.

    A model with any other loss is refused.
    """
    name = type(model).__name__
    first, second, third = _documents(model, length)
    ids = torch.stack([torch.cat([first, second]), torch.cat([first, third])])
    target = {"labels": nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED)}
    target["lengths"] = ids.new_full((len(ids),), ids.shape[1])
    with probing(model, read_fp32):
        own = model(input_ids=ids, labels=ids, use_cache=False)
        if not own.loss.isfinite():
            raise ConfigError(f"model: {name} gives a loss of {own.loss} before any training; its weights are damaged")
        if not close(own.logits[0, : len(first)], own.logits[1, : len(first)]):
            raise ConfigError(f"model: {name} reads later tokens, so it is not a causal language model")
        measured = _measure_transform(model, ids, own.logits.shape)
        for transform in (measured, None) if measured else (None,):
            total, count = _our_loss(model, ids, target, transform)
            if torch.allclose(total / count, own.loss.float(), rtol=1e-5, atol=1e-6):
                return transform
    raise ConfigError(
        f"model: the loss of {name} is {own.loss:.6f} where next-token cross-entropy gives {total / count:.6f}, "
        "and phalanx train computes no other; train it with phalanx.Engine"
    )


def _our_loss(model: Any, ids: Tensor, target: dict[str, Tensor], transform: LogitTransform | None) -> Any:
    loss_fn, head, hidden = CausalLMLoss(model, LossOptions(transform=transform)), model.get_output_embeddings(), []
    with loss_fn.installed(), head.register_forward_pre_hook(lambda _, args: hidden.extend(args)):
        output = model(input_ids=ids, use_cache=False)
    if transform and hidden and is_read_in_slices(head):  # the chunked head would take its whole weight in fp32
        output.logits, loss_fn = transform.apply_(head.forward(hidden[-1])), CausalLMLoss(model, LossOptions())
    return loss_fn(output, target)


def isolates_documents(model: Any, length: int, read_fp32: ReadFp32 = Tensor.float) -> bool:
    """Returns whether a document that is packed behind another gets the logits that it gets at a sequence's start."""
    if not takes_position_ids(model):
        return False
    first, second, _ = _documents(model, length)
    positions = torch.arange(len(first), device=first.device).repeat(1, 2)
    with probing(model, read_fp32):
        packed = model(input_ids=torch.cat([first, second])[None], position_ids=positions, use_cache=False).logits
        plain = model(input_ids=torch.cat([second, first])[None], use_cache=False).logits
    return close(packed[0, len(first) :], plain[0, : len(first)])


def takes_positions(model: Any, length: int, read_fp32: ReadFp32 = Tensor.float) -> bool:
    """Returns whether position ids that count from 0 give the logits that the model gives without any."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    ids = _documents(model, length)[:1]
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    with probing(model, read_fp32):
        given = model(input_ids=ids, position_ids=positions, use_cache=False).logits
        return close(given, model(input_ids=ids, use_cache=False).logits)


def _measure_transform(model: Any, ids: Tensor, shape: torch.Size) -> LogitTransform | None:
    """Makes the head output known values, and fits a `LogitTransform` to the logits that the model makes of them."""
    head = model.get_output_embeddings()
    if type(linear := inside_token_wrapper(head)) is not nn.Linear or linear.out_features != shape[-1]:
        return None
    tiny, huge = 2.0**-20, 2.0**40
    known = torch.linspace(-100, 100, shape.numel(), device=ids.device)
    known[:2] = torch.tensor([tiny, huge])
    shapes = []

    def output_known(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return known.view(shape).clone() if output.shape == shape else output

    with head.register_forward_hook(output_known):
        logits = model(input_ids=ids, use_cache=False).logits.flatten()
    scale, top = logits[0].item() / tiny, logits[1].item()
    transform = LogitTransform(scale, cap=top if 0 < top < scale * huge / 2 else None)
    return transform if shapes == [shape] and torch.allclose(transform.apply_(known), logits, atol=1e-5) else None


def _documents(model: Any, length: int) -> Tensor:
    table = inside_token_wrapper(model.get_input_embeddings()).weight
    vocabulary, size = table.shape[0], min(6, length // 2)
    return (torch.arange(3 * size, device=table.device) * 7 + vocabulary // 3).remainder(vocabulary).view(3, size)


def close(one: Tensor, other: Tensor) -> bool:
    """Compares logits up to rounding, relative to their spread, since an offset common to all means nothing."""
    return bool((one - other).abs().max() <= 1e-3 * one.std(dim=-1).max())


class _Fp32Parameters(UserDict[str, Any]):
    """Replaces a module's `_parameters`, and returns each parameter whole and in fp32."""

    def __init__(self, parameters: dict[str, Any], read_fp32: ReadFp32, *, in_slices: bool) -> None:
        self.data, self._own, self._read_fp32 = dict(parameters), parameters, read_fp32
        self._in_slices = in_slices

    def items(self) -> Any:
        """Serves `parameters()`, from which a model takes its device and type. A sliced weight has only those."""
        if not self._in_slices:
            return super().items()
        weight = self.data["weight"]
        outline = nn.Parameter(torch.full((), torch.nan, device=weight.device).expand(weight.shape), False)
        return [(name, outline if name == "weight" else self[name]) for name in self]

    def __getitem__(self, name: str) -> nn.Parameter | None:
        parameter = self.data[name]
        if parameter is None or not parameter.is_floating_point():
            return parameter
        wide = self._read_fp32(parameter)
        return wide if isinstance(wide, nn.Parameter) else nn.Parameter(wide, requires_grad=False)

    def __setitem__(self, name: str, value: Any) -> None:
        """A parametrization, such as peft's of experts, takes a parameter out and puts back what it read."""
        self.data[name] = self._own.get(name, value)


def is_read_in_slices(module: nn.Module) -> bool:
    """Whether a layer is a large embedding or head. Its weight in fp32 would outweigh a quantized model's blocks."""
    if type(module) is nn.Embedding:
        return module.max_norm is None and module.num_embeddings * module.embedding_dim > _SLICE
    if type(module) is nn.Linear:
        return module.out_features > 8 * module.in_features and module.in_features * module.out_features > _SLICE
    return False


def _in_slices(module: Any, weight: Any, _: Any, inputs: Tensor) -> Tensor:
    if type(module) is nn.Embedding:
        return nn.functional.embedding(inputs, weight).float()
    parts = weight.split(max(_SLICE // module.in_features, 1))
    logits = torch.cat([nn.functional.linear(inputs, part.float()) for part in parts], -1)
    return logits if module.bias is None else logits + module.bias


@contextmanager
def probing(model: nn.Module, read_fp32: ReadFp32) -> Iterator[None]:
    """Puts the model in eval mode without gradients, and gives it whole weights in fp32."""
    is_local = read_fp32 is Tensor.float
    read_fp32 = lru_cache(maxsize=2)(read_fp32)  # a loop over experts reads the same two
    with ExitStack() as undo, torch.no_grad():
        undo.callback(model.train, model.training)
        for module in model.eval().modules():
            if in_slices := is_local and is_read_in_slices(module):
                wrap_method(module, "forward", partial(_in_slices, module, module.weight), undo, Order.KERNEL)
            undo.callback(setattr, module, "_parameters", module._parameters)
            vars(module)["_parameters"] = _Fp32Parameters(module._parameters, read_fp32, in_slices=in_slices)
        yield
