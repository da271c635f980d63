"""Whole jobs on real ranks, against a plain loop that gives the model one document at a time."""

import io
import math
import os
import random
import resource

import pytest
import transformers
from finetune import tiny
from finetune.jobs import before_call, finish, rank_runs
from finetune.plain import SGD, assert_plain_loop_agrees, document, load, mean_loss, rows_of
from rich.console import Console

from phalanx.finetune.config import read_job
from phalanx.finetune.logs.progress import progress
from support.ranks import run_ranks


def layout(*values, full=False):
    return pytest.param(*values, marks=[pytest.mark.full] * full)


@pytest.mark.parametrize(
    ("kind", "ranks", "stage", "packed", "engine"),
    [
        layout("llama", 2, 3, True, {}),
        layout("gpt2", 3, 3, False, {"micro_batch_size": 1}),
        layout("phi", 2, 1, True, {"activation_checkpointing": True}),
        layout("bloom", 2, 3, None, {}),
        layout("llama", 1, 3, True, {}, full=True),
        layout("gpt2", 4, 2, True, {"transport": "torch"}, full=True),
        layout("gemma2", 2, 3, True, {"activation_checkpointing": True}, full=True),
        layout("mixtral", 2, 3, True, {}, full=True),
        layout("llama", 3, 0, False, {"data_size": 3}, full=True),
    ],
)
def test_a_job_equals_a_plain_loop(tmp_path, kind, ranks, stage, packed, engine):
    """Rows have unequal numbers of labels, and an epoch's last step leaves a rank with none. `packed` is None for a
    model in which documents would leak."""
    job = tiny.write_job(
        tmp_path,
        rows=25,
        model=tiny.save(tmp_path / "base", kind),
        data={"shuffle": False, "packed": packed is not False},
        batch_size=4,
        epochs=2,
        optimizer=SGD,
        schedule={"name": "linear", "warmup_steps": 2},
        engine={"zero": {"stage": stage}, "precision": "fp32", "clip_grad_norm": 100.0, **engine},
    )
    [out] = finish(ranks, [job])
    assert ("does not isolate packed documents" in out) == (packed is None)
    rows = rows_of([document(*pair) for pair in tiny.exchanges(25)], packed)
    assert len(rows) % 4 == 1
    assert_plain_loop_agrees(tmp_path, rows, batch_size=4, epochs=2)


def test_shuffled_steps_do_not_depend_on_the_ranks_and_validation_counts_each_sample_once(tmp_path):
    job = tiny.write_job(
        tmp_path,
        rows=30,
        data={"validation": 7, "drop_last": True, "max_length": 40},
        batch_size=3,
        max_steps=7,
        eval={"every": 3},
        optimizer=SGD,
        engine={"precision": "fp32"},
    )
    [out] = finish(3, [job])
    # The resolved config is a job too.
    finish(1, [str(tmp_path / "out/resolved.yaml"), f"output_dir={tmp_path / 'alone'}", "engine.zero.stage=0"])
    together, alone = (tiny.read_metrics(tmp_path / name) for name in ("out", "alone"))
    for one, other in zip(together, alone, strict=True):
        for key in ("loss", "grad_norm", "tokens", "epoch", "validation_loss"):
            assert one.get(key, 0) == pytest.approx(other.get(key, 0), rel=1e-5)
    assert [line["step"] for line in together if "validation_loss" in line] == [3, 6, 7]
    assert together[-1]["epoch"] > 1

    held = [document(*tiny.exchanges(30)[row]) for row in random.Random(0).sample(range(30), 7)]
    expected = mean_loss(load(tmp_path / "out/model"), held).item()
    assert together[-1]["validation_loss"] == pytest.approx(expected, rel=1e-5)
    assert f"step 7/7  validation loss {together[-1]['validation_loss']:.4f}" in out
    assert read_job(str(tmp_path / "out/resolved.yaml")).data.format == "messages"


