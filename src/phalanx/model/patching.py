"""Wraps a module's method until the engine closes, and keeps it wrapped when other code sets or removes that method.

transformers, accelerate, TRL and many scripts write to a module's `forward` attribute. So the wrappers are kept here,
and `restore_wrappers` puts them back around whatever the module would call without us.
"""

import copy
import weakref
from bisect import insort
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial, update_wrapper
from operator import attrgetter, itemgetter
from typing import Any, Literal

import torch
from torch import nn

from phalanx.errors import UsageError

Method = Callable[..., Any]
# Results are wrong without a required wrapper. A shortcut computes what the method would, so it is dropped when the
# method is replaced.
Role = Literal["required", "optional", "shortcut"]


class Order(IntEnum):
    """Where a wrapper lies among those of one method, from the innermost. Equal ones nest as they were added."""

    BATCH_NORM = auto()
    KERNEL = auto()  # fused layers, and attention without a mask
    COMPILE = auto()  # compiles what lies inside it
    AROUND_COMPILE = auto()  # prepares the arguments of a compiled call
    GRADIENT = auto()  # a split backward, or a sparse gradient
    TENSOR_PARALLEL = auto()  # the outermost that still runs inside a compiled block
    TILE = auto()  # calls what lies inside it once for each tile
    BLOCK_WEIGHTS = auto()  # gives a block its gathered weights
    RECOMPUTE = auto()
    KV_CACHE = auto()
    MODES = auto()  # takes torch function modes off for the length of a block
    PIPELINE = auto()  # runs the call, or replays its result
    ENTRY = auto()  # what a caller meets first


@dataclass(frozen=True, eq=False)
class _Wrapper:
    function: Method
    order: Order
    role: Role
    in_graph: Callable[[Method], Method] | None
    made_for: Any  # the function of the method, at the time of wrapping


