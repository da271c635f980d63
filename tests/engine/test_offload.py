"""State on the host or on disk, and shards held by several replicas, against one plain PyTorch process."""

import copy
import itertools
import os
import resource
import signal
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import phalanx
from phalanx.optim import adam
from phalanx.parallel.zero import activation_offload
from phalanx.parallel.zero.grad_sums import GradientSum
from phalanx.runtime import storage
from support.gpus import on_gpus
from support.models import CASES, Case, mlp_batch
from support.parity import STAGES, adamw, check_parity, engine_for, history_of, sgd, share, start_engine
from support.ranks import run_ranks

TIERS = ("none", "cpu", "disk")
ACCUMULATING = {"micro_batch_size": 2, "clip_grad_norm": 0.5}


def zero(stage, optimizer="none", parameters="none", folder=None, **more):
    return {"stage": stage, "offload_optimizer": optimizer, "offload_params": parameters, "offload_dir": folder, **more}


def every_mode(folder):
    modes = [zero(stage, tier, folder=folder) for stage in (0, 1, 2) for tier in TIERS[1:]]
    return modes + [zero(3, *tiers, folder) for tiers in itertools.product(TIERS, TIERS) if tiers != ("none", "none")]


def in_small_pieces(check, *arguments, **keywords):
    """Windows smaller than a parameter, and every activation moved."""
    with mock.patch.object(adam, "WINDOW", 100), mock.patch.object(activation_offload, "SMALLEST_BYTES", 0):
        return check(*arguments, **keywords)


@pytest.mark.parametrize(
    ("model", "ranks", "make_optimizer", "transport", "more"),
    [
        ("mlp", 3, sgd, "shm", ACCUMULATING),
        ("mlp", 2, adamw, "strict", {}),
        *(
            pytest.param(model, 3, make, "strict", more, marks=pytest.mark.full)
            for model, make, more in itertools.product(("mlp", "gpt2"), (sgd, adamw), ({}, ACCUMULATING))
        ),
    ],
)
def test_every_offload_mode_equals_one_process(model, ranks, make_optimizer, transport, more, tmp_path):
    unit = 100 if model == "mlp" else 3000
    layouts = [{"transport": transport, "unit": unit, "config": {"zero": m, **more}} for m in every_mode(tmp_path)]
    run_ranks(ranks, in_small_pieces, check_parity, CASES[model], layouts, make_optimizer=make_optimizer)
    assert not os.listdir(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["alone", "gloo"])
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
@pytest.mark.parametrize("more", [{}, {**ACCUMULATING, "activation_offload": True}], ids=["plain", "accumulating"])
def test_every_offload_mode_equals_one_process_on_cuda(link, make_optimizer, more, tmp_path):
    layouts = [{"transport": "torch", "unit": 100, "config": {"zero": m, **more}} for m in every_mode(tmp_path)]
    on_gpus(link, in_small_pieces, check_parity, CASES["mlp"], layouts, make_optimizer=make_optimizer, device="cuda")


def same_bits_in_bf16(folder):
    case = CASES["gpt2"]

    def train(mode):
        config = {"zero": mode, "precision": "bf16", "micro_batch_size": 1}
        with engine_for(case, adamw, transport="shm", unit=3000, config=config) as engine:
            return history_of(engine, [engine.train_step(*share(batch, engine)) for batch in case.batches([2, 2])])

    for mode in (zero(2, "disk", folder=folder), zero(3, "disk", "disk", folder)):
        torch.testing.assert_close(train(mode).state, train(zero(mode["stage"])).state, rtol=0, atol=0)
    for stage in STAGES:  # as on a GPU, which keeps no compute copy at stage 3
        with mock.patch.object(storage, "recasts_weights", lambda device: True):
            recasts_weights = train(zero(stage))
        torch.testing.assert_close(vars(recasts_weights), vars(train(zero(stage))), rtol=0, atol=0)


def test_offload_changes_no_bit_in_bf16(tmp_path):
    run_ranks(2, in_small_pieces, same_bits_in_bf16, tmp_path)


@pytest.mark.parametrize("model", ["llama", pytest.param("convnet", marks=pytest.mark.full)])
def test_offloaded_activations_equal_one_process(model, tmp_path):
    layouts = [
        {"transport": "shm", "unit": 3000, "config": {"zero": zero(stage, folder=tmp_path), **more}}
        for stage in (0, 3)
        for more in ({"activation_offload": True}, {"activation_offload": True, "activation_checkpointing": True})
    ]
    run_ranks(2, in_small_pieces, check_parity, CASES[model], layouts, rows=(4, 1, 3))


