"""Decides which processes a node starts: workers, and perhaps parameter servers. Workers are a job's first ranks."""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from phalanx.errors import ConfigError
from phalanx.record.folders import SERVERS

_SERVER_COMMAND = (sys.executable, "-P", "-m", "phalanx.ps.server")


class ProcessCounts(NamedTuple):
    """What one node's launcher was asked for."""

    workers: int  # on this node: --nproc
    servers: int  # in the whole job: --servers


class ProcessRole(NamedTuple):
    rank: int
    variables: Mapping[str, str | None]  # None removes one
    command: Sequence[str] | None = None  # if it is not the workers'


class NodeRoles(NamedTuple):
    command: Sequence[str]  # the workers'
    roles: Sequence[ProcessRole]  # by local rank
    world_size: int  # with the servers
    node_rank: int
    has_own_servers: bool = False  # whether there are servers that find the workers through the launcher's store


def assign_roles(arguments: Sequence[str], counts: Sequence[ProcessCounts], node_rank: int) -> NodeRoles:
    """Returns one node's processes, given all nodes' counts. Workers run `python *arguments`."""
    command = (sys.executable, "-u", *arguments)
    workers = [node.workers for node in counts]
    worker_ranks = range(sum(workers[:node_rank]), sum(workers[: node_rank + 1]))
    total = sum(workers)
    if not any(node.servers for node in counts):
        return NodeRoles(command, [ProcessRole(rank, {}) for rank in worker_ranks], total, node_rank)

    def variables(rank: int) -> dict[str, str]:
        """The agent counts servers as ranks, but the script must see only the workers."""
        sizes = {"WORLD_SIZE": total, "ROLE_WORLD_SIZE": total, "LOCAL_WORLD_SIZE": len(worker_ranks)}
        numbers = sizes | {SERVERS: len(server_nodes), "RANK": rank, "ROLE_RANK": rank}
        return {name: str(number) for name, number in numbers.items()}

    server_nodes = _place_servers(counts)
    server_ranks = [total + server for server, node in enumerate(server_nodes) if node == node_rank]
    roles = [ProcessRole(rank, variables(rank)) for rank in worker_ranks]
    roles += [ProcessRole(rank, variables(rank), _SERVER_COMMAND) for rank in server_ranks]
    return NodeRoles(command, roles, total + len(server_nodes), node_rank, has_own_servers=True)


def _place_servers(counts: Sequence[ProcessCounts]) -> list[int]:
    """Returns each server's node. Servers go round-robin to the nodes without workers, or else to all nodes."""
    servers, *others = sorted({node.servers for node in counts})
    if others:
        raise ConfigError(
            f"--servers counts the whole job's, so all nodes must give one number: {servers} or {others[0]}"
        )
    spare = [node_rank for node_rank, node in enumerate(counts) if not node.workers]
    if len(spare) == len(counts):
        raise ConfigError("the job has no worker, since every node has --nproc 0")
    if len(spare) > servers:
        raise ConfigError(f"{len(spare)} nodes have --nproc 0, so --servers should be {len(spare)} or more")
    candidates = spare or range(len(counts))
    return [candidates[server % len(candidates)] for server in range(servers)]
