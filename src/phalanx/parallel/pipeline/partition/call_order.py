"""Finds the order in which a model probably uses its modules and parameters, before there is any input.

The model's own `forward` gets a dry run on proxies that accept every operation, or else its source is read. The result
only decides which rank keeps which parameter. Where it is wrong, the parameter is transmitted to the stage that reads
it, and the results stay the same.
"""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from phalanx.model.huggingface import is_hugging_face
from phalanx.model.tensor_calls import METADATA
from phalanx.parallel.pipeline.partition.source_order import order_of_use
from phalanx.parallel.pipeline.partition.split_points import on_pipe_split
from phalanx.parallel.pipeline.replay.rng import global_rngs_seeded
from phalanx.parallel.pipeline.replay.snapshot import preserve_variables
from phalanx.parallel.pipeline.replay.variables import Variables
from phalanx.runtime.torch_private import tree_leaves

ModelPart = nn.Module | nn.Parameter | None  # None is a `pipe_split()` mark

_ATTEMPTS, _GUESSES = 100, 2000
_EMBEDDING = "get_input_embeddings"
_OPERATORS = """add sub mul truediv floordiv mod pow matmul and or xor lshift rshift neg pos abs invert round
getitem setitem eq ne lt le gt ge call"""


def parts_in_source_order(module: nn.Module, expanded: Collection[nn.Module]) -> Iterator[ModelPart]:
    """Yields a module's parts. `expanded` modules are taken apart, and so are lists, which are never called."""
    if module not in expanded and type(module).forward is not nn.Module.forward:
        yield module
        return
    order, at = order_of_use(type(module)), -1
    placed: list[tuple[int, ModelPart]] = [
        (order.get(name, at), p) for name, p in module.named_parameters(recurse=False)
    ]
    for name, child in module.named_children():
        at = order.get(name, at)  # one that the source does not name stays behind its neighbour
        placed += [(at, part) for part in parts_in_source_order(child, expanded)]
    if _EMBEDDING in order and (embedding := _input_embedding(module)) is not None:
        placed = [(-1 if part is embedding else at, part) for at, part in placed]
    yield from (part for _, part in sorted(placed, key=itemgetter(0)))


def _input_embedding(module: nn.Module) -> Any:
    """Returns the token embedding, which a multimodal model calls long before the language model that holds it."""
    with suppress(NotImplementedError):
        return getattr(module, _EMBEDDING)() if is_hugging_face(module, "PreTrainedModel") else None


def parts_in_call_order(
    model: nn.Module, expanded: Collection[nn.Module], marked: Collection[nn.Module]
) -> list[ModelPart]:
    """Returns the parts that a dry run uses, trying each way through the branches of `forward` until one completes.

    If none does, it raises what stopped the attempt that came furthest.
    """
    entered = {m for m in expanded if m in marked or not is_hugging_face(m, "PreTrainedModel", "PeftModel")}
    defined = {
        module: list(parts_in_source_order(module, expanded)) for module in model.modules() if module not in entered
    }
    choices: list[list[int]] = []
    errors, variables = [], Variables(model)
    positional, keywords = _required_arguments(model)
    for _ in range(_ATTEMPTS):
        dry_run = _DryRun(choices)
        try:
            on_mark, proxy = partial(dry_run.parts.append, None), _Proxy(dry_run)
            rngs = global_rngs_seeded(0) if variables.uses_global_rng else nullcontext()
            with preserve_variables(variables), torch.random.fork_rng([]), rngs, on_pipe_split(on_mark):
                dry_run.install_proxies(model, defined, marked)
                model.forward(*[proxy] * positional, **dict.fromkeys(keywords, proxy))
            return dry_run.parts
        except Exception as error:
            errors.append((len(dry_run.parts), dry_run.operations, error))
        while choices and choices[-1][0] + 1 == choices[-1][1]:
            choices.pop()
        if not choices:
            break
        choices[-1][0] += 1
    raise max(errors, key=itemgetter(0, 1))[2]


def _required_arguments(model: nn.Module) -> tuple[int, list[str]]:
    """Returns how many arguments `forward` needs by position, and which by keyword."""
    arguments = inspect.signature(model.forward).parameters.values()
    keywords = [a.name for a in arguments if a.default is a.empty and a.kind == a.KEYWORD_ONLY]
    positional = sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)
    return positional or int(not keywords), keywords


class _DryRun:
    """Records the parts that one attempt at `forward` uses, and guesses the outcome of its branches."""

    def __init__(self, choices: list[list[int]]) -> None:
        """`choices` holds, for each guess so far, the option taken and the number of options."""
        self.parts: list[ModelPart] = []
        self._choices, self._guesses, self.operations = choices, 0, 0

    def install_proxies(
        self, model: nn.Module, defined: dict[nn.Module, list[ModelPart]], marked: Collection[nn.Module]
    ) -> None:
        for module in model.modules():
            if module not in marked:  # the script's hooks expect real tensors
                module._forward_hooks.clear()
                module._forward_pre_hooks.clear()
            module._parameters.update({k: _Proxy(self, p) for k, p in module._parameters.items() if p is not None})  # type: ignore[misc]
            vars(module).update({k: None if b is None else _Proxy(self) for k, b in module._buffers.items()})
            module._buffers.clear()
            if module in defined:
                vars(module)["forward"] = partial(self._call, defined[module])

    def use(self, *arguments: Any) -> "_Proxy":
        self.operations += 1
        self.parts += [a.parameter for a in tree_leaves(arguments) if isinstance(a, _Proxy) and a.parameter is not None]
        return _Proxy(self)

    def guess(self, options: Sequence[Any]) -> Any:
        if self._guesses == len(self._choices):
            self._choices.append([0, len(options)])
        self._guesses += 1
        if self._guesses > _GUESSES:
            raise RecursionError("a loop does not end")
        return options[self._choices[self._guesses - 1][0]]

    def _call(self, parts: list[ModelPart], /, *args: Any, **kwargs: Any) -> "_Proxy":
        self.parts += parts
        return self.use(args, kwargs)


class _Proxy:
    """Stands for a tensor or a parameter, and accepts every operation."""

    def __init__(self, dry_run: _DryRun, parameter: nn.Parameter | None = None) -> None:
        self.dry_run, self.parameter = dry_run, parameter

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return next(a for a in tree_leaves((args, kwargs)) if isinstance(a, cls)).dry_run.use(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("device", "dtype"):
            return getattr(torch.empty(0), name)
        return _Proxy(self.dry_run) if name in METADATA else self.dry_run.use(self)

    def __bool__(self) -> bool:
        return self.dry_run.guess((False, True))

    def __iter__(self) -> Iterator[Any]:
        return iter([self.dry_run.use(self)] * self.dry_run.guess((1, 2, 3, 4, 5, 6)))

    def __index__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __format__(self, _: str) -> str:
        return "a tensor"

    __len__, __hash__ = __index__, object.__hash__

    def keys(self) -> tuple[()]:
        return ()


def _operate(self: _Proxy, /, *args: Any, **kwargs: Any) -> _Proxy:
    return self.dry_run.use(self, args, kwargs)


for _name in _OPERATORS.split():
    for _prefix in ("", "r"):
        setattr(_Proxy, f"__{_prefix}{_name}__", _operate)
