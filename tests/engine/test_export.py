"""Exports: what the libraries' own loaders find in them, and what a failure leaves."""

import contextlib
import copy
import os
import resource
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import phalanx
from phalanx.checkpoint import export
from phalanx.checkpoint.hf import export_plan
from phalanx.errors import PhalanxWarning
from phalanx.runtime import storage
from support.models import CASES, Case, gpt2, llama, token_batch
from support.parity import adamw, assert_close, engine_for, share, start_engine, train_plain
from support.pretrained import MODELS, PeakBytes, assert_same_bits, meta_engine, on_meta, reopened, scrambled, with_lora
from support.ranks import run_ranks


def train_and_export(case, folder, **layout):
    with engine_for(case, adamw, unit=None, **layout) as engine:
        engine.train_step(*share(case.batches([5])[0], engine))
        engine.export(folder)
        assert list(folder.glob("*.safetensors")), "every rank returns only once the files are there"
        return engine.full_state_dict()


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model", "stage", "precision"), [("gpt2", 3, "bf16"), ("bert", 1, "fp32"), ("llama", 3, "fp32")]
)
def test_from_pretrained_opens_an_export_with_the_master_weights(model, stage, precision, tmp_path):
    case = CASES[model]
    (tmp_path / "model.safetensors.index.json").write_text("left by a larger model")
    state, _ = run_ranks(2, train_and_export, case, tmp_path, stage=stage, config={"precision": precision})
    loaded = reopened(case.model(), tmp_path)
    assert_same_bits(loaded.state_dict(), state)
    assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == (model != "llama")
    assert not list(tmp_path.glob("*index*")) and not list(tmp_path.glob(".*"))


def export_each(folder, names, **layout):
    export_plan.SHARD_BYTES = 4000
    for name in names:
        with start_engine(scrambled(MODELS[name]), **layout) as engine:
            engine.export(folder / name)


@pytest.mark.parametrize(
    ("names", "size", "layout"),
    [
        (["vit", "mixtral"], 3, {"stage": 3, "config": {"data_size": 2}}),
        pytest.param(list(MODELS), 4, {"stage": 3, "transport": "shm"}, marks=pytest.mark.full),
        pytest.param(list(MODELS), 2, {"stage": 0}, marks=pytest.mark.full),
    ],
)
def test_shards_hold_the_keys_and_values_of_save_pretrained(names, size, layout, tmp_path):
    run_ranks(size, export_each, tmp_path, names, **layout)
    for name in names:
        (model := scrambled(MODELS[name])).save_pretrained(tmp_path / "theirs")
        shards = [load_file(path) for path in (tmp_path / name).glob("*.safetensors")]
        ours = {key: tensor for shard in shards for key, tensor in shard.items()}
        assert len(shards) > 1 or name == "resnet"
        assert_same_bits(ours, load_file(tmp_path / "theirs" / "model.safetensors"))
        assert_same_bits(reopened(model, tmp_path / name).state_dict(), model.state_dict())


def tied_mlp():
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[3].weight = model[1].weight
    model.register_buffer("mask", torch.rand(3) > 0.5)
    return model


def export_and_start_again(case, folder):
    state = train_and_export(case, folder, stage=3)
    with meta_engine(case.build, stage=2, weights=folder) as engine:
        assert_same_bits(engine.full_state_dict(), state)
    return state


def test_any_other_model_exports_a_file_for_load_state_dict_and_for_weights(tmp_path):
    case = Case(tied_mlp, CASES["mlp"].batch, CASES["mlp"].loss_fn)
    states = run_ranks(2, export_and_start_again, case, tmp_path / "new" / "folder")
    assert_same_bits(load_file(tmp_path / "new" / "folder" / "model.safetensors"), states[1])
    assert_close(states[1], train_plain(case, case.batches([5]), adamw).state)


def half_frozen(dtype):
    model = llama().to(dtype)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[1].requires_grad_(False)
    return model


def train_half_frozen(folder):
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        case, config = Case(partial(half_frozen, dtype), token_batch), {"activation_checkpointing": True}
        train_and_export(case, folder / precision, stage=3, config={"precision": precision, **config})
        exported = load_file(folder / precision / "model.safetensors")
        for name, before in case.model().named_parameters():
            assert exported[name].dtype == dtype
            if not before.requires_grad:
                assert torch.equal(exported[name], before)
            elif before.dim() == 2:  # in bf16 a norm's first step is lost to rounding
                assert not torch.equal(exported[name], before)


def test_frozen_layers_export_bit_for_bit(tmp_path):
    run_ranks(2, train_half_frozen, tmp_path)


# Streaming


