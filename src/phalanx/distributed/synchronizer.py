"""Keeps the ranks in step: the barrier with which every collective engine call begins.

One exchange on the CPU carries the call's name, a value, the flags and each participant's report. A rank that still
needs the others' collectives, such as one with more micro-batches, sends a request in that same exchange. So a rank
that waits at the barrier serves the slower ones, and ranks that are in different calls are told so.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
    def __init__(self, world: Group, groups: Sequence[Group]) -> None:
        """`world` holds every rank, on the CPU. The order of operations is checked in all `groups`."""
        self._world, self._groups = world, groups
        self._participants: dict[str, Participant] = {}
        self._flags: dict[str, Callable[[], bool]] = {}
        self._raised: set[str] = set()

    def register(self, name: str, participant: Participant) -> None:
        self._participants[name] = participant

    def add_flag(self, name: str, is_set: Callable[[], bool]) -> None:
        """Adds a condition that one rank may find and all must learn of at once, such as a stop signal."""
        self._flags[name] = is_set

    def is_raised(self, name: str) -> bool:
        """Whether the flag was set on any rank at the last barrier."""
        return name in self._raised

    def synchronize(self, call: str, value: Any = None) -> list[Any]:
        """Waits until all ranks are in `call`, and returns each one's JSON `value`."""
        for participant in self._participants.values():
            participant.drain()
        while True:
            messages = self._world.exchange(self._message(call, value), what=call)
            if (request := _first_request(messages)) is None:
                break
            self._serve(*request)
        for name, participant in self._participants.items():
            participant.agree([message["reports"][name] for message in messages])
        self._raised = {name for message in messages for name in message["flags"]}
        for rank, message in enumerate(messages):
            if message["call"] != messages[0]["call"]:
                raise UsageError(
                    f"every rank must make the same engine calls in the same order, but rank 0 is at "
                    f"{messages[0]['call']} while rank {rank} is at {message['call']}"
                ).blaming()
        require_same_operations(self._world, self._groups, [message["issued"] for message in messages])
        return [message["value"] for message in messages]

    def synchronize_after(self, call: str, work: Callable[[], Any]) -> list[Any]:
        """Runs local `work`, and synchronizes with its result. If it fails on one rank, all ranks raise."""
        result = failure = None
        try:
            result = work()
        except (UsageError, OSError) as error:
            failure = located(error, call, self._world)
        return raise_on_all_ranks(partial(self.synchronize, call), failure, result)

    def request(self, name: str, request: str) -> None:
        """Returns once the other ranks serve this request of participant `name`. The caller must then do so too."""
        ours = [name, request]
        while (chosen := _first_request(self._world.exchange({"request": ours}, what=ANY_CALL))) != ours:
            assert chosen is not None
            self._serve(*chosen)

    def close(self) -> None:
        """Drops the references to the engine's parts. The last barrier's flags can still be read."""
        self._participants.clear()
        self._flags.clear()

    def _message(self, call: str, value: Any) -> dict[str, Any]:
        return {
            "call": call,
            "value": value,
            "reports": {name: participant.report() for name, participant in self._participants.items()},
            "flags": [name for name, is_set in self._flags.items() if is_set()],
            "issued": summaries(self._groups),
        }

    def _serve(self, name: str, request: str) -> None:
        self._participants[name].serve(request)


def _first_request(messages: Sequence[Any]) -> list[str] | None:
    return next((message["request"] for message in messages if "request" in message), None)
