"""torchtune's recipes' files, through `phalanx train` and `phalanx convert`."""

import json
import math
from pathlib import Path

import peft
import pytest
import torch
from finetune import jobs, plain, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.cli.convert import converted
from phalanx.cli.jobs import open_job
from phalanx.errors import ConfigError

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "torchtune"
FILE = """
root: .
output_dir: ${root}/out
model: {_component_: torchtune.models.llama3.llama3_8b}
tokenizer: {_component_: torchtune.models.llama3.llama3_tokenizer, path: base/tokenizer.model, max_seq_len: null}
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ${root}/base
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
dataset: {_component_: torchtune.datasets.alpaca_dataset, source: json, data_files: "${root}/rows.jsonl"}
shuffle: False
seed: 3
batch_size: 2
gradient_accumulation_steps: 2
epochs: 2
optimizer: {_component_: torch.optim.AdamW, lr: 1e-2, eps: 1e-3, fused: True}
lr_scheduler: {_component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup, num_warmup_steps: 2}
loss: {_component_: torchtune.modules.loss.LinearCrossEntropyLoss}
device: cpu
dtype: fp32
"""
LORA = ["model=torchtune.models.llama3.lora_llama3_8b", "model.lora_attn_modules=[q_proj,output_proj]"]


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("recipes"))
        Path("tune.yaml").write_text(FILE)
        yield


def job_of(*overrides, path="tune.yaml", ranks=4):
    """It also requires that what `convert` prints is the same job."""
    job = open_job(path, overrides, ranks).job
    Path("printed.yaml").write_text(converted(path, list(overrides), ranks)[0])
    assert open_job("printed.yaml", []).job == job
    return job


def test_what_a_file_leaves_out_is_torchtunes_default():
    job = job_of(*LORA, "lr_scheduler=None", "~optimizer.lr", "~shuffle")
    assert (job.engine.clip_grad_norm, job.optimizer.lr, job.optimizer.weight_decay) == (None, 1e-3, None)
    assert (job.schedule.name, job.schedule.warmup_steps) == ("constant", 0)
    data = job.data
    assert (data.packed, data.shuffle, data.drop_last, data.train_on_prompt) == (False, True, True, True)
    assert data.max_length == "longest"
    assert job.lora.model_dump(exclude={"target_parameters", "modules_to_save", "adapter"}) == {
        "rank": 8,
        "alpha": 16,
        "targets": ["q_proj", "o_proj"],
        "tokens": "auto",
        "dropout": 0,
        "merge": True,
    }


@pytest.mark.parametrize(
    ("overrides", "ranks", "batch_size"),
    [
        ([], 4, 16),
        (["tensor_parallel_dim=2", "batch_size=3"], 4, 12),
        (["engine.tensor.size=2"], 4, 16),
        (["tensor_parallel_dim=8", "data_parallel_shard_dim=-1"], None, 4),
        (["data_parallel_shard_dim=2", "data_parallel_replicate_dim=3"], None, 24),
    ],
)
def test_the_batch_is_for_each_of_the_files_data_ranks(overrides, ranks, batch_size):
    assert job_of(*overrides, ranks=ranks).batch_size == batch_size


def test_overrides_of_both_kinds():
    theirs = ["root=/x", "optimizer=torch.optim.SGD", "~optimizer.eps", "max_steps_per_epoch=5", "epochs=1"]
    job = job_of(*theirs, "model=org/name", "checkpointer=other.Format", "data.path=a.csv", "engine.zero.stage=1")
    assert (job.model, job.data.path, job.output_dir, job.engine.zero.stage) == ("org/name", "a.csv", "/x/out", 1)
    assert (job.optimizer.name, job.max_steps) == ("sgd", 5)
    found = open_job("tune.yaml", ["fsdp_cpu_offload=False", "tensor_parallel_dim=2", "engine=auto"], 4)
    engine = found.job.engine
    assert found.is_auto and {"tensor.size", "zero.offload_params"} <= found.pinned
    assert (engine.clip_grad_norm, engine.precision, engine.tensor.size, engine.micro_batch_size) == (
        None,
        "fp32",
        2,
        None,
    )


