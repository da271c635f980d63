import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from phalanx.compat.deepspeed.optimizers import make_optimizer, make_scheduler
from phalanx.compat.deepspeed_config import BATCH_KEYS, TypeAndParams, read_json, translate
from phalanx.compat.deepspeed_job import JobKeys
from phalanx.compat.keys import leaves
from phalanx.errors import ConfigError

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "deepspeed"
BATCH = {"train_batch_size": 8}
SCHEDULES = [
    ("WarmupLR", {"warmup_min_lr": 0.2, "warmup_num_steps": 4}, [0.2, 0.2, 0.6, 0.83399, 1, 1, 1]),
    (
        "WarmupDecayLR",
        {"warmup_max_lr": 2, "warmup_num_steps": 2, "total_num_steps": 4, "warmup_type": "linear"},
        [0, 0, 1, 2, 1, 0, 0],
    ),
    (
        "WarmupCosineLR",
        {"warmup_min_ratio": 0.5, "warmup_num_steps": 2, "total_num_steps": 5, "cos_min_ratio": 0.2},
        [0, 0.5, 1, 0.8, 0.4, 0.2, 0.2],
    ),
    (
        "OneCycle",
        {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2, "decay_step_size": 1, "decay_lr_rate": 1},
        [1, 2, 3, 2, 1, 1 / 2, 1 / 3],
    ),
    ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, [1, 1.5, 2, 2.5, 3, 3.5, 4]),
    (
        "LRRangeTest",
        {"lr_range_test_min_lr": [1], "lr_range_test_step_size": 3, "lr_range_test_staircase": True},
        [1, 1, 1, 2, 2, 2, 3],
    ),
]


def build(values, ranks=2, **arguments):
    found = translate(values, ranks, arguments)
    optimizer = found.optimizer and make_optimizer(found.optimizer, (net := torch.nn.Linear(1, 1)).parameters(), net)
    return found, optimizer, optimizer and found.scheduler and make_scheduler(found.scheduler, optimizer)


def learning_rates(make):
    scheduler = make(optimizer := torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1))
    return [(optimizer.param_groups[0]["lr"], scheduler.step())[0] for _ in range(7)]


@pytest.mark.parametrize(("name", "options", "expected"), SCHEDULES)
def test_schedules(name, options, expected):
    expected = pytest.approx(expected, abs=1e-5)
    assert learning_rates(lambda optimizer: make_scheduler(TypeAndParams(name, options), optimizer)) == expected


