"""Plans for the devices that a job has: chooses the layout of `engine: auto`, and refuses what cannot fit.

Invariant: a refusal rests on model state alone, which the engine is sure to allocate, against all the memory there is.
Rank 0 decides, and every rank takes its word.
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
from phalanx.finetune.host_memory import free_memory, memory_limit
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.previous_run import earlier_history
from phalanx.finetune.planner.candidate import Layout, find_pins
from phalanx.finetune.planner.dry_run import UnplannableError
from phalanx.finetune.planner.estimate import RUNTIME, Estimator
from phalanx.finetune.planner.formatting import caveats, name
from phalanx.finetune.planner.hardware import CARDS, Cluster, cpu, find_gpu, in_units
from phalanx.finetune.planner.meta_model import MetaModel, find_config
from phalanx.finetune.planner.remedies import find_remedies
from phalanx.finetune.planner.search import Search
from phalanx.runtime.device import has_fast_bf16, pick_device


class _Seat(NamedTuple):
    """What one rank has."""

    host: str
    host_total: int
    host_free: int
    card: str | None  # which one
    card_name: str
    card_total: int
    card_free: int
    has_bf16: bool
    threads: int


def fit_job(
    job: JobConfig,
    team: JobGroup,
    job_on: Callable[[int], JobConfig],
    *,
    is_auto: bool,
    pinned: Collection[str],
    must_fit: bool,
) -> JobConfig:
    """The job with its layout. `job_on` gives it for another number of ranks. Collective."""
    with team.opening(job):
        ours = team.together("measuring the devices", partial(_measure, job, team._world.local_rank))
        seats = [_Seat(*seat) for seat in team.exchange(ours, "the devices")]
        pins = find_pins(job.engine, pinned) if is_auto else None
        chosen = team.from_main("planning", partial(_decide, job, seats, pins, must_fit, team, job_on))
    return job.model_copy(update={"engine": Layout(*chosen).applied_to(job.engine)}) if is_auto and chosen else job


def _measure(job: JobConfig, local_rank: int) -> _Seat:
    device = pick_device(job.engine.device, local_rank)
    card: tuple[str | None, str, int, int] = None, "", 0, 0
    if device.type == "cuda":
        facts, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        card = str(facts.uuid), facts.name, total, free
    return _Seat(node_identity(), memory_limit(), free_memory(), *card, has_fast_bf16(device), torch.get_num_threads())


def _decide(
    job: JobConfig,
    seats: list[_Seat],
    pins: Mapping[str, Any] | None,
    must_fit: bool,
    team: JobGroup,
    job_on: Callable[[int], JobConfig],
) -> Layout | None:
    output = OutputFolder(job.output_dir)
    earlier = None if pins is None else _earlier_layout(output, job.engine, pins, len(seats))
    if must_fit and os.path.lexists(output.model):  # nothing will be loaded
        return earlier
    if not (must_fit or pins is not None) or not (source := find_config(job.model)):
        return None
    cluster = _cluster(seats)
    try:
        estimator = Estimator(MetaModel(job, source, has_bf16=cluster.device.has_bf16), cluster.device)
    except ConfigError:  # the job names this fault in its turn
        return None
    chosen = None if pins is None else _choose(estimator, cluster, pins, earlier, team)
    if must_fit:
        _require_room(estimator, cluster, seats, chosen or Layout.of(job.engine), pins, job_on)
    return chosen


def _choose(
    estimator: Estimator, cluster: Cluster, pins: Mapping[str, Any], earlier: Layout | None, team: JobGroup
) -> Layout | None:
    """A job that resumes keeps its layout, and so its bits, unless the ranks have changed or it no longer fits."""
    length = estimator.meta_model.length
    if earlier:
        kept = Search(estimator, cluster, earlier._asdict(), length)
        with suppress(ConfigError, UsageError):
            if (estimate := kept.leanest()).fits(cluster):
                team.say(f"engine: auto keeps the layout of the last run: {name(estimate, cluster.ranks)}")
                return earlier
    search = Search(estimator, cluster, pins, length)
    try:
        estimate = next(iter(search.ranked()), None) or search.leanest()
    except UnplannableError as error:
        team.say(f"warning: {error}; the job takes the engine's defaults")
        return None
    figures = f"an estimated {in_units(estimate.total)} a rank and {estimate.seconds:.2g} s a step"
    team.say(f"engine: auto chose {name(estimate, cluster.ranks)}; {figures}")
    for caveat in caveats(estimator.meta_model, None):
        team.say(caveat)
    if not estimate.fits(cluster):
        team.say(
            f"warning: this is the leanest layout, and may not fit in the {in_units(cluster.memory)} that are free"
        )
    return estimate.layout


def _earlier_layout(output: OutputFolder, engine: Config, pins: Mapping[str, Any], ranks: int) -> Layout | None:
    """That of the finished model, or of the newest checkpoint if it had these ranks."""
    if (history := earlier_history(output)) is None:
        return None
    finished = os.path.lexists(output.model)
    with suppress(Error):  # the job names each in its turn
        layout = Layout.of(Config.from_mapping(history.resolved["engine"]))
        layout.applied_to(engine)  # which raises if it offloads to a folder that the job no longer names
        return layout if (finished or history.ranks == ranks) and layout == layout._replace(**pins) else None
    return None


def _cluster(seats: list[_Seat]) -> Cluster:
    """As if every rank had what is free to the poorest."""
    on_host, on_gpu = Counter(seat.host for seat in seats), Counter(seat.card for seat in seats)
    has_bf16, per_host = all(seat.has_bf16 for seat in seats), math.gcd(*on_host.values())
    of_host = min(seat.host_free // on_host[seat.host] for seat in seats)
    if not all(seat.card for seat in seats):
        return Cluster(cpu(seats[0].threads, has_bf16=has_bf16), len(seats), of_host + RUNTIME, per_host, None)
    device = replace(find_gpu(seats[0].card_name) or CARDS[0], has_bf16=has_bf16)
    return Cluster(device, len(seats), min(s.card_free // on_gpu[s.card] for s in seats), per_host, of_host * per_host)


def _require_room(
    estimator: Estimator,
    cluster: Cluster,
    seats: list[_Seat],
    layout: Layout,
    pins: Mapping[str, Any] | None,
    job_on: Callable[[int], JobConfig],
) -> None:
    try:
        needs = estimator.certain(layout, len(seats))
    except (ConfigError, UsageError):  # the engine refuses this layout in its turn
        return
    used: Counter[tuple[str, int]] = Counter()
    for seat, (on_device, on_host) in zip(seats, needs, strict=False):
        used[f"host {seat.host}", seat.host_total] += on_host + on_device * (not seat.card)
        used[f"card {seat.card}", seat.card_total] += on_device * bool(seat.card)
    for (place, total), need in used.items():
        if need > total:
            raise ConfigError(
                f"this job cannot fit: its weights, gradients and optimizer alone take {in_units(need)} on a "
                f"{place.partition(' ')[0]} that has {in_units(total)}{_advice(estimator, cluster, pins, job_on)}"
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
            planned = "a layout from `phalanx plan` and " * (pins is None)
            return f"; by estimate it would fit with {planned}any one of: {'; '.join(remedies)}"
    return ""
