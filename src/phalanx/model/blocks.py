"""Finds a model's repeated blocks, which are the natural units to all-gather and to recompute."""

from collections import Counter

from torch import nn


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules with parameters that are members of a `ModuleList` or `Sequential`.

    A member that is the only one of its class, like the encoder in `Sequential(encoder, head)`, is searched first.
    """
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    class_counts = Counter(map(type, children))
    blocks = []
    for child in children:
        if not is_list or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            blocks += find_blocks(child)
        elif class_counts[type(child)] > 1:
            blocks.append(child)
        else:
            blocks += find_blocks(child) or [child]
    return list(dict.fromkeys(blocks))