def test_an_offloaded_activation_leaves_memory_until_backward(tmp_path):
    def alive_after_forward(offload):
        model, seen = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)), []
        model[1].register_forward_hook(lambda _, __, output: seen.append(output.untyped_storage()))
        config = {"zero": zero(0, folder=tmp_path), "activation_offload": offload}
        with start_engine(model, sgd(model.parameters()), config=config) as engine:
            loss = engine(torch.randn(512, 8)).sum()
            engine._open_parts().zero.offloader and engine._open_parts().zero.offloader._store.settle()
            users = torch._C._storage_Use_Count(seen[0]._cdata)
            engine.backward(loss)
        return users > 1

    assert [alive_after_forward(False), alive_after_forward(True)] == [True, False]


def test_an_offloaded_activation_that_was_changed_in_place_is_an_error(tmp_path):
    model = nn.Sequential(nn.Linear(8, 256), nn.Tanh())
    config = {"zero": zero(0, folder=tmp_path), "activation_offload": True}
    with start_engine(model, sgd(model.parameters()), config=config) as engine:
        output = engine(torch.randn(512, 8)).mul_(2)
        with pytest.raises(phalanx.UsageError, match="changed by an in-place operation"):
            engine.backward(output.sum())


def test_activation_offload_on_the_cpu_needs_a_folder():
    with pytest.warns(UserWarning, match="activation_offload has no effect"):
        start_engine(nn.Linear(1, 1), config={"activation_offload": True}).close()


@pytest.mark.parametrize("parameters", ["none", "disk"])
def test_buffers_and_the_file_stop_growing(tmp_path, parameters):
    case, files, buffers = CASES["llama"], [], []
    config = {"zero": zero(3, "disk", parameters, tmp_path), "activation_offload": True}
    with mock.patch.object(activation_offload, "SMALLEST_BYTES", 0), engine_for(case, adamw, config=config) as engine:
        stores = engine._open_parts().zero._stores.optimizer, engine._open_parts().zero.offloader._store
        for batch in case.batches([2] * 12):
            engine.train_step(*batch)
            files.append([store._size for store in stores])
            buffers.append([store._pools[engine.device].nbytes for store in stores])
    assert files[2:] == [files[1]] * 10
    assert all(now <= 2 * then for now, then in zip(buffers[-1], buffers[2], strict=True))
    assert sum(buffers[-1]) <= 1.5 * sum(buffers[2])  # a buffer or two depend on how far the disk's thread has come


def test_the_activation_file_stops_growing_while_the_script_keeps_an_output(tmp_path):
    model = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh())
    config, sizes = {"activation_offload": True, "zero": {"offload_dir": str(tmp_path)}}, []
    plain, rows = copy.deepcopy(model), torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
    with start_engine(model, sgd(model.parameters()), config=config) as engine:
        kept, optimizer = engine(rows), sgd(plain.parameters())
        for step in range(36):
            engine.backward(engine(batch := rows[: 64 + step % 12]).mean())
            engine.step()
            plain(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            sizes.append(engine._open_parts().zero.offloader._store._size)
    assert kept.requires_grad and sizes[-1] == sizes[12]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def fill_the_disk(folder, when):
    case = Case(partial(nn.Linear, 7, 5), mlp_batch, nn.functional.mse_loss)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (64, resource.RLIM_INFINITY))
    with pytest.raises(phalanx.ClusterError, match=r"zero\.offload_dir .*: File too large"):
        when == "start" and limit()
        engine = engine_for(case, adamw, transport="torch", config={"zero": zero(3, "disk", "disk", folder)})
        limit()
        engine.train_step(*case.batches([2])[0])


@pytest.mark.parametrize("when", ["start", "step"])
def test_a_full_offload_disk_is_named(when, tmp_path):
    run_ranks(1, fill_the_disk, tmp_path, when)


def start_with_a_bad_folder_on_one_rank(folder):
    mine = folder / "file" / "below" if dist.get_rank() == 1 else folder
    with pytest.raises(phalanx.ClusterError, match=r"rank 1: cannot keep .* zero\.offload_dir"):
        engine_for(CASES["mlp"], config={"zero": zero(1, "disk", folder=mine)})


