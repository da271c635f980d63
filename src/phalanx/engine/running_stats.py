"""Keeps a forward pass that overflowed from spoiling the running statistics of norms, and so every later evaluation."""

import torch
from torch import Tensor, nn

from phalanx.runtime.torch_private import NormBase, foreach_copy_


class RunningStats:
    def __init__(self, model: nn.Module) -> None:
        norms = [module for module in model.modules() if isinstance(module, NormBase)]
        found = [
            statistic for norm in norms for statistic in (norm.running_mean, norm.running_var, norm.num_batches_tracked)
        ]
        self._statistics: list[Tensor] = [statistic for statistic in found if statistic is not None]
        self._kept = [statistic.clone() for statistic in self._statistics]

    @torch.no_grad()
    def keep(self) -> None:
        if self._statistics:
            foreach_copy_(self._kept, self._statistics)

    def restore(self) -> None:
        for statistic, kept in zip(self._statistics, self._kept, strict=True):
            statistic.data.copy_(kept)

    def mend(self) -> None:
        """Restores the statistics that are not finite. Finite ones stay, as under torch's own loss scaler."""
        for statistic, kept in zip(self._statistics, self._kept, strict=True):
            statistic.data.copy_(torch.where(statistic.isfinite(), statistic, kept))
