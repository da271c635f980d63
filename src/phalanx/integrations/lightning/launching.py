"""Joins the ranks of a script that no launcher started, and that Lightning has started again for each device."""

import os

from lightning.fabric.plugins.environments import ClusterEnvironment

from phalanx.distributed import World, join_world


def join_lightnings_ranks(environment: ClusterEnvironment, local_size: int, timeout: float) -> World:
    """Joins the processes that Lightning has started, or that a cluster environment describes."""
    if environment.world_size() == 1:
        return World(0, 1, 0, 1)
    os.environ.update(LOCAL_RANK=str(environment.local_rank()), LOCAL_WORLD_SIZE=str(local_size))
    variables = {
        "RANK": str(environment.global_rank()),
        "WORLD_SIZE": str(environment.world_size()),
        "MASTER_ADDR": environment.main_address,
        "MASTER_PORT": str(environment.main_port),
    }
    added = variables.keys() - os.environ.keys()
    os.environ.update(variables)
    try:
        return join_world(timeout)
    finally:
        for name in added:  # or a program that the script starts later would take itself for a rank
            del os.environ[name]
