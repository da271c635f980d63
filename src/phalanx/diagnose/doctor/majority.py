"""Decides which ranks to blame where ranks disagree: the minority."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.errors import name_ranks

Choice = TypeVar("Choice", bound=Hashable)


def find_minority(choices: Mapping[int, Choice]) -> tuple[tuple[int, ...], list[tuple[Choice, list[int]]]]:
    """Returns the ranks outside the largest side (all of them in a tie), and the sides, smallest first."""
    grouped: dict[Choice, list[int]] = {}
    for rank in sorted(choices):
        grouped.setdefault(choices[rank], []).append(rank)
    sides = sorted(grouped.items(), key=lambda side: len(side[1]))
    is_tied = len(sides) > 1 and len(sides[-1][1]) == len(sides[-2][1])
    return tuple(sorted(rank for _, ranks in (sides if is_tied else sides[:-1]) for rank in ranks)), sides


def mismatch_finding(
    name: str, calls: Mapping[int, str], quote: Callable[[int], Evidence], step: int | None = None
) -> Finding:
    """Blames the minority for an operation that the ranks issued as different `calls`."""
    culprits, sides = find_minority(calls)
    told = ", but ".join(f"{call} on {name_ranks(ranks)}" for call, ranks in sides[:3])
    evidence = tuple(quote(ranks[0]) for _, ranks in sides[:3])
    kind = "collective_mismatch"
    return Finding(kind, culprits, step, f"Operation {name} is {told}.", ADVICE[kind], evidence)
