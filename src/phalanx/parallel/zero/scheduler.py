"""Issues ZeRO's collectives in the order of a schedule that all data-parallel ranks share.

Invariant: every rank issues every op of every round, in order, whatever its model does. A round is either agreed at
the start of a step or requested through the `Synchronizer`, so a rank that has moved on still serves a slower one.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.parallel.zero.schedule import EVAL, TRAIN, Op, is_slack, merge, with_prefetch

logger = logging.getLogger(__name__)
_NAME = "zero"


class CollectiveScheduler:
    """There is a schedule for each mode, `TRAIN` and `EVAL`. A pass is a forward, with its backward if it trains."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.issuers: dict[str, Callable[[int], object]] = {}  # by kind of op
        self.extra_rounds = 0  # this rank's, beyond one a pass
        self._orders: dict[str, list[Op]] = {}
        self._schedules: dict[str, list[Op]] = {}  # the orders, with prefetching
        self._learned: set[str] = set()  # modes whose order is no longer a guess
        self._misfits: dict[str, list[Op]] = {}  # traces that the order did not serve in one round
        self._slack: dict[str, list[Op] | None] = {}  # a trace that left most of its order unused; None if one did not
        self._agreed: list[str] = []  # rounds that need no request
        self._running: str | None = None  # the mode of the round that is under way
        self._cursor = 0
        self._is_issuing = False  # what happens inside an op, such as a served gradient's arrival, moves nothing
        self._pass_mode, self._pass_rounds = EVAL, 0
        self._trace: list[Op] | None = None  # reads outside a pass teach nothing about the next one
        mesh.sync.register(_NAME, self)

    def load(self, mode: str, order: list[Op]) -> None:
        self._orders[mode] = [] if self._mesh.idle else order
        self._schedules[mode] = with_prefetch(self._orders[mode])

    def state(self) -> dict[str, list[Op]]:
        """The learned orders. They decide in which round a gradient is summed, and so the last bits of the sum."""
        return {mode: self._orders[mode] for mode in sorted(self._learned)}

    def restore(self, orders: Mapping[str, list[Op]]) -> None:
        for mode, order in orders.items():
            if set(order) == set(self._orders[mode]):
                self.load(mode, order)
                self._learned.add(mode)

    def forget_schedules(self) -> None:
        """Marks the orders as guesses again, after new ones were loaded for other units."""
        self._learned.clear()

    def expect_rounds(self, mode: str, rounds: int) -> None:
        """All ranks will run this many rounds, so none has to request them."""
        self._agreed = [mode] * rounds

    def begin_pass(self, mode: str) -> None:
        """Starts a pass in this mode, or goes on with one."""
        if mode != self._pass_mode:
            self.end_pass()
            self._pass_mode = mode
        self._trace = self._trace or []

    def end_pass(self, *, late: bool = False) -> None:
        """Finishes the round. `late` says that a gradient came after its reduction."""
        self.finish_round()
        mode, extra = self._pass_mode, max(self._pass_rounds - 1, 0) + late
        if trace := self._trace:
            if extra or mode not in self._learned:
                self._misfits[mode] = trace
            self._slack[mode] = trace if self._slack.get(mode, True) and is_slack(self._orders[mode], trace) else None
        self.extra_rounds += extra
        self._pass_mode, self._pass_rounds, self._trace = EVAL, 0, None

    def note(self, op: Op) -> None:
        """Adds an op that this rank needed to the trace of its pass."""
        if self._trace is not None and not self._is_issuing:
            self._trace.append(op)

    def peek(self) -> Op | None:
        """Returns the current round's next op."""
        return self._round[self._cursor] if self._cursor < len(self._round) else None

    def upcoming(self, kind: str) -> int | None:
        """Returns the unit of the current round's next op of this kind."""
        ops = self._round
        return next((ops[at][1] for at in range(self._cursor, len(ops)) if ops[at][0] == kind), None)

    def is_to_come(self, op: Op) -> bool:
        """Whether the rest of the current round has this op."""
        return op in self._round[self._cursor :]

    def is_last_in_training(self, op: Op) -> bool:
        """Whether this round trains, and will not come to the op again."""
        return self._running == TRAIN and not self.is_to_come(op)

    def advance(self, op: Op) -> bool:
        """Issues ops up to and including this one, if it is still to come in the current round."""
        if self._is_issuing:
            return False
        try:
            position = self._round.index(op, self._cursor)
        except ValueError:
            return False
        self._issue_until(position + 1)
        return True

    def reach(self, op: Op) -> None:
        """Issues ops up to and including this one, in a new round if need be."""
        if not self.advance(op):
            self.finish_round()
            self.open_round()
            if not self.advance(op):
                raise UsageError("backward was started outside the engine; call engine.backward(loss)")

    def open_round(self) -> None:
        """Makes sure that a round of the pass's schedule is under way."""
        mode = self._pass_mode
        if self._running == mode:
            return
        if mode in self._agreed:
            self._agreed.pop()
        else:
            self._run_agreed()
            self._mesh.sync.request(_NAME, mode)
        self._running, self._cursor = mode, 0
        self._pass_rounds += 1

    def request(self, op: Op) -> None:
        """Returns once the other ranks issue this op, which is in no schedule. The caller must then do so too."""
        self._run_agreed()
        self._mesh.sync.request(_NAME, f"{op[0]} {op[1]}")

    def finish_round(self) -> None:
        if self._running:
            self._issue_until(len(self._round))
            self._running = None

    # What the synchronizer calls

    def drain(self) -> None:
        self.end_pass()
        self._run_agreed()

    def serve(self, request: str) -> None:
        if request in self._schedules:
            self._running, self._cursor = request, 0
            self.finish_round()
        else:
            kind, index = request.split()
            self.issuers[kind](int(index))

    def report(self) -> Any:
        return self._misfits, self._slack

    def agree(self, reports: Sequence[Any]) -> None:
        """Replans. A schedule grows when any rank needed more, and shrinks when all needed far less."""
        self._misfits, self._slack = {}, {}
        for mode, old in self._orders.items():
            misfits = [by_mode[mode] for by_mode, _ in reports if mode in by_mode]
            slack = [by_mode[mode] for _, by_mode in reports if mode in by_mode]
            needed = misfits or (slack if all(slack) else [])
            if not needed or not old:
                continue
            traces = dict.fromkeys(tuple((kind, index) for kind, index in trace) for trace in needed)
            self.load(mode, merge(old, traces, keep_old=mode in self._learned))
            ops = len(self._schedules[mode])
            logger.info("new %s schedule of %d collectives, after %d extra rounds", mode, ops, self.extra_rounds)
            if misfits and mode == TRAIN and mode in self._learned:
                self._mesh.warn(
                    "the model used its parameters in a new order, which cost extra rounds of communication; "
                    "the result is the same, and the order has been learned"
                )
            self._learned.add(mode)

    @property
    def _round(self) -> list[Op]:
        return self._schedules[self._running] if self._running else []

    def _issue_until(self, end: int) -> None:
        for kind, index in self._round[self._cursor : end]:
            self._cursor, self._is_issuing = self._cursor + 1, True
            try:
                self.issuers[kind](index)
            finally:
                self._is_issuing = False

    def _run_agreed(self) -> None:
        self.finish_round()
        while self._agreed:
            self.serve(self._agreed.pop())
