"""DeepSpeed's JSON as a job's engine, and through `phalanx convert`."""

import importlib
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from finetune import jobs, plain, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.cli.convert import converted
from phalanx.cli.jobs import open_job
from phalanx.compat.deepspeed import optimizers
from phalanx.compat.keys import leaves, nested
from phalanx.config import Config
from phalanx.errors import ConfigError
from phalanx.finetune.model.optimizers import build_optimizer
from phalanx.finetune.schedule import lr_factor

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "deepspeed"
TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
FILE = {
    MICRO: 2,
    ACCUMULATION: 3,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "fp16": {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 20, "hysteresis": 3},
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "total_num_steps": 9},
    },
}


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("jobs"))
        Path("job.yaml").write_text("model: m\ndata: {path: d.jsonl}\nengine: ds.json\n")
        yield


def opened(values, *overrides, ranks=2):
    Path("ds.json").write_text(values if isinstance(values, str) else json.dumps(values))
    return open_job("job.yaml", overrides, ranks)


def assert_round_trip(values, ranks=2):
    """What is printed is the same job, as a job's engine and as the job's own keys."""
    job = opened(values, ranks=ranks).job
    Path("printed.yaml").write_text(converted("ds.json", [], ranks)[0])
    assert open_job("job.yaml", ["engine=printed.yaml"]).job == job
    assert open_job("printed.yaml", ["model=m", "data.path=d.jsonl", "output_dir=runs/job"]).job == job
    return job


def test_the_files_numbers_are_the_jobs():
    job = assert_round_trip(FILE)
    assert job.model_dump(exclude_defaults=True, exclude={"model", "data", "output_dir"}) == {
        "batch_size": 12,
        "optimizer": {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1},
        "schedule": {"name": "linear", "warmup_steps": 4, "warmup_type": "deepspeed_log", "total_steps": 9},
        "engine": {
            "zero": {"stage": 2, "offload_optimizer": "cpu"},
            "precision": "fp16",
            "loss_scale": {"initial": 1024, "window": 20, "hysteresis": 3},
            "micro_batch_size": 2,
            "clip_grad_norm": 0.5,
        },
    }


