"""Dropout, BatchNorm, recomputation and bf16: where a layout could change what a layer computes."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from phalanx.model.blocks import find_blocks
from support.models import CASES, Case, convnet, gpt2, image_batch, mlp_batch, token_batch
from support.parity import STAGES, adamw, assert_close, assert_same_history, check_parity, engine_for, history_of, share
from support.ranks import run_ranks


def dropout_masks():
    case = Case(lambda: nn.Sequential(nn.Linear(7, 64), nn.Dropout(0.5)), None)

    def masks():
        with engine_for(case) as engine:
            before = torch.get_rng_state()
            found = torch.cat([engine(torch.ones(1, 7)) == 0 for _ in range(2)])
            assert torch.equal(torch.get_rng_state(), before)
            return found

    first = masks()
    assert torch.equal(first, masks())
    return first


def test_dropout_differs_by_rank_and_call_and_repeats_by_seed():
    masks = torch.cat(run_ranks(2, dropout_masks))
    assert len(masks.unique(dim=0)) == 4


def recompute_with_dropout():
    case, histories = Case(lambda: gpt2(dropout=0.3), token_batch), []
    for stage, recompute in ((0, False), (3, True)):
        with engine_for(case, stage=stage, config={"activation_checkpointing": recompute}) as engine:
            runs = []
            engine.model.transformer.h[1].attn.register_forward_hook(lambda *_, runs=runs: runs.append(1))
            results = [engine.train_step(*share(batch, engine)) for batch in case.batches([4, 4])]
            histories.append(history_of(engine, results))
            assert len(runs) == (4 if recompute else 2)
            assert engine.model.config.use_cache
    assert_same_history(*histories)


def test_recomputation_runs_blocks_twice_with_the_same_masks():
    run_ranks(2, recompute_with_dropout)


def test_blocks_are_the_repeated_modules():
    model = CASES["bert"].model()
    assert find_blocks(model) == list(model.bert.encoder.layer)
    assert find_blocks(nn.Sequential(model, head := nn.Linear(2, 2))) == [*model.bert.encoder.layer, head]


def normed_convnet():
    return convnet(lambda channels: nn.BatchNorm2d(channels, momentum=None if channels == 2 else 0.3))


NORMED = Case(normed_convnet, image_batch, F.cross_entropy)


@pytest.mark.parametrize("ranks", [1, 3])
def test_synchronised_batch_norm_equals_one_process(ranks):
    layouts = [
        {"stage": stage, "config": {"activation_checkpointing": recompute}}
        for stage in STAGES
        for recompute in (False, True)
    ]
    run_ranks(ranks, check_parity, NORMED, layouts)


def separate_batch_norm():
    with (
        engine_for(NORMED, stage=2, config={"sync_batch_norm": False}) as engine,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        for batch in NORMED.batches([6, 6]):
            engine.train_step(*share(batch, engine))
        assert ["sync_batch_norm" in str(warning.message) for warning in said] == [True] * engine.is_main
        engine.model[4].eval()
        plain = NORMED.model().eval()
        plain.load_state_dict(engine.full_state_dict())
        assert_close(engine.eval_step(*share(batch, engine)).loss, NORMED.loss(plain, *batch).item())
        assert (engine.model[1].training, engine.model[4].training) == (True, False)


def test_separate_batch_norm_warns_and_evaluates_with_rank_0s_statistics():
    run_ranks(2, separate_batch_norm)


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(7))
        self.layers = nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.LayerNorm(9), nn.Linear(9, 5))

    def forward(self, x):
        return self.layers(x + self.table)


def test_bf16_casts_parameters_but_no_buffer():
    case = Case(WithTable, mlp_batch, F.mse_loss)
    with engine_for(case, adamw, stage=3, config={"precision": "bf16"}) as engine:
        losses = [engine.train_step(*case.batches([8])[0]).loss for _ in range(5)]
        assert losses == sorted(losses, reverse=True)
        assert engine.model.layers[0].weight.dtype == torch.bfloat16
        assert torch.equal(engine.model.table, case.model().table)
        assert engine.model.layers[1].running_var.dtype == torch.float32


def bf16_by_hand(transport):
    """bf16 forward and backward on each rank's rows, summed in fp32, and AdamW on fp32 weights."""
    case, ranks = CASES["mlp"], dist.get_world_size()
    batches, master = case.batches([8] * 4), case.model()
    optimizer = adamw(master.parameters())
    for x, y in batches:
        for inputs, target in zip(x.chunk(2 * ranks), y.chunk(2 * ranks), strict=True):
            low = case.model().bfloat16()
            low.load_state_dict(master.state_dict())
            (F.mse_loss(low(inputs.bfloat16()).float(), target) / (2 * ranks)).backward()
            for wide, narrow in zip(master.parameters(), low.parameters(), strict=True):
                wide.grad = narrow.grad.float() + (0 if wide.grad is None else wide.grad)
        optimizer.step()
        optimizer.zero_grad()
    for stage in STAGES:
        config = {"precision": "bf16", "micro_batch_size": 4 // ranks}
        with engine_for(case, adamw, stage=stage, transport=transport, config=config) as engine:
            for batch in batches:
                engine.train_step(*share(batch, engine))
            assert_close(engine.full_state_dict(), master.state_dict(), f"stage {stage}")


@pytest.mark.parametrize("transport", ["shm", "strict"])
def test_bf16_keeps_fp32_masters_and_accumulates_in_fp32(transport):
    run_ranks(2, bf16_by_hand, transport)


def spectral(norm):
    return nn.Sequential(norm(nn.Linear(7, 9)), nn.Tanh(), nn.Linear(9, 5))


SPECTRAL_NORMS = [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]


@pytest.mark.parametrize("norm", SPECTRAL_NORMS)
def test_recomputation_moves_a_buffer_once(norm):
    layouts = [{"stage": stage, "config": {"activation_checkpointing": True}} for stage in (0, 3)]
    check_parity(Case(partial(spectral, norm), mlp_batch, F.mse_loss), layouts)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.rand(7, 1))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2)
        self.recurrent = nn.LSTM(4, 5, 3, batch_first=True)

    def forward(self, x):
        x = self.encoder(x[..., None].expand(-1, -1, 4) + self.positions)
        return self.recurrent(x, (torch.zeros(3, len(x), 5), torch.zeros(3, len(x), 5)))[1][0]


