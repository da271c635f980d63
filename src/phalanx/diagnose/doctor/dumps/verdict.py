"""Gives the verdict on a job's dumps: a mismatch, or else a stall, or else a straggler."""

from collections import Counter
from collections.abc import Sequence

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.dumps.job import JobDumps
from phalanx.diagnose.doctor.dumps.schema import Dump
from phalanx.diagnose.doctor.dumps.stalls import DumpStalls
from phalanx.diagnose.doctor.findings import Finding, Verdict
from phalanx.diagnose.doctor.majority import mismatch_finding
from phalanx.errors import name_ranks

# A straggler is this late so many times, and for this share of the time. Less may be the skew of the nodes' clocks.
_LATE_NANOSECONDS, _LATE_TIMES, _LATE_SHARE = 200_000_000, 5, 0.3


def explain_dumps(dumps: Sequence[Dump]) -> Verdict:
    job = JobDumps(dumps)
    damaged = [f"{dump.file} was not read: {dump.damage}" for dump in dumps if dump.damage]
    remarks = [*job.remarks, *damaged[:3]]
    if len(damaged) > 3:
        remarks.append(f"{len(damaged) - 3:,} more dumps were not read")
    if lacking := [rank for rank in job.absent if rank not in job.damaged]:
        remarks.append(f"there is no dump of {name_ranks(lacking)}")
    if findings := _mismatch(job) or DumpStalls(job).findings() or _vanished(job) or _stragglers(job):
        return Verdict("problem", tuple(findings), tuple(remarks))
    counters = [each for dump in job.dumps.values() for each in dump.counters.values()]
    is_idle = bool(counters) and all(enqueued == completed for enqueued, completed in counters)
    if not (is_idle or job.users):
        remarks.append("the dumps hold no operation; TORCH_FR_BUFFER_SIZE must be above 0 when the job starts")
        return Verdict("unknown", (), tuple(remarks))
    remarks.append(f"no operation is open in the dumps of {name_ranks(job.dumps)}")
    return Verdict("unknown" if job.absent or damaged else "healthy", (), tuple(remarks))


def _mismatch(job: JobDumps) -> list[Finding]:
    """Finds the first collective that differs between its ranks. Later ones may differ only because of it."""
    differing = [
        holders
        for (group, _), holders in job.collectives.items()
        if len({(each.name, each.data) for each in holders.values()}) > 1
        if group not in job.mixed or not any(each.is_done for each in holders.values())
    ]
    if not differing:
        return []
    holders = min(differing, key=lambda holders: min((each.created, each.entry) for each in holders.values()))
    rank, entry = next(iter(holders.items()))
    name = f"{entry.sequence} of {job.dumps[rank].title(entry.group)}"
    calls = {rank: each.call for rank, each in holders.items()}
    return [mismatch_finding(name, calls, lambda rank: job.dumps[rank].quote(holders[rank]))]


def _vanished(job: JobDumps) -> list[Finding]:
    """Blames the ranks without a dump. Gloo retires failed operations too, so nothing else shows a rank's death."""
    if not (0 < len(job.absent) <= job.most_blamed and any(dump.gloo for dump in job.dumps.values())):
        return []
    summary = f"Only {name_ranks(job.absent)} left no readable dump. The others' last operation may have failed."
    evidence = job.last_entries([*job.absent[:2], min(job.dumps)])
    return [Finding("missing_rank", tuple(job.absent), None, summary, ADVICE["missing_rank"], evidence)]


def _stragglers(job: JobDumps) -> list[Finding]:
    """Finds the ranks that keep reaching collectives long after all others, and seldom wait themselves."""
    late: Counter[int] = Counter()
    waited: Counter[int] = Counter()
    times: Counter[int] = Counter()
    examples = {}
    for holders in job.collectives.values():
        arrivals = sorted((each.created, rank) for rank, each in holders.items() if each.created)
        if len(arrivals) > 1 and (gap := arrivals[-1][0] - arrivals[-2][0]) >= _LATE_NANOSECONDS:
            rank = arrivals[-1][1]
            late[rank], times[rank], examples[rank] = late[rank] + gap, times[rank] + 1, holders[rank]
            waited.update({other: gap for _, other in arrivals[:-1]})
    culprits = []
    for rank, count in times.items():
        operations = job.dumps[rank].operations
        span = operations[-1].created - operations[0].created
        if count >= _LATE_TIMES and _LATE_SHARE * span <= late[rank] <= 1.25 * span and waited[rank] < late[rank] / 2:
            culprits.append(rank)
    if not culprits:
        return []
    worst = max(culprits, key=late.__getitem__)
    seconds = late[worst] / times[worst] / 1e9
    summary = f"Rank {worst} came last to {times[worst]} collectives, on average {seconds:.2g} s after all others."
    evidence = (job.dumps[worst].quote(examples[worst]),)
    return [Finding("straggler", tuple(sorted(culprits)), None, summary, ADVICE["straggler"], evidence)]
