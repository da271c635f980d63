"""Plays the tapes, and keeps the ranks in step.

Invariant: every rank issues every slot of every lap, in order, whatever its model does. A lap is either
agreed at the start of a step or voted for. Every collective engine call begins with such a vote, so a rank
that has moved on still serves the laps that a slower one needs, and ranks in different calls are told so.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from phalanx.distributed.mesh import Mesh
from phalanx.distributed.op_order import require_same_operations, summaries
from phalanx.errors import ClusterError, UsageError
from phalanx.parallel.zero.schedule import EVAL, TRAIN, Op, is_slack, merge, with_prefetch
from phalanx.record.recorder import ANY_CALL

logger = logging.getLogger(__name__)


class CollectiveScheduler:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.issuers: dict[str, Callable[[int], object]] = {}  # by kind of slot
        self.notices: dict[str, Callable[[], bool]] = {}  # things that one rank may find and all must learn at once
        self.noticed: set[str] = set()  # by any rank, at the last meeting
        self._orders: dict[str, list[Op]] = {}
        self._tapes: dict[str, list[Op]] = {}
        self.extra_rounds = 0  # this rank's, beyond one a pass
        self._learned: set[str] = set()
        self._misfits: dict[str, list[Op]] = {}  # traces to tell the other ranks
        self._slack: dict[str, list[Op] | None] = {}  # a trace that left most of its tape unused; None if one did not
        self._agreed: list[str] = []  # laps that need no vote
        self._playing: str | None = None
        self._cursor = 0
        self._pass_tape, self._pass_laps = EVAL, 0
        self._trace: list[Op] | None = None  # reads outside a pass teach nothing about the next one

    def load(self, tape: str, order: list[Op]) -> None:
        self._orders[tape] = [] if self._mesh.idle else order
        self._tapes[tape] = with_prefetch(self._orders[tape])

    def state(self) -> dict[str, list[Op]]:
        """The learned orders. They decide in which lap a gradient is summed, and so the last bits of the sum."""
        return {tape: self._orders[tape] for tape in sorted(self._learned)}

    def restore(self, orders: Mapping[str, list[Op]]) -> None:
        for tape, order in orders.items():
            if set(order) == set(self._orders[tape]):
                self.load(tape, order)
                self._learned.add(tape)

    def forget_schedules(self) -> None:
        """After new tapes were guessed for other units."""
        self._learned.clear()

    def agree(self, tape: str, laps: int) -> None:
        self._agreed = [tape] * laps

    def begin_pass(self, tape: str) -> None:
        """Starts a pass on this tape, or goes on with one: a forward and its backward are one pass."""
        if tape != self._pass_tape:
            self.end_pass()
            self._pass_tape = tape
        self._trace = self._trace or []

    def end_pass(self, *, late: bool = False) -> None:
        """Finishes the lap. `late` says that a gradient missed its slot."""
        self.finish_round()
        tape, extra = self._pass_tape, max(self._pass_laps - 1, 0) + late
        if trace := self._trace:
            if extra or tape not in self._learned:
                self._misfits[tape] = trace
            self._slack[tape] = trace if self._slack.get(tape, True) and is_slack(self._orders[tape], trace) else None
        self.extra_rounds += extra
        self._pass_tape, self._pass_laps, self._trace = EVAL, 0, None

    def note(self, slot: Op) -> None:
        if self._trace is not None:
            self._trace.append(slot)

    def peek(self) -> Op | None:
        lap = self._tapes[self._playing] if self._playing else []
        return lap[self._cursor] if self._cursor < len(lap) else None

    def upcoming(self, kind: str) -> int | None:
        """What the current lap's next slot of this kind serves."""
        lap = self._tapes[self._playing] if self._playing else []
        return next((lap[at][1] for at in range(self._cursor, len(lap)) if lap[at][0] == kind), None)

    def advance(self, slot: Op) -> bool:
        """Issues slots up to and including this one, if it is still to come in the current lap."""
        try:
            end = self._tapes[self._playing].index(slot, self._cursor) if self._playing else None
        except ValueError:
            return False
        if end is not None:
            self._issue_until(end + 1)
        return end is not None

    def reach(self, slot: Op) -> None:
        """Issues slots up to and including this one, in a new lap if need be."""
        if not self.advance(slot):
            self.finish_round()
            self.open_round()
            if not self.advance(slot):
                raise UsageError("backward was started outside the engine; call engine.backward(loss)")

    def open_round(self) -> None:
        """Makes sure that a lap of the pass's tape is under way."""
        tape = self._pass_tape
        if self._playing == tape:
            return
        if tape in self._agreed:
            self._agreed.pop()
        else:
            self._play_agreed()
            while (chosen := self._vote({"lap": tape}, ANY_CALL)[0]) != tape:
                self._play(chosen)
        self._playing, self._cursor = tape, 0
        self._pass_laps += 1

    def request(self, slot: Op) -> None:
        """Returns once the other ranks issue this slot, which is on no tape. The caller must then do so too."""
        self._play_agreed()
        wanted = f"{slot[0]} {slot[1]}"
        while (chosen := self._vote({"lap": wanted}, ANY_CALL)[0]) != wanted:
            self._play(chosen)

    def finish_round(self) -> None:
        if self._playing:
            self._issue_until(len(self._tapes[self._playing]))
            self._playing = None

    def meet(self, call: str, value: Any = None) -> list[Any]:
        """Waits until all ranks are in `call`, and returns each one's JSON `value`. The tapes change only here."""
        self.end_pass()
        self._play_agreed()
        while True:
            ballot = {"call": call, "value": value, "traces": self._misfits, "slack": self._slack}
            ballot["notices"] = [name for name, found in self.notices.items() if found()]
            ballot["issued"] = summaries(self._mesh.groups)
            chosen, votes = self._vote(ballot, call)
            if not chosen:
                break
            self._play(chosen)
        self._retape(votes)
        self.noticed = {name for vote in votes for name in vote["notices"]}
        for rank, vote in enumerate(votes):
            if vote["call"] != votes[0]["call"]:
                raise UsageError(
                    f"every rank must make the same engine calls in the same order, but rank 0 is at "
                    f"{votes[0]['call']} while rank {rank} is at {vote['call']}"
                ).blaming()
        require_same_operations(self._mesh.host, self._mesh.groups, [vote["issued"] for vote in votes])
        return [vote["value"] for vote in votes]

    def meet_after(self, call: str, work: Callable[[], Any]) -> list[Any]:
        """Meets with the result of some local `work`. If it fails on one rank, all ranks raise."""
        failure = None
        try:
            outcome = {"result": work()}
        except (UsageError, OSError) as error:
            failure, outcome = error, {"usage" if isinstance(error, UsageError) else "system": str(error)}
        outcomes = self.meet(call, outcome)
        if failed := [rank for rank, found in enumerate(outcomes) if "result" not in found]:
            where = f"{call} on rank {failed[0]}" if len(outcomes) > 1 else call
            ((kind, message),) = outcomes[failed[0]].items()
            shared = (ClusterError if kind == "system" else UsageError)(f"{where}: {message}")
            raise shared.blaming(failed, here=failure is not None) from (failure if kind == "system" else None)
        return [found["result"] for found in outcomes]

    def _vote(self, ballot: dict[str, Any], what: str) -> tuple[str, list[Any]]:
        """The tape of the lap that all ranks play next, or nothing if none wants one; and all the ballots."""
        votes = self._mesh.host.exchange(ballot, what=what)
        return next((vote["lap"] for vote in votes if "lap" in vote), ""), votes

    def _issue_until(self, end: int) -> None:
        assert self._playing
        for kind, index in self._tapes[self._playing][self._cursor : end]:
            self._cursor += 1
            self.issuers[kind](index)

    def _play(self, tape: str) -> None:
        if tape not in self._tapes:  # a request
            kind, index = tape.split()
            self.issuers[kind](int(index))
            return
        self._playing, self._cursor = tape, 0
        self.finish_round()

    def _play_agreed(self) -> None:
        self.finish_round()
        while self._agreed:
            self._play(self._agreed.pop())

    def _retape(self, votes: list[Any]) -> None:
        """A tape grows when any rank needed more, and shrinks when all needed far less."""
        self._misfits, self._slack = {}, {}
        for tape, old in self._orders.items():
            misfits, slack = ([vote[key][tape] for vote in votes if tape in vote[key]] for key in ("traces", "slack"))
            reports = misfits or (slack if all(slack) else [])
            if not reports or not old:
                continue
            traces = dict.fromkeys(tuple((kind, index) for kind, index in trace) for trace in reports)
            self.load(tape, merge(old, traces, keep_old=tape in self._learned))
            logger.info("new %s tape of %d slots, after %d extra laps", tape, len(self._tapes[tape]), self.extra_rounds)
            if misfits and tape == TRAIN and tape in self._learned:
                self._mesh.warn(
                    "the model used its parameters in a new order, which cost extra laps of communication; "
                    "the result is the same, and the order has been learned"
                )
            self._learned.add(tape)
