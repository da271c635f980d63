"""Makes the inputs of the check from those of a real call: fewer and shorter sequences, of random tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phalanx.model.batch import map_leaves, tensors_of
from phalanx.model.huggingface import base_of, is_hugging_face

_DECODERS = ("ForCausalLM", "LMHeadModel")
_PADDING = 2  # tokens at the end of the sequences that a padding mask hides


class Inputs(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def tokens(self) -> Tensor | None:
        """The tensor [batch, length] or [batch, length, width] that holds the sequences, if one seems to."""
        named = [self.kwargs.get("input_ids"), self.kwargs.get("inputs_embeds")]
        first = next((tensor for tensor in tensors_of((named, self.args, self.kwargs)) if tensor.dim() > 1), None)
        return first if first is not None and first.dim() == 2 + first.is_floating_point() else None

    @property
    def names(self) -> tuple[Any, ...]:
        """Tells apart the calls in which a model may run other code."""
        given = (name for name, value in self.kwargs.items() if isinstance(value, Tensor) and name != "labels")
        return len(self.args), *sorted(given)


def as_call(model: nn.Module, inputs: Any) -> Inputs:
    """Takes the inputs of a step's micro-batch."""
    if not isinstance(inputs, Mapping):
        return Inputs(inputs if isinstance(inputs, tuple | list) else (inputs,), {})
    ids = inputs.get("input_ids")
    if isinstance(ids, Tensor) and ids.dim() == 3 and type(base_of(model)).__name__.endswith(_DECODERS):
        inputs = {**inputs, "input_ids": ids.flatten(0, 1)}  # as DPO does to its [pairs, 2, length]
    return Inputs((), inputs)


def is_text_call(module: nn.Module, inputs: Inputs) -> bool:
    """Whether transformers' names tell what the inputs are, so that any others, such as images, can be left out."""
    base = base_of(module)
    is_decoder = is_hugging_face(base, "PreTrainedModel") and not base.config.is_encoder_decoder
    return is_decoder and not inputs.args and inputs.kwargs.get("input_ids") is not None


def padding_of(module: nn.Module, inputs: Inputs) -> int:
    """Returns how many tokens at the end of the `shortened` sequences have results that mean nothing."""
    return _PADDING if is_text_call(module, inputs) and inputs.kwargs.get("attention_mask") is not None else 0


def shortened(module: nn.Module, inputs: Inputs, rows: int, length: int, seed: int) -> Inputs:
    tokens, generator = inputs.tokens, torch.Generator().manual_seed(seed)
    assert tokens is not None
    whole = tuple(tokens.shape[:2])

    def shorten(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value is tokens:
            return _random_like(tokens, rows, length, generator)
        if value.shape == whole[1:]:
            return value[:length]
        if value.shape[1:] == whole and not value.is_floating_point():  # positions on several axes
            return value[:, :rows, :length]
        if value.shape[-2:] == (whole[1], whole[1]) and value.shape != whole:  # a mask for pairs of tokens
            value = value[..., :length, :length]
        elif value.shape[:2] in (whole, (1, whole[1])):
            value = value[:, :length]
        return value[:rows] if value.shape[:1] == whole[:1] else value

    args, kwargs = map_leaves(shorten, (tuple(inputs.args), dict(inputs.kwargs)))
    if is_text_call(module, inputs):
        kwargs = _text_keywords(base_of(module), kwargs, generator)
    return Inputs(args, kwargs)


def _random_like(tokens: Tensor, rows: int, length: int, generator: torch.Generator) -> Tensor:
    """A real batch may be all padding, or one token over and over, in which no mixing would show."""
    if tokens.is_floating_point():
        return torch.randn(rows, length, tokens.shape[2], generator=generator).to(tokens.device, tokens.dtype)
    return torch.randint(max(int(tokens.max()), 1) + 1, (rows, length), generator=generator).to(tokens)


def _text_keywords(model: Any, given: Mapping[str, Any], generator: torch.Generator) -> dict[str, Any]:
    """Leaves out what a block does not need. Adds padding and documents where a later call may have them."""
    ids, config = given["input_ids"], model.config.get_text_config()
    rows, length = ids.shape
    kwargs = {name: value for name, value in given.items() if not tensors_of(value) and "max_length" not in name}
    vocabulary = getattr(config, "vocab_size", None) or int(ids.max()) + 1
    words = torch.randint(max(vocabulary // 2, 1), ids.shape, generator=generator) + vocabulary // 4  # none is special
    kwargs["input_ids"], places = words.to(ids), torch.arange(length).repeat(rows, 1)
    if (mask := given.get("attention_mask")) is not None:
        kwargs["attention_mask"] = (places < max(length - _PADDING, 1)).to(mask) if mask.dim() == 2 else mask
    if (positions := given.get("position_ids")) is not None:
        second = length // 2 - 1 if mask is None else 0
        places[:, max(second, 0) :] -= max(second, 0)
        kwargs["position_ids"] = places.to(positions).expand(*positions.shape[:-2], -1, -1).contiguous()
    if (types := given.get("token_type_ids")) is not None:  # some models require them
        kwargs["token_type_ids"] = torch.zeros_like(types)
    if getattr(config, "output_router_logits", False) or "output_router_logits" in kwargs:
        kwargs["output_router_logits"] = False  # the balance loss needs other ranks than the context group's
    return kwargs
