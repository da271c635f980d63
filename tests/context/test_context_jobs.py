"""Jobs, trainers and QLoRA under context parallelism, each against its plain counterpart."""

import signal
from functools import partial

import pytest
from finetune import plain, tiny
from finetune.jobs import before_call, finish, results, run
from finetune.test_dpo import assert_layouts_equal_a_plain_loop
from integrations.test_trainer_parity import compare  # noqa: F401

from support.ranks import run_ranks

FULL = pytest.mark.full
CUT, CONTEXT = "engine.context.size=2", {"context": {"size": 2}}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "ranks", "engine"),
    [
        ("llama", 2, []),
        pytest.param("gemma2", 4, ["engine.zero.stage=3", "engine.activation_checkpointing=true"], marks=FULL),
        pytest.param("llama", 4, ["engine.tensor.size=2", "engine.tensor.sequence_parallel=true"], marks=FULL),
        pytest.param("gpt2", 4, ["engine.pipeline.size=2"], marks=FULL),
    ],
)
def test_a_packed_job_with_a_chunked_head_equals_a_plain_loop(tmp_path, kind, ranks, engine):
    model = tiny.save(tmp_path / "base", kind, **({} if kind == "gpt2" else HEADS))
    job = tiny.write_job(tmp_path, rows=25, model=model, batch_size=4, epochs=2, **plain.KEYS)
    [out] = finish(ranks, [job, CUT, *engine])
    assert "warning" not in out and "sequences cut over 2 ranks" in out
    plain.assert_plain_loop_agrees(tmp_path, plain.packed_rows(25), batch_size=4, epochs=2)


@FULL
def test_a_lora_job_with_validation_and_samples_is_the_same_as_uncut(tmp_path):
    keys = {
        "batch_size": 3,
        "max_steps": 4,
        "optimizer": plain.SGD,
        "lora": {"rank": 4, "targets": ["v_proj", "lm_head"]},
    }
    keys["eval"] = {"every": 2, "prompts": 2, "max_new_tokens": 3}
    job = tiny.write_job(tmp_path, rows=30, data={"validation": 5}, engine={"precision": "fp32"}, **keys)
    finish(2, [job, CUT], [job, f"output_dir={tmp_path}/whole"])
    cut, whole = (results(tmp_path / name)[0] for name in ("out", "whole"))
    assert cut == [pytest.approx(line, rel=1e-5) for line in whole]


@FULL
def test_a_stopped_job_with_dropout_resumes_bit_for_bit(tmp_path):
    model, engine = tiny.save(tmp_path / "base", "gpt2", **tiny.DROPOUT), {"precision": "bf16"}
    job = tiny.write_job(tmp_path, model=model, data={"validation": 3}, batch_size=2, max_steps=4, engine=engine)
    run(job, CUT, first=[partial(before_call, "train_step", 2, signal.SIGTERM, rank=1)], code=75)
    finish(2, [job, CUT], [job, CUT, f"output_dir={tmp_path}/unbroken"])
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


@pytest.mark.slow
def test_dpo_equals_a_plain_loop(tmp_path):
    assert_layouts_equal_a_plain_loop(tmp_path, 2, [[CUT], [CUT, "data.packed=false", "engine.micro_batch_size=1"]])


@pytest.mark.slow
def test_trainers(compare):  # noqa: F811
    compare(2, [("language model", CONTEXT), ("packed sft", CONTEXT | {"zero": {"stage": 3}}), ("dpo", CONTEXT)])


@FULL
@pytest.mark.parametrize(
    "cases", [["gpt2", "classifier", "tagger", "own loss"], ["seq2seq", "vit", "sft with lora", "kto", "reward"]]
)
def test_more_trainers(compare, cases):  # noqa: F811
    compare(4, [(case, CONTEXT | {"zero": {"stage": number % 4}}) for number, case in enumerate(cases)])


@FULL
def test_lightning(tmp_path):
    from lit.test_lightning_parity import ACCUMULATING, LanguageModel, check, run, texts

    check(4, run, [CONTEXT | {"zero": {"stage": 3}}], tmp_path, make=LanguageModel, data=texts, **ACCUMULATING)


@FULL
def test_qlora(tmp_path):
    from quantization.test_qlora import check_layouts, history_of_plain, peer, saved

    folder, recomputed = saved(tmp_path), {"zero": {"stage": 3}, "activation_checkpointing": True}
    run_ranks(2, check_layouts, folder, history_of_plain(peer(folder)), [CONTEXT, CONTEXT | recomputed])
