"""A lasting rise in loss: stopping, rolling back and warning, and the checkpoints that they need."""

import json
import shutil
import signal
import weakref
from contextlib import closing
from functools import partial

import pytest
import torch
from finetune import plain, tiny
from finetune.jobs import before_call, results, run, saved_steps
from finetune.test_divergence import spoil

from phalanx.diagnose.doctor import examine
from phalanx.engine import Engine
from phalanx.finetune import preparation
from phalanx.finetune.config import read_job
from phalanx.finetune.guard.recovery import Diverged
from phalanx.finetune.guard.state import GuardState
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.training import train
from phalanx.runtime.job_signals import RankSignals
from support.ranks import run_ranks

pytestmark = pytest.mark.timeout(120)
FULL = pytest.mark.full
ROWS, STEPS, RATE = 8, 24, 0.1


def write_job(folder, **keys):
    """An epoch has 4 steps. There is a checkpoint after each step, and only one is to be kept."""
    keys = {
        "data": {"shuffle": False, "packed": False},
        "batch_size": 2,
        "max_steps": STEPS,
        "optimizer": plain.SGD,
        "schedule": {"name": "linear", "warmup_steps": 2},
        "checkpoint": {"every": 1, "keep": 1},
        "engine": {"precision": "fp32", "clip_grad_norm": 1.0},
        **keys,
    }
    return tiny.write_job(folder, rows=ROWS, **keys)


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path)


def poison(*steps):
    """These batches give an update that is far too large at the job's learning rate, but not at 1% of it."""
    usual = Engine.train_step

    def train_step(engine, *batch):
        if engine.steps + 1 in steps:
            [group] = engine._open_parts().checkpointer._optimizers.all[0].param_groups
            group["lr"] *= 2000 if group["lr"] > RATE / 50 else 1
        return usual(engine, *batch)

    Engine.train_step = train_step


def poisoned(*steps):
    return partial(poison, *steps)


def assert_plain_loop_agrees(folder, left_out=(), rate=lambda step: RATE):
    """In each line of metrics and in the weights. A step that is left out does not move the schedule."""
    model, documents = plain.load(folder / "base"), [plain.document(*pair) for pair in tiny.exchanges(ROWS)]
    optimizer, updates = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5), 0
    for step, found in zip(range(1, STEPS + 1), tiny.read_metrics(folder / "out"), strict=True):
        assert (found["step"], found["skipped"], "left_out" in found) == (step, step in left_out, step in left_out)
        if step in left_out:
            assert (found["loss"], found["tokens"]) == (None, 0)
            continue
        lr = optimizer.param_groups[0]["lr"] = plain.warm_then_linear(updates, STEPS) * rate(step) / RATE
        loss = plain.mean_loss(model, batch := documents[(step - 1) % 4 * 2 :][:2])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        updates += 1
        assert [found[key] for key in ("loss", "lr", "tokens")] == pytest.approx(
            [loss.item(), lr, plain.size(batch)], rel=1e-5
        )
    torch.testing.assert_close(plain.load(folder / "out/model").state_dict(), model.state_dict(), rtol=1e-5, atol=1e-5)


def test_a_stop_leaves_the_last_healthy_checkpoint_and_a_lower_learning_rate_goes_on_from_it(job, tmp_path):
    out = tmp_path / "out"
    err = run(job, first=[poisoned(9)], code=2).err
    assert (err.count("\n"), "starting at step 10" in err, "try a lower optimizer.lr" in err) == (1, True, True), err
    assert f"The next run goes on after step 8, from {out}/checkpoints/000008-step-8" in err
    assert (saved_steps(out), len(tiny.read_metrics(out)), (out / "model").exists()) == ([8], 19, False)
    assert [path.name for path in out.glob("checkpoints/diverged/*")] == ["000018-step-18"]

    assert "resuming after step 8" in run(job, "optimizer.lr=0.001", ranks=1, first=[poisoned(9)]).out
    assert_plain_loop_agrees(tmp_path, rate=lambda step: RATE if step <= 8 else 0.001)
    assert (saved_steps(out), (out / "checkpoints/diverged/000018-step-18/index.json").is_file()) == ([24], True)


