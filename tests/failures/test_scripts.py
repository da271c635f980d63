"""Habits of real scripts, which must not hide a cause, shift the blame or leave a process behind."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from failures.faults import bad_input, endless_loop
from failures.unwatched import unwatched
from torch import nn

import phalanx
from phalanx.diagnose.doctor import examine
from phalanx.record import exits
from phalanx.record.attempt import process_mark
from support.nodes import two_nodes
from support.slurm import task_variables

BATCH = torch.ones(2, 4)
ENDS_UNEVENLY = """
import time, torch, phalanx
engine = phalanx.Engine(torch.nn.Linear(1, 1), config={"timeout": 60, "device": "cpu"})
engine.predict(torch.ones(1, 1))
time.sleep(5 * engine.rank)
"""


def start(folder, timeout=600):
    exits.EXIT_DEADLINE_SECONDS = 1
    model, config = nn.Linear(4, 4), {"timeout": timeout, "run_dir": folder, "device": "cpu"}
    return phalanx.Engine(model, torch.optim.SGD(model.parameters(), lr=0.1), config, loss_fn=nn.functional.mse_loss)


def fail_on(size, folder, script, *arguments, but=()):
    with unwatched(size, folder, script, folder, *arguments) as job:
        job.wait(but)
    [finding] = examine([str(folder)]).findings
    return finding, job.said


def go_on_after_a_refusal(folder, fault, is_in_a_step):
    engine = start(folder, 3 if fault is endless_loop else 600)
    with suppress(phalanx.UsageError):
        engine.load(folder / "nothing")
    if engine.rank == 1:
        engine.model.register_forward_hook(lambda *_: fault()) if is_in_a_step else fault()
    for inputs, target in engine.loader(list(zip(BATCH, BATCH, strict=True)), 2):
        engine.train_step(inputs, target)


@pytest.mark.parametrize("is_in_a_step", [False, True])
@pytest.mark.parametrize(("fault", "kind"), [(bad_input, "rank_exception"), (endless_loop, "missing_rank")])
def test_an_error_that_was_caught_is_not_taken_for_the_cause(fault, kind, is_in_a_step, tmp_path):
    finding, _ = fail_on(2, tmp_path, go_on_after_a_refusal, fault, is_in_a_step)
    assert (finding.kind, finding.ranks) == (kind, (1,)) and fault.__name__ in finding.evidence[0].text


def close_whatever_happens(folder, is_in_a_step):
    engine = start(folder)
    try:
        if engine.rank == 1:
            engine.model.register_forward_hook(lambda *_: bad_input()) if is_in_a_step else bad_input()
        engine.train_step(BATCH, BATCH)
    finally:
        engine.close()


@pytest.mark.parametrize("is_in_a_step", [False, True])
def test_closing_in_a_finally_block_neither_hides_a_crash_nor_waits_out_the_timeout(is_in_a_step, tmp_path):
    finding, said = fail_on(2, tmp_path, close_whatever_happens, is_in_a_step)
    assert (finding.kind, finding.ranks) == ("rank_exception", (1,)) and "row 17 makes no sense" in said


def crash_beside(folder, habit):
    engine = start(folder)
    habit()
    if engine.rank == 1:
        bad_input()
    engine.train_step(BATCH, BATCH)


def a_thread_that_never_ends():
    threading.Thread(target=threading.Event().wait).start()


def a_hook_of_its_own():
    sys.excepthook = lambda *_: None


@pytest.mark.parametrize("habit", [a_thread_that_never_ends, a_hook_of_its_own])
def test_a_crash_ends_the_job_and_is_named_in_a_script_with(habit, tmp_path):
    finding, said = fail_on(2, tmp_path, crash_beside, habit)
    assert (finding.kind, finding.ranks) == ("rank_exception", (1,)) and "problem: rank_exception on rank 1" in said


def miss_a_barrier(folder, fault):
    engine = start(folder)
    engine.train_step(BATCH, BATCH)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    if engine.rank == 1:
        fault()
    dist.all_reduce(torch.ones(9))


@pytest.mark.parametrize(("fault", "words"), [(endless_loop, "did not come to"), (sys.exit, "exited before")])
def test_ranks_that_wait_in_the_scripts_own_collective_are_not_blamed(fault, words, tmp_path):
    finding, _ = fail_on(3, tmp_path, miss_a_barrier, fault, but=[1])
    assert (finding.kind, finding.ranks) == ("missing_rank", (1,)) and words in finding.summary


def stick_in_a_worker(folder):
    def collate(_):
        (folder / f"{os.getpid()}.worker").touch()
        time.sleep(60)

    next(iter(start(folder).loader(BATCH, 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork")))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigtimedwait")
def test_a_loaders_worker_that_is_stuck_does_not_outlive_its_rank(tmp_path):
    with unwatched(1, tmp_path, stick_in_a_worker, tmp_path) as job:
        job.wait_for(lambda: any(tmp_path.glob("*.worker")))
        job.processes[0].kill()
        [worker], deadline = tmp_path.glob("*.worker"), time.monotonic() + 20
        job.wait_for(lambda: process_mark(int(worker.stem)) is None)
    assert time.monotonic() < deadline and job.codes == [-signal.SIGKILL]


@pytest.mark.full
def test_a_rank_that_outlives_the_one_with_the_store_prints_no_stack(tmp_path):
    (path := tmp_path / "script.py").write_text(ENDS_UNEVENLY)
    with two_nodes() as nodes:
        places = [task_variables(rank, [1, 1], "node[08-09]") for rank in range(2)]
        tasks = [nodes.python(rank, path, PHALANX_RUN_DIR=str(tmp_path), **places[rank]) for rank in range(2)]
        codes, said = zip(*(task.end() for task in tasks), strict=True)
    assert codes == (0, 0) and "frame #" not in said[1], said
