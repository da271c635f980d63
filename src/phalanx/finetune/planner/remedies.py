"""What would make a job fit that does not. Each remedy changes one thing, and is planned like the job itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError, UsageError
from phalanx.finetune.config import JobConfig, LoraConfig
from phalanx.finetune.planner.candidate import KEYS, Layout
from phalanx.finetune.planner.estimate import Estimate, Estimator
from phalanx.finetune.planner.hardware import PER_HOST, Cluster, in_units, rounded_up
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.finetune.planner.search import Search

_MOST_DEVICES = 4096
_SHORTEST = 64  # tokens


def find_remedies(
    estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any], job_on: Callable[[int], JobConfig]
) -> Iterator[str]:
    """`job_on` gives the job for a number of ranks, since another system's file makes the batch grow with them."""
    meta_model = estimator.meta_model
    job, length = meta_model.job, meta_model.length

    def fitting(**changes: Any) -> Estimate | None:
        given: dict[str, Any] = {"estimator": estimator, "cluster": cluster, "pins": pins, "length": length, **changes}
        with suppress(ConfigError, UsageError):
            found = Search(**given).leanest()
            return found if found.fits(given["cluster"]) else None
        return None

    def of(other: JobConfig) -> Estimator:
        return Estimator(MetaModel(other, meta_model.source, has_bf16=cluster.device.has_bf16), cluster.device)

    def fitting_on(ranks: int) -> Estimate | None:
        other = job
        with suppress(ConfigError):  # a file that is bound to its ranks says so when it is opened
            other = job_on(ranks)
        return fitting(cluster=_grown(cluster, ranks), estimator=estimator if other == job else of(other))

    if found := fitting(cluster=replace(cluster, memory=2**62)):
        yield f"{rounded_up(cluster.memory_for(found.total))} of memory a {'device' if cluster.host_memory else 'rank'}"
    if ranks := _first(fitting_on, cluster.ranks, 2, _MOST_DEVICES):
        grown, hosts = _grown(cluster, ranks), ""
        if grown.host_memory and grown.per_host != cluster.per_host:
            hosts = f", {grown.per_host} a host with {rounded_up(grown.host_memory)}"
        yield f"{ranks} {'devices' if cluster.host_memory else 'ranks'} of {in_units(cluster.memory)}{hosts}"
    if cluster.host_memory and (found := fitting(cluster=replace(cluster, host_memory=2**62))):
        yield f"{rounded_up(found.host * cluster.per_host)} of memory a host, for offload"
    if shorter := _first(lambda n: fitting(length=n), length, 0.5, _SHORTEST):
        yield f"data.max_length={shorter}"
    if not (job.lora or job.from_scratch):
        with suppress(ConfigError):
            if fitting(estimator=of(job.model_copy(update={"lora": LoraConfig()}))):
                yield "LoRA, with lora.rank=16"
    if not job.engine.zero.offload_dir:
        engine = job.engine.model_copy(update={"zero": job.engine.zero.model_copy(update={"offload_dir": "FOLDER"})})
        if found := fitting(estimator=of(job.model_copy(update={"engine": engine}))):
            size = in_units(found.disk * cluster.per_host)
            yield f"offload to {size} of disk a host, once engine.zero.offload_dir names a folder"
    if pins and fitting(pins={}):
        named = ", ".join(f"engine.{key}" for key, field in zip(KEYS, Layout._fields, strict=True) if field in pins)
        yield f"leaving {named} to the plan"


def _first(fits: Callable[[int], object], start: int, factor: float, limit: int) -> int | None:
    """The first that fits on the way from `start` to `limit`."""
    steps = [
        step for power in range(1, 24) if min(start, limit) <= (step := int(start * factor**power)) <= max(start, limit)
    ]
    steps = [step for step in steps if step != start]
    return next((step for step in steps if fits(step)), None) if steps and fits(steps[-1]) else None


def _grown(cluster: Cluster, ranks: int) -> Cluster:
    """Each further device brings as much of a host's memory as the others have."""
    per_host = cluster.per_host if cluster.ranks > cluster.per_host else max(min(ranks, PER_HOST), cluster.per_host)
    host = cluster.host_memory and cluster.host_memory * per_host // cluster.per_host
    return replace(cluster, ranks=ranks, per_host=per_host, host_memory=host)
