"""The planner's figures against the engine's own memory, and against a model that really runs."""

from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers
from planner.planning import EIGHT_B, Planner, write_job
from torch.profiler import ProfilerActivity, profile

from phalanx import Engine
from phalanx.finetune.config import read_job
from phalanx.finetune.model.lora import with_adapter
from phalanx.finetune.model.optimizers import build_optimizer
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.finetune.tasks.sft.task import SFTTask
from phalanx.model.fusion import fuse_layers
from phalanx.model.recompute import recompute_blocks
from phalanx.parallel.head import LogitTransform
from phalanx.parallel.zero.grad_sums import GradientSum
from support.ranks import run_ranks

WIDE = {"hidden_size": 512, "intermediate_size": 1500, "num_hidden_layers": 4, "vocab_size": 5001}  # several units
LAYOUTS = [
    Layout(stage=0),
    Layout(stage=1),
    Layout(stage=1, micro_batch_size=1),
    Layout(stage=2, micro_batch_size=1),
    Layout(stage=3),
    Layout(stage=3, tensor=2),
    Layout(stage=0, pipeline=2, schedule="1f1b"),
]


def build(job):
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(job.model))
    return base, with_adapter(base, job.lora, SFTTask()).to_empty(device="cpu") if job.lora else base


def held_after_a_step(path, layouts):
    job, found = read_job(path), []
    for layout in layouts:
        _, model = build(job)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data.fill_(0.01)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        with Engine(model, optimizer, layout.applied_to(job.engine)) as engine:
            ids = torch.ones(job.batch_size // engine.data_size, 4, dtype=torch.long)
            zero, held, batch = engine._open_parts().zero, Counter(), {"input_ids": ids, "labels": ids}
            engine.train_step(batch)
            with mock.patch.object(GradientSum, "clear"):
                engine.train_step(batch)
            for bucket in zero._buckets:
                held["parameters"] += bucket.values.tensor.nbytes
                held["optimizer"] += bucket.master.tensor.nbytes * (bucket.master is not bucket.values)
                held["optimizer"] += sum(2 * s.state["exp_avg"].tensor.nbytes for s in bucket.shards if bucket.trains)
            homes = (home for each in zero.reducer._all for home, _ in each.sum._homes.values())
            held["the rest"] = (
                sum(home.tensor.nbytes for home in homes) + zero._stores.device._pools[engine.device].nbytes
            )
            found.append(held)
    return found


@pytest.mark.parametrize(
    ("sizes", "keys"),
    [(WIDE, {}), pytest.param(WIDE | {"tie_word_embeddings": True}, {"lora": {}}, marks=pytest.mark.full)],
)
def test_model_state_and_buffers_are_what_the_engine_allocates(tmp_path, sizes, keys):
    path = write_job(tmp_path, sizes=sizes, batch_size=4, engine={"precision": "bf16", "device": "cpu"}, **keys)
    planner, by_rank = Planner(path, devices=2, gpu="cpu"), run_ranks(2, held_after_a_step, path, LAYOUTS)
    for index, layout in enumerate(LAYOUTS):
        states = planner.estimator.states(layout, 2, planner.estimate(layout).micro_batches)
        for state, held in zip(states, (rank[index] for rank in by_rank), strict=False):
            assert state.parameters == held["parameters"], layout
            assert state.optimizer == pytest.approx(held["optimizer"], rel=1e-3), layout  # moments have no padding
            assert state.gradients + state.buffers == pytest.approx(held["the rest"], rel=0.1), layout


def state_after_a_step(path, jobs):
    found = []
    for overrides, layout in jobs:
        job = read_job(path, overrides)
        _, model = build(job)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data.fill_(0.01)
        with Engine(model, build_optimizer(job.optimizer, model), layout.applied_to(job.engine)) as engine:
            ids, zero = torch.ones(2, 4, dtype=torch.long), engine._open_parts().zero
            engine.train_step({"input_ids": ids, "labels": ids})
            buckets = [bucket for unit in zero._units for bucket in unit]
            states = [each for bucket in buckets for shard in bucket.shards for each in shard.state.values()]
            buffers = [part for each in states for part in (vars(each).values() if hasattr(each, "scales") else [each])]
            moments = sum(each.tensor.nbytes for each in buffers if hasattr(each, "tensor"))
            found.append((sum(bucket.values.tensor.nbytes for bucket in buckets), moments))
    return found


@pytest.mark.slow
def test_quantized_weights_and_small_optimizer_states_are_what_the_engine_allocates(tmp_path):
    path = write_job(tmp_path, batch_size=4, engine={"precision": "bf16", "device": "cpu"})
    qlora = ["lora.rank=4", "engine.quantize=nf4"]
    jobs = [(qlora, Layout(stage=0)), (qlora, Layout(stage=3)), (qlora, Layout(stage=0, tensor=2))]
    keys = ("engine.optimizer_state=int8", "engine.optimizer_state=bf16", "optimizer.name=muon")
    jobs += [([key], Layout(stage=1)) for key in keys]
    for (overrides, layout), held in zip(jobs, run_ranks(2, state_after_a_step, path, jobs)[0], strict=True):
        [state] = Planner(path, *overrides, devices=2, gpu="cpu").estimator.states(layout, 2, 1)
        assert (state.parameters, state.moments) == (held[0], pytest.approx(held[1], rel=0.03)), (overrides, layout)


def test_quantized_files_and_checkpoints_are_planned_from_the_config_alone(tmp_path):
    files = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    stored = Planner(write_job(tmp_path, sizes=EIGHT_B | files, lora={})).meta_model
    assert sum(codec.nbytes for codec in stored.codecs.values()) == pytest.approx(6.98e9 * (0.5 + 4 / 64), rel=0.01)
    assert stored.checkpoint_bytes == 12 * sum(p.numel() for p in stored.dtypes if p.requires_grad)


def real_peak(job, batch_size, recomputes):
    """Returns the peak of a real forward and backward pass, from the allocator's own events."""
    base, model = build(job)
    objective = SFTTask().build_loss(base, LossOptions(transform=LogitTransform(), fuse=True))
    ids = torch.zeros(batch_size, job.data.max_length, dtype=torch.long)
    positions = torch.arange(job.data.max_length).remainder(32).expand_as(ids)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with ExitStack() as undo, objective.installed():
        fuse_layers(model, undo, on_gpu=False)
        if recomputes:
            recompute_blocks(model, undo, recomputes)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            inputs = {"input_ids": ids, "use_cache": False} | ({"position_ids": positions} if job.data.packed else {})
            objective(model.train()(**inputs), {"labels": ids})[0].backward()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max())


