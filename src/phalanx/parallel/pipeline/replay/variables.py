"""Finds the Python variables that a model's code can change.

They are its modules' attributes, and whatever the user's code names: globals, closures, and attributes of the user's
objects. A library's code is not followed. What no followed code names is left to the script and its threads.
"""

import builtins
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from phalanx.parallel.pipeline.replay.bytecode import names_in
from phalanx.parallel.pipeline.replay.rng import refers_to_global_rng
from phalanx.runtime.user_code import FRAMEWORKS, UserCode

ABSENT: Any = object()  # stands for the value of a variable that is not set
REGISTRIES = ("_parameters", "_buffers", "_modules")
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers"}
_NOT_VARIABLES = {*_TORCH_ATTRIBUTES, *REGISTRIES} - {"training", "_forward_hooks", "_forward_pre_hooks"}
_IMPLICIT_METHODS = ("forward", "__call__", "__enter__", "__exit__")  # called without being named
_CODE = (FunctionType, MethodType, partial, staticmethod, classmethod, property, type, ModuleType)


class Scope:
    """Reads and writes some keys of a dict, or some attributes of an object."""

    def __init__(self, prefix: str, owner: Any, keys: Collection[str] | None = None) -> None:
        """Without `keys`, the owner is the `__dict__` of an `nn.Module`, and the scope has all of its attributes."""
        self.prefix, self.owner, self.keys = prefix, owner, keys

    def name(self, key: str) -> str:
        """Returns a variable's full name, which is the same on all ranks."""
        return f"{self.prefix}.{key}".lstrip(".").removesuffix(".cell_contents")

    def read(self) -> dict[str, Any]:
        if self.keys is None:
            return {key: value for key, value in self.owner.items() if key not in _NOT_VARIABLES}
        found = {}
        for key in self.keys:
            with suppress(KeyError, AttributeError, ValueError):  # it is not set
                found[key] = self.owner[key] if type(self.owner) is dict else getattr(self.owner, key)
        return found

    def write(self, key: str, value: Any) -> None:
        if type(self.owner) is not dict:
            if value is ABSENT:
                delattr(self.owner, key)
            else:
                setattr(self.owner, key, value)
        elif value is ABSENT:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value


class Variables:
    """Holds the scopes of all variables that a model, its hooks and its loss can reach."""

    def __init__(self, model: nn.Module, loss_fn: Any = None) -> None:
        self.model, self._loss_fn = model, loss_fn
        self._names = {module: name for name, module in model.named_modules()}
        self.attributes = {name: Scope(name, vars(module)) for module, name in self._names.items()}
        classes = {base for module in self._names for base in type(module).__mro__}
        loss_code = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
        self._user_code = UserCode(filter(None, (getattr(code, "__module__", None) for code in (*classes, loss_code))))
        self.refresh()

    def refresh(self) -> None:
        """Searches the code again, since the script may have attached new objects or hooks."""
        search, self._hooks = _VariableSearch(self, self._names, self._user_code), self._hook_ids()
        classes = [(name, type(module)) for module, name in self._names.items()]
        attributes = list(_named_values(self.attributes.values()))
        hooks = [
            (f"{name}.<hook>", hook)
            for module, name in self._names.items()
            for hook in (module._forward_pre_hooks | module._forward_hooks).values()
        ]
        self.of_forward = search.follow(classes, private_roots=attributes)
        self.external = self.of_forward + search.follow(hooks)  # all that stages replay, apart from attributes
        self.of_loss = search.follow([("loss_fn", self._loss_fn)])
        self.uses_global_rng = refers_to_global_rng(search.visited.values(), search.attributes, self._user_code)
        self._objects = search.objects
        self._shared = [scope for scope in self.external if scope not in search.private]

    def refresh_if_hooks_changed(self) -> None:
        if self._hook_ids() != self._hooks:
            self.refresh()

    @property
    def scopes(self) -> list[Scope]:
        return [*self.attributes.values(), *self.external, *self.of_loss]

    def named_values(self) -> Iterator[tuple[str, Any]]:
        return _named_values(self.scopes)

    def find(self, name: str) -> tuple[Scope, str] | None:
        """Returns the scope and key of a module's attribute or of a variable that `forward` names, even if unset."""
        for scope in self.of_forward:
            for key in scope.keys or ():
                if scope.name(key) == name:
                    return scope, key
        module, _, key = name.rpartition(".")
        return (self.attributes[module], key) if module in self.attributes else None

    def reachable_from(self, module: nn.Module) -> list[Any]:
        """Returns the values of the variables that a call of a module can reach."""
        found = [value for key, value in vars(module).items() if key not in _TORCH_ATTRIBUTES]
        if self._shared and (module._modules or package_of(type(module)) != "torch"):
            found += [value for scope in self._shared for value in scope.read().values()]
        return found

    def is_user_object(self, value: Any) -> bool:
        """Returns whether an object's attributes may be saved and restored. A library's may have threads and files."""
        return type(value) in (SimpleNamespace, Namespace) or self._user_code.owns(type(value).__module__)

    def is_whole(self, value: Any) -> bool:
        """Returns whether a user's object counts as one value, since its attributes are not variables of their own."""
        return self.is_user_object(value) and id(value) not in self._objects

    def _hook_ids(self) -> list[int]:
        return [key for module in self._names for key in (*module._forward_pre_hooks, *module._forward_hooks)]


