"""Decides when a loss is probed, and keeps recent micro-batches so that small ones can be probed together."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.model.batch import leaves_of, map_leaves
from phalanx.model.losses.addends import of_batch
from phalanx.model.losses.interpretation import Interpretation, guess, outline
from phalanx.model.losses.probe import Compute, ProbeRun, Samples, Scope, probe_loss

_ENOUGH_SAMPLES = 8
_ENOUGH_PROBES = 4  # where one odd micro-batch could mislead
_MAX_KEPT_ELEMENTS = 2**22


@dataclass
class _Evidence:
    """What the probes have found for one way through the loss's code."""

    interpretation: Interpretation | None = None
    probes: int = 0
    samples: int = 0

    def is_enough(self, run: ProbeRun) -> bool:
        if self.interpretation is None or self.interpretation.refusal:
            return self.interpretation is not None
        if run.trace.has_read_values:  # it may branch on the data, and it makes the host wait in any case
            return self.probes >= _ENOUGH_PROBES and self.samples >= _ENOUGH_PROBES * _ENOUGH_SAMPLES
        return self.samples >= _ENOUGH_SAMPLES and (self.probes >= _ENOUGH_PROBES or not self.interpretation.overall)


class LossProber:
    """Interprets traced losses.

    A probe makes the host wait. So probes start only at steps 0, 16, 512 and 16,384, or when the loss takes a new way
    through its code, and stop once they have seen enough samples.
    """

    def __init__(self, device: torch.device, *, runs_model: bool, allows_state: bool) -> None:
        """`runs_model`: a probe runs the whole model, so it joins no more than two micro-batches.

        `allows_state`: each rank may keep its own, such as a codebook, so a loss may depend on earlier samples.
        """
        self._allows_state = allows_state
        self._device, self._max_kept = device, 1 if runs_model else _ENOUGH_SAMPLES
        self._evidence: dict[Any, _Evidence] = {}
        self._kept: list[Samples] = []

    def interpret(
        self,
        run: ProbeRun,
        batch: Samples,
        compute: Compute,
        step: int,
        scope: Scope,
    ) -> Interpretation:
        """Interprets `run`, the loss of `batch`. The probes call `compute` inside `scope`."""
        addends = run.trace.addends(run.loss)
        skips_samples = run.trace.reduces_single_samples and len(of_batch(addends)) % run.samples != 0
        way = outline(addends), skips_samples, frozenset(run.trace.statistics_read)
        evidence = self._evidence.setdefault((way, run.samples % 2, step.bit_length() // 5), _Evidence())
        if not evidence.is_enough(run):
            lacks_pairs = any(not addend.follows_data and addend.count == 0 for addend in addends)
            value = run.loss.item()
            earlier = [kept for kept in self._kept if _layout(kept) == _layout(batch)]
            # Alone, a loss of zero would fit anything. One that is not finite fits nothing.
            if lacks_pairs or (math.isfinite(value) and (value or earlier)):
                evidence.interpretation = probe_loss(
                    compute, run, batch, earlier, self._device, scope, allows_state=self._allows_state
                )
                evidence.probes += 1
                evidence.samples += run.samples
            if math.isfinite(value):
                self._keep(run, batch, earlier)
        return evidence.interpretation or guess(*run)

    @torch.no_grad()
    def _keep(self, run: ProbeRun, batch: Samples, earlier: list[Samples]) -> None:
        """Keeps a copy of the micro-batch and the latest of the earlier ones, as far as they are small."""
        is_plain = all(type(tensor) is Tensor for tensor in batch.tensors)
        if not is_plain or not batch.can_be_split(run) or batch.elements > _MAX_KEPT_ELEMENTS:
            return
        kept = [*earlier, Samples(map_leaves(_copy, batch.scalable), map_leaves(_copy, batch.fixed), batch.size)]
        while len(kept) > 1 and (
            sum(each.size for each in kept) > self._max_kept or sum(each.elements for each in kept) > _MAX_KEPT_ELEMENTS
        ):
            del kept[0]
        self._kept = kept


def _copy(leaf: Any) -> Any:
    """Copies a tensor. Drops objects such as a cache, which could hold a graph."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf if isinstance(leaf, list | tuple | str | int | float) else None


def _layout(samples: Samples) -> list[Any]:
    """Returns a value that is equal for micro-batches that can be concatenated."""
    tensors = (leaf for leaf in leaves_of([samples.scalable, samples.fixed]) if isinstance(leaf, Tensor))
    return [(len(each) / samples.size, each.shape[1:], each.dtype) for each in tensors if each.dim()]