def test_what_is_left_out_is_deepspeeds_default_and_is_said():
    found = opened(
        {TOTAL: 4, "gradient_clipping": None, "optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}}
    )
    engine, optimizer, said = found.job.engine, found.job.optimizer, " ".join(found.remarks)
    assert (engine.zero.stage, engine.precision, engine.clip_grad_norm) == (0, "fp32", 1)
    assert (optimizer.name, optimizer.lr, optimizer.weight_decay, found.job.schedule.warmup_steps) == (
        "adamw",
        1e-3,
        0,
        1000,
    )
    assert all(words in said for words in ("gradient_clipping is 1.0", "Adam is AdamW", "logarithmic"))
    assert (
        opened({TOTAL: 4, "optimizer": {"type": "Adam"}}, "optimizer.weight_decay=0.3").job.optimizer.weight_decay
        == 0.3
    )


def test_a_decays_own_peak_is_said_unless_the_job_has_a_learning_rate():
    values = {TOTAL: 4, "scheduler": {"type": "WarmupDecayLR"}}
    for overrides, rate in [([], 1e-3), (["optimizer.lr=0.5"], 0.5)]:
        found = opened(values, *overrides)
        assert (found.job.optimizer.lr, "peaks at 0.001" in str(found.remarks)) == (rate, not overrides)


def test_a_learning_rate_without_a_scheduler_has_no_warm_up_unless_the_job_asks():
    values = {TOTAL: 4, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
    assert lr_factor(assert_round_trip(values).schedule, 1000, 0) == 1
    assert opened(values, "schedule.warmup_steps=5").job.schedule.warmup_steps == 5
    values["optimizer"]["params"]["lr"] = "auto"
    assert opened(values).job.schedule.warmup_steps == "auto"


def test_what_is_printed_is_an_engines_config_too():
    job = assert_round_trip({"zero_optimization": {"stage": "auto", "offload_param": {"device": "cpu"}}})
    assert (job.engine.zero.stage, job.engine.zero.offload_params) == (3, "cpu")
    assert Config.from_file("printed.yaml") == job.engine


def test_auto_is_the_jobs_value():
    values = nested(
        {path: value if path.endswith(("type", "stage", "device")) else "auto" for path, value in leaves(FILE)}
    )
    own = ["batch_size=6", "optimizer.lr=0.3", "optimizer.eps=0.1", "schedule.warmup_steps=7", "engine.precision=bf16"]
    found = opened(values, *own)
    job = found.job
    assert (job.batch_size, job.optimizer.lr, job.optimizer.eps, job.schedule.warmup_steps) == (6, 0.3, 0.1, 7)
    assert (job.engine.precision, job.engine.micro_batch_size, job.schedule.total_steps) == ("bf16", None, None)
    assert (found.pinned, found.is_auto, assert_round_trip(values).engine.precision) == ({"precision"}, False, "auto")


@pytest.mark.parametrize(
    ("values", "overrides", "batch_size", "micro_batch_size"),
    [
        ({TOTAL: 24, ACCUMULATION: 3}, [], 24, 2),
        ({MICRO: 5}, [], 20, 5),
        ({MICRO: 5}, ["batch_size=60"], 60, 5),
        ({TOTAL: "auto", MICRO: 5, ACCUMULATION: "auto"}, [], 20, 5),
        ({TOTAL: "auto", MICRO: "auto", ACCUMULATION: 16}, [], 64, 1),
        ({TOTAL: "auto", MICRO: "auto", ACCUMULATION: 1}, [], 8, 2),
        ({MICRO: 5, ACCUMULATION: "auto"}, ["batch_size=40"], 40, 5),
        ({TOTAL: "auto", MICRO: "auto", ACCUMULATION: 2}, ["batch_size=24"], 24, 3),
        ({MICRO: 1, ACCUMULATION: 3}, ["engine.tensor.size=2", "engine.micro_batch_size=2", "batch_size=12"], 12, 2),
        ({TOTAL: 12, MICRO: 1, ACCUMULATION: 3, "tensor_parallel": {"autotp_size": 2}}, [], 6, 1),
    ],
)
def test_the_batch_on_four_ranks(values, overrides, batch_size, micro_batch_size):
    job = opened(values, *overrides, ranks=4).job
    assert (job.batch_size, job.engine.micro_batch_size) == (batch_size, micro_batch_size)
    assert opened(values, *overrides, ranks=None)  # before a launch, nothing is refused for the number of ranks


def test_gradients_that_the_file_sends_in_fp32_are_summed_in_fp32():
    values = {TOTAL: 4, "bf16": {"enabled": True}}
    assert assert_round_trip(values | {"communication_data_type": "fp32"}).engine.grad_dtype == "fp32"
    narrow = opened(values | {"communication_data_type": "bf16"})
    assert narrow.job.engine.grad_dtype == "auto" and "not needed here: communication_data_type" in narrow.remarks[-1]


def test_conflicts_are_named_on_both_sides():
    with pytest.raises(ConfigError) as caught:
        opened(FILE, "batch_size=8", "optimizer.lr=0.02", "schedule.name=cosine", "optimizer.eps=1e-6")
    for words in (
        f"batch_size is 8, but ds.json has {MICRO} 2 and {ACCUMULATION} 3 on 2 data ranks, which makes it 12",
        "optimizer.lr is 0.02, but ds.json has scheduler.params.warmup_max_lr 0.01;",
        "schedule.name is cosine, but ds.json has scheduler.type WarmupDecayLR",
    ):
        assert words in str(caught.value)
    assert "optimizer.eps" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Lamb", {"bias_correction": False, "max_coeff": 0.3}, {"bias_correction": False, "max_coeff": 0.3}),
        ("Adafactor", {}, {"name": "adafactor", "lr": 0.01}),
        ("Muon", {}, {"lr": 3e-4, "muon_lr": 0.02, "adjust_lr_fn": "original", "betas": (0.9, 0.95), "eps": 1e-10}),
        ("Muon", {"lr": 0.1}, {"lr": 0.1, "muon_lr": None, "weight_decay": 0}),
        ("Muon", {"lr": 0.1, "adam_lr": 0.01}, {"lr": 0.01, "muon_lr": 0.1}),
    ],
)
def test_other_optimizers_keep_deepspeeds_defaults(kind, params, expected):
    job = assert_round_trip({TOTAL: 8, "optimizer": {"type": kind, "params": params}})
    assert {key: getattr(job.optimizer, key) for key in expected} == expected
    model = torch.nn.Linear(2, 2)
    optimizer = build_optimizer(job.optimizer, model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert optimizer.param_groups[0]["lr"] == (job.optimizer.muon_lr or job.optimizer.lr)


def test_narrow_optimizer_states():
    bf16 = {"enabled": True, "bf16_optimizer_states": True, "bf16_master_weights_and_grads": True}
    for values in ({"bf16": bf16}, {"optimizer": {"type": "Adam", "params": {"fp32_optimizer_states": False}}}):
        assert assert_round_trip({TOTAL: 8, **values}).engine.optimizer_state == "bf16"


def test_refusals_come_all_at_once():
    values = {
        TOTAL: 5,
        MICRO: 1,
        ACCUMULATION: 1,
        "optimizer": {"type": "OneBitLamb", "params": {"max_coeff": 1}},
        "moe": {"a": 1},
    }
    with pytest.raises(
        ConfigError, match=f"^ds.json: .*{TOTAL} is 5.*'OneBitLamb' is not.*'OneCycle' is not.* support moe.a: 1$"
    ):
        opened(values | {"scheduler": {"type": "OneCycle"}})
    with pytest.raises(ConfigError, match=r"write `engine: ds\.json`"):
        open_job("ds.json", [])
    with pytest.raises(ConfigError, match="neither DeepSpeed's"):
        converted("job.yaml", [], None)


def test_an_empty_file_and_parameters_without_a_type_are_refused():
    with pytest.raises(ConfigError, match=r"^ds\.json: the file is empty"):
        opened("\n")
    with pytest.raises(ConfigError, match=r"optimizer\.params needs optimizer\.type$"):
        opened({TOTAL: 4, "optimizer": {"params": {"lr": 0.1}}})


def test_a_file_as_people_save_it():
    clean = opened({TOTAL: 1000, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}).job
    text = '\ufeff// mine\r\n{\r\n\t"train_batch_size": 1e3, # samples\r\n\t"bfloat16": {"enabled": "true"},\r\n'
    assert opened(text + '\t"optimizer": {"type": "adamw", "params": {}},\r\n}').job == clean
    assert opened("train_batch_size: 1000\nbf16:\n  enabled: true\noptimizer: {type: AdamW}").job == clean
    with pytest.raises(ConfigError, match="the key train_batch_size is there twice"):
        opened(text + '"train_batch_size": 2}')


def _real_schedulers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        return importlib.import_module("deepspeed.runtime.lr_schedules")


@pytest.mark.parametrize("module", [lambda: optimizers, pytest.param(_real_schedulers, marks=pytest.mark.deepspeed)])
def test_every_step_has_deepspeeds_learning_rate(module):
    for kind, warmup, total, low in itertools.product(("log", "linear"), (1, 5), (3, 9, 20), (0, 0.1)):
        common = {"warmup_type": kind, "warmup_num_steps": warmup}
        for name, options in {
            "WarmupLR": {"warmup_min_lr": low},
            "WarmupDecayLR": {"warmup_min_lr": low, "warmup_max_lr": 0.4, "total_num_steps": total},
            "WarmupCosineLR": {"warmup_min_ratio": low, "total_num_steps": total},
        }.items():
            values = {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}
            job = opened(values | {"scheduler": {"type": name, "params": common | options}}).job
            optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.5)
            scheduler = getattr(module(), name)(optimizer, **common, **options)
            expected = [(optimizer.param_groups[0]["lr"], scheduler.step())[0] for _ in range(12)]
            assert [job.optimizer.lr * lr_factor(job.schedule, 12, done) for done in range(12)] == pytest.approx(
                expected
            )


