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
from phalanx.finetune.check.measurement import MEASURING_LR
from phalanx.finetune.check.memory import measure_budget
from phalanx.finetune.config import JobConfig, OptimizerConfig
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.finetune.preparation import JobInputs

_RANDOM = re.compile("drop|jitter|noise")  # in the config key of a probability


@dataclass(frozen=True)
class _TrialSource(ModelSource):
    left_out: tuple[str, ...] = ()  # patterns of the keys that the files hold and a truncated model lacks

    def empty_model(self) -> PreTrainedModel:
        model = super().empty_model()
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *self.left_out}
        return without_dropout(model)


def as_trial(inputs: JobInputs, group: JobGroup) -> tuple[JobInputs, str]:
    """Returns the inputs of the job to check, and what the verdict must add if its model is truncated. Collective."""
    job, config = inputs.job, copy.deepcopy(inputs.source.config)
    rates = _zero_dropout_rates(config)
    if job.lora and job.lora.dropout:
        rates.append("lora.dropout")
        job = job.model_copy(update={"lora": job.lora.model_copy(update={"dropout": 0.0})})
    if rates:
        group.log(f"the check sets {', '.join(rates)} to 0, since each layout draws other random numbers")
    if job.engine.precision != "fp32":
        group.log(
            f"the check runs in fp32 instead of precision {job.engine.precision}: 16-bit rounding would hide faults"
        )
    source = _TrialSource(**vars(inputs.source) | {"config": config})
    budget = measure_budget(job.engine, group)
    truncation = group.run_on_all("choosing the depth", lambda: fit_depth(source, job, budget))
    changes = {"precision": "fp32", "clip_grad_norm": None, "run_dir": None, "zero": _outside_output(job, group)}
    changes["optimizer_state"] = "fp32"  # the gradients are measured with SGD
    if truncation:
        group.log(truncation.remark)
        source = replace(source, config=truncation.config, left_out=truncation.left_out)
        changes["pipeline"] = truncation.pipeline
    engine, optimizer = job.engine.model_copy(update=changes), OptimizerConfig(name="sgd", lr=MEASURING_LR)
    job = job.model_copy(update={"engine": engine, "optimizer": optimizer})
    return replace(inputs, job=job, source=source), f" on {truncation.kept}" if truncation else ""


def without_dropout(model: Any) -> Any:
    """Turns off the dropout that a model's code fixes, and its config does not name."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def _zero_dropout_rates(config: Any) -> list[str]:
    """Sets a config's dropout and noise to zero, and returns the keys that it changed."""
    names = []
    for key, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            names += _zero_dropout_rates(value)
        elif isinstance(value, float) and value and _RANDOM.search(key):
            setattr(config, key, 0.0)
            names.append(key)
    return sorted(set(names))


def _outside_output(job: JobConfig, group: JobGroup) -> Any:
    """Returns the job's ZeRO settings, with an `offload_dir` that is not in `output_dir`."""
    zero, output = job.engine.zero, Path(job.output_dir).expanduser().resolve()
    if not (zero.offload_dir and Path(zero.offload_dir).expanduser().resolve().is_relative_to(output)):
        return zero
    group.log(f"the check offloads to {tempfile.gettempdir()}, since zero.offload_dir is in output_dir")
    return zero.model_copy(update={"offload_dir": tempfile.gettempdir()})
