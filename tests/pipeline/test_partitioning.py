"""Where a model is split into stages. No process group is needed."""

from itertools import combinations, pairwise

import odd_models as odd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import phalanx
from phalanx.config.engine import PipelineConfig
from phalanx.parallel.pipeline.partition.balance import balanced_split_points
from phalanx.parallel.pipeline.runtime import plan_pipeline
from phalanx.parallel.pipeline.schedule import SCHEDULES, StageGraph, pipeline_training, verify
from phalanx.parallel.pipeline.schedule.orders import PipelineSchedule
from support.models import llama
from support.pretrained import on_meta


def plan(model, **config):
    return plan_pipeline(model, PipelineConfig(**config), ())


def beginnings(model, **config):
    return [stage.begins for stage in plan(model, **config).split.stages[1:]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=4, max_size=9), st.integers(2, 4))
def test_no_other_split_points_make_the_largest_stage_smaller(costs, stages):
    def largest(points):
        return max(sum(costs[start:end]) for start, end in pairwise([0, *points, len(costs)]))

    points = balanced_split_points(costs, range(stages))
    assert points == sorted(set(points) - {0, len(costs)})
    assert len(points) == stages - 1
    assert largest(points) == min(map(largest, combinations(range(1, len(costs)), stages - 1)))


def test_a_large_head_and_embedding_take_blocks_off_their_stages():
    def split_points(vocabulary):
        model = on_meta(lambda: llama(num_hidden_layers=12, vocab_size=vocabulary))
        return beginnings(model, size=2, schedule="1f1b")

    assert split_points(8) == ["model.layers.6"]
    assert split_points(900) == ["model.layers.8"]
    assert split_points(20_000) == ["lm_head"]


def test_a_block_is_halved_where_that_evens_the_stages_unless_it_is_recomputed():
    model = on_meta(lambda: llama(num_hidden_layers=3, vocab_size=8))
    config = PipelineConfig(size=2, schedule="1f1b")
    assert beginnings(model, size=2, schedule="1f1b") == ["model.layers.1.post_attention_layernorm"]
    assert plan_pipeline(model, config, list(model.model.layers)).split.stages[1].begins == "model.layers.2"
    for block in model.model.layers:
        block.gradient_checkpointing = True
    assert beginnings(model, size=2, schedule="1f1b") == ["model.layers.2"]


def test_auto_takes_two_stages_a_rank_where_the_simulator_prefers_them():
    model = on_meta(lambda: llama(num_hidden_layers=16, vocab_size=8))
    assert plan(model, size=4).schedules == ("zbv",)
    single = tuple(name for name, schedule in SCHEDULES.items() if schedule.stages_per_rank == 1)
    assert plan(model, size=2, split=["model.layers.8"]).schedules == single
    assert single[:3] == ("gpipe", "1f1b", "zero_bubble")


def test_a_new_schedule_needs_only_its_entry_in_the_table(monkeypatch):
    monkeypatch.setitem(SCHEDULES, "three_loops", PipelineSchedule(SCHEDULES["interleaved"].order, stages_per_rank=3))
    config = PipelineConfig.model_construct(size=2, schedule="three_loops")
    found = plan_pipeline(on_meta(lambda: llama(num_hidden_layers=12, vocab_size=8)), config, ())
    assert (found.ranks, found.schedules) == ((0, 1) * 3, ("three_loops",))
    graph = StageGraph(found.ranks)
    verify(pipeline_training("three_loops", graph, 5, found.costs), graph, 5)
    with pytest.raises(phalanx.ConfigError, match="schedule three_loops on 2 ranks needs 6"):
        plan_pipeline(HeadFirst(), config, ())


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.blocks = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        self.last_shape = x.shape
        for block in self.blocks:
            x = block(x + torch.randn(4))
        return self.head(x)


def test_parameters_are_placed_in_the_order_of_use_and_the_dry_run_leaves_no_trace():
    model = HeadFirst()
    state = torch.get_rng_state()
    holders = plan(model, size=2, schedule="gpipe").holders
    assert [holders[layer.weight] for layer in (*model.blocks, model.head)] == [(0,), (0,), (1,), (1,)]
    assert torch.equal(state, torch.get_rng_state())
    assert not hasattr(model, "last_shape")
    assert model(torch.zeros(4)).shape == (4,)


class Opaque(odd.Three):
    def forward(self, x):
        if not isinstance(x, torch.Tensor):
            raise TypeError("only tensors")
        phalanx.pipe_split()


@pytest.mark.parametrize(
    ("build", "config", "message"),
    [
        (llama, {"split": ["model.layer.1"]}, "no module 'model.layer.1'; did you mean model.layers.1?"),
        (llama, {"split": ["model.layers.2", "model.layers.1"], "size": 3}, "model.layers.1 does not come after"),
        (llama, {"split": ["model.layers.1"], "size": 3}, "pipeline.split makes 2 stages, and schedule auto on 3"),
        (
            llama,
            {"split": ["model.layers.1"], "schedule": "zbv"},
            "makes 2 stages, and schedule zbv on 2 ranks needs 4",
        ),
        (llama, {"size": 9}, "make at most 6 stages"),
        (llama, {"shared_params": {"lm_head": "transmit"}}, "the model has no parameter 'lm_head'"),
        (llama, {"shared_params": "copy"}, "pipeline.shared_params"),
        (llama, {"schedule": "1f2b"}, "pipeline.schedule"),
        (odd.MarksInside, {}, "pipe_split() marks make 3 stages"),
        (Opaque, {}, "the marks in the model cannot be found without an input, since forward then fails with TypeE"),
        (llama, {}, "pipeline.size: 2 is more than the 1 ranks of this job"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(build, config, message):
    with pytest.raises(phalanx.Error) as caught:
        phalanx.Engine(build(), config={"pipeline": {"size": 2, **config}})
    assert message in str(caught.value)
