"""Ranks with different releases of a library may compute different things, and no later check would say why."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata

from phalanx.errors import ConfigError


def loaded_versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in ("torch", "transformers")}
    return _own_version() | {name: str(module.__version__) for name, module in modules.items() if module}


def require_same_versions(by_rank: Sequence[Mapping[str, str]], host_names: Sequence[str]) -> None:
    """A library is compared among the ranks that have loaded it."""
    differences = []
    for library in dict.fromkeys(name for versions in by_rank for name in versions):
        first_with: dict[str, int] = {}
        for rank, versions in enumerate(by_rank):
            if library in versions:
                first_with.setdefault(versions[library], rank)
        if len(first_with) > 1:
            places = (f"{version} on rank {rank} ({host_names[rank]})" for version, rank in first_with.items())
            differences.append(f"{library} is {' and '.join(places)}")
    if differences:
        raise ConfigError(f"ranks must start alike, but {'; '.join(differences)}")


@cache
def _own_version() -> dict[str, str]:
    with suppress(metadata.PackageNotFoundError):  # a checkout that is only on the path
        return {"phalanx": metadata.version("phalanx")}
    return {}
