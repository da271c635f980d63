"""The order in which a model probably uses its parts, found before there is any input.

The model's own `forward` is rehearsed on values that accept every operation, or else its source is read. The result
only decides which rank keeps which parameter: where it is wrong, the parameter is lent to the stage that reads it,
and the numbers hold.
"""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from phalanx.model.huggingface import is_hugging_face
from phalanx.model.tensor_calls import METADATA
from phalanx.parallel.pipeline.partition.source_order import order_of_use
from phalanx.parallel.pipeline.partition.split_points import listening
from phalanx.parallel.pipeline.replay.rng import python_seeded
from phalanx.parallel.pipeline.replay.snapshot import variables_kept
from phalanx.parallel.pipeline.replay.variables import Variables

Part = nn.Module | nn.Parameter | None  # None is a mark

_ATTEMPTS, _GUESSES = 100, 2000
_EMBEDDING = "get_input_embeddings"
_OPERATORS = """add sub mul truediv floordiv mod pow matmul and or xor lshift rshift neg pos abs invert round
getitem setitem eq ne lt le gt ge call"""


def as_written(module: nn.Module, opened: Collection[nn.Module]) -> Iterator[Part]:
    """In the order of the source. `opened` modules are taken apart, and so are lists, which are never called."""
    if module not in opened and type(module).forward is not nn.Module.forward:
        yield module
        return
    order, at = order_of_use(type(module)), -1
    placed: list[tuple[int, Part]] = [(order.get(name, at), p) for name, p in module.named_parameters(recurse=False)]
    for name, child in module.named_children():
        at = order.get(name, at)  # one that the source does not name stays behind its neighbour
        placed += [(at, part) for part in as_written(child, opened)]
    if _EMBEDDING in order and (embedding := _input_embedding(module)) is not None:
        placed = [(-1 if part is embedding else at, part) for at, part in placed]
    yield from (part for _, part in sorted(placed, key=itemgetter(0)))


def _input_embedding(module: nn.Module) -> Any:
    """A multimodal model looks its tokens up itself, long before it calls the language model that holds the table."""
    with suppress(NotImplementedError):
        return getattr(module, _EMBEDDING)() if is_hugging_face(module, "PreTrainedModel") else None


def as_run(model: nn.Module, opened: Collection[nn.Module], marked: Collection[nn.Module]) -> list[Part]:
    """If no guesses at its branches lead through `forward`, raises what stopped the attempt that came furthest."""
    entered = {m for m in opened if m in marked or not is_hugging_face(m, "PreTrainedModel", "PeftModel")}
    defined = {module: list(as_written(module, opened)) for module in model.modules() if module not in entered}
    picks: list[list[int]] = []
    errors, variables = [], Variables(model)
    positional, keywords = _required_arguments(model)
    for _ in range(_ATTEMPTS):
        rehearsal = _Rehearsal(picks)
        try:
            on_mark, anything = partial(rehearsal.parts.append, None), _Anything(rehearsal)
            with variables_kept(variables), torch.random.fork_rng([]), python_seeded(0), listening(on_mark):
                rehearsal.dress(model, defined, marked)
                model.forward(*[anything] * positional, **dict.fromkeys(keywords, anything))
            return rehearsal.parts
        except Exception as error:
            errors.append((len(rehearsal.parts), rehearsal.operations, error))
        while picks and picks[-1][0] + 1 == picks[-1][1]:
            picks.pop()
        if not picks:
            break
        picks[-1][0] += 1
    raise max(errors, key=itemgetter(0, 1))[2]


def _required_arguments(model: nn.Module) -> tuple[int, list[str]]:
    """How many by position, and which by keyword."""
    arguments = inspect.signature(model.forward).parameters.values()
    keywords = [a.name for a in arguments if a.default is a.empty and a.kind == a.KEYWORD_ONLY]
    positional = sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)
    return positional or int(not keywords), keywords


class _Rehearsal:
    def __init__(self, picks: list[list[int]]) -> None:
        """`picks` holds, for each guess so far, the option taken and the number of options."""
        self.parts: list[Part] = []
        self._picks, self._guesses, self.operations = picks, 0, 0

    def dress(self, model: nn.Module, defined: dict[nn.Module, list[Part]], marked: Collection[nn.Module]) -> None:
        for module in model.modules():
            if module not in marked:  # the script's hooks expect real tensors
                module._forward_hooks.clear()
                module._forward_pre_hooks.clear()
            module._parameters.update({k: _Anything(self, p) for k, p in module._parameters.items() if p is not None})  # type: ignore[misc]
            vars(module).update({k: None if b is None else _Anything(self) for k, b in module._buffers.items()})
            module._buffers.clear()
            if module in defined:
                vars(module)["forward"] = partial(self._call, defined[module])

    def use(self, *arguments: Any) -> "_Anything":
        self.operations += 1
        self.parts += [a.held for a in tree_leaves(arguments) if isinstance(a, _Anything) and a.held is not None]
        return _Anything(self)

    def guess(self, options: Sequence[Any]) -> Any:
        if self._guesses == len(self._picks):
            self._picks.append([0, len(options)])
        self._guesses += 1
        if self._guesses > _GUESSES:
            raise RecursionError("a loop does not end")
        return options[self._picks[self._guesses - 1][0]]

    def _call(self, parts: list[Part], /, *args: Any, **kwargs: Any) -> "_Anything":
        self.parts += parts
        return self.use(args, kwargs)


class _Anything:
    def __init__(self, rehearsal: _Rehearsal, held: nn.Parameter | None = None) -> None:
        self.rehearsal, self.held = rehearsal, held

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return next(a for a in tree_leaves((args, kwargs)) if isinstance(a, cls)).rehearsal.use(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("device", "dtype"):
            return getattr(torch.empty(0), name)
        return _Anything(self.rehearsal) if name in METADATA else self.rehearsal.use(self)

    def __bool__(self) -> bool:
        return self.rehearsal.guess((False, True))

    def __iter__(self) -> Iterator[Any]:
        return iter([self.rehearsal.use(self)] * self.rehearsal.guess((1, 2, 3, 4, 5, 6)))

    def __index__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __format__(self, _: str) -> str:
        return "a tensor"

    __len__, __hash__ = __index__, object.__hash__

    def keys(self) -> tuple[()]:
        return ()


def _operate(self: _Anything, /, *args: Any, **kwargs: Any) -> _Anything:
    return self.rehearsal.use(self, args, kwargs)


for _name in _OPERATORS.split():
    for _prefix in ("", "r"):
        setattr(_Anything, f"__{_prefix}{_name}__", _operate)