@pytest.mark.parametrize("build", [Sequences, *(partial(spectral, norm) for norm in SPECTRAL_NORMS)])
def test_layers_with_fp32_state_train_in_bf16(build):
    case = Case(
        build, mlp_batch, lambda output, target: F.mse_loss(output[-1].float(), target[-1].expand_as(output[-1]))
    )
    batch = case.batches([4])[0]
    with engine_for(case, stage=3, config={"precision": "bf16"}) as engine:
        first, second = (engine.train_step(*batch).loss for _ in range(2))
        assert engine.eval_step(*batch).loss < second < first
    assert first == pytest.approx(case.loss(case.model(), *batch).item(), rel=0.02)


def test_predict_joins_a_recurrent_state_along_its_rows():
    case, x = Case(Sequences, None), torch.randn(6, 7)
    with engine_for(case, config={"micro_batch_size": 2}) as engine:
        assert_close(engine.predict(x), case.model().eval()(x))


def test_bf16_does_not_round_labels():
    class Regressor(nn.Sequential):
        def forward(self, x, labels):
            return F.mse_loss(0 * super().forward(x).float(), labels)

    with engine_for(Case(partial(Regressor, nn.Linear(7, 1)), None), config={"precision": "bf16"}) as engine:
        assert engine.eval_step({"x": torch.ones(1, 7), "labels": torch.tensor([[1001.0]])}).loss == 1001**2
