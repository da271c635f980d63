"""`optimizer_state` in an engine: on every layout, across checkpoints, and with other optimizers."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensor.split_models import causal
from torch import optim

import phalanx
from phalanx.checkpoint import saving
from phalanx.distributed import layout
from phalanx.optim import adam
from phalanx.runtime.storage import DiskStore, MemoryStore
from support.gpus import on_gpus
from support.models import CASES, Case, token_batch
from support.parity import adamw, engine_for, share, start_engine, train_plain
from support.ranks import run_ranks

MLP = CASES["mlp"]
TIED = Case(partial(causal, "llama", tie_word_embeddings=True), token_batch)
FORMS = ("bf16", "int8")
ERROR = {"fp32": 1e-4, "bf16": 0.005, "int8": 0.05}  # relative to how far the weights have moved


def open_engine(case, form, config, make=adamw):
    config = {"precision": "fp32", "optimizer_state": form, **config}
    return engine_for(case, make, transport="torch" if config.get("device") else "strict", unit=100, config=config)


def train(engine, batches):
    for batch in batches:
        engine.train_step(*share(batch, engine))
    return engine.full_state_dict()


def flat(state):
    return torch.cat([value.flatten().cpu() for value in state.values()])


def error_of(weights, case, batches):
    exact, start = flat(train_plain(case, batches, adamw).state), flat(case.model().state_dict())
    return (flat(weights) - exact).norm() / (exact - start).norm()


def in_odd_pieces(function, *arguments):
    """Updates, saves and loads in pieces that are not whole blocks."""
    with (
        mock.patch.object(adam, "WINDOW", 100),
        mock.patch.object(saving, "RUN_BYTES", 90),
        mock.patch.object(layout, "_READ_ELEMENTS", 50),
    ):
        function(*arguments)


def check_layouts(case, configs, folder):
    """Each stays near fp32, keeps its ranks alike, and resumes bit for bit."""
    batches = case.batches([5, 2, 6, 4])
    for number, (form, config) in enumerate(itertools.product(FORMS, configs)):
        with open_engine(case, form, config) as engine:
            train(engine, batches[:2])
            engine.save(folder / str(number), wait=False)
            unbroken = train(engine, batches[2:])
            shards, everyone = engine._open_parts().zero.shards, [None] * dist.get_world_size()
            where = {s: (s.placement.names, s.part, s.placement.split) for s in shards}
            dist.all_gather_object(everyone, {where[s]: s.master.read(engine.device).tolist() for s in shards})
            assert all(theirs.get(key, ours) == ours for theirs in everyone for key, ours in everyone[0].items())
        assert 0 < error_of(unbroken, case, batches) < ERROR[form], (form, config)
        with open_engine(case, form, config) as engine:
            engine.load(folder / str(number))
            torch.testing.assert_close(train(engine, batches[2:]), unbroken, rtol=0, atol=0)


def offloaded(stage, tier, folder):
    return {"zero": {"stage": stage, "offload_optimizer": tier, "offload_dir": str(folder)}}


def test_small_state_trains_and_resumes_at_every_stage_and_on_disk(tmp_path):
    configs = [*({"zero": {"stage": stage}} for stage in range(4)), offloaded(3, "disk", tmp_path)]
    run_ranks(3, in_odd_pieces, check_layouts, MLP, configs, tmp_path)


@pytest.mark.slow
def test_small_state_under_tensor_parallelism_and_pipelines(tmp_path):
    configs = [{"tensor": {"size": 2}}, {"pipeline": {"size": 2, "shared_params": "replicate"}}]
    run_ranks(2, check_layouts, TIED, configs, tmp_path)


@pytest.mark.gpu
def test_small_state_on_cuda(tmp_path):
    configs = [{}, {"zero": {"stage": 3}}, offloaded(2, "cpu", tmp_path), offloaded(3, "disk", tmp_path)]
    on_gpus("nccl", in_odd_pieces, check_layouts, MLP, [{"device": "cuda", **config} for config in configs], tmp_path)


def change_forms(folder):
    forms = ["fp32", "int8", "int8", "bf16", "fp32", "bf16", "int8", "fp32"]
    configs = [{"zero": {"stage": 3}}, {}, {"zero": {"stage": 1}, "data_size": 2}, offloaded(2, "disk", folder)]
    batches = MLP.batches([5] * len(forms))
    for form, config, batch in zip(forms, itertools.cycle(configs), batches, strict=False):
        with open_engine(MLP, form, config) as engine:
            engine.load(folder / "saved", missing_ok=True)
            weights = train(engine, [batch])
            engine.save(folder / "saved")
            for shard in (shard for shard in engine._open_parts().zero.shards if shard.master.numel):
                kept = shard.state["exp_avg"].dtype if "exp_avg" in shard.state else torch.int8
                assert kept == {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}[form]
    assert error_of(weights, MLP, batches) < ERROR["int8"]


def test_a_checkpoint_loads_under_any_form_and_layout(tmp_path):
    run_ranks(3, in_odd_pieces, change_forms, tmp_path)


def thaw_after_loading(folder):
    """The optimizer has stepped before the engine, and a layer is frozen while the checkpoint is loaded."""
    batches, model = MLP.batches([5] * 3), MLP.model()
    optimizer, config = adamw(model.parameters()), {"optimizer_state": "int8", "precision": "fp32"}
    MLP.loss(model, *batches[0]).backward()
    optimizer.step()
    model.zero_grad()
    with start_engine(model, optimizer, stage=1, config=config, loss_fn=MLP.loss_fn) as engine:
        train(engine, batches[1:2])
        engine.save(folder)
        unbroken = train(engine, batches[2:])
    assert error_of(unbroken, MLP, batches) < ERROR["int8"]
    model = MLP.model()
    model.layers[2].requires_grad_(False)
    with start_engine(model, adamw(model.parameters()), stage=1, config=config, loss_fn=MLP.loss_fn) as engine:
        engine.load(folder)
        model.layers[2].requires_grad_(True)
        torch.testing.assert_close(train(engine, batches[2:]), unbroken, rtol=0, atol=0)


def test_earlier_state_and_that_of_frozen_weights_become_int8(tmp_path):
    run_ranks(2, thaw_after_loading, tmp_path)


@pytest.mark.parametrize(("form", "expected"), [("fp32", 8), ("bf16", 4), ("int8", 2.0625)])
def test_the_moments_take_the_stated_bytes_after_a_step_and_after_a_load(form, expected, tmp_path):
    for loads in (False, True):
        model = torch.nn.Linear(64, 32, bias=False)
        config = {"optimizer_state": form, "device": "cpu", "precision": "fp32"}
        with (
            phalanx.Engine(model, adamw(model.parameters()), config, loss_fn=MLP.loss_fn) as engine,
            mock.patch.object(MemoryStore, "allocate", autospec=True, side_effect=MemoryStore.allocate) as allocate,
        ):
            engine.load(tmp_path, missing_ok=not loads)
            engine.train_step(torch.randn(2, 64), torch.randn(2, 32))
            engine.save(tmp_path)
        assert sum(call.args[1] * call.args[2].itemsize for call in allocate.call_args_list) == expected * 64 * 32


def test_a_background_save_waits_for_int8_moments_on_disk_and_does_not_copy_them(tmp_path):
    store = DiskStore(torch.device("cpu"), str(tmp_path))
    assert all(buffer.part(3, 5).on_disk for buffer in adam.Int8Moments.zeros(store, 70).decoded().values())
    store.close()


@pytest.mark.parametrize(
    "make",
    [
        optim.SGD,
        optim.Adafactor,
        partial(optim.AdamW, amsgrad=True),
        lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    ],
)
def test_an_optimizer_without_adams_moments_is_refused(make):
    with pytest.raises(phalanx.UsageError, match=r"optimizer_state: int8 .* cannot apply to group 0 of .* at fp32"):
        open_engine(MLP, "int8", {}, make)


def test_bitsandbytes_adam_runs_as_the_engines_own_or_is_refused_with_the_key():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    batches, sharded = MLP.batches([5] * 3), {"zero": {"stage": 3}}
    make = partial(bitsandbytes.optim.AdamW8bit, lr=0.003, eps=1e-4, weight_decay=0.1, min_8bit_size=64)
    with open_engine(MLP, "int8", sharded, make) as theirs, open_engine(MLP, "int8", sharded) as ours:
        torch.testing.assert_close(train(theirs, batches), train(ours, batches), rtol=0, atol=0)
    with pytest.raises(phalanx.UsageError, match="set optimizer_state: int8"):
        open_engine(MLP, "fp32", sharded, make)
    wide = partial(bitsandbytes.optim.AdamW32bit, lr=0.003, eps=1e-4)
    for each, config in ((make, {}), (wide, sharded)):
        with open_engine(MLP, "fp32", config, each) as engine:
            torch.testing.assert_close(train(engine, batches), train_plain(MLP, batches, each).state)

    model, config = MLP.model(), {"device": "cpu", "optimizer_state": "int8"}
    optimizer = make(model.parameters())
    overrides = [(model.layers[0], "weight", {"optim_bits": 32})]  # as Trainer's for embeddings
    with mock.patch.object(optimizer.mng, "module_weight_config_triple", overrides):
        with pytest.raises(phalanx.UsageError, match="set optimizer_state: int8"):
            phalanx.Engine(model, optimizer, {"device": "cpu"})
        phalanx.Engine(model, optimizer, config).close()
        overrides.append((model.layers[2], "weight", {"lr": 1.0}))
        with pytest.raises(phalanx.UsageError, match="overrides of lr"):
            phalanx.Engine(model, optimizer, config)
