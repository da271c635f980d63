"""Gives the verdict on a job's records. What a rank says of itself outranks what the others' waits imply."""

import gc
import os
import signal
from pathlib import Path

from phalanx.diagnose.doctor.findings import Evidence, Finding, Status, Verdict
from phalanx.diagnose.doctor.records.loading import JobRecords, read_job
from phalanx.diagnose.doctor.records.mismatches import first_mismatch
from phalanx.diagnose.doctor.records.rank_status import ended, memory_of, raised
from phalanx.diagnose.doctor.records.stalls import explain_stall
from phalanx.diagnose.doctor.records.stragglers import find_stragglers
from phalanx.diagnose.doctor.records.user_collectives import missed_own_collective
from phalanx.errors import DataError, name_ranks
from phalanx.record.decoding import MALFORMED
from phalanx.record.folders import silence_path

_MOST_FINDINGS = 5
_LEAST_STALL_SECONDS, _STALL_IN_STEPS = 5, 3


def explain_records(folder: Path) -> Verdict:
    """Explains the attempt in `folder`. Raises `DataError` if nothing in it can be read."""
    collects = gc.isenabled()
    gc.disable()  # a million events and no cycle: looking for one would take a third of the time
    try:
        return _judge(read_job(folder))
    except MALFORMED as error:  # lines with a right checksum that no recorder wrote
        raise DataError(f"{folder}: its records are damaged ({error})") from error
    finally:
        if collects:
            gc.enable()


def _judge(job: JobRecords) -> Verdict:
    findings = missed_own_collective(job) or _own_causes(job)
    if not findings and (job.is_alarmed or job.has_failures or _is_stalled(job)):
        findings = explain_stall(job)
    findings = findings or _stopped(job) or _vanished(job) or find_stragglers(job)
    remarks = job.remarks[:_MOST_FINDINGS]
    if absent := set(range(job.size)) - job.ranks.keys():
        remarks.append(f"there is no usable record of {name_ranks(absent)}")
    running = [rank for rank in job.ranks.values() if not rank.has_ended and rank.is_running]
    if running and not (job.is_alarmed or job.has_failures or job.exits):
        step = running[0].step
        remarks.append(f"the job is still running, at step {step}" if step else "the job is still running")
    if silent := [path for number in job.ranks if (path := silence_path(job.folder, number)).exists()]:
        remarks.append(f"all ranks were once silent in the script's own code for `timeout`; {silent[0]} shows where")
    if len(findings) > _MOST_FINDINGS:
        remarks.append(f"{len(findings) - _MOST_FINDINGS} more findings are left out")
    is_whole = not (running or absent or job.remarks or job.is_alarmed or job.has_failures)
    status: Status = "problem" if findings else "healthy" if is_whole or _all_exited_well(job) else "unknown"
    remarks += [f"read the records of {len(job.ranks)} of {job.size} ranks in {job.folder}"]
    return Verdict(status, tuple(findings[:_MOST_FINDINGS]), tuple(remarks))


def _own_causes(job: JobRecords) -> list[Finding]:
    """Returns the mismatches, deaths and exceptions that the ranks or their launcher recorded, first cause first."""
    timed = raised(job)
    if (mismatch := first_mismatch(job)) and all(when > mismatch[0] for when, _ in timed):
        return [mismatch[1]]  # which may abort a backend, or break any later code
    deaths = []
    for number, (code, _) in job.exits.items():
        ending = job.ranks[number].ending if number in job.ranks else {}
        # A script may have recovered from its failure.
        accounts = {"alarm", "stop"} if code == -signal.SIGKILL else {"failure", "alarm", "stop"}
        if code not in (0, os.EX_TEMPFAIL) and not ending.keys() & accounts:
            deaths.append(ended(job, number, code))
    if job.is_alarmed and (stall := explain_stall(job)) and not timed:
        return stall  # any death came later
    # A script that catches the loss of a peer may exit with a code of its own, and has then recorded a failed wait.
    exits = [each for each in deaths if each.kind != "rank_killed" and not _lost_a_peer(job, each.ranks[0])]
    kills = [each for each in deaths if each.kind == "rank_killed"]
    return [*kills, *(finding for _, finding in sorted(timed, key=lambda pair: pair[0]))] or exits


def _lost_a_peer(job: JobRecords, number: int) -> bool:
    return number in job.ranks and job.ranks[number].has_failed_wait


def _is_stalled(job: JobRecords) -> bool:
    """Returns whether a job that runs or was killed had stalled, though its watchdog had not yet timed out."""
    longest = max((step.seconds for rank in job.ranks.values() for step in rank.steps[1:][-8:]), default=0)
    return job.quiet > max(_LEAST_STALL_SECONDS, _STALL_IN_STEPS * longest)


def _stopped(job: JobRecords) -> list[Finding]:
    if stopped := [rank for rank in job.ranks.values() if "stop" in rank.ending]:
        rank = max(stopped, key=lambda rank: bool(rank.ending["stop"]))  # one that had a signal
        name = rank.ending["stop"]
        kind, cause = ("preemption", name) if name else ("time_limit", "Slurm's time limit")
        summary = f"the job was stopped by {cause} before its end, and saved its work"
        return [Finding(kind, (), None, summary, "Run the same command to go on.", (rank.cite(None, cause),))]
    if job.signal and not _all_exited_well(job):
        summary, evidence = f"the launcher received {job.signal}", Evidence(str(job.folder), None, job.signal)
        return [Finding("preemption", (), None, summary, "Resume from the last checkpoint.", (evidence,))]
    return []


def _vanished(job: JobRecords) -> list[Finding]:
    """Finds the ranks that ended without recording why, and for which no rank was seen to wait."""
    gone = [n for n, rank in job.ranks.items() if not (rank.has_ended or rank.is_running or n in job.exits)]
    if len(gone) < max(job.size, 2):
        return [ended(job, number, None) for number in gone if number not in job.ended_by_launcher]
    largest = max(job.ranks.values(), key=lambda rank: rank.heartbeat.memory)
    summary = f"all ranks were killed together; rank {largest.identity.rank} was the largest{memory_of(largest)}"
    advice = "See who ended the job: a scheduler's time or memory limit (`sacct -j JOB`), a user, or a reboot."
    return [Finding("rank_killed", (), largest.step, summary, advice, (largest.cite(*largest.doing),))]


def _all_exited_well(job: JobRecords) -> bool:
    return len(job.exits) == job.size and not any(code for code, _ in job.exits.values())
