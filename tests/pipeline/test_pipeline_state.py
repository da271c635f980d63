"""Checkpoints, state dicts and closing, when each rank knows only its own stages."""

import gc
import os
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import phalanx
from support import resuming
from support.models import CASES, Case, mlp_batch
from support.parity import adamw, assert_close, assert_same_history, engine_for, history_of, share, train_plain
from support.pretrained import assert_same_bits, meta_engine, scrambled
from support.ranks import run_ranks

GPT2, MLP = CASES["gpt2"], CASES["mlp"]


def piped(stage=0, schedule="1f1b", shared="replicate", **config):
    return {"zero": {"stage": stage}, "pipeline": {"size": 2, "schedule": schedule, "shared_params": shared}, **config}


def relay(folder, configs):
    """Each layout loads what the last one saved, takes a step, and saves."""
    batches, results = GPT2.batches([5] * len(configs)), []
    for number, (config, batch) in enumerate(zip(configs, batches, strict=True)):
        case = Case(partial(scrambled, GPT2.build), None) if number else GPT2
        config = {"micro_batch_size": 2, **config}
        with engine_for(case, adamw, transport="shm", unit=3000, config=config) as engine:
            assert engine.load(folder, missing_ok=True) == (number or None)
            results.append(engine.train_step(*share(batch, engine)))
            engine.save(folder, number + 1, wait=number % 2 == 0)
            history = history_of(engine, results)
    assert_same_history(history, train_plain(GPT2, batches, adamw))


def test_a_checkpoint_moves_between_pipelines_and_zero_3(tmp_path):
    whole = {"zero": {"stage": 3}}
    run_ranks(
        4, relay, tmp_path, [piped(1), whole, piped(3), piped(0, "zbv", data_size=1), piped(2, shared="transmit")]
    )


@pytest.mark.full
def test_a_checkpoint_moves_between_depths_and_offloads(tmp_path):
    disk = {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk", "offload_dir": str(tmp_path)}
    configs = [{"zero": disk}, piped(zero=disk), {"pipeline": {"size": 4}}, {"pipeline": {"size": 3}}, piped(zero=disk)]
    run_ranks(4, relay, tmp_path / "run", [*configs, {"zero": {"stage": 0}}])


class Noisy(nn.Sequential):
    """Both stages have dropout and buffers that differ by data rank, and they share a weight."""

    def __init__(self):
        blocks = [nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Dropout(0.3)) for _ in range(2)]
        super().__init__(*blocks, nn.Linear(7, 5))
        self[1][0].weight = self[0][0].weight


def run_to_the_end(folder, config, wait, seed):
    engine, loader = resuming.start(Noisy, seed=seed, **config)
    with engine:
        engine.load(folder, missing_ok=not seed)
        results = resuming.train(
            engine, loader, 6, lambda: engine.steps == 3 and engine.save(folder, wait=wait), resuming.script_noise
        )
        state = engine.full_state_dict()
    return [vars(result) for result in results[-3:]], state, engine.model.state_dict()


def resume(folder, cases):
    for number, (stage, precision, wait) in enumerate(cases):
        config = piped(stage, precision=precision, micro_batch_size=3, loss_scale={"initial": 64, "window": 2})
        config["pipeline"]["split"], config["sync_batch_norm"] = ["1"], False
        place = folder / str(number)
        unbroken = run_to_the_end(place, config, wait, seed=0)
        resuming.assert_same_bits(run_to_the_end(place, config, wait, seed=1), unbroken)


def test_resuming_is_exact_to_the_bit(tmp_path):
    run_ranks(4, resume, tmp_path, [(0, "fp32", False), (3, "bf16", True), (2, "fp16", False)])


def draw_after_moving(folder):
    """The script draws each data rank's samples from a stream of its own."""
    for config in ({"data_size": 2}, piped(), {}, piped()):
        with engine_for(MLP, transport="shm", config=config) as engine:
            torch.manual_seed(engine.rank if engine.idle else engine.data_rank)
            engine.load(folder, missing_ok=True)
            engine.train_step(torch.randn(2, 7), torch.randn(2, 5))
            engine.save(folder)


def test_stages_that_were_seeded_alike_still_are_after_a_load_from_another_layout(tmp_path):
    run_ranks(4, draw_after_moving, tmp_path)


class Counting(nn.Linear):
    """With a buffer that forward replaces, one that state dicts leave out, and extra state."""

    def __init__(self):
        super().__init__(7, 7)
        self.register_buffer("total", torch.zeros(7))
        self.register_buffer("peak", torch.zeros(()), persistent=False)
        self.samples = 0

    def forward(self, x):
        x = super().forward(x)
        self.total = self.total + x.detach().sum(0)
        self.peak.copy_(self.peak.maximum(x.detach().max()))
        self.samples += len(x)
        return x

    def get_extra_state(self):
        return {"samples": self.samples}

    def set_extra_state(self, state):
        self.samples = state["samples"]


def stateful():
    return nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), Counting(), nn.BatchNorm1d(7), nn.Linear(7, 5))


