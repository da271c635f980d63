"""Chooses a group's transport and connects it.

Invariant: the choice is a function of facts that all ranks have shared, so they choose, or refuse, alike.
"""

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cache
from typing import Literal

import torch
import torch.distributed as dist

from phalanx.distributed.consistency import first_different, loaded_versions, require_same_versions
from phalanx.distributed.group import Group, cause_of
from phalanx.distributed.journal import Journal
from phalanx.distributed.store_scope import StoreScope
from phalanx.distributed.transports.base import Transport
from phalanx.distributed.transports.fake import FakeTransport
from phalanx.distributed.transports.shm import ShmTransport, UnavailableError, shm_identity
from phalanx.distributed.transports.single_rank import SingleRankTransport
from phalanx.distributed.transports.torch_backends import GlooTransport, NcclTransport
from phalanx.distributed.transports.two_level import NodeGrid, TwoLevelTransport
from phalanx.distributed.world import World, node_identity
from phalanx.errors import ClusterError, ConfigError, warn
from phalanx.record import recorder
from phalanx.record.watchdog import BACKEND_SECONDS
from phalanx.runtime import native
from phalanx.runtime.device import HOST, gpu_identity


@dataclass(frozen=True)
class _Facts:
    """What one rank asks for, and what it has."""

    request: str
    host: str
    shm: str | None
    gpu: str | None
    has_nccl: bool
    built: bool


def connect(
    world: World,
    ranks: Sequence[int],
    *,
    name: str,
    device: torch.device,
    transport: Literal["auto", "torch", "shm"],
    timeout: float,
    host: bool = False,
    roomy: bool = False,
    watched: bool = False,
) -> Group:
    """Connects a group of `ranks`, in rising order. Every rank of the world calls it; an outsider gets a group of one.

    A `watched` group leaves its timeout to the watchdog, which knows whether other ranks are making progress.
    """
    ranks = sorted(ranks)
    if len(set(ranks)) < len(ranks) or not all(0 <= rank < world.size for rank in ranks):
        raise ValueError(f"{ranks} is not a set of ranks in a world of {world.size}")
    device = torch.empty(0, device="cpu" if host else device).device  # with its index
    if transport == "shm" and device.type != "cpu":
        raise ConfigError(f"transport: shm is for CPU ranks, and the device is {device.type}; use auto or torch")
    link: Transport = SingleRankTransport()
    label = name
    if world.fake:
        link = FakeTransport(ranks.index(world.rank), len(ranks)) if world.rank in ranks else link
    elif len(ranks) > 1:
        try:
            scope = StoreScope("groups", timeout).next()
            label, patience = f"{name}#{scope.name.rpartition('/')[2]}", BACKEND_SECONDS if watched else timeout
            with recorder.timed(2 * timeout + 10):  # after the store's own limit, which names who did not come
                link = _choose(scope, world, ranks, device, transport, host, roomy, patience)
        except (ClusterError, RuntimeError) as error:
            message = f"rank {world.rank} could not connect group '{name}': {cause_of(error)}"
            raise ClusterError(message).like(error) from error
    group = Group(link, Journal(label, ranks if link.size > 1 else [world.rank]), device, timeout, is_watched=watched)
    if group.transport_name == "torch":  # NCCL makes its communicator in the first operation
        group.all_reduce(torch.zeros(1, device=device), what="the first contact").wait()
    return group


