"""Notices that a module or a parameter was added to a model, replaced or removed, several times quicker than a walk."""

from operator import is_

from torch import nn


class ModelOutline:
    """The members of a model's modules, at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._members = self._read()

    def is_current(self) -> bool:
        members = self._read()
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def _read(self) -> list[object]:
        members: list[object] = []
        for module in self._modules:
            members += module._modules.values()
            members += module._parameters.values()
        return members