@pytest.mark.deepspeed
def test_those_are_real_deepspeeds_learning_rates(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime import lr_schedules

    for name, options, expected in SCHEDULES:
        found = learning_rates(lambda optimizer: getattr(lr_schedules, name)(optimizer, **options))  # noqa: B023
        assert found == pytest.approx(expected, abs=1e-5)

    for stairs, down, decay in itertools.product((0, 2), (None, 3, 9), (0, 2)):
        options = {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 4, "cycle_second_step_size": down}
        options |= {
            "cycle_first_stair_count": stairs,
            "decay_step_size": decay,
            "decay_lr_rate": 1,
            "decay_mom_rate": 0.01,
        }
        ours, theirs = (torch.optim.Adam(torch.nn.Linear(1, 1).parameters()) for _ in range(2))
        schedulers = make_scheduler(TypeAndParams("OneCycle", options), ours), lr_schedules.OneCycle(theirs, **options)
        for _ in range(20):
            found, expected = ([each.param_groups[0]["lr"], *each.param_groups[0]["betas"]] for each in (ours, theirs))
            assert found == pytest.approx(expected)
            for scheduler in schedulers:
                scheduler.step()


@pytest.mark.deepspeed
def test_real_deepspeed_counts_every_rank_of_a_tensor_group_in_the_batch(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime import config

    monkeypatch.setattr(config.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(config.dist, "get_world_size", lambda: 4)
    values = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2, "tensor_parallel": {"autotp_size": 2}}
    assert (
        config.DeepSpeedConfig(values).gradient_accumulation_steps
        == translate(values, 4, {}).batch.accumulation_steps
        == 3
    )


def test_a_whole_file_for_the_trainer():
    values = read_json(Path(__file__).with_name("samples") / "deepspeed_zero3_auto.json")
    arguments = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "bf16": True, "max_steps": 50}
    found, optimizer, scheduler = build(values, learning_rate=0.01, warmup_steps=10, **arguments)
    assert found.batch == (24, 3, 4)
    assert found.engine.model_dump(exclude_defaults=True) == {
        "zero": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"},
        "precision": "bf16",
        "clip_grad_norm": 1,
    }
    scheduler.step(30)
    assert type(optimizer) is torch.optim.AdamW and optimizer.param_groups[0]["lr"] == pytest.approx(0.005)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared samples")
def test_public_files_work_or_are_refused_for_a_feature_that_is_missing():
    refused = {}
    for path in SAMPLES.glob("*.json"):
        try:
            build(read_json(path), 1 if "nvme" in path.name else 2, max_steps=10)
        except ConfigError as error:
            refused[path.name] = str(error)
    assert list(refused) == ["dsexamples_bert_lamb.json"] and "sparse_attention" in refused["dsexamples_bert_lamb.json"]


def test_each_key_reaches_the_engine_or_a_remark():
    offload = {"offload_param": {"device": "nvme", "nvme_path": "ssd", "pin_memory": True}, "cpu_offload": True}
    found, optimizer, scheduler = build(
        {
            "_comment": "any",
            "train_batch_size": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": 5,
            "gradient_clipping": 0,
            "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "zero_quantized_weights": False, **offload},
            "fp16": {"enabled": "auto", "initial_scale_power": 4, "loss_scale_window": 7, "hysteresis": 1},
            "elasticity": {"enabled": False, "max_gpus": 4},
            "tensor_parallel": {"autotp_size": 2},
            "optimizer": {"type": "adam", "params": {"lr": "auto", "betas": [0, 0.5]}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        },
        ranks=4,
        per_device_train_batch_size=3,
        fp16=True,
    )
    assert found.engine.model_dump(exclude_defaults=True) == {
        "zero": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "disk", "offload_dir": "ssd"},
        "tensor": {"size": 2},
        "precision": "fp16",
        "loss_scale": {"initial": 16, "window": 7, "hysteresis": 1},
    }
    assert found.batch == (60, 3, 5) and type(optimizer) is torch.optim.AdamW
    scheduler.step(2)
    assert [optimizer.param_groups[0][key] for key in ("lr", "betas", "weight_decay")] == [5e-5, (0, 0.5), 0]
    auto, unneeded = found.remarks
    assert "optimizer.params.lr = 5e-05" in auto and "train_micro_batch_size_per_gpu = 3" in auto
    assert all(key in unneeded for key in ("_comment", "pin_memory", "elasticity", "reduce_bucket_size"))


def test_adam_without_its_w_and_a_fixed_loss_scale():
    adam = {"type": "Adam", "params": {"adam_w_mode": False}}
    found, optimizer, _ = build(BATCH | {"optimizer": adam, "fp16": {"enabled": True, "loss_scale": 128}})
    assert type(optimizer) is torch.optim.Adam and found.engine.clip_grad_norm == 1
    assert found.engine.loss_scale.initial == found.engine.loss_scale.minimum == 128


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gradient_cliping": 0}, "gradient_cliping: 0"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op: 'sum'"),
        ({"managed_gradient_accumulation": False}, "managed_gradient_accumulation"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "nvme_path is needed"),
        ({"amp": {"enabled": True}}, "amp.enabled"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow"),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, "bfloat16"),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, "cannot both"),
        ({"fp16": {"enabled": "no"}}, "fp16.enabled should be"),
        ({"train_micro_batch_size_per_gpu": 3}, "train_batch_size is 8, but .* is 6"),
        ({"train_batch_size": "auto"}, "is needed"),
        ({"optimizer": {"type": "OneBitLamb"}}, "optimizer.type: OneBitLamb"),
        ({"optimizer": {"params": {"lr": 1}}}, "needs optimizer.type"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "max_grad_norm"),
        ({"optimizer": {"type": "SGD"}, "scheduler": {"type": "TwoCycle"}}, "scheduler.type: TwoCycle"),
        (
            {
                "optimizer": {"type": "SGD"},
                "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
            },
            "total_num_steps",
        ),
    ],
)
def test_what_changes_the_numbers_is_refused_by_name(values, message):
    with pytest.raises(ConfigError, match=message):
        build(BATCH | values)


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"a": 1, "a": 2}', b'{"a": ', b"\xff\xfe", b"[" * 10**5])
def test_a_file_that_is_no_config(content, tmp_path):
    (path := tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=r"config\.json: (it is not a DeepSpeed config|this is not UTF-8)"):
        read_json(path)


PATHS = """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping fp16
fp16.enabled fp16.loss_scale fp16.initial_scale_power fp16.min_loss_scale zero_optimization zero_optimization.stage
zero_optimization.offload_param.device zero_optimization.offload_optimizer.nvme_path tensor_parallel.autotp_size
optimizer.params optimizer.params.lr optimizer.params.betas scheduler.type scheduler.params.warmup_min_lr
optimizer.type""".split()  # noqa: SIM905
VALUES = [None, True, False, -1, 0, 1, 3, 0.5, 10**400, "auto", "", "nvme", "step", [], [1], ["a", None], {}]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(PATHS), st.sampled_from(VALUES), max_size=3))
@example({"gradient_clipping": 3, "zero_optimization.stage": 1, "optimizer.params.lr": 0.5})
@example({"gradient_clipping": 0, "fp16.enabled": True, "tensor_parallel.autotp_size": 3})
def test_any_value_is_honoured_or_refused_by_name(changes):
    values = BATCH | {"optimizer": {"type": "Adam"}, "scheduler": {"type": "WarmupLR"}}
    for path, value in sorted(changes.items(), reverse=True):
        *sections, key = path.split(".")
        section = values
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    try:
        found, optimizer, _ = build(values)
    except ConfigError as error:
        assert any(word in str(error) for path in changes for word in (path.partition(".")[0], path.rpartition(".")[2]))
        return
    results = {
        **dict(zip(BATCH_KEYS, found.batch, strict=True)),
        "gradient_clipping": found.engine.clip_grad_norm or 0,
        "fp16.enabled": found.engine.precision == "fp16",
        "zero_optimization.stage": found.engine.zero.stage,
        "optimizer.params.lr": optimizer.defaults["lr"] if optimizer else None,
    }
    stated = {path: value for path, value in leaves(values) if path in results and value not in (None, "auto")}
    assert {path: results[path] for path in stated} == stated


