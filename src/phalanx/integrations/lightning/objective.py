"""Runs a LightningModule's step under the engine's trace, which tells how its loss follows from the ranks' parts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from phalanx.config import Config
from phalanx.engine.rewind import Rewind
from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, tensors_of
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.losses import Addend, GlobalBatch, Interpretation, Kind, LossTrace, ProbeRun, guess
from phalanx.model.losses.quiet_blocks import QuietBlocks
from phalanx.model.objective import Objective
from phalanx.model.results import Loss


class TracedLoss(NamedTuple):
    tensor: Tensor
    addends: list[Addend]
    refusal: str | None


class StepObjective(Objective):
    """The engine's objective, for a model whose forward pass and loss are one method."""

    def __init__(self, module: LightningModule, config: Config, device: torch.device, blocks: QuietBlocks) -> None:
        super().__init__(
            module,
            None,
            device,
            torch.float32,
            around_trial=Rewind(module, module.training_step, device).afterwards,
            checks_coupling=config.sync_batch_norm and not config.per_rank_buffers,
        )
        self._transformers = {part: Objective(part, None, device, torch.float32) for part in _transformers_in(module)}
        self._step: Callable[[Any], Any] = module.training_step
        self._new_trace = blocks.new_trace

    def run(self, step: Callable[[Any], Any], batch: MicroBatch, number: int) -> tuple[Any, LossTrace]:
        """Returns the output of `step(batch.inputs)`, and its trace. `number` counts the updates so far."""
        self._step, trace = step, self._new_trace(batch.samples)
        with self._watching(GlobalBatch(is_split=True, step=number), batch, is_stage=False):
            return self._traced_output(batch.inputs, trace), trace

    def interpret(self, loss: Any, trace: LossTrace, batch: MicroBatch, number: int, *, is_joint: bool) -> TracedLoss:
        """Finds the addends of a training step's loss. That may run the step again, without gradients.

        A loss that `is_joint` used the other ranks' samples, so as under DDP its mean over the ranks counts.
        """
        if isinstance(loss, Loss):
            tensor = mean_of(loss)
            return TracedLoss(tensor, [Addend(Kind.MEAN, tensor, "pair", loss.count)], None)
        run = ProbeRun(loss, trace, batch.samples)
        if is_joint:
            found = guess(*run)
            found = Interpretation(overall=Kind.MEAN) if found.refusal else found
        else:
            found = self._probe_model(batch._replace(inputs=(batch.inputs,)), run, number)
        addends = list(found.apply(loss.reshape(()).float() if found.overall or found.refusal else loss, *run[1:]))
        refusal = found.refusal and (
            "the loss of training_step cannot be put together from the ranks' parts of a batch, since it "
            f"{found.refusal}. To compute it on each rank's part by itself, return phalanx.Loss(loss * len(x), len(x))"
        )
        return TracedLoss(loss, addends, (self._coupling and self._coupling.refusal) or refusal)

    def _probe_model(self, batch: MicroBatch, run: ProbeRun, step: int) -> Interpretation:
        own = self._step
        self._step = lambda inputs: own(inputs[0])  # in a tuple, a key "labels" is not taken for transformers'
        try:
            return super()._probe_model(batch, run, step)
        finally:
            self._step = own

    def _trusts_trace(self, run: ProbeRun) -> bool:
        """A step is the script's own code, like a `loss_fn`, and no trace shows every way to couple samples."""
        return run.trace.communicates or (not self._checks_coupling and super()._trusts_trace(run))

    def output(self, inputs: Any, model: Callable[..., Any] | None = None) -> Any:
        """Lightning has placed the batch, and a step takes it whole."""
        return (model or self._step)(inputs)

    def _traced_output(self, inputs: Any, trace: LossTrace, model: Callable[..., Any] | None = None) -> Any:
        def step(inputs: Any) -> Any:
            trace.follows_tensors = bool(tensors_of(inputs))  # else every tensor counts as the batch's
            with self._tracing_transformers(trace):
                return self._step(inputs)

        return super()._traced_output(inputs, trace, step)

    @contextmanager
    def _tracing_transformers(self, trace: LossTrace) -> Iterator[None]:
        """Tells the trace what goes into and comes out of a transformers model. It does not follow a language model."""
        follows, calls = trace.follows_tensors, 0

        def before(model: nn.Module, args: Any, kwargs: Any) -> None:
            trace.mark_as_samples(tensors_of((args, kwargs)))
            trace.follows_tensors = follows and not is_hugging_face(base_of(model), "GenerationMixin")
            trace.class_counts.clear()

        def after(objective: Objective, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal calls
            if is_hugging_face(output, "ModelOutput"):
                objective._declare_losses(output, trace, MicroBatch(kwargs, None, 0))
                if isinstance(loss := output.get("loss"), Tensor) and loss.numel() == 1:
                    calls += 1
                    trace.declare(loss, [replace(each, key=f"{each.key}#{calls}") for each in trace.addends(loss)])
            trace.mark_as_samples(tensors_of(output))
            trace.follows_tensors = follows

        with ExitStack() as undo:
            for model, objective in self._transformers.items():
                undo.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
                undo.enter_context(model.register_forward_hook(partial(after, objective), with_kwargs=True))
            yield


def loss_in(output: Any) -> Tensor | Loss | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not isinstance(loss, Loss) and not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise UsageError('training_step should return a scalar tensor, a dict that has one as its "loss", or None')
    return loss


def mean_of(loss: Tensor | Loss) -> Tensor:
    if isinstance(loss, Tensor):
        return loss
    count = torch.as_tensor(loss.count, device=loss.sum.device)
    return torch.where(count != 0, loss.sum.float(), 0) / torch.where(count != 0, count, 1)


def _transformers_in(module: nn.Module) -> Iterator[nn.Module]:
    if is_hugging_face(module, "PreTrainedModel", "PeftModel"):
        yield module
    else:
        for child in module.children():
            yield from _transformers_in(child)
