"""`phalanx export`."""

import contextlib
import io
import json
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from finetune import plain, preferences, tiny
from finetune.jobs import finish, rank_runs
from finetune.test_released_runs import FIXTURE
from safetensors.torch import load_file

from phalanx.cli import main
from support.pretrained import PeakBytes
from support.ranks import run_ranks

FULL = pytest.mark.full


def exports(*commands, cwd="/"):
    """Returns each command's exit code and what it printed."""
    os.chdir(cwd)
    outcomes = []
    for arguments in commands:
        with (
            mock.patch.object(sys, "argv", ["phalanx", "export", *map(str, arguments)]),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(out),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        outcomes.append((ended.value.code, out.getvalue()))
    return outcomes


def export(*commands, **options):
    [outcomes] = run_ranks(1, exports, *commands, **options)
    assert [code for code, _ in outcomes] == [0] * len(commands), outcomes
    return [out for _, out in outcomes]


def contents(folder):
    """Without the job's receipt, and peft's settings, whose sets come in any order."""
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.name not in ("phalanx.json", "adapter_config.json")}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gpt2", ["special_tokens=[river]", "export.dtype=bf16"]),
        ("llama", ["lora.rank=2", "special_tokens=['<|new|>']", "engine.zero.stage=1"]),
        pytest.param("llama", ["engine.tensor.size=2"], marks=FULL),
        pytest.param("llama", ["lora.merge=true", "engine.precision=bf16"], marks=FULL),
        pytest.param("llama", ["lora.merge=true", "engine.quantize=nf4"], marks=FULL),
        pytest.param("llama", ["from_scratch=true", "engine.pipeline.size=2"], marks=FULL),
        pytest.param("mixtral", [], marks=FULL),
    ],
)
def test_it_writes_what_the_job_would_have_at_that_step(tmp_path, kind, keys):
    settings = {"checkpoint": {"every": 1}, "schedule": {"warmup_steps": 0}, "optimizer": {"lr": 0.01}}
    job = tiny.write_job(tmp_path, model=tiny.save(tmp_path / "base", kind), engine={"precision": "fp32"}, **settings)
    finish(2, [job, *keys, "max_steps=3"], [job, *keys, "max_steps=2", f"output_dir={tmp_path}/short"])
    (tmp_path / "chats.jsonl").unlink()
    export([tmp_path / "out", "--to", tmp_path / "last"], [tmp_path / "out", "--step", 2, "--to", tmp_path / "second"])
    assert contents(tmp_path / "last") == contents(tmp_path / "out/model")
    assert contents(tmp_path / "second") == contents(tmp_path / "short/model") != contents(tmp_path / "last")


@FULL
def test_it_exports_after_dpo_with_a_template_of_its_own_and_from_an_adapter(tmp_path):
    (template := tmp_path / "own.jinja").write_text(preferences.TEMPLATE + "{# own #}")
    keys = {"eval": {"prompts": 1, "max_new_tokens": 2}, "export": {"step": "best"}, "lora": {"rank": 2}}
    keys["optimizer"] = {"name": "sgd", "lr": 1e-3}
    job = preferences.write_job(tmp_path, data={"chat_template": str(template), "validation": 2}, **keys)
    finish(1, [job], [job, f"lora.adapter={tmp_path}/out/model", "eval.prompts=[red]", f"output_dir={tmp_path}/more"])
    template.unlink()
    export(*([tmp_path / name, "--step", "best", "--to", tmp_path / name / "to"] for name in ("out", "more")))
    for name in ("out", "more"):
        assert contents(tmp_path / name / "to") == contents(tmp_path / name / "model")
        assert (tmp_path / name / "to/chat_template.jinja").read_text().endswith("{# own #}")
        assert json.loads((tmp_path / name / "samples.jsonl").read_text())["prompt"].endswith("assistant\n")


def finish_released(folder, *jobs):
    os.chdir(folder)
    assert [code for code, _, _ in rank_runs(*jobs)] == [0] * len(jobs)


def test_it_exports_from_the_folders_of_the_release(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "runs")
    cases = {"chats": ["chats"], "prose": ["prose"], "lora": ["lora"], "merged": ["lora", "--merge"]}
    export(*([*arguments, "--to", tmp_path / name] for name, arguments in cases.items()), cwd=folder)
    shutil.copytree(folder / "lora", folder / "merged")
    jobs = [[f"{name}.yaml", "max_steps=2"] for name in ("chats", "prose", "lora")]
    run_ranks(1, finish_released, folder, *jobs, [*jobs[2], "lora.merge=true", "output_dir=merged"])
    for name in cases:
        assert contents(tmp_path / name) == contents(folder / name / "model"), name


def test_its_options_and_its_refusals(tmp_path):
    keys = {"checkpoint": {"every": 1, "keep": 3, "keep_best": True}, "data": {"validation": 2}, "eval": {"every": 2}}
    finish(1, [tiny.write_job(tmp_path, lora={}, max_steps=3, **keys)])
    out, base = tmp_path / "out", shutil.move(tmp_path / "base", tmp_path / "moved")
    other = tiny.save(tmp_path / "other")
    changed = plain.load(other)
    changed.lm_head.weight.data[0, 0] += 1
    changed.save_pretrained(other)
    os.truncate(next(out.glob("checkpoints/*-step-3/rank*")), 100)
    to = ["--to", tmp_path / "to"]
    cases = {
        "--model says where": [out, *to],
        "have changed since the job began": [out, *to, "--model", other],
        "no checkpoint of step 7, only of 1, 2, 3": [out, *to, "--step", 7],
        "no whole checkpoint was found": [out, *to, "--step", 3],
        "should be a number, last or best": [out, *to, "--step", "first"],
        "is not empty": [out, "--to", base],
        "Not a directory": [out, "--to", tmp_path / "job.yaml"],
        "holds no checkpoint of a job": [base, *to],
        "there is no folder": [tmp_path / "none", *to],
    }
    good = [out, *to, "--model", base, "--step", "best", "--merge", "--dtype", "bf16"]
    [[*refused, done]] = run_ranks(1, exports, *cases.values(), good)
    for (code, said), message in zip(refused, cases, strict=True):
        assert code == 2 and message in said, said
    assert done[0] == 0 and "step-3 is damaged" in done[1] and "exporting step 2" in done[1], done
    assert {value.dtype for value in load_file(tmp_path / "to/model.safetensors").values()} == {torch.bfloat16}


def peak_of_export(*arguments):
    with PeakBytes() as meter:
        assert exports(arguments)[0][0] == 0
    return meter.peak


@pytest.mark.slow
def test_it_holds_a_few_tensors_at_a_time(tmp_path):
    base = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=320, num_hidden_layers=8)
    finish(1, [tiny.write_job(tmp_path, model=base, max_steps=1, lora={"merge": True})])
    [peak] = run_ranks(1, peak_of_export, tmp_path / "out", "--to", tmp_path / "to")
    assert peak < (tmp_path / "to/model.safetensors").stat().st_size / 4
