"""Which ranks a host starts: workers, and perhaps parameter servers. Workers are a job's first ranks."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from phalanx.errors import ConfigError
from phalanx.record.folders import SERVERS

_SERVER = (sys.executable, "-P", "-m", "phalanx.ps.server")


class Role(NamedTuple):
    rank: int
    command: Sequence[str]
    variables: Mapping[str, str | None]  # None removes one


class Cast(NamedTuple):
    roles: Sequence[Role]
    size: int
    host: int
    has_own_servers: bool = False  # which meet the workers in the launcher's store


class Crew(NamedTuple):
    """A host's processes as the agent starts them, which is all with the same arguments."""

    arguments: Sequence[str]  # Python's
    ranks: Sequence[int]  # by local rank
    size: int
    host: int
    has_own_servers: bool = False


def crew_for(work: Sequence[str] | Cast, offers: Sequence[Sequence[int]], host: int) -> Crew:
    """`work` is Python's arguments, or each process's command. `offers` has each host's --nproc and --servers."""
    if not isinstance(work, Cast):
        if not any(servers for _, servers in offers):
            counts = [count for count, _ in offers]
            return Crew(work, range(sum(counts[:host]), sum(counts[: host + 1])), sum(counts), host)
        work = cast_servers(work, offers, host)
    roles = json.dumps([(role.command, role.variables) for role in work.roles])
    arguments = ("-I", "-S", str(Path(__file__).with_name("exec_role.py")), roles)
    return Crew(arguments, [role.rank for role in work.roles], work.size, work.host, work.has_own_servers)


def cast_servers(arguments: Sequence[str], offers: Sequence[Sequence[int]], host: int) -> Cast:
    """Servers go to the hosts without workers, or else to all."""
    counts, (servers, *others) = [count for count, _ in offers], sorted({servers for _, servers in offers})
    if others:
        raise ConfigError(
            f"--servers counts the whole job's, so all hosts must give one number: {servers} or {others[0]}"
        )
    if not (workers := sum(counts)):
        raise ConfigError("the job has no worker, since every host has --nproc 0")
    spare = [number for number, count in enumerate(counts) if not count]
    if len(spare) > servers:
        raise ConfigError(f"{len(spare)} hosts have --nproc 0, so --servers should be {len(spare)} or more")
    homes, first = spare or range(len(counts)), sum(counts[:host])
    commands = dict.fromkeys(range(first, first + counts[host]), (sys.executable, "-u", *arguments))
    commands |= {workers + server: _SERVER for server in range(servers) if homes[server % len(homes)] == host}
    sizes = {"WORLD_SIZE": workers, "ROLE_WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": counts[host], SERVERS: servers}
    roles = [
        Role(rank, command, {name: str(value) for name, value in (sizes | {"RANK": rank, "ROLE_RANK": rank}).items()})
        for rank, command in commands.items()
    ]
    return Cast(roles, workers + servers, host, has_own_servers=True)