def count_tensor_bytes(folder):
    storage._IN_FLIGHT_BYTES = 0  # the usual allowance for unfinished writes is more than this model
    deep = partial(llama, num_hidden_layers=8)
    whole = sum(parameter.nbytes for parameter in on_meta(deep).parameters())
    zero = {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk", "offload_dir": str(folder)}
    fresh, shares = on_meta(deep), []
    for model, source, merge in (
        (fresh, {"init": fresh._init_weights}, False),
        (with_lora(on_meta(deep)), {"weights": folder / "False"}, True),
    ):
        with PeakBytes() as starting:
            engine = start_engine(model, transport="shm", config={"zero": zero}, **source)
        with engine, PeakBytes() as exporting:
            engine.export(folder / str(merge), merge=merge)
        shares += [starting.peak / whole, exporting.peak / whole]
    return shares


def test_no_rank_holds_the_model_at_the_start_or_in_an_export(tmp_path):
    for shares in run_ranks(2, count_tensor_bytes, tmp_path):
        assert min(shares) > 0 and max(shares) < 0.25, shares


def export_slowly(folder):
    def read_slowly(path, read_seal=export.size_and_checksum):
        for _ in range(80):
            yield time.sleep(0.1)
        return (yield from read_seal(path))

    with engine_for(CASES["mlp"], stage=3, config={"timeout": 5}) as engine:
        with mock.patch.object(export, "size_and_checksum", read_slowly):
            engine.export(folder)
        assert_same_bits(load_file(folder / "model.safetensors"), engine.full_state_dict())


@pytest.mark.full
def test_an_export_that_is_moving_may_outlast_the_timeout(tmp_path):
    run_ranks(2, export_slowly, tmp_path)


def test_generation_settings_that_contradict_each_other_do_not_cost_the_weights(tmp_path):
    (model := llama()).generation_config.temperature = 0.5  # without sampling
    with start_engine(model) as engine, pytest.warns(PhalanxWarning, match="written as it is"):
        engine.export(tmp_path)
    assert_same_bits(reopened(model, tmp_path).state_dict(), model.state_dict())


# Failures


def fail_to_export(folder):
    case = CASES["gpt2"]
    with engine_for(case, stage=3, unit=None) as engine:
        engine.export(folder / "out")
        before = contents_of(folder / "out")
        engine.train_step(*share(case.batches([4])[0], engine))

        def refused(message, name="out"):
            with pytest.raises(phalanx.ClusterError, match=rf"engine\.export\(\) on rank 0: .*{message}"):
                engine.export(folder / name)
            assert contents_of(folder / "out") == before
            dist.barrier()

        refused("File exists", "taken")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # the disk fills in the middle of the weights
        refused("cannot write .*model.safetensors: File too large")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        def write_badly(path, pieces, write_file=export.write_file):
            seal = yield from write_file(path, pieces)
            path.write_bytes(path.read_bytes()[:-8] + bytes(8))
            return seal

        with mock.patch.object(export, "write_file", write_badly):
            refused("does not read back")
        engine.export(folder / "out")
        return engine.full_state_dict()


def test_a_failed_export_is_an_error_on_every_rank_and_spares_the_last_one(tmp_path):
    (tmp_path / "taken").write_text("mine")
    state, _ = run_ranks(2, fail_to_export, tmp_path)
    assert (tmp_path / "taken").read_text() == "mine"
    assert_same_bits(reopened(gpt2(), tmp_path / "out").state_dict(), state)


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "changes"),
    [(10**9, 10**9, {}), (10**9, 10**9, {"rms_norm_eps": 0.1}), (10**9, 30_000, {}), (30_000, 30_000, {})],
)
def test_at_every_moment_a_folder_holds_the_old_export_the_new_one_or_none(old_bytes, new_bytes, changes, tmp_path):
    models, seen = [scrambled(llama), scrambled(partial(llama, **changes), seed=1)], []

    def which():
        with contextlib.suppress(OSError):
            found = reopened(models[0], tmp_path)
            [index] = [i for i, m in enumerate(models) if torch.equal(found.lm_head.weight, m.lm_head.weight)]
            assert_same_bits(found.state_dict(), models[index].state_dict())
            assert found.config.rms_norm_eps == models[index].config.rms_norm_eps
            return index

    def look_around(source, target):
        seen.append(which())
        os.replace(source, target)
        seen.append(which())

    with start_engine(copy.deepcopy(models[0])) as engine, mock.patch.object(export_plan, "SHARD_BYTES", old_bytes):
        engine.export(tmp_path)
    (tmp_path / "tokenizer.json").write_text("mine")
    (tmp_path / ".export-killed").mkdir()
    with (
        start_engine(copy.deepcopy(models[1])) as engine,
        mock.patch.object(export_plan, "SHARD_BYTES", new_bytes),
        mock.patch.object(Path, "replace", look_around),
    ):
        engine.export(tmp_path)
    assert seen[-1] == 1
    assert seen == [0, 1] or changes or new_bytes < 10**9, "one file replaces another with no gap"
    assert (tmp_path / "tokenizer.json").read_text() == "mine" and not list(tmp_path.glob(".*"))
