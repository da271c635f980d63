"""Starts this node's ranks on torch's elastic agent. A job of one node is reachable on loopback only."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from phalanx.cli.launch.failure_report import use_run_dir
from phalanx.cli.launch.flags import Flags
from phalanx.cli.launch.nodes import Nodes, count_ranks, find_nodes, is_slurm_task
from phalanx.cli.launch.roles import NodeRoles, ProcessCounts
from phalanx.errors import ConfigError
from phalanx.runtime.cores import usable_cores
from phalanx.runtime.job_signals import UNFINISHED, print_to_stderr
from phalanx.runtime.mpi import MpiTask, current_mpi_task
from phalanx.runtime.open_files import require_open_files
from phalanx.runtime.signals import SignalListener

REFUSED = 2  # the exit code that follows a message about a setting, the data or output_dir


def is_rank() -> bool:
    """Returns whether a launcher started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_one_of_several() -> bool:
    """Returns whether this command may be a rank of a job, under any launcher."""
    return is_rank() or is_slurm_task() or current_mpi_task() is not None


def plan_launch(flags: Flags, what: str, remedy: str, servers: int = 0) -> tuple[int, Nodes]:
    """Returns how many ranks to start, and among which nodes. `what` is refused where it would launch twice."""
    refusal = f"{what} would start a job inside each"
    is_pod = "PET_NNODES" in os.environ and "LOCAL_RANK" not in os.environ  # where Kubeflow's RANK is the node's
    if is_rank() and not is_pod:
        raise ConfigError(f"{refusal} rank of another (RANK and WORLD_SIZE are set); {remedy}")
    step = None
    if task := current_mpi_task():
        if not flags.standalone:
            flags = _under_mpi(flags, task, refusal, remedy)
    elif is_slurm_task():
        from phalanx.distributed.slurm import current_step

        try:
            step = current_step()
        except ConfigError:  # a heterogeneous job, which must give its nodes by flags
            if not (flags.standalone or (flags.nnodes and (flags.master_addr or flags.rdzv_endpoint))):
                raise
        if step and (tasks := max(step.tasks_per_node)) > 1:
            raise ConfigError(
                f"{refusal} of the {tasks} tasks that srun started on one node; {remedy}, or use --ntasks-per-node=1"
            )
    ranks = 0 if servers and flags.nproc == "0" else count_ranks(flags.nproc)
    return ranks, find_nodes(flags, step)


def _under_mpi(flags: Flags, task: MpiTask, refusal: str, remedy: str) -> Flags:
    """Fills in the flags that were not typed from MPI's variables. Each task launches its node's ranks."""
    has_address = flags.master_addr or flags.rdzv_endpoint
    if flags.nnodes and has_address:
        return flags
    if task.local_rank or (task.local_size or 1) > 1:
        raise ConfigError(f"{refusal} of the tasks that mpirun started on one node; {remedy}, or start one a node")
    flags = flags.with_defaults(nnodes=str(task.size), node_rank=task.rank, rdzv_id=task.job)
    return flags if has_address else flags.with_defaults(master_addr=task.address, master_port=task.port)


def rank_environment(ranks: int, nodes: int = 1, *, is_job: bool = False) -> dict[str, str]:
    """Returns the environment variables that the launcher sets for its ranks."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // max(ranks, 1))),
        # glibc otherwise returns each large tensor to the kernel, and every step pays its page faults again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
        # Its cache of small blocks keeps the gaps between freed tensors, which then cannot be joined and reused.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    }
    if is_job:  # sequences differ in length, and oneDNN keeps 0.6 MB for each of its last 1,024 shapes
        defaults["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "64"
    interface = "lo0" if sys.platform == "darwin" else "lo"
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset if nodes > 1 else unset | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def launch(
    work: Sequence[str] | NodeRoles, ranks: int, nodes: Nodes, flags: Flags, *, servers: int = 0, is_job: bool = False
) -> int:
    """Runs `python *work` on each rank, again after a failure if `flags` allow, and returns the exit code.

    `is_job` says that the ranks are those of `phalanx train`, which give the reason for a refusal or a stop themselves.
    """
    require_open_files((ranks + servers) * nodes.count)
    use_run_dir(flags.run_dir)
    received: list[signal.Signals] = []
    with contextlib.closing(SignalListener(received.append, lambda: received.append(signal.SIGKILL))):
        # These import torch, so a signal must be caught by now.
        from phalanx.cli.launch.agent import LaunchSpec, run_attempt
        from phalanx.cli.launch.exit_reports import JobEnded
        from phalanx.cli.launch.rendezvous import Rendezvous

        os.environ.update(rank_environment(ranks, nodes.count, is_job=is_job))
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # the listener passes the others on to the ranks
        spec = LaunchSpec(work, flags.max_restarts or 0, is_job, received)
        try:
            rendezvous = Rendezvous(nodes, ProcessCounts(ranks, servers), received)
            attempt = rendezvous.join()
            while True:
                code, failed, will_repeat = run_attempt(spec, attempt, rendezvous.reports)
                if not failed or received or attempt.restarts == spec.max_restarts:
                    break
                if will_repeat:
                    print_to_stderr("this failure would only repeat, so the job is not restarted")
                    break
                print_to_stderr(f"restart {attempt.restarts + 1} of {spec.max_restarts}")
                attempt = rendezvous.rejoin(code)
            if is_job and code == REFUSED and attempt.node_rank != 0:
                print_to_stderr(f"the job was refused; see the output of the first node, {attempt.hostnames[0]}")
            rendezvous.leave(code, is_orderly=code == 0 or (code == UNFINISHED and not is_job))
            return code
        except JobEnded as end:
            print_to_stderr(str(end))
            return UNFINISHED if is_job and received and end.code == 128 + received[0] else end.code
