"""Finds the first rank that differs from rank 0."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from phalanx.distributed.group import Group


def first_odd(by_rank: Sequence[object]) -> int:
    """The first rank whose value is not rank 0's, or 0."""
    return next((rank for rank, value in enumerate(by_rank) if value != by_rank[0]), 0)


def first_unlike(host: Group, facts: Any, what: str, *, in_order: bool) -> tuple[int, Any, Any] | None:
    """The first rank whose JSON `facts` are not rank 0's, then rank 0's and its own. Only digests travel if none is."""
    digests = host.exchange(hashlib.sha256(json.dumps(facts, sort_keys=not in_order).encode()).hexdigest(), what=what)
    if not (odd := first_odd(digests)):
        return None
    everyone = host.exchange(facts if host.rank in (0, odd) else None, what=what)
    return odd, everyone[0], everyone[odd]
