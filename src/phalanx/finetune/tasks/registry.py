"""Chooses a job's task. No other module outside a task's folder names one."""

from phalanx.finetune.config import JobConfig
from phalanx.finetune.tasks.interface import Task
from phalanx.finetune.tasks.sft.task import SFTTask


def task_for(job: JobConfig) -> Task:
    return SFTTask()
