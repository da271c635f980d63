"""Gives the verdict on a job's logs, by telling the first cause from the secondary errors."""

import re
from collections.abc import Sequence
from dataclasses import replace

from phalanx.diagnose.doctor.findings import Evidence, Finding, Verdict
from phalanx.diagnose.doctor.formatting import shorten
from phalanx.diagnose.doctor.logs.lines import ProcessId
from phalanx.diagnose.doctor.logs.parser import EXCEPTION, STALE, Log, LogEvent, LoggedAttempt
from phalanx.diagnose.doctor.logs.tracebacks import is_notice
from phalanx.diagnose.doctor.logs.watchdog import NcclWatchdogLines
from phalanx.diagnose.doctor.signatures import SignatureRole, table
from phalanx.errors import name_ranks

_ENDED_BY_SCHEDULER = ("time_limit", "preemption")
# A rank that fails of the second kind often reports the first as well, and sooner.
_MORE_SPECIFIC = {"cuda_error": ("gpu_hardware", "cuda_oom", "duplicate_gpu"), "disk_full": ("shm_too_small",)}
_OUT_OF_MEMORY = ("cuda_oom", "host_oom")
_IMPOSSIBLE = re.compile(r"allocate (?:more than 1EB|\d{4,}\.\d+ GiB|\d{13,} bytes)")  # a size read from garbage
_EXIT = re.compile(r"(?:exitcode *: |return code = |exit code )(?:[1-9]|(?P<abort>-6\b))")
_NEAR = 200  # lines in which an exception may be followed by the one that it passes on
_MOST_EVIDENCE, _MOST_FINDINGS = 4, 8


def explain_logs(logs: Sequence[Log]) -> Verdict:
    """Explains the logs of one job. Their attempts are matched up from the last one backwards."""
    depth = max(len(log.attempts) for log in logs)
    attempt_sets = [[log.attempts[-back] for log in logs if back <= len(log.attempts)] for back in range(depth, 0, -1)]
    findings = [finding for log in logs for finding in log.table.findings()]
    remarks = [remark for log in logs for remark in log.remarks]
    latest: list[Finding] = []
    for attempts in attempt_sets:
        latest = _explain(attempts, is_last=attempts is attempt_sets[-1])
        findings += latest
    last = attempt_sets[-1]
    is_finished = any(attempt.is_finished for attempt in last)
    if depth > 1 and findings:
        outcome = "" if latest else ", and the last finished" if is_finished else ", and the last shows no problem"
        remarks.append(f"the log holds {depth} attempts{outcome}")
    remarks += list(dict.fromkeys(remark for attempt in last for remark in attempt.series.recoveries))[:3]
    if findings:
        return Verdict("problem", _merged(findings), tuple(remarks))
    if errors := [
        event for attempt in last for event in attempt.events if event.signature.role is not SignatureRole.HINT
    ]:
        line = errors[-1].line
        remarks.append(f"an error that did not end the job is at {line.file}:{line.number}: {shorten(line.body, 120)}")
    if is_finished or (any(log.table.rows for log in logs)):
        return Verdict("healthy", (), tuple(remarks))
    steps = [attempt.series.step for attempt in last if attempt.series.step is not None]
    when = f" after step {max(steps)}" if steps else ""
    remarks.append(
        f"the log stops{when} with no failure and no sign of an end: the job "
        "may be running, hung, or killed without a word. If it hangs, `py-spy dump --pid PID` shows where each rank is"
    )
    return Verdict("unknown", (), tuple(remarks))


def _explain(attempts: list[LoggedAttempt], *, is_last: bool) -> list[Finding]:
    is_finished = any(attempt.is_finished for attempt in attempts)
    failure = _failure(attempts)
    # A later attempt that went back to a checkpoint has left these anomalies behind, unless they are what it died of.
    anomalies = [each for attempt in attempts for each in attempt.series.findings(is_finished=is_finished)]
    nonfatal = [event for attempt in attempts for event in attempt.events if event.role is SignatureRole.NONFATAL]
    kinds = {event.signature.kind: event for event in reversed(nonfatal)}
    if any(attempt.has_saved for attempt in attempts):
        kinds.pop("model_not_saved", None)
    anomalies = anomalies if is_last or failure else []
    return [*anomalies, *failure, *(_finding_of(event, nonfatal, attempts) for event in kinds.values())]