def test_one_ranks_bad_offload_folder_is_an_error_on_all(tmp_path):
    (tmp_path / "file").touch()
    run_ranks(2, start_with_a_bad_folder_on_one_rank, tmp_path)


@pytest.mark.parametrize(
    ("model", "transport"),
    [
        pytest.param("mlp", "strict", marks=pytest.mark.full),
        ("mlp", "shm"),
        *(
            pytest.param(model, way, marks=pytest.mark.full)
            for model in ("gpt2", "convnet")
            for way in ("torch", "shm")
        ),
    ],
)
def test_replicas_equal_one_process(model, transport, tmp_path):
    modes = [zero(stage, replicas=2) for stage in STAGES]
    modes += [zero(3, replicas=4), zero(3, "disk", "disk", tmp_path, replicas=2)]
    layouts = [{"transport": transport, "unit": 100, "config": {"zero": mode, **ACCUMULATING}} for mode in modes]
    run_ranks(4, check_parity, CASES[model], layouts)


def replica_shards():
    with engine_for(CASES["mlp"], config={"zero": zero(3, replicas=2), "data_size": 4}) as engine:
        engine.train_step(*share(CASES["mlp"].batches([8])[0], engine))
        return [shard.master.snapshot() for shard in engine._open_parts().zero.shards]


def test_neighbours_share_the_shards_and_replicas_hold_the_same_bits():
    first, second, third, fourth, idle = (torch.cat([torch.empty(0), *s]) for s in run_ranks(5, replica_shards))
    assert torch.equal(first, third) and torch.equal(second, fourth) and not len(idle)
    assert len(first) + len(second) == sum(p.numel() for p in CASES["mlp"].model().parameters())


def step_as_a_fake_rank(rank):
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import MixtralConfig, MixtralForCausalLM

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=512)
    sizes = {"hidden_size": 512, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 64}
    model, tokens = MixtralForCausalLM(MixtralConfig(num_attention_heads=8, **sizes)), torch.arange(8)[None]
    with phalanx.Engine(model, adamw(model.parameters()), {"zero": {"stage": 3}, "device": "cpu"}) as engine:
        assert not engine.train_step({"input_ids": tokens, "labels": tokens}).skipped
        return sum(shard.master.numel for shard in engine._open_parts().zero.shards) * 512 / model.num_parameters()


@pytest.mark.parametrize("rank", [0, 511])
def test_eight_experts_spread_evenly_over_512_fake_ranks(rank):
    assert run_ranks(1, step_as_a_fake_rank, rank) == [1]


def test_a_move_never_waits_for_one_in_the_other_direction():
    store, waited, large = storage.MemoryStore(torch.device("cpu")), [], torch.empty(1 << 30, device="meta")
    for name in ("out 1", "in 1", "in 2", "out 2"):
        store.hold(lambda name=name: waited.append(name), large, incoming=name.startswith("in"))
    assert waited == ["in 1", "out 1"]
    store.settle()
    assert sorted(waited[2:]) == ["in 2", "out 2"]


def test_a_large_move_goes_on_beside_the_small_ones_that_follow_it():
    store, waited = storage.MemoryStore(torch.device("cpu")), []
    for name, nbytes in [("large", 1 << 30), ("small", 1 << 20), ("small", 1 << 20)]:
        store.hold(lambda name=name: waited.append(name), torch.empty(nbytes, dtype=torch.uint8, device="meta"))
    assert waited == []
    store.hold(lambda: waited.append("last"), torch.empty(1 << 30, device="meta"))
    assert waited == ["large", "small", "small"]


def gradients_are_freed():
    case = CASES["mlp"]
    for stage in STAGES:
        with engine_for(case, adamw, stage=stage, unit=100) as engine:
            usual, homes = GradientSum.clear, []

            def clear(total, usual=usual, homes=homes):
                homes.extend(weakref.ref(home.tensor) for home, _ in total._homes.values())
                usual(total)

            with mock.patch.object(GradientSum, "clear", clear):
                engine.train_step(*share(case.batches([4])[0], engine))
            assert homes and not any(home() is not None for home in homes), stage
            assert engine._open_parts().zero._stores.device._pools[engine.device].nbytes == 0, stage


def test_a_first_step_leaves_neither_gradients_nor_buffers():
    run_ranks(2, gradients_are_freed)