def _choose(
    scope: StoreScope,
    world: World,
    ranks: list[int],
    device: torch.device,
    wish: str,
    host: bool,
    roomy: bool,
    patience: float,
) -> Transport:
    everyone = _share_facts(scope, world, f"transport {wish} on {device.type} for ranks {ranks}", device)
    members = [everyone[rank] for rank in ranks]
    hosts = len({member.host for member in members})
    if wish == "shm" and hosts > 1:
        raise ConfigError(f"transport: shm needs all ranks on one node, and they are on {hosts}; use auto or torch")

    if device.type == "cuda" and not _why_not_nccl(members):
        with torch.cuda.device(device):
            group = dist.new_group(ranks, timedelta(seconds=patience), "nccl")
        return NcclTransport(group, device) if world.rank in ranks else SingleRankTransport()
    if device.type == "cuda" and world.rank == 0:  # It speaks for all groups, so it names the cause in the whole job.
        _warn_of_gloo(_why_not_nccl(everyone))
    if world.rank not in ranks:
        return SingleRankTransport()

    speaks = world.rank == ranks[0] and not host
    if device.type == "cpu" and not all(member.built for member in members):
        if not host:
            native.report_missing(quietly=not speaks)
    elif device.type == "cpu" and wish in ("auto", "shm"):
        homes = [(member.host, member.shm) for member in members]
        have_shm = all(member.shm is not None for member in members)
        try:
            if have_shm and len(set(homes)) == 1:
                return ShmTransport(scope, ranks, world.rank, patience, small=host, roomy=roomy)
            if have_shm and hosts > 1 and (grid := NodeGrid.of(homes)):
                return _in_two_levels(scope, grid, ranks, world.rank, patience, small=host, roomy=roomy)
            if speaks and wish == "shm":
                warn("transport: shm needs Linux ranks that share /dev/shm and their process ids; using torch instead")
        except UnavailableError as error:
            if speaks:
                warn(f"{error}; using the slower torch transport. In a container, raise --shm-size")
    return GlooTransport(scope.store, ranks.index(world.rank), len(ranks), device, patience)


def _why_not_nccl(ranks: list[_Facts]) -> str | None:
    """Returns what keeps these CUDA ranks from using NCCL, and the way forward."""
    first_on_gpu: dict[str | None, int] = {}
    for rank, facts in enumerate(ranks):
        if not facts.has_nccl:
            return f"rank {rank}'s torch was built without NCCL. Install a CUDA build of torch for Linux"
        if (first := first_on_gpu.setdefault(facts.gpu, rank)) != rank:
            return (
                f"ranks {first} and {rank} share a GPU, which NCCL refuses. Start one rank for each GPU (--nproc gpu), "
                "and check that neither CUDA_VISIBLE_DEVICES nor `device: cuda:N` puts them on the same one"
            )
    return None


@cache  # once in a process, however many groups fall back
def _warn_of_gloo(cause: str) -> None:
    warn(f"GPU collectives fall back to Gloo, which copies through the CPU and is much slower than NCCL: {cause}")


def _in_two_levels(
    scope: StoreScope, grid: NodeGrid, ranks: list[int], rank: int, patience: float, *, small: bool, roomy: bool
) -> Transport:
    home, lane = grid.place(ranks.index(rank))
    neighbours = [other for index, other in enumerate(ranks) if grid.place(index)[0] == home]
    with ExitStack() as on_failure:
        fault = None
        try:
            inside = ShmTransport(scope, neighbours, rank, patience, small=small, roomy=roomy)
            on_failure.callback(inside.close)
        except UnavailableError as error:
            fault = str(error)
        if fault := next(filter(None, scope.share("shared memory", fault, ranks)), None):  # on any node
            raise UnavailableError(fault)
        across = GlooTransport(scope.child(f"lane {lane}").store, home, grid.nodes, HOST, patience)
        on_failure.callback(across.close)
        everyone = GlooTransport(scope.store, ranks.index(rank), len(ranks), HOST, patience)
        on_failure.pop_all()
    return TwoLevelTransport(grid, inside, across, everyone)


def _share_facts(scope: StoreScope, world: World, request: str, device: torch.device) -> list[_Facts]:
    ours = _Facts(
        request=request,
        host=node_identity(),
        shm=shm_identity(),
        gpu=gpu_identity(device),
        has_nccl=dist.is_nccl_available(),
        built=native.extension is not None,
    )
    answers = scope.share("facts", [loaded_versions(), socket.gethostname(), asdict(ours)], range(world.size))
    versions, host_names, all_facts = zip(*answers, strict=True)
    require_same_versions(versions, host_names)  # first, since another release may have other facts
    everyone = [_Facts(**facts) for facts in all_facts]
    if odd := first_different([facts.request for facts in everyone]):
        raise ConfigError(f"rank 0 asks for {everyone[0].request}, but rank {odd} for {everyone[odd].request}")
    return everyone
