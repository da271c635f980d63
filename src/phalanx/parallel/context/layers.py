"""Gives a block or a layer this rank's tokens of its arguments, or all of them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import warn
from phalanx.model.batch import map_leaves
from phalanx.model.fusion.attention.host_mirror import unmirrored
from phalanx.parallel.context.cut import Cut
from phalanx.parallel.context.rows import rows_of_sequences
from phalanx.parallel.context.tensors import CutTensor, make_whole

Call = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Arguments with these in their names are about pairs of tokens, or about another sequence.
_WHOLE_ARGUMENTS = ("mask", "bias", "alibi", "encoder", "cross", "memory", "cu_seq")


def main_input(forward: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Call]:
    """Returns a call's hidden states, and the call as a function of them and of any further keywords."""
    if args or not kwargs:
        return args[0] if args else None, lambda x, **more: forward(x, *args[1:], **kwargs, **more)
    key = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return kwargs[key], lambda x, **more: forward(**{**kwargs, key: x}, **more)


def own_tokens(cut: Cut, hidden: Tensor) -> Tensor:
    """Returns this rank's part of [batch, length, width]."""
    if isinstance(hidden, CutTensor):
        is_plain = hidden.is_current and not hidden.is_transposed
        if is_plain and hidden.rows.matches(rows_of_sequences(cut.batch, cut.length, cut.group.size)):
            local = hidden.compact().local  # under sequence parallelism, a further part of these tokens
            return local if local.dim() == 3 else local.unflatten(0, (cut.batch, -1))
        hidden = hidden.whole()
    return cut.own(hidden).clone(memory_format=torch.contiguous_format)  # a view would keep the whole alive


def gather_other_sequences(block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """All-gathers what a block needs whole, such as an encoder's output, so that no recomputation has to."""
    return _map_arguments(block, args, kwargs, lambda name, value: make_whole(value) if _is_whole(name) else value)


def cut_arguments(
    cut: Cut, block: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], unrelated: set[Any]
) -> Arguments:
    """Cuts what a block gets for each token beside its hidden states, such as positions and rotary angles.

    `unrelated` collects the dimensions of arguments that have had another size than the length, as a width or a second
    sequence has. They stay whole in a batch whose length happens to equal theirs.
    """
    hidden, numbers = main_input(block, args, kwargs)[0], Counter[str]()

    def own(name: str, value: Any) -> Any:
        numbers[name] += 1
        if isinstance(value, CutTensor) and value.shape[:-1] == (cut.batch, cut.length):
            return cut.note_argument(own_tokens(cut, value), value)
        value = make_whole(value)
        if not isinstance(value, Tensor):
            return value
        key = block, name, numbers[name], value.dim()
        unrelated.update((*key, dim) for dim, size in enumerate(value.shape) if size not in (1, cut.length))
        dims = (dim for dim in _token_dims(value, cut) if (*key, dim) not in unrelated)
        return value if (dim := next(dims, None)) is None else cut.own_argument(unmirrored(value), dim)

    def argument(name: str, value: Any) -> Any:
        stays = value is hidden or _is_whole(name) or _is_state(name, value)
        return value if stays else map_leaves(partial(own, name), value)

    return _map_arguments(block, args, kwargs, argument)


def run_whole(cut: Cut, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer on whole sequences, on every rank, and keeps this rank's tokens. It suits any layer."""
    warn_of_whole_sequences(cut, layer)
    hidden = main_input(layer, args, kwargs)[0]
    gathered = {id(hidden): cut.gather(hidden).contiguous()}

    def whole(value: Any) -> Any:
        return gathered.get(id(value), cut.whole_argument(value))

    def argument(name: str, value: Any) -> Any:
        if name == "residual" and isinstance(value, Tensor) and id(value) not in gathered:
            gathered[id(value)] = cut.gather(value).contiguous()
        return value if _is_state(name, value) else map_leaves(whole, value)

    whole_args, whole_kwargs = _map_arguments(layer, args, kwargs, argument)
    output = forward(*whole_args, **whole_kwargs)
    if isinstance(output, Tensor):
        return cut.own(output).contiguous()
    return cut.own(output[0]).contiguous(), *output[1:]


def warn_of_whole_sequences(cut: Cut, layer: nn.Module) -> None:
    if cut.group.rank == 0:
        _warn_once(type(layer).__name__)


@cache
def _warn_once(kind: str) -> None:
    warn(
        f"context.size: {kind} cannot run on a part of the tokens, so every rank runs it on whole sequences. The "
        "result is the same, but that layer needs as much memory and time as on one rank"
    )


def _map_arguments(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], function: Call) -> Arguments:
    """Applies a function to each argument's name and value."""
    names = (*_argument_names(type(module).forward), *[""] * len(args))
    return tuple(map(function, names, args)), {name: function(name, value) for name, value in kwargs.items()}


def _is_whole(name: str) -> bool:
    return any(word in name for word in _WHOLE_ARGUMENTS)


def _is_state(name: str, value: Any) -> bool:
    """Whether blocks fill it for later ones, so that it must not be copied."""
    return isinstance(value, Mapping) and "position" not in name


def _token_dims(tensor: Tensor, cut: Cut) -> Iterator[int]:
    """Yields the dimensions along which a tensor may have a value for each token, the likeliest first."""
    shape, sequences = tuple(tensor.shape), ((cut.batch, cut.length), (1, cut.length))
    if len(shape) == 3 and not tensor.is_floating_point() and shape[1:] in sequences:  # positions on several axes
        yield 2
    if shape[:2] in sequences:
        yield 1
    if shape[1:3] in sequences:
        yield 2
    if 0 < len(shape) < 3 and shape[0] == cut.length:
        yield 0


@cache
def _argument_names(forward: Call) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
