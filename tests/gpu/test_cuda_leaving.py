"""NCCL's destroy waits for the other ranks, and its abort may too. Neither keeps a rank that has failed."""

import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from failures.faults import Block, Planted, bad_input
from failures.unwatched import unwatched
from finetune import tiny
from finetune.jobs import before_call
from torch import nn

import phalanx
from phalanx.cli import main
from phalanx.compat import deepspeed
from phalanx.diagnose.doctor import examine
from support.gpus import on_backend

pytestmark = pytest.mark.gpu
BATCH = torch.ones(2, 8)


def on_nccl(folder, abort_blocks, script, *arguments):
    """Notes in a file how each rank ends its communicators."""
    log = folder / f"{dist.get_rank()}.ends"
    log.touch()

    def noting(name, usual):
        def end(group=None):
            with log.open("a") as file:
                print(name, file=file)
            if name == "abort" and abort_blocks:
                threading.Event().wait()
            usual(group)

        return end

    dist.destroy_process_group = noting("destroy", dist.destroy_process_group)
    dist.distributed_c10d._abort_process_group = noting("abort", dist.distributed_c10d._abort_process_group)
    on_backend("nccl", script, (folder, *arguments), {})


def run(folder, script, *arguments, abort_blocks=False):
    """Returns each rank's exit code and how it ended its communicators, and the log."""
    with unwatched(2, folder, on_nccl, folder, abort_blocks, script, *arguments) as job:
        codes = job.wait()
    return codes, [(folder / f"{rank}.ends").read_text().split() for rank in range(2)], job.said


def start(folder, stage=3, timeout=600):
    model = nn.Sequential(Block(), Block())
    config = {"device": "cuda", "timeout": timeout, "run_dir": folder, "zero": {"stage": stage}}
    return phalanx.Engine(model, torch.optim.SGD(model.parameters(), 0.1), config, loss_fn=nn.functional.mse_loss)


def steps(engine, fault=None, in_backward=False):
    engine.train_step(BATCH, BATCH)
    if fault and engine.rank == 1 and in_backward:
        Planted.action = fault
    elif fault and engine.rank == 1:
        fault()
    engine.train_step(BATCH, BATCH)


def never_closed(folder, *fault):
    steps(start(folder), *fault)


def in_a_with_block(folder, *fault):
    with start(folder) as engine:
        steps(engine, *fault)


def closed_in_finally(folder, *fault):
    engine = start(folder)
    try:
        steps(engine, *fault)
    finally:
        engine.close()


def as_deepspeed(folder, fault, _):
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 2}}
    with mock.patch.dict("os.environ", PHALANX_RUN_DIR=str(folder)):
        engine, *_ = deepspeed.initialize(model=Block(), config=config)
    for step in range(2):
        engine.backward(engine(BATCH.to(engine.device)).sum())
        if step == engine.global_rank == 1:
            fault()
        engine.step()


def exit_with_3():
    sys.exit(3)


def exit_with_0():
    raise SystemExit


@pytest.mark.parametrize(
    ("script", "in_backward"),
    [
        (never_closed, False),
        (never_closed, True),
        pytest.param(in_a_with_block, True, marks=pytest.mark.gpu_core),
        (closed_in_finally, False),
        (as_deepspeed, False),
    ],
)
def test_a_crash_ends_the_job_even_if_the_abort_blocks(script, in_backward, tmp_path):
    codes, ends, said = run(tmp_path, script, bad_input, in_backward, abort_blocks=True)
    assert 0 not in codes and ends == [["abort"], ["abort"]], said
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("rank_exception", (1,)), said


@pytest.mark.parametrize("fault", [bad_input, exit_with_0])
def test_closing_in_the_middle_of_a_step_does_not_wait_for_the_timeout(fault, tmp_path):
    codes, ends, said = run(tmp_path, closed_in_finally, fault, True)
    assert codes[0] and "destroy" not in ends[0] + ends[1], said


@pytest.mark.parametrize("script", [never_closed, in_a_with_block])
@pytest.mark.parametrize(("fault", "in_backward", "code"), [(exit_with_3, False, 3), (exit_with_0, True, 0)])
def test_a_rank_that_exits_alone_keeps_its_exit_code(script, fault, in_backward, code, tmp_path):
    codes, ends, said = run(tmp_path, script, fault, in_backward)
    assert codes[0] and codes[1] == code and ends[1] == ["abort"], said


@pytest.mark.parametrize("script", [never_closed, in_a_with_block])
def test_a_rank_that_ends_too_early_is_named_while_it_waits_in_its_destroy(script, tmp_path):
    codes, ends, said = run(tmp_path, script, exit_with_0, False)
    assert codes == [1, 0] and ends == [["abort"], ["destroy"]], said
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("missing_rank", (1,)), said


def train_job(folder, job):
    before_call("train_step", 2, bad_input, rank=1)
    sys.argv = ["phalanx", "train", str(job)]
    with mock.patch.dict("os.environ", RANK=str(dist.get_rank()), WORLD_SIZE="2"):
        main()


def test_a_crash_ends_phalanx_train(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=3, engine={"device": "cuda"})
    codes, ends, said = run(tmp_path, train_job, job, abort_blocks=True)
    assert 0 not in codes and ends == [["abort"], ["abort"]] and "rank_exception on rank 1" in said, said


def end_well(folder, ending):
    """At stage 1 a step ends with an all-gather in flight, and here rank 0 stays for longer than the timeout."""
    engine = start(folder, stage=1, timeout=5)
    steps(engine)
    if engine.rank == 0 and ending != "close":
        time.sleep(7)
    torch.save([parameter.detach().cpu() for parameter in engine.model.parameters()], folder / f"{engine.rank}.pt")
    if ending == "close":
        engine.close()
    elif ending == "exit in a with block":
        with engine:
            sys.exit()


@pytest.mark.parametrize(
    "ending", [pytest.param("close", marks=pytest.mark.gpu_core), "return", "exit in a with block"]
)
def test_a_clean_end_flushes_and_aborts_nothing(ending, tmp_path):
    codes, ends, said = run(tmp_path, end_well, ending)
    assert codes == [0, 0] and ends == [["destroy"], ["destroy"]], said
    torch.testing.assert_close(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), rtol=0, atol=0)


def fail_beside_a_busy_gpu(folder):
    """The host has waited for every operation, while the GPU needs a few more queries to finish the last."""
    with pytest.raises(ValueError, match="row 17"), start(folder) as engine:
        steps(engine)
        answers = iter([False, False, False, True])
        engine._mesh.data._transport._last.is_done = lambda: next(answers)
        bad_input()
    assert next(answers, None) is None
    with start(folder) as engine:
        steps(engine)


def test_an_abort_lets_issued_operations_finish_and_the_script_can_start_again(tmp_path):
    codes, ends, said = run(tmp_path, fail_beside_a_busy_gpu)
    assert codes == [0, 0] and ends == [["abort", "destroy"]] * 2, said
