"""`phalanx train` in pipeline stages, against a plain loop and against the same job without them."""

import signal
from functools import partial

import pytest
import torch
from finetune import plain, tiny
from finetune.jobs import before_call, finish, results, run

FULL = pytest.mark.full
PIPED = "engine.pipeline.size=2"
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("kind", "changes", "ranks", "engine"),
    [
        ("llama", TIED, 4, []),
        pytest.param("llama", TIED, 3, ["engine.pipeline.shared_params=transmit"], marks=FULL),
        pytest.param("llama", {}, 2, ["engine.pipeline.schedule=zero_bubble", "engine.zero.stage=0"], marks=FULL),
        pytest.param("llama", {}, 2, ["engine.pipeline.split=[lm_head]"], marks=FULL),
        pytest.param("gpt2", {}, 4, ["engine.zero.stage=1", "engine.activation_checkpointing=true"], marks=FULL),
        pytest.param("gemma2", {"num_hidden_layers": 4}, 2, ["engine.pipeline.schedule=zbv"], marks=FULL),
        pytest.param("phi", {}, 2, [], marks=FULL),
        pytest.param("mixtral", {}, 2, [], marks=FULL),
    ],
)
def test_a_packed_job_with_a_chunked_head_equals_a_plain_loop(tmp_path, kind, changes, ranks, engine):
    model = tiny.save(tmp_path / "base", kind, **changes)
    job = tiny.write_job(tmp_path, rows=25, model=model, batch_size=4, epochs=2, **plain.KEYS)
    [out] = finish(ranks, [job, PIPED, *engine]) if ranks != 3 else [run(job, PIPED, *engine, ranks=3).out]
    assert "warning" not in out and "pipeline of 2" in out
    plain.assert_plain_loop_agrees(tmp_path, plain.packed_rows(25), batch_size=4, epochs=2)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora": {"rank": 4, "merge": True}},
        pytest.param({"lora": {"rank": 4, "targets": ["v_proj", "lm_head"]}}, marks=FULL),
        pytest.param({"from_scratch": True}, marks=FULL),
    ],
)
def test_a_shuffled_job_with_validation_is_the_same_as_without_stages(tmp_path, keys):
    common = {"batch_size": 3, "max_steps": 4, "eval": {"every": 2}, "optimizer": plain.SGD}
    job = tiny.write_job(tmp_path, rows=30, data={"validation": 5}, engine={"precision": "fp32"}, **common, **keys)
    finish(2, [job, PIPED], [job, f"output_dir={tmp_path}/whole"])
    piped, whole = (results(tmp_path / name)[0] for name in ("out", "whole"))
    assert piped == [pytest.approx(line, rel=1e-5) for line in whole]
    assert [line["step"] for line in piped if "validation_loss" in line] == [2, 4]
    piped, whole = (plain.load(tmp_path / name / "model").state_dict() for name in ("out", "whole"))
    torch.testing.assert_close(piped, whole, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=FULL)])
def test_a_stopped_job_with_dropout_resumes_bit_for_bit(tmp_path, precision):
    model, engine = tiny.save(tmp_path / "base", "gpt2", **tiny.DROPOUT), {"precision": precision}
    job = tiny.write_job(tmp_path, model=model, data={"validation": 3}, batch_size=2, max_steps=4, engine=engine)
    run(job, PIPED, first=[partial(before_call, "train_step", 2, signal.SIGTERM, rank=1)], code=75)
    finish(2, [job, PIPED])
    finish(2, [job, PIPED, f"output_dir={tmp_path}/unbroken"])  # a second engine in one process gets another seed
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


@FULL
def test_a_stopped_job_goes_on_with_or_without_stages(tmp_path):
    job = tiny.write_job(tmp_path, rows=25, batch_size=4, epochs=2, **plain.KEYS)
    for layout in ([PIPED], []):
        run(job, *layout, first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    finish(2, [job, PIPED])
    plain.assert_plain_loop_agrees(tmp_path, plain.packed_rows(25), batch_size=4, epochs=2)
