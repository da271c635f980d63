"""Keeps the data ranks on one model: refuses parameters and buffers that each rank writes from its own samples.

A comparison makes the host wait for the GPU. So a tensor is compared in the first, second, fourth and so on of the
consecutive steps that write it. A write to a buffer's `.data` leaves no mark, so buffers are also checked regularly.
Split experts are left out: they differ between ranks, and their own `forward` is never run.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed.grid import BATCH, COPIES
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.parallel.zero import ShardedModel
from phalanx.runtime.buffers import overwrite
from phalanx.runtime.torch_private import BatchNormBase

_TURN = 128  # steps
_CHUNK = 2**22  # elements
# Of the sum of magnitudes. Ranks that compute a buffer alike may round differently, and all get a parameter's bits.
_TOLERANCES = {"parameter": 1e-11, "buffer": 1e-6}
_REMEDIES = {
    "parameter": "Initialise it before building the engine, make the change between steps and alike on all ranks, or "
    "all-reduce what it is computed from",
    "buffer": "All-reduce what it is computed from, or set per_rank_buffers to let each rank keep its own",
}


class ReplicaCheck:
    def __init__(self, zero: ShardedModel, mesh: Mesh, *, per_rank_buffers: bool) -> None:
        self._zero, self._mesh = zero, mesh
        self._is_on = mesh.copies.size > 1
        self._buffers = {
            "buffer " + f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in zero.registry.model.named_modules()
            if not per_rank_buffers and not isinstance(module, BatchNormBase)  # which sync_batch_norm governs
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }
        self._stamps = self._take_stamps() if self._is_on else {}
        self._streaks: Counter[str] = Counter()

    def report(self, step: int, passes: int) -> dict[str, Any]:
        """Lists what was written since the last step, and what is due for a comparison."""
        if not self._is_on:
            return {"written": [], "due": [], "passes": passes}
        before, self._stamps = self._stamps, self._take_stamps()
        written = {name for name, stamp in self._stamps.items() if before.get(name, stamp) != stamp}
        registry = self._zero.registry
        written |= {self._name(parameter) for parameter in registry.edited() if not registry.is_of_experts(parameter)}
        self._streaks = Counter({name: self._streaks[name] + 1 for name in written})
        due = {name for name, streak in self._streaks.items() if streak.bit_count() == 1 or streak % _TURN == 0}
        if step.bit_count() == 1 or step % _TURN == 0:
            due.update(self._buffers)
        return {"written": sorted(written), "due": sorted(due), "passes": passes}

    def check(self, reports: Sequence[Mapping[str, Any]]) -> None:
        """Compares the tensors that are due, before the update. Collective.

        What changes once a forward pass, such as a spectral norm's vector, lags on a rank that had fewer passes. That
        rank is not compared, and takes the values of one that had the most.
        """
        mesh = self._mesh
        passes = [report["passes"] for report in mesh.of_data_ranks(reports, 0)]
        leaders = [rank for rank, count in enumerate(passes) if count == max(passes)]
        first = leaders[0] * mesh.context_size  # among the copies
        lagging = {name for report in reports for name in report["written"]} if len(leaders) < len(passes) else set()
        if not (names := sorted(lagging.union(*(report["due"] for report in reports)))):
            return
        tensors = self._tensors(names) if self._is_on else {}
        by_rank = self._mesh.sync.synchronize(
            "a comparison of the ranks' models", {n: _summary(t) for n, t in tensors.items()}
        )
        for rank, found in enumerate(by_rank[: mesh.working]):
            data_rank, leader = mesh.grid.index(rank, *BATCH), mesh.grid.peer(rank, COPIES, first)
            for name, (shape, *sums) in found.items():
                their_shape, *theirs = by_rank[leader].get(name, [None])
                kind, is_behind = name.partition(" ")[0], name in lagging and data_rank not in leaders
                if shape != their_shape or not (is_behind or _agree(sums, theirs, _TOLERANCES[kind])):
                    self._streaks.clear()
                    raise UsageError(
                        f"{name} differs between ranks {leader} and {rank}: each has written it from its own samples, "
                        f"so they no longer hold one model. {_REMEDIES[kind]}"
                    )
        for name in (name for name in tensors if name in lagging and tensors[name].layout == torch.strided):
            values = tensors[name].detach().contiguous().clone()
            mesh.copies.broadcast(values, first, what=f"broadcast of {name}").wait()
            overwrite(tensors[name], values)

    def _name(self, parameter: nn.Parameter) -> str:
        return f"parameter {self._zero.names[parameter][0]}"

    def _tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        held: dict[str, Any] = {self._name(parameter): parameter for parameter in self._zero.registry.resident}
        held |= {name: getattr(*place) for name, place in self._buffers.items()}
        return {name: held[name] for name in names if held.get(name) is not None}

    def _take_stamps(self) -> dict[str, tuple[int, int]]:
        """Stamps the buffers and frozen parameters. A stamp changes when its tensor is written or replaced."""
        registry = self._zero.registry
        frozen = ((self._name(p), p) for p in registry.resident if not (p.requires_grad or registry.is_of_experts(p)))
        tensors = (*frozen, *((name, getattr(*place)) for name, place in self._buffers.items()))
        return {name: (id(t), t._version) for name, t in tensors if t is not None and not t.is_inference()}


def _summary(tensor: Tensor) -> list[Any]:
    """Returns the shape, the sum of the finite values' magnitudes, their sum, and how many are not finite."""
    values = tensor.detach().to_dense()
    sums = torch.zeros(3, dtype=torch.float64, device=values.device)
    for chunk in (torch.view_as_real(values) if values.is_complex() else values).flatten().split(_CHUNK):
        finite = (wide := chunk.double()).nan_to_num(0, 0, 0)
        sums += torch.stack([finite.abs().sum(), finite.sum(), (finite != wide).sum()])
    return [list(tensor.shape), *sums.tolist()]


def _agree(ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(math.isclose(one, other, rel_tol=0, abs_tol=tolerance * ours[0]) for one, other in pairs)