class _FoundObject(NamedTuple):
    name: str
    value: Any
    is_private: bool


class _VariableSearch:
    """Follows code to the variables that it names, and those to more code and objects, until nothing new is found.

    What is reached only through one module's attributes is private to that module.
    """

    def __init__(self, variables: Variables, modules: Collection[nn.Module], user_code: UserCode) -> None:
        self._variables, self._modules, self._user_code = variables, modules, user_code
        self.attributes = set(_IMPLICIT_METHODS)  # that any followed code names
        self.objects: dict[int, _FoundObject] = {}  # whose attributes are variables, by id
        self.private: set[Scope] = set()
        self.visited: dict[int, Any] = {}  # every value that the search came upon, by id
        self._assigned: set[str] = set()  # attributes that may not exist yet
        self._seen: dict[tuple[int, str], Any] = {}  # keeps each owner alive, so that its id stays its own
        self._variable_names: set[str] = set()
        self._new_scopes: list[Scope] = []

    def follow(self, roots: Iterable[tuple[str, Any]], private_roots: Iterable[tuple[str, Any]] = ()) -> list[Scope]:
        """Returns the variables that no earlier call found."""
        self._new_scopes = []
        for name, value in roots:
            self._visit(name, value, False)
        for name, value in private_roots:
            self._visit(name, value, True)
        progress = None
        while progress != self._progress():
            progress = self._progress()
            for found in list(self.objects.values()):
                self._add_attributes(*found)
        return self._new_scopes

    def _progress(self) -> tuple[int, ...]:
        return len(self.attributes), len(self._assigned), len(self.objects)

    def _add_attributes(self, name: str, item: Any, is_private: bool) -> None:
        has_dict, is_class = bool(type(item).__dictoffset__), isinstance(item, type)
        table, slots = vars(item) if has_dict else {}, [] if is_class else slots_of(item)
        keys = self.attributes.intersection([*table, *slots])
        if has_dict and not isinstance(item, type | ModuleType):
            keys |= self._assigned
        for key in sorted(keys):
            self._add_variable(name, item if key in slots or is_class else table, key, is_private)

    def _add_variable(self, prefix: str, owner: Any, key: str, is_private: bool = False) -> None:
        if not self._is_new(owner, key):
            return
        scope = Scope(prefix, owner, [key])
        value = vars(owner)[key] if isinstance(owner, type) else scope.read().get(key)
        if not isinstance(value, (*_CODE, MemberDescriptorType, nn.Module)) and not key.startswith("__"):
            while scope.name(key) in self._variable_names:
                scope.prefix += "'"
            self._variable_names.add(scope.name(key))
            self._new_scopes.append(scope)
            if is_private:
                self.private.add(scope)
        self._visit(scope.name(key), value, is_private)

    def _add_arguments(self, prefix: str, positional: Iterable[Any], keywords: dict[str, Any]) -> None:
        """Adds the mutable ones among a function's default or bound arguments."""
        arguments = {str(index): value for index, value in enumerate(positional)} | keywords
        table = {key: value for key, value in arguments.items() if not isinstance(value, int | float | str | None)}
        for key in table:
            self._add_variable(prefix, table, key)

    def _visit(self, name: str, value: Any, is_private: bool) -> None:
        self.visited[id(value)] = value
        if isinstance(value, FunctionType | partial):
            self._visit(name, vars(value).get("__wrapped__"), is_private)
        if isinstance(value, MethodType):
            self._visit(name, value.__self__, is_private)
        if isinstance(value, MethodType | staticmethod | classmethod | property):
            self._visit(name, value.fget if isinstance(value, property) else value.__func__, is_private)
        elif isinstance(value, partial):
            self._visit(name, value.func, is_private)
            if package_of(value.func) not in FRAMEWORKS and self._is_new(value):
                self._add_arguments(name, value.args, value.keywords)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type | ModuleType):
            for each in value.__mro__ if isinstance(value, type) else [value]:
                if self._user_code.owns(each.__module__ if isinstance(each, type) else each.__name__):
                    self.objects.setdefault(id(each), _FoundObject(each.__name__, each, False))
        elif known := self.objects.get(id(value)):
            self.objects[id(value)] = known._replace(is_private=is_private and known.is_private)
        elif isinstance(value, nn.Module):
            if value not in self._modules:
                self._visit_other_module(name, value)
        elif self._variables.is_user_object(value) and not isinstance(value, (dict, list, tuple, set, deque, Tensor)):
            self._visit_object(name, value, is_private)

    def _visit_other_module(self, prefix: str, root: nn.Module) -> None:
        """Visits a module outside the model: a criterion, a teacher or a wrapper."""
        for name, module in root.named_modules(set(self._modules), prefix):
            self.visited[id(module)] = module
            if self._variables.is_user_object(module):
                self._visit_object(name, module, True)
            for key in module._buffers.keys():  # noqa: SIM118
                self._add_variable(name, module._buffers, key, True)

    def _visit_object(self, name: str, value: Any, is_private: bool) -> None:
        self.objects[id(value)] = _FoundObject(name, value, is_private)
        self._visit(name, type(value), False)

    def _visit_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if not (self._user_code.owns(namespace.get("__name__")) and self._is_new(function)):
            return
        names = names_in(function.__code__)
        self.attributes |= names.attributes
        self._assigned |= names.assigned_attributes
        for key in sorted(names.globals):
            if key in namespace or not hasattr(builtins, key):
                self._add_variable(namespace["__name__"], namespace, key)
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_variable(f"{function.__qualname__}.{key}", cell, "cell_contents")
        self._add_arguments(function.__qualname__, function.__defaults__ or (), function.__kwdefaults__ or {})

    def _is_new(self, owner: Any, key: str = "") -> bool:
        is_new = (id(owner), key) not in self._seen
        self._seen[id(owner), key] = owner
        return is_new


def _named_values(scopes: Iterable[Scope]) -> Iterator[tuple[str, Any]]:
    return ((scope.name(key), value) for scope in scopes for key, value in scope.read().items())


def package_of(item: Any) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def slots_of(item: Any) -> list[str]:
    """Returns the names in the `__slots__` of an object's classes."""
    members = (member for kind in type(item).__mro__[:-1] for member in vars(kind).items())
    return [name for name, value in members if type(value) is MemberDescriptorType]