def _failure(attempts: list[LoggedAttempt]) -> list[Finding]:
    events = [event for attempt in attempts for event in _before_the_end(attempt.events)]
    if not any(map(_shows_failure, events)):
        return []
    events = _with_first_exit(_without_garbage(events))
    first = min(events, key=_priority)
    if first.signature.kind in _ENDED_BY_SCHEDULER:  # it may have hung until then
        earlier = [event for event in events if event.signature.kind not in _ENDED_BY_SCHEDULER]
        if (
            earlier
            and _priority(cause := min(earlier, key=_priority))[0] < SignatureRole.HINT
            and _came_before(cause, first)
        ):
            return [*_findings(cause, earlier, attempts), _finding_of(first, events, attempts)]
    return _findings(first, events, attempts)


def _without_garbage(events: list[LogEvent]) -> list[LogEvent]:
    """Drops impossible allocations after a timeout, since a timed-out operation leaves garbage for a size."""
    waits = [event for event in events if event.role is SignatureRole.WAIT and not event.is_survived]
    return [
        event
        for event in events
        if not (_IMPOSSIBLE.search(event.line.body) and any(_came_before(wait, event) for wait in waits))
    ]


def _with_first_exit(events: list[LogEvent]) -> list[LogEvent]:
    """Promotes a launcher's report of an exit to a cause, if the other ranks lost that rank only afterwards."""
    victims = [
        event
        for event in events
        if event.role in (SignatureRole.NETWORK, SignatureRole.WAIT) or event.signature.kind == "missing_rank"
        if not event.is_survived
    ]
    if not any(victim.role < SignatureRole.HINT for victim in victims):
        return events
    printers = {victim.line.who for victim in victims}
    files = {victim.line.file for victim in victims}
    files_with_victims: set[str] = set()  # the files in which a victim has spoken so far
    is_victim = set(map(id, victims))
    for index, event in enumerate(events):
        if id(event) in is_victim:
            files_with_victims.add(event.line.file)
        elif (
            event.role is SignatureRole.SECONDARY
            and event.line.file not in files_with_victims
            and (code := _EXIT.search(event.line.body))
        ):
            # Across files there is no order, so the rank must be known, and known not to have waited.
            is_named = any(who.scope == "rank" for who in event.culprits) and None not in printers
            is_first = event.line.file in files or (is_named and not code["abort"])
            if is_first and printers.isdisjoint(event.culprits):
                return [*events[:index], replace(event, role=SignatureRole.KILL), *events[index + 1 :]]
    return events


def _findings(first: LogEvent, events: list[LogEvent], attempts: list[LoggedAttempt]) -> list[Finding]:
    first = _most_specific(first, events)
    finding = _finding_of(first, events, attempts)
    if first.role is not SignatureRole.WAIT and (first.role, finding.kind) != (SignatureRole.SECONDARY, "missing_rank"):
        return [finding]
    watchdogs = NcclWatchdogLines.joined(attempt.watchdogs for attempt in attempts)
    finding = replace(finding, summary=finding.summary + watchdogs.describe() + _who_waited(events))
    return [culprit, finding] if (culprit := watchdogs.culprit(first.step)) else [finding]


def _who_waited(events: list[LogEvent]) -> str:
    """Names the ranks that report waiting. Silence is only a lead: the first to give up often ends the others."""
    victims = (
        event.line.who for event in events if event.role is SignatureRole.WAIT or event.signature.kind == "missing_rank"
    )
    ranks = {who.number for who in victims if who and who.scope == "rank"}
    silent = set(range(max(ranks, default=0))) - ranks
    lead = f", but not by {name_ranks(silent)}" if 0 < len(silent) < len(ranks) else ""
    return f" Waiting is reported by {name_ranks(ranks)}{lead}." if ranks else ""


def _before_the_end(events: list[LogEvent]) -> list[LogEvent]:
    """Leaves out what ranks print as they are taken down: by the scheduler, or by their own timeout."""
    kept, is_cancelled = [], False
    timed_out: set[ProcessId | None] = set()
    for event in events:
        kind = event.signature.kind
        is_vague = kind in ("rank_exception", "cuda_error") and event.line.who in timed_out
        is_vague |= kind in _OUT_OF_MEMORY and bool(event.line.who) and event.line.who in timed_out
        is_late = (
            event.role in (SignatureRole.KILL, SignatureRole.NETWORK)
            and timed_out
            and kind not in ("missing_rank", "infiniband")
        )
        is_late = is_late or (event.role is SignatureRole.KILL and is_cancelled)
        is_cancelled |= "CANCELLED AT" in event.line.body
        if event.role is not SignatureRole.NONFATAL and not is_vague and not is_late:
            kept.append(event)
        if event.role is SignatureRole.WAIT and event.is_fatal:
            timed_out |= {event.line.who, None}
        if kind in _ENDED_BY_SCHEDULER:
            break
    return kept


