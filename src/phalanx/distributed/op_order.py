"""Turns ranks that issued different operations into an error that names both, before any weight changes."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from phalanx.distributed.group import Group
from phalanx.errors import UsageError
from phalanx.record import recorder
from phalanx.record.recorder import COMPARING


def summaries(groups: Sequence[Group]) -> dict[str, str]:
    """Returns a checksum of each group's operations, to add to an exchange that all ranks make anyway."""
    return {group.journal.label: group.journal.summary for group in groups if group.journal.issued}


def require_same_operations(host: Group, groups: Sequence[Group], by_rank: Sequence[Mapping[str, str]]) -> None:
    """Compares all ranks' `summaries`. Every rank raises, or none."""
    issued = {group.journal.label: group.journal.issued for group in groups}
    for group in groups:
        group.journal.compared()
    if not (odd := _first_odd_pair(by_rank)):
        return
    label, first, other = odd
    recorder.end(uneven=label)
    everyone = host.exchange(issued[label] if host.rank in (first, other) else None, what=COMPARING)
    pairs = zip_longest(everyone[first], everyone[other], fillvalue="nothing")
    ours, theirs = next((pair for pair in pairs if pair[0] != pair[1]), ("some operations", "others"))
    raise UsageError(
        f"the ranks of group '{label.partition('#')[0]}' must issue the same operations in the same order, but rank "
        f"{first} issued {ours} where rank {other} issued {theirs}; the result was not used"
    ).blaming()


def _first_odd_pair(by_rank: Sequence[Mapping[str, str]]) -> tuple[str, int, int] | None:
    firsts: dict[str, int] = {}
    for rank, summaries in enumerate(by_rank):
        for label, summary in summaries.items():
            if by_rank[first := firsts.setdefault(label, rank)][label] != summary:
                return label, first, rank
    return None