def hold_one_model_at_a_time():
    usual, earlier = preparation.build_model, weakref.WeakSet()

    def build(inputs):
        assert not earlier
        base, model = usual(inputs)
        earlier.update(model.modules())
        return base, model

    preparation.build_model = build


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "zero.stage=3"),
        (2, "pipeline.size=2"),
        pytest.param(2, "tensor.size=2", marks=FULL),
        pytest.param(3, "zero.stage=3 transport=torch zero.offload_optimizer=cpu", marks=FULL),
        pytest.param(5, "tensor.size=2 pipeline.size=2", marks=FULL),
    ],
)
def test_a_rollback_equals_a_plain_loop_without_the_batches_at_fault(job, tmp_path, ranks, layout):
    keys = [
        "guard.action=rollback",
        "checkpoint.every=3",
        *(f"engine.{key}" for key in f"zero.stage=1 {layout}".split()),
    ]
    out = run(job, *keys, ranks=ranks, first=[poisoned(9), hold_one_model_at_a_time]).out
    assert "rollback 1 of at most 3 goes back to step 6 and leaves out steps 9 to 19" in out
    assert "1 rollback left out 11 of 24 steps: steps 9 to 19" in out
    assert_plain_loop_agrees(tmp_path, left_out=range(9, 20))
    abandoned = [json.loads(line) for line in (tmp_path / "out/metrics.1.jsonl").read_text().splitlines()]
    assert (len(abandoned), abandoned[-1]["loss"] > 2 * abandoned[0]["loss"]) == (19, True)


def test_without_a_checkpoint_a_rollback_goes_to_the_starting_weights_and_outlasts_a_kill(job, tmp_path):
    again = partial(run, job, "guard.action=rollback", "checkpoint.every=1h", ranks=1)
    killed = again(first=[poisoned(5), partial(before_call, "train_step", 18, signal.SIGKILL)], code=-signal.SIGKILL)
    assert "goes back to the starting weights and leaves out steps 5 to 15" in killed.out
    assert "the job leaves out steps 5 to 15" in again().out
    assert_plain_loop_agrees(tmp_path, left_out=range(5, 16))


def test_kills_in_the_rise_and_after_the_rollback_change_no_bit(tmp_path):
    model = tiny.save(tmp_path / "base", "gpt2", **tiny.DROPOUT)
    keys = {"model": model, "optimizer": {"lr": 0.01}, "data": {"packed": False, "validation": 2}}
    again = partial(run, write_job(tmp_path, guard={"action": "rollback"}, **keys), ranks=1)
    assert "leaves out steps 9 to 19" in again(f"output_dir={tmp_path}/unbroken", first=[poisoned(9)]).out
    for method, nth in ("train_step", 15), ("save", 9):
        again(first=[poisoned(9), partial(before_call, method, nth, signal.SIGKILL)], code=-signal.SIGKILL)
    assert "1 rollback left out 11 of 24" in again().out
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_rollbacks_are_bounded_and_a_lower_learning_rate_takes_back_the_batches_that_were_left_out(job, tmp_path):
    keys = ["guard={action: rollback, max_rollbacks: 1}", "checkpoint.every=1h"]
    again = partial(run, job, *keys, ranks=1, first=[poisoned(*range(1, STEPS + 1))])
    _, out, err = again(code=2)
    assert (out.count("goes back"), "all 1 are used" in err, "the next run starts at step 1" in err) == (1, True, True)
    assert "no longer leaves out steps 1 to 11" in again("optimizer.lr=0.001").out
    assert_plain_loop_agrees(tmp_path, rate=lambda step: 0.001)


def test_a_job_that_ends_in_a_rise_is_no_success_unless_it_only_warns_or_rolls_back(job, tmp_path):
    again = partial(run, job, ranks=1, first=[poisoned(20)])
    assert "starting at step 21, and the job ends in that rise" in again(code=2).err
    assert saved_steps(tmp_path / "out") == [19]
    assert "leaves out steps 20 to 24" in again("guard.action=rollback").out
    assert_plain_loop_agrees(tmp_path, left_out=range(20, 25))