def test_ranks_without_sequences_are_named_and_change_nothing(tmp_path):
    keys = {"batch_size": 1, "max_steps": 3, "optimizer": SGD, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, data={"validation": 3}, **keys)
    first, _ = run_ranks(2, rank_runs, [job], [job, f"output_dir={tmp_path / 'idle'}", "engine.data_size=1"])
    assert [(code, "gives sequences to only that many of the 2 ranks" in out) for code, out, _ in first] == [
        (0, True),
        (0, False),
    ]
    for one, other in zip(*(tiny.read_metrics(tmp_path / name) for name in ("out", "idle")), strict=True):
        for key in ("loss", "grad_norm", "tokens", "validation_loss"):
            assert one.get(key, 0) == pytest.approx(other.get(key, 0), rel=1e-5)


def test_in_bf16_a_model_learns_an_answer_and_to_stop(tmp_path):
    keys = {"batch_size": 2, "epochs": 60, "optimizer": {"lr": 0.02}, "engine": {"precision": "bf16"}}
    finish(2, [tiny.write_job(tmp_path, rows=3, data={"packed": False}, **keys)])
    assert sorted(os.listdir(tmp_path / "out")) == ["checkpoints", "metrics.jsonl", "model", "records", "resolved.yaml"]
    model, tokenizer = load(tmp_path / "out/model"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model")
    question, answer = tiny.exchanges(3)[1]
    inputs = tokenizer.apply_chat_template(tiny.conversation(question), add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=30, eos_token_id=tokenizer.convert_tokens_to_ids("<|close|>"))
    assert tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]) == f"{answer}<|close|>"
    assert model.config.use_cache


def test_each_refusal_is_one_line_from_one_rank(tmp_path):
    job = tiny.write_job(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "done/model").mkdir(parents=True)
    tiny.write_lines(tmp_path / "bad.jsonl", [{"text": "red stone"}, {"text": None, "id": 2}])
    tiny.write_lines(tmp_path / "mute.jsonl", [{"messages": tiny.conversation("red")}])
    tiny.model().save_pretrained(tmp_path / "no-tokenizer")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    tiny.save(tmp_path / "narrow", vocab_size=100)
    tiny.save(tmp_path / "no-template", template=None)
    tiny.save(tmp_path / "cut")
    os.truncate(tmp_path / "cut/model.safetensors", 5000)
    tiny.save(tmp_path / "damaged", rms_norm_eps=-1e9)
    cases = {
        "epoch=2": "epoch: unknown key; did you mean 'epochs'?",
        f"model={tmp_path}/absent": "model: there is no folder",
        f"model={tmp_path}/done": "has no config.json",
        f"model={tmp_path}/t5": "is a t5 model, which is not a causal language model",
        f"model={tmp_path}/no-tokenizer": "tokenizer",
        f"model={tmp_path}/no-template": "has no chat template",
        f"model={tmp_path}/narrow": "embeds only 100",
        f"model={tmp_path}/cut": "cut/model.safetensors cannot be read",
        f"model={tmp_path}/damaged": "gives a loss of nan before any training",
        "model=~models/base": "model: there is no folder",
        f"model={tmp_path}/{'x' * 300}": "model: there is no folder",
        "data.path=~data/rows.csv": "rows.csv: no such file",
        f"data.path={tmp_path}/{'x' * 300}.csv": ".csv: File name too long",
        f"data.path={tmp_path}/absent.csv": "absent.csv: no such file",
        f"data.path={tmp_path}/empty.jsonl": "empty.jsonl: the file is empty",
        f"data.path={tmp_path}/bad.jsonl": "bad.jsonl, line 2: 'text' is missing",
        f"data.path={tmp_path}/mute.jsonl": "mute.jsonl: there is nothing to learn from",
        "data.max_length=129": "data.max_length: 129 is beyond the 128 positions",
        "data.drop_last=true": "data.drop_last leaves no step",
        "engine.device=cuda:99": "device: cuda:99 was asked for",
        f"output_dir={tmp_path}/done": "done/model exists already",
        f"output_dir={tmp_path}/bad.jsonl/out": "output_dir: cannot write in",
    }
    first, second = run_ranks(2, rank_runs, *([job, override] for override in cases))
    assert second == [(2, "", "")] * len(cases)
    for (code, _, err), message in zip(first, cases.values(), strict=True):
        assert (code, err.count("\n")) == (2, 1), err
        assert message in err
    assert os.listdir(tmp_path / "out") == ["records"]


