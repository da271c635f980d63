"""Reads what Slurm tells a task about its job.

Invariant: only a step's variables count. A batch script has SLURM_PROCID and SLURM_NTASKS too, and is one process.
"""

import os
import re
import subprocess
import time
from dataclasses import dataclass

from phalanx.config.sections import int_from_env
from phalanx.errors import ConfigError
from phalanx.runtime.mpi import PORTS

_STEPS_APART = 97  # so that the steps of consecutive jobs get different ports
_SQUEUE_SECONDS = 20


@dataclass(frozen=True)
class SlurmStep:
    """One `srun` of several tasks, as one of them sees it."""

    job: int
    number: int
    rank: int
    size: int
    local_rank: int
    node_rank: int
    tasks_per_node: tuple[int, ...]
    first_node: str

    @property
    def name(self) -> str:
        return f"Slurm step {self.job}.{self.number}"

    @property
    def address(self) -> str:
        """The address of the tasks' store."""
        return "127.0.0.1" if len(self.tasks_per_node) == 1 else os.environ.get("MASTER_ADDR") or self.first_node

    @property
    def port(self) -> int:
        return int_from_env("MASTER_PORT") or PORTS[(self.job * _STEPS_APART + self.number) % len(PORTS)]


def current_step() -> SlurmStep | None:
    """Returns None unless srun has started this command several times."""
    size = int_from_env("SLURM_STEP_NUM_TASKS") or 1
    if size == 1 or _is_typed_in_a_shell():
        return None
    numbers = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID")
    needed = (*numbers, "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE")
    if missing := [name for name in needed if not os.environ.get(name, "").strip()]:
        raise ConfigError(f"srun started {size} tasks, but there is no {', '.join(missing)}; pass Slurm's variables on")
    job, number, rank, local_rank, node = (int_from_env(name) or 0 for name in numbers)
    tasks = _parse_tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    if sum(tasks) != size or node >= len(tasks):
        raise ConfigError(
            f"srun started {size} tasks, but SLURM_STEP_TASKS_PER_NODE lists {sum(tasks)} on {len(tasks)} nodes, "
            f"and this is node {node}; for a heterogeneous job, give `phalanx run` its nodes with --nnodes"
        )
    return SlurmStep(job, number, rank, size, local_rank, node, tasks, first_node(os.environ["SLURM_STEP_NODELIST"]))


def first_node(nodes: str) -> str:
    """Returns the first name in a compressed list: `rack2-gpu07` for `rack[2-3]-gpu[07,09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes.strip()).partition(",")[0]


def seconds_left() -> float | None:
    """Returns the time until the job's time limit, if there is one."""
    if end := int_from_env("SLURM_JOB_END_TIME"):
        return end - time.time()
    if not (job := int_from_env("SLURM_JOB_ID")):
        return None
    try:  # older releases, such as 22.05, do not export the time
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %L"]  # an array lists its siblings too
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (left := re.search(rf"^{job} (?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$", answer, re.MULTILINE)):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(left.groups(), (86_400, 3600, 60, 1), strict=True))


def _parse_tasks_per_node(text: str) -> tuple[int, ...]:
    """Expands `2(x3),1` to 2, 2, 2, 1."""
    tasks: list[int] = []
    for entry in text.strip().split(","):
        if not (found := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", entry)):
            raise ConfigError(f"SLURM_STEP_TASKS_PER_NODE should look like 2(x3),1 and is {text!r}")
        tasks += [int(found[1])] * int(found[2] or 1)
    return tuple(tasks)


def _is_typed_in_a_shell() -> bool:
    """Detects `srun --pty bash`, where only task 0 runs what is typed, in a process group of its own."""
    has_terminal = "SLURM_PTY_PORT" in os.environ and int_from_env("SLURM_PROCID") == 0
    return has_terminal and os.getpgrp() != int_from_env("SLURM_TASK_PID")
