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

_MOST_LISTED = 8


def first_different(by_rank: Sequence[object]) -> int:
    """Returns the first rank whose value is not rank 0's, or 0."""
    return next((rank for rank, value in enumerate(by_rank) if value != by_rank[0]), 0)


def require_same_start(group: Group, facts: Mapping[str, Any], what: str, *, ordered: bool = False) -> None:
    """Raises on all ranks unless their JSON `facts` are equal. Only digests travel if they are."""
    digest = hashlib.sha256(json.dumps(facts, sort_keys=not ordered).encode()).hexdigest()
    if odd := first_different(group.exchange(digest, what=what)):
        by_rank = group.exchange(facts if group.rank in (0, odd) else None, what=what)
        raise UsageError(_unlike_start(by_rank[0], by_rank[odd], "rank 0", f"rank {odd}"))


def require_same_versions(by_rank: Sequence[Mapping[str, str]], node_names: Sequence[str]) -> None:
    """Compares each library among the ranks that have loaded it. It needs no group, since it precedes them all."""
    first_with: dict[str, int] = {}
    for rank, versions in enumerate(by_rank):
        for library, version in versions.items():
            first = first_with.setdefault(library, rank)
            if by_rank[first][library] != version:
                shared = [name for name in versions if name in by_rank[first]]
                theirs, ours = ({name: by_rank[each][name] for name in shared} for each in (first, rank))
                places = (f"rank {each} ({node_names[each]})" for each in (first, rank))
                raise ConfigError(_unlike_start(theirs, ours, *places))


def loaded_versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in ("torch", "transformers")}
    return _own_version() | {name: str(module.__version__) for name, module in modules.items() if module}


def _unlike_start(first: Mapping[str, Any], other: Mapping[str, Any], here: str, there: str) -> str:
    listed = [f"{key} is {_shown(a)} on {here} and {_shown(b)} on {there}" for key, a, b in differences(first, other)]
    if not listed:
        listed = [f"{here} and {there} define their parameters in different orders"]
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED} more"]
    return f"ranks must start alike, but {'; '.join(listed)}"


def _shown(value: Any) -> str:
    if value is None:
        return "absent"
    return value if isinstance(value, str) else json.dumps(value)


@cache
def _own_version() -> dict[str, str]:
    with suppress(metadata.PackageNotFoundError):  # a checkout that is only on the path
        return {"phalanx": metadata.version("phalanx")}
    return {}
