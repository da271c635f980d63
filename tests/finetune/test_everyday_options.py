"""New special tokens, samples, the best checkpoint, the export's type, a revision, and what is spared weight decay."""

import contextlib
import json
import shutil
import signal
from functools import partial

import pytest
import torch
import transformers
from cli.test_train_command import COMMIT, hub
from finetune import plain, tiny, tiny_vision
from finetune.jobs import before_call, finish, rank_runs, run, saved_steps
from finetune.test_export_command import contents, export
from finetune.test_hub import runs_against
from safetensors.torch import load_file

from phalanx.errors import ConfigError
from phalanx.finetune.config import read_job
from support.ranks import run_ranks

FULL = pytest.mark.full
TOKENS = ["<|red|>", "<|stone river|>"]
LAYOUTS = {
    "zero3": [],
    "tensor": ["engine.tensor.size=2", "engine.tensor.sequence_parallel=true"],
    "pipeline": ["engine.pipeline.size=2"],
    "idle": ["engine.zero.stage=1", "engine.data_size=1"],
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def finish_on_layouts(folder, job, *keys):
    jobs = [[job, *keys, *layout, f"output_dir={folder / name}"] for name, layout in LAYOUTS.items()]
    outcomes, _ = run_ranks(2, rank_runs, *jobs)
    assert [code for code, _, _ in outcomes] == [0] * len(jobs), outcomes
    return [out for _, out, _ in outcomes]


def write_job_with_tokens(folder, kind="llama", **changes):
    keys = {"special_tokens": TOKENS, "batch_size": 2, "max_steps": 1, "engine": plain.KEYS["engine"]}
    keys |= {"optimizer": {"name": "sgd", "lr": 0.1}, "schedule": {"warmup_steps": 0}}
    job = tiny.write_job(folder, model=tiny.save(folder / "base", kind, **changes), data={"packed": False}, **keys)
    pairs = [(f"{TOKENS[0]} blue", f"the {TOKENS[1]} sits"), ("green", f"{TOKENS[0]}{TOKENS[1]}")]
    tiny.write_lines(folder / "chats.jsonl", [{"messages": tiny.conversation(*pair)} for pair in pairs])
    return job, pairs


def grown_by_hand(folder):
    """Returns the base model with the mean of each new token's pieces in its rows, and its tokenizer."""
    model, tokenizer = plain.load(folder / "base"), tiny.tokenizer()
    pieces = tokenizer(TOKENS)["input_ids"]
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    for table in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        for token, its in zip(tokenizer.convert_tokens_to_ids(TOKENS), pieces, strict=True):
            table.data[token] = table.data[its].mean(dim=0)
    return model, tokenizer


def documents(tokenizer, pairs):
    for question, answer in pairs:
        prompt = tokenizer.apply_chat_template(tiny.conversation(question), add_generation_prompt=True)["input_ids"]
        reply = tokenizer(f"{answer}<|close|>")["input_ids"]
        yield {"input_ids": torch.tensor([prompt + reply]), "labels": torch.tensor([[-100] * len(prompt) + reply])}


MODELS = [
    pytest.param({}, marks=pytest.mark.slow),
    pytest.param({"tie_word_embeddings": True}, marks=FULL),
    pytest.param({"vocab_size": tiny.VOCABULARY + 6}, marks=FULL),  # with spare rows
]


@pytest.mark.parametrize("changes", MODELS)
def test_new_tokens_train_as_in_a_resized_model_on_every_layout(tmp_path, changes):
    job, pairs = write_job_with_tokens(tmp_path, **changes)
    finish_on_layouts(tmp_path, job)
    model, tokenizer = grown_by_hand(tmp_path)
    plain.mean_loss(model, list(documents(tokenizer, pairs))).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for name in LAYOUTS:
        torch.testing.assert_close(plain.load(tmp_path / name / "model").state_dict(), model.state_dict())
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "zero3/model")
    assert exported.get_vocab() == tokenizer.get_vocab()
    assert exported.decode(exported(f"a{TOKENS[1]}")["input_ids"], skip_special_tokens=True) == "a"


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({"tie_word_embeddings": True}, "all-linear"),
        pytest.param({}, "all-linear", marks=FULL),
        pytest.param({"kind": "phi"}, "all-linear", marks=FULL),  # its head has a bias
        pytest.param({"vocab_size": tiny.VOCABULARY + 6}, "all-linear", marks=FULL),
        pytest.param({"vocab_size": tiny.VOCABULARY + 6}, "[embed_tokens,q_proj]", marks=FULL),
    ],
)
def test_an_adapter_trains_new_tokens_and_peft_opens_it(tmp_path, changes, targets):
    import peft

    job, pairs = write_job_with_tokens(tmp_path, **changes)
    keys = [job, f"lora.targets={targets}", "lora.tokens=[]"]
    finish(2, keys, [*keys, "max_steps=2", "lora.merge=true", f"output_dir={tmp_path}/merged"])
    start, tokenizer = grown_by_hand(tmp_path)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/model")
    losses = [plain.mean_loss(model, list(documents(tokenizer, pairs))).item() for model in (start, adapted)]
    assert losses == pytest.approx([line["loss"] for line in tiny.read_metrics(tmp_path / "merged")], rel=1e-5)
    stored = load_file(tmp_path / "out/model/adapter_model.safetensors")
    assert "embed" in targets or not [key for key in stored if key.endswith("base_layer.weight")]
    merged, new = plain.load(tmp_path / "merged/model"), tokenizer.convert_tokens_to_ids(TOKENS)
    moved = (merged.lm_head.weight != start.lm_head.weight).any(dim=1)
    assert moved.nonzero().flatten().tolist() == new


