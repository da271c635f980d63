"""Adds the sends and receives to timed work.

All messages get one order, by the time at which they are produced, and each rank transfers its share in that order.
Both ends of the earliest message still to go can therefore always reach it, so no cycle of waits can form, however
wrong the times are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from phalanx.parallel.pipeline.schedule.instructions import Backward, Forward, Instruction, Message, Transfer
from phalanx.parallel.pipeline.schedule.stage_graph import StageGraph
from phalanx.parallel.pipeline.schedule.timeline import Timeline


@dataclass(slots=True)
class _Meeting:
    """Two ranks' opposite transfers. Each is placed by how many pieces of work its rank does before it."""

    message: Message
    sender: int
    receiver: int
    sent_after: int
    received_after: int
    reply: Message | None = None


def with_transfers(timelines: Sequence[Timeline], flow: StageGraph) -> list[list[Instruction]]:
    meetings = _in_global_order(timelines, flow)
    _receive_in_order(meetings, timelines)
    work = [[piece for piece, _ in timeline] for timeline in timelines]
    programs: list[list[Instruction]] = [[] for _ in timelines]
    done = [0] * len(timelines)
    for meeting in _merged(meetings, flow.size):
        for rank, place, transfer in (
            (meeting.sender, meeting.sent_after, Transfer(meeting.receiver, meeting.message, meeting.reply)),
            (meeting.receiver, meeting.received_after, Transfer(meeting.sender, meeting.reply, meeting.message)),
        ):
            programs[rank] += work[rank][done[rank] : place]
            programs[rank].append(transfer)
            done[rank] = place
    return [[*program, *pieces[place:]] for program, pieces, place in zip(programs, work, done, strict=True)]


def _in_global_order(timelines: Sequence[Timeline], flow: StageGraph) -> list[_Meeting]:
    """Every message between ranks, sent right after its producer and received right before its consumer."""
    # By stage, then micro-batch: the place of the work on its rank, and the time at which it ends.
    forwards: list[dict[int, tuple[int, float]]] = [{} for _ in flow.ranks]
    backwards: list[dict[int, tuple[int, float]]] = [{} for _ in flow.ranks]
    for timeline in timelines:
        for place, (work, end) in enumerate(timeline):
            if isinstance(work, Forward):
                forwards[work.stage][work.micro_batch] = place, end
            elif isinstance(work, Backward):
                backwards[work.stage][work.micro_batch] = place, end

    # The sort is stable, so of messages produced at once the one furthest along its path goes first. A rank then sends
    # before it receives, and a late neighbour does not hold up what is ready.
    links = [(backwards, stage, other) for stage in range(flow.stages) for other in flow.sources(stage)]
    links += [(forwards, stage, other) for stage in reversed(range(flow.stages)) for other in flow.targets(stage)]
    meetings, times = [], []
    for runs, source, target in links:
        sender, receiver = flow.ranks[source], flow.ranks[target]
        if sender != receiver:
            for index, (place, end) in runs[source].items():
                message = Message(index, source, target)
                meetings.append(_Meeting(message, sender, receiver, place + 1, runs[target][index][0]))
                times.append(end)
    return [meetings[index] for index in sorted(range(len(times)), key=times.__getitem__)]


def _receive_in_order(meetings: Sequence[_Meeting], timelines: Sequence[Timeline]) -> None:
    """Moves each receive up, just far enough to precede its rank's later transfers."""
    following = [len(timeline) for timeline in timelines]
    for meeting in reversed(meetings):
        meeting.received_after = following[meeting.receiver] = min(meeting.received_after, following[meeting.receiver])
        following[meeting.sender] = meeting.sent_after


def _merged(meetings: Sequence[_Meeting], size: int) -> list[_Meeting]:
    """Joins opposite messages that are adjacent on both ranks. A wider batch would wait for headers out of order."""
    merged = []
    latest: list[_Meeting | None] = [None] * size
    for meeting in meetings:
        before = latest[meeting.sender]
        if (
            before is not None
            and before is latest[meeting.receiver]
            and before.reply is None
            and before.sender == meeting.receiver
            and (before.sent_after, before.received_after) == (meeting.received_after, meeting.sent_after)
        ):
            before.reply = meeting.message
        else:
            latest[meeting.sender] = latest[meeting.receiver] = meeting
            merged.append(meeting)
    return merged
