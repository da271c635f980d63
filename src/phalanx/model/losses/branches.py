"""Tells which of the ranks' means are one term of the loss, where the ranks took different ways through its code.

The two arms of `if padded: ... else: ...` compute one mean, and `if a.any(): ...` followed by `if b.any(): ...`
computes two. What tells them apart is how many of the decisions that all ranks made came before the mean.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Branches:
    """The call sites of one run of a loss."""

    decisions: Counter[str] = field(default_factory=Counter)  # where Python read a condition or a count
    reductions: set[str] = field(default_factory=set)

    def place_of_reduction(self, site: str) -> "Place":
        self.reductions.add(site)
        return Place(site, dict(self.decisions), self)


class Place(NamedTuple):
    site: str
    before: Mapping[str, int]  # the decisions so far
    run: Branches

    def describe(self) -> list[Any]:
        """Returns it as JSON, once the run has ended."""
        return [self.site, self.before, dict(self.run.decisions), sorted(self.run.reductions)]


# For each key, a mean's count and its described place.
Means = Mapping[str, tuple[float, Any]]


def total_counts(by_part: Sequence[Means]) -> list[dict[str, float]]:
    """Takes the means of each part of a batch, and returns their total counts under each part's own keys.

    Between two decisions, means are matched in order if all parts that have any have as many, and else by their keys.
    """
    stages = _stages(by_part)
    sizes = [Counter(stage.values()) for stage in stages]
    in_order = {stage: len({each[stage] for each in sizes} - {0}) == 1 for size in sizes for stage in size}
    names: list[dict[str, Any]] = []
    totals: Counter[Any] = Counter()
    for means, stage_of in zip(by_part, stages, strict=True):
        seen: Counter[int] = Counter()
        names.append({})
        for key, stage in stage_of.items():
            seen[stage] += 1
            names[-1][key] = name = stage, seen[stage] if in_order[stage] else key
            totals[name] += means[key][0]  # type: ignore[assignment]
    return [{key: totals[name] for key, name in named.items()} for named in names]


def _stages(by_part: Sequence[Means]) -> list[dict[str, int]]:
    """Counts the shared decisions before each mean."""
    places = [[place for _, place in means.values()] for means in by_part if means]
    shared: list[str] = []
    if places and all(map(all, places)) and not _has_replaced_a_mean(places):
        first, *others = (part[0][2] for part in places)
        shared = [site for site, times in first.items() if all(each.get(site) == times for each in others)]
    return [
        {key: sum(place[1].get(site, 0) for site in shared) for key, (_, place) in means.items()} for means in by_part
    ]


def _has_replaced_a_mean(places: Sequence[Sequence[Any]]) -> bool:
    """Whether a part computed a mean that another uses, and then a new one in its place, as in `if padded: loss = `."""
    used = [{place[0] for place in part} for part in places]
    computed = [set(part[0][3]) for part in places]
    return any(
        (theirs & own_computed) - own and own - their_computed
        for own, own_computed in zip(used, computed, strict=True)
        for theirs, their_computed in zip(used, computed, strict=True)
    )
