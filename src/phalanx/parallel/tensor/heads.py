"""Counts an attention module's heads, and says which of them each rank of a tensor group computes.

The query heads are always divided evenly. If the key-value heads cannot be, several ranks use the same one. Its weights
are still split, with no copies: the ranks all-gather the projection's output, and each takes the heads that it needs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

_WIDTHS = ("head_dim", "head_size", "attention_head_size")
_QUERY_COUNTS = ("n_head", "n_heads", "num_heads", "num_attention_heads")
_KEY_VALUE_COUNTS = ("n_kv_head", "n_kv_heads", "num_kv_heads", "num_key_value_heads")
_GROUP_SIZES = ("num_key_value_groups", "n_rep")
_TOTAL_WIDTHS = ("split_size", "all_head_size")


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    size: int  # of the tensor group

    @property
    def are_shared(self) -> bool:
        """Whether several ranks need the same key-value head."""
        return self.key_value % self.size != 0

    @property
    def local_group(self) -> int:
        """How many of a rank's query heads use one of its key-value heads. A head is repeated to keep that even."""
        return math.gcd(self.query // self.size, self.query // self.key_value)

    def select(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        """Returns a rank's key-value heads, from a tensor that has all of them along `dim`."""
        count, group, width = self.query // self.size, self.query // self.key_value, whole.shape[dim] // self.key_value
        queries = range(rank * count, (rank + 1) * count, self.local_group)
        return torch.cat([whole.narrow(dim, query // group * width, width) for query in queries], dim)


def local_attributes(module: nn.Module, heads: Heads | None, size: int, *, counts_too: bool) -> dict[str, int]:
    """Returns the attributes that a rank must change. transformers' layers read their head counts from shapes."""
    found = {key: value for key, value in vars(module).items() if type(value) is int}
    local = {key: found.get(key, 0) // size for key in (*_QUERY_COUNTS, *_TOTAL_WIDTHS) if counts_too}
    if heads and counts_too:
        local |= dict.fromkeys(_KEY_VALUE_COUNTS, heads.query // size // heads.local_group)
    if heads and heads.are_shared:
        local |= dict.fromkeys(_GROUP_SIZES, heads.local_group)
    return {key: value for key, value in local.items() if key in found}


def head_width(module: nn.Module) -> int | None:
    return _attribute(module, _WIDTHS)


def is_key_or_value(name: str) -> bool:
    return name.startswith(("k_", "v_", "wk", "wv", "key", "value"))


def count_heads(module: nn.Module, outputs: Mapping[str, Sequence[int]], inputs: int, size: int) -> Heads | None:
    """Returns None unless the module is attention.

    `outputs` has the sections of each of its column-parallel layers, and `inputs` is its row-parallel layer's width.
    """
    width, group = head_width(module), _attribute(module, _GROUP_SIZES)
    query, key_value = _attribute(module, _QUERY_COUNTS), _attribute(module, _KEY_VALUE_COUNTS)
    if width:
        keys = [sections[0] for name, sections in outputs.items() if is_key_or_value(name) and name[0] != "v"]
        keys += [sections[1] for sections in outputs.values() if len(sections) == 3]
        counts = [each // width for each in chain([inputs], *outputs.values()) if each and each % width == 0]
        key_value = key_value or (keys[0] // width if keys and keys[0] % width == 0 else None)
        query = query or (key_value * group if key_value and group else next(iter(counts), None))
        key_value = key_value or (None if group else math.gcd(*counts))
    if not (query := query or key_value):
        return None
    return Heads(query, math.gcd(query, key_value or query // (group or 1)), size)


def key_value_sections(name: str, sections: Sequence[int]) -> tuple[int, ...]:
    """Returns which sections of a layer's output are keys or values. Three sections are a query, a key and a value."""
    if len(sections) == 3:
        return 1, 2
    return tuple(range(len(sections))) if is_key_or_value(name) or (len(sections) == 2 and "kv" in name) else ()


def _attribute(module: nn.Module, keys: Sequence[str]) -> int | None:
    return next((value for key in keys if type(value := vars(module).get(key)) is int), None)