@pytest.mark.slow
def test_the_check_and_the_preview_know_the_new_tokens(tmp_path):
    job, _ = write_job_with_tokens(tmp_path)
    assert "the check passed" in run(job, "lora={}", "--check").out
    preview = run(job, "--preview", ranks=1).out
    prompt = tiny.tokenizer().apply_chat_template(tiny.conversation("green"), add_generation_prompt=True)["input_ids"]
    assert f"line 2: {len(prompt) + 3} tokens, 3 trained" in preview


def read_samples(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def generated(folder, prompt, count):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = plain.load(folder / "model").generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])


def test_samples_are_those_of_generate_on_every_layout_and_change_no_step(tmp_path):
    prompts = ["red", "blue \x1b[31mstone\n[bold]", "a river"]
    keys = {"max_steps": 4, "eval": {"every": 2, "max_new_tokens": 5}, **plain.KEYS}
    job = tiny.write_job(tmp_path, **keys | {"data": {"validation": 2}})
    outs = finish_on_layouts(tmp_path, job, f"eval.prompts={json.dumps(prompts)}")
    finish(2, [job])
    templated = [f"<|open|>user\n{prompt}<|close|>\n<|open|>assistant\n" for prompt in prompts]
    for name in LAYOUTS:
        samples = read_samples(tmp_path / name)
        assert [(each["step"], each["prompt"]) for each in samples] == [(n, p) for n in (2, 4) for p in templated]
        assert [each["completion"] for each in samples[3:]] == [generated(tmp_path / name, p, 5) for p in templated]
    assert "\x1b" not in outs[0] and r"blue \x1b[31mstone\n[bold]<|close|>" in outs[0]
    losses = [[line["loss"] for line in tiny.read_metrics(tmp_path / name)] for name in ("zero3", "out")]
    assert losses[0] == losses[1] and not (tmp_path / "out/samples.jsonl").exists()


@FULL
def test_a_sample_from_the_validation_set_sees_its_image(tmp_path):
    chat = next(each for each in tiny_vision.conversations() if "image" in json.dumps(each[0]))
    keys = {"eval": {"prompts": 1, "max_new_tokens": 4}, "data": {"validation": 1}, "special_tokens": TOKENS}
    job = tiny_vision.write_job(tmp_path, "qwen3_vl", [chat] * 3, **keys)
    finish(2, [job], [job, "engine.pipeline.size=2", f"output_dir={tmp_path}/piped"])
    with contextlib.chdir(tmp_path):
        inputs = tiny_vision.document(processor := tiny_vision.load_processor(tmp_path / "out/model"), chat)
    start = int((inputs.pop("labels")[0] != -100).nonzero()[0])
    inputs = {
        key: value[:, :start] if value.shape == inputs["input_ids"].shape else value for key, value in inputs.items()
    }
    tokens = tiny_vision.load(tmp_path / "out/model").generate(**inputs, max_new_tokens=4, do_sample=False)
    expected = processor.tokenizer.decode(tokens[0, start:])
    assert [read_samples(tmp_path / name)[-1]["completion"] for name in ("out", "piped")] == [expected] * 2
    export([tmp_path / "out", "--to", tmp_path / "to"])
    assert contents(tmp_path / "to") == contents(tmp_path / "out/model")


