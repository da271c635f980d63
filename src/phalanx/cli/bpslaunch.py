"""Replaces BytePS's launcher, which each node runs once for each role."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from phalanx.cli.launch.flags import Flags
from phalanx.cli.launch.launcher import launch
from phalanx.cli.launch.nodes import Nodes
from phalanx.cli.launch.roles import NodeRoles, ProcessRole
from phalanx.errors import ConfigError

# The launcher sets these for a job of one node, and they would mislead a worker of a larger one.
_SINGLE_NODE_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_USE_AGENT_STORE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)


def bpslaunch(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[COMMAND]...", help="The shell command of a worker.")
    ] = None,
) -> None:
    """Start a worker, server or scheduler of a job that BytePS's variables describe."""
    role = os.environ.get("DMLC_ROLE", "").strip().lower()
    if role == "worker":
        raise typer.Exit(_start_workers(command or ()))
    if role not in ("server", "scheduler"):
        raise ConfigError(f"DMLC_ROLE should be worker, server or scheduler, not {role!r}")
    from phalanx.ps.server import schedule, serve

    (serve if role == "server" else schedule)()


def _start_workers(words: Sequence[str]) -> int:
    if not words:
        raise ConfigError("a worker needs a command, as in: phalanx bpslaunch python train.py")
    from phalanx.ps.environment import PsCluster, PsSettings, workers_to_start
    from phalanx.ps.rank_info import report_exit

    PsSettings.read()
    cluster, count = PsCluster.read(), workers_to_start()
    if count > 1 and os.environ.get("BYTEPS_GLOBAL_RANK"):
        raise ConfigError(f"BYTEPS_GLOBAL_RANK would give this node's {count} workers one rank; unset it")
    node, inherited = cluster.node_rank(), {}
    if cluster.is_distributed:
        cluster.endpoint()
        inherited = {name: os.environ.get(name) for name in _SINGLE_NODE_VARIABLES}
    roles = []
    for local_rank in range(count):
        variables = inherited | {"BYTEPS_LOCAL_RANK": str(local_rank), "BYTEPS_LOCAL_SIZE": str(count)}
        roles.append(ProcessRole(cluster.rank_and_size(local_rank, count)[0], variables))
    work = NodeRoles(("/bin/sh", "-c", " ".join(words)), roles, cluster.nodes * count + cluster.servers, node)
    code = launch(work, count, Nodes(), Flags())
    if code and cluster.is_distributed:
        report_exit(cluster, f"the workers with DMLC_WORKER_ID={node} ended with code {code}")
    return code