def _shows_failure(event: LogEvent) -> bool:
    is_warning = event.role is SignatureRole.SECONDARY and ("WARN" in event.line.body or is_notice(event.line.body))
    return event.is_fatal or not (event.is_survived or event.role is SignatureRole.HINT or is_warning)


def _came_before(event: LogEvent, other: LogEvent) -> bool:
    return event.line.file != other.line.file or event.line.number <= other.line.number


def _priority(event: LogEvent) -> tuple[int, int]:
    """Returns a key for `min`, which keeps the first among equals. Of survived errors, the last is the likeliest."""
    if event.role is SignatureRole.SECONDARY:
        return SignatureRole.SECONDARY, table().index(event.signature) if event.signature in table() else 0
    if event.is_survived or event.role is SignatureRole.HINT:
        is_stale = event.steps_after >= STALE
        return (SignatureRole.NONFATAL if is_stale else SignatureRole.HINT), -event.line.number
    return event.role, 0


def _most_specific(first: LogEvent, events: list[LogEvent]) -> LogEvent:
    """Returns a more specific error of the same rank, if there is one."""
    more_specific = _MORE_SPECIFIC.get(first.signature.kind, ())
    for event in events:
        is_same_rank = event.line.who == first.line.who or not (event.line.who and first.line.who)
        if is_same_rank and event.role is SignatureRole.CAUSE and not event.is_survived:
            is_named = event.signature.kind not in ("rank_exception", *_ENDED_BY_SCHEDULER)
            is_near = event.line.file != first.line.file or abs(event.line.number - first.line.number) < _NEAR
            if event.signature.kind in more_specific or (first.signature is EXCEPTION and is_named and is_near):
                return replace(event, culprits=event.culprits or first.culprits)
    return first


def _finding_of(first: LogEvent, events: list[LogEvent], attempts: list[LoggedAttempt]) -> Finding:
    """Returns the finding for `first`, with the other ranks that failed in the same way."""
    signature = first.signature
    alike = [
        event
        for event in events
        if (event.signature, event.role, event.is_survived) == (signature, first.role, first.is_survived)
        if signature is not EXCEPTION or event.summary.partition(": ")[0] == first.summary.partition(": ")[0]
    ]
    has_victims = any(event.role is SignatureRole.WAIT or event.signature.kind == "missing_rank" for event in events)
    culprits = [who for event in (first, *alike) for who in event.culprits]
    if first.role is SignatureRole.SECONDARY:
        culprits = [] if has_victims else first.culprits
    elif not culprits and (signature.kind == "host_oom" or not (signature.victim or has_victims)):
        # The launcher names the first of its ranks to fail.
        roles = (SignatureRole.KILL,) if signature.victim else (SignatureRole.KILL, SignatureRole.SECONDARY)
        culprits = next((event.culprits for event in events if event.role in roles and event.culprits), [])
    ranks = {rank for who in culprits if (rank := _global(who, attempts)) is not None}
    others = [event.evidence[0] for event in alike if event.line != first.line and event.culprits != first.culprits]
    summary, evidence = first.summary, (*first.evidence, *others[:1])
    hints = [
        event for event in events if event.signature.role is SignatureRole.HINT and event.signature is not signature
    ]
    if hint := next((event for event in reversed(hints) if event.signature.kind == signature.kind), None):
        summary, evidence = f"{summary} {hint.summary}", (*evidence, *hint.evidence)
    return Finding(signature.kind, tuple(sorted(ranks)), first.step, summary, signature.advice, evidence)


def _global(who: ProcessId, attempts: list[LoggedAttempt]) -> int | None:
    """Returns a process's global rank, if the logs tell it."""
    if who.scope == "task":
        return None if any(attempt.has_launcher for attempt in attempts) else who.number
    if who.scope == "local":
        told = {attempt.ranks[who.number] for attempt in attempts if who.number in attempt.ranks}
        return who.number if not told else told.pop() if len(told) == 1 else None
    return who.number


def _merged(findings: list[Finding]) -> tuple[Finding, ...]:
    """Keeps one finding for each problem, however many attempts or files show it."""
    merged: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = finding.kind, finding.summary if finding.kind == "rank_exception" else ""
        first = merged.setdefault(key, finding)
        evidence: tuple[Evidence, ...] = tuple(dict.fromkeys((*first.evidence, *finding.evidence[:1])))
        ranks = tuple(sorted({*first.ranks, *finding.ranks}))
        merged[key] = replace(first, ranks=ranks, evidence=evidence[:_MOST_EVIDENCE])
    return tuple(merged.values())[:_MOST_FINDINGS]
