"""Follows the ranks that wait, across groups, to those that they all wait for."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.diagnose.doctor.records.loading import Job, Rank
from phalanx.diagnose.doctor.records.mismatches import disagreement, place_in_line
from phalanx.diagnose.doctor.records.rank_status import ended, is_secondary, place_of, stack_of
from phalanx.diagnose.doctor.wait_graph import dead_ends
from phalanx.errors import name_ranks
from phalanx.record.decoding import Operation
from phalanx.record.recorder import LOADING

_FROZEN_SECONDS = 3  # a running rank of this host whose pulse is this much older than the others'
_STUCK = "Its stack shows where. If that is honest work, raise `timeout`, or have every rank do it at the same time."
_LOADING = (
    "Check the data set's code and its storage; with num_workers=0 the stack shows where it stops. If a batch is "
    "expected to take this long, increase `timeout`."
)
_NETWORK = "Check the links between these hosts, and on GPUs `nvidia-smi` and the Xid lines of `dmesg -T`."
_UNSEEN = "Read those hosts' output, or give all hosts one folder with --run-dir or run_dir."
# What a culprit did, and what to do about it.
_STATES = {
    "absent": ("left no usable record", "Read that rank's own output: it failed as it started, or lost its disk."),
    "left": ("exited early", "Every rank must take the same steps: share data out with engine.loader or batches."),
    "native": ("is stuck in native code, with the GIL held,", _STUCK),
    "frozen": (
        "gives no sign of life",
        "It is stopped by a signal, or its host is lost or cut off: look at that host.",
    ),
    "stuck": ("is stuck", _STUCK),
}


def explain_stall(job: Job) -> list[Finding]:
    states = {number: _state(job, rank) for number, rank in job.ranks.items()}
    waiting = {
        number: operations for number, rank in job.ranks.items() if (operations := _awaited(rank, states[number]))
    }
    if not waiting:  # the alarm came from ranks that were all busy with their own work
        inside = [number for number, rank in job.ranks.items() if states[number] != "left"]
        return _of_culprits(job, inside, states, {}) if job.is_alarmed else []
    graph = _graph(job, waiting)
    ends = [sorted(node for node in end if isinstance(node, int)) for end in dead_ends(graph)]
    culprits = [rank for end in ends for rank in end if rank not in waiting]
    circles = sorted((end for end in ends if end[0] in waiting), key=len, reverse=True)
    if circles and not culprits and all(waiting[rank][-1].is_served for rank in circles[0]):
        lost = {rank for rank in range(job.size) if states.get(rank, "absent") not in ("stuck", "left")}
        culprits = sorted(rank for rank in lost if rank in states or job.is_seen(rank))
    return _of_culprits(job, culprits, states, waiting) or [_of_circle(job, ranks, waiting) for ranks in circles[:1]]


def _state(job: Job, rank: Rank) -> str:
    if "alarm" in rank.ending or rank.failure:
        return "stuck"
    if "left" in rank.ending:
        return "left"
    if job.is_alarmed:
        return "native" if rank.stack() else "frozen"
    is_by_hand = not job.has_failures  # a job that hung was killed as a whole
    if not rank.is_running and rank.identity.rank not in job.ended_by_launcher and not is_by_hand:
        return "gone"
    return "frozen" if job.last_pulses[rank.identity.host] - rank.pulse.time > _FROZEN_SECONDS else "stuck"


def _awaited(rank: Rank, state: str) -> list[Operation]:
    """What it waits in, last, after the earlier operations that this may be queued behind."""
    if state != "stuck" or (rank.failure and not is_secondary(rank.failure)):
        return []
    unfinished = list(rank.unfinished.values())
    blocked = [index for index, (_, last) in enumerate(unfinished) if last in ("wait", "failed")]
    if queued := [operation for operation, last in unfinished if last == "queued"][:1]:  # the device runs in order
        return [*(unfinished[index][0] for index in blocked), *queued]
    return [operation for operation, _ in unfinished[: blocked[-1] + 1]] if blocked else []


def _graph(job: Job, waiting: dict[int, list[Operation]]) -> dict[Hashable, list[Hashable]]:
    """Ranks wait for operations, and an operation for the ranks that have not issued it."""
    reached: dict[Hashable, dict[int, int]] = defaultdict(dict)
    inside: dict[Hashable, list[int]] = defaultdict(list)
    for number, rank in job.ranks.items():
        for operation in rank.operations:
            reached[place_in_line(number, operation)][number] = operation.sequence
        for operation, _ in rank.unfinished.values():
            inside[place_in_line(number, operation), operation.sequence].append(number)
    graph: dict[Hashable, list[Hashable]] = {}
    lacking: dict[Hashable, list[Hashable]] = {}
    for number, operations in waiting.items():
        keys: list[Any] = [(place_in_line(number, operation), operation.sequence) for operation in operations]
        for key, operation in zip(keys, operations, strict=True):
            if key not in lacking:
                members = [number, operation.peer or 0] if operation.is_transfer else operation.members[: job.size]
                lacking[key] = [rank for rank in members if reached[key[0]].get(rank, 0) < operation.sequence]
                graph[key] = lacking[key] or [*inside[key]]
        graph[number] = [key for key in keys if lacking[key]] or [key for key in keys if len(inside[key]) > 1][-1:]
        if not graph[number]:  # its peers have finished their part, so a link or a device is at fault
            graph[number] = keys[-1:]
    wanted = {key for number in waiting for key in graph[number]}
    return {node: onward for node, onward in graph.items() if node in wanted or node in waiting}


def _of_culprits(
    job: Job, culprits: list[int], states: dict[int, str], waiting: dict[int, list[Operation]]
) -> list[Finding]:
    by_state: dict[str, list[int]] = defaultdict(list)
    for number in sorted(culprits):
        by_state[states.get(number, "absent")].append(number)
    # Ranks that still run may only be slow to notice one that has gone.
    if not job.is_alarmed and job.has_failures and by_state.keys() - {"stuck"}:
        by_state.pop("stuck", None)
    findings = [ended(job, number, None) for number in by_state.pop("gone", [])]
    for state, ranks in by_state.items():
        verb, advice = _STATES[state]
        if state == "absent" and not job.is_seen(ranks[0]):
            if len(by_state) == 1 and not findings:
                summary = f"the ranks here wait for {name_ranks(ranks)}, whose records are on other hosts"
                findings.append(Finding("missing_rank", (), None, summary, _UNSEEN, _witness(job, ranks, waiting)))
            continue
        first = job.ranks.get(ranks[0])
        if first and state == "stuck" and first.doing[1] == LOADING:
            advice = _LOADING
        summary = f"{name_ranks(ranks)}{': each' * (len(ranks) > 1)} {verb}"
        if first and state != "absent":
            summary += f" {place_of(first)}"
        if waiting:
            summary += f"; {name_ranks(waiting)} wait{'s' * (len(waiting) == 1)}"
        summary += f", and nothing has moved for {job.quiet:.0f} s" * (job.quiet >= 1)
        evidence = (*(stack_of(first) or (first.cite(*first.doing),) if first else ()), *_witness(job, ranks, waiting))
        step = first.step if first else next((job.ranks[number].step for number in waiting), None)
        findings.append(
            Finding("missing_rank" if waiting else "timeout", tuple(ranks), step, summary, advice, evidence)
        )
    return findings


def _witness(job: Job, culprits: list[int], waiting: dict[int, list[Operation]]) -> tuple[Evidence, ...]:
    for number, (*_, last) in waiting.items():
        if last.peer == culprits[0] if last.is_transfer else last.is_served or culprits[0] in last.members:
            return (job.ranks[number].cite(last.number, f"rank {number} waits in {last}"),)
    return ()


def _of_circle(job: Job, ranks: list[int], waiting: dict[int, list[Operation]]) -> Finding:
    operations = {rank: waiting[rank][-1] for rank in ranks}
    sides = {rank: (place_in_line(rank, op), op.sequence) for rank, op in operations.items()}
    first = operations[ranks[0]]
    if len(set(sides.values())) > 1:
        finding = disagreement(job, operations, sides)
        kind = "p2p_stall" if all(operation.is_transfer for operation in operations.values()) else finding.kind
        return replace(finding, kind=kind, summary=f"ranks wait for each other: {finding.summary}")
    summary = f"every rank of its group issued {first}, and it never ended on {name_ranks(ranks)}"
    evidence = (job.ranks[ranks[0]].cite(first.number, first),)
    return Finding("p2p_stall" if first.is_transfer else "timeout", (), first.step or None, summary, _NETWORK, evidence)
