"""What `phalanx train` does before it imports torch, which takes seconds: it looks for the data, and says it starts."""

import glob
import os
import re
from pathlib import Path

from phalanx.cli.launch.flags import Flags
from phalanx.cli.launch.launcher import is_one_of_several
from phalanx.cli.streams import expendable_streams
from phalanx.errors import DataError, escaped
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.readers import SUFFIXES, type_of
from phalanx.finetune.data.rows import read_rows, validation_files
from phalanx.record.folders import LAUNCHER
from phalanx.runtime.job_signals import print_to_stderr
from phalanx.runtime.mpi import current_mpi_task

_HUB_NAME = re.compile(r"([\w.-]+/)?[\w.-]+")


def require_data(data: DataConfig) -> None:
    """Raises `DataError` if a path of the data leads to no file and cannot be a hub dataset. It opens no file."""
    for source in data.each_source:
        if not _may_name_data(os.path.expanduser(source.name)):
            next(read_rows(source, source.split), None)  # with nothing to read, this raises the job's own error
    validation_files(data)


def check_data_on_node(data: DataConfig, flags: Flags) -> None:
    """Like `require_data`, but one of several nodes only warns: if it exited, the others would wait for it."""
    try:
        require_data(data)
    except DataError as error:
        most_nodes = (flags.nnodes or "1").rpartition(":")[2]
        if flags.standalone or (most_nodes == "1" and not is_one_of_several()):
            raise
        print_to_stderr(f"{error}; this node still joins the others, so that they all stop")


def announce(path: str, flags: Flags) -> None:
    """Prints the job's first line, if this process is the one that speaks for the job."""
    if LAUNCHER in os.environ or flags.node_rank or _task_number():
        return
    with expendable_streams():
        print(f"starting {escaped(path)}", flush=True)


def _may_name_data(source: str) -> bool:
    if os.path.isdir(source):
        return any(files for _, _, files in os.walk(source, followlinks=True))
    if os.path.exists(source) or not all(map(os.path.isdir, glob.iglob(source, recursive=True))):
        return True
    is_in_a_folder = "/" in source and os.path.isdir(os.path.dirname(source))
    return bool(_HUB_NAME.fullmatch(source)) and type_of(Path(source)) not in SUFFIXES and not is_in_a_folder


def _task_number() -> int:
    """Returns this process's number among those that torchrun, mpirun or srun started, and 0 if it is alone."""
    if not is_one_of_several():
        return 0
    task = current_mpi_task()
    number = os.environ.get("RANK") or (str(task.rank) if task else os.environ.get("SLURM_PROCID", ""))
    return int(number) if number.isdecimal() else 0
