"""peft's layer for trainable tokens, without its blocking copy of their ids to the GPU in every forward."""

from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from phalanx.runtime.device import HOST, upload


class _TokenLayer(TrainableTokensLayer):
    def get_merged_weights(self, active_adapters: Any) -> Tensor:
        weight: Any = self.base_layer.weight
        for name in active_adapters:
            tokens = upload(torch.tensor(self.token_indices[name], device=HOST), weight.device)
            weight = weight.index_copy(0, tokens, self.trainable_tokens_delta[name].to(weight.dtype))
        return weight


def avoid_host_waits(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is TrainableTokensLayer:
            module.__class__ = _TokenLayer