def test_a_planned_layout_keeps_the_files_quantization():
    theirs = [*LORA, "model.quantize_base=True", "optimizer=bitsandbytes.optim.AdamW8bit"]
    engine = open_job("tune.yaml", [*theirs, "engine=auto"], 4).job.engine
    assert (engine.quantize, engine.optimizer_state) == ("nf4", "int8")


def test_what_we_have_is_not_refused():
    assert job_of("optimizer=bitsandbytes.optim.AdamW8bit", "optimizer.name=adam").optimizer.name == "adam"
    assert job_of("optimizer.name=sgd", "~optimizer.eps", "optimizer.momentum=0.5").optimizer.momentum == 0.5
    assert job_of("enable_fp8_training=False", "fp8_recipe_name=tensorwise") == job_of()
    assert job_of("device=cuda:1").engine.device == "cuda:1"
    assert job_of("paths.root=/a", "output_dir=${paths.root}/b").output_dir == "/a/b"
    with pytest.raises(ConfigError, match="label_smoothing"):
        job_of("loss.label_smoothing=0.1", "output_dir=out-${loss.label_smoothing}")
    assert job_of("tokenizer.tokenizer_json_path=a", "tokenizer.tokenizer_config_json_path=b") == job_of()
    assert job_of("dataset.data_dir=mine", "dataset.data_files=a.json").data.path == "mine/a.json"
    assert job_of("dataset.data_dir=mine", "~dataset.data_files").data.path == "mine"
    data = job_of("dataset=torchtune.datasets.wikitext_dataset", "~dataset.source", "~dataset.data_files").data
    assert (data.format, data.columns, data.subset) == ("text", {"text": "page"}, "wikitext-103-v1")
    assert job_of("dataset=torchtune.datasets.cnn_dailymail_articles_dataset").data.subset is None  # a file has none


def test_other_data_sets_and_validation():
    chat = ["dataset=torchtune.datasets.chat_dataset", "dataset.conversation_style=sharegpt"]
    data = job_of(*chat, "dataset.conversation_column=talk", "dataset.new_system_prompt=Be brief").data
    assert (data.format, data.columns, data.system) == ("sharegpt", {"conversations": "talk"}, "Be brief")
    data = job_of("dataset=torchtune.datasets.instruct_dataset", "dataset.column_map.input=question").data
    assert (data.columns, data.train_on_prompt) == ({"prompt": "question", "completion": "output"}, False)
    val = "dataset_val={_component_: torchtune.datasets.alpaca_dataset, source: json, data_files: ./rows.jsonl}"
    job = job_of(val, "dataset_val.split='train[9:]'", "dataset.split='train[:9]'", "run_val_every_n_steps=5")
    assert (job.data.split, job.data.validation, job.eval.every) == ("train[:9]", "train[9:]", 5)
    other = val, "dataset_val.data_files=other.jsonl", "run_val_every_n_steps=5"
    assert job_of(*other).data.validation_file == "other.jsonl"
    with pytest.raises(ConfigError, match="dataset_val should differ from dataset only"):
        job_of(*other, "dataset_val.column_map.output=answer")
    with pytest.raises(ConfigError, match="dataset_val: a list of several"):
        job_of("dataset_val=[{split: a},{split: b}]", "run_val_every_n_steps=5")
    assert "run_val_every_n_steps" in open_job("tune.yaml", ["run_val_every_n_steps=5"]).remarks[-1]


def test_a_list_of_datasets_becomes_sources():
    chat = "{_component_: torchtune.datasets.chat_dataset, source: json, data_files: a.json}"
    alpaca = "{_component_: torchtune.datasets.alpaca_dataset, split: 'train[:9]', train_on_input: %s}"
    data = job_of("~dataset", f"dataset=[{chat}, {alpaca % False}]").data
    assert [(each.path, each.format, each.split, each.alpaca_prompt) for each in data.each_source] == [
        ("a.json", "messages", "train", False),
        ("tatsu-lab/alpaca", "alpaca", "train[:9]", True),
    ]
    assert (data.packed, data.train_on_prompt) == (False, False)
    with pytest.raises(ConfigError, match="train_on_input should be the same"):
        job_of("~dataset", f"dataset=[{chat}, {alpaca % True}]")


