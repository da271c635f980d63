"""Formats a plan as text and as JSON."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from phalanx.config import Config
from phalanx.finetune.planner.estimate import Estimate
from phalanx.finetune.planner.hardware import Cluster, in_units
from phalanx.finetune.planner.meta_model import MetaModel

_SHOWN = 5
_KEPT: dict[object, str] = {"keep_attention": " that keeps attention", "keep_matmuls": " that keeps matmuls"}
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
    weights = sum(p.numel() for p in meta_model.dtypes)
    trained = sum(p.numel() for p in meta_model.dtypes if p.requires_grad)
    trainable = f", of which {trained:,} train" if trained < weights else ""
    if quantized := sum(p.numel() for p in meta_model.codecs):
        trainable += f" and {quantized:,} are quantized"
    nodes = f", {cluster.per_node} a node"
    if cluster.host_memory:
        nodes += f" with {in_units(cluster.host_memory)}"
    return (
        f"{job.model}: {weights:,} weights{trainable}; "
        f"{job.batch_size} sequences of {meta_model.source.task.documents * meta_model.length} tokens a step, "
        f"in {meta_model.precision}\n"
        f"{cluster.ranks} x {in_units(cluster.memory)} ({in_units(cluster.usable)} usable){nodes}, "
        f"at the speeds of {device.name}\n"
        f"A checkpoint takes {in_units(meta_model.checkpoint_bytes)}."
    )


def caveats(meta_model: MetaModel, best: Estimate | None) -> Iterator[str]:
    job = meta_model.job
    if isinstance(job.data.max_length, str):
        yield f"warning: a plan reads no data, and assumes sequences of {meta_model.length} tokens; set data.max_length"
    if meta_model.source.has_images:
        yield "warning: a plan counts the vision tower's weights, but not its activations or its time"
    if best and job.batch_size < best.data:
        yield f"warning: batch_size {job.batch_size} gives data to only that many of the {best.data} data ranks"


def listing(found: Sequence[Estimate], overrides: Sequence[Sequence[str]], ranks: int) -> Iterator[str]:
    yield "Every figure is an estimate, for one rank and one step."
    for number, (each, changes) in enumerate(zip(found[:_SHOWN], overrides, strict=False), 1):
        offloaded = _parts({"in host memory": each.host, "on disk": each.disk})
        yield f"\n{number}. {describe_layout(each, ranks)}"
        yield f"   time     {each.seconds:.3g} s, bubble {each.bubble:.0%}"
        memory = f"   memory   {in_units(each.total)}: {_parts(each.memory, _ALWAYS)}"
        yield f"{memory}; {offloaded}" if offloaded else memory
        yield f"   traffic  {_parts(each.traffic) or 'none'}"
        yield f"   paste    {shlex.join(changes) or 'nothing: the job has this layout'}"
    if len(found) > _SHOWN:
        yield f"\n--json lists all {len(found)} layouts."


def describe_layout(estimate: Estimate, ranks: int) -> str:
    layout, count, size = estimate.layout, estimate.micro_batches, estimate.micro_batch_size
    parts = [f"data {estimate.data} with ZeRO-{layout.stage}"]
    if layout.replicas > 1:
        parts[-1] += f" in {layout.replicas} replicas"
    parts += [f"{axis} {n}" for axis, n in (("expert", layout.expert), ("context", layout.context)) if n > 1]
    if layout.tensor > 1:
        parts.append(f"tensor {layout.tensor}")
        if layout.sequence_parallel:
            parts[-1] += " with sequence parallelism"
    if layout.pipeline > 1:
        parts.append(f"pipeline {layout.pipeline} ({layout.schedule})")
    parts.append(f"{count} {'micro-batches' if count > 1 else 'micro-batch'} of size {size}")
    if layout.recomputes:
        parts.append("activation checkpointing" + _KEPT.get(layout.recomputes, ""))
    for kind, place in (("optimizer", layout.offload_optimizer), ("parameters", layout.offload_params)):
        if place != "none":
            parts.append(f"{kind} on {place}")
    if layout.offloads_activations:
        parts.append("activations offloaded")
    idle = ranks - estimate.data * layout.sharing
    if idle > 0:
        parts.append(f"{idle} idle")
    return ", ".join(parts)


def _parts(sizes: Mapping[str, int], always: Sequence[str] = ()) -> str:
    return ", ".join(f"{kind} {in_units(size)}" for kind, size in sizes.items() if size or kind in always)
