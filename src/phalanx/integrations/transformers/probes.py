"""Runs a trainer's loss again on parts of a batch, to find what its trace cannot tell.

A rank probes on its own, while the others serve its all-gathers. So a probe logs nothing, and its calls of the
accelerator's collectives get what the real run got.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from phalanx.engine.rewind import Rewind
from phalanx.integrations.loss_shares import SharedLoss
from phalanx.model.batch import map_leaves, tensors_of
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.losses import Interpretation, LossProber, LossTrace, ProbeRun, Samples, is_plain_mean
from phalanx.model.modes import eval_mode
from phalanx.model.patching import Order, wrap_method
from phalanx.runtime.torch_private import DisableTorchFunction


@dataclass
class _LossCall:
    """A call of one of the trainer's methods that computes a loss."""

    method: str
    compute: Callable[[Any], Tensor]  # runs it on other inputs
    inputs: Any  # a copy, since the method may change them
    gathered: list[Any] = field(default_factory=list)  # what its collectives returned


class LossProbes:
    def __init__(self, trainer: Any, *, allows_state: bool) -> None:
        self._trainer = trainer
        self._prober = LossProber(trainer.args.device, runs_model=True, allows_state=allows_state)
        self._prober_of_blocks = LossProber(trainer.args.device, runs_model=True, allows_state=allows_state)
        self.trace: LossTrace | None = None  # of the probe under way
        self._call: _LossCall | None = None
        self._replayed: Iterator[Any] = iter(())

    def is_from_library(self, method: str) -> bool:
        """Whether the trainer has this method from transformers or TRL, and not from the script."""
        return _is_library(getattr(self._trainer.__class__, method))

    @property
    def is_watching(self) -> bool:
        """Only the outermost of the script's methods is probed, which covers those that it calls."""
        return self._call is not None

    @contextmanager
    def watching(
        self, trace: SharedLoss, method: str, compute: Callable[[Any], Tensor], inputs: Any
    ) -> Iterator[Callable[[Any], None]]:
        """Surrounds the real call. Yields a function that probes a loss of it, and tells `trace` the result."""
        if trace.is_whole or not isinstance(inputs, Mapping) or self._is_known(method):
            yield lambda _: None
            return
        with trace.paused():
            self._call = call = _LossCall(method, compute, _copy(inputs))

        def settle(loss: Any) -> None:
            with trace.paused():
                if isinstance(loss, Tensor) and loss.numel() == 1:
                    trace.settle(loss, partial(self._interpret, call))

        try:
            yield settle
        finally:
            self._call = None

    def collective(self, run: Callable[[], Any]) -> Any:
        """Runs one of the accelerator's collectives, or in a probe returns its real result."""
        if self.trace is not None:
            with DisableTorchFunction():
                return _copy(next(self._replayed))
        result = run()
        if self._call:
            with DisableTorchFunction():
                self._call.gathered.append(_copy(result))
        return result

    def _interpret(self, call: _LossCall, run: ProbeRun) -> Interpretation | None:
        """Returns what the probes find of the call's loss, or None if they cannot or need not run."""
        if run.trace.communicates or (self._is_libraries(call.method) and is_plain_mean(*run)):
            return None
        labels = {key: call.inputs[key] for key in self._trainer.label_names if key in call.inputs}
        batch = Samples({key: value for key, value in call.inputs.items() if key not in labels}, labels, run.samples)
        if not batch.can_be_split(run):
            return None
        step, scope = self._trainer.state.global_step, partial(self._without_effects, call.method)
        found = self._prober.interpret(run, batch, partial(self._compute, call), step, scope)
        if not found.refusal or all(len(tensor) == run.samples for tensor in batch.tensors):
            return found

        # A sample's rows may lie apart, as when all chosen answers come before all rejected ones.
        def compute(samples: Samples, trace: LossTrace) -> Tensor:
            return self._compute(call, _regrouped(samples, (samples.size, -1)), trace)

        return self._prober_of_blocks.interpret(run, _regrouped(batch, (-1, batch.size)), compute, step, scope)

    def _is_libraries(self, method: str) -> bool:
        """Whether transformers or TRL wrote all the code behind the loss, the model's included."""
        trainer = self._trainer
        return self.is_from_library(method) and not trainer.compute_loss_func and _is_library(base_of(trainer.model))

    def _is_known(self, method: str) -> bool:
        if method != "compute_loss":
            return self.is_from_library(method)
        is_trls = self._trainer.__class__.compute_loss.__module__.startswith("trl.")
        is_language_model = is_hugging_face(base_of(self._trainer.model), "GenerationMixin")
        return self._is_libraries(method) and (is_trls or is_language_model)

    def _compute(self, call: _LossCall, samples: Samples, trace: LossTrace) -> Tensor:
        inputs = {key: (samples.fixed if key in samples.fixed else samples.scalable)[key] for key in call.inputs}
        trace.mark_as_samples(tensors_of(inputs))
        self.trace, self._replayed = trace, iter(call.gathered)
        try:
            with trace:
                return trace.run(call.compute, inputs)
        finally:
            self.trace = None

    @contextmanager
    def _without_effects(self, method: str) -> Iterator[None]:
        """Turns dropout off, and afterwards restores what the trainer, its metrics and the script's variables held."""
        trainer, model = self._trainer, self._trainer.model
        others = (value for value in vars(trainer).values() if isinstance(value, nn.Module) and value is not model)
        owners = [trainer, *(part for module in others for part in module.modules())]  # such as metrics
        code = [getattr(trainer.__class__, method), trainer.__class__.compute_loss, trainer.compute_loss_func]
        was_training = model.training
        with ExitStack() as stack:
            for function in dict.fromkeys(filter(None, code)):
                rewind = Rewind(model, function, trainer.args.device, owners=owners)
                stack.enter_context(rewind.afterwards())
            stack.enter_context(eval_mode(model))
            wrap_method(model, "train", lambda *_, **__: model, stack, Order.ENTRY, role="optional")
            model.training = was_training  # a loss may ask whether it trains
            stack.callback(setattr, model, "training", False)
            yield


def _regrouped(samples: Samples, grid: tuple[int, int]) -> Samples:
    """Reads each tensor's rows as a grid of this shape, and transposes that."""

    def regroup(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.dim() or len(leaf) == samples.size:
            return leaf
        return leaf.detach().unflatten(0, grid).transpose(0, 1).flatten(0, 1)

    return Samples(map_leaves(regroup, samples.scalable), map_leaves(regroup, samples.fixed), samples.size)


def _is_library(code: Any) -> bool:
    return code.__module__.startswith(("transformers.", "trl."))


def _copy(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree)
