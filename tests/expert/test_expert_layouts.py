"""Split experts train as in one process, with every other kind of parallelism."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from phalanx.parallel.pipeline.runtime.runner import ScheduleRunner
from support.mixtures import GPT_OSS, LORA, QWEN, adapted, mixture, text
from support.models import Case
from support.parity import STAGES, assert_close, check_parity, engine_for, sgd, share
from support.ranks import run_ranks

pytestmark = pytest.mark.timeout(450)


def split(stage=0, size=2, transport="strict", zero=None, **config):
    zero = {"stage": stage, **(zero or {})}
    return {"transport": transport, "config": {"expert": {"size": size}, "zero": zero, **config}}


def parities(*checks):
    for case, layouts in checks:
        check_parity(case, layouts, rows=(5, 1, 4))  # the step of one sample leaves a rank only its experts to serve


def test_two_ranks():
    """With micro-batches of one sample, the first rank has more of them than the second."""
    layouts = [split(1, micro_batch_size=1), split(3, transport="shm", activation_checkpointing=True)]
    run_ranks(2, parities, (QWEN, layouts), (GPT_OSS, [split(2, transport="shm")]), (LORA, [split(transport="shm")]))


def test_four_ranks():
    layouts = [split(1, transport="shm", tensor={"size": 2}), split(3, transport="shm", context={"size": 2})]
    run_ranks(4, parities, (QWEN, [*layouts, split(3, pipeline={"size": 2})]))


@pytest.mark.slow
def test_three_axes_on_eight_ranks():
    run_ranks(8, parities, (QWEN, [split(3, tensor={"size": 2}, pipeline={"size": 2})]), limit=240)


@pytest.mark.full
def test_stages_replicas_and_offload(tmp_path):
    places = {"offload_optimizer": "disk", "offload_params": "disk", "offload_dir": str(tmp_path)}
    layouts = [split(stage, micro_batch_size=1, activation_checkpointing=stage % 2 == 0) for stage in STAGES]
    layouts += [split(3, zero={"replicas": 2}), split(2, size=4, transport="torch"), split(3, zero=places)]
    layouts += [split(1, zero={"offload_dir": str(tmp_path)}, activation_offload=True), split(3, data_size=2)]
    run_ranks(4, parities, (QWEN, layouts), limit=400)


@pytest.mark.full
def test_pipeline_schedules():
    """The pipelines have different numbers of micro-batches, and in one step the second has none."""
    deep = Case(partial(mixture, num_hidden_layers=4), text)
    schedules = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv")
    layouts = [split(1, pipeline={"size": 2, "schedule": schedule}) for schedule in schedules]
    layouts.append(split(3, pipeline={"size": 2}, activation_checkpointing=True))
    run_ranks(4, parities, (deep, layouts), (LORA, [split(0, pipeline={"size": 2})]), limit=400)


@pytest.mark.full
def test_context_groups_and_kept_weights():
    cut, shm = {"context": {"size": 2}}, {"transport": "shm"}
    layouts = [split(3, **shm, **cut, activation_checkpointing=True), split(1, **shm, **cut, pipeline={"size": 2})]
    layouts.append(split(3, **shm, zero={"reshard": False}, micro_batch_size=1, clip_grad_norm=0.5, data_size=4))
    run_ranks(8, parities, (QWEN, layouts), limit=400)


class Skipping(nn.Module):
    """Only for a large input does its last stage read a value of the first, so the tracing run misses that."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(3, 16), nn.ModuleList(layer.mlp for layer in mixture().model.layers)

    def forward(self, x):
        early = self.first(x)
        hidden = early.tanh()
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return hidden * early.sin() if x.max() > 5 else hidden


def repeating():
    inputs, target = torch.rand(4, 2, 3, generator=torch.Generator().manual_seed(0)), torch.zeros(4, 2, 16)
    inputs[3, 0, 0] = 6  # in the second micro-batch of the second pipeline
    case = Case(Skipping, None, lambda output, target: ((output - target).square().sum(), target.numel()))
    layout = split(1, transport="shm", pipeline={"size": 2, "split": ["blocks.1"]}, micro_batch_size=1)
    counting = mock.patch.object(ScheduleRunner, "run", autospec=True, side_effect=ScheduleRunner.run)
    with engine_for(case, **layout) as engine, counting as run:
        engine.train_step(*share((inputs, target), engine))
    assert run.call_count == 2
    optimizer = sgd((plain := case.model()).parameters())
    torch.cat([plain(sample) for sample in inputs.split(1)]).square().mean().backward()
    optimizer.step()
    assert_close(engine.model.state_dict(), plain.state_dict())


@pytest.mark.full
def test_a_pipeline_that_repeats_its_step_takes_the_others_along():
    run_ranks(4, repeating)


def own_checkpointing(reentrant):
    model = mixture()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def frozen_experts():
    model = mixture()
    model.model.layers[1].mlp.experts.requires_grad_(False)
    model.model.layers[0].mlp.experts.down_proj.requires_grad_(False)
    return model


def hooked():
    model = mixture()
    model.model.layers[0].mlp.experts.down_proj.register_hook(lambda grad: grad * torch.arange(5.0)[:, None, None])
    return model


@pytest.mark.full
def test_what_scripts_do_to_the_model():
    builds = [partial(own_checkpointing, True), partial(own_checkpointing, False), frozen_experts, hooked]
    builds += [partial(adapted, modules=()), partial(adapted, "gpt_oss")]
    layouts = [split(3, transport="shm", micro_batch_size=1), split(0, transport="shm", tensor={"size": 2})]
    run_ranks(4, parities, *((Case(build, text), layouts) for build in builds), limit=400)


@pytest.mark.full
def test_tokens_travel_in_tiles():
    layouts = [split(3, mlp_tile_size=5), split(0, mlp_tile_size=5, activation_checkpointing=True)]
    run_ranks(2, parities, (QWEN, [*layouts, split(2, activation_checkpointing="keep_matmuls")]))
