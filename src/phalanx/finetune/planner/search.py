"""Searches the layouts that the engine accepts, and skips those that a neighbour shows to be no better.

Within one mesh and one way to shard, a larger micro-batch is taken while it fits and pays, and work is recomputed or
offloaded only if memory limits the micro-batch. A pipeline gets a micro-batch for each rank, if the batch allows. A
context group grows only while memory is short or ranks have no sequence.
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

_MAX_PIPELINE_SIZE = 32
# Beyond this many blocks times ranks, a pipeline takes seconds to partition. It is then tried only if even stages
# would come within a factor of the best time so far, and only at a few sizes.
_QUICK_TO_PARTITION = 128
_PROMISING_FACTOR = 1.1
_MAX_SLOW_SIZES = 2
_SHARDING_NODES = (1, 4, 16)  # nodes that hold one copy of the state between them, where that is not all
_RECOMPUTATIONS = (False, "keep_matmuls", "keep_attention", True)  # from the fastest
_LEAST_TOKENS = 2048  # of a sequence, for each rank of a context group
_LEAST_HIDDEN_STATES = 4  # that any block holds for its backward
_LEAST_WORKING_SET = 8  # and during it, with their gradients
_GAIN = 0.99  # a larger micro-batch must take no more than this share of the time
_SECONDS = attrgetter("seconds")


class Search:
    """The layouts of one job on one cluster. `pins` are the fields of a `Layout` that the user has fixed."""

    def __init__(self, estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any], length: int) -> None:
        self._estimator, self._cluster, self._pins, self._length = estimator, cluster, pins, length
        self._refusals: list[Exception] = []

    def ranked(self) -> list[Estimate]:
        """Returns the fastest layout of each kind that fits, best first."""
        meshes = [mesh for tensor_size in self._tensor_sizes() for mesh in self._meshes(tensor_size)]
        found: list[Estimate] = []
        for mesh in sorted((mesh for mesh in meshes if mesh.pipeline == 1), key=attrgetter("context")):
            if self._is_worth_trying(mesh, found):
                found += self._search_mesh(mesh)
        best_cases = {mesh: self._best_case_seconds(mesh) for mesh in meshes if mesh.pipeline > 1}
        slow_sizes: set[int] = set()
        for mesh in sorted(best_cases, key=best_cases.__getitem__):
            is_promising = best_cases[mesh] < _PROMISING_FACTOR * min(map(_SECONDS, found), default=inf)
            is_quick = len(self._estimator.meta_model.blocks) * mesh.pipeline <= _QUICK_TO_PARTITION
            if is_quick or (is_promising and len(slow_sizes | {mesh.pipeline}) <= _MAX_SLOW_SIZES):
                if not is_quick:
                    slow_sizes.add(mesh.pipeline)
                found += self._search_mesh(mesh)
        if not found and (leanest := self.leanest()).fits(self._cluster):
            found.append(leanest)
        return sorted(found, key=lambda each: (each.seconds, each.total))

    def leanest(self) -> Estimate:
        """Returns the layout with the least device memory that fits in host memory. Raises if the pins allow none."""
        found = []
        for tensor_size in self._tensor_sizes():
            meshes = self._meshes(tensor_size)
            meshes = [mesh for mesh in meshes if mesh.pipeline == min(each.pipeline for each in meshes)]
            for mesh in (mesh for mesh in meshes if mesh.context == max(each.context for each in meshes)):
                layouts = list(self._shardings(mesh))
                most = max((layout.stage for layout in layouts), default=0)
                for layout in (each for each in layouts if each.stage == most or self._copies(each) == 1):
                    with self._noting_refusals():
                        savers = self._activation_savers(layout)
                        savers = [each for each in savers if each.recomputes == savers[-1].recomputes][-2:]
                        found += [self._estimate(self._with_least_batch(each)) for each in savers]
        if not found:
            raise next(iter(self._refusals), ConfigError(f"the overrides allow no layout on {self._ranks} devices"))
        return min(found, key=lambda each: (not self._cluster.holds(0, each.host), each.total, each.host))

    @property
    def _ranks(self) -> int:
        return self._cluster.ranks

    def _options(self, field: str, options: Sequence[Any]) -> list[Any]:
        return [self._pins[field]] if field in self._pins else list(options)

    def _tensor_sizes(self) -> list[int]:
        per_node, on_one_node = self._cluster.per_node, self._ranks <= self._cluster.per_node
        tensor_sizes = self._options("tensor", [n for n in _divisors(self._ranks) if per_node % n == 0])
        if not on_one_node and per_node % tensor_sizes[0]:
            raise ConfigError(f"tensor.size: groups of {tensor_sizes[0]} would span nodes of {per_node} devices")
        return tensor_sizes

    def _copies(self, layout: Layout) -> int:
        return layout.data_size(self._ranks) * layout.context

    def _meshes(self, tensor_size: int) -> list[Layout]:
        """Returns the meshes with this tensor size. Unless pins say so, a pipeline has no expert or context axis."""
        data, meshes = self._pins.get("data", "auto"), []
        for context in self._context_sizes(tensor_size):
            for pipeline_size in self._pipeline_sizes(tensor_size, context):
                if pipeline_size == 1 or context == 1 or self._pins.keys() & {"pipeline", "context"}:
                    mesh = Layout(data, tensor_size, pipeline=pipeline_size, context=context)
                    meshes += [mesh._replace(expert=size) for size in self._expert_sizes(mesh)]
        return meshes

    def _context_sizes(self, tensor_size: int) -> list[int]:
        data = self._pins.get("data", "auto")
        room = self._ranks // (tensor_size * self._pins.get("pipeline", 1) * (1 if data == "auto" else data))
        sizes = [n for n in _divisors(room)[1:] if self._length >= n * _LEAST_TOKENS]
        return self._options("context", [1, *(sizes if sizes and self._estimator.meta_model.can_be_cut else [])])

    def _expert_sizes(self, mesh: Layout) -> list[int]:
        """Returns 1, and the largest sizes that the engine accepts on one node and on all."""
        data = mesh.data_size(self._ranks) // self._pins.get("replicas", 1)
        if "expert" in self._pins or (mesh.pipeline > 1 and "pipeline" not in self._pins):
            return self._options("expert", [1])
        accepted = [1]
        with suppress(ConfigError):  # a larger size would be refused too
            for size in _divisors(data)[1:]:
                self._estimator.meta_model.experts(size, mesh.tensor)
                accepted.append(size)
        on_a_node = [n for n in accepted if n * mesh.context * mesh.tensor <= self._cluster.per_node]
        return sorted({1, *on_a_node[-1:], accepted[-1]})

    def _is_worth_trying(self, mesh: Layout, found: list[Estimate]) -> bool:
        """A larger context group may gain if it gives idle ranks work, or saves recomputation."""
        if mesh.context == 1 or not found or "context" in self._pins:
            return True
        if self._estimator.meta_model.job.batch_size < 2 * mesh.data_size(self._ranks):
            return True
        smaller = [each for each in found if each.layout.context < mesh.context] or found
        best = min(smaller, key=_SECONDS)
        has_gained = best.layout.context == max(each.layout.context for each in smaller)
        is_short_of_memory = bool(best.layout.recomputes) and best.micro_batch_size == 1
        return has_gained and is_short_of_memory and best.layout.tensor == mesh.tensor

    def _pipeline_sizes(self, tensor_size: int, context: int) -> list[int]:
        """Returns the pipeline sizes that leave no rank idle, unless the pins do."""
        data = self._pins.get("data", "auto")
        room = self._ranks // (tensor_size * context * (1 if data == "auto" else data))
        largest = min(len(self._estimator.meta_model.blocks), _MAX_PIPELINE_SIZE)
        pipeline_sizes = self._options("pipeline", [n for n in _divisors(room) if n <= largest])
        if "pipeline" in self._pins and "tensor" not in self._pins and tensor_size > 1 and room % pipeline_sizes[0]:
            return []
        if room < max(pipeline_sizes, default=1):
            self._refusals.append(ConfigError(f"the overrides ask for more than the {self._ranks} devices"))
        return [pipeline_size for pipeline_size in pipeline_sizes if pipeline_size <= room]

    def _shardings(self, mesh: Layout) -> Iterator[Layout]:
        """Yields the ways to shard and offload the model state on this mesh, those without offload first."""
        cluster, pins = self._cluster, self._pins
        data, pipeline_size = mesh.data_size(self._ranks), mesh.pipeline
        places = ["cpu"] if cluster.device.is_gpu else []
        if self._estimator.meta_model.job.engine.zero.offload_dir:
            places.append("disk")
        groups = [nodes * cluster.per_node // mesh.sharing for nodes in _SHARDING_NODES if pipeline_size == 1]
        for optimizer, parameters, schedule, stage, replicas in product(
            self._options("offload_optimizer", ["none", *places]),
            self._options("offload_params", ["none", *places]),
            self._options("schedule", ["1f1b", "zbv"] if pipeline_size > 1 else ["auto"]),
            self._options("stage", range(4)),
            self._options("replicas", [1, *(data // size for size in groups if 1 < size < data and data % size == 0)]),
        ):
            if data % replicas:
                self._refusals.append(ConfigError(f"zero.replicas: {replicas} does not divide the {data} data ranks"))
                continue
            if data // replicas % mesh.expert:
                self._refusals.append(
                    ConfigError(f"expert.size: {mesh.expert} does not divide the {data // replicas} data ranks")
                )
                continue
            if parameters != "none" and stage != 3:
                continue
            # One copy has nothing to shard, and a pipeline all-gathers and reduces once at any stage.
            if self._copies(mesh) == 1:
                stages: Sequence[int] = (0,)
            elif pipeline_size > 1:
                stages = (0, 1)
            else:
                stages = range(4) if optimizer == "none" else (2, 3)
            usual = {
                "stage": stage in stages or parameters != "none" or pins.get("replicas", 1) > 1,
                "replicas": replicas == 1 or (stage == 3 and optimizer == "none"),
                "offload_optimizer": optimizer == "none" or pipeline_size == 1 or "pipeline" in pins,
                "offload_params": parameters == "none" or (parameters == optimizer and pipeline_size == 1),
            }
            if all(is_usual or field in pins for field, is_usual in usual.items()):
                yield mesh._replace(schedule=schedule, stage=stage, replicas=replicas)._replace(
                    offload_optimizer=optimizer, offload_params=parameters
                )

    def _activation_savers(self, layout: Layout) -> list[Layout]:
        """Returns the layout with each way to save activation memory, from the cheapest."""
        splits = [False]
        with suppress(ConfigError):
            if self._estimator.meta_model.tensor(layout.tensor, True).blocks:
                splits.append(True)
        splits = self._options("sequence_parallel", splits)
        ways = product(self._options("recomputes", _RECOMPUTATIONS), splits)
        offloads = self._pins.get("offloads_activations", False)
        # Selective recomputation is tried only with the last way to split, to keep the dry runs few.
        tried = (way for way in ways if isinstance(way[0], bool) or way[1] == splits[-1])
        savers = [layout._replace(recomputes=a, sequence_parallel=b, offloads_activations=offloads) for a, b in tried]
        if self._cluster.device.is_gpu and "offloads_activations" not in self._pins:
            last = savers[-1]._replace(offloads_activations=True)
            savers += [last._replace(recomputes=each) for each in self._options("recomputes", _RECOMPUTATIONS[-2:])]
        return savers

    def _search_mesh(self, mesh: Layout) -> list[Estimate]:
        """Returns a mesh's best layouts. One that offloads more must be faster than all that offload less."""
        kept: list[Estimate] = []
        for _, layouts in groupby(self._shardings(mesh), attrgetter("offload_optimizer", "offload_params")):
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
        """Whether an even share of the model state fits. The fullest rank of a pipeline holds at least that."""
        [state] = self._estimator.states(self._without_pipeline(layout), self._ranks, 1)
        return self._cluster.holds(state.lasting // layout.pipeline, state.host // 2 // layout.pipeline)

    def _activations_may_fit(self, layout: Layout) -> bool:
        """Whether the least that one sequence can take fits. It spares the dry runs of very long ones."""
        model = self._estimator.meta_model
        blocks = model.trained_blocks // layout.pipeline
        kept = blocks * (1 if layout.recomputes in (True, "keep_attention") else _LEAST_HIDDEN_STATES)
        hidden = self._length * model.base.get_input_embeddings().weight.shape[-1] * 2  # bytes, in 16 bits
        whole = 2 if layout.sequence_parallel else 4  # of a block's working set, which a tensor group does not divide
        working = whole + (_LEAST_WORKING_SET - whole) / layout.tensor
        least = working if layout.offloads_activations else max(working, kept / layout.tensor)
        return least * hidden / layout.context <= self._cluster.usable

    def _best_case_seconds(self, mesh: Layout) -> float:
        """Returns the rough step time of this mesh's first layout that may fit, or infinity."""
        with self._noting_refusals():
            for layout in (each for each in self._shardings(mesh) if self._state_may_fit(each)):
                if seconds := next(filter(None, map(self._rough_seconds, self._activation_savers(layout))), None):
                    return seconds
        return inf

    def _rough_seconds(self, layout: Layout) -> float | None:
        """Returns a pipeline's step time if its stages were even, or None if it cannot fit."""
        if not self._activations_may_fit(layout):
            return None
        pipeline_size = layout.pipeline
        whole = self._estimate(self._with_least_batch(self._without_pipeline(layout)))
        state = whole.memory["parameters"] + whole.memory["gradients"] + whole.memory["optimizer"]
        activations = (
            min(whole.micro_batches, pipeline_size) * whole.memory["activations"]
        )  # a micro-batch for each stage
        if (state + activations) / pipeline_size >= self._cluster.memory:
            return None
        return whole.seconds / pipeline_size * (1 + (pipeline_size - 1) / whole.micro_batches)

    def _with_least_batch(self, layout: Layout) -> Layout:
        return layout._replace(micro_batch_size=self._pins.get("micro_batch_size", 1))

    def _without_pipeline(self, layout: Layout) -> Layout:
        return layout._replace(data=layout.data_size(self._ranks), pipeline=1, schedule="auto")

    def _tuned(self, layout: Layout) -> Estimate | None:
        """Returns the layout with its fastest micro-batch size and activation savings, or None if none fits."""
        share = self._estimator.local_batch_size(layout, self._ranks)
        halves = sorted({-(-share // 2**power) for power in range(share.bit_length() + 1)})
        sizes = self._options("micro_batch_size", [n for n in halves if n == 1 or -(-share // n) >= layout.pipeline])
        found: list[Estimate] = []
        for saver in self._activation_savers(layout):
            if found and (layout.pipeline > 1 or saver.offloads_activations or len(sizes) < 2):
                break
            if found and saver.recomputes not in (found[0].layout.recomputes, True):  # it would allow little more
                continue
            if not self._activations_may_fit(saver) or (layout.pipeline > 1 and not self._rough_seconds(saver)):
                continue
            fitting, is_memory_bound = self._grow_micro_batch(
                saver, [n for n in sizes if not found or n > found[-1].micro_batch_size]
            )
            found += fitting
            if not is_memory_bound:
                break
        return min(found, key=_SECONDS, default=None)

    def _grow_micro_batch(self, layout: Layout, sizes: list[int]) -> tuple[list[Estimate], bool]:
        """Tries growing micro-batch sizes. Returns the layouts that fit, and whether memory set the limit."""
        tried: list[Estimate] = []
        for size in sizes:
            last = self._estimate(layout._replace(micro_batch_size=size))
            tried.append(last)
            if not last.fits(self._cluster) or (len(tried) > 1 and last.seconds > _GAIN * tried[-2].seconds):
                break
        # Without accumulation gradients take less, so the whole share may fit, or pay, where a part does not.
        is_near = size != sizes[-1] and last.memory["activations"] * sizes[-1] / size / 2 < self._cluster.usable
        if is_near and layout.pipeline == 1:
            tried.append(self._estimate(layout._replace(micro_batch_size=sizes[-1])))
        found = [each for each in tried if each.fits(self._cluster)]
        return found, not last.fits(self._cluster) and tried[-1] not in found

    def _estimate(self, layout: Layout) -> Estimate:
        is_whole = layout.pipeline == 1 and layout.micro_batch_size == self._estimator.local_batch_size(
            layout, self._ranks
        )
        layout = layout._replace(micro_batch_size=None) if is_whole and "micro_batch_size" not in self._pins else layout
        return self._estimator.estimate(layout, self._cluster, self._length)

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, UsageError) as error:
            self._refusals.append(error)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
