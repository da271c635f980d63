"""A lost, late or disagreeing peer ends in an error that names it, and shared memory is never left behind."""

import os
import signal
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_operations import open_group

from phalanx.distributed import store_scope
from phalanx.distributed.transports import shm
from phalanx.errors import ClusterError
from support.ranks import Died, run_ranks

KEPT = []  # groups that must stay open after their rank has answered


def failure_of(operation):
    with pytest.raises(ClusterError) as caught:
        operation().wait()
    return str(caught.value)


def lose_a_peer(kind, how):
    group = open_group(kind, ranks=[1, 2], timeout=1.0 if how == "stalls" else 60.0)
    dist.barrier()
    if group.size == 1:
        return None
    if group.rank == 0:
        message = failure_of(lambda: group.all_reduce(torch.ones(9), what="the norm"))
        failure_of(lambda: group.broadcast(torch.ones(9), 1, what="a later call"))
        group.close()
        return message
    if how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "closes":
        group.close()
    return KEPT.append(group)


@pytest.mark.parametrize(
    ("kind", "how", "cause"),
    [
        ("shm", "dies", "rank 2 died"),
        ("shm", "closes", "rank 2 closed the group"),
        ("shm", "stalls", "rank 2 did not come within 1 s"),
        ("torch", "dies", "peer"),
        ("torch", "stalls", "Timed out"),
        ("strict", "dies", "peer"),
    ],
)
def test_a_lost_peer_is_an_error(kind, how, cause):
    message = run_ranks(3, lose_a_peer, kind, how, may_die=True, limit=40)[1]
    assert message.startswith(f"rank 1, group 'data' ({kind}): the norm failed: ")
    assert cause in message


def die_and_leave_a_child(flag):
    group = open_group("shm", timeout=60.0)
    if group.rank == 0:
        message = failure_of(lambda: group.transfer([], [(torch.ones(3), 1)], what="receive"))
        flag.unlink()
        return message
    if os.fork() == 0:  # as a data loader's worker, it inherits the file and the mapping
        deadline = time.monotonic() + 50
        while flag.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_peer_is_noticed_while_its_forked_child_lives(tmp_path):
    (flag := tmp_path / "child lives").touch()
    message, dead = run_ranks(2, die_and_leave_a_child, flag, may_die=True, limit=40)
    assert isinstance(dead, Died) and "rank 1 died" in message


def disagree(kind):
    def gather(group, pieces):
        return group.all_gather(torch.ones(8), torch.ones(4), pieces, what="x")

    def send_or_receive(group, tensor):
        sides = ([(tensor, 1)], []) if group.rank == 0 else ([], [(tensor, 0)])
        return group.transfer(*sides, what="x")

    cases = {
        "size": lambda g: g.all_reduce(torch.ones(4 + g.rank), what="x"),
        "type": lambda g: g.all_reduce(torch.ones(4, dtype=[torch.float16, torch.bfloat16][g.rank]), what="x"),
        "operation": lambda g: gather(g, (4,)) if g.rank else g.all_reduce(torch.ones(4), what="x"),
        "pieces": lambda g: gather(g, (1, 3) if g.rank else (3, 1)),
        "source": lambda g: g.broadcast(torch.ones(4), g.rank, what="x"),
        "message size": lambda g: send_or_receive(g, torch.ones(4 + g.rank)),
        "message type": lambda g: send_or_receive(g, torch.ones(4, dtype=[torch.int32, torch.float32][g.rank])),
        "receive": lambda g: send_or_receive(g, torch.ones(4)) if g.rank else g.all_reduce(torch.ones(4), what="x"),
    }
    messages = {}
    for name, case in cases.items():
        group = open_group(kind)
        try:
            case(group).wait()
        except ClusterError as error:
            messages[name] = str(error)
        group.close()
    return messages


@pytest.mark.parametrize("kind", ["shm", "strict"])
def test_mismatched_operations_name_both_ranks(kind):
    first, second = run_ranks(2, disagree, kind)
    assert len(second) == 8
    for message in [*second.values(), *(first[name] for name in ("size", "type", "operation", "pieces", "source"))]:
        cause = message.split("mismatch: ")[1]
        assert "rank 0" in cause and "rank 1" in cause
    assert "rank 1 issued all_reduce of 5 torch.float32, and rank 0 all_reduce of 4 torch.float32" in second["size"]


def expect_other_rows():
    group = open_group("shm")
    rows = [2, 3] if group.rank == 0 else [2, 2]  # rank 1 sends it two
    KEPT.append(group)
    exchange = partial(group.all_to_all, torch.ones(sum(rows)), torch.ones(4), rows, [2, 2], what="x")
    return failure_of(lambda: [exchange(), exchange()])


def test_an_all_to_all_names_the_sender_of_other_rows_than_expected():
    message = run_ranks(2, expect_other_rows)[0]
    assert "rank 0 issued all_to_all of torch.float32 to receive 3, and rank 1 to send it 2" in message


def interrupt_a_wait():
    group = open_group("shm", timeout=60.0)
    if group.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()  # it can fire only if the GIL is free
        with pytest.raises(KeyboardInterrupt):
            group.all_reduce(torch.ones(1), what="x")
    dist.barrier()
    KEPT.append(group)
    return failure_of(lambda: [group.all_reduce(torch.ones(1), what="x") for _ in range(2)])


def test_ctrl_c_ends_a_wait_and_the_peer_is_told():
    first, second = run_ranks(2, interrupt_a_wait, limit=40)
    assert "interrupted" in first and "rank 0 gave up" in second


def close_in_a_signal_handler():
    group = open_group("shm", timeout=60.0)
    KEPT.append(group)
    if group.rank == 0:
        signal.signal(signal.SIGUSR1, lambda *_: group.close())
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        return failure_of(lambda: group.all_reduce(torch.ones(1), what="x"))


def test_a_signal_handler_may_close_a_waiting_group():
    assert "closed" in run_ranks(2, close_in_a_signal_handler, limit=40)[0]


def close_with_work_in_flight(kind):
    group = open_group(kind, timeout=60.0)
    if group.rank == 0:
        group.all_reduce(torch.ones(1), what="x")
        group.close()
    dist.barrier()


@pytest.mark.parametrize("kind", ["torch", "strict"])
def test_close_does_not_wait_for_peers(kind):
    run_ranks(2, close_with_work_in_flight, kind, limit=40)


def be_killed(folder, moment):
    shm.FOLDER, share = folder, store_scope.StoreScope.share

    def die():
        assert os.listdir(folder) == []
        os.kill(os.getpid(), signal.SIGKILL)

    def share_or_die(self, topic, *args):
        return die() if topic == moment else share(self, topic, *args)

    store_scope.StoreScope.share = share_or_die
    group = open_group("shm")
    group.all_reduce(torch.ones(1), what="x").wait()
    assert folder in Path("/proc/self/maps").read_text()
    die()


@pytest.mark.parametrize("moment", ["created", "attached", "working"])
def test_sigkill_leaves_nothing_behind(moment):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        results = run_ranks(2, be_killed, folder, moment, may_die=True)
        assert [result.exit_code for result in results] == [-signal.SIGKILL] * 2
        assert os.listdir(folder) == []
