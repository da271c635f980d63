"""Joining a job, choosing a transport, and giving way to another."""

import ctypes
import gc
import os
import socket
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_operations import CPU, check_random_operations, open_group

from phalanx import distributed
from phalanx.distributed import connection
from phalanx.distributed.transports import shm
from phalanx.errors import ClusterError, ConfigError
from phalanx.runtime import native
from phalanx.runtime.norm import sum_of_squares
from support.ranks import CONTEXT, run_ranks

LAUNCHER_VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]


@pytest.fixture
def bare(monkeypatch):
    for name in [*LAUNCHER_VARIABLES, "SLURM_STEP_NUM_TASKS"]:
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


def test_plain_python_is_alone_and_so_is_a_batch_script(bare):
    bare.setenv("SLURM_NTASKS", "8")
    assert distributed.join_world(1) == distributed.World(0, 1, 0, 1)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "srun started 4 tasks"),
        ({"WORLD_SIZE": "2"}, "no RANK, MASTER_ADDR, MASTER_PORT"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE should be a whole number"),
    ],
)
def test_one_of_several_processes_never_trains_alone(bare, variables, complaint):
    for name, value in variables.items():
        bare.setenv(name, value)
    with pytest.raises(ConfigError, match=complaint):
        distributed.join_world(1)


def join_from_variables(variables):
    os.environ.pop("GLOO_SOCKET_IFNAME")
    os.environ.update(variables)
    world = distributed.join_world(60)
    assert world == distributed.join_world(60) == distributed.World(world.rank, 2, world.rank, 2)
    assert os.environ["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert open_group("auto", host=True).exchange(world.rank, what="x") == [0, 1]


def test_a_group_is_started_from_the_launchers_variables():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    common = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    common["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    ranks = [CONTEXT.Process(target=join_from_variables, args=(common | {"RANK": r, "LOCAL_RANK": r},)) for r in "01"]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def join_without_local_variables():
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
    world = distributed.join_world(30)
    return distributed.join_world(30) if world.rank else world


def test_local_ranks_are_found_when_no_launcher_gave_them():
    assert run_ranks(2, join_without_local_variables) == [distributed.World(0, 2, 0, 2), distributed.World(1, 2, 1, 2)]


def overlapping_groups(kind):
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(shm.FOLDER)

    before = held()
    groups, sums = [open_group(kind, ranks=ranks) for ranks in ([0, 2], [1, 2], [0, 1, 2])], []
    for group in groups:
        group.all_reduce(value := torch.tensor(10 ** dist.get_rank()), what="x").wait()
        sums.append(value.item())
    dist.barrier()
    for group in groups:
        group.close()
    assert held() == before
    return sums


@pytest.mark.parametrize("kind", ["torch", "shm"])
def test_groups_may_leave_ranks_out_and_free_what_they_took(kind):
    assert run_ranks(3, overlapping_groups, kind) == [[101, 1, 111], [10, 110, 111], [101, 110, 111]]


def connect_a_job(kind="auto"):
    """The transports of a host and a data group that work, and the warnings on the way."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        host, data = open_group(kind, host=True), open_group(kind)
        assert host.exchange(host.rank, what="x") == [0, 1]
        check_random_operations(data, 3)
        sum_of_squares([torch.ones(1)], CPU)
    return host.transport_name, data.transport_name, [str(warning.message) for warning in caught]


def connect_unbuilt(ranks):
    if dist.get_rank() in ranks:
        native.extension = None
    return connect_a_job("shm")


@pytest.mark.parametrize("ranks", [[0, 1], [1]])
def test_an_unbuilt_extension_gives_way_with_one_warning(ranks):
    (*chosen, (warning,)), second = run_ranks(2, connect_unbuilt, ranks)
    assert chosen == ["torch", "torch"] and "pip install" in warning
    assert second == ("torch", "torch", [])


def connect_with_small_shm(pid):
    libc = ctypes.CDLL(None)
    assert libc.unshare(0x200) == 0  # CLONE_FS: a thread may change namespace only when it owns its root
    assert libc.setns(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY), 0) == 0
    return connect_a_job("shm")


@pytest.mark.parametrize(
    ("size", "host", "data"), [("4k", "torch", "torch"), ("512k", "shm", "torch"), ("64m", "shm", "shm")]
)
def test_too_little_shared_memory_gives_way_with_one_warning(size, host, data):
    script = f"mount -t tmpfs -o size={size} tmpfs /dev/shm && echo mounted && read line"
    command = ["unshare", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("mounting a tmpfs in a namespace is not permitted here")
        (*chosen, said), second = run_ranks(2, connect_with_small_shm, holder.pid)
    assert chosen == [host, data] and second == (host, data, [])
    assert len(said) == (data == "torch") and all("/dev/shm (No space left" in warning for warning in said)


def connect_apart(what):
    setattr(connection, what, lambda: str(dist.get_rank()))
    quiet = connect_a_job("auto")
    try:
        return quiet, connect_a_job("shm")
    except ConfigError as error:
        return quiet, str(error)


def test_several_hosts_use_torch_and_refuse_shm():
    for quiet, refusal in run_ranks(2, connect_apart, "node_identity"):
        assert quiet == ("torch", "torch", []) and "they are on 2" in refusal


def test_containers_that_share_no_memory_use_torch():
    quiet, (*chosen, (warning,)) = run_ranks(2, connect_apart, "shm_identity")[0]
    assert quiet == ("torch", "torch", []) and chosen == ["torch", "torch"] and "share /dev/shm" in warning


def test_shm_is_refused_off_the_cpu(bare):
    with pytest.raises(ConfigError, match="for CPU ranks"):
        open_group("shm", device=torch.device("meta"))


def connect_badly():
    with pytest.raises(ConfigError, match=r"rank 0 asks for transport shm .* rank 1 for transport torch"):
        open_group(["shm", "torch"][dist.get_rank()])
    if dist.get_rank() == 0:
        with pytest.raises(ClusterError, match="rank 0 could not connect group 'data': rank 1 did not come"):
            open_group("auto", timeout=0.2)


def test_ranks_that_disagree_or_never_come_are_named():
    run_ranks(2, connect_badly)
