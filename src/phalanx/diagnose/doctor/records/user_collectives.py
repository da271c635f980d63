"""Finds ranks that never reached a collective of the script's own, which no record holds."""

import re
from typing import Any

from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.records.loading import JobRecords, RankRecord
from phalanx.diagnose.doctor.records.rank_status import frames_of, is_secondary, place_of, position_of, stack_of
from phalanx.errors import name_ranks

_TIMED_OUT = re.compile(r"Timed out waiting \d+ ?ms for (recv|send) operation")
_ADVICE = (
    "Every rank must reach the script's own collectives. If that rank's work is expected to be slow, increase "
    "`timeout`, or do it on all ranks at once."
)


def missed_own_collective(job: JobRecords) -> list[Finding]:
    return _by_the_watchdog(job) or _by_the_backend(job)


def _by_the_watchdog(job: JobRecords) -> list[Finding]:
    """Uses the watchdog's note that a rank was inside such a collective when it gave up."""
    waiting = [number for number, rank in job.ranks.items() if rank.ending.get("in_own_collective")]
    culprits = sorted(job.ranks.keys() - set(waiting))
    if not (waiting and culprits) or any(rank.unfinished or rank.failure for rank in job.ranks.values()):
        return []
    first = job.ranks[culprits[0]]
    evidence = *position_of(first), *stack_of(job.ranks[waiting[0]])
    summary = _summary(first, culprits, "did not come to", waiting)
    return [Finding("missing_rank", tuple(culprits), first.step, summary, _ADVICE, evidence)]


def _by_the_backend(job: JobRecords) -> list[Finding]:
    """Uses Gloo's errors, if nothing else went wrong. The ranks that raised them are then the victims."""
    failed = {number: rank.failure for number, rank in job.ranks.items() if rank.failure}
    others = {number: rank for number, rank in job.ranks.items() if number not in failed}
    if not (failed and all(map(_gave_up_waiting, failed.values()))) or any(each.unfinished for each in others.values()):
        return []
    if any(job.exits[number][0] for number in others.keys() & job.exits.keys()):
        return []
    timed_out = [number for number, failure in failed.items() if _TIMED_OUT.search(failure["message"])]
    # After a timeout, a rank that has left may have done so since.
    culprits = sorted(others if timed_out else (number for number, rank in others.items() if "left" in rank.ending))
    if not culprits:
        return []
    first, witness = others[culprits[0]], (timed_out or [*failed])[0]
    deed = "did not come to" if timed_out else "exited before"
    summary = _summary(first, culprits, deed, [*failed])
    evidence = first.cite(*first.doing), *frames_of(job.ranks[witness], failed[witness])
    return [Finding("missing_rank", tuple(culprits), first.step, summary, _ADVICE, evidence)]


def _summary(first: RankRecord, culprits: list[int], deed: str, waiting: list[int]) -> str:
    return (
        f"{name_ranks(culprits)} {deed} a collective of the script's own, in which {name_ranks(waiting)} waited; "
        f"rank {culprits[0]} was last {place_of(first)}"
    )


def _gave_up_waiting(failure: dict[str, Any]) -> bool:
    is_from_gloo = not failure.get("ours") and "gloo" in failure["message"]
    return is_from_gloo and (is_secondary(failure) or bool(_TIMED_OUT.search(failure["message"])))
