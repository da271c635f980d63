"""Turns the wait graph of a job's records into findings."""

from collections import defaultdict
from dataclasses import replace

from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.diagnose.doctor.records.loading import JobRecords, RankRecord
from phalanx.diagnose.doctor.records.mismatches import disagreement
from phalanx.diagnose.doctor.records.rank_status import ended, is_held_up_in_issue, is_secondary, place_of, position_of
from phalanx.diagnose.doctor.records.waits import blocking_operations, op_id, wait_graph
from phalanx.diagnose.doctor.wait_graph import Stall
from phalanx.errors import name_ranks
from phalanx.record.decoding import Operation
from phalanx.record.recorder import LOADING

_FROZEN_SECONDS = 3  # a running rank of this node whose heartbeat is this much older than the others'
_STUCK = "Its stack shows where. If this is expected to be slow, increase `timeout`, or do it on all ranks at once."
_LOADING = (
    "Check the dataset's code and its storage; with num_workers=0 the stack shows where it stops. If a batch is "
    "expected to take this long, increase `timeout`."
)
_NETWORK = "Check the links between these nodes, and on GPUs `nvidia-smi` and the Xid lines of `dmesg -T`."
_UNSEEN = "Read those nodes' output, or give all nodes one folder with --run-dir or run_dir."
# What a culprit did, and what to do about it.
_STATES = {
    "absent": ("left no usable record", "Read that rank's own output: it failed as it started, or lost its disk."),
    "left": ("exited early", "Every rank must take the same steps: share data out with engine.loader or batches."),
    "native": ("is stuck in native code, with the GIL held,", _STUCK),
    "frozen": (
        "gives no sign of life",
        "It is stopped by a signal, or its node is lost or cut off: look at that node.",
    ),
    "stuck": ("is stuck", _STUCK),
}


def explain_stall(job: JobRecords) -> list[Finding]:
    states = {number: _state(job, rank) for number, rank in job.ranks.items()}
    waiting = {
        number: operations
        for number, rank in job.ranks.items()
        if states[number] == "stuck" and (not rank.failure or is_secondary(rank.failure))
        if (operations := blocking_operations(rank))
    }
    if not waiting:  # the alarm came from ranks that were all busy with their own work
        inside = [number for number, rank in job.ranks.items() if states[number] != "left"]
        return _of_culprits(job, inside, states, {}) if job.is_alarmed else []
    graph = wait_graph(job, waiting)
    culprits, stall = graph.culprits, max(graph.stalls, key=lambda each: len(each.ranks), default=None)
    if stall and not culprits and all(waiting[rank][-1].is_served for rank in stall.ranks):
        # The operation also needs parameter servers, which are not among its members.
        lost = {rank for rank in range(job.size) if states.get(rank, "absent") not in ("stuck", "left")}
        culprits = sorted(rank for rank in lost if rank in states or job.is_seen(rank))
    elif stall and not culprits and not stall.is_deadlock:
        held_up = [rank for rank in stall.ranks if is_held_up_in_issue(job.ranks[rank])]
        culprits = held_up if len(held_up) < len(stall.ranks) else []
        waiting = {rank: operations for rank, operations in waiting.items() if rank not in culprits}
    findings = _of_culprits(job, culprits, states, waiting)
    return [_of_stall(job, stall, waiting)] if stall and not findings else findings


def _state(job: JobRecords, rank: RankRecord) -> str:
    """Classifies a rank as "gone", or as a key of `_STATES`."""
    if "alarm" in rank.ending or rank.failure:
        return "stuck"
    if "left" in rank.ending:
        return "left"
    if job.is_alarmed:
        return "native" if rank.stack() else "frozen"
    was_killed_by_user = not job.has_failures  # a job that hung was killed as a whole
    if not rank.is_running and rank.identity.rank not in job.ended_by_launcher and not was_killed_by_user:
        return "gone"
    return "frozen" if job.last_heartbeats[rank.identity.host] - rank.heartbeat.time > _FROZEN_SECONDS else "stuck"


def _of_culprits(
    job: JobRecords, culprits: list[int], states: dict[int, str], waiting: dict[int, list[Operation]]
) -> list[Finding]:
    """Returns one finding for each state that the culprits are in."""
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
                summary = f"the ranks here wait for {name_ranks(ranks)}, whose records are on other nodes"
                findings.append(Finding("missing_rank", (), None, summary, _UNSEEN, _witness(job, ranks, waiting)))
            continue
        first = job.ranks.get(ranks[0])
        if first and state == "stuck" and first.doing[1] == LOADING:
            advice = _LOADING
        summary = f"{name_ranks(ranks)}: each {verb}" if len(ranks) > 1 else f"{name_ranks(ranks)} {verb}"
        if first and state != "absent":
            summary += f" {place_of(first)}"
        if waiting:
            summary += f"; {name_ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'}"
        if job.quiet >= 1:
            summary += f", and nothing has moved for {job.quiet:.0f} s"
        evidence = (*(position_of(first) if first else ()), *_witness(job, ranks, waiting))
        step = first.step if first else next((job.ranks[number].step for number in waiting), None)
        findings.append(
            Finding("missing_rank" if waiting else "timeout", tuple(ranks), step, summary, advice, evidence)
        )
    return findings


def _witness(job: JobRecords, culprits: list[int], waiting: dict[int, list[Operation]]) -> tuple[Evidence, ...]:
    """Quotes a rank that waits for the first culprit, if possible in an all-to-all, since that names the layer."""
    for number, (*_, last) in sorted(waiting.items(), key=lambda item: item[1][-1].kind != "all_to_all"):
        if last.peer == culprits[0] if last.is_transfer else last.is_served or culprits[0] in last.members:
            return (job.ranks[number].cite(last.number, f"rank {number} waits in {last}"),)
    return ()


def _of_stall(job: JobRecords, stall: Stall, waiting: dict[int, list[Operation]]) -> Finding:
    ranks = stall.ranks
    operations = {rank: waiting[rank][-1] for rank in ranks}
    first = operations[ranks[0]]
    if stall.is_deadlock:
        finding = disagreement(job, operations, {rank: op_id(rank, each) for rank, each in operations.items()})
        kind = "p2p_stall" if all(operation.is_transfer for operation in operations.values()) else finding.kind
        return replace(finding, kind=kind, summary=f"ranks wait for each other: {finding.summary}")
    summary = f"every rank of its group issued {first}, and it never ended on {name_ranks(ranks)}"
    evidence = (job.ranks[ranks[0]].cite(first.number, first),)
    return Finding("p2p_stall" if first.is_transfer else "timeout", (), first.step or None, summary, _NETWORK, evidence)
