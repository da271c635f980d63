"""Keeps the ranks in step: the barrier with which every collective engine call begins.

One exchange on the CPU carries the call's name, a value, the flags and each participant's report. A rank that still
needs the others' collectives, such as one with more micro-batches, sends a request in that same exchange. So a rank
that waits at the barrier serves the slower ones, and ranks that are in different calls are told so.

Engines whose forward passes interleave, such as a policy and its reference model, `join` one barrier. A rank that waits
there then serves them all.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

from phalanx.distributed.group import Group
from phalanx.distributed.op_order import require_same_operations, summaries
from phalanx.distributed.shared_errors import located, raise_on_all_ranks
from phalanx.errors import UsageError
from phalanx.record.recorder import ANY_CALL


class Participant(Protocol):
    """A part of the engine whose collectives depend on what the model does on each rank."""

    def drain(self) -> None:
        """Issues the collectives that this rank still owes the others."""

    def serve(self, request: str) -> None:
        """Issues the collectives that another rank has asked for."""

    def report(self) -> Any:
        """Returns a JSON value for the other ranks' `agree`."""

    def agree(self, reports: Sequence[Any]) -> None:
        """Receives every rank's report, once all are at the barrier."""


class Synchronizer:
    """One owner's use of a barrier. The names of its participants and flags are its own."""

    def __init__(self, world: Group, groups: Sequence[Group]) -> None:
        """`world` holds every rank, on the CPU. The order of operations is checked in all `groups`."""
        self._barrier, self._prefix = _Barrier(world), ""
        self._barrier.groups[self._prefix] = groups

    def join(self, other: "Synchronizer") -> None:
        """Uses the barrier of `other` from now on. All ranks must join at the same point."""
        own, self._barrier = self._barrier, other._barrier
        self._prefix = prefix = f"{next(self._barrier.numbers)}/"
        self._barrier.groups[prefix] = own.groups[""]
        self._barrier.participants |= {prefix + name: each for name, each in own.participants.items()}
        self._barrier.flags |= {prefix + name: each for name, each in own.flags.items()}
        self._barrier.optional |= {prefix + name: each for name, each in own.optional.items()}

    def register(self, name: str, participant: Participant) -> None:
        self._barrier.participants[self._prefix + name] = participant

    def unregister(self, name: str) -> None:
        del self._barrier.participants[self._prefix + name]

    def add_flag(self, name: str, is_set: Callable[[], bool]) -> None:
        """Adds a condition that one rank may find and all must learn of at once, such as a stop signal."""
        self._barrier.flags[self._prefix + name] = is_set

    def allow_alone(self, call: str) -> None:
        """Lets some ranks make `call` without the others, which serve them and go on waiting in their own."""
        self._barrier.optional[call] = lambda _: None

    def offer(self, call: str, serve: Callable[[list[Any]], None]) -> None:
        """Like `allow_alone`, for `attend`. All ranks then run `serve` on the values, with None for those who wait.

        Of several such calls at once, the one that was offered first is served, and the others go on waiting.
        """
        self._barrier.optional[self._prefix + call] = serve

    def attend(self, call: str, value: Any) -> None:
        self.synchronize(self._prefix + call, value)

    def is_raised(self, name: str) -> bool:
        """Whether the flag was set on any rank at the last barrier."""
        return self._prefix + name in self._barrier.raised

    def synchronize(self, call: str, value: Any = None) -> list[Any]:
        """Waits until all ranks are in `call`, and returns each one's JSON `value`."""
        return self._barrier.wait(call, value, follows=False)[1]

    def follow(self, call: str) -> tuple[str, list[Any]]:
        """Like `synchronize` without a value, but it also joins the ranks that are in any other call.

        Returns the call that they were in, and the values.
        """
        return self._barrier.wait(call, None, follows=True)

    def synchronize_after(self, call: str, work: Callable[[], Any]) -> list[Any]:
        """Runs local `work`, and synchronizes with its result. If it fails on one rank, all ranks raise."""
        result = failure = None
        try:
            result = work()
        except (UsageError, OSError) as error:
            failure = located(error, call, self._barrier.world)
        return raise_on_all_ranks(partial(self.synchronize, call), failure, result)

    def request(self, name: str, request: str) -> None:
        """Returns once the other ranks serve this request of participant `name`. The caller must then do so too."""
        self._barrier.request(self._prefix + name, request)

    def close(self) -> None:
        """Drops the references to the engine's parts. The last barrier's flags can still be read."""
        table: dict[str, Any]
        for table in (self._barrier.participants, self._barrier.flags, self._barrier.groups, self._barrier.optional):
            for name in [name for name in table if name.startswith(self._prefix)]:
                del table[name]


class _Barrier:
    def __init__(self, world: Group) -> None:
        self.world, self.numbers = world, count(1)
        self.groups: dict[str, Sequence[Group]] = {}
        self.participants: dict[str, Participant] = {}
        self.flags: dict[str, Callable[[], bool]] = {}
        self.raised: set[str] = set()
        self.optional: dict[str, Callable[[list[Any]], None]] = {}  # the calls that not all ranks need make

    def wait(self, call: str, value: Any, *, follows: bool) -> tuple[str, list[Any]]:
        while True:
            common, values = self._meet(call, value, follows=follows)
            if common == call or common not in self.optional:
                return common, values

    def _meet(self, call: str, value: Any, *, follows: bool) -> tuple[str, list[Any]]:
        for participant in self.participants.values():
            participant.drain()
        own = {"call": call, "value": value, "follows": follows}
        what = ANY_CALL if follows or call in self.optional else call
        while True:
            messages = self.world.exchange(own | self._state(), what=what)
            if (request := _first_request(messages)) is None:
                break
            self._serve(*request)
        for name, participant in self.participants.items():
            participant.agree([message["reports"][name] for message in messages])
        self.raised = {name for message in messages for name in message["flags"]}
        calls = {message["call"] for message in messages}
        call = next((each for each in self.optional if each in calls), "") or _common_call(messages)
        require_same_operations(self.world, self._all_groups(), [message["issued"] for message in messages])
        if call in self.optional:
            self.optional[call]([message["value"] if message["call"] == call else None for message in messages])
        return call, [message["value"] for message in messages]

    def request(self, name: str, request: str) -> None:
        for participant in (each for other, each in self.participants.items() if other != name):
            participant.drain()
        ours = [name, request]
        while (chosen := _first_request(self.world.exchange({"request": ours}, what=ANY_CALL))) != ours:
            assert chosen is not None
            self._serve(*chosen)

    def _state(self) -> dict[str, Any]:
        return {
            "reports": {name: participant.report() for name, participant in self.participants.items()},
            "flags": [name for name, is_set in self.flags.items() if is_set()],
            "issued": summaries(self._all_groups()),
        }

    def _all_groups(self) -> list[Group]:
        return [group for groups in self.groups.values() for group in groups]

    def _serve(self, name: str, request: str) -> None:
        self.participants[name].serve(request)


def _common_call(messages: Sequence[Mapping[str, Any]]) -> str:
    """Returns the call of the first rank that follows no other. Raises unless all ranks are in it or follow it."""
    first = next((rank for rank, message in enumerate(messages) if not message["follows"]), 0)
    call = messages[first]["call"]
    for rank, message in enumerate(messages):
        if not message["follows"] and message["call"] != call:
            raise UsageError(
                f"every rank must make the same engine calls in the same order, but rank {first} is at {call} "
                f"while rank {rank} is at {message['call']}"
            ).blaming()
    return call


def _first_request(messages: Sequence[Any]) -> list[str] | None:
    return next((message["request"] for message in messages if "request" in message), None)
