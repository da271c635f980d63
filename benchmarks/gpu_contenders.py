"""Phalanx's side of the GPU benchmarks: a step of `phalanx train`, with its collator, defaults and loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpu_workloads import Workload

from phalanx import Engine
from phalanx.config import as_config
from phalanx.config.sections import merged
from phalanx.finetune.config import ENGINE_DEFAULTS, OptimizerConfig
from phalanx.finetune.data.packing import PackedSequence, collate
from phalanx.finetune.model.optimizers import build_optimizer
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.finetune.tasks.sft.task import SFTTask
from phalanx.parallel.head import LogitTransform


@dataclass(frozen=True)
class Contender:
    collate: Callable[[list[PackedSequence]], tuple[Any, ...]]  # the step's arguments, on the CPU; this is not timed
    step: Callable[..., tuple[float, float]]  # returns the loss and the gradient norm over all ranks


def phalanx_job(workload: Workload, **settings: Any) -> Contender:
    """`settings` are what a job would have under `engine`."""
    model = workload.build_model("sdpa")
    fixed = {"device": "cuda", "precision": "bf16", "micro_batch_size": workload.micro_batch_size}
    optimizer = build_optimizer(OptimizerConfig(lr=workload.lr), model)
    config = as_config(merged(ENGINE_DEFAULTS, fixed | settings))
    options = LossOptions(transform=LogitTransform(), compile=config.compile, fuse=config.fuse_layers, on_gpu=True)
    objective = SFTTask().build_loss(model, options)
    engine = Engine(model, optimizer, config, loss_fn=objective)

    def step(inputs: Any, target: Any) -> tuple[float, float]:
        with objective.installed():
            result = engine.train_step(inputs, target)
        return result.loss, result.grad_norm

    return Contender(partial(collate, packed=True, round_within=workload.length), step)
