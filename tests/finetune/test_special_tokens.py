"""A model that has yet to learn its template's end token, or tokens that were added to it."""

import json
import signal
from functools import partial

import pytest
import torch
import transformers
from finetune import plain, tiny
from finetune.jobs import before_call, finish, rank_runs, results, run

from phalanx.finetune.model.pretrained import open_source
from phalanx.finetune.model.special_tokens import SpecialTokens, untrained_tokens
from phalanx.finetune.tasks.sft.task import SFTTask
from support.ranks import run_ranks

FULL = pytest.mark.full
END_OF_TEXT, OPEN, CLOSE = 1, 2, 3


def save_base(folder, **changes):
    """It stops only at the end of a text, although its template ends a turn with another token."""
    model = tiny.model(**changes)
    model.generation_config = transformers.GenerationConfig(eos_token_id=END_OF_TEXT, repetition_penalty=1.01)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def test_the_export_stops_at_the_trained_end_token(tmp_path):
    keys = {"batch_size": 1, "max_steps": 25, "optimizer": {"lr": 0.03}, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, rows=1, model=save_base(tmp_path / "base"), **keys)
    others = {"scratch": "from_scratch=true", "adapter": "lora={}"}
    outs = finish(
        1, [job], *([job, key, "max_steps=1", f"output_dir={tmp_path / name}"] for name, key in others.items())
    )
    assert ["peft does not read" in out for out in outs] == [False, False, True]
    for name in ("out", *others):
        config = transformers.GenerationConfig.from_pretrained(tmp_path / name / "model")
        assert (config.eos_token_id, config.repetition_penalty) == ([END_OF_TEXT, CLOSE], 1.01)
    [(question, answer)], tokenizer = tiny.exchanges(1), tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(tiny.conversation(question), add_generation_prompt=True, return_tensors="pt")
    tokens = plain.load(tmp_path / "out/model").generate(**inputs, max_new_tokens=30)
    assert tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]) == f"{answer}<|close|>"


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("is_tied", "engine"),
    [
        (False, []),
        (True, ["engine.tensor.size=2", "engine.tensor.sequence_parallel=true"]),
        pytest.param(True, [], marks=FULL),
        pytest.param(True, ["engine.pipeline.size=2"], marks=FULL),
        pytest.param(False, ["engine.pipeline.size=2", "engine.activation_checkpointing=true"], marks=FULL),
        pytest.param(False, ["engine.zero.stage=1", "engine.micro_batch_size=1"], marks=FULL),
    ],
)
def test_lora_trains_the_embeddings_of_new_tokens_as_a_plain_loop_with_peft_does(tmp_path, is_tied, engine):
    import peft

    model = save_base(tmp_path / "base", tie_word_embeddings=is_tied, intermediate_size=256)
    job = tiny.write_job(tmp_path, model=model, batch_size=2, lora={"rank": 4, "alpha": 6}, **plain.KEYS)
    out, _ = finish(2, [job, *engine], [job, *engine, "lora.merge=true", f"output_dir={tmp_path}/merged"])
    assert ("trains the embeddings of <|open|> and 1 more" in out, "cannot be chunked" in out) == (True, False)

    base, tokens = plain.load(model), {"embed_tokens": [OPEN, CLOSE], "lm_head": [OPEN, CLOSE]}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", trainable_token_indices=tokens)
    expected = plain.train(peft.get_peft_model(base, config), tmp_path, plain.packed_rows(12), batch_size=2, epochs=1)
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/model")
    torch.testing.assert_close(adapter.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-5)
    whole = plain.load(tmp_path / "merged/model")
    torch.testing.assert_close(whole.state_dict(), expected.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-5)
    changed = (whole.lm_head.weight != plain.load(model).lm_head.weight).any(dim=1)
    assert (changed.nonzero().flatten().tolist(), whole.config.tie_word_embeddings) == ([OPEN, CLOSE], is_tied)


@FULL
def test_a_job_with_new_tokens_passes_the_check_and_resumes_bit_for_bit(tmp_path):
    keys = {"max_steps": 4, "lora": {}, "engine": {"precision": "bf16"}}
    job = tiny.write_job(tmp_path, model=save_base(tmp_path / "base"), **keys)
    assert "the check passed" in run(job, "--check").out
    run(job, f"output_dir={tmp_path}/unbroken")
    run(job, first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    run(job)
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_lora_tokens_names_them_or_turns_that_off(tmp_path):
    job = tiny.write_job(tmp_path, model=save_base(tmp_path / "base"), max_steps=1)
    lists = ["[]", "['<|close|>']", "['<|shut|>']"]
    jobs = [[job, f"lora.tokens={tokens}", f"output_dir={tmp_path}/{n}"] for n, tokens in enumerate(lists)]
    [outcomes] = run_ranks(1, rank_runs, *jobs)
    assert ([code for code, _, _ in outcomes], "has no token '<|shut|>'" in outcomes[2][2]) == ([0, 0, 2], True)
    configs = [json.loads((tmp_path / f"{n}/model/adapter_config.json").read_text()) for n in range(2)]
    assert [each["trainable_token_indices"] for each in configs] == [
        None,
        {"embed_tokens": [CLOSE], "lm_head": [CLOSE]},
    ]


@pytest.mark.parametrize("sign", ["none", "zero", "mean", "duplicate", "added"])
def test_untrained_tokens_are_told_from_the_files(tmp_path, sign):
    model, tokenizer, token = tiny.model(), tiny.tokenizer(), CLOSE
    head = model.lm_head.weight.data
    head[CLOSE] = {"zero": 0, "mean": head.mean(dim=0), "duplicate": head[-1] * 1.001}.get(sign, head[CLOSE].clone())
    if sign == "added":
        tokenizer.add_tokens(["<answer>"])
        token = len(tokenizer) - 1
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    source = open_source(str(tmp_path), may_download=False, task=SFTTask())
    tokens = SpecialTokens(used=[OPEN, CLOSE, token], trained=[CLOSE, token], ends=[CLOSE])
    assert untrained_tokens(source.empty_model(), source, tokens) == ([] if sign == "none" else [token])
