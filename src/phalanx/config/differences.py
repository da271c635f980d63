"""Compares nested settings."""

from collections.abc import Iterator, Mapping
from typing import Any


def differences(first: Mapping[str, Any], other: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields each dotted key whose values differ, with both values. A key that is absent counts as null."""
    for key in {**first, **other}:
        one, two = first.get(key), other.get(key)
        if isinstance(one, dict) and isinstance(two, dict):
            yield from differences(one, two, f"{prefix}{key}.")
        elif one != two:
            yield prefix + key, one, two
