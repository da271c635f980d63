"""Works out who waits for whom in a stalled job. Records, dumps and logs each adapt their input to this analysis.

The graph's nodes are ranks and operations. A rank points to the operations that block it, and an operation to the ranks
that it needs. With operations as nodes, the number of edges is linear in the number of ranks. All waiting ends in the
graph's attracting components, of which there are three kinds:

- a rank that waits for nothing, which is a culprit;
- ranks that wait for each other in different operations, which is a deadlock;
- one operation that lacks no rank and still does not finish, which points to the network or a GPU.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class OpId(NamedTuple):
    """Identifies an operation. It is equal on all ranks that take part."""

    group: str
    sequence: int | None = None
    pair: tuple[int | None, int | None] | None = None  # the sender and the receiver of a point-to-point transfer


class Participants(NamedTuple):
    """The ranks that an unfinished operation depends on."""

    absent: Sequence[int]  # have not reached it
    pending: Sequence[int] = ()  # have issued it, and still have to run their part of it


class Stall(NamedTuple):
    """Ranks that are blocked although no rank outside them keeps them waiting."""

    ranks: list[int]
    ops: list[OpId]
    is_deadlock: bool  # otherwise all of them wait in one operation that lacks no rank


class WaitGraph:
    """Finds the `culprits` and the `stalls` in which all waiting ends."""

    def __init__(self, blocked: Mapping[int, Sequence[OpId]], participants: Callable[[OpId], Participants]) -> None:
        """`blocked` holds each waiting rank's unfinished operations. The one that it waits in comes last."""
        self._blocked = blocked
        self.waiters: dict[OpId, list[int]] = {}
        for rank, ops in blocked.items():
            for op in dict.fromkeys(ops):
                self.waiters.setdefault(op, []).append(rank)
        self._participants = {op: participants(op) for op in self.waiters}
        self._order = {op: index for index, op in enumerate(self.waiters)}
        ends = self._ends() if blocked else []
        self.culprits = sorted(node for end in ends for node in end if isinstance(node, int) and node not in blocked)
        self.stalls = [self._stall(end) for end in ends if any(isinstance(node, OpId) for node in end)]

    def absent(self, op: OpId) -> Sequence[int]:
        """Returns the ranks that have not reached an operation."""
        return self._participants[op].absent

    def _ends(self) -> list[set[int | OpId]]:
        import networkx  # slow to import, and most inputs show no waiting

        blocking = {rank: self._blocking(ops) for rank, ops in self._blocked.items()}
        needed = {op: self.absent(op) or self._participants[op].pending for ops in blocking.values() for op in ops}
        return list(networkx.attracting_components(networkx.from_dict_of_lists(blocking | needed, networkx.DiGraph)))

    def _blocking(self, ops: Sequence[OpId]) -> Sequence[OpId]:
        """Returns those of a rank's operations that best explain its wait."""
        lacking_a_rank = [op for op in ops if self.absent(op)]
        pending_on_a_peer = [op for op in ops if len(self._participants[op].pending) > 1]
        return lacking_a_rank or pending_on_a_peer[-1:] or ops

    def _stall(self, end: set[int | OpId]) -> Stall:
        ops = sorted((node for node in end if isinstance(node, OpId)), key=self._order.__getitem__)
        ranks = sorted(node for node in end if isinstance(node, int))
        is_deadlock = len({self._blocked[rank][-1] for rank in ranks}) > 1
        return Stall(ranks or self.waiters[ops[0]], ops, is_deadlock)
