"""A job trains on while it saves, and a kill, a stop or a verdict of the guard may come meanwhile."""

import shutil
import signal
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from finetune import tiny
from finetune.jobs import finish, results, run, saved_steps

from phalanx.checkpoint import saving
from phalanx.engine import Engine
from phalanx.finetune.output import checkpoints
from phalanx.finetune.stopping import Deadline


def hold_the_first_save(until, then):
    """Its writer starts only after step `until` and `then()`, so the job hangs unless it trains on meanwhile."""
    write, step, released = saving._write_rank, Engine.train_step, []

    def write_late(*arguments):
        while not released:
            yield time.sleep(0.01)
        return (yield from write(*arguments))

    def train_step(engine, *batch):
        result = step(engine, *batch)
        if engine.steps == until and not released:
            then(engine)
            released.append(True)
        return result

    saving._write_rank, Engine.train_step = write_late, train_step


def holding(until, then=repr):
    return [partial(hold_the_first_save, until, then)]


def send(number, _):
    signal.raise_signal(number)


@pytest.mark.slow
def test_a_kill_or_a_stop_during_a_save_changes_no_bit(tmp_path):
    keys = {"batch_size": 2, "max_steps": 8, "checkpoint": {"every": 3}, "optimizer": {"lr": 0.01}}
    job, out = (
        tiny.write_job(tmp_path, model=tiny.save(tmp_path / "base", "gpt2", **tiny.DROPOUT), **keys),
        tmp_path / "out",
    )
    finish(2, [job, f"output_dir={tmp_path}/unbroken"])
    run(job, first=holding(5, partial(send, signal.SIGTERM)), code=75)
    assert saved_steps(out) == [3, 5]
    run(job, first=holding(7, partial(send, signal.SIGKILL)), code=None)
    assert saved_steps(out) == [3, 5] and list(out.glob("checkpoints/.draft-*"))
    run(job, first=holding(8))
    assert results(out) == results(tmp_path / "unbroken") and not list(out.glob("checkpoints/.*"))
    shutil.rmtree(out / "model")
    shutil.rmtree(max(out.glob("checkpoints/*")))
    assert "resuming after step 6" in finish(2, [job])[0]  # which was written two updates later
    assert results(out) == results(tmp_path / "unbroken")


def poison_after(step):
    usual, done = Engine.train_step, []

    def train_step(engine, *batch):
        result = usual(engine, *batch)
        if engine.steps == step and not done:
            done.append(True)
            engine.load_state_dict({name: value * float("nan") for name, value in engine.full_state_dict().items()})
        return result

    Engine.train_step = train_step


def write_slowly():
    usual = saving._write_rank
    saving._write_rank = lambda *arguments: time.sleep(0.5) or usual(*arguments)


@pytest.mark.parametrize(("action", "code"), [("stop", 2), ("rollback", 0)])
def test_the_guard_sets_aside_a_checkpoint_that_is_still_being_written(tmp_path, action, code):
    job = tiny.write_job(tmp_path, batch_size=1, max_steps=6, checkpoint={"every": 2}, guard={"action": action})
    outcome = run(job, ranks=1, first=[partial(poison_after, 4), write_slowly], code=code)
    assert ("goes on after step 2" in outcome.err) if code else ("goes back to step 2" in outcome.out)
    assert saved_steps(tmp_path / "out")[-1] == (2 if code else 6)
    assert [path.name[-6:] for path in tmp_path.glob("out/checkpoints/diverged/*")] == ["step-4"] * bool(code)


def refuse_threads_and_have_no_memory():
    checkpoints.free_memory, saving.threading = lambda: 0, SimpleNamespace(Condition=threading.Condition)


@pytest.mark.slow
def test_a_node_without_memory_for_a_copy_waits_for_its_saves(tmp_path):
    run(
        tiny.write_job(tmp_path, max_steps=2, checkpoint={"every": 1}),
        ranks=1,
        first=[refuse_threads_and_have_no_memory],
    )
    assert saved_steps(tmp_path / "out") == [1, 2]


def test_under_a_time_limit_the_first_save_and_the_last_ones_are_waited_for():
    unlimited, far, near = (Deadline(seconds, checkpoint_bytes=1) for seconds in (None, 3600, 50))
    assert [each.allows_background() for each in (unlimited, far, near)] == [True, False, False]
    with far.saving(), near.saving():
        pass
    assert (far.allows_background(), near.allows_background(), near.is_near()) == (True, False, False)


@pytest.mark.slow
def test_a_lora_job_saves_a_small_part_of_its_base(tmp_path):
    base = tiny.save(tmp_path / "base", hidden_size=128, intermediate_size=256)
    finish(2, [tiny.write_job(tmp_path, model=base, max_steps=1, lora={"rank": 1})])
    size = sum(path.stat().st_size for path in tmp_path.glob("out/checkpoints/*/*"))
    assert size < (tmp_path / "base/model.safetensors").stat().st_size / 8