@pytest.mark.slow
def test_a_stop_among_the_samples_repeats_none_and_loses_none(tmp_path):
    keys = {"max_steps": 4, "eval": {"every": 1, "prompts": 2, "max_new_tokens": 3}, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, data={"validation": 2}, checkpoint={"every": 2}, **keys)
    finish(1, [job, f"output_dir={tmp_path}/unbroken"])
    run(job, ranks=1, first=[partial(before_call, "predict", 3, signal.SIGTERM)], code=75)
    assert not (tmp_path / "out/samples.jsonl").exists()
    run(job, ranks=1, first=[partial(before_call, "train_step", 3, signal.SIGKILL)], code=-signal.SIGKILL)
    finish(1, [job])
    samples = read_samples(tmp_path / "out")
    assert samples == read_samples(tmp_path / "unbroken") and len(samples) == 8
    assert all(each["prompt"].endswith("<|open|>assistant\n") for each in samples)


@pytest.mark.slow
def test_the_best_checkpoint_outlasts_pruning_and_a_kill_and_is_exported(tmp_path):
    keys = {"batch_size": 2, "max_steps": 24, "eval": {"every": 2}, "checkpoint": {"every": 1, "keep": 1}}
    keys |= {"optimizer": {"lr": 0.05}, "schedule": {"warmup_steps": 0}, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, rows=4, data={"validation": 2, "packed": False}, export={"step": "best"}, **keys)
    run(job, ranks=1, first=[partial(before_call, "train_step", 22, signal.SIGKILL)], code=-signal.SIGKILL)
    [out] = finish(2, [job])
    losses = {m["step"]: m["validation_loss"] for m in tiny.read_metrics(tmp_path / "out") if "validation_loss" in m}
    best = min(losses, key=losses.get)
    assert 2 < best < 20 and f"exporting step {best}," in out, losses
    assert saved_steps(tmp_path / "out") == [best, 24]
    finish(1, [job, f"max_steps={best}", "export.step=last", f"output_dir={tmp_path}/short"])
    weights = [(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("out", "short")]
    assert weights[0] == weights[1]


def test_an_export_has_the_types_of_its_source_unless_it_is_told_otherwise(tmp_path):
    model = tiny.model().bfloat16()
    model.model.norm.float()
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    job = tiny.write_job(tmp_path, model=str(tmp_path / "base"), max_steps=1, **plain.KEYS)
    cases = {"fp32": ["export.dtype=fp32"], "fp16": ["export.dtype=fp16"], "auto": [], "adapter": ["lora={}"]}
    cases |= {"merged": ["lora.merge=true"], "merged32": ["lora.merge=true", "export.dtype=fp32"]}
    finish(1, *([job, *keys, f"output_dir={tmp_path / name}"] for name, keys in cases.items()))
    found = {name: load_file(next((tmp_path / name).glob("model/*.safetensors"))) for name in cases}
    source = model.state_dict()
    for name, wide in (("auto", "fp32"), ("merged", "merged32")):
        expected = {key: value.to(source[key].dtype) for key, value in found[wide].items()}
        torch.testing.assert_close(found[name], expected, rtol=0, atol=0)
    torch.testing.assert_close(found["fp16"], {key: value.half() for key, value in found["fp32"].items()})
    assert {value.dtype for name in ("fp32", "adapter") for value in found[name].values()} == {torch.float32}
    dtypes = [plain.load(tmp_path / name / "model").dtype for name in ("fp32", "fp16", "auto", "merged")]
    assert dtypes == [torch.float32, torch.float16, torch.bfloat16, torch.bfloat16]


@pytest.mark.slow
def test_norms_and_biases_can_be_spared_weight_decay_also_after_a_resume(tmp_path):
    optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": 0.5, "decay_norms_and_biases": False}
    keys = plain.KEYS | {"optimizer": optimizer, "model": tiny.save(tmp_path / "base", "gpt2"), "epochs": 4}
    job = tiny.write_job(tmp_path, rows=2, **keys)
    run(job, ranks=1, first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    finish(2, [job])
    model = plain.load(tmp_path / "base")
    groups = [[p for p in model.parameters() if p.dim() == dims] for dims in (2, 1)]
    sgd = torch.optim.SGD([{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1]}])
    for step in range(4):
        for group in sgd.param_groups:
            group["lr"] = plain.warm_then_linear(step, 4)
        plain.mean_loss(model, [plain.document(*pair) for pair in tiny.exchanges(2)]).backward()
        sgd.step()
        sgd.zero_grad()
    torch.testing.assert_close(plain.load(tmp_path / "out/model").state_dict(), model.state_dict())


def test_a_resumed_job_notices_changes_to_these_keys(tmp_path):
    job = tiny.write_job(tmp_path, data={"validation": 2}, max_steps=1, special_tokens=TOKENS)
    [out] = finish(1, [job])
    assert f"no training sample holds {TOKENS[0]} and 1 more" in out
    [[(code, _, err)]] = run_ranks(1, rank_runs, [job, "export.dtype=bf16"])
    assert code == 2 and 'export.dtype was "auto" and is now "bf16"' in err and "away to go on" in err
    shutil.rmtree(tmp_path / "out/model")
    refused = {
        "special_tokens=[]": "because special_tokens was",
        "optimizer.decay_norms_and_biases=false": "because optimizer.decay_norms_and_biases was true",
        "export.step=best": "has kept no best checkpoint",
        "model_revision=v1": "is a folder, which has no revisions",
        f"eval.prompts=[{'red ' * 200}]": "eval.prompts: prompt 1 has",
    }
    allowed = ["export.dtype=bf16", "checkpoint.keep_best=true", "eval.prompts=1", "eval.max_new_tokens=1"]
    [[*outcomes, last]] = run_ranks(1, rank_runs, *([job, key] for key in refused), [job, *allowed])
    for (code, _, err), message in zip(outcomes, refused.values(), strict=True):
        assert code == 2 and message in err, err
    assert last[0] == 0 and all(f"changed: {key.partition('=')[0]} was" in last[1] for key in allowed), last


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("checkpoint.keep_best=true", "checkpoint.keep_best: .* set data.validation"),
        ("export.step=best", "export.step: .* set data.validation"),
        ("eval.prompts=2", "eval.prompts: .* set data.validation"),
        ("special_tokens=[' <a>']", "white space"),
        ("special_tokens={pad_token: a}", "should be a list"),
        ("model_revision=1.10", "put it in quotes"),
    ],
)
def test_settings_that_cannot_work_are_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        read_job("job.yaml", [override], "{model: a, data: {path: b}}")


@pytest.mark.slow
def test_every_file_of_the_model_is_fetched_at_its_revision(tmp_path):
    tiny.save(tmp_path / "hub/models/tiny/chat")
    job = tiny.write_job(tmp_path, model="tiny/chat", model_revision="v1", max_steps=1, lora={})
    requests = []
    with hub(tmp_path / "hub", lambda request: requests.append(request[1])) as (address, downloads):
        jobs = [(True, job), (False, job, f"output_dir={tmp_path}/offline"), (False, job, "model_revision=v2")]
        [[online, offline, absent]] = run_ranks(1, runs_against, address, tmp_path, *jobs)
    assert (online[0], offline[0], absent[0]) == (0, 0, 2), (online, offline)
    assert "model_revision: v2 of tiny/chat is not in the cache" in absent[2]
    assert "model.safetensors" in downloads
    assert not [path for path in requests if "/resolve/main/" in path and not path.endswith("config.json")]
    assert not (tmp_path / "cache/hub/models--tiny--chat/refs/main").exists(), requests
    assert json.loads((tmp_path / "out/model/adapter_config.json").read_text())["revision"] == COMMIT
