"""Runs a function on the workers of a job that BytePS's variables describe, with real servers and a scheduler."""

import os

import torch.distributed as dist

import phalanx.ps as bps
from phalanx.errors import Error
from phalanx.ps import server
from support.ports import free_port
from support.ranks import run_ranks


def variables(nodes, servers):
    sizes = {"DMLC_NUM_WORKER": nodes, "DMLC_NUM_SERVER": servers, "BYTEPS_FORCE_DISTRIBUTED": 1}
    return {name: str(value) for name, value in sizes.items()} | {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
    }


def run_job(nodes, local_size, servers, function, *args, env=None, on_server=server.serve, may_die=False):
    """The workers' results, then the servers' and the scheduler's. An `Error` is a result if processes `may_die`."""
    env = variables(nodes, servers) | {"BYTEPS_LOCAL_SIZE": str(local_size)} | (env or {})
    parts = nodes * local_size, local_size, on_server, may_die, function, args
    return run_ranks(nodes * local_size + servers + 1, _run_role, *parts, env=env, may_die=may_die)


def on_workers(nodes, local_size, servers, function, *args, **options):
    return run_job(nodes, local_size, servers, function, *args, **options)[: nodes * local_size]


def _run_role(workers, local_size, on_server, may_fail, function, args):
    number = dist.get_rank()
    try:
        if number >= workers:
            server._GRACE_SECONDS = 0.5  # the error that the scheduler returns keeps its store open for the others
            return server.schedule() if number == dist.get_world_size() - 1 else on_server()
        os.environ |= {"DMLC_WORKER_ID": str(number // local_size), "BYTEPS_LOCAL_RANK": str(number % local_size)}
        bps.init()
        try:
            return function(*args)
        finally:
            bps.shutdown()
    except Error as error:
        if not may_fail:
            raise
        return error