def own_file(job, folder):
    return rank_runs([job, f"data.path={folder}/{os.environ['LOCAL_RANK']}.jsonl"])[0]


def test_a_file_that_is_missing_or_different_on_one_rank_stops_all(tmp_path):
    job = tiny.write_job(tmp_path)
    tiny.write_lines(tmp_path / "0.jsonl", [{"text": "red stone"}])
    assert run_ranks(2, own_file, job, tmp_path) == [
        (2, "", f"phalanx: rank 1: {tmp_path}/1.jsonl: no such file\n"),
        (2, "", ""),
    ]
    tiny.write_lines(tmp_path / "1.jsonl", [{"text": "red river"}])
    assert (
        "ranks must start alike, but the checksum of the data's tokens is"
        in run_ranks(2, own_file, job, tmp_path)[0][2]
    )


def test_a_job_that_diverges_saves_no_model(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=9, optimizer={"lr": 1e30})
    [(code, _, err)], _ = run_ranks(2, rank_runs, [job])
    assert code != 0
    assert "so no model is saved" in err
    assert not (tmp_path / "out/model").exists()
    assert all(math.isfinite(line["loss"]) for line in tiny.read_metrics(tmp_path / "out")[:-1])


def test_a_validation_loss_that_is_not_finite_saves_no_model(tmp_path):
    job = tiny.write_job(tmp_path, data={"validation": 2}, max_steps=1, optimizer={"lr": 1e39})
    [(code, _, err)], other = run_ranks(2, rank_runs, [job])
    assert (code, err.count("\n"), other) == (2, 1, [(2, "", "")])
    assert "step 1 has a validation loss that is not finite, so no model is saved" in err
    assert not (tmp_path / "out/model").exists()


def test_the_resolved_config_keeps_a_default_that_was_turned_off(tmp_path):
    finish(1, [tiny.write_job(tmp_path, max_steps=1, engine={"clip_grad_norm": None})])
    assert read_job(str(tmp_path / "out/resolved.yaml")).engine.clip_grad_norm is None


def test_metrics_that_cannot_be_written_are_one_line(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=40)
    (code, _, err), other = run_ranks(2, with_small_files, job, 4_000)
    assert (code, err.count("\n"), other) == (2, 1, (2, "", ""))
    assert "output_dir: cannot write in" in err


def with_small_files(job, size=20_000):
    before_call("train_step", 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
    return rank_runs([job])[0]


def test_a_failed_export_is_one_line_and_leaves_no_model(tmp_path):
    (code, _, err), other = run_ranks(2, with_small_files, tiny.write_job(tmp_path))
    assert (code, err.count("\n"), other) == (2, 1, (2, "", ""))
    assert "the model could not be saved" in err
    assert not (tmp_path / "out/model").exists()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_loss_speed_and_time_left(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, force_interactive=terminal, width=80)
    with progress(100, console) as show:
        show({"step": 1, "loss": 2.5, "tokens": 3000, "seconds": 2.0})
    text = console.file.getvalue()
    assert "loss 2.5000  1,500 tokens/s  0:03:18 left" in text
    assert ("━" in text, "\x1b" in text) == (terminal, terminal)


def test_keys_that_a_constant_learning_rate_ignores_get_a_warning(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=1)
    keys = ["schedule={end_factor: 0.1, total_steps: 9}", "schedule={end_factor: 0, total_steps: null}"]
    keys.append("schedule={name: linear, end_factor: 0.1}")
    idle, *others = finish(1, *([job, each, f"output_dir={tmp_path}/{n}"] for n, each in enumerate(keys)))
    assert "warning: schedule.name is constant, which ignores schedule.end_factor and schedule.total_steps" in idle
    assert not [out for out in others if "warning" in out]
