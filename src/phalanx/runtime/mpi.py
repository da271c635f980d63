"""What `mpirun` and its relatives tell a process about its job. It imports no torch, and needs no MPI library."""

import os
import zlib
from dataclasses import dataclass

from phalanx.config.sections import int_from_env
from phalanx.errors import ConfigError

PORTS = range(10_000, 29_000)  # below torchrun's defaults, and the range that Linux gives to outgoing connections
_USUAL_PORT = 29500
# The variables of the rank and of the number of ranks.
_PLACES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),  # MVAPICH
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),  # jsrun
    ("PMI_RANK", "PMI_SIZE"),  # MPICH, Intel MPI, Cray's PALS
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
)
_LOCAL_RANKS = (
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_RANK"),
    *("MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID"),
)
_LOCAL_SIZES = (
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    *("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
)
_JOB_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID", "FLUX_JOB_ID")


@dataclass(frozen=True)
class MpiTask:
    """One of several processes that an MPI launcher has started. Not every launcher gives the optional fields."""

    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    job: str | None

    @property
    def name(self) -> str:
        return f"MPI job {self.job}" if self.job else f"an MPI job of {self.size} ranks"

    @property
    def address(self) -> str:
        """The address of the rendezvous. MPI's variables name no node, so several nodes need MASTER_ADDR."""
        given = os.environ.get("MASTER_ADDR")
        may_be_one_node = self.local_size is None and self.local_rank in (None, self.rank)
        if self.local_size == self.size or (may_be_one_node and not given):
            return "127.0.0.1"
        if not given:
            raise ConfigError(
                f"mpirun started {self.size} ranks on several nodes, but there is no MASTER_ADDR; give them the name "
                "of rank 0's node, with `-x MASTER_ADDR=NAME` in Open MPI or `-genv MASTER_ADDR NAME` in MPICH"
            )
        return given

    @property
    def port(self) -> int:
        own = PORTS[zlib.crc32(os.fsencode(self.job)) % len(PORTS)] if self.job else _USUAL_PORT
        return int_from_env("MASTER_PORT") or own


def current_mpi_task() -> MpiTask | None:
    """Returns None unless an MPI launcher has started this command several times."""
    for rank_variable, size_variable in _PLACES:
        if (size := int_from_env(size_variable)) is None:
            continue
        rank = int_from_env(rank_variable)
        # srun sets PMI's variables too. Under mpirun in an allocation, the step is only that of MPI's daemons.
        is_sruns = (rank, size) == (int_from_env("SLURM_PROCID"), int_from_env("SLURM_STEP_NUM_TASKS"))
        if size <= 1 or (is_sruns and size_variable == "PMI_SIZE" and "MPI_LOCALNRANKS" not in os.environ):
            return None
        if rank is None or rank >= size:
            raise ConfigError(
                f"{size_variable} is {size}, but {rank_variable} is {'missing' if rank is None else rank}"
            )
        job = next(filter(None, map(os.environ.get, _JOB_IDS)), None)
        return MpiTask(rank, size, _first_number(_LOCAL_RANKS), _first_number(_LOCAL_SIZES), job)
    return None


def _first_number(variables: tuple[str, ...]) -> int | None:
    return next((number for number in map(int_from_env, variables) if number is not None), None)
