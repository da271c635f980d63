"""Races contenders in one run.

A machine's speed drifts, so contenders take turns and only times from the same round are compared.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    warmup: int = 1,
    calls: int = 1,
    before_turn: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Each contender's seconds in each round: the median of `calls` calls. `before_turn` is not timed."""
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(warmup + rounds):
        first = index % len(names)  # going first, on a cold cache, falls to each in turn
        for name in names[first:] + names[:first]:
            before_turn()
            times[name].append(statistics.median(_seconds(contenders[name]) for _ in range(calls)))
    return {name: seconds[warmup:] for name, seconds in times.items()}


def print_ratio(title: str, times: Mapping[str, Sequence[float]], ours: str, peer: str, target: float | None) -> bool:
    """Prints how many times faster `ours` was than `peer`, and returns whether the median meets the target."""
    ratios = [theirs / mine for mine, theirs in zip(times[ours], times[peer], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    met = target is None or median >= target
    verdict = "" if target is None else f"  target {target:g}x {'met' if met else 'MISSED'}"
    spent = ", ".join(f"{name} {1e3 * statistics.median(times[name]):.4g} ms" for name in (ours, peer))
    print(f"{title:<42}{median:7.2f}x (quartiles {low:.2f} to {high:.2f}){verdict}  [{spent}]", flush=True)
    return met


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
