"""fp16 with a dynamic loss scale."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from support.models import CASES
from support.parity import STAGES, adamw, engine_for, history_of, share, start_engine, train_plain
from support.ranks import run_ranks


def fp16(**loss_scale):
    return {"precision": "fp16", "loss_scale": loss_scale}


def follow_fp32(device):
    case = CASES["mlp"]
    batches = case.batches([9, 7, 2, 8])
    for stage in STAGES:
        config = {**fp16(initial=1024, window=2), "micro_batch_size": 2, "clip_grad_norm": 0.5, "device": device}
        with engine_for(case, stage=stage, transport="torch", config=config) as engine:
            history = history_of(engine, [engine.train_step(*share(batch, engine)) for batch in batches])
            assert engine.loss_scale == 4096
        # fp16 keeps 11 bits, and a wrong scale would be a factor of two.
        torch.testing.assert_close(vars(history), vars(train_plain(case, batches, clip=0.5)), rtol=2**-8, atol=2**-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_follows_fp32_while_the_scale_grows(device):
    run_ranks(2, follow_fp32, device)


@pytest.mark.parametrize("manual", [False, True])
def test_the_scale_keeps_a_gradient_that_fp16_would_flush_to_zero(manual):
    def norm(initial):
        model = nn.Linear(1, 1, bias=False)
        arguments = {"config": fp16(initial=initial), "loss_fn": lambda output, _: output.mean() * 2.0**-30}
        with start_engine(model, adamw(model.parameters()), **arguments) as engine:
            if not manual:
                return engine.train_step(torch.ones(1, 1)).grad_norm
            engine.backward(engine(torch.ones(1, 1)).float().mean() * 2.0**-30)
            return engine.step().grad_norm

    assert [norm(1), norm(65536)] == [0, 2.0**-30]


def overflow_one_shard(folder):
    """Only rank 1's rows overflow, and only in the last row of the weight, which is rank 1's shard."""
    for zero in [*({"stage": stage} for stage in STAGES), {"stage": 3, "offload_optimizer": "disk"}]:
        model = nn.Linear(3, 4, bias=False)
        optimizer = adamw(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        config = {**fp16(initial=1024, hysteresis=2), "zero": {**zero, "offload_dir": folder}}
        engine = start_engine(model, optimizer, config=config, scheduler=scheduler, loss_fn=F.mse_loss)

        def state(engine=engine, scheduler=scheduler):
            (shard,) = engine._open_parts().zero.shards
            moments = [shard.state[key].read(engine.device).clone() for key in ("exp_avg", "exp_avg_sq")]
            return [engine.full_state_dict(), moments, shard.state["step"], scheduler.get_last_lr()]

        x, calm = torch.ones(1, 3), torch.zeros(1, 4)
        wild = torch.tensor([[0, 0, 0, 1e4 * dist.get_rank()]])
        assert not engine.train_step(x, calm).skipped
        before, scales = state(), []
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(3):
                result = engine.train_step(x, wild)
                assert result.skipped and not result.grad_norm < float("inf")
                scales.append(engine.loss_scale)
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        assert scales == [1024, 512, 256]
        assert ["was skipped: its gradient is not finite" in str(w.message) for w in said] == [
            True
        ] * 3 * engine.is_main
        assert not engine.train_step(x, calm).skipped and state()[2:] == [2, [0.003 / 4]]
        engine.close()


def test_hazard_13_one_ranks_shard_overflows(tmp_path):
    run_ranks(2, overflow_one_shard, tmp_path)


def test_an_overflow_at_the_smallest_scale_says_what_to_do():
    model = nn.Linear(1, 1)
    with start_engine(model, adamw(model.parameters()), config=fp16(initial=1), loss_fn=F.mse_loss) as engine:
        with pytest.warns(UserWarning, match="even at the smallest loss scale, 1; .* try bf16"):
            engine.train_step(torch.ones(1, 1), torch.full((1, 1), 1e9))
        assert engine.loss_scale == 1
