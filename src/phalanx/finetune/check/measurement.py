"""Takes a job's steps on the engine, and reads their gradients from the change of the whole weights.

Plain SGD moves a weight by lr x gradient. At a huge learning rate the weight's own rounding vanishes beside that, so
the gradient is read as the optimizer got it, after every reduction. The weights are then put back.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.finetune.data.batches import open_loader
from phalanx.finetune.data.packing import Collated, PackedSequence
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.preparation import PreparedJob
from phalanx.finetune.scoring import score
from phalanx.model.results import StepResult

MEASURING_LR = 2.0**30
_DESCENT = 0.01  # the share of the loss that the update between two steps takes off, to first order
_CHUNK = 1 << 22  # elements that are cast to fp64 at a time

State = dict[str, Any]


@dataclass(frozen=True)
class CheckBatch:
    own: Collated  # this rank's inputs and target
    shares: list[list[PackedSequence]]  # each data rank's sequences


@dataclass(frozen=True)
class StepMeasurement:
    result: StepResult
    weights: State  # before the step
    gradients: dict[str, Tensor]  # of frozen parameters too, which must be zero
    norms: list[dict[str, float]]  # of the gradients, as each rank reads them


def first_batches(run: PreparedJob, group: JobGroup, count: int) -> list[CheckBatch]:
    """Returns the first batches of the job's own loader, and scores them if the task needs that. Collective."""
    engine, taken = run.engine, []
    loader = open_loader(run, range(len(run.train)))
    for numbers in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count):
        everyone = group.exchange(None if engine.idle else [engine.data_rank, numbers.tolist()], "a step's batch")
        shares = [[run.train[number] for number in share] for share in dict(filter(None, everyone)).values()]
        taken.append(([run.train[number] for number in numbers], shares))
    if table := run.task.starting_scores:
        table.fill(np.concatenate([score(run, list(itertools.chain(*shares))) for _, shares in taken]))
    return [CheckBatch(run.collate(own), shares) for own, shares in taken]


def measure_step(run: PreparedJob, batch: CheckBatch, weights: State, group: JobGroup) -> StepMeasurement:
    """Takes a step to measure its gradients, and puts the engine's `weights` back afterwards. Collective."""
    result = _step(run, batch, MEASURING_LR)
    moved = run.engine.full_state_dict()
    run.engine.load_state_dict(weights)
    names = [name for name, _ in run.engine.model.named_parameters()]
    gradients = {name: (weights[name] - moved.pop(name)).div_(MEASURING_LR) for name in names}
    norms = group.exchange([norm(gradient) for gradient in gradients.values()], "the gradients' norms")
    return StepMeasurement(result, weights, gradients, [dict(zip(names, each, strict=True)) for each in norms])


def advance(run: PreparedJob, batch: CheckBatch, measured: StepMeasurement) -> None:
    """Has the engine make an update that is large enough for the next step to show a rank that has missed it."""
    loss, slope = measured.result.loss, measured.result.grad_norm**2
    _step(run, batch, _DESCENT * loss / slope if slope else 0.0)


def norm(tensor: Tensor) -> float:
    """Computes the norm in fp64, since an fp32 sum over a large matrix is less exact than the comparison."""
    norms = [torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in tensor.flatten().split(_CHUNK)]
    return torch.linalg.vector_norm(torch.stack(norms)).item()


def _step(run: PreparedJob, batch: CheckBatch, lr: float) -> StepResult:
    run.optimizer.param_groups[0]["lr"] = lr
    return run.engine.train_step(*batch.own)
