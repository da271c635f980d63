"""Linear layers compute their weights' gradients in the bucket, wherever autograd would only have added them there."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from phalanx.distributed.transports import torch_backends
from phalanx.model import gradient_sinks
from phalanx.model.fusion import matmul
from phalanx.parallel.zero import reducer
from support.models import CASES, Case, llama, mlp_batch, token_batch
from support.parity import STAGES, check_parity, engine_for, share
from support.ranks import run_ranks


def at_any_size():
    gradient_sinks.MIN_ELEMENTS = matmul._MIN_ELEMENTS = matmul._MIN_WIDENED_WORK = torch_backends._DIRECT_BYTES = 0


class Awkward(nn.Module):
    """Uses its layers twice, under a hook, under checkpoints, and in gradients of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(7, 6), nn.Linear(6, 5)
        self.twice, self.hooked, self.recomputed, self.inspected = (nn.Linear(6, 6) for _ in range(4))
        self.hooked.weight.register_hook(lambda grad: grad * (torch.arange(6) % 2))

    def forward(self, x):
        x = self.hooked(self.twice(self.twice(self.first(x).relu_()).tanh()))
        x = checkpoint(self.recomputed, x, use_reentrant=True)
        (slope,) = torch.autograd.grad(self.inspected(x).tanh().sum(), x, create_graph=True)
        x = x + slope
        x.register_hook(partial(self.look, x.detach()))
        return self.last(x)

    @torch.enable_grad()
    def look(self, x, _):
        """Runs inside the engine's backward, and must leave no gradient."""
        x = x.clone().requires_grad_()
        torch.autograd.grad(self.last(x).sum(), x)
        assert torch.autograd.grad(self.last(x).sum(), self.last.weight)[0].any()


def equal_one_process():
    at_any_size()
    layouts = [{"stage": stage, "config": {"micro_batch_size": 2}} for stage in STAGES]
    layouts += [{"stage": stage, "transport": "torch", "unit": 3000} for stage in (1, 3)]
    check_parity(Case(Awkward, mlp_batch, functional.mse_loss), layouts)
    layouts[:4] = {"stage": 3, "config": {"activation_checkpointing": True}}, {"config": {"micro_batch_size": 2}}
    check_parity(Case(partial(llama, tie_word_embeddings=True, mlp_bias=True), token_batch), layouts)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.full)])
def test_they_equal_one_process(ranks):
    run_ranks(ranks, equal_one_process)


def copied_shapes():
    at_any_size()
    case = CASES["llama"]
    for config in ({"zero": {"stage": 0}, "micro_batch_size": 1}, {"zero": {"stage": 3}, "precision": "bf16"}):
        norms = []
        for fuses in (False, True):
            with engine_for(case, unit=4800, config={**config, "fuse_layers": fuses}) as engine:
                batch = share(case.batches([4])[0], engine)
                with mock.patch.object(reducer, "_write", wraps=reducer._write) as write:
                    norms.append(engine.train_step(*batch).grad_norm)
                copies = sum(call.args[2].dim() == 2 for call in write.mock_calls)
                assert (copies == engine._open_parts().optimizer_step.most_micro_batches) == fuses  # the embedding's
                assert not engine._collectives.extra_rounds
        assert norms[1] == pytest.approx(norms[0], rel=2**-7 if "precision" in config else 1e-5)


def test_no_matrix_is_copied():
    run_ranks(2, copied_shapes)


def split_layers():
    at_any_size()
    even = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    kept = {"zero": {"stage": 3, "reshard": False}, "micro_batch_size": 2}
    configs = [
        {"tensor": {"size": 2}, **kept},
        {"tensor": {"size": 2, "sequence_parallel": True}, "activation_checkpointing": True},
        {"context": {"size": 2}, **kept},
        {"zero": {"stage": 3}, "data_size": 3},
    ]
    case = Case(partial(llama, **even, tie_word_embeddings=True), token_batch)
    check_parity(case, [{"config": config} for config in configs], rows=(6, 6, 6, 2))


@pytest.mark.full
def test_they_equal_one_process_in_other_layouts():
    run_ranks(4, split_layers, limit=240)