class _Wrapped(partial[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model belongs to no engine, so it gets the plain method."""
        return copy.deepcopy(self.args[-1], memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(-1), (self.args[-1:],)


def _wrap(function: Method, method: Method) -> _Wrapped:
    wrapped = _Wrapped(function, method)
    update_wrapper(wrapped, method)  # transformers reads the signature
    return wrapped


class _Patch:
    """All wrappers of one method of one module, from the innermost.

    The module's attribute is an entry point, which runs them. It is held only weakly here: if it dies when other code
    replaces it, then that code cannot call it.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.wrappers: list[_Wrapper] = []
        self.is_enclosed = False  # whether other code has put its own function around the entry point
        self._call_count = 0
        self._adopt(vars(module).get(name))

    def add(self, wrapper: _Wrapper) -> None:
        insort(self.wrappers, wrapper, key=attrgetter("order"))
        self._link()

    def remove(self, wrapper: _Wrapper) -> None:
        self.restore()
        self.wrappers.remove(wrapper)
        self._link()
        if not self.wrappers:
            del _patches[id(self.module), self.name]
            installed = vars(self.module).pop(self.name)
            if self.is_enclosed or self.attribute is not None:
                vars(self.module)[self.name] = installed.args[-1]

    def active(self, wrappers: list[_Wrapper]) -> list[_Wrapper]:
        return [each for each in wrappers if each.role != "shortcut" or each.made_for is _function_of(self.method)]

    def chain_of(self, wrappers: list[_Wrapper]) -> Method:
        method = self.method
        for wrapper in self.active(wrappers):
            method = _wrap(wrapper.function, method)
        return method

    def restore(self) -> None:
        """Puts the wrappers back if other code has set, removed or enclosed the module's attribute."""
        found = vars(self.module).get(self.name)
        if found is not None and found is self._installed():
            is_inherited = self.attribute is None and not self.is_enclosed
            if is_inherited and getattr(type(self.module), self.name, None) is not self._of_class:
                self._adopt(None)
        elif isinstance(found, _Wrapped) and found.func == self._enter:  # other code has put back what it once took
            method = found.args[-1]
            self._adopt(None if _function_of(method) is getattr(type(self.module), self.name, None) else method)
        elif found is None or self._entry() is None:
            self._adopt(found)
        else:
            is_checked = isinstance(found, _Wrapped) and found.func == self._check
            self._install(found if is_checked else _wrap(self._check, found), is_enclosed=True)

    def _adopt(self, attribute: Method | None) -> None:
        """Wraps the module's own `attribute`, or else its class's method."""
        self.attribute = attribute
        vars(self.module).pop(self.name, None)
        self._of_class = getattr(type(self.module), self.name, None)
        self.method: Method = getattr(self.module, self.name, _missing) if attribute is None else attribute
        self._link()
        entry = _wrap(self._enter, self.method)
        self._entry = weakref.ref(entry)
        self._install(entry, is_enclosed=False)

    def _link(self) -> None:
        self._chain = self.chain_of(self.wrappers)
        self.in_graphs: dict[object, Method | None] = {}  # kept, since the compiler knows a function by its identity

    def _install(self, function: Any, *, is_enclosed: bool) -> None:
        vars(self.module)[self.name] = function
        self._installed, self.is_enclosed = weakref.ref(function), is_enclosed
        self.in_graphs.clear()

    def _enter(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the wrappers. An entry point that other code kept from before a replacement runs its method bare."""
        if method is not self.method and method != self.method:
            return method(*args, **kwargs)
        self._call_count += 1
        return self._chain(*args, **kwargs)

    def _check(self, enclosing: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a function that other code put around the entry point, and refuses one that skips a required wrapper."""
        calls = self._call_count
        result = enclosing(*args, **kwargs)
        if calls == self._call_count and any(wrapper.role == "required" for wrapper in self.wrappers):
            raise UsageError(
                f"{type(self.module).__name__}.{self.name} was replaced after the engine was built, by a function that "
                "does not call the old one, which this layout needs; replace it before you build the engine"
            )
        return result


_patches: weakref.WeakValueDictionary[tuple[int, str], _Patch] = weakref.WeakValueDictionary()


def wrap_method(
    module: nn.Module,
    name: str,
    wrapper: Method,
    undo: ExitStack,
    order: Order,
    *,
    role: Role = "required",
    in_graph: Callable[[Method], Method] | None = None,
) -> None:
    """Turns calls of a module's method into `wrapper(method, *args, **kwargs)`, until `undo` closes.

    In a compiled block, `in_graph(method)` takes the wrapper's place. Without one, the wrapper breaks the graph.
    """
    if patch := _patches.get((id(module), name)):
        patch.restore()
    else:
        patch = _patches[id(module), name] = _Patch(module, name)
    added = _Wrapper(wrapper, order, role, in_graph, _function_of(patch.method))
    patch.add(added)
    undo.callback(patch.remove, added)


def restore_wrappers() -> None:
    """Follows what other code has done to wrapped methods since the last call."""
    for patch in list(_patches.values()):
        patch.restore()


def keep_wrapped(model: nn.Module, undo: ExitStack) -> None:
    """Restores the wrappers for a script that calls the model directly, where no engine call would."""
    patches = [_patches.get((id(module), "forward")) for module in model.modules()]
    if any(wrapper.role == "required" for patch in filter(None, patches) for wrapper in patch.wrappers):
        wrap_method(model, "forward", _restore_first, undo, Order.ENTRY, role="optional", in_graph=untraced)
    for module in model.modules():
        if type(module).train is not nn.Module.train:  # transformers chooses its layers' kernels anew for each mode
            wrap_method(module, "train", _restore_after, undo, Order.ENTRY, role="optional")


def _restore_first(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        restore_wrappers()
    return method(*args, **kwargs)


def _restore_after(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    restore_wrappers()
    return result


def has_own_forward(module: nn.Module) -> bool:
    """Whether other code has given this module a `forward` of its own."""
    if "forward" not in vars(module):
        return False
    patch = _patches.get((id(module), "forward"))
    return patch is None or patch.attribute is not None or patch.is_enclosed


def is_compiled_by_script(model: nn.Module) -> bool:
    """Whether the script has compiled the model or a part of it, in whose graph a wrapper would then be traced."""
    return any(module._compiled_call_impl or type(module).__name__ == "OptimizedModule" for module in model.modules())


def is_wrapped_outside(module: nn.Module, order: Order) -> bool:
    """Whether the module's `forward` has a wrapper of a later order."""
    patch = _patches.get((id(module), "forward"))
    return patch is not None and patch.wrappers[-1].order > order


def forward_in_graph(module: nn.Module, inside: Order, *, is_whole_graph: bool = False) -> Method | None:
    """Returns the `forward` for the compiler, with the wrappers `inside` this order. None means the class's own.

    Inside a graph, wrappers that cannot be traced are hidden from the compiler.
    """
    patch = _patches.get((id(module), "forward"))
    if patch is None:
        return vars(module).get("forward")
    key = inside, is_whole_graph
    if key not in patch.in_graphs:
        wrappers = patch.active([each for each in patch.wrappers if each.order < inside])
        method = patch.method
        if patch.is_enclosed and not is_whole_graph:
            method = torch.compiler.disable(vars(module)["forward"])
        elif any(wrapper.in_graph is None for wrapper in wrappers):
            method = patch.chain_of(wrappers) if is_whole_graph else torch.compiler.disable(patch.chain_of(wrappers))
        else:
            for in_graph in filter(None, (wrapper.in_graph for wrapper in wrappers)):
                method = in_graph(method)
        is_inherited = method is patch.method and patch.attribute is None
        patch.in_graphs[key] = None if is_inherited and not is_whole_graph else method
    return patch.in_graphs[key]


def untraced(method: Method) -> Method:
    """Leaves a wrapper out of compiled blocks, when passed as `in_graph`."""
    return method


def _missing(*_: Any, **__: Any) -> Any:
    raise AttributeError("a wrapped method was deleted")


def _function_of(method: Method) -> Any:
    return getattr(method, "__func__", method)
