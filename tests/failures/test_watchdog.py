"""What the watchdog leaves alone, and hangs that no planted rank explains."""

import bdb
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from failures.faults import endless_loop
from failures.unwatched import unwatched
from torch import nn

import phalanx
from phalanx.diagnose.doctor import examine
from phalanx.distributed import Group
from phalanx.distributed.journal import Journal
from phalanx.distributed.transports.single_rank import SingleRankTransport
from phalanx.record import recorder, watchdog
from phalanx.record.folders import ALARM
from support.ports import free_port

TIMEOUT, LONG = 1.5, 4.0
BATCH = torch.ones(2, 4)


def start(folder, **config):
    model = nn.Linear(4, 4)
    config = {"timeout": TIMEOUT, "run_dir": folder, "device": "cpu", **config}
    return phalanx.Engine(model, torch.optim.SGD(model.parameters(), lr=0.1), config, loss_fn=nn.functional.mse_loss)


def compile_slowly():
    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(LONG) or graph.forward)(BATCH)


def sit_in_a_debugger():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(LONG)
            self.set_continue()

    Debugger().runcall(lambda: None)


def keep_progressing():
    for _ in range(20):
        time.sleep(LONG / 20)
        recorder.progress()


def evaluate_alone():
    model = nn.Linear(4, 4)
    for _ in range(20):
        time.sleep(LONG / 20)
        model(BATCH)


def one_rank_works(folder, work, transport):
    if work is compile_slowly:  # the first call's imports can take longer than this short timeout
        torch.compile(lambda x: x, backend="eager")(BATCH)
    with start(folder, transport=transport) as engine:
        engine.train_step(BATCH, BATCH)
        if engine.rank:
            work()
        engine.train_step(BATCH, BATCH)


@pytest.mark.parametrize(
    ("work", "transport"),
    [(compile_slowly, "shm"), (sit_in_a_debugger, "shm"), (keep_progressing, "torch"), (evaluate_alone, "shm")],
)
def test_a_rank_that_is_busy_may_keep_the_others_waiting_past_the_backends_timer(work, transport, tmp_path):
    with unwatched(2, tmp_path, one_rank_works, tmp_path, work, transport) as job:
        assert job.wait() == [0, 0], job.said


def all_ranks_rest(folder):
    with start(folder) as engine:
        time.sleep(LONG)
        engine.train_step(BATCH, BATCH)


def test_hazard_44_ranks_that_are_all_silent_in_their_own_code_save_their_stacks_and_go_on(tmp_path):
    with unwatched(2, tmp_path, all_ranks_rest, tmp_path) as job:
        assert job.wait() == [0, 0], job.said
    assert job.said.count("phalanx: warning: no rank has made progress") == 1
    assert ["in all_ranks_rest" in path.read_text() for path in tmp_path.glob("records/*/*.silent.stack")] == [True] * 2
    assert examine([str(tmp_path)]).status == "healthy"


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(LONG / 12)
        (output := super().forward(x)).register_hook(lambda _: time.sleep(LONG / 12))
        return output


def take_one_long_step(folder):
    model = nn.Sequential(*(Slow(4, 4) for _ in range(9)))
    config = {"timeout": TIMEOUT, "run_dir": folder, "device": "cpu"}
    with phalanx.Engine(model, torch.optim.SGD(model.parameters(), lr=0.1), config, loss_fn=nn.MSELoss()) as engine:
        engine.train_step(BATCH, BATCH)
    assert not nn.modules.module._global_forward_pre_hooks


def test_hazard_45_a_forward_and_a_backward_pass_may_each_outlast_the_timeout(tmp_path):
    with unwatched(1, tmp_path, take_one_long_step, tmp_path) as job:
        assert (job.wait(), job.said) == ([0], "")


def wait_in_a_barrier(folder, port, work):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()  # so that Phalanx starts its own
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with start(folder) as engine:
        if engine.is_main:
            work()
        dist.barrier()


@pytest.mark.parametrize(("work", "code"), [(evaluate_alone, 0), (endless_loop, 1)])
def test_hazard_45_the_scripts_own_barrier_waits_only_while_a_rank_makes_progress(work, code, tmp_path):
    with unwatched(2, tmp_path, wait_in_a_barrier, tmp_path, free_port(), work) as job:
        assert job.wait() == [code] * 2, job.said
    assert [(each.kind, each.ranks) for each in examine([str(tmp_path)]).findings] == [("missing_rank", (0,))] * code
    assert ("in endless_loop" in job.said, "warning" in job.said) == (bool(code), False)


