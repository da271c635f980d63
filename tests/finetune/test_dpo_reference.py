"""DPO's reference log-probabilities through stops, kills, rollbacks and changed settings, and its guard."""

import math
import random
import shutil
import signal
from functools import partial

import peft
import pytest
from finetune import plain, preferences, tiny
from finetune.jobs import before_call, finish, results, run
from finetune.preferences import assert_same_steps

from phalanx.engine import Engine
from phalanx.finetune import scoring
from phalanx.finetune.tasks.dpo.task import DPOTask
from phalanx.record.divergence import LossWatch

pytestmark = pytest.mark.timeout(240)
SCORING = "computing the reference log-probabilities"


def write_job(folder, **keys):
    keys = {"batch_size": 2, "max_steps": 6, "checkpoint": {"every": 2}, "data": {"validation": 3}, **keys}
    return preferences.write_job(folder, 14, **keys)


def save_each_batch():
    scoring.SAVE_SECONDS = 0


def killed_before(method, nth):
    return partial(before_call, method, nth, signal.SIGKILL)


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.full)])
def test_a_killed_job_goes_on_with_the_reference_of_its_starting_weights(tmp_path, lora):
    job, file = write_job(tmp_path, lora=lora), tmp_path / "out" / scoring.FILE
    run(job, ranks=1, first=[save_each_batch, killed_before("eval_step", 3)], code=-9)
    out = run(job, ranks=1, first=[killed_before("train_step", 4)], code=-9).out
    assert SCORING in out and "after the 4 that are saved" in out
    for name in ("lost", "damaged"):
        shutil.copytree(tmp_path / "out", tmp_path / name)
    (tmp_path / "lost" / scoring.FILE).unlink()
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged" / scoring.FILE).write_bytes(content)

    names = ("out", "lost", "damaged", "unbroken")
    outs = finish(1, *([job, f"output_dir={tmp_path / name}"] for name in names))
    assert [SCORING in out for out in outs] == [False, True, True, True]
    assert ["resuming after step 2" in out for out in outs] == [True, True, True, False]
    assert all(results(tmp_path / name) == results(tmp_path / "unbroken") for name in names)


