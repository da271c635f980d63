"""The keys of Trainer, TRL, Axolotl and LLaMA-Factory are refused, each with what to write in its place."""

import re
from operator import attrgetter
from pathlib import Path

import pytest

from phalanx.cli.convert import converted
from phalanx.cli.jobs import open_job
from phalanx.config import foreign_keys
from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig

JOB = "model: m\ndata: {path: d.jsonl}\n"
# Each key of a file, with its value and a part of its hint.
TRL = {
    "model_name_or_path": ("org/model", "use model"),
    "dataset_name": ("org/chats", "use data.path"),
    "learning_rate": ("1.0e-4", "use optimizer.lr"),
    "per_device_train_batch_size": (2, "use engine.micro_batch_size"),
    "gradient_accumulation_steps": (4, "use batch_size (the global batch size"),
    "num_train_epochs": (3, "use epochs"),
    "warmup_ratio": (0.05, "use schedule.warmup_steps (a number of steps, not a ratio"),
    "gradient_checkpointing": ("true", "use engine.activation_checkpointing"),
    "bf16": ("true", "use engine.precision"),
    "fp16": ("false", "use engine.precision"),
    "lora_r": (8, "use lora.rank"),
    "push_to_hub": ("false", "no such setting"),
    "hub_strategy": ("end", "no such setting"),
}
AXOLOTL = {
    "base_model": ("org/model", "use model"),
    "datasets": ("[{path: a.jsonl, type: alpaca}]", "data.sources is a list"),
    "sequence_len": (1024, "use data.max_length"),
    "micro_batch_size": (2, "did you mean 'engine.micro_batch_size'?"),
    "gradient_accumulation_steps": (4, "use batch_size"),
    "optimizer": ("adamw_torch", "its keys are name, lr"),
    "warmup_steps": (10, "did you mean 'schedule.warmup_steps'?"),
    "bf16": ("auto", "use engine.precision"),
    "fp16": ("", "use engine.precision"),
    "load_in_4bit": ("true", "use engine.quantize"),
    "flash_attention": ("true", "no such setting"),
    "wandb_project": ("", "no such setting"),
}
LLAMA_FACTORY = {
    "model_name_or_path": ("org/model", "use model"),
    "stage": ("sft", "no such setting (a job does supervised fine-tuning"),
    "finetuning_type": ("lora", "use lora"),
    "lora_rank": (8, "use lora.rank"),
    "template": ("qwen", "use data.chat_template (a Jinja template"),
    "cutoff_len": (1024, "use data.max_length"),
    "gradient_accumulation_steps": (4, "use batch_size"),
    "deepspeed": ("ds.json", "use engine"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(text, *overrides):
    Path("job.yaml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        open_job("job.yaml", overrides)
    return str(caught.value)


@pytest.mark.parametrize("keys", [TRL, AXOLOTL, LLAMA_FACTORY], ids=["trl", "axolotl", "llama_factory"])
def test_every_key_of_another_trainers_file_gets_its_hint(keys):
    message = refusal("".join(f"{key}: {value}\n" for key, (value, _) in keys.items()))
    lines = [line.partition(": ") for line in message.split("\n  ")[1:]]
    hints = {key: hint for names, _, hint in lines for key in names.split(", ")}
    assert hints.keys() == {*keys, "model", "data"}
    assert [key for key, (_, hint) in keys.items() if hint not in hints[key]] == []
    with pytest.raises(ConfigError, match=r"are not converted; `phalanx train job\.yaml` lists"):
        converted("job.yaml", [], None)


@pytest.mark.parametrize(
    ("text", "overrides", "words"),
    [
        ("bf16: true\ngradient_accumulation_steps: 2", [], "bf16: unknown key"),
        ('{"train_batch_size": 8, "learning_rate": 0.1}', [], "learning_rate: unknown key"),
        (
            "base_model: m\nscheduler: cosine\noptimizer: {type: adamw}",
            [],
            "optimizer.type: unknown key; use optimizer.name",
        ),
        ("base_model: m\nzero_optimization: {stage: 2}", [], "base_model: unknown key"),
        ('{"per_device_train_batch_size": 2, "bf16": [', [], "job.yaml: while parsing"),
        (JOB + "engine: {bf16: true}", [], "engine.bf16: unknown key; use engine.precision"),
        (JOB + "engine: {zero: {stage: 2}, gradient_accumulation_steps: 2}", [], "use batch_size"),
        (JOB + "engine: trainer.json", [], "engine.learning_rate: unknown key; use optimizer.lr"),
        (JOB, ["gradient_accumulation_steps=2"], "use batch_size"),
    ],
)
def test_keys_that_deepspeed_has_too_do_not_make_a_file_deepspeeds(text, overrides, words):
    Path("trainer.json").write_text('{"gradient_accumulation_steps": 2, "learning_rate": 0.1}')
    message = refusal(text, *overrides)
    assert words in message and "DeepSpeed" not in message


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("lora: {r: 8}", "use lora.rank"),
        ("lora: {lora_alpha: 8}", "use lora.alpha"),
        ("lora: {target_modules: [q_proj]}", "use lora.targets"),
        ("lora: {bias: none}", "no such setting"),
        ("optimizer: {learning_rate: 0.1}", "use optimizer.lr"),
        ("schedule: {warmup_ratio: 0.1}", "use schedule.warmup_steps"),
        ("engine: {stage: 2}", "did you mean 'engine.zero.stage'?"),
        ("Learning_Rate: 0.1", "use optimizer.lr"),
        ("lr: 0.1", "did you mean 'optimizer.lr'?"),
        ("engine.zero.stage: 2", "a file nests its keys, as in engine: {zero: {stage: ...}}"),
        ("lora.r: 8", "use lora.rank"),
    ],
)
def test_a_key_in_any_section_gets_its_hint(text, hint):
    assert hint in refusal(JOB + text)


def test_the_hints_name_only_keys_that_exist():
    hints = " ".join(f"{key} {note}" for key, note in foreign_keys._COUNTERPARTS.values())
    sections = "|".join(JobConfig.model_fields)
    named = set(re.findall(rf"\b(?:{sections})\.[\w.]*\w", hints))
    named |= {key for key, _ in foreign_keys._COUNTERPARTS.values() if key}
    job = JobConfig(model="m", data={"path": "d"}, output_dir="out", lora={})
    for key in named:
        attrgetter(key)(job)
