"""A job's launchers, one a host, meet in the first one's store before each attempt, and report there as they end.

While ranks run, only the first host reads the reports. Its store is its own, so a cut link cannot block it.
"""

import json
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from phalanx.cli.launch.nodes import Nodes
from phalanx.distributed import network
from phalanx.distributed.group import cause_of
from phalanx.distributed.store import knock, serve_store, visit_store, where_served, why_not_served
from phalanx.errors import ClusterError, ConfigError, name_ranks
from phalanx.record.folders import new_attempt
from phalanx.runtime.job_signals import tell

_QUIET_SECONDS = 10  # a longer wait is announced
_GRACE_SECONDS = 5  # after another host has failed, this one's ranks may still give their own account
_PARTING_SECONDS = 300  # the first host keeps the store this long for ranks that are still running, as torchrun does
_ENDED = "phalanx/hosts/ended"
_FAILURE, _LAST_FAILURE = "failure", "phalanx/hosts/last failure"  # of an attempt; one that no restart follows


class Ended(Exception):
    """The job is over for a reason that is not in this host's ranks."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Rendezvous:
    """A host keeps its seat for the whole job. Its `number` counts only the hosts of the present attempt."""

    number: int
    names: list[str]
    offers: list[list[int]]  # each host's numbers of ranks and of the job's servers
    attempt: str
    port: int  # of the ranks' store

    def __init__(self, hosts: Nodes, received: list[signal.Signals], offer: tuple[int, int]) -> None:
        """Returns when the hosts have come. A signal that is added to `received` ends the wait."""
        self._hosts, self._received, self.address = hosts, received, hosts.address
        self._seats, self.restarts, self._offer = list(range(hosts.count)), 0, offer
        self._announce_at: float | None = time.monotonic() + _QUIET_SECONDS
        self._failure_seen: float | None = None
        self._is_first = False
        if hosts.local_address:
            _use_interface_of(hosts.local_address)
        with self._meeting("meet"):
            self._seat = self._take_a_place()
            self.address = self._store.host
            self._call_the_roll()

    def failure_elsewhere(self) -> tuple[int, str] | None:
        """An exit code and its reason, soon after another host has reported a failure."""
        if self._is_first and len(self._seats) > 1 and self._store.check([self._key(_FAILURE)]):
            self._failure_seen = self._failure_seen or time.monotonic()
            if time.monotonic() - self._failure_seen > _GRACE_SECONDS:
                failure = self._failure(self._key(_FAILURE))
                return failure.code, str(failure)
        return None

    def regroup(self, code: int) -> None:
        """After a failure: returns when enough hosts are ready to start again."""
        with self._meeting("meet again"):
            if not self._is_first:
                try:
                    knock(self.address, self._hosts.port)
                except OSError as error:
                    raise ClusterError(f"the first host does not answer ({error.strerror or error})") from None
            self._store.set(self._key(_FAILURE), self._account(code))
            self.restarts, self._failure_seen = self.restarts + 1, None
            self._announce_at = time.monotonic() + _QUIET_SECONDS
            self._call_the_roll()

    def part(self, code: int, *, is_orderly: bool) -> None:
        """`is_orderly` says that the other hosts' ranks may run on. The first host then waits to hear of them."""
        self._report(code, is_orderly=is_orderly)
        keys = [f"{_ENDED}/{seat}" for seat in self._seats[1:] if self._is_first]
        deadline = time.monotonic() + (_PARTING_SECONDS if is_orderly else _GRACE_SECONDS)
        signals = len(self._received)
        while keys and not self._store.check(keys) and len(self._received) == signals:
            if is_orderly and self._store.check([self._key(_FAILURE)]):
                break
            if time.monotonic() > deadline:
                if is_orderly:
                    tell(f"other hosts have not ended {_PARTING_SECONDS} s after this one; leaving without them")
                break
            time.sleep(0.05)
        if is_orderly and keys and self._store.check([self._key(_FAILURE)]):
            raise self._failure(self._key(_FAILURE))

    def _report(self, code: int, *, is_orderly: bool) -> None:
        with suppress(OSError, RuntimeError):
            if not self._is_first:
                knock(self.address, self._hosts.port)  # torch prints its stack if the store has gone
            for key in () if is_orderly else (_LAST_FAILURE, self._key(_FAILURE)):
                self._store.compare_set(key, "", self._account(code))
            self._store.set(f"{_ENDED}/{self._seat}", "")

    @contextmanager
    def _meeting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (ClusterError, RuntimeError) as error:
            lost = "the first host went away before all had come: " * isinstance(error, RuntimeError)
            raise ClusterError(f"the {len(self._seats)} hosts could not {verb}: {lost}{cause_of(error)}") from error

    def _take_a_place(self) -> int:
        hosts = self._hosts
        store = (hosts.address, hosts.port, hosts.job, hosts.timeout)
        has_address = hosts.number is None and any(map(network.is_ours, network.resolve(hosts.address)))
        if hosts.number == 0 or (has_address and hosts.may_be_first):
            try:
                self._store, self._is_first = serve_store(*store), True
                return 0
            except OSError as error:
                if hosts.number == 0:  # otherwise another launcher on this machine may have come first
                    cause = why_not_served(error)
                    raise ConfigError(
                        f"cannot listen on port {hosts.port}: {cause}; give another --master-port"
                    ) from None
        self._store = visit_store(*store, self._pause)
        number = hosts.number or self._store.add("phalanx/hosts/arrivals", 1)
        if number >= hosts.count or self._store.add(f"phalanx/hosts/claims/{number}", 1) > 1:
            taken = f"a host with --node-rank {number}" if hosts.number else "all its hosts"
            raise ConfigError(f"the job at {hosts.address}:{hosts.port} has {taken} already")
        return number

    def _call_the_roll(self) -> None:
        self._store.set(self._key(self._seat), json.dumps([socket.gethostname(), self._offer]))
        try:
            roll = self._close_the_roll() if self._is_first else self._await_the_roll()
        except (Ended, ClusterError) as error:  # its name stays on the roll, so the rest would start without it
            if not self._is_first:
                self._report(error.code if isinstance(error, Ended) else 1, is_orderly=False)
            raise
        if self._seat not in roll["seats"]:
            raise Ended(1, "this host came late, and the job has gone on without it")
        if late := [seat for seat in self._seats if seat not in roll["seats"]]:
            tell(f"going on without {name_ranks(late, 'host')}")
        self._seats, self.attempt, self.port = (roll[key] for key in ("seats", "attempt", "port"))
        self.names, self.offers = map(list, zip(*roll["answers"], strict=True))
        self.number = self._seats.index(self._seat)

    def _close_the_roll(self) -> dict[str, Any]:
        hosts, start, enough_at = self._hosts, time.monotonic(), None
        fewest = hosts.fewest or len(self._seats)
        while late := self._late():
            if len(self._seats) - len(late) >= fewest:
                enough_at = enough_at or time.monotonic()
                if time.monotonic() - enough_at > hosts.last_call:
                    break
            else:
                self._require_patience(start, late)
            self._pause(0.05)
        self._pause(0)
        seats = [seat for seat in self._seats if seat not in late]
        # What a script's own process group has left in a store would mislead the next.
        self._ranks_store = serve_store(self.address, 0, hosts.job, hosts.timeout) if self.restarts else self._store
        answers = list(map(json.loads, self._store.multi_get([self._key(seat) for seat in seats])))
        roll = {"seats": seats, "answers": answers, "attempt": new_attempt(), "port": self._ranks_store.port}
        self._store.set(self._key("roll"), json.dumps(roll))
        return roll

    def _await_the_roll(self) -> dict[str, Any]:
        start = time.monotonic() + self._hosts.last_call * bool(self._hosts.fewest)
        while not self._store.check([self._key("roll")]):
            self._require_patience(start, None)
            self._pause(0.05)
        return json.loads(self._store.get(self._key("roll")))

    def _require_patience(self, start: float, late: list[int] | None) -> None:
        if time.monotonic() - start > self._hosts.timeout and (late := late or self._late()):
            hint = where_served(self._hosts.address, self.address) if self._is_first and not self.restarts else ""
            raise ClusterError(f"{name_ranks(late, 'host')} did not come within {self._hosts.timeout:g} s{hint}")

    def _late(self) -> list[int]:
        return [seat for seat in self._seats if not self._store.check([self._key(seat)])]

    def _pause(self, seconds: float) -> None:
        if (self._is_first or self.restarts) and self._store.check([_LAST_FAILURE]):
            raise self._failure(_LAST_FAILURE)
        if self._received:
            raise Ended(128 + self._received[0], f"stopped by {self._received[0].name} while waiting for other hosts")
        if self._announce_at and time.monotonic() > self._announce_at:
            self._announce_at, hosts = None, self._hosts
            tell(f"waiting up to {hosts.timeout:g} s for {hosts.count} hosts to meet at {hosts.address}:{hosts.port}")
        time.sleep(seconds)

    def _key(self, name: object) -> str:
        return f"phalanx/hosts/attempt {self.restarts}/{name}"

    def _account(self, code: int) -> str:
        return json.dumps([self._seat, socket.gethostname(), code])

    def _failure(self, key: str) -> Ended:
        seat, name, code = json.loads(self._store.get(key))
        return Ended(code, f"host {seat} ({name}) ended with exit code {code}; see its output")


def _use_interface_of(name: str) -> None:
    if not (addresses := list(filter(network.is_ours, network.resolve(name)))):
        raise ConfigError(f"--local-addr: {name} is not an address of this host")
    if interface := next(filter(None, map(network.interface_of, addresses)), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without the sign, it is a prefix
