"""Brings a job's launchers, one on each node, together in the first node's store before each attempt.

Torch's rendezvous decides which nodes take part. This module binds the store, gives each node its rank, names the
nodes that are missing, and shares what each node will start.
"""

import json
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousConnectionError, RendezvousStateError

from phalanx.cli.launch.exit_reports import ExitReports, JobEnded
from phalanx.cli.launch.nodes import Nodes
from phalanx.cli.launch.rendezvous_handler import RoundSpec, join_round
from phalanx.cli.launch.roles import ProcessCounts
from phalanx.distributed import network
from phalanx.distributed.group import cause_of
from phalanx.distributed.store import address_hint, bind_error_reason, connect_store, serve_store
from phalanx.errors import ClusterError, ConfigError, name_ranks
from phalanx.record.folders import new_attempt
from phalanx.runtime.job_signals import print_to_stderr

_QUIET_SECONDS = 10  # a longer wait is announced
_MIN_READ_SECONDS = 30  # however short the join timeout is: the first node sees a round's end up to a second late


@dataclass(frozen=True)
class LaunchAttempt:
    """What the nodes have agreed on for one attempt. Nodes that were left out are not counted."""

    name: str
    restarts: int  # before this attempt
    node_rank: int
    hostnames: list[str]
    counts: list[ProcessCounts]
    address: str  # of the ranks' store
    port: int


