"""Finds a model's repeated blocks, which are the natural units to gather and to recompute."""

from collections import Counter

from torch import nn


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with parameters that stand in a `ModuleList` or `Sequential`.

    A member that is alone of its class, like the encoder in `Sequential(encoder, head)`, is searched first.
    """
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = Counter(map(type, children))
    blocks = []
    for child in children:
        if not listed or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            blocks += find_blocks(child)
        elif kinds[type(child)] > 1:
            blocks.append(child)
        else:
            blocks += find_blocks(child) or [child]
    return list(dict.fromkeys(blocks))
