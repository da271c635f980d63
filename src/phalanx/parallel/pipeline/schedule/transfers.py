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
class _TransferPair:
    """Holds a send and its receive. Each is placed by how many pieces of work its rank does before it."""

    message: Message
    sender: int
    receiver: int
    sent_after: int
    received_after: int
    reply: Message | None = None


def with_transfers(timelines: Sequence[Timeline], graph: StageGraph) -> list[list[Instruction]]:
    pairs = _in_global_order(timelines, graph)
    _receive_in_order(pairs, timelines)
    work = [[piece for piece, _ in timeline] for timeline in timelines]
    programs: list[list[Instruction]] = [[] for _ in timelines]
    done = [0] * len(timelines)
    for pair in _merged(pairs, graph.size):
        for rank, place, transfer in (
            (pair.sender, pair.sent_after, Transfer(pair.receiver, pair.message, pair.reply)),
            (pair.receiver, pair.received_after, Transfer(pair.sender, pair.reply, pair.message)),
        ):
            programs[rank] += work[rank][done[rank] : place]
            programs[rank].append(transfer)
            done[rank] = place
    return [[*program, *pieces[place:]] for program, pieces, place in zip(programs, work, done, strict=True)]


def _in_global_order(timelines: Sequence[Timeline], graph: StageGraph) -> list[_TransferPair]:
    """Returns every message between ranks, sent right after its producer and received right before its consumer."""
    # By stage, then micro-batch: the place of the work on its rank, and the time at which it ends.
    forwards: list[dict[int, tuple[int, float]]] = [{} for _ in graph.ranks]
    backwards: list[dict[int, tuple[int, float]]] = [{} for _ in graph.ranks]
    for timeline in timelines:
        for place, (work, end) in enumerate(timeline):
            if isinstance(work, Forward):
                forwards[work.stage][work.micro_batch] = place, end
            elif isinstance(work, Backward):
                backwards[work.stage][work.micro_batch] = place, end

    # The sort is stable, so of messages produced at once the one furthest along its path goes first. A rank then sends
    # before it receives, and a late neighbour does not hold up what is ready.
    edges = [(backwards, stage, other) for stage in range(graph.stages) for other in graph.sources(stage)]
    edges += [(forwards, stage, other) for stage in reversed(range(graph.stages)) for other in graph.targets(stage)]
    pairs, times = [], []
    for runs, source, target in edges:
        sender, receiver = graph.ranks[source], graph.ranks[target]
        if sender != receiver:
            for index, (place, end) in runs[source].items():
                message = Message(index, source, target)
                pairs.append(_TransferPair(message, sender, receiver, place + 1, runs[target][index][0]))
                times.append(end)
    return [pairs[index] for index in sorted(range(len(times)), key=times.__getitem__)]


def _receive_in_order(pairs: Sequence[_TransferPair], timelines: Sequence[Timeline]) -> None:
    """Moves each receive up, just far enough to precede its rank's later transfers."""
    following = [len(timeline) for timeline in timelines]
    for pair in reversed(pairs):
        pair.received_after = following[pair.receiver] = min(pair.received_after, following[pair.receiver])
        following[pair.sender] = pair.sent_after


def _merged(pairs: Sequence[_TransferPair], size: int) -> list[_TransferPair]:
    """Joins opposite messages that are adjacent on both ranks. A wider batch would wait for headers out of order."""
    merged = []
    latest: list[_TransferPair | None] = [None] * size
    for pair in pairs:
        before = latest[pair.sender]
        if (
            before is not None
            and before is latest[pair.receiver]
            and before.reply is None
            and before.sender == pair.receiver
            and (before.sent_after, before.received_after) == (pair.received_after, pair.sent_after)
        ):
            before.reply = pair.message
        else:
            latest[pair.sender] = latest[pair.receiver] = pair
            merged.append(pair)
    return merged
