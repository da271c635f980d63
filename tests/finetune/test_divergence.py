"""Gradients, losses and weights that are not finite."""

import dataclasses
import math
import signal
from functools import partial

import pytest
from finetune import tiny
from finetune.jobs import before_call, results, run, saved_steps

from phalanx.engine import Engine


def spoil(steps, part):
    """Makes the gradient or the loss of these steps infinite, as a bad batch would."""
    usual = Engine.train_step

    def hook(module, inputs, output):
        if part == "loss":
            return output * math.inf
        output.register_hook(lambda gradient: gradient * math.inf)

    def train_step(engine, *batch):
        if engine.steps + 1 not in steps:
            return usual(engine, *batch)
        with engine.model.model.norm.register_forward_hook(hook):
            return usual(engine, *batch)

    Engine.train_step = train_step


@pytest.fixture
def job(tmp_path):
    return tiny.write_job(tmp_path, max_steps=9, checkpoint={"every": 2, "keep": 1})


def test_gradients_that_are_not_finite_are_skipped_said_and_counted(job, tmp_path):
    steps = [2, 3, 4, 5, 7, 8]
    done = run(job, first=[partial(spoil, steps, "gradient")])
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out") if line["skipped"]] == steps
    assert done.err.count("was skipped") == 6
    assert "6 of 9 steps had a gradient that is not finite" in done.out


def test_a_bad_batch_stops_the_job_with_its_sound_weights_saved_and_rollback_goes_past_it_alike(job, tmp_path):
    again = partial(run, job, ranks=1, first=[partial(spoil, [7], "loss")])
    err = again(code=2).err
    assert "step 7 has a loss that is not finite, so no model is saved; try the same command" in err
    assert ("goes on after step 7" in err, saved_steps(tmp_path / "out")) == (True, [4, 7])
    assert "warning" not in again().out
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out")] == [*range(1, 10)]
    out = again("guard.action=rollback", f"output_dir={tmp_path}/rolled").out
    assert ("need not go back" in out, "1 rollback left out 1 of 9 steps: step 7" in out) == (True, True)
    assert results(tmp_path / "rolled") == results(tmp_path / "out")


def test_lasting_skips_are_counted_across_a_stop_and_the_next_run_starts_before_them(job, tmp_path):
    spoiled = partial(spoil, range(4, 9), "gradient")
    run(job, ranks=1, first=[spoiled, partial(before_call, "train_step", 6, signal.SIGTERM)], code=75)
    err = run(job, ranks=1, first=[spoiled], code=2).err
    assert "steps 4 to 8 all have a gradient that is not finite" in err
    assert ("goes on after step 2" in err, saved_steps(tmp_path / "out")) == (True, [2])


def test_a_lower_learning_rate_resumes_from_before_the_update_that_ruined_the_weights(job, tmp_path):
    again = partial(run, job, "checkpoint.every=1", "schedule.warmup_steps=0", ranks=1)
    again(first=[partial(before_call, "train_step", 3, signal.SIGTERM)], code=75)
    err = again("optimizer.lr=1e39", code=2).err
    assert "step 5 has a loss that is not finite, so no model is saved; try a lower optimizer.lr than 1e+39" in err
    assert "resuming after step 3" in again().out
    again(f"output_dir={tmp_path}/unbroken")
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_a_ruinous_last_update_is_found_and_neither_saved_nor_exported(job, tmp_path):
    err = run(job, "optimizer.lr=1e39", "max_steps=1", ranks=1, code=2).err
    assert ("after step 1, the last, the model has a loss of nan" in err, "starts at step 1" in err) == (True, True)
    assert (saved_steps(tmp_path / "out"), list(tmp_path.glob("out/model*"))) == ([], [])


def test_warn_goes_on_but_exports_no_weight_that_is_not_finite_and_keeps_the_way_back(job, tmp_path):
    again = partial(run, job, "guard.action=warn", "checkpoint.every=1", ranks=1)
    again(first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    _, out, err = again("optimizer.lr=1e39", code=2)
    assert out.count("has a loss that is not finite; the job goes on") == 1
    assert ("weight is not finite, so no model is saved" in err, "goes on after step 2" in err) == (True, True)
    assert [line["loss"] is None for line in tiny.read_metrics(tmp_path / "out")] == [False] * 3 + [True] * 6
    assert (saved_steps(tmp_path / "out"), list(tmp_path.glob("out/model*"))) == ([2], [])


def overflow_in_validation():
    usual = Engine.eval_step

    def eval_step(engine, inputs, target):
        result = usual(engine, inputs, target)
        return dataclasses.replace(result, loss=math.inf) if len(target["lengths"]) == 1 else result

    Engine.eval_step = eval_step


def test_validation_samples_at_fault_stop_every_run_but_one_that_only_warns(tmp_path):
    job = tiny.write_job(tmp_path, rows=9, data={"validation": 1, "packed": False}, guard={"action": "rollback"})
    again = partial(run, job, ranks=1, first=[overflow_in_validation])
    assert ["guard.action=warn to go on" in again(code=2).err for _ in range(2)] == [True, True]
    assert "step 1 has a validation loss that is not finite; the job goes on" in again("guard.action=warn").out
    assert [line["validation_loss"] for line in tiny.read_metrics(tmp_path / "out")] == [None]


def test_nothing_is_saved_before_the_first_update(job, tmp_path):
    err = run(job, "max_steps=4", ranks=1, first=[partial(spoil, range(9), "gradient")], code=2).err
    assert ("the next run starts at step 1" in err, saved_steps(tmp_path / "out")) == (True, [])
