"""Where ranks disagree, the fewer are taken to be wrong."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

Choice = TypeVar("Choice", bound=Hashable)


def dissenters(choices: Mapping[int, Choice]) -> tuple[tuple[int, ...], list[tuple[Choice, list[int]]]]:
    """The ranks outside the largest side, or all if no side is the largest; and the sides, smallest first."""
    grouped: dict[Choice, list[int]] = {}
    for rank in sorted(choices):
        grouped.setdefault(choices[rank], []).append(rank)
    sides = sorted(grouped.items(), key=lambda side: len(side[1]))
    is_tied = len(sides) > 1 and len(sides[-1][1]) == len(sides[-2][1])
    return tuple(sorted(rank for _, ranks in (sides if is_tied else sides[:-1]) for rank in ranks)), sides