@pytest.mark.slow
def test_another_layout_resumes_with_the_saved_reference_and_a_refused_run_leaves_it(tmp_path):
    job, file = write_job(tmp_path), tmp_path / "out" / scoring.FILE
    run(job, ranks=1, first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    saved = file.read_bytes()
    assert "seed was 0 and is now 1" in run(job, "seed=1", ranks=1, code=2).err
    out, _ = finish(2, [job, "engine.pipeline.size=2"], [job, f"output_dir={tmp_path}/unbroken"])
    assert SCORING not in out and file.read_bytes() == saved
    assert_same_steps(*(results(tmp_path / name)[0] for name in ("out", "unbroken")))


@pytest.mark.slow
def test_a_reference_of_other_weights_or_another_precision_is_not_used(tmp_path):
    job = write_job(tmp_path, max_steps=1)
    finish(1, [job])
    changes = {
        "same": ["optimizer.lr=0.01", "dpo.beta=1"],
        "bf16": ["engine.precision=bf16"],
        "trained": [f"model={tmp_path}/out/model"],
    }
    for name in changes:
        (tmp_path / name).mkdir()
        shutil.copy(tmp_path / "out" / scoring.FILE, tmp_path / name)
    outs = finish(1, *([job, f"output_dir={tmp_path / name}", *keys] for name, keys in changes.items()))
    assert [SCORING in out for out in outs] == [False, True, True]
    for name in changes:
        assert tiny.read_metrics(tmp_path / name)[0]["loss"] == pytest.approx(
            math.log(2), abs=0.02 if name == "bf16" else 1e-5
        )


def poison(step, factor):
    usual = Engine.train_step

    def train_step(engine, *batch):
        if engine.steps + 1 == step:
            for group in engine._open_parts().checkpointer._optimizers.all[0].param_groups:
                group["lr"] *= factor
        return usual(engine, *batch)

    Engine.train_step = train_step


@pytest.mark.slow
def test_a_rollback_keeps_the_reference(tmp_path):
    keys = {"max_steps": 24, "guard": {"action": "rollback"}, "optimizer": {"name": "sgd", "lr": 0.005}}
    job = write_job(tmp_path, data={}, **keys)
    out = run(job, ranks=1, first=[partial(poison, 6, 1e5)]).out
    assert "rollback 1 of at most 3 goes back to step" in out and out.count(SCORING) == 1
    steps = [line for line in tiny.read_metrics(tmp_path / "out") if not line.get("left_out")]
    references = [line["logps/chosen"] - line["rewards/chosen"] / preferences.BETA for line in steps]
    in_first_epoch = {round(value, 6) for value, line in zip(references, steps, strict=True) if line["epoch"] == 1}
    assert {round(value, 6) for value in references} == in_first_epoch
    assert steps[-1]["step"] == 24 and steps[-1]["loss"] < math.log(2)


def first_rise(losses, chance):
    watch = LossWatch(chance=chance)
    return next(filter(None, (watch.add(step, loss) for step, loss in enumerate(losses, 1))), None)


@pytest.mark.parametrize(("before", "after"), [([0.693], 1.5), ([0.693] + [0.3] * 40, 0.7)])
def test_the_guard_sees_a_rise_that_would_be_small_for_next_token_loss(before, after):
    losses = before + [after] * 12
    assert first_rise(losses, DPOTask.chance_loss).step == len(before) + 1
    assert first_rise(losses, None) is None


def test_the_noisy_loss_of_small_batches_of_pairs_is_no_rise():
    for seed in range(20):
        draw = random.Random(seed)

        def loss(progress, draw=draw):
            return sum(math.log1p(math.exp(-draw.gauss(1.5 * progress, 2 * progress))) for _ in range(4)) / 4

        assert first_rise([loss(step / 500) for step in range(500)], DPOTask.chance_loss) is None


@pytest.mark.slow
def test_a_ruined_model_is_not_exported_although_its_loss_is_low_on_many_batches(tmp_path):
    job = write_job(tmp_path, data={}, max_steps=24, optimizer={"name": "sgd", "lr": 0.005})
    outcome = run(job, ranks=1, first=[partial(poison, 6, 3000)], code=2)
    assert "warning: the chosen answers of step 7 have lost" in outcome.out
    assert "nats a token), starting at step 7" in outcome.err and not (tmp_path / "out/model").exists()
    steps = tiny.read_metrics(tmp_path / "out")[6:]
    assert sum(line["loss"] < math.log(2) for line in steps) >= 2


@pytest.mark.slow
def test_the_reference_of_a_job_that_goes_on_from_an_adapter_includes_that_adapter(tmp_path):
    job = write_job(tmp_path, data={}, lora={"rank": 2, "alpha": 4}, max_steps=4)
    finish(1, [job, f"output_dir={tmp_path}/first"])
    further = [job, f"lora.adapter={tmp_path}/first/model"]
    (tmp_path / "out").mkdir()
    shutil.copy(tmp_path / "first" / scoring.FILE, tmp_path / "out")  # that of the base model alone
    assert SCORING in run(*further, ranks=1, first=[killed_before("train_step", 4)], code=-9).out
    (tmp_path / "out" / scoring.FILE).unlink()
    finish(1, further)

    model = peft.PeftModel.from_pretrained(plain.load(tmp_path / "base"), tmp_path / "first/model", is_trainable=True)
    expected, _ = preferences.plain_run(model, preferences.documents(14), packed=True, batch_size=2)
    assert_same_steps(tiny.read_metrics(tmp_path / "out"), expected[:4])


@pytest.mark.slow
def test_the_reference_of_a_quantized_job_is_the_quantized_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    job = write_job(tmp_path, changes=sizes, lora={"rank": 2}, max_steps=1)
    finish(1, [job, f"output_dir={tmp_path}/whole"])
    (tmp_path / "out").mkdir()
    shutil.copy(tmp_path / "whole" / scoring.FILE, tmp_path / "out")
    finish(2, [job, "engine.quantize=nf4"])
    [quantized], [whole] = (tiny.read_metrics(tmp_path / name) for name in ("out", "whole"))
    assert abs(quantized["logps/chosen"] - whole["logps/chosen"]) > 0.01
    assert (quantized["loss"], quantized["rewards/chosen"]) == pytest.approx((math.log(2), 0), abs=1e-5)
