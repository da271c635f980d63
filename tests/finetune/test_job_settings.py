import math
from types import SimpleNamespace

import pytest
import torch

from phalanx import ConfigError
from phalanx.finetune import training
from phalanx.finetune.config import ScheduleConfig, read_job
from phalanx.finetune.output.history import History
from phalanx.finetune.schedule import count_steps, lr_factor


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("model: m\ndata: {path: d.jsonl}\noptimizer: {lr: 1e-5}\n")
    return lambda *overrides: read_job("mine.yaml", overrides)


def test_defaults_lie_under_the_users_keys(job):
    plain = job()
    assert (plain.engine.zero.stage, plain.engine.precision, plain.engine.clip_grad_norm) == (3, "auto", 1.0)
    assert (plain.optimizer.lr, plain.output_dir) == (1e-5, "runs/mine")
    engine = job("engine.zero.replicas=1", "engine.clip_grad_norm=null").engine
    assert (engine.zero.stage, engine.precision, engine.clip_grad_norm) == (3, "auto", None)


def test_engine_file_with_overrides(job, tmp_path):
    (tmp_path / "engine.yaml").write_text("zero: {stage: 1}\nprecision: bf16\n")
    engine = job("engine.precision=fp32", "engine=engine.yaml").engine
    assert (engine.zero.stage, engine.precision, engine.clip_grad_norm) == (1, "fp32", 1.0)
    with pytest.raises(ConfigError, match=r"^engine.yaml: engine.zero.stag: unknown key"):
        job("engine=engine.yaml", "engine.zero.stag=1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.max_lenght=8", "data.max_lenght: unknown key; did you mean 'max_length'"),
        ("engine.zero.stag=1", "engine.zero.stag: unknown key; did you mean 'stage'"),
        ("lora.rank=0", "lora.rank: should be greater than 0"),
        ("lora.r=8", "lora.r: unknown key; use lora.rank"),
        ("lora=true", "lora: should hold keys and values"),
        ("lora.targets=q_proj", "lora.targets: should be 'all-linear', not 'q_proj'; or should be a valid list"),
        ("lora.targets=[]", "lora.targets: "),
        ("checkpoint.keep=0", "checkpoint.keep: should be greater than 0"),
        *(
            (f"checkpoint.every={value}", "checkpoint.every: should be a number of steps, or a duration")
            for value in ("0", "-5", "0.5", "true", "null", "0min", "1 epoch", "1.5 steps", "min", "1,5h")
        ),
        ("guard.action=skip", "guard.action: should be 'stop', 'rollback' or 'warn'"),
        ("guard.max_rollbacks=0", "guard.max_rollbacks: should be greater than 0"),
        ("log.to=[mlflow]", "log.to: should be 'tensorboard' or 'wandb', not 'mlflow'"),
        ("engine=auto", "engine: 'auto' is for the phalanx command"),
        ("engine=absent.yaml", "absent.yaml: No such file"),
        ("batch_size=0", "batch_size: should be greater than 0"),
        ("data.validation=1.5", "data.validation: "),
        ("data.columns.question=prompt", "data.columns: 'question' is not one of"),
        ("optimizer.momentum=0.9", "adamw has no momentum"),
        ("optimizer.betas=[0.9]", "optimizer.betas: should be two numbers"),
        ("eval.every=5", "set data.validation"),
    ],
)
def test_refusals_name_the_key(job, override, message):
    with pytest.raises(ConfigError, match=message) as caught:
        job(override)
    assert "\n" not in str(caught.value)


def test_all_bad_keys_of_the_file_and_the_overrides_are_reported_at_once(job, tmp_path):
    (tmp_path / "mine.yaml").write_text("data: {path: d.jsonl, pakced: true, max_length: 1}\nepoch: 2\n")
    with pytest.raises(ConfigError) as caught:
        job("batch_size=0", "engine.zero.stag=1", "engine.precision=half")
    heading, *lines = str(caught.value).split("\n  ")
    assert heading == "mine.yaml: several keys are invalid:"
    keys = "model data.max_length batch_size engine.precision data.pakced engine.zero.stag epoch"
    assert [line.partition(":")[0] for line in lines] == keys.split()


def test_all_numbers_in_another_base_are_reported_at_once(job):
    with pytest.raises(ConfigError, match=r"seed: YAML reads 007 .*\n  checkpoint.every: YAML reads 1:30 "):
        job("seed=007", "checkpoint.every=1:30")


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ([], (3, 3)),
        (["data.drop_last=true", "epochs=3"], (2, 6)),
        (["max_steps=7"], (3, 7)),
        (["max_steps=7", "epochs=2"], (3, 6)),
        (["max_steps=4", "epochs=2"], (3, 4)),
    ],
)
def test_steps(job, overrides, steps):
    assert count_steps(job(*overrides), sequences=17) == steps