@FULL
def test_an_adapter_rolls_back_twice_as_if_it_had_never_met_those_batches(job, tmp_path):
    keys = ["lora.rank=2", "lora.targets=[lm_head]", "guard.action=rollback", "checkpoint.every=1h", "max_steps=32"]
    out = run(job, *keys, first=[poisoned(3, 18)]).out
    assert "2 rollbacks left out 22 of 32 steps: steps 3 to 13, steps 18 to 28" in out
    run(job, *keys, "guard.action=warn", f"output_dir={tmp_path}/skipping", first=[leave_out_from_the_start])
    assert results(tmp_path / "out") == results(tmp_path / "skipping")


def leave_out_from_the_start():
    GuardState.leaves_out = lambda _, step: 3 <= step <= 13 or 18 <= step <= 28


def rises(verdict):
    return [finding.step for finding in verdict.findings if finding.kind == "divergence"]


def test_warn_finishes_with_warnings_and_keeps_the_last_healthy_checkpoint(job, tmp_path):
    out = run(job, "guard.action=warn", ranks=1, first=[poisoned(9)]).out
    first, *_, last = (line for line in out.splitlines() if line.startswith("warning"))
    assert ("starting at step 10" in first, "after step 24, the last" in last) == (True, True)
    assert (saved_steps(tmp_path / "out"), (tmp_path / "out/model").exists()) == ([8, 24], True)
    assert rises(examine([tmp_path / "out"])) == [10]


def test_harder_samples_do_not_stop_a_job(tmp_path):
    job = write_job(tmp_path, batch_size=1, max_steps=45, optimizer={"lr": 0.01}, checkpoint={"every": "1h"})
    easy = [{"text": "red green blue"}] * 30
    hard = [{"text": "".join(chr(33 + (row * 31 + at * at * 7) % 90) for at in range(30))} for row in range(15)]
    tiny.write_lines(tmp_path / "chats.jsonl", easy + hard)
    out = run(job, ranks=1, first=[partial(before_call, "train_step", 43, signal.SIGTERM)], code=75).out
    assert "starting at step 31; the model still does well on earlier samples, so these are harder" in out
    stopped = examine([tmp_path / "out"])
    assert [finding.kind for finding in stopped.findings] == ["preemption"]

    run(job, ranks=1)
    shutil.rmtree(tmp_path / "out/checkpoints")
    for verdict in (stopped, examine([tmp_path / "out"]), examine([tmp_path / "out/metrics.jsonl"])):
        assert not rises(verdict)
        assert [remark for remark in verdict.remarks if "at step 31, and the guard found the weights sound" in remark]

    later = tiny.read_metrics(tmp_path / "out") + [{"step": step, "loss": 99} for step in range(46, 60)]
    tiny.write_lines(tmp_path / "out/metrics.jsonl", later)
    assert rises(examine([tmp_path / "out"])) == [46]


def verdict(job, overrides, fault):
    usual = Engine.train_step
    fault()
    with closing(RankSignals()) as interrupts, closing(JobGroup()) as group, pytest.raises(Diverged) as caught:
        train(read_job(job, overrides), group, interrupts)
    Engine.train_step = usual
    return caught.value.kind, caught.value.step


def verdicts(job, folder):
    fp16 = ["engine.precision=fp16", "engine.loss_scale={initial: 4, hysteresis: 1}"]
    return [
        verdict(job, [f"output_dir={folder}/1", "checkpoint.every=1h"], poisoned(3)),
        verdict(job, [f"output_dir={folder}/2"], partial(spoil, [2], "loss")),
        verdict(job, [f"output_dir={folder}/3", *fp16], partial(spoil, range(4, 20), "gradient")),
    ]


@pytest.mark.filterwarnings("ignore::phalanx.errors.PhalanxWarning")
def test_every_rank_learns_the_kind_and_the_step(job, tmp_path):
    assert (
        run_ranks(2, verdicts, job, tmp_path) == [[("divergence", 4), ("nan_loss", 2), ("loss_scale_collapse", 4)]] * 2
    )
    assert saved_steps(tmp_path / "3") == [2]


def test_a_job_with_a_null_guard_section_resumes_and_is_known_as_finished(job, tmp_path):
    again = partial(run, job, "guard=null", "checkpoint.every=1h", ranks=1)
    again(first=[partial(before_call, "train_step", 7, signal.SIGTERM)], code=75)
    out = again().out
    assert ("resuming after step 7" in out, "changed" in out) == (True, False)
    assert_plain_loop_agrees(tmp_path)
    assert again().out.splitlines()[1].startswith("this job finished at step 24")