def test_batch_sizes_have_the_least_accumulation_that_agrees_with_the_file():
    sizes = range(1, 25)
    for ranks in (1, 2, 3):
        consistent = [(micro * steps * ranks, micro, steps) for steps in sizes for micro in sizes]
        for given_sizes in itertools.product((None, 1, 4, 6, 9, 24), (None, 1, 2, 3), (None, 1, 2, 4)):
            values = dict(zip(BATCH_KEYS, given_sizes, strict=True))
            agreeing = [
                batch
                for batch in consistent
                if all(stated in (None, size) for stated, size in zip(given_sizes, batch, strict=True))
            ]
            if agreeing and any(given_sizes[:2]):
                assert translate(values, ranks, {}).batch == agreeing[0], (values, ranks)
            else:
                with pytest.raises(ConfigError, match="train_batch_size"):
                    translate(values, ranks, {})


def test_an_auto_that_no_argument_fills_is_listed_with_what_it_gave():
    zero = {"stage": "auto", "offload_optimizer": {"device": "auto"}, "reduce_bucket_size": "auto"}
    values = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": 3, "gradient_clipping": 1}
    values |= {"zero_optimization": zero, "optimizer": {"type": "SGD", "params": {"momentum": "auto"}}}
    assert translate(values, 2, {}).remarks == [
        '"auto" stands for: train_batch_size = 6, zero_optimization.stage = 0, '
        "zero_optimization.offload_optimizer.device left out, optimizer.params.momentum left out",
        "not needed here: zero_optimization.reduce_bucket_size",
    ]
    [of_a_job] = (remark for remark in JobKeys(values, {}, {}, 2).remarks if '"auto"' in remark)
    assert "offload_optimizer.device" in of_a_job and "reduce_bucket_size" not in of_a_job
