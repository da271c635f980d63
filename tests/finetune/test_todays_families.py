"""Jobs on each of today's families equal plain transformers and peft, which see one document at a time."""

import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import yaml
from finetune import jobs, plain, tiny, todays_models
from finetune.test_check import rank_checks
from safetensors.torch import load_file
from typer.testing import CliRunner

from phalanx.cli import app
from phalanx.finetune.model import lora_targets, probing
from phalanx.finetune.output import history
from support.ranks import run_ranks

RATE, ROWS = 0.1, 8
KEYS = {
    "batch_size": 8,
    "max_steps": 1,
    "optimizer": {"name": "sgd", "lr": RATE},
    "schedule": {"warmup_steps": 0},
    "engine": {"precision": "fp32", "clip_grad_norm": 1000.0},
}
IN_MAKE_TEST = ("qwen3_5_moe", "nemotron_h")
SLOW = ("qwen4_moe", "gemma4_moe", "gpt_oss", "deepseek_v4")
LAYOUTS = {
    "recomputed": ["engine.activation_checkpointing=true"],
    "pipeline": ["engine.pipeline.size=2", "engine.activation_checkpointing=true"],
    "tensor": ["engine.tensor.size=2"],
    "dense masks": ["engine.fuse_layers=false", "engine.micro_batch_size=1"],
}


def marked(family):
    marks = () if family in IN_MAKE_TEST else pytest.mark.slow if family in SLOW else pytest.mark.full
    return pytest.param(family, marks=marks)


def write_job(folder, family, **changes):
    return tiny.write_job(folder, ROWS, model=todays_models.save(folder / "base", family, **changes), **KEYS)


def finish_with_remarks(*commands):
    """Runs jobs on two ranks. Tensor parallelism may warn of the layers that it leaves whole."""
    outcomes, _ = run_ranks(2, jobs.rank_runs, *commands)
    for code, _, err in outcomes:
        assert code == 0 and all("whole" in line or "holds the rest" in line for line in err.splitlines()), err
    return [out for _, out, _ in outcomes]


def plain_step(model):
    """Takes the job's step on all the data, and returns its metrics."""
    documents = [plain.document(*pair) | {"use_cache": False} for pair in tiny.exchanges(ROWS)]
    loss = plain.mean_loss(model.train(), documents)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1000.0)
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return {"loss": loss.item(), "grad_norm": norm.item(), "tokens": plain.size(documents)}


def assert_same_step(out, metrics, model):
    [found] = tiny.read_metrics(out)
    assert {key: found[key] for key in metrics} == pytest.approx(metrics, rel=1e-5), out.name
    assert yaml.safe_load((out / "resolved.yaml").read_text())["data"]["packed"]
    exported = todays_models.load(out / "model")
    assert type(exported) is type(model)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-5, atol=1e-5)
    source = load_file(out.parent / "base/model.safetensors")
    assert load_file(out / "model/model.safetensors").keys() == source.keys()


def open_adapter(folder, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return peft.PeftModel.from_pretrained(todays_models.load(folder / "base"), adapter, is_trainable=True)


@pytest.mark.parametrize("family", [marked(family) for family in todays_models.FAMILIES])
def test_full_and_lora_jobs_equal_the_documents_alone_and_export_every_tensor(family, tmp_path):
    job, adapter = write_job(tmp_path, family), tmp_path / "lora/model"
    printed = jobs.finish(
        2,
        [job],
        [job, f"output_dir={adapter.parent}", "lora={}", "lora.dropout=0.1", "max_steps=2"],
        [job, f"output_dir={tmp_path / 'merged'}", f"lora.adapter={adapter}", "lora.merge=true"],
    )
    assert "warning" not in "".join(printed)
    model = todays_models.load(tmp_path / "base")
    assert_same_step(tmp_path / "out", plain_step(model), model)

    adapted = open_adapter(tmp_path, adapter)
    for module in adapted.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    metrics = plain_step(adapted)
    merged, base = adapted.merge_and_unload(), todays_models.load(tmp_path / "base").state_dict()
    assert_same_step(tmp_path / "merged", metrics, merged)
    experts = [name for name, weight in merged.named_parameters() if ".experts." in name and weight.dim() == 3]
    assert not [name for name in experts if torch.equal(merged.get_parameter(name), base[name])]
    assert bool(experts) == bool(json.loads((adapter / "adapter_config.json").read_text())["target_parameters"])


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5",
        pytest.param("qwen4_moe", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("nemotron_h", "glm_moe_dsa", "deepseek_v4", "lfm2")),
    ],
)
def test_documents_stay_apart_in_every_layout(family, tmp_path):
    job = write_job(tmp_path, family)
    finish_with_remarks(*([job, f"output_dir={tmp_path / name}", *keys] for name, keys in LAYOUTS.items()))
    model = todays_models.load(tmp_path / "base")
    metrics = plain_step(model)
    for name in LAYOUTS:
        assert_same_step(tmp_path / name, metrics, model)


def run_as_released(job):
    """Takes a step as the release did, which neither packed a hybrid nor knew `lora.target_parameters`."""
    settings = history._settings

    def without_the_key(config):
        stored = settings(config)
        del stored["lora"]["target_parameters"]
        return stored

    with (
        mock.patch.object(probing, "choose_isolation", return_value=None),
        mock.patch.object(lora_targets, "_target_parameters", return_value=[]),
        mock.patch.object(history, "_settings", without_the_key),
        mock.patch.object(history, "_with_defaults", lambda _, stored: stored),
    ):
        return jobs.rank_runs([job, "lora={}"])


@pytest.mark.slow
def test_a_released_run_goes_on_unpacked_and_without_adapters_on_its_experts(tmp_path):
    job, out = write_job(tmp_path, "nemotron_h"), tmp_path / "out"
    assert run_ranks(1, run_as_released, job)[0][0][0] == 0
    shutil.rmtree(out / "model")
    jobs.finish(1, [job, "lora={}", "max_steps=2"])
    assert [line["step"] for line in tiny.read_metrics(out)] == [1, 2]
    assert not yaml.safe_load((out / "resolved.yaml").read_text())["data"]["packed"]
    assert not [key for key in load_file(out / "model/adapter_model.safetensors") if ".experts." in key]


def run_commands(job):
    """Returns what `--check` printed, for a full job and for LoRA, and on rank 0 the output of the other commands."""
    printed = []
    for overrides in ([], ["lora={}"]):
        code, out, err = rank_checks(job, overrides, ())
        assert code == 0, out + err
        printed.append(out)
    jobs.rank_runs([job])
    plan = ["plan", job, "--devices", "2", "--gpu", "H100", "engine.precision=bf16"]
    commands = [["train", job, "--preview"], plan, [*plan, "lora={}"], ["report", str(Path(job).with_name("out"))]]
    for command in commands if torch.distributed.get_rank() == 0 else ():
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed.append(result.output)
    return printed


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "qwen3_5_moe" else pytest.mark.full)
        for name in todays_models.FAMILIES
    ],
)
def test_check_preview_plan_and_report_work(family, tmp_path):
    (*checks, preview, full_plan, lora_plan, report), _ = run_ranks(2, run_commands, write_job(tmp_path, family))
    assert all(out.splitlines()[-1].startswith("the check passed") for out in checks), checks
    assert "<|close|>" in preview
    assert "zero.stage" in full_plan and "zero.stage" in lora_plan, full_plan
    assert Path(report.splitlines()[0]).stat().st_size
