"""Chooses a job's task. No other module outside a task's folder names one."""

from phalanx.finetune.config import JobConfig
from phalanx.finetune.tasks.dpo.config import DPOConfig
from phalanx.finetune.tasks.dpo.pairs import holds_pairs
from phalanx.finetune.tasks.dpo.task import DPOTask
from phalanx.finetune.tasks.interface import Task
from phalanx.finetune.tasks.sft.task import SFTTask


def task_for(job: JobConfig, may_download: bool = False) -> Task:
    """Returns the job's task. `auto` goes by the first row, and takes hub data that is not there for `sft`."""
    if job.task == "dpo" or (job.task == "auto" and (job.dpo or holds_pairs(job.data, may_download))):
        return DPOTask(job.dpo or DPOConfig())
    return SFTTask()


def with_task(job: JobConfig, task: Task) -> JobConfig:
    """Returns the job with its task and that task's settings spelled out."""
    dpo = (job.dpo or DPOConfig()) if task.name == "dpo" else None
    return job.model_copy(update={"task": task.name, "dpo": dpo})
