"""A plan as text and as JSON."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from phalanx.config import Config
from phalanx.finetune.planner.estimate import Estimate
from phalanx.finetune.planner.hardware import Cluster, in_units
from phalanx.finetune.planner.meta_model import MetaModel

_SHOWN = 5
_ALWAYS = ("parameters", "gradients", "optimizer", "activations")  # shown even where the peak holds none


def as_json(estimate: Estimate, engine: Config, overrides: Sequence[str]) -> dict[str, Any]:
    return {
        "engine": estimate.layout.applied_to(engine).model_dump(mode="json"),
        "memory_bytes": estimate.total,
        "step_seconds": estimate.seconds,
        "memory": estimate.memory,
        "host_bytes": estimate.host,
        "disk_bytes": estimate.disk,
        "traffic_bytes": estimate.traffic,
        "bubble": estimate.bubble,
        "data_ranks": estimate.data,
        "micro_batches": estimate.micro_batches,
        "overrides": list(overrides),
    }


def heading(meta_model: MetaModel, cluster: Cluster) -> str:
    job, device = meta_model.job, cluster.device
    weights, trained = (
        sum(p.numel() for p in meta_model.dtypes if p.requires_grad or every) for every in (True, False)
    )
    hosts = f", {cluster.per_host} a host"
    if cluster.host_memory:
        hosts += f" with {in_units(cluster.host_memory)}"
    return (
        f"{job.model}: {weights:,} weights{f', of which {trained:,} train' * (trained < weights)}; "
        f"{job.batch_size} rows of {meta_model.length} tokens a step, in {meta_model.precision}\n"
        f"{cluster.ranks} x {in_units(cluster.memory)} ({in_units(cluster.usable)} usable){hosts}, "
        f"at the speeds of {device.name}"
    )


def caveats(meta_model: MetaModel, best: Estimate | None) -> Iterator[str]:
    job = meta_model.job
    if isinstance(job.data.max_length, str):
        yield f"warning: a plan reads no data, and takes rows to have {meta_model.length} tokens; set data.max_length"
    if best and job.batch_size < best.data:
        yield f"warning: batch_size {job.batch_size} gives rows to only that many of the {best.data} data ranks"


def listing(found: Sequence[Estimate], overrides: Sequence[Sequence[str]], ranks: int) -> Iterator[str]:
    yield "Every figure is an estimate, for one rank and one step."
    for number, (each, changes) in enumerate(zip(found[:_SHOWN], overrides, strict=False), 1):
        away = _parts({"on the host": each.host, "on disk": each.disk})
        yield f"\n{number}. {name(each, ranks)}"
        yield f"   time     {each.seconds:.3g} s, bubble {each.bubble:.0%}"
        yield f"   memory   {in_units(each.total)}: {_parts(each.memory, _ALWAYS)}" + f"; {away}" * bool(away)
        yield f"   traffic  {_parts(each.traffic) or 'none'}"
        yield f"   paste    {shlex.join(changes) or 'nothing: the job has this layout'}"
    if found[_SHOWN:]:
        yield f"\n--json lists all {len(found)} layouts."


def name(estimate: Estimate, ranks: int) -> str:
    layout, count, rows = estimate.layout, estimate.micro_batches, estimate.rows
    idle = ranks - estimate.data * layout.tensor * layout.pipeline
    parts = [
        f"data {estimate.data} with ZeRO-{layout.stage}" + f" in {layout.replicas} replicas" * (layout.replicas > 1),
        (f"tensor {layout.tensor}" + " with the sequence split" * layout.sequence_parallel) * (layout.tensor > 1),
        f"pipeline {layout.pipeline} ({layout.schedule})" * (layout.pipeline > 1),
        f"{count} micro-batch{'es' * (count > 1)} of {rows} row{'s' * (rows > 1)}",
        "recomputed" * layout.recomputes,
        f"optimizer on {layout.offload_optimizer}" * (layout.offload_optimizer != "none"),
        f"parameters on {layout.offload_params}" * (layout.offload_params != "none"),
        "activations offloaded" * layout.offloads_activations,
        f"{idle} idle" * (idle > 0),
    ]
    return ", ".join(filter(None, parts))


def _parts(sizes: Mapping[str, int], always: Sequence[str] = ()) -> str:
    return ", ".join(f"{kind} {in_units(size)}" for kind, size in sizes.items() if size or kind in always)
