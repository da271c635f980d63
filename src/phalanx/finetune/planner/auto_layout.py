"""Plans for the devices that a job has: chooses the layout of `engine: auto`, and refuses what cannot fit.

Invariant: a refusal rests on model state alone, which the engine is sure to allocate, against all the memory there is.
Rank 0 decides, and sends the result to the others.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from phalanx.config import Config
from phalanx.distributed.world import node_identity
from phalanx.errors import ConfigError, Error, UsageError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.previous_run import earlier_history
from phalanx.finetune.planner.candidate import Layout, find_pins
from phalanx.finetune.planner.dry_run import UnplannableError
from phalanx.finetune.planner.estimate import RUNTIME, Estimator
from phalanx.finetune.planner.formatting import caveats, describe_layout
from phalanx.finetune.planner.hardware import GPUS, Cluster, cpu, find_gpu, in_units
from phalanx.finetune.planner.meta_model import MetaModel, find_config
from phalanx.finetune.planner.remedies import find_remedies
from phalanx.finetune.planner.search import Search
from phalanx.runtime.device import has_fast_bf16, pick_device
from phalanx.runtime.host_memory import free_memory, memory_limit


class _RankResources(NamedTuple):
    """The node, the memory and the device of one rank."""

    node: str
    host_total: int  # bytes
    host_free: int
    gpu: str | None  # its UUID
    gpu_name: str
    gpu_total: int
    gpu_free: int
    has_bf16: bool
    threads: int


def fit_job(
    job: JobConfig,
    group: JobGroup,
    job_on: Callable[[int], JobConfig],
    *,
    is_auto: bool,
    pinned: Collection[str],
    must_fit: bool,
) -> JobConfig:
    """Returns the job with its layout, on all ranks at once. `job_on` gives the job for another number of ranks."""
    with group.startup_timeout(job):
        ours = group.run_on_all("measuring the devices", partial(_measure, job, group.local_rank))
        resources = [_RankResources(*each) for each in group.exchange(ours, "the devices")]
        pins = find_pins(job.engine, pinned) if is_auto else None
        chosen = group.broadcast_result("planning", partial(_decide, job, resources, pins, must_fit, group, job_on))
    return job.model_copy(update={"engine": Layout(*chosen).applied_to(job.engine)}) if is_auto and chosen else job


def _measure(job: JobConfig, local_rank: int) -> _RankResources:
    device = pick_device(job.engine.device, local_rank)
    gpu: tuple[str | None, str, int, int] = None, "", 0, 0
    if device.type == "cuda":
        properties, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        gpu = str(properties.uuid), properties.name, total, free
    return _RankResources(
        node_identity(), memory_limit(), free_memory(), *gpu, has_fast_bf16(device), torch.get_num_threads()
    )


def _decide(
    job: JobConfig,
    resources: list[_RankResources],
    pins: Mapping[str, Any] | None,
    must_fit: bool,
    group: JobGroup,
    job_on: Callable[[int], JobConfig],
) -> Layout | None:
    output = OutputFolder(job.output_dir)
    earlier = None if pins is None else _earlier_layout(output, job.engine, pins, len(resources))
    if must_fit and os.path.lexists(output.model):  # nothing will be loaded
        return earlier
    if not (must_fit or pins is not None) or not (source := find_config(job)):
        return None
    cluster = _cluster(resources)
    try:
        estimator = Estimator(MetaModel(job, source, has_bf16=cluster.device.has_bf16), cluster.device)
    except ConfigError:  # the job reports this later
        return None
    chosen = None if pins is None else _choose(estimator, cluster, pins, earlier, group)
    if must_fit:
        _require_room(estimator, cluster, resources, chosen or Layout.of(job.engine), pins, job_on)
    return chosen


def _choose(
    estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any], earlier: Layout | None, group: JobGroup
) -> Layout | None:
    """Chooses a layout. A job that resumes keeps the `earlier` one while it fits, and so stays bitwise the same."""
    length = estimator.meta_model.length
    if earlier:
        kept = Search(estimator, cluster, earlier._asdict(), length)
        with suppress(ConfigError, UsageError):
            if (estimate := kept.leanest()).fits(cluster):
                group.log(f"engine: auto keeps the layout of the last run: {describe_layout(estimate, cluster.ranks)}")
                return earlier
    search = Search(estimator, cluster, pins, length)
    try:
        # Only a run shows whether a model's sequences can be cut, so that risk is taken only if nothing else fits.
        ranked = sorted(search.ranked(), key=lambda each: each.layout.context > 1)
        estimate = next(iter(ranked), None) or search.leanest()
    except UnplannableError as error:
        group.log(f"warning: {error}; the job takes the engine's defaults")
        return None
    figures = f"an estimated {in_units(estimate.total)} a rank and {estimate.seconds:.2g} s a step"
    group.log(f"engine: auto chose {describe_layout(estimate, cluster.ranks)}; {figures}")
    for caveat in caveats(estimator.meta_model, None):
        group.log(caveat)
    if not estimate.fits(cluster):
        group.log(
            f"warning: this is the leanest layout, and may not fit in the {in_units(cluster.memory)} that are free"
        )
    return estimate.layout


def _earlier_layout(output: OutputFolder, engine: Config, pins: Mapping[str, Any], ranks: int) -> Layout | None:
    """Returns the layout of the finished model, or of the newest checkpoint if it had these ranks."""
    if (history := earlier_history(output)) is None:
        return None
    finished = os.path.lexists(output.model)
    with suppress(Error):  # the job reports these later
        layout = Layout.of(Config.from_mapping(history.resolved["engine"]))
        layout.applied_to(engine)  # which raises if it offloads to a folder that the job no longer names
        return layout if (finished or history.ranks == ranks) and layout == layout._replace(**pins) else None
    return None


def _cluster(resources: list[_RankResources]) -> Cluster:
    """Describes the ranks as a cluster in which each has the free memory of the one with the least."""
    on_node, on_gpu = Counter(each.node for each in resources), Counter(each.gpu for each in resources)
    has_bf16, per_node = all(each.has_bf16 for each in resources), math.gcd(*on_node.values())
    host_share = min(each.host_free // on_node[each.node] for each in resources)
    if not all(each.gpu for each in resources):
        return Cluster(
            cpu(resources[0].threads, has_bf16=has_bf16), len(resources), host_share + RUNTIME, per_node, None
        )
    device = replace(find_gpu(resources[0].gpu_name) or GPUS[0], has_bf16=has_bf16)
    return Cluster(
        device, len(resources), min(s.gpu_free // on_gpu[s.gpu] for s in resources), per_node, host_share * per_node
    )


def _require_room(
    estimator: Estimator,
    cluster: Cluster,
    resources: list[_RankResources],
    layout: Layout,
    pins: Mapping[str, Any] | None,
    job_on: Callable[[int], JobConfig],
) -> None:
    try:
        needs = estimator.lower_bound(layout, len(resources))
    except (ConfigError, UsageError):  # the engine refuses this layout later
        return
    used: Counter[tuple[str, str, int]] = Counter()  # by the kind of memory, whose it is, and its size
    for each, (on_device, on_host) in zip(resources, needs, strict=False):
        node = "node", each.node, each.host_total
        used[node] += on_host
        used[("GPU", each.gpu, each.gpu_total) if each.gpu else node] += on_device
    for (kind, _, total), need in used.items():
        if need > total:
            raise ConfigError(
                f"this job cannot fit: its weights, gradients and optimizer alone take {in_units(need)} on a "
                f"{kind} that has {in_units(total)}{_advice(estimator, cluster, pins, job_on)}"
            )


def _advice(
    estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any] | None, job_on: Callable[[int], JobConfig]
) -> str:
    meta_model = estimator.meta_model
    with suppress(ConfigError, UsageError):
        if pins is None and (found := Search(estimator, cluster, {}, meta_model.length).ranked()):
            overrides = found[0].layout.overrides(meta_model.job.engine, every=False, kept=())
            return f"; by estimate it would fit with {' '.join(overrides)}"
        if remedies := list(find_remedies(estimator, cluster, pins or {}, job_on)):
            planned = "a layout from `phalanx plan` and " if pins is None else ""
            return f"; by estimate it would fit with {planned}any one of: {'; '.join(remedies)}"
    return ""
