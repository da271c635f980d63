"""A script's own attention may count its key-value heads in `n_kv_head`, beside nanoGPT's `n_head`."""

import torch
from torch import nn

from support.models import Case
from support.parity import check_parity
from support.ranks import run_ranks


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_head, self.n_kv_head = 4, 1
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(8, width) for width in (8, 2, 2, 8))

    def forward(self, x):
        layers = (self.wq, self.n_head), (self.wk, self.n_kv_head), (self.wv, self.n_kv_head)
        qkv = (layer(x).unflatten(-1, (heads, 2)).transpose(1, 2) for layer, heads in layers)
        out = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        return self.wo(out.transpose(1, 2).flatten(2))


def sequences(samples, generator):
    return tuple(torch.randn(2, samples, 5, 8, generator=generator))


def one_key_value_head():
    plan = {"wq": "colwise", "wk": "colwise", "wv": "colwise", "wo": "rowwise"}
    case = Case(lambda: nn.Sequential(Attention(), Attention()), sequences, nn.MSELoss())
    check_parity(case, [{"config": {"tensor": {"size": 2, "plan": plan}, "precision": "fp32"}}], rows=(2, 2))


def test_two_ranks_share_the_head():
    run_ranks(2, one_key_value_head)