class Rendezvous:
    """One launcher's membership in a job. A signal that is added to `received` ends any wait."""

    def __init__(self, nodes: Nodes, counts: ProcessCounts, received: list[signal.Signals]) -> None:
        """Opens the store, or waits for it to open."""
        self._nodes, self._counts, self._received = nodes, counts, received
        self._members = list(range(nodes.count))  # by the node ranks that they had at the start, as in messages
        self._restarts = 0
        self._announce_at: float | None = time.monotonic() + _QUIET_SECONDS
        if nodes.local_address:
            _use_interface_of(nodes.local_address)
        with self._explaining("meet"):
            self._store, self._node_rank = self._connect()
        self._store.set_timeout(timedelta(seconds=max(nodes.timeout, _MIN_READ_SECONDS)))
        self.reports = ExitReports(self._store, self._node_rank, self._restarts)

    def join(self) -> LaunchAttempt:
        """Returns when enough nodes are ready for the first attempt."""
        with self._explaining("meet"):
            return self._next_attempt()

    def rejoin(self, code: int) -> LaunchAttempt:
        """Reports this node's failure, and returns when enough nodes are ready to start again."""
        with self._explaining("meet again"):
            try:
                self.reports.report_restart(code)
            except OSError as error:
                raise ClusterError(f"the first node does not answer ({error.strerror or error})") from None
            self._restarts += 1
            self.reports = ExitReports(self._store, self._node_rank, self._restarts)
            self._announce_at = time.monotonic() + _QUIET_SECONDS
            return self._next_attempt()

    def leave(self, code: int, *, is_orderly: bool) -> None:
        """Reports this node's exit. `is_orderly` says that the other nodes' ranks may run on."""
        self.reports.report_exit(code, is_orderly=is_orderly)
        if self._node_rank == 0 and len(self._members) > 1:
            self.reports.wait_for_exits(self._members[1:], self._received, is_orderly=is_orderly)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        failure = f"the {len(self._members)} nodes could not {verb}"
        try:
            yield
        except (ClusterError, RendezvousStateError) as error:
            raise ClusterError(f"{failure}: {cause_of(error)}") from error
        except (RuntimeError, RendezvousConnectionError) as error:
            cause = cause_of(error.__cause__ or error)
            raise ClusterError(f"{failure}: the first node went away before all had come: {cause}") from error

    def _connect(self) -> tuple[dist.TCPStore, int]:
        """Returns the store and this node's rank. Node 0 serves the store."""
        nodes = self._nodes
        has_address = nodes.rank is None and any(map(network.is_ours, network.resolve(nodes.address)))
        if nodes.rank == 0 or (has_address and nodes.may_be_first):
            try:
                return serve_store(nodes.address, nodes.port, nodes.job, nodes.timeout), 0
            except OSError as error:
                if nodes.rank == 0:  # otherwise another launcher on this machine may have come first
                    raise ConfigError(
                        f"cannot listen on port {nodes.port}: {bind_error_reason(error)}; give another --master-port"
                    ) from None
        store = connect_store(nodes.address, nodes.port, nodes.job, nodes.timeout, self._pause)
        node_rank = nodes.rank or store.add("phalanx/nodes/arrivals", 1)
        if node_rank >= nodes.count or store.add(f"phalanx/nodes/claims/{node_rank}", 1) > 1:
            taken = f"a node with --node-rank {node_rank}" if nodes.rank else "all its nodes"
            raise ConfigError(f"the job at {nodes.address}:{nodes.port} has {taken} already")
        return store, node_rank

    def _next_attempt(self) -> LaunchAttempt:
        store = dist.PrefixStore(f"phalanx/nodes/attempt {self._restarts}", self._store)
        store.set(str(self._node_rank), json.dumps([socket.gethostname(), self._counts]))
        if len(self._members) > 1:
            joined = self._wait_for_members()
            if left_out := set(self._members) - set(joined):
                print_to_stderr(f"going on without {name_ranks(left_out, 'node')}")
            self._members = joined
        if self._node_rank == 0:
            self._raise_if_ended()  # a node that has given up still counts as joined
            store.set("start", json.dumps([new_attempt(), self._open_ranks_store()]))
        name, port = json.loads(store.get("start"))
        answers = [json.loads(answer) for answer in store.multi_get(list(map(str, self._members)))]
        return LaunchAttempt(
            name=name,
            restarts=self._restarts,
            node_rank=self._members.index(self._node_rank),
            hostnames=[hostname for hostname, _ in answers],
            counts=[ProcessCounts(*counts) for _, counts in answers],
            address=self._store.host,
            port=port,
        )

    def _wait_for_members(self) -> list[int]:
        nodes, size = self._nodes, len(self._members)
        spec = RoundSpec(f"attempt {self._restarts}", nodes.min_count or size, size, nodes.last_call)
        deadline = time.monotonic() + nodes.timeout
        if nodes.min_count and self._node_rank != 0:
            deadline += nodes.last_call  # the first node may be slower to notice a failure

        def on_wait(joined: list[int]) -> None:
            self._raise_if_ended()
            present = {*joined, self._node_rank}
            if time.monotonic() > deadline and (0 not in present or len(present) < spec.min_nodes):
                missing = set(self._members) - present if 0 in present else {0}  # the others join only after node 0
                raise self._timeout_error(missing)

        try:
            return join_round(self._store, spec, self._node_rank, on_wait)
        except RendezvousClosedError:
            raise JobEnded(1, "this node came late, and the job has gone on without it") from None
        except (JobEnded, ClusterError) as error:
            if self._node_rank != 0:  # or the others would start, and wait for this node's ranks
                self.reports.report_exit(error.code if isinstance(error, JobEnded) else 1, is_orderly=False)
            raise

    def _timeout_error(self, missing: set[int]) -> ClusterError:
        message = f"{name_ranks(missing, 'node')} did not come within {self._nodes.timeout:g} s"
        if self._node_rank == 0 and not self._restarts:
            message += address_hint(self._nodes.address, self._store.host)
        return ClusterError(message)

    def _open_ranks_store(self) -> int:
        """Returns its port. A restart gets a fresh store, since the old process group's keys would mislead it."""
        if not self._restarts:
            return self._store.port
        self._ranks_store = serve_store(self._store.host, 0, self._nodes.job, self._nodes.timeout)
        return self._ranks_store.port

    def _raise_if_ended(self) -> None:
        self.reports.raise_final_failure()
        self._pause(0)

    def _pause(self, seconds: float) -> None:
        if self._received:
            first = self._received[0]
            raise JobEnded(128 + first, f"stopped by {first.name} while waiting for other nodes")
        if self._announce_at and time.monotonic() > self._announce_at:
            self._announce_at, nodes = None, self._nodes
            print_to_stderr(
                f"waiting up to {nodes.timeout:g} s for {nodes.count} nodes to meet at {nodes.address}:{nodes.port}"
            )
        time.sleep(seconds)


def _use_interface_of(name: str) -> None:
    if not (addresses := list(filter(network.is_ours, network.resolve(name)))):
        raise ConfigError(f"--local-addr: {name} is not an address of this node")
    if interface := next(filter(None, map(network.interface_of, addresses)), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without the sign, it is a prefix
