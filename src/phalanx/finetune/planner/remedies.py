"""Finds what would make a job fit. Each remedy changes one thing, and is planned like the job itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError, UsageError
from phalanx.finetune.config import JobConfig, LoraConfig
from phalanx.finetune.planner.candidate import KEYS, Layout
from phalanx.finetune.planner.estimate import Estimate, Estimator
from phalanx.finetune.planner.hardware import DEVICES_PER_NODE, Cluster, in_units, rounded_up
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.finetune.planner.search import Search

_MOST_DEVICES = 4096
_SHORTEST = 64  # tokens
_STATE_FORMS = ("fp32", "bf16", "int8")


def find_remedies(
    estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any], job_on: Callable[[int], JobConfig]
) -> Iterator[str]:
    """Yields each remedy. `job_on` gives the job for a number of ranks, with which its batch size may grow."""
    meta_model = estimator.meta_model
    job, length = meta_model.job, meta_model.length

    def fitting(**changes: Any) -> Estimate | None:
        given: dict[str, Any] = {"estimator": estimator, "cluster": cluster, "pins": pins, "length": length, **changes}
        with suppress(ConfigError, UsageError):
            found = Search(**given).leanest()
            return found if found.fits(given["cluster"]) else None
        return None

    def estimator_for(other: JobConfig) -> Estimator:
        return Estimator(MetaModel(other, meta_model.source, has_bf16=cluster.device.has_bf16), cluster.device)

    def fitting_on(ranks: int) -> Estimate | None:
        other = job
        with suppress(ConfigError):  # a file that is bound to its ranks says so when it is opened
            other = job_on(ranks)
        return fitting(cluster=_grown(cluster, ranks), estimator=estimator if other == job else estimator_for(other))

    if found := fitting(cluster=replace(cluster, memory=2**62)):
        yield f"{rounded_up(cluster.memory_for(found.total))} of memory a {'device' if cluster.host_memory else 'rank'}"
    if ranks := _first(fitting_on, cluster.ranks, 2, _MOST_DEVICES):
        grown, nodes = _grown(cluster, ranks), ""
        if grown.host_memory and grown.per_node != cluster.per_node:
            nodes = f", {grown.per_node} a node with {rounded_up(grown.host_memory)}"
        yield f"{ranks} {'devices' if cluster.host_memory else 'ranks'} of {in_units(cluster.memory)}{nodes}"
    if cluster.host_memory and (found := fitting(cluster=replace(cluster, host_memory=2**62))):
        yield f"{rounded_up(found.host * cluster.per_node)} of memory a node, for offload"
    if shorter := _first(lambda n: fitting(length=n), length, 0.5, _SHORTEST):
        yield f"data.max_length={shorter}"
    for alternatives in _leaner_jobs(job):
        for words, other in alternatives:
            with suppress(ConfigError):
                if fitting(estimator=estimator_for(other)):
                    yield words
                    break
    if not job.engine.zero.offload_dir:
        engine = job.engine.model_copy(update={"zero": job.engine.zero.model_copy(update={"offload_dir": "FOLDER"})})
        if found := fitting(estimator=estimator_for(job.model_copy(update={"engine": engine}))):
            size = in_units(found.disk * cluster.per_node)
            yield f"offload to {size} of disk a node, once engine.zero.offload_dir names a folder"
    if pins and fitting(pins={}):
        named = ", ".join(f"engine.{key}" for key, field in zip(KEYS, Layout._fields, strict=True) if field in pins)
        yield f"leaving {named} to the plan"


def _leaner_jobs(job: JobConfig) -> Iterator[list[tuple[str, JobConfig]]]:
    """Yields each way to hold less model state, as a list of alternatives from the mildest."""

    def changed(base: JobConfig, **keys: str) -> JobConfig:
        return base.model_copy(update={"engine": base.engine.model_copy(update=keys)})

    if job.optimizer.name in ("adam", "adamw"):
        forms = _STATE_FORMS[_STATE_FORMS.index(job.engine.optimizer_state) + 1 :]
        yield [(f"engine.optimizer_state={form}", changed(job, optimizer_state=form)) for form in forms]
    if job.lora and job.engine.quantize == "none":
        yield [("QLoRA, with engine.quantize=nf4", changed(job, quantize="nf4"))]
    elif not (job.lora or job.from_scratch):
        adapted = job.model_copy(update={"lora": LoraConfig()})
        yield [
            ("LoRA, with lora.rank=16", adapted),
            ("QLoRA, with lora.rank=16 engine.quantize=nf4", changed(adapted, quantize="nf4")),
        ]


def _first(fits: Callable[[int], object], start: int, factor: float, limit: int) -> int | None:
    """Returns the first value that fits, in steps of `factor` from `start` to `limit`."""
    steps = [int(start * factor**power) for power in range(1, 24)]
    steps = [step for step in steps if step != start and min(start, limit) <= step <= max(start, limit)]
    return next((step for step in steps if fits(step)), None) if steps and fits(steps[-1]) else None


def _grown(cluster: Cluster, ranks: int) -> Cluster:
    """Returns the cluster with more ranks. Each new device brings as much host memory as the others have."""
    per_node = (
        cluster.per_node if cluster.ranks > cluster.per_node else max(min(ranks, DEVICES_PER_NODE), cluster.per_node)
    )
    host = cluster.host_memory and cluster.host_memory * per_node // cluster.per_node
    return replace(cluster, ranks=ranks, per_node=per_node, host_memory=host)
