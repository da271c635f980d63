"""Runs a check: every rank takes a step, and then rank 0 takes it again alone, from the same weights.

Invariant: nothing here opens `output_dir`.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from phalanx.errors import ClusterError, ConfigError, first_line
from phalanx.finetune.check import comparison
from phalanx.finetune.check.bisection import locate
from phalanx.finetune.check.comparison import Difference, GradientGap
from phalanx.finetune.check.measurement import CheckBatch, StepMeasurement, advance, first_batches, measure_step
from phalanx.finetune.check.reference import ExactCrossEntropy, ReferenceModel
from phalanx.finetune.check.trial import as_trial
from phalanx.finetune.config import JobConfig
from phalanx.finetune.job_group import JobGroup, JobStopped
from phalanx.finetune.preparation import PreparedJob, prepare, read_inputs

STEPS = 2  # the second follows an update, and is the first in which LoRA's A matrices have a gradient
_PLAIN_SECONDS = 6 * 3600  # for rank 0's work alone, on a model that may take many ranks to train


def check_job(job: JobConfig, group: JobGroup) -> None:
    """Returns if the layout agrees with plain PyTorch. If not, every rank raises `JobStopped` with the difference."""
    group.require_same_job(job)
    with group.startup_timeout(job):
        inputs, caveat = as_trial(read_inputs(job, group), group)
        config = copy.deepcopy(inputs.source.config)  # the engine's model may change its own
        run = prepare(inputs, group)
    with run.engine, run.loss_fn.installed(), group.timeout(_PLAIN_SECONDS):
        group.log(f"checking {STEPS} steps of {run.engine!r}")
        reference = group.run_on_all(
            "loading the plain model", lambda: ReferenceModel(run, config) if group.is_main else None
        )
        for step, batch in enumerate(first_batches(run, group, STEPS), 1):
            _check_step(step, batch, run, reference, group)
    group.log(f"the check passed{caveat}: the layout gives the loss and the gradients of plain PyTorch")


def _check_step(
    step: int, batch: CheckBatch, run: PreparedJob, reference: ReferenceModel | None, group: JobGroup
) -> None:
    weights = run.engine.full_state_dict()
    if step == 1 and (
        fault := group.broadcast_result("comparing the weights", lambda: reference and reference.find_misread(weights))
    ):
        raise JobStopped(f"the check failed before step 1: {fault}")
    with _failing_in(step):
        measured = measure_step(run, batch, weights, group)
    found = group.broadcast_result(
        "the plain step", lambda: reference and _judge(step, batch, measured, reference, group)
    )
    if found:
        difference = Difference(*found)
        message = f"the check failed in step {step}: {difference.text}"
        if difference.is_in_forward:
            measured.gradients.clear()  # the search needs their memory
            message += f"; {locate(run, batch, weights, reference, group)}"
        raise JobStopped(message)
    if step < STEPS:
        with _failing_in(step):
            advance(run, batch, measured)


def _judge(
    step: int, batch: CheckBatch, measured: StepMeasurement, reference: ReferenceModel, group: JobGroup
) -> Difference | None:
    def compare() -> tuple[float, list[GradientGap], Difference | None]:
        loss, gradients = reference.step(batch)
        gaps = comparison.gaps(measured.gradients, gradients)
        if not math.isfinite(loss + sum(gap.size for gap in gaps)):
            raise ConfigError(f"step {step} cannot be checked: in plain PyTorch its loss or gradient is not finite")
        return loss, gaps, comparison.first_difference(measured, loss, gaps)

    reference.load(measured.weights)
    loss, gaps, difference = compare()
    if difference:
        if not math.isclose(again := reference.loss(batch), loss, rel_tol=1e-6):
            raise ConfigError(
                f"step {step} cannot be checked: plain PyTorch gives a loss of {loss:.6f} and then of {again:.6f}, "
                "so the model draws random numbers that the check cannot turn off"
            )
        with ExactCrossEntropy():
            loss, gaps, difference = compare()
        if not difference:
            group.log(f"step {step} is compared with torch's cross-entropy in fp64, since in fp32 that rounds too much")
    for line in comparison.report(step, measured, loss, gaps):
        group.log(line)
    return difference


@contextmanager
def _failing_in(step: int) -> Iterator[None]:
    """Fails the check if the layout cannot take the step. A cluster's fault or lack of memory gives no verdict."""
    try:
        yield
    except (ClusterError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a wrong plan may also end in any of torch's errors about shapes
        raise JobStopped(
            f"the check failed in step {step}, which the layout cannot take: {first_line(error)}"
        ) from error
