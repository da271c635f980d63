"""Plans with tiles, selective recomputation, and the expert and context axes."""

from dataclasses import replace
from functools import partial

import pytest
from planner.planning import EIGHT_B, Planner, write_job

from phalanx.errors import ConfigError
from phalanx.finetune.planner import dry_run
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.search import Search
from phalanx.model.tiles import run_in_tiles

LONG = {"max_position_embeddings": 2**22}
LLAMA = EIGHT_B | LONG
MIXTURE = {"num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
H100 = {"gpu": "h100", "memory": None}


def test_a_few_tiles_stand_for_all(tmp_path, monkeypatch):
    path = write_job(tmp_path, sizes={"intermediate_size": 1024}, engine={"mlp_tile_size": 32})
    layout = Layout(recomputes=True, tensor=2)
    short = Planner(path, devices=2).estimate(layout)

    def run_all(_, kernels, module, function, inputs, sizes):
        return run_in_tiles(module, partial(dry_run._within, kernels, function), inputs, sizes)

    monkeypatch.setattr(dry_run, "run_few_tiles", run_all)
    full = Planner(path, devices=2).estimate(layout)
    assert (short.memory, short.traffic) == (full.memory, full.traffic)
    assert short.seconds == pytest.approx(full.seconds, rel=0.05)


def test_the_plan_keeps_as_much_as_memory_allows(tmp_path):
    path = write_job(tmp_path, sizes=LLAMA | {"num_hidden_layers": 8, "vocab_size": 320}, batch_size=1, lora={})
    ways = False, "keep_matmuls", "keep_attention", True
    planner = Planner(path, "data.max_length=8192", **H100)
    estimates = [planner.estimate(Layout(recomputes=way)) for way in ways]
    assert [each.seconds for each in estimates] == sorted({each.seconds for each in estimates})
    for way, estimate in zip(ways, estimates, strict=True):
        cluster = replace(planner.cluster, memory=planner.cluster.memory_for(estimate.total))
        assert (
            Search(planner.estimator, cluster, {"offload_optimizer": "none"}, 8192).ranked()[0].layout.recomputes == way
        )


def test_a_context_group_divides_the_activations_and_shards_the_state(tmp_path):
    planner = Planner(write_job(tmp_path, sizes=LONG, batch_size=1), "data.max_length=16384", devices=8)
    alone, *shared = (planner.estimate(Layout(data=1, stage=1, context=size)) for size in (1, 2, 4, 8))
    for size, each in zip((2, 4, 8), shared, strict=True):  # the last has more ranks than heads
        assert 1 < each.memory["activations"] / alone.memory["activations"] * size < 1.4
        assert each.memory["optimizer"] == pytest.approx(alone.memory["optimizer"] / size, rel=0.02)
    queries, keys = (8192 * 64 * 2 // share for share in (1, 2))
    assert shared[0].traffic["context"] == 4 * 2 * (2 * queries + 2 * keys) // 2  # blocks, passes, and half stays


def test_the_search_takes_a_context_group_only_where_it_may_gain(tmp_path):
    path = write_job(tmp_path, sizes=LONG)
    for keys, sizes in ((["batch_size=4"], {1}), (["batch_size=1"], {1, 2, 4})):
        found = Planner(path, "data.max_length=8192", "engine.pipeline.size=1", *keys, devices=4).ranked()
        assert {each.layout.context for each in found} == sizes
        assert all(each.data * each.layout.sharing == 4 for each in found)


def test_split_experts_are_held_once_and_not_all_gathered(tmp_path):
    planner = Planner(write_job(tmp_path, "qwen3_moe", MIXTURE), devices=4)
    experts, others = 4 * 8 * 3 * 64 * 256, sum(p.numel() for p in planner.meta_model.dtypes if p.dim() < 3)
    split, sharded = planner.estimate(Layout(expert=4)), planner.estimate(Layout(stage=3))
    assert split.memory["parameters"] == pytest.approx(2 * (experts / 4 + others), rel=0.01)
    assert split.traffic["data"] == pytest.approx(2 * 2 * others * 3 / 4, rel=0.01)
    assert split.traffic["expert"] > sharded.traffic["expert"] == 0
    assert {each.layout.expert for each in planner.ranked()} == {1, 2, 4}  # 2 beside a tensor group of 2


@pytest.mark.parametrize(
    ("kind", "sizes", "pin", "complaint"),
    [
        ("llama", {}, "engine.expert.size=2", "has no experts"),
        ("qwen3_moe", MIXTURE, "engine.expert.size=3", "3 does not divide the 4 data ranks"),
        ("llama", {}, "engine.context.size=8", "more than the 4 devices"),
    ],
)
def test_an_axis_that_the_engine_would_refuse_is_refused(tmp_path, kind, sizes, pin, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Planner(write_job(tmp_path, kind, sizes), pin, devices=4).ranked()


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "length"), [(1, 500_000), (8, 3_700_000)])
def test_the_published_lengths_of_an_8b_model_fit(tmp_path, devices, length):
    path = write_job(tmp_path, sizes=LLAMA, batch_size=1)
    planner = Planner(path, f"data.max_length={length}", devices=devices, host_memory="1.9TB", **H100)
    assert Search(planner.estimator, planner.cluster, {}, length).leanest().fits(planner.cluster)
