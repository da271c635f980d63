"""A trainer's checkpoints: what they hold, and resuming from them on other ranks and layouts."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import PeftModel
from trainer_cases import (
    CASES,
    assert_same_outcome,
    classifier,
    in_one_process,
    outcome,
    save_models,
    start,
)

import phalanx
from phalanx.diagnose.report.run import read_run
from phalanx.integrations.transformers import saving
from support.ranks import Died, run_ranks

ZERO_3 = {"zero": {"stage": 3}}
SAVING = {
    "save_strategy": "steps",
    "save_steps": 1,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-3,
}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


def train(models, output, config, resume=None, case="language model", **changes):
    trainer = CASES[case](start(models, output, config, **SAVING | changes))
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(output / "final"))
    return outcome(trainer)


def resume_in_other_ways(models, folder):
    same_script = {"per_device_train_batch_size": 3}
    with pytest.raises(phalanx.ConfigError, match="12 samples a step, and this run has 6"):
        train(models, folder / "x", ZERO_3, folder / "two/checkpoint-1", per_device_train_batch_size=1)
    with (
        pytest.warns(phalanx.errors.PhalanxWarning, match="keeps the 12") if dist.get_rank() == 0 else mock.MagicMock()
    ):
        kept = train(
            models, folder / "a", {"zero": {"stage": 1}}, folder / "two/checkpoint-3", **same_script, **BY_LENGTH
        )
    adjusted = train(models, folder / "b", ZERO_3, folder / "two/checkpoint-1", **BY_LENGTH)
    return kept, adjusted


def test_a_run_resumes_on_other_ranks_with_the_same_samples(models, tmp_path):
    stock = in_one_process(train, models, tmp_path / "stock", None, **BY_LENGTH)
    assert_same_outcome(run_ranks(2, train, models, tmp_path / "two", ZERO_3, **BY_LENGTH)[0], stock)
    for resumed in run_ranks(3, resume_in_other_ways, models, tmp_path)[0]:
        torch.testing.assert_close(resumed.weights, stock.weights, rtol=1e-5, atol=1e-5)
    for folder in ("two/final", "two/checkpoint-4", "b/final"):
        reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(reopened.state_dict(), stock.weights, rtol=1e-5, atol=1e-5)
    run = read_run(tmp_path / "two")
    assert run.metrics["loss"].tolist() == pytest.approx([e["loss"] for e in stock.logs if "loss" in e], abs=1e-5)
    assert run.metrics["validation_loss"][-1] == pytest.approx(stock.logs[-2]["eval_loss"], abs=1e-5)
    assert sorted(run.tracks) == [0, 1]


def resume_stock_and_adapters(models, folder):
    from_stock = train(models, folder / "a", ZERO_3, folder / "stock/checkpoint-2")
    unbroken = train(models, folder / "lora", ZERO_3, case="sft with lora")
    resumed = train(models, folder / "b", {"tensor": {"size": 2}}, folder / "lora/checkpoint-3", case="sft with lora")
    return from_stock, unbroken, resumed


@pytest.mark.slow
def test_checkpoints_of_stock_trainer_and_of_adapters_resume(models, tmp_path):
    stock = in_one_process(train, models, tmp_path / "stock", None)
    from_stock, unbroken, resumed = run_ranks(2, resume_stock_and_adapters, models, tmp_path)[0]
    torch.testing.assert_close(from_stock.weights, stock.weights, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=1e-5, atol=1e-5)
    base = transformers.AutoModelForCausalLM.from_pretrained(models / "llama")
    torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path / "lora/final").state_dict(), unbroken.weights)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "lora/checkpoint-3").rglob("rank-*"))
    assert base.model.embed_tokens.weight[:4].detach().numpy().tobytes() not in stored


def keep_the_best(models, output, config, **changes):
    """The validation loss is lowest after the first step."""
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 1}
    build = start(models, output, config, **SAVING | options | {"metric_for_best_model": "lateness"} | changes)
    trainer = classifier(build, callbacks=[transformers.EarlyStoppingCallback(2)])
    trainer.args.greater_is_better = False
    trainer.compute_metrics = lambda _: {"lateness": trainer.state.global_step}
    trainer.train()
    trainer.evaluate()
    trainer.accelerator.wait_for_everyone()
    return outcome(trainer), sorted(path.name for path in output.glob("checkpoint-*"))


def keep_the_best_in_both_ways(models, folder):
    return [keep_the_best(models, folder / str(only), ZERO_3, save_only_model=only) for only in (False, True)]


def test_early_stopping_ends_with_the_best_model(models, tmp_path):
    stock, kept = in_one_process(keep_the_best, models, tmp_path / "stock", None)
    assert (kept, stock.logs[-1]["step"]) == (["checkpoint-1"], 3)
    for ours, folders in run_ranks(2, keep_the_best_in_both_ways, models, tmp_path)[0]:
        assert_same_outcome(ours, stock)
        assert folders == kept


def die_while_saving(models, output):
    usual = saving.publish

    def publish(folder):
        if folder.name == "checkpoint-2":
            os._exit(9)
        usual(folder)

    with mock.patch.object(saving, "publish", publish):
        try:
            train(models, output, ZERO_3 | {"timeout": 20})
        except phalanx.ClusterError:
            return None


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_whole_checkpoint(models, tmp_path):
    assert isinstance(run_ranks(2, die_while_saving, models, tmp_path, may_die=True)[0], Died)
    assert transformers.trainer_utils.get_last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-1")
    stock = in_one_process(train, models, tmp_path / "stock", None)
    resumed = run_ranks(2, train, models, tmp_path, ZERO_3, tmp_path / "checkpoint-1")[0]
    torch.testing.assert_close(resumed.weights, stock.weights, rtol=1e-5, atol=1e-5)
    assert not list(tmp_path.glob("_*checkpoint"))