def test_qlora_and_the_other_optimizers():
    qlora = [LORA[0].replace("lora_", "qlora_"), LORA[1]]
    assert job_of(*qlora) == job_of(*LORA, "model.quantize_base=True") == job_of(*LORA, "engine.quantize=nf4")
    job = job_of("optimizer=bitsandbytes.optim.PagedAdam8bit")
    assert (job.optimizer.weight_decay, job.engine.optimizer_state, job.engine.zero.offload_optimizer) == (
        0,
        "int8",
        "cpu",
    )
    assert job_of("optimizer=torchao.optim.AdamW8bit") == job_of("engine.optimizer_state=int8")
    muon = job_of("optimizer=torch.optim.Muon", "~optimizer.eps").optimizer
    assert (muon.name, muon.adjust_lr_fn) == ("muon", "original")
    adafactor = job_of("optimizer.name=adafactor", "~optimizer.eps", "~optimizer.lr").optimizer
    assert (adafactor.name, adafactor.lr) == ("adafactor", 0.01)


def test_dpo():
    loss, pairs = "loss=torchtune.rlhf.loss.DPOLoss", "dataset=torchtune.datasets.preference_dataset"
    job = job_of(loss, pairs, "loss.beta=0.05", "loss.label_smoothing=0", "ref_checkpointer.checkpoint_dir=./base")
    assert (job.task, job.dpo.beta, job.data.format, job.data.packed) == ("dpo", 0.05, "preference", False)
    for overrides, words in [
        ([loss], "do not agree"),
        ([pairs], "do not agree"),
        ([loss, pairs, "ref_checkpointer.checkpoint_dir=other"], "the reference is the model"),
        ([loss, pairs, "loss.label_smoothing=0.1"], "label_smoothing"),
    ]:
        with pytest.raises(ConfigError, match=words):
            job_of(*overrides)


def test_refusals_come_all_at_once_and_no_component_is_imported(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    refused = ["loss=mine.Loss", "optimizer=bitsandbytes.optim.Lion8bit", "model.use_dora=True", "kd_ratio=0.5"]
    with pytest.raises(ConfigError) as caught:
        job_of(*LORA, *refused, "max_steps_per_epoch=3", "checkpointer.checkpoint_files=[hf_model_0001_2.pt]")
    names = ("mine.Loss", "Lion8bit", "use_dora", "kd_ratio", "max_steps_per_epoch", "checkpoint_files")
    assert all(name in str(caught.value) for name in names) and "\n" not in str(caught.value)


NUMBERS = """batch_size gradient_accumulation_steps epochs max_steps_per_epoch seed shuffle clip_grad_norm dtype
optimizer.lr optimizer.betas optimizer.weight_decay optimizer.momentum optimizer.amsgrad optimizer._component_
lr_scheduler.num_warmup_steps lr_scheduler.num_cycles lr_scheduler._component_ loss.label_smoothing loss.ignore_index
dataset.packed dataset.train_on_input dataset.split dataset.filter_fn dataset.column_map.output dataset.masking_strategy
dataset.new_system_prompt dataset.data_files dataset.name tokenizer.max_seq_len tokenizer.prompt_template
tokenizer.truncation_type model.lora_rank model.lora_alpha model.lora_dropout model.apply_lora_to_mlp model.use_dora
model.apply_lora_to_output model.quantize_base model.num_layers checkpointer.adapter_checkpoint resume_from_checkpoint
tensor_parallel_dim context_parallel_dim enable_fp8_training collate_fn quantizer.groupsize""".split()  # noqa: SIM905


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(NUMBERS), st.sampled_from(["True", "False", "-2", "7", "0.25", "x", "[0.5,0.6]", "{a: 1}"]))
def test_a_key_that_changes_the_numbers_changes_the_job_or_is_refused(path, value):
    try:
        job = job_of(*LORA, f"{path}={value}")
    except ConfigError as error:
        assert any(part.removeprefix("lora_") in str(error) for part in path.split("."))
    else:
        is_default = value == str(path == "dataset.train_on_input")
        assert job != open_job("tune.yaml", LORA, 4).job or is_default


