"""Tiles, selective recomputation and offload on a GPU: one process's numbers, in the memory that was planned."""

import gc
from unittest import mock

import pytest
import torch
from finetune import tiny
from finetune.jobs import rank_runs
from long.long_cases import SEQUENCE_PARALLEL, TILED, check_layouts
from planner.planning import Planner
from transformers.integrations import moe
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from phalanx import Engine
from phalanx.finetune.planner.candidate import Layout
from phalanx.parallel.zero import activation_offload
from phalanx.runtime import storage
from support.gpus import on_gpus

pytestmark = pytest.mark.gpu

OFFLOADED = {"activation_offload": True}
KEPT = OFFLOADED | {"activation_checkpointing": "keep_matmuls"}


def train_layouts(name, layouts):
    activation_offload.SMALLEST_BYTES, activation_offload.LARGE_BYTES = 0, 1024
    check_layouts(name, layouts, "cuda")


@pytest.mark.parametrize(
    ("link", "name", "layouts"),
    [
        pytest.param("alone", "llama", [(0, TILED | OFFLOADED), (3, KEPT)], marks=pytest.mark.gpu_core),
        ("nccl", "lora", [(3, TILED | OFFLOADED), (0, TILED | SEQUENCE_PARALLEL), (0, KEPT | SEQUENCE_PARALLEL)]),
        ("nccl", "mixture", [(3, TILED | OFFLOADED), (0, TILED | {"pipeline": {"size": 2}}), (2, KEPT)]),
    ],
)
def test_long_sequences_train_as_one_process_does(link, name, layouts):
    on_gpus(link, train_layouts, name, layouts)


LENGTH, DOCUMENT, WIDTH, LAYERS = 4096, 1024, 64, 4
SIZES = {"hidden_size": WIDTH, "intermediate_size": 224, "num_hidden_layers": LAYERS, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4 * LENGTH}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
RECOMPUTED = "engine.activation_checkpointing=true"
IN_TILES = f"{RECOMPUTED} engine.mlp_tile_size=256"
LEANEST = f"{IN_TILES} engine.activation_offload=true"


def write_job(folder, kind, sizes=()):
    model = tiny.save(folder / "base", kind, **SIZES | dict(sizes))
    tokens = torch.randint(10, 300, (8 * LENGTH // DOCUMENT, DOCUMENT), generator=torch.manual_seed(0))
    data = {"path": tiny.write_lines(folder / "tokens.jsonl", [{"input_ids": each} for each in tokens.tolist()])}
    engine = {"precision": "bf16", "zero": {"stage": 0}, "micro_batch_size": None}
    return tiny.write_job(folder, model=model, data=data | {"max_length": LENGTH}, max_steps=2, engine=engine)


def measure_peaks(path, folder, settings):
    """Returns each job's peak from its first step on, since at this size the probes before it take more."""
    peaks, train_step = [], Engine.train_step
    # Small tensors get the treatment of large ones.
    activation_offload.LARGE_BYTES, storage._IN_FLIGHT_BYTES = 1, 0
    moe.get_best_experts_implementation = lambda *_: "grouped_mm"
    route = Qwen3MoeTopKRouter.forward

    def route_evenly(router, hidden):
        """The plan assumes this, and a random router is far from it."""
        *others, chosen = route(router, hidden)
        draws = torch.rand(len(chosen), router.num_experts, generator=torch.Generator().manual_seed(0))
        return *others, draws.topk(chosen.shape[1]).indices.to(chosen.device)

    def measured(engine, *arguments, **keywords):
        if engine.steps == int(engine.config.context.size > 1):  # whose first step also checks the model
            torch.cuda.reset_peak_memory_stats(engine.device)
        with mock.patch.object(Qwen3MoeTopKRouter, "forward", route_evenly):  # the job's probes need the real one
            return train_step(engine, *arguments, **keywords)

    Engine.train_step = measured
    for number, keys in enumerate(settings):
        gc.collect()
        [(code, out, err)] = rank_runs([path, *keys.split(), f"output_dir={folder}/{number}"])
        assert code == 0, out + err
        torch.distributed.barrier()
        peaks.append(tiny.read_metrics(folder / str(number))[-1]["peak_memory_bytes"])
    return peaks


def test_a_further_token_takes_a_few_hidden_states_whatever_the_depth_and_the_mlp(tmp_path):
    costs = []
    for name, sizes in (("usual", {}), ("large", {"num_hidden_layers": 2 * LAYERS, "intermediate_size": 448})):
        path = write_job(tmp_path / name, "llama", sizes)
        settings = [f"{LEANEST} batch_size=1 data.max_length={length}" for length in (LENGTH, 2 * LENGTH)]
        [(short, long)] = on_gpus("alone", measure_peaks, path, tmp_path / name, settings)
        costs.append((long - short) / LENGTH / (2 * WIDTH))
    print(f"a further token takes {costs} hidden states")
    assert costs[1] == pytest.approx(costs[0], rel=0.05) and costs[0] < 16, costs


@pytest.mark.parametrize(
    ("link", "kind", "settings"),
    [
        (
            "alone",
            "llama",
            ["", *(f"engine.activation_checkpointing=keep_{kept}" for kept in ("matmuls", "attention"))],
        ),
        ("alone", "llama", [RECOMPUTED, IN_TILES, LEANEST, f"{LEANEST} lora.rank=4"]),
        ("alone", "qwen3_moe", ["", RECOMPUTED, LEANEST]),
        ("nccl", "llama", [f"engine.context.size=2 {keys}" for keys in ("", IN_TILES, LEANEST)]),
        ("nccl", "qwen3_moe", [f"engine.expert.size=2 batch_size=2 {keys}" for keys in ("", RECOMPUTED, LEANEST)]),
        ("nccl", "llama", [f"engine.pipeline.size=2 engine.pipeline.schedule=1f1b batch_size=2 {IN_TILES}"]),
    ],
    ids=["selective", "tiles", "mixture", "context", "expert", "pipeline"],
)
def test_the_plan_is_near_the_measured_peak(tmp_path, monkeypatch, link, kind, settings):
    monkeypatch.setattr("phalanx.finetune.planner.simulation.LARGE_BYTES", 1)
    path, ratios = write_job(tmp_path, kind, EXPERTS if kind == "qwen3_moe" else {}), {}
    settings = [f"batch_size=1 {keys}" for keys in settings]
    for keys, peak in zip(settings, on_gpus(link, measure_peaks, path, tmp_path, settings)[0], strict=True):
        planner = Planner(path, *keys.split(), devices=1 if link == "alone" else 2)
        estimate = planner.estimate(Layout.of(planner.job.engine))
        ratios[keys] = estimate.total / peak
        print(f"{keys}: {peak:,} bytes, planned {ratios[keys]:.2f}x: {estimate.memory}")
    least = 0.85 if kind == "qwen3_moe" else 0.95  # the plan takes the routing to be even
    assert all(least < ratio < 1.15 for ratio in ratios.values()), ratios