def never_collate(samples):
    threading.Event().wait()


def all_loaders_hang(folder, way):
    engine = start(folder)
    if way == "batches":
        next(engine.batches(map(never_collate, BATCH)))
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if way == "workers" else {}
    next(iter(engine.loader(BATCH, 2, collate_fn=never_collate, **workers)))


@pytest.mark.parametrize("way", ["workers", "batches", pytest.param("no workers", marks=pytest.mark.full)])
def test_hazard_44_a_job_whose_loaders_all_hang_is_ended_and_explained(way, tmp_path):
    with unwatched(2, tmp_path, all_loaders_hang, tmp_path, way) as job:
        assert job.wait() == [1, 1]
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("timeout", (0, 1))
    assert "is stuck in loading of a batch" in job.said and "num_workers=0" in job.said and "warning" not in job.said


def all_ranks_hang(folder):
    engine = start(folder)
    engine.model.register_forward_hook(lambda *_: threading.Event().wait())
    engine.train_step(BATCH, BATCH)


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_in_which_every_rank_is_stuck_ends_too(size, tmp_path):
    with unwatched(size, tmp_path, all_ranks_hang, tmp_path) as job:
        assert job.wait() == [1] * size
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("timeout", tuple(range(size)))
    assert "stuck in forward of micro-batch 0" in job.said and "in <lambda>" in job.said


class RunsAhead(SingleRankTransport):
    """As on NCCL, `wait` returns at once. An operation ends when every rank has left a file for it."""

    def __init__(self, folder):
        self.rank, self.size, self._folder, self._count = dist.get_rank(), dist.get_world_size(), folder, 0

    def all_reduce(self, tensor):
        self._count += 1
        (self._folder / f"sum-{self._count}-{self.rank}").touch()
        return Queued(self._count)

    def completion(self, work):
        return lambda: len(list(self._folder.glob(f"sum-{work.number}-*"))) == self.size


class Queued:
    def __init__(self, number):
        self.number = number

    def wait(self):
        pass


def the_host_runs_ahead(folder):
    start(folder)
    group = Group(RunsAhead(folder), Journal("gpu", range(3)), torch.device("cpu"), TIMEOUT, is_watched=True)
    for number in range(1, 3 if dist.get_rank() == 1 else 6):
        group.all_reduce(BATCH, what=f"sum {number}").wait()
    if dist.get_rank() != 1:
        with recorder.call("a read of the device", TIMEOUT):
            time.sleep(600)
    time.sleep(600)


def test_where_the_host_runs_ahead_the_first_operation_that_never_ended_is_named(tmp_path):
    with unwatched(3, tmp_path, the_host_runs_ahead, tmp_path) as job:
        job.wait()
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("missing_rank", (1,))
    assert "waits in sum 3 " in finding.evidence[-1].text


def leave_the_loop_early(folder):
    with start(folder, timeout=60) as engine:
        for _ in range(2 if engine.rank == 2 else 3):
            engine.train_step(BATCH, BATCH)


def test_a_rank_in_another_engine_call_is_named(tmp_path):
    with unwatched(3, tmp_path, leave_the_loop_early, tmp_path) as job:
        assert job.wait() == [1] * 3
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (2,))
    assert "rank 2 issued engine.close()" in finding.summary


def get_over_an_error(folder):
    with start(folder, timeout=60) as engine:
        with pytest.raises(phalanx.UsageError):
            engine.train_step()
        engine.train_step(BATCH, BATCH)
    assert not [thread for thread in threading.enumerate() if "watchdog" in thread.name]
    sys.exit(0)


def test_an_error_that_the_script_gets_over_is_no_problem(tmp_path):
    with unwatched(2, tmp_path, get_over_an_error, tmp_path) as job:
        assert job.wait() == [0, 0], job.said
    assert examine([str(tmp_path)]).status == "healthy"


def wait_for_the_backstop(folder):
    (folder := folder / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / ALARM).touch()
    with (folder / "stack").open("w") as stack, mock.patch.multiple(watchdog, _SILENT_SECONDS=0.1, _LAST_SECONDS=0.2):
        backstop = watchdog._backstop(SimpleNamespace(folder=folder, stack=stack))
        time.sleep(60 if backstop else 0)


@pytest.mark.skipif(sys.platform != "linux", reason="the backstop is Linux's")
def test_the_backstop_works_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    with unwatched(1, tmp_path, wait_for_the_backstop, tmp_path) as job:
        assert (job.wait(), job.said) == ([1], "")
    assert "in wait_for_the_backstop" in next(tmp_path.glob("*/stack")).read_text()
