"""Checks that ranks start alike: with the same libraries, settings, model and data."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from phalanx.config.differences import differences
from phalanx.distributed.group import Group
from phalanx.errors import ConfigError, UsageError

_ALIKE = "ranks must start alike, but"
_MOST_LISTED = 8


def first_different(by_rank: Sequence[object]) -> int:
    """Returns the first rank whose value is not rank 0's, or 0."""
    return next((rank for rank, value in enumerate(by_rank) if value != by_rank[0]), 0)


def require_same_start(group: Group, facts: Mapping[str, Any], what: str, *, ordered: bool = False) -> None:
    """Raises on all ranks unless their JSON `facts` are equal. Only digests travel if they are."""
    digest = hashlib.sha256(json.dumps(facts, sort_keys=not ordered).encode()).hexdigest()
    if odd := first_different(group.exchange(digest, what=what)):
        by_rank = group.exchange(facts if group.rank in (0, odd) else None, what=what)
        found = differences(by_rank[0], by_rank[odd])
        unlike = {key: {"rank 0": first, f"rank {odd}": other} for key, first, other in found}
        if not unlike:
            raise UsageError(f"{_ALIKE} ranks 0 and {odd} define their parameters in different orders")
        raise UsageError(_describe(unlike))


def require_same_versions(by_rank: Sequence[Mapping[str, str]], node_names: Sequence[str]) -> None:
    """Compares each library among the ranks that have loaded it. It needs no group, since it precedes them all."""
    found: dict[str, dict[str, str]] = {}
    for rank, versions in enumerate(by_rank):
        for library, version in versions.items():
            if version not in found.setdefault(library, {}).values():
                found[library][f"rank {rank} ({node_names[rank]})"] = version
    if unlike := {library: by_place for library, by_place in found.items() if len(by_place) > 1}:
        raise ConfigError(_describe(unlike))


def loaded_versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in ("torch", "transformers")}
    return _own_version() | {name: str(module.__version__) for name, module in modules.items() if module}


def _describe(unlike: Mapping[str, Mapping[str, Any]]) -> str:
    """Words each fact's values, by the rank that has them."""
    listed = [
        f"{key} is " + " and ".join(f"{_shown(value)} on {place}" for place, value in by_place.items())
        for key, by_place in unlike.items()
    ]
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED} more"]
    return f"{_ALIKE} {'; '.join(listed)}"


def _shown(value: Any) -> str:
    if value is None:
        return "absent"
    return value if isinstance(value, str) else json.dumps(value)


@cache
def _own_version() -> dict[str, str]:
    with suppress(metadata.PackageNotFoundError):  # a checkout that is only on the path
        return {"phalanx": metadata.version("phalanx")}
    return {}
