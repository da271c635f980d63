"""Goes through the layouts that the engine accepts, and passes over those that a neighbour shows to be no better.

Within one mesh and one way to shard, a larger micro-batch is taken while it fits and pays, and work is recomputed or
moved only if memory holds the micro-batch back. A pipeline gets a micro-batch for each rank, if there are the rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, product
from math import inf
from operator import attrgetter
from typing import Any

from phalanx.errors import ConfigError, UsageError
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.estimate import Estimate, Estimator
from phalanx.finetune.planner.hardware import Cluster

_DEEPEST = 32  # ranks of a pipeline
_QUICK_CUT = 128  # blocks times ranks. A larger pipeline takes seconds to cut, so it must first show promise:
_WITHIN, _DEPTHS = 1.1, 2  # even stages would be this near the best time so far, and it is of the first few sizes
_SHARDING_HOSTS = (1, 4, 16)  # hosts that hold one copy of the state between them, where that is not all
_GAIN = 0.99  # a larger micro-batch must take no more than this share of the time
_SECONDS = attrgetter("seconds")


class Search:
    def __init__(self, estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any], length: int) -> None:
        self._estimator, self._cluster, self._pins, self._length = estimator, cluster, pins, length
        self._refusals: list[Exception] = []

    def ranked(self) -> list[Estimate]:
        """The fastest of each kind that fits, best first."""
        meshes = [(width, depth) for width in self._widths() for depth in self._depths(width)]
        found = [each for width, depth in meshes if depth == 1 for each in self._of_mesh(width, 1)]
        promises = {mesh: self._promise(*mesh) for mesh in meshes if mesh[1] > 1}
        cut: set[int] = set()
        for width, depth in sorted(promises, key=promises.__getitem__):
            promise, best = promises[width, depth], min(map(_SECONDS, found), default=inf)
            is_quick = len(self._estimator.meta_model.blocks) * depth <= _QUICK_CUT
            if is_quick or (promise < _WITHIN * best and len(cut | {depth}) <= _DEPTHS):
                cut |= set() if is_quick else {depth}
                found += self._of_mesh(width, depth)
        if not found and (leanest := self.leanest()).fits(self._cluster):
            found.append(leanest)
        return sorted(found, key=lambda each: (each.seconds, each.total))

    def leanest(self) -> Estimate:
        """The least on a device that leaves the host within its memory. Raises if the pins allow no layout."""
        found = []
        for width in self._widths():
            for depth in self._depths(width)[:1]:
                layouts = list(self._shardings(width, depth))
                most = max((layout.stage for layout in layouts), default=0)
                for layout in (each for each in layouts if each.stage == most or each.data_size(self._ranks) == 1):
                    with self._noting_refusals():
                        savers = self._savers(layout)[-2:]
                        found += [self._estimate(each._replace(rows=self._pins.get("rows", 1))) for each in savers]
        if not found:
            raise next(iter(self._refusals), ConfigError(f"the overrides allow no layout on {self._ranks} devices"))
        return min(found, key=lambda each: (not self._cluster.holds(0, each.host), each.total, each.host))

    @property
    def _ranks(self) -> int:
        return self._cluster.ranks

    def _options(self, field: str, options: Sequence[Any]) -> list[Any]:
        return [self._pins[field]] if field in self._pins else list(options)

    def _widths(self) -> list[int]:
        per_host, on_one = self._cluster.per_host, self._ranks <= self._cluster.per_host
        widths = self._options("tensor", [n for n in _divisors(self._ranks) if per_host % n == 0])
        if not on_one and per_host % widths[0]:
            raise ConfigError(f"tensor.size: groups of {widths[0]} would span hosts of {per_host} devices")
        return widths

    def _depths(self, width: int) -> list[int]:
        """Those that leave no rank idle, unless the pins do."""
        data = self._pins.get("data", "auto")
        room = self._ranks // (width * (1 if data == "auto" else data))
        deepest = min(len(self._estimator.meta_model.blocks), _DEEPEST)
        depths = self._options("pipeline", [n for n in _divisors(room) if n <= deepest])
        if "pipeline" in self._pins and "tensor" not in self._pins and width > 1 and room % depths[0]:
            return []
        if room < max(depths, default=1):
            self._refusals.append(ConfigError(f"the overrides ask for more than the {self._ranks} devices"))
        return [depth for depth in depths if depth <= room]

    def _shardings(self, width: int, depth: int) -> Iterator[Layout]:
        """Without offload first."""
        cluster, pins = self._cluster, self._pins
        mesh = Layout(pins.get("data", "auto"), width, pipeline=depth)
        data = mesh.data_size(self._ranks)
        places = ["cpu"] * cluster.device.is_gpu + ["disk"] * bool(
            self._estimator.meta_model.job.engine.zero.offload_dir
        )
        groups = [hosts * cluster.per_host // width for hosts in _SHARDING_HOSTS if depth == 1]
        for optimizer, parameters, schedule, stage, replicas in product(
            self._options("offload_optimizer", ["none", *places]),
            self._options("offload_params", ["none", *places]),
            self._options("schedule", ["1f1b", "zbv"] if depth > 1 else ["auto"]),
            self._options("stage", range(4)),
            self._options("replicas", [1, *(data // size for size in groups if 1 < size < data and data % size == 0)]),
        ):
            if data % replicas:
                self._refusals.append(ConfigError(f"zero.replicas: {replicas} does not divide the {data} data ranks"))
                continue
            if parameters != "none" and stage != 3:
                continue
            # One data rank has nothing to shard, and a pipeline gathers and reduces once at any stage.
            stages = (0,) if data == 1 else (0, 1) if depth > 1 else range(4) if optimizer == "none" else (2, 3)
            usual = {
                "stage": stage in stages or parameters != "none" or pins.get("replicas", 1) > 1,
                "replicas": replicas == 1 or (stage == 3 and optimizer == "none"),
                "offload_optimizer": optimizer == "none" or depth == 1 or "pipeline" in pins,
                "offload_params": parameters == "none" or (parameters == optimizer and depth == 1),
            }
            if all(is_usual or field in pins for field, is_usual in usual.items()):
                yield mesh._replace(schedule=schedule, stage=stage, replicas=replicas)._replace(
                    offload_optimizer=optimizer, offload_params=parameters
                )

    def _savers(self, layout: Layout) -> list[Layout]:
        """The ways to keep less for backward, from the cheapest."""
        splits = [False]
        with suppress(ConfigError):
            splits += [True] * bool(self._estimator.meta_model.tensor(layout.tensor, True).blocks)
        ways = product(self._options("recomputes", [False, True]), self._options("sequence_parallel", splits))
        offloads = self._pins.get("offloads_activations", False)
        savers = [layout._replace(recomputes=a, sequence_parallel=b, offloads_activations=offloads) for a, b in ways]
        if self._cluster.device.is_gpu and "offloads_activations" not in self._pins:
            savers.append(savers[-1]._replace(offloads_activations=True))
        return savers

    def _of_mesh(self, width: int, depth: int) -> list[Estimate]:
        """A layout that offloads more must be faster than all that offload less."""
        kept: list[Estimate] = []
        for _, layouts in groupby(self._shardings(width, depth), attrgetter("offload_optimizer", "offload_params")):
            if any(not each.layout.recomputes and each.micro_batches == 1 for each in kept):
                break
            best: dict[Layout, Estimate] = {}
            for layout in layouts:
                with self._noting_refusals():
                    if self._state_may_fit(layout) and (found := self._tuned(layout)):
                        kind = layout._replace(replicas=1)
                        best[kind] = min(best.get(kind, found), found, key=_SECONDS)
            bar = min(map(_SECONDS, kept), default=inf)
            kept += [each for each in best.values() if each.seconds < bar]
        return kept

    def _state_may_fit(self, layout: Layout) -> bool:
        """No rank of a pipeline can hold less than an even share."""
        [state] = self._estimator.states(self._uncut(layout), self._ranks, 1)
        return self._cluster.holds(state.lasting // layout.pipeline, state.host // 2 // layout.pipeline)

    def _promise(self, width: int, depth: int) -> float:
        with self._noting_refusals():
            for layout in (each for each in self._shardings(width, depth) if self._state_may_fit(each)):
                if seconds := next(filter(None, map(self._roughly, self._savers(layout))), None):
                    return seconds
        return inf

    def _roughly(self, layout: Layout) -> float | None:
        """A pipeline's seconds if its stages were even, unless it cannot fit. Each holds a micro-batch a stage."""
        whole, depth = self._estimate(self._uncut(layout)._replace(rows=self._pins.get("rows", 1))), layout.pipeline
        activations = whole.memory["activations"]
        held = (
            whole.total
            - whole.memory["buffers"]
            - whole.memory["runtime"]
            - activations
            + min(whole.micro_batches, depth) * activations
        ) / depth
        return whole.seconds / depth * (1 + (depth - 1) / whole.micro_batches) if held < self._cluster.memory else None

    def _uncut(self, layout: Layout) -> Layout:
        return layout._replace(data=layout.data_size(self._ranks), pipeline=1, schedule="auto")

    def _tuned(self, layout: Layout) -> Estimate | None:
        share = self._estimator.share(layout, self._ranks)
        halves = sorted({-(-share // 2**power) for power in range(share.bit_length() + 1)})
        ladder = self._options("rows", [n for n in halves if n == 1 or -(-share // n) >= layout.pipeline])
        found: list[Estimate] = []
        for saver in self._savers(layout):
            if found and (layout.pipeline > 1 or saver.offloads_activations or not ladder[1:]):
                break
            if layout.pipeline > 1 and not self._roughly(saver):
                continue
            climbed, is_held_back = self._climb(saver, [n for n in ladder if not found or n > found[-1].rows])
            found += climbed
            if not is_held_back:
                break
        return min(found, key=_SECONDS, default=None)

    def _climb(self, layout: Layout, ladder: list[int]) -> tuple[list[Estimate], bool]:
        """The layouts that fit, and whether memory stopped the climb."""
        tried: list[Estimate] = []
        for rows in ladder:
            tried.append(last := self._estimate(layout._replace(rows=rows)))
            if not last.fits(self._cluster) or (tried[1:] and last.seconds > _GAIN * tried[-2].seconds):
                break
        # Without accumulation gradients take less, so the whole share may fit, or pay, where a part does not.
        is_near = rows != ladder[-1] and last.memory["activations"] * ladder[-1] / rows / 2 < self._cluster.usable
        if is_near and layout.pipeline == 1:
            tried.append(self._estimate(layout._replace(rows=ladder[-1])))
        found = [each for each in tried if each.fits(self._cluster)]
        return found, not last.fits(self._cluster) and tried[-1] not in found

    def _estimate(self, layout: Layout) -> Estimate:
        is_whole = layout.pipeline == 1 and layout.rows == self._estimator.share(layout, self._ranks)
        layout = layout._replace(rows=None) if is_whole and "rows" not in self._pins else layout
        return self._estimator.estimate(layout, self._cluster, self._length)

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, UsageError) as error:
            self._refusals.append(error)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