def test_the_ranks_of_a_context_group_share_a_batch():
    cut, whole = (job_of(*LORA, f"context_parallel_dim={size}", ranks=4) for size in (2, 1))
    assert (cut.engine.context.size, 2 * cut.batch_size) == (2, whole.batch_size)


def test_a_whole_lora_recipe():
    job = job_of(path=str(Path(__file__).with_name("samples") / "torchtune_lora.yaml"), ranks=4)
    assert (job.model, job.output_dir, job.batch_size, job.epochs) == ("models/qwen", "runs/support", 60, 2)
    assert (job.lora.rank, job.lora.alpha, job.lora.merge) == (12, 24, False)
    assert job.lora.targets == ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]
    data = job.data
    assert (data.path, data.format, data.max_length, data.packed) == ("data/tickets.json", "sharegpt", 1536, True)
    assert (job.optimizer.lr, job.schedule.name, job.schedule.warmup_steps) == (2.5e-4, "cosine", 40)
    engine = job.engine
    assert (engine.precision, engine.micro_batch_size, engine.activation_checkpointing) == ("bf16", 3, True)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples")
def test_public_files():
    assert job_of(path=str(SAMPLES / "llama3_2_1B_full_single_device.yaml")).engine.optimizer_state == "int8"
    found = [job_of(path=str(path), ranks=16) for path in sorted(SAMPLES.glob("*.yaml"))]
    assert [job.batch_size for job in found] == [32, 64, 8, 8]


def _write_inputs(folder):
    tiny.save(folder / "base", max_position_embeddings=512)
    rows = [
        {"instruction": ask, "input": "red" * (len(ask) % 2), "output": answer} for ask, answer in tiny.exchanges(21)
    ]
    tiny.write_lines(folder / "rows.jsonl", rows)
    return rows, [str(Path("tune.yaml").resolve()), f"root={folder}"]


def _document(row):
    context = ", paired with an input that provides further context" * bool(row["input"])
    prompt = (
        f"Below is an instruction that describes a task{context}. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\n{row['instruction']}\n\n"
        + f"### Input:\n{row['input']}\n\n" * bool(row["input"])
        + "### Response:\n"
    )
    ids = plain.document(prompt, row["output"])["input_ids"]
    return {"input_ids": ids, "labels": ids.index_fill(1, torch.tensor(0), -100)}


def test_a_job_has_the_numbers_of_a_loop_by_torchtunes_rules(tmp_path):
    rows, command = _write_inputs(tmp_path)
    [said] = jobs.finish(2, command)
    assert "an update has 8 sequences" in said
    model, expected = plain.load(tmp_path / "base"), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    factors = [0, 0.5, 1, (1 + math.cos(math.pi / 2)) / 2]
    for start, factor in zip([0, 8, 0, 8], factors, strict=True):  # samples 16 to 20 make no whole batch
        optimizer.param_groups[0]["lr"] = 0.01 * factor
        (loss := plain.mean_loss(model, [_document(row) for row in rows[start : start + 8]])).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected += [loss.item(), 0.01 * factor]
    found = [line[key] for line in tiny.read_metrics(tmp_path / "out") for key in ("loss", "lr")]
    assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(
        plain.load(tmp_path / "out/model").state_dict(), model.state_dict(), rtol=1e-5, atol=1e-5
    )


def test_an_adapter_has_the_files_layers_and_dropout(tmp_path):
    command = [*_write_inputs(tmp_path)[1], *LORA, "model.apply_lora_to_output=True", "save_adapter_weights_only=True"]
    more = [
        "dtype=bf16",
        "enable_activation_checkpointing=True",
        "fsdp_cpu_offload=True",
    ]
    jobs.finish(2, [*command, *more, "model.lora_dropout=0.5"], [*command, *more, f"output_dir={tmp_path}/still"])
    config = json.loads((tmp_path / "out/model/adapter_config.json").read_text())
    assert (config["r"], config["lora_dropout"]) == (8, 0.5)
    assert set(config["target_modules"]) == {"q_proj", "o_proj", "lm_head"}
    dropped, still = ([line["grad_norm"] for line in tiny.read_metrics(tmp_path / name)] for name in ("out", "still"))
    assert dropped[0] != still[0]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/model")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
