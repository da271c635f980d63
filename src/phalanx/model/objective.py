"""Runs the model on a micro-batch, and turns whatever the loss returns into its share of the step's loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, place, place_inputs, tensors_of, versions_of
from phalanx.model.coupling import CouplingCheck
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.losses import (
    Addend,
    GlobalBatch,
    Interpretation,
    Kind,
    LossProber,
    LossTrace,
    ProbeRun,
    Samples,
    Term,
    guess,
    is_plain_mean,
    is_torch_loss,
    scalar,
    weigh,
)
from phalanx.model.losses.quiet_blocks import QuietBlocks
from phalanx.model.modes import eval_mode
from phalanx.model.results import Loss
from phalanx.model.router_loss import UNKNOWN_ROUTER_LOSS, has_unknown_router_loss, router_losses

Scope = Callable[[], AbstractContextManager[Any]]
_REFUSAL = (
    "the loss cannot be put together from the parts of a batch that is split over ranks or micro-batches, since it {}. "
    "To compute it on each part by itself, return a pair (sum, count) from loss_fn, such as "
    "(loss * len(output), len(output)), and keep samples that belong together in one micro-batch"
)


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    return functional.cross_entropy(*args, **kwargs)


class Objective:
    """Joins the model and the loss function."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any] | None,
        device: torch.device,
        dtype: torch.dtype,
        around_loss: Scope = nullcontext,
        *,
        around_trial: Scope = nullcontext,
        blocks: QuietBlocks | None = None,
        compiles: bool = False,
        checks_coupling: bool = False,
        has_one_data_rank: bool = False,
    ) -> None:
        """`around_trial` undoes the side effects of the calls that probe a loss or the model on parts of a batch.

        With `checks_coupling`, a model that mixes the samples of a split batch is refused, and so is a loss that
        depends on earlier samples.
        """
        self._compiled = torch.compile(_cross_entropy) if compiles else None
        self._around_loss, self._around_probe = around_loss, around_trial
        self._model, self.loss_fn, self._device, self._dtype = model, loss_fn, device, dtype
        self._checks_coupling = checks_coupling
        allows_state = has_one_data_rank or not checks_coupling  # it then moves as under gradient accumulation
        self._prober = LossProber(device, runs_model=loss_fn is None, allows_state=allows_state)
        self._blocks = blocks
        self._coupling: CouplingCheck | None = None
        if checks_coupling and not is_hugging_face(base_of(model), "PreTrainedModel"):
            self._coupling = CouplingCheck(model, self.output, device, around_trial, returns_loss=loss_fn is None)
        self._returns_pairs = self._runs_eagerly = False  # both describe `loss_fn`

    def output(self, inputs: Any, model: Callable[..., Any] | None = None) -> Any:
        """Runs the model on the inputs. `model`, such as a pipeline stage, is called in its place."""
        inputs, model = place_inputs(inputs, self._device, self._dtype), self._model if model is None else model
        if self._coupling:
            self._coupling.mark_as_samples(inputs)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)

    def check(self, batch: MicroBatch) -> None:
        if batch.target is not None and self.loss_fn is None:
            raise UsageError("a target was given but the engine has no loss_fn; pass one, or put labels in the inputs")

    def known_count(self, batch: MicroBatch) -> int | None:
        """Returns the loss's count, if it is known before the model runs and without waiting for the GPU."""
        tokens = self._predicted_tokens(batch.inputs) if self.loss_fn is None else None
        return int(tokens) if tokens is not None and tokens.is_cpu else None

    def term(self, global_batch: GlobalBatch, batch: MicroBatch, model: Callable[..., Any] | None = None) -> Term:
        """Runs the model and the loss on a micro-batch. `model` is as for `output`."""
        work, blocks = partial(self._term, global_batch, batch, model), self._blocks
        if blocks and self._has_own_loss(batch):
            new_trace = partial(blocks.new_trace, batch.samples, self._compiled)
            # A pipeline's stage cannot run again.
            term = blocks.run(work, new_trace, self._around_probe) if model is None else work(new_trace())
        else:
            term = work(LossTrace(batch.samples, self._compiled))
        if global_batch.is_split and self._coupling and self._coupling.refusal:
            return replace(term, refusal=self._coupling.refusal)
        return term

    def _watching(self, global_batch: GlobalBatch, batch: MicroBatch, *, is_stage: bool) -> AbstractContextManager[Any]:
        if self._coupling and global_batch.is_split and torch.is_grad_enabled():
            return self._coupling.watching(batch, global_batch.step, is_stage=is_stage)
        return nullcontext()

    def _has_own_loss(self, batch: MicroBatch) -> bool:
        return self.loss_fn is None or (isinstance(batch.inputs, Mapping) and "labels" in batch.inputs)

    def _term(
        self, global_batch: GlobalBatch, batch: MicroBatch, model: Callable[..., Any] | None, trace: LossTrace
    ) -> Term:
        trace.is_part, probe = global_batch.is_split, None
        with self._around_loss(), self._watching(global_batch, batch, is_stage=model is not None):
            if self._has_own_loss(batch):
                output = self._traced_output(batch.inputs, trace, model)
            else:
                output = self.output(batch.inputs, model)
        if is_hugging_face(output, "ModelOutput"):
            self._declare_losses(output, trace, batch)
        if self.loss_fn is None:
            loss = _own_loss(output)
            if model is None and not self._is_language_model():
                probe = partial(self._probe_model, batch)
        else:
            if isinstance(output, Tensor) and output.is_floating_point():
                output = output.float()  # a loss computed in bf16 has three digits
            target = place(batch.target, self._device)
            versions = versions_of(target)
            loss = self._traced_loss(output, target, trace)
            if isinstance(loss, tuple | list) and len(loss) == 2:
                loss = Loss(*loss)
            self._returns_pairs = isinstance(loss, Loss)
            if isinstance(loss, Loss):
                return self.summed(loss)
            if not (is_torch_loss(self.loss_fn) or trace.is_incomplete) and versions == versions_of(target):
                probe = partial(self._probe_loss_fn, output, target)
        checked, run = _as_scalar_loss(loss), ProbeRun(loss, trace, batch.samples)
        interpretation = probe(run, global_batch.step) if probe and global_batch.is_split else guess(*run)
        if isinstance(batch.inputs, Mapping) and batch.inputs.get("num_items_in_batch") is not None:
            interpretation = replace(interpretation, lengths={})  # transformers' name for the count of the whole batch
        term = weigh(checked, interpretation.apply(*run), batch.samples, global_batch, self._device)
        if is_hugging_face(output, "ModelOutput") and has_unknown_router_loss(output):
            interpretation = replace(interpretation, refusal=UNKNOWN_ROUTER_LOSS)
        if global_batch.is_split and interpretation.refusal:
            return replace(term, refusal=_REFUSAL.format(interpretation.refusal))
        return term

    def summed(self, loss: Loss) -> Term:
        count = scalar(loss.count, self._device)
        metrics = {}
        for name, pair in loss.metrics.items():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise UsageError(f"metric {name!r} should be a pair (sum, count)")
            total, size = (scalar(value, self._device) for value in pair)
            metrics[name] = torch.where(size != 0, total, 0), size
        # The mean of nothing is NaN, and so is any multiple of it: only selecting gives zero.
        return Term(torch.where(count != 0, _as_scalar_loss(loss.sum), 0), count, metrics)

    def _traced_output(self, inputs: Any, trace: LossTrace, model: Callable[..., Any] | None = None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            trace.follows_tensors = not self._is_language_model()  # following its many calls would be slow
            trace.mark_as_samples(tensors_of((args, kwargs)))
            with trace:
                return (self._model if model is None else model)(*args, **kwargs)

        return self.output(inputs, call)

    def _traced_loss(self, output: Any, target: Any, trace: LossTrace) -> Any:
        """Runs `loss_fn` under the trace. If it is compiled and that hides its reductions, it runs eagerly from now."""
        assert self.loss_fn is not None
        trace.follows_tensors, trace.saw_compiled_code = not self._returns_pairs, False
        trace.is_incomplete = trace.has_read_batch_size = False
        trace.mark_as_samples(tensors_of((output, target)) if trace.follows_tensors else ())
        with torch.compiler.set_stance("force_eager") if self._runs_eagerly else nullcontext(), trace:
            loss = self.loss_fn(output, target)
        if trace.saw_compiled_code and not self._runs_eagerly and isinstance(loss, Tensor) and loss.numel() == 1:
            kinds = {addend.kind for addend in trace.addends(loss)} - {Kind.FIXED}
            if kinds != {Kind.MEAN}:
                self._runs_eagerly = True
                return self._traced_loss(output, target, trace)
        return loss

    def _declare_losses(self, output: Any, trace: LossTrace, batch: MicroBatch) -> None:
        """Tells the trace what it cannot see in a transformers output.

        A router's loss is that of the whole batch, so it is a constant. A fused cross-entropy shows no count.
        """
        of_routers = [] if trace.is_part else router_losses(output, of_whole=False)
        for value in (*of_routers, *router_losses(output, of_whole=True)):
            trace.declare(value, [Addend(Kind.FIXED, value.reshape(()).float())])
        loss = output.get("loss")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return
        addends = trace.addends(loss)
        unknown = [
            each for each in addends if each.kind is Kind.UNKNOWN and (self._is_language_model() or not each.problem)
        ]
        if of_routers or unknown or all(each.kind is Kind.FIXED for each in addends):
            count = trace.class_counts[0] if trace.class_counts else self._predicted_tokens(batch.inputs)
            if count is not None:
                trace.declare(loss, [Addend(Kind.MEAN, loss.reshape(()).float(), "model", count, follows_data=True)])

    def _probe_loss_fn(self, output: Any, target: Any, run: ProbeRun, step: int) -> Interpretation:
        def compute(samples: Samples, trace: LossTrace) -> Any:
            return self._traced_loss(samples.scalable, samples.fixed, trace)

        return self._prober.interpret(run, Samples(output, target, run.samples), compute, step, self._around_probe)

    def _probe_model(self, batch: MicroBatch, run: ProbeRun, step: int) -> Interpretation:
        """Probes a model's own loss. That runs the whole model again, so it is done only if the trace leaves doubt."""
        inputs, is_plain = batch.inputs, self._trusts_trace(run)
        is_mean = is_plain_mean(*run, allows_coupling=True)
        coupling = self._coupling if is_mean and self._coupling and self._coupling.unproven else None
        if is_plain and not coupling:
            return guess(*run)
        labels = {"labels": inputs["labels"]} if isinstance(inputs, Mapping) and "labels" in inputs else {}

        def compute(samples: Samples, trace: LossTrace) -> Any:
            inputs = {**samples.scalable, **samples.fixed} if labels else samples.scalable
            return _own_loss(self._traced_output(inputs, trace))

        @contextmanager
        def scope() -> Iterator[None]:
            with self._around_probe(), eval_mode(self._model):
                yield

        found = self._prober.interpret(run, Samples(inputs, labels, run.samples), compute, step, scope)
        if coupling:
            coupling.settle(is_coupled=found.refusal is not None)
        return guess(*run) if is_plain else found

    def _trusts_trace(self, run: ProbeRun) -> bool:
        return is_plain_mean(*run, allows_coupling=not self._checks_coupling)

    def _is_language_model(self) -> bool:
        return is_hugging_face(base_of(self._model), "GenerationMixin")

    def _predicted_tokens(self, inputs: Any) -> Tensor | None:
        """Counts the labels that a transformers model predicts. Returns None for any other model."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        model = base_of(self._model)
        if not is_hugging_face(model, "PreTrainedModel") or not isinstance(labels, Tensor):
            return None
        if labels.dim() < 2 or labels.is_floating_point() or hasattr(model.config, "ctc_loss_reduction"):
            return None
        if is_hugging_face(model, "GenerationMixin") and not model.config.is_encoder_decoder:
            labels = labels[..., 1:]  # a decoder-only model does not predict its first token
        return (labels != -100).sum()


def _own_loss(output: Any) -> Any:
    if isinstance(output, Tensor) and output.numel() == 1:
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise UsageError(
            f"the model returned {_describe(output)}, which is no scalar and has no `.loss`; "
            "give the engine a loss_fn, or put labels in the inputs"
        )
    return loss


def _as_scalar_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError(
            f"the loss should be a scalar tensor, a pair (sum, count) or a phalanx.Loss, not {_describe(loss)}"
        )
    return loss.reshape(()).float()


def _describe(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
