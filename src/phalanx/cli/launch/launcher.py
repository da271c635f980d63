"""Starts this host's ranks on torch's elastic agent. A job of one host is reachable on loopback only."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from phalanx.cli.launch.failure_report import use_run_dir
from phalanx.cli.launch.flags import Flags
from phalanx.cli.launch.nodes import Nodes, count_ranks, find_hosts, is_slurm_task, usable_cores
from phalanx.cli.launch.roles import Cast
from phalanx.errors import ConfigError
from phalanx.runtime.job_signals import UNFINISHED, tell
from phalanx.runtime.mpi import MpiTask, current_mpi_task
from phalanx.runtime.open_files import require_open_files
from phalanx.runtime.signals import SignalListener

REFUSED = 2  # the exit code that follows a message about a setting, the data or output_dir


def is_rank() -> bool:
    """Whether a launcher started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_one_of_several() -> bool:
    """Whether this command may be a rank of a job, under any launcher."""
    return is_rank() or is_slurm_task() or current_mpi_task() is not None


def place_launch(flags: Flags, what: str, remedy: str, servers: int = 0) -> tuple[int, Nodes]:
    """The number of ranks to start, and among which hosts. `what` is refused where it would be a second launch."""
    refusal = f"{what} would start a job inside each"
    is_pod = "PET_NNODES" in os.environ and "LOCAL_RANK" not in os.environ  # where Kubeflow's RANK is the node's
    if is_rank() and not is_pod:
        raise ConfigError(f"{refusal} rank of another (RANK and WORLD_SIZE are set); {remedy}")
    step = None
    if task := current_mpi_task():
        flags = flags if flags.standalone else _under_mpi(flags, task, refusal, remedy)
    elif is_slurm_task():
        from phalanx.distributed.slurm import current_step

        try:
            step = current_step()
        except ConfigError:  # a heterogeneous job, which must give its hosts by flags
            if not (flags.standalone or (flags.nnodes and (flags.master_addr or flags.rdzv_endpoint))):
                raise
        if step and (tasks := max(step.tasks_by_host)) > 1:
            raise ConfigError(
                f"{refusal} of the {tasks} tasks that srun started on one host; {remedy}, or use --ntasks-per-node=1"
            )
    return 0 if servers and flags.nproc == "0" else count_ranks(flags.nproc), find_hosts(flags, step)


def _under_mpi(flags: Flags, task: MpiTask, refusal: str, remedy: str) -> Flags:
    """Each task launches its node's ranks. A flag outranks what MPI says."""
    has_address = flags.master_addr or flags.rdzv_endpoint
    if flags.nnodes and has_address:
        return flags
    if task.local_rank or (task.local_size or 1) > 1:
        raise ConfigError(f"{refusal} of the tasks that mpirun started on one node; {remedy}, or start one a node")
    flags = flags.with_defaults(nnodes=str(task.size), node_rank=task.rank, rdzv_id=task.job)
    return flags if has_address else flags.with_defaults(master_addr=task.address, master_port=task.port)


def rank_environment(ranks: int, hosts: int = 1, *, is_job: bool = False) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // max(ranks, 1))),
        # glibc otherwise returns each large tensor to the kernel, and every step pays its page faults again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
        # Its cache of small blocks keeps the slivers between freed tensors, which then cannot be joined and reused.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    }
    if is_job:  # rows differ in length, and oneDNN keeps 0.6 MB for each of its last 1,024 shapes
        defaults["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "64"
    interface = "lo0" if sys.platform == "darwin" else "lo"
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset if hosts > 1 else unset | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def launch(
    work: Sequence[str] | Cast, ranks: int, hosts: Nodes, flags: Flags, *, servers: int = 0, is_job: bool = False
) -> int:
    """Runs `python *work` on each rank, again after a failure if `flags` allow, and returns the exit code.

    `is_job` says that the ranks are those of `phalanx train`, which give the reason for a refusal or a stop themselves.
    """
    require_open_files((ranks + servers) * hosts.count)
    use_run_dir(flags.run_dir)
    received: list[signal.Signals] = []
    with contextlib.closing(SignalListener(received.append, lambda: received.append(signal.SIGKILL))):
        from phalanx.cli.launch.agent import LaunchSpec, run_attempt
        from phalanx.cli.launch.rendezvous import Ended, Rendezvous

        os.environ.update(rank_environment(ranks, hosts.count, is_job=is_job))
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # the listener passes the others on to the ranks
        task = LaunchSpec(work, flags.max_restarts or 0, is_job)
        try:
            rendezvous = Rendezvous(hosts, received, (ranks, servers))
            while True:
                code, failed, will_repeat = run_attempt(task, rendezvous, received)
                if not failed or received or rendezvous.restarts == task.max_restarts:
                    break
                if will_repeat:
                    tell("this failure would only repeat, so the job is not restarted")
                    break
                tell(f"restart {rendezvous.restarts + 1} of {task.max_restarts}")
                rendezvous.regroup(code)
            if is_job and code == REFUSED and rendezvous.number != 0:
                tell(f"the job was refused; see the output of the first host, {rendezvous.names[0]}")
            rendezvous.part(code, is_orderly=code == 0 or (code == UNFINISHED and not is_job))
            return code
        except Ended as end:
            tell(str(end))
            return UNFINISHED if is_job and received and end.code == 128 + received[0] else end.code