@pytest.mark.parametrize("recomputes", [False, True, pytest.param("keep_matmuls", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("kind", "sizes", "overrides"),
    [
        ("llama", {}, []),
        ("llama", {"tie_word_embeddings": True, "vocab_size": 8000}, ["data.packed=false"]),
        ("llama", {}, ["lora.rank=4"]),
        ("gpt2", {}, []),
        ("mixtral", {"num_local_experts": 4}, []),
    ],
)
def test_activations_are_those_of_a_real_pass(tmp_path, kind, sizes, overrides, recomputes):
    path = write_job(tmp_path, kind, sizes | {"num_hidden_layers": 6}, engine={"precision": "fp32"})
    planner = Planner(path, "data.max_length=128", *overrides, gpu="cpu")
    estimate = planner.estimate(Layout(recomputes=recomputes))
    assert estimate.memory["activations"] == pytest.approx(real_peak(planner.job, 8, recomputes), rel=0.05)


@pytest.mark.parametrize(
    ("layers", "length", "has_launcher", "megabytes"),
    [(2, 65536, False, 1750), (2, 65536, True, 1918), (8, 16384, False, 1700), (8, 32768, True, 2745)],
)
def test_long_sequences_on_the_cpu_take_the_memory_that_was_measured(tmp_path, layers, length, has_launcher, megabytes):
    """The figures are resident peaks of `phalanx train` with glibc, on the model of benchmarks/lengths.py."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 1000, "max_position_embeddings": length}
    ranks = 2 if has_launcher else 1
    path = write_job(tmp_path, sizes=sizes | {"num_hidden_layers": layers}, batch_size=ranks)
    planner = Planner(path, f"data.max_length={length}", "engine.precision=fp32", devices=ranks, gpu="cpu")
    assert planner.estimate(Layout()).total == pytest.approx(megabytes * 1e6, rel=0.05)


def test_traffic_is_that_of_a_ring(tmp_path):
    planner = Planner(write_job(tmp_path, sizes=WIDE | {"intermediate_size": 1536, "vocab_size": 5120}), devices=4)
    weights = 2 * sum(p.numel() for p in planner.meta_model.dtypes)
    sent = [planner.estimate(Layout(stage=stage)).traffic["data"] / (weights * 3 / 4) for stage in range(4)]
    assert sent[:3] == pytest.approx([2, 2, 2], rel=1e-3)
    assert 2 < sent[3] < 3  # the last units are still gathered when backward begins
    hidden = 8 * 64 * 512 * 2
    split = Planner(write_job(tmp_path, sizes=WIDE), devices=2).estimate(Layout(tensor=2)).traffic
    assert split["tensor"] == pytest.approx(
        (4 * 4 + 2) * hidden, rel=0.01
    )  # four all-reduces a block, and the vocabulary's


def test_a_pipeline_has_the_bubble_and_the_activations_of_its_schedule(tmp_path):
    planner = Planner(
        write_job(tmp_path, sizes=WIDE | {"num_hidden_layers": 32, "vocab_size": 64}, batch_size=64), devices=4
    )
    short, long, piled = (
        planner.estimate(Layout(pipeline=4, schedule=schedule, micro_batch_size=size, recomputes=True))
        for schedule, size in (("1f1b", 8), ("1f1b", 1), ("gpipe", 1))
    )
    assert (short.bubble, long.bubble) == pytest.approx((3 / 11, 3 / 67), abs=0.05)
    assert piled.memory["activations"] > 4 * long.memory["activations"]


def test_offload_moves_state_from_the_gpu_to_the_host_or_the_disk(tmp_path):
    planner = Planner(write_job(tmp_path, sizes=WIDE), f"engine.zero.offload_dir={tmp_path}", devices=2)
    kept, on_host, on_disk = (
        planner.estimate(Layout(stage=3, offload_optimizer=place, offload_params=place))
        for place in ("none", "cpu", "disk")
    )
    [on_gpu] = planner.estimator.states(kept.layout, 2, 1)  # all gradients, of which the peak may see only some
    state = on_gpu.lasting + on_gpu.parameters // 2  # a GPU keeps no bf16 copy beside its master weights
    assert (kept.host, kept.disk, on_disk.host, on_disk.disk, on_host.disk) == (0, 0, 0, state, 0)
    assert state <= on_host.host < 1.25 * state  # what is pinned is rounded up
    assert on_host.memory["optimizer"] == on_host.memory["parameters"] == 0
    assert kept.seconds < on_host.seconds < on_disk.seconds
