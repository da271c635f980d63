"""A tile runs again in backward as it ran in forward, whatever the script has switched in between."""

import peft
import torch
from torch import nn

from phalanx.model.tiles import run_in_tiles


def test_the_mode_and_the_adapters_are_those_of_the_forward_pass():
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4))
    adapted = peft.get_peft_model(mlp, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)).eval()
    x = torch.randn(6, 4, requires_grad=True)
    with adapted.disable_adapter():
        outputs = mlp(x), run_in_tiles(mlp, lambda _, tile: mlp(tile), [x], [4, 2])
    adapted.train()
    wanted, found = (torch.autograd.grad(output.square().sum(), x) for output in outputs)
    torch.testing.assert_close(found, wanted)
    assert mlp[1].training
    assert not mlp[0].disable_adapters