@pytest.mark.parametrize(
    ("name", "decay"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + math.sqrt(0.125), 0.5, 0.5 - math.sqrt(0.125)]),
    ],
)
def test_learning_rate_factors(name, decay):
    schedule = ScheduleConfig(name=name, warmup_steps=2)
    assert [lr_factor(schedule, 6, done) for done in range(6)] == pytest.approx([0.5, 1, *decay])


def test_warm_up_is_three_percent():
    assert [lr_factor(ScheduleConfig(), 100, done) for done in range(4)] == pytest.approx([1 / 3, 2 / 3, 1, 1])


@pytest.mark.parametrize(
    ("every", "not_yet", "due"),
    [
        ("500", (499, 1e9), (1000, 0)),
        ("500 steps", (501, 1e9), (500, 0)),
        ("'20'", (19, 1e9), (20, 0)),
        ("90s", (90, 89), (1, 90)),
        ("30min", (30, 1799), (1, 1800)),
        ("30 Minutes", (30, 1799), (1, 1800)),
        ("1.5h", (1, 5399), (1, 5400)),
    ],
)
def test_checkpoints_come_by_steps_or_by_the_clock(job, every, not_yet, due):
    checkpoint = job(f"checkpoint.every={every}").checkpoint
    assert (checkpoint.is_due(*not_yet), checkpoint.is_due(*due)) == (False, True)


def test_an_adapter_needs_trained_weights(job):
    with pytest.raises(ConfigError, match="lora: an adapter needs trained weights"):
        job("lora.rank=4", "from_scratch=true")


@pytest.mark.parametrize(
    ("value", "base"), [("1:30:00", 60), ("1:30.5", 60), ("0500", 8), ("[1, 010]", 8), ("{a: -07}", 8)]
)
def test_numbers_that_yaml_reads_in_another_base_are_refused(job, tmp_path, value, base):
    with pytest.raises(ConfigError, match=rf"^checkpoint.every\S*: YAML reads \S+ in base {base}"):
        job(f"checkpoint.every={value}")
    assert job("output_dir='0500'", "seed=0", "optimizer.lr=0.05").output_dir == "0500"
    (tmp_path / "mine.yaml").write_text(f"checkpoint:\n  every: {value}\n")
    with pytest.raises(ConfigError, match=rf"^mine.yaml: checkpoint.every\S*: YAML reads \S+ in base {base}"):
        job()


def test_letter_case_and_exponents_give_the_clean_job(job):
    typed = job("optimizer.name=AdamW", "engine.precision=BF16", "engine.device=CPU", "max_steps=1e3", "log.to=[WandB]")
    assert typed == job("engine.precision=bf16", "engine.device=cpu", "max_steps=1000", "log.to=[wandb]")


def test_an_older_checkpoint_has_the_defaults_of_newer_keys(job):
    now = job("lora={}").model_dump(mode="json")
    then = now | {"schedule": {"name": "constant", "warmup_steps": "auto"}, "guard": None}
    then |= {"lora": {"rank": 16, "alpha": 32, "targets": "all-linear", "merge": False}, "data": {"path": "d.jsonl"}}
    assert History(given=then, resolved=then, data=0, config=0, ranks=1).given == now


def test_every_section_of_a_checkpoint_has_the_defaults_of_the_keys_that_it_lacks(job):
    now, then = (job().model_dump(mode="json") for _ in range(2))
    del then["engine"]["fuse_layers"], then["engine"]["zero"]["replicas"], then["engine"]["tensor"]
    del then["optimizer"]["name"], then["log"], then["from_scratch"], then["lora"]
    assert History(given=then, resolved=then, data=0, config=0, ranks=1).resolved == now


def _headline(job, device):
    engine = SimpleNamespace(device=torch.device(device), precision="fp32", data_size=1, model=torch.nn.Module())
    task, inputs = SimpleNamespace(documents=1), SimpleNamespace(length=8)
    run = SimpleNamespace(job=job, engine=engine, steps=1, train=[[]], task=task, inputs=inputs)
    run.optimizer, run.numel = SimpleNamespace(param_groups=[]), torch.numel
    return training._headline(run, SimpleNamespace(size=1))


@pytest.mark.parametrize(("device", "ending"), [("cpu", ("native adamw", "torch adamw")), ("cuda", "fp32, adamw")])
def test_the_headline_names_a_kernel_only_where_it_knows_it(job, device, ending):
    assert _headline(job(), device).endswith(ending)


def test_the_headline_names_what_saves_memory(job):
    small = job("lora={}", "engine.quantize=nf4", "engine.optimizer_state=int8")
    assert "fp32, frozen weights in nf4, int8 optimizer state, adamw\n" in _headline(small, "cuda")
