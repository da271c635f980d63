"""Finds the Python variables that a model's code can change.

They are its modules' attributes, and whatever the user's code names: globals, closures, and attributes of the user's
objects. A library's code is not followed. What no followed code names is left to the script and its threads.
"""

import builtins
import dis
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

LIBRARIES = frozenset(("torch", "transformers", "peft", "phalanx"))
ABSENT: Any = object()
REGISTERS = ("_parameters", "_buffers", "_modules")
_TORCHS = frozenset(vars(nn.Module())) - {"_buffers"}
_NO_VARIABLES = {*_TORCHS, *REGISTERS} - {"training", "_forward_hooks", "_forward_pre_hooks"}
_IMPLICIT = ("forward", "__call__", "__enter__", "__exit__")  # called without being named
_CODE = (FunctionType, MethodType, partial, staticmethod, classmethod, property, type, ModuleType)


class Scope:
    """Some keys of a dict, or some attributes of an object."""

    def __init__(self, prefix: str, owner: Any, keys: Collection[str] | None = None) -> None:
        """Without `keys`, the owner is a module's attributes."""
        self.prefix, self.owner, self._keys = prefix, owner, keys

    def name(self, key: str) -> str:
        """The same on all ranks."""
        return f"{self.prefix}.{key}".lstrip(".").removesuffix(".cell_contents")

    def read(self) -> dict[str, Any]:
        if self._keys is None:
            return {key: value for key, value in self.owner.items() if key not in _NO_VARIABLES}
        found = {}
        for key in self._keys:
            with suppress(KeyError, AttributeError, ValueError):  # it is not set
                found[key] = self.owner[key] if type(self.owner) is dict else getattr(self.owner, key)
        return found

    def write(self, key: str, value: Any) -> None:
        if type(self.owner) is dict:
            self.owner.pop(key, None) if value is ABSENT else self.owner.update({key: value})
        else:
            delattr(self.owner, key) if value is ABSENT else setattr(self.owner, key, value)


class Variables:
    def __init__(self, model: nn.Module, loss_fn: Any = None) -> None:
        self.model, self._loss_fn = model, loss_fn
        self._modules = {module: name for name, module in model.named_modules()}
        self.attributes = {name: Scope(name, vars(module)) for module, name in self._modules.items()}
        self._is_users = cache(partial(_is_users, {package_of(type(module)) for module in self._modules}))
        self.look()

    def look(self) -> None:
        search, self._hooks = _Search(self), self._hook_keys()
        roots: list[tuple[str, Any]] = [(name, type(module)) for module, name in self._modules.items()]
        values = ((s.name(key), value) for s in self.attributes.values() for key, value in s.read().items())
        self.of_forward = search.follow(roots, homed=values)
        tables = ((name, m._forward_pre_hooks | m._forward_hooks) for m, name in self._modules.items())
        hooks = ((f"{name}.<hook>", hook) for name, table in tables for hook in table.values())
        self.outer = self.of_forward + search.follow(hooks)  # all that stages replay, but attributes
        self.of_loss = search.follow([("loss_fn", self._loss_fn)])
        self._objects = search.objects
        self._common = [scope for scope in self.outer if scope not in search.homed]

    def look_if_hooks_changed(self) -> None:
        if self._hook_keys() != self._hooks:
            self.look()

    @property
    def scopes(self) -> list[Scope]:
        return [*self.attributes.values(), *self.outer, *self.of_loss]

    def near(self, module: nn.Module) -> list[Any]:
        """The values of the variables that a call of a module can reach."""
        found = [value for key, value in vars(module).items() if key not in _TORCHS]
        if self._common and (module._modules or package_of(type(module)) != "torch"):
            found += [value for scope in self._common for value in scope.read().values()]
        return found

    def is_record(self, value: Any) -> bool:
        """Whether an object is the user's. A library's may have threads and files."""
        return type(value) in (SimpleNamespace, Namespace) or self._is_users(type(value).__module__)

    def is_whole(self, value: Any) -> bool:
        """Whether it is a record whose attributes are no variables of their own."""
        return self.is_record(value) and id(value) not in self._objects

    def _hook_keys(self) -> list[int]:
        return [key for module in self._modules for key in (*module._forward_pre_hooks, *module._forward_hooks)]


