"""Surrounds a trainer's own `training_step` and `prediction_step`, so that the ranks' results add up to one process's.

A rank whose share of a short batch is empty runs neither. It stands by, and serves the others' collectives.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import UsageError
from phalanx.integrations.loss_shares import Constant
from phalanx.integrations.transformers.run import TrainerRun
from phalanx.model.batch import map_leaves, tensors_of
from phalanx.model.losses.addends import of_batch
from phalanx.runtime.attributes import overriding

Method = Callable[..., Any]
Prediction = tuple[Tensor | None, Any, Any]  # the loss, the logits and the labels
_TRAINED, _PREDICTED = "the end of training_step()", "the end of prediction_step()"


class _BackwardReached(BaseException):
    """Ends a probe of `training_step`, and carries the loss that it would backpropagate."""


def training_step(run: TrainerRun, step: Method, model: nn.Module, inputs: Any, *others: Any, **options: Any) -> Tensor:
    trainer, engine, share = run.trainer, run.policy.engine, run.share
    assert engine and share
    if not share.own:
        model.train()
        engine.backward(nothing := torch.zeros((), device=engine.device))
        run.ranks.stand_by(_TRAINED)
        return nothing
    trainer.current_gradient_accumulation_steps = Constant(trainer.current_gradient_accumulation_steps)
    shares: list[Tensor] = []
    run.backpropagated = shares

    def call(inputs: Any) -> Tensor:
        return step(model, inputs, *others, **options)

    try:
        with run.tracing():
            if run.trace is None:
                loss = call(inputs)
            else:
                run.trace.global_count = next(iter(others), options.get("num_items_in_batch"))
                loss = _traced_training_step(run, call, inputs)
            if run.trace and shares and not run.probes.is_from_library("training_step"):  # it may return another loss
                returned = run.trace.share_of(loss, is_only_logged=True).detach() * run.layout.size
                shares = [returned] if of_batch(run.trace.addends(loss)) else shares
    finally:
        run.backpropagated = None
    if not shares:
        raise UsageError("training_step() must call self.accelerator.backward(loss), as the engine holds the gradients")
    if not all(share.sizes):
        run.ranks.sync.synchronize(_TRAINED)
    return loss if run.layout.size == 1 else torch.stack(shares).sum()


def _traced_training_step(run: TrainerRun, step: Callable[[Any], Tensor], inputs: Any) -> Tensor:
    """Runs the step, and finds how the ranks' losses add up for each loss that it backpropagates."""
    trace, passes, passes_in_probe = run.trace, 0, 0
    assert trace

    def up_to_backward(inputs: Any) -> Tensor:
        nonlocal passes_in_probe
        passes_in_probe = 0
        try:
            step(inputs)
        except _BackwardReached as reached:
            return reached.args[0]
        raise UsageError("the probe took another way through the step")

    def before_backward(loss: Tensor) -> None:
        nonlocal passes, passes_in_probe
        if not run.probes.trace:
            passes += 1
            settle(loss)
            return
        passes_in_probe += 1
        if passes_in_probe == passes:
            raise _BackwardReached(loss)

    trace.mark_as_samples(tensors_of(inputs))
    with run.probes.watching(trace, "training_step", up_to_backward, inputs) as settle:
        run.before_backward = before_backward
        try:
            return trace.run(step, inputs)
        finally:
            run.before_backward = None


def prediction_step(run: TrainerRun, step: Method, model: nn.Module, inputs: Any, *others: Any, **options: Any) -> Any:
    """Returns the whole batch's loss, with this rank's logits and labels."""
    if run.layout.size == 1 or run.share is None:
        prediction = step(model, inputs, *others, **options)
        run.evaluation_loss = prediction[0]
        return prediction
    if not run.share.own:
        return finish_prediction(run, None)

    def call(inputs: Any) -> Prediction:
        loss, logits, labels = step(model, inputs, *others, **options)
        return loss if loss is None or loss.numel() == 1 else loss.mean(), logits, labels

    with run.tracing():
        assert run.trace
        run.trace.mark_as_samples(tensors_of(inputs))
        loss, logits, labels = _run_and_settle(run, "prediction_step", call, inputs)
        loss = None if loss is None else run.trace.share_of(loss)
    return finish_prediction(run, (loss, logits, labels))


def finish_prediction(run: TrainerRun, own: Prediction | None) -> Prediction:
    """Adds up the ranks' shares of the loss. A rank without samples gets blanks, which its gathers leave out."""
    assert run.share
    device = run.trainer.args.device
    if own is None:
        shares = run.ranks.stand_by(_PREDICTED)
    else:
        shares = run.ranks.sync.synchronize(_PREDICTED, None if own[0] is None else float(own[0]))
    outputs = own[1:] if own else None
    if not all(run.share.sizes):
        blanks = run.ranks.broadcast(map_leaves(_blank, outputs), "the form of a prediction")
        outputs = outputs or map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, blanks)
    assert outputs
    losses = run.layout.of_shares(shares)
    run.evaluation_loss = torch.tensor(sum(losses), device=device) if losses else None
    return run.evaluation_loss, *outputs


def prepare_inputs(run: TrainerRun, prepare: Method, *args: Any, **kwargs: Any) -> Any:
    """Keeps the trace out of what a trainer does to a batch before its loss, such as generating completions."""
    if (trace := run.probes.trace or run.trace) is None:
        return prepare(*args, **kwargs)
    with trace.paused():
        inputs = prepare(*args, **kwargs)
        trace.mark_as_samples(tensors_of(dict(inputs) if isinstance(inputs, Mapping) else inputs))
    return inputs


def compute_loss(run: TrainerRun, compute: Method, model: nn.Module, inputs: Any, *others: Any, **options: Any) -> Any:
    def call(inputs: Any) -> Any:
        keeps_outputs = next(iter(others), options.get("return_outputs"))
        with run.policy.internals.deferring_logits() if run.policy.engine and not keeps_outputs else nullcontext():
            return compute(model, inputs, *others, **options)

    with overriding(run, "is_in_loss", True):
        if run.trace is None or run.trace.is_paused or run.probes.is_watching:
            return call(inputs)
        return _run_and_settle(run, "compute_loss", call, inputs)


def _run_and_settle(run: TrainerRun, method: str, call: Callable[[Any], Any], inputs: Any) -> Any:
    """Runs a method that returns a loss, alone or first in a tuple, and finds how the ranks' losses add up."""
    assert run.trace
    with run.probes.watching(run.trace, method, lambda inputs: _first(call(inputs)), inputs) as settle:
        result = run.trace.run(call, inputs)
        settle(_first(result))
    return result


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def _blank(leaf: Any) -> Any:
    """Returns zeros for one sample."""
    if not isinstance(leaf, Tensor):
        return None
    return torch.zeros((1, *leaf.shape[1:]) if leaf.dim() else (), dtype=leaf.dtype)
