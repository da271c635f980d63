"""The rendezvous of several launchers, which are threads here, in a store on loopback."""

import base64
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from phalanx.cli.launch.exit_reports import JobEnded
from phalanx.cli.launch.nodes import Nodes
from phalanx.cli.launch.rendezvous import Rendezvous
from phalanx.cli.launch.roles import ProcessCounts
from phalanx.errors import ClusterError, ConfigError
from support.ports import free_port


@pytest.fixture
def launcher():
    """Returns a function that connects one node's launcher. Node n has n + 1 workers."""
    common = Nodes(port=free_port(), job="a test", timeout=60)

    def connect(count, rank, received=None, **options):
        nodes = replace(common, count=count, rank=rank, **options)
        return Rendezvous(nodes, ProcessCounts(rank + 1, 0), [] if received is None else received)

    return connect


def together(call, launchers):
    with ThreadPoolExecutor(len(launchers)) as pool:
        return list(pool.map(call, launchers))


def test_nodes_keep_their_ranks_and_every_store_is_on_a_socket_that_we_bound(launcher):
    with mock.patch.object(dist, "TCPStore", wraps=dist.TCPStore) as opened:
        launchers = [launcher(3, rank) for rank in (0, 2, 1)]
        first = together(Rendezvous.join, launchers)
        second = together(lambda each: each.rejoin(1), launchers)
    for restarts, attempts in enumerate([first, second]):
        assert [attempt.node_rank for attempt in attempts] == [0, 2, 1]
        assert all(replace(attempt, node_rank=0) == attempts[0] for attempt in attempts)
        assert (attempts[0].restarts, attempts[0].counts) == (restarts, [(1, 0), (2, 0), (3, 0)])
    assert first[0].name != second[0].name and first[0].port != second[0].port
    servers = [call.kwargs for call in opened.call_args_list if call.kwargs.get("is_master")]
    assert ["master_listen_fd" in options for options in servers] == [True, True]


def test_the_job_goes_on_after_the_last_call_and_a_late_node_does_not_disturb_it(launcher, capfd):
    first, late, third = (launcher(3, rank, min_count=2, last_call=0.1) for rank in range(3))
    attempts = together(Rendezvous.join, [first, third])
    assert [(attempt.node_rank, attempt.counts) for attempt in attempts] == [(n, [(1, 0), (3, 0)]) for n in (0, 1)]
    assert capfd.readouterr().err.count("phalanx: going on without node 1\n") == 2
    with pytest.raises(JobEnded, match="this node came late"):
        late.join()
    assert [attempt.node_rank for attempt in together(lambda each: each.rejoin(1), [first, third])] == [0, 1]


def test_no_attempt_starts_without_the_node_that_has_the_store(launcher):
    _first, second = (launcher(2, rank, min_count=1, last_call=0.05, timeout=1) for rank in range(2))
    with pytest.raises(ClusterError, match="the 2 nodes could not meet: node 0 did not come within 1 s"):
        second.join()


def test_a_signal_on_one_node_ends_the_wait_on_the_others(launcher):
    first, second = launcher(3, 0), launcher(3, 1, [signal.SIGTERM])
    with pytest.raises(JobEnded, match="stopped by SIGTERM while waiting for other nodes"):
        second.join()
    with pytest.raises(JobEnded, match=r"node 1 \(.*\) ended with exit code 143"):
        first.join()


def test_a_node_rank_is_given_out_once(launcher):
    _launchers = launcher(3, 0), launcher(3, 1)
    with pytest.raises(ConfigError, match="has a node with --node-rank 1 already"):
        launcher(3, 1)


class Touches:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("read_by", ["get", "compare_set"])
def test_a_state_with_a_class_that_is_not_allowed_is_never_loaded(read_by, launcher, tmp_path):
    first, state = launcher(2, 0), base64.b64encode(pickle.dumps(Touches(tmp_path / "loaded")))
    call_store = C10dRendezvousBackend._call_store

    def answer(backend, operation, *arguments):
        stored = call_store(backend, operation, *arguments)
        return state if operation == read_by else stored

    with (
        mock.patch.object(C10dRendezvousBackend, "_call_store", answer),
        pytest.raises(ClusterError, match=r"the rendezvous state in the store is refused: _?io.open is not among"),
    ):
        first.join()
    assert not (tmp_path / "loaded").exists()