class _Search:
    """Code names variables, these hold objects, and the named attributes of those hold more code and objects."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._is_users = variables, variables._is_users
        self._attributes = set(_IMPLICIT)  # that any followed code names
        self._assigned: set[str] = set()  # these may not exist yet
        self.objects: dict[int, tuple[str, Any, bool]] = {}  # a name, the object, and whether it is homed
        self.homed: set[Scope] = set()  # reached only through one module
        self._seen: dict[tuple[int, str], Any] = {}
        self._names: set[str] = set()
        self._new: list[Scope] = []

    def follow(self, roots: Iterable[tuple[str, Any]], homed: Iterable[tuple[str, Any]] = ()) -> list[Scope]:
        """Returns the variables that no earlier call found."""
        self._new, size = [], None
        for where, value in roots:
            self._meet(where, value, False)
        for where, value in homed:
            self._meet(where, value, True)
        while size != (size := (len(self._attributes), len(self._assigned), len(self.objects))):
            for where, item, is_homed in list(self.objects.values()):
                table, slots = _table(item), [] if isinstance(item, type) else slots_of(item)
                keys = self._attributes.intersection([*table, *slots])
                keys |= (
                    self._assigned if type(item).__dictoffset__ and not isinstance(item, type | ModuleType) else set()
                )
                for key in sorted(keys):
                    self._admit(where, item if key in slots or isinstance(item, type) else table, key, is_homed)
        return self._new

    def _admit(self, where: str, owner: Any, key: str, is_homed: bool = False) -> None:
        if not self._is_new(owner, key):
            return
        scope = Scope(where, owner, [key])
        value = vars(owner)[key] if isinstance(owner, type) else scope.read().get(key)
        if not isinstance(value, (*_CODE, MemberDescriptorType, nn.Module)) and not key.startswith("__"):
            while scope.name(key) in self._names:
                scope.prefix += "'"
            self._names.add(scope.name(key))
            self._new.append(scope)
            self.homed.update([scope] * is_homed)
        self._meet(scope.name(key), value, is_homed)

    def _meet(self, where: str, value: Any, is_homed: bool) -> None:
        if isinstance(value, FunctionType | partial):
            self._meet(where, vars(value).get("__wrapped__"), is_homed)
        if isinstance(value, MethodType):
            self._meet(where, value.__self__, is_homed)
        if isinstance(value, MethodType | staticmethod | classmethod | property):
            self._meet(where, value.fget if isinstance(value, property) else value.__func__, is_homed)
        elif isinstance(value, partial):
            self._meet(where, value.func, is_homed)
            if package_of(value.func) not in LIBRARIES and self._is_new(value):
                self._admit_all(where, {**dict(enumerate(value.args)), **value.keywords})
        elif isinstance(value, FunctionType):
            self._in_function(value)
        elif isinstance(value, type | ModuleType):
            for each in value.__mro__ if isinstance(value, type) else [value]:
                if self._is_users(each.__module__ if isinstance(each, type) else each.__name__):
                    self.objects.setdefault(id(each), (each.__name__, each, False))
        elif id(value) in self.objects:
            self.objects[id(value)] = *self.objects[id(value)][:2], is_homed and self.objects[id(value)][2]
        elif isinstance(value, nn.Module):  # a criterion, a teacher or a wrapper
            inside = self._variables._modules
            for name, module in () if value in inside else value.named_modules(set(inside), where):
                if self._variables.is_record(module):
                    self._meet_object(name, module, True)
                for key in module._buffers.keys():  # noqa: SIM118
                    self._admit(name, module._buffers, key, True)
        elif self._variables.is_record(value) and not isinstance(value, dict | list | tuple | set | deque | Tensor):
            self._meet_object(where, value, is_homed)

    def _meet_object(self, where: str, value: Any, is_homed: bool) -> None:
        self.objects[id(value)] = where, value, is_homed
        self._meet(where, type(value), False)

    def _in_function(self, code: FunctionType) -> None:
        if not (self._is_users(code.__globals__.get("__name__")) and self._is_new(code)):
            return
        names = _names(code.__code__)
        self._attributes |= names.attributes
        self._assigned |= names.assigned
        for key in sorted(key for key in names.variables if key in code.__globals__ or not hasattr(builtins, key)):
            self._admit(code.__globals__["__name__"], code.__globals__, key)
        for key, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            self._admit(f"{code.__qualname__}.{key}", cell, "cell_contents")
        self._admit_all(code.__qualname__, {**dict(enumerate(code.__defaults__ or ())), **(code.__kwdefaults__ or {})})

    def _is_new(self, owner: Any, key: str = "") -> bool:
        new, self._seen[id(owner), key] = (id(owner), key) not in self._seen, owner
        return new

    def _admit_all(self, where: str, arguments: dict[Any, Any]) -> None:
        table = {str(key): value for key, value in arguments.items() if not isinstance(value, int | float | str | None)}
        for key in table:
            self._admit(where, table, key)


def package_of(item: Any) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def slots_of(item: Any) -> list[str]:
    return [k for kind in type(item).__mro__[:-1] for k, v in vars(kind).items() if type(v) is MemberDescriptorType]


def _table(item: Any) -> Any:
    return vars(item) if type(item).__dictoffset__ else {}


def _is_users(packages: Collection[str], name: str | None) -> bool:
    """Of the code in a file: it is in one of the model's `packages`, or is not installed."""
    package = (name or "builtins").partition(".")[0]
    if package in LIBRARIES or (package in sys.stdlib_module_names and package != "__main__"):
        return False
    return package in packages or "-packages" not in (getattr(sys.modules.get(package), "__file__", None) or "")


class _Names(NamedTuple):
    variables: set[str]  # global ones
    attributes: set[str]
    assigned: set[str]  # attributes


@cache
def _names(code: CodeType) -> _Names:
    every = [i for inner in nested(code) for i in dis.get_instructions(inner) if not str(i.argval).startswith("__")]
    kinds = ("_GLOBAL", ("_ATTR", "_METHOD"), "STORE_ATTR")
    return _Names(*({i.argval for i in every if i.opname.endswith(ending)} for ending in kinds))


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of every function and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