NUMBERS = [
    *(path for path, _ in leaves(FILE) if path != "optimizer.params.lr"),  # the scheduler's rate outranks it
    *(f"optimizer.params.{key}" for key in ("amsgrad", "momentum", "bias_correction", "adam_w_mode", "max_grad_norm")),
    *(f"scheduler.params.{key}" for key in ("warmup_min_lr", "warmup_type", "last_batch_iteration", "cos_min_ratio")),
    *(f"fp16.{key}" for key in ("loss_scale", "min_loss_scale", "consecutive_hysteresis")),
    *(
        "bf16.enabled",
        "dataloader_drop_last",
        "zero_optimization.zero_quantized_weights",
        "amp.enabled",
        TOTAL,
        "new.key",
    ),
]
VALUES = [True, False, -2, 7, 0.25, 10**400, "linear", "SGD", "x", [0.5, 0.6], [None], {"a": 1}]
DEFAULTS = dict.fromkeys(["bias_correction", "adam_w_mode"], True)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(NUMBERS), st.sampled_from(VALUES))
def test_a_key_that_changes_the_numbers_changes_the_job_or_is_refused(path, value):
    flat, key = dict(leaves(FILE)), path.rpartition(".")[2]
    try:
        job = assert_round_trip(nested(flat | {path: value}))
    except ConfigError as error:
        assert key in str(error) or path.partition(".")[0] in str(error) or key == "stage"
    else:
        assert job != opened(FILE).job or value is flat.get(path, DEFAULTS.get(key, False))


