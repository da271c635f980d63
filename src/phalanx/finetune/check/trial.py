"""Turns a job into one whose numbers can be compared, and tells the user of each change."""

import copy
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from phalanx.finetune.check.depth import fit_depth
from phalanx.finetune.check.measurement import READING_RATE
from phalanx.finetune.check.memory import measure_room
from phalanx.finetune.config import JobConfig, OptimizerConfig
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.finetune.preparation import JobInputs

_RANDOM = re.compile("drop|jitter|noise")  # in the name of a rate


@dataclass(frozen=True)
class _TrialSource(ModelSource):
    left_out: tuple[str, ...] = ()  # patterns of the keys that the files hold and a cut model lacks

    def empty_model(self) -> PreTrainedModel:
        model = super().empty_model()
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *self.left_out}
        return without_dropout(model)


def as_trial(inputs: JobInputs, group: JobGroup) -> tuple[JobInputs, str]:
    """Also returns what the verdict must add if the model is not whole. Collective."""
    job, config = inputs.job, copy.deepcopy(inputs.source.config)
    rates = _zero_rates(config)
    if job.lora and job.lora.dropout:
        rates.append("lora.dropout")
        job = job.model_copy(update={"lora": job.lora.model_copy(update={"dropout": 0.0})})
    if rates:
        group.say(f"the check sets {', '.join(rates)} to 0, since each layout draws other random numbers")
    if job.engine.precision != "fp32":
        group.say(
            f"the check runs in fp32 instead of precision {job.engine.precision}: 16-bit rounding would hide faults"
        )
    source = _TrialSource(**vars(inputs.source) | {"config": config})
    room = measure_room(job.engine, group)
    cut = group.together("choosing the depth", lambda: fit_depth(source, job, room))
    changes = {"precision": "fp32", "clip_grad_norm": None, "run_dir": None, "zero": _outside_output(job, group)}
    if cut:
        group.say(cut.remark)
        source, changes = (
            replace(source, config=cut.config, left_out=cut.left_out),
            changes | {"pipeline": cut.pipeline},
        )
    engine, optimizer = job.engine.model_copy(update=changes), OptimizerConfig(name="sgd", lr=READING_RATE)
    job = job.model_copy(update={"engine": engine, "optimizer": optimizer})
    return replace(inputs, job=job, source=source), f" on {cut.kept}" if cut else ""


def without_dropout(model: Any) -> Any:
    """For the rates that a model's code fixes, and its config does not name."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def _zero_rates(config: Any) -> list[str]:
    """Returns the names of those that were not zero already."""
    names = []
    for key, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            names += _zero_rates(value)
        elif isinstance(value, float) and value and _RANDOM.search(key):
            setattr(config, key, 0.0)
            names.append(key)
    return sorted(set(names))


def _outside_output(job: JobConfig, group: JobGroup) -> Any:
    """The job's ZeRO settings, with an `offload_dir` that is not in `output_dir`."""
    zero, output = job.engine.zero, Path(job.output_dir).expanduser().resolve()
    if not (zero.offload_dir and Path(zero.offload_dir).expanduser().resolve().is_relative_to(output)):
        return zero
    group.say(f"the check offloads to {tempfile.gettempdir()}, since zero.offload_dir is in output_dir")
    return zero.model_copy(update={"offload_dir": tempfile.gettempdir()})