def later_stages_state(folder):
    case, batches = Case(stateful, mlp_batch, F.mse_loss), MLP.batches([5, 4, 6, 7, 3])
    plain = case.model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    start = partial(engine_for, case, partial(torch.optim.SGD, lr=0.1), transport="shm")
    config = piped(micro_batch_size=9)
    config["pipeline"]["split"] = ["2"]

    def step(engine):
        case.loss(plain, *(batch := batches.pop())).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.train_step(*batch)

    with start(config=config) as engine:
        step(engine)
        assert_close(engine.full_state_dict(), dict(plain.state_dict()))
        step(engine)
        engine.save(folder)
    assert_close(engine.model.state_dict(), plain.state_dict())
    assert_close(dict(engine.model.named_buffers()), dict(plain.named_buffers()))
    with start(config={"data_size": 1}) as engine:
        engine.load(folder)
        assert_close(engine.full_state_dict(), dict(plain.state_dict()))
    with start(config=config) as engine:
        engine.load(folder)
        step(engine)
        assert_close(state := engine.full_state_dict(), dict(plain.state_dict()))
    with start(config=config) as engine:
        engine.load_state_dict(state)
        step(engine)
        assert_close(engine.full_state_dict(), dict(plain.state_dict()))


def test_buffers_and_extra_state_of_a_later_stage_are_kept(tmp_path):
    run_ranks(3, later_stages_state, tmp_path)


class Awkward(nn.Linear):
    """With a sparse buffer, one that grows, and extra state that may be code."""

    def __init__(self):
        super().__init__(7, 5)
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.register_buffer("queue", torch.zeros(0, 7))
        self.note = None

    def forward(self, x):
        self.queue = torch.cat([self.queue, x.detach()])
        return super().forward(x)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def awkward_state():
    case, batches = Case(lambda: nn.Sequential(nn.Linear(7, 7), Awkward()), None, F.mse_loss), MLP.batches([5])
    with engine_for(case, config=piped() | {"micro_batch_size": 1}) as engine:
        engine.train_step(*batches[0])
        engine.model[1].note = lambda: None
        with pytest.raises(phalanx.Error, match="exchange of buffers and extra state"):
            engine.full_state_dict()
        engine.model[1].note = None
        state = engine.full_state_dict()
    assert_close(state["1.queue"], case.model()[0](batches[0][0]))
    assert_close(state["1.graph"].to_dense(), torch.eye(3))


def test_any_buffer_is_shared_and_state_that_cannot_be_is_refused_on_all_ranks():
    run_ranks(2, awkward_state)


def round_trip(folder):
    other, batch = GPT2.model(seed=5), GPT2.batches([3])[0]
    for config in (piped(3, precision="bf16"), piped(1, shared="transmit")):
        with engine_for(GPT2, config=config, unit=3000) as engine:
            assert_same_bits(engine.full_state_dict(), GPT2.model().state_dict())
            engine.load_state_dict(other.state_dict())
            assert_same_bits(engine.full_state_dict(), other.state_dict())
            if engine.precision == "fp32":
                assert_close(engine.eval_step(*share(batch, engine)).loss, other(**batch[0]).loss.item())
            with pytest.raises(phalanx.UsageError, match="full_state_dict"):
                engine.model.state_dict()
        assert_same_bits(engine.model.state_dict(), other.state_dict())

    case = Case(
        lambda: nn.Sequential(*(layer for layer in stateful() if type(layer) is not Counting)), None, F.mse_loss
    )
    config = piped(data_size=1, micro_batch_size=9)
    config["pipeline"]["split"] = ["2"]
    with engine_for(case, config=config) as engine:
        engine.train_step(*MLP.batches([5])[0])
        engine.export(folder)
    assert_close(load_file(folder / "model.safetensors"), train_plain(case, MLP.batches([5])).state)


def test_state_dicts_and_exports_hold_all_stages(tmp_path):
    run_ranks(5, round_trip, tmp_path)


def close_and_wrap_again(folder):
    batch, open_files, model = GPT2.batches([4])[0], [], GPT2.model()
    gc.disable()
    for stage, shared in [(0, "transmit"), (3, "replicate"), (3, "transmit")]:
        config = piped(stage, "zero_bubble", shared, activation_checkpointing=stage == 3)
        with engine_for(Case(lambda: model, None), transport="shm", unit=3000, config=config) as engine:
            engine.train_step(*batch)
            state, buckets = (
                engine.full_state_dict(),
                [weakref.ref(bucket) for bucket in engine._open_parts().zero._buckets],
            )
        assert not any(bucket() for bucket in buckets), config
        assert_same_bits(model.state_dict(), state)
        assert {(type(p), p.grad) for p in model.parameters()} == {(nn.Parameter, None)}
        assert not any("forward" in vars(m) or m._forward_pre_hooks for m in model.modules())
        dist.barrier()
        open_files.append(len(os.listdir("/dev/fd")))
    assert len(set(open_files)) == 1
    model(**batch[0]).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())

    with meta_engine(GPT2.build, config=piped(), weights=folder) as engine:
        engine.train_step(*batch)
    with pytest.raises(phalanx.UsageError, match=r"no weights.*before closing"):
        engine.model(**batch[0])


def test_closing_gives_back_a_plain_model_and_frees_the_rest(tmp_path):
    GPT2.model().save_pretrained(tmp_path)
    run_ranks(2, close_and_wrap_again, tmp_path)