def test_whole_files():
    own = Path(__file__).with_name("samples")
    job = assert_round_trip((own / "deepspeed_zero3_auto.json").read_text())
    assert (job.engine.zero.stage, job.engine.zero.offload_params, job.engine.precision) == (3, "cpu", "auto")
    assert (job.batch_size, job.optimizer.lr, job.schedule.name) == (8, 2e-5, "linear")
    job = assert_round_trip((own / "deepspeed_zero2_fp16.json").read_text())
    assert (job.engine.zero.stage, job.engine.precision, job.engine.loss_scale.initial) == (2, "fp16", 4096)
    assert (job.batch_size, job.engine.micro_batch_size, job.optimizer.lr, job.log.to) == (48, 6, 3e-4, ["tensorboard"])


@pytest.mark.parametrize(
    "values",
    [
        {TOTAL: 8},
        {ACCUMULATION: 2},
        {"gradient_clipping": 2},
        {"bf16": {"enabled": True}},
        {"optimizer": {"type": "SGD"}},
        {"scheduler": {"type": "WarmupLR"}},
        {TOTAL: 8, "dataloader_drop_last": True, "log_level": "info", "wandb": {"enabled": False}, "_hub_note": ""},
        {TOTAL: 8, "activation_checkpointing": {"partition_activations": True}, "pipeline": {"seed_layers": True}},
    ],
)
def test_a_file_with_few_keys_is_still_deepspeeds(values):
    assert_round_trip(values)
    with pytest.raises(ConfigError, match="this is a DeepSpeed config, not a job"):
        open_job("ds.json", [])


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples")
def test_public_files():
    for path in SAMPLES.glob("*.json"):
        if "lamb" in path.name:
            with pytest.raises(ConfigError, match=r"json: Phalanx does not know or does not support sparse_attention$"):
                opened(path.read_text())
        else:
            stage = json.loads(path.read_text()).get("zero_optimization", {}).get("stage", 0)
            assert assert_round_trip(path.read_text()).engine.zero.stage == stage


def test_the_command_prints_yaml_and_remarks_apart_and_imports_no_torch():
    opened(FILE | {"steps_per_print": 1})
    command = [sys.executable, "-X", "importtime", "-m", "phalanx", "convert", "ds.json", "--devices", "4"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=100)
    assert done.stdout == converted("ds.json", [], 4)[0] and "batch_size: 24\n" in done.stdout
    assert "not needed here: steps_per_print" in done.stderr and " torch\n" not in done.stderr


def test_a_job_trains_by_the_file(tmp_path):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 3}}
    values = {
        MICRO: 1,
        ACCUMULATION: 2,
        "gradient_clipping": 100,
        "zero_optimization": {"stage": 2},
        "scheduler": scheduler,
    }
    values["optimizer"] = {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}}
    (tmp_path / "ds.json").write_text(json.dumps(values))
    keys = {"engine": str(tmp_path / "ds.json"), "optimizer": {"lr": 0.1}, "data": {"shuffle": False, "packed": False}}
    jobs.finish(2, [tiny.write_job(tmp_path, rows=20, **keys)])
    rows = [[plain.document(*pair)] for pair in tiny.exchanges(20)]
    plain.assert_plain_loop_agrees(tmp_path, rows, 4, 1, rate=lambda step, _: 0.1 * [0, 0, math.log(2, 3), 1, 1][step])
