"""Finds a model whose output for one sample depends on the other samples, as after `x - x.mean(0)`.

The first training forward on a split batch is watched for calls that may reduce over the samples. Shapes cannot prove
that, so an experiment decides: it changes some samples, and looks at the output of the others.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, map_leaves, tensors_of
from phalanx.model.float8 import without_float8
from phalanx.model.modes import eval_mode
from phalanx.model.tensor_calls import name_of
from phalanx.runtime.rng import generator_states
from phalanx.runtime.torch_private import BatchNormBase

_REDUCTIONS = frozenset(
    """mean nanmean sum var std var_mean std_mean median max min amax amin logsumexp softmax log_softmax
    cumsum""".split()  # noqa: SIM905
)
# These keep the samples along the first dimension of their first argument.
_PER_SAMPLE = frozenset(
    """linear conv1d conv2d conv3d layer_norm group_norm rms_norm dropout relu gelu silu leaky_relu tanh sigmoid add
    sub mul div float to contiguous clone max_pool2d avg_pool2d adaptive_avg_pool2d""".split()  # noqa: SIM905
)
_REFUSAL = (
    "the model's output for one sample depends on the other samples (its forward calls {} over the batch), so a batch "
    "that is split over ranks or micro-batches cannot give the result of one process. Use a norm that needs no batch, "
    "such as LayerNorm, or an nn.BatchNorm module, which is synchronized over ranks; or set sync_batch_norm to false "
    "for statistics of each micro-batch"
)


class _Watch(TorchFunctionMode):
    """Notes the calls that may reduce over the samples."""

    def __init__(self, batch: MicroBatch, norms: Sequence[BatchNormBase], *, is_stage: bool) -> None:
        """A pipeline stage cannot run the experiment, so there the watch itself refuses what it can prove."""
        super().__init__()
        self._samples, self._norms, self._is_stage = batch.samples, norms, is_stage
        self.suspect: str | None = None
        self.names_first_dimension = False  # as `x.mean(0)` does and `x.mean()`, which may be the loss, does not
        self.communicates = self._follows = False
        self._per_sample = WeakIdKeyDictionary()  # tensors that surely have the samples along their first dimension
        self._statistics = WeakIdKeyDictionary()  # the results of reducing those, with the name of the call

    def mark_as_samples(self, inputs: Any) -> None:
        tensors = [tensor for tensor in tensors_of(inputs) if tensor.dim() and len(tensor) == self._samples]
        self._follows = self._is_stage and bool(tensors) and not _may_hold_sequences(tensors)
        if self._follows:
            self._per_sample.update(dict.fromkeys(tensors, True))

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        name, reduces = name_of(function), False
        self.communicates |= str(getattr(function, "__module__", "")).startswith("torch.distributed")
        if name == "batch_norm":
            self._note_batch_norm(args, kwargs)
        elif name in _REDUCTIONS and args:
            reduces = self._note_reduction(name, args, kwargs)
        result = function(*args, **kwargs)
        if self._follows and args and isinstance(result, Tensor) and self._is_per_sample(args[0]):
            self._follow(name.strip("_"), args, result, reduces=reduces)
        return result

    def _is_per_sample(self, x: Any) -> bool:
        """Whether the samples lie along the first dimension: as in the inputs, or because no other could hold them."""
        if not self._follows or not isinstance(x, Tensor) or isinstance(x, nn.Parameter):
            return False
        if x in self._per_sample:
            return True
        return x.dim() in (2, 4) and len(x) == self._samples and all(size % self._samples for size in x.shape[1:])

    def _follow(self, name: str, args: Sequence[Any], result: Tensor, *, reduces: bool) -> None:
        if reduces and name in ("mean", "std"):
            self._statistics[result] = name
        elif name in ("sub", "div") and args[1:] and isinstance(args[1], Tensor) and args[1] in self._statistics:
            raise UsageError(_REFUSAL.format(self._statistics[args[1]]))
        elif name in _PER_SAMPLE and result.dim() == args[0].dim():
            self._per_sample[result] = True

    def _note_batch_norm(self, args: Sequence[Any], kwargs: Any) -> None:
        is_training = kwargs.get("training", len(args) > 5 and args[5])
        if not is_training or len(args) < 2 or any(args[1] is norm.running_mean for norm in self._norms):
            return
        self.suspect, self.names_first_dimension, x = "batch_norm", True, args[0]
        has_one_value = x.dim() > 1 and x.numel() == x.shape[1] and self._samples == 1  # torch would raise
        if has_one_value or self._is_per_sample(x):
            raise UsageError(_REFUSAL.format("batch_norm"))

    def _note_reduction(self, name: str, args: Sequence[Any], kwargs: Any) -> bool:
        """Returns whether the call names the first dimension of a tensor that may hold the samples."""
        x, dims = args[0], args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis"))
        if not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or x.is_nested:
            return False
        if not x.dim() or not x.is_floating_point() or len(x) % self._samples:
            return False
        dims = dims if isinstance(dims, Sequence) else [dims]
        is_first = any(type(dim) is int and dim % x.dim() == 0 for dim in dims)
        if is_first or any(dim is None for dim in dims):
            self.suspect = self.suspect or name
        self.names_first_dimension |= is_first
        return is_first


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and "dropout" in name_of(function) and args:
            return args[0]
        return function(*args, **(kwargs or {}))


class CouplingCheck:
    """Checks once that a model treats each sample by itself, apart from its BatchNorm modules."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[[Any], Any],
        device: torch.device,
        around_run: Callable[[], AbstractContextManager[Any]],
        *,
        returns_loss: bool,
    ) -> None:
        """`forward` runs the model on inputs, and `around_run` undoes the side effects of that."""
        self._forward, self._device, self._around_run = forward, device, around_run
        self._model = model
        self._norms = [module for module in model.modules() if isinstance(module, BatchNormBase)]
        self._is_done = any(norm.running_mean is None for norm in self._norms)  # these always use the batch
        self._earlier: list[Tensor] = []  # a single sample of integers, which waits for a second one
        self._returns_loss = returns_loss
        self._watch: _Watch | None = None
        self._first_step: int | None = None  # of a pipeline
        self.unproven: str | None = None  # a suspect call in a model that returns its loss, for a probe to `settle`
        self.refusal: str | None = None

    def settle(self, *, is_coupled: bool) -> None:
        self.refusal, self.unproven = _REFUSAL.format(self.unproven) if is_coupled else None, None

    def mark_as_samples(self, inputs: Any) -> None:
        """Takes the inputs of a forward, once they are on the device."""
        if self._watch:
            self._watch.mark_as_samples(inputs)

    @contextmanager
    def watching(self, batch: MicroBatch, step: int, *, is_stage: bool) -> Iterator[None]:
        """Surrounds a training forward on a part of a batch, and may set `refusal`."""
        if is_stage and self._first_step is None:
            self._first_step = step
        self._is_done |= is_stage and step != self._first_step  # a rank may run several stages in a step
        if self._is_done:
            yield
            return
        self._watch = watch = _Watch(batch, self._norms, is_stage=is_stage)
        try:
            with watch:
                yield
        finally:
            self._watch = None
        self._is_done = not is_stage
        if not watch.suspect or watch.communicates or is_stage:
            return
        if self._returns_loss:
            if watch.names_first_dimension and not _may_hold_sequences(tensors_of(batch.inputs)):
                self.unproven = watch.suspect
        elif self._couples_samples(batch):
            self.refusal = _REFUSAL.format(watch.suspect)

    @torch.no_grad()
    def _couples_samples(self, batch: MicroBatch) -> bool:
        tensors, size = [tensor for tensor in tensors_of(batch.inputs) if tensor.dim()], batch.samples
        if not tensors or any(len(tensor) != size or tensor.layout != torch.strided for tensor in tensors):
            return False
        others = self._other_samples(tensors)
        if others is None:
            return False
        same = [torch.cat([tensor, tensor]) for tensor in tensors]
        changed = [torch.cat(pair) for pair in zip(tensors, others, strict=True)]
        outputs = [self._run(batch, inputs) for inputs in (same, same, changed)]
        if not outputs[0] or len({len(each) for each in outputs}) > 1:
            return False
        # Only the first tensor is surely a prediction. Later ones may be statistics, such as a router's.
        first, again, second = (each[0] for each in outputs)
        if len(first) != 2 * size or _differ(first, again) or not _differ(first[:size], second[:size]):
            return False
        return not self._may_be_time_major(batch, same, changed, first)

    def _other_samples(self, tensors: list[Tensor]) -> list[Tensor] | None:
        """Returns other inputs of the same shapes. Integers may be indices, so they only come from real samples."""
        earlier, self._earlier = self._earlier, []
        if earlier and [each.shape for each in earlier] == [each.shape for each in tensors]:
            return earlier
        if len(tensors[0]) == 1 and not any(tensor.is_floating_point() for tensor in tensors):
            if not earlier:
                self._earlier, self._is_done = [tensor.clone() for tensor in tensors], False
            return None
        return [(tensor * 0.5 if tensor.is_floating_point() else tensor)[:1].expand_as(tensor) for tensor in tensors]

    def _may_be_time_major(self, batch: MicroBatch, same: list[Tensor], changed: list[Tensor], output: Tensor) -> bool:
        """Whether the model treats each index of its inputs' second dimension by itself."""
        if any(tensor.dim() < 2 or tensor.shape[1] != same[0].shape[1] for tensor in same):
            return False
        width = same[0].shape[1]
        if output.dim() < 2 or output.shape[1] % width:
            return False
        if width == 1:
            return _may_hold_sequences(same)
        for altered, observed in ((0, -1), (-1, 0)):
            inputs = [tensor.clone() for tensor in same]
            for tensor, source in zip(inputs, changed, strict=True):
                tensor[:, altered] = source[:, altered]
            found = self._run(batch, inputs)
            if found and found[0].shape == output.shape and _differ(output[:, observed], found[0][:, observed]):
                return False
        return True

    def _run(self, batch: MicroBatch, tensors: list[Tensor]) -> list[Tensor]:
        """Runs the model on other inputs. Returns its floating-point outputs, or none if it fails or is random."""
        remaining = iter(tensors)
        inputs = map_leaves(
            lambda leaf: next(remaining).clone() if isinstance(leaf, Tensor) and leaf.dim() else leaf, batch.inputs
        )
        with self._around_run(), without_float8(self._model), ExitStack() as stack:
            for norm in self._norms:
                stack.enter_context(eval_mode(norm))
            states = generator_states(self._device), random.getstate()
            try:
                with _NoDropout():
                    output = self._forward(inputs)
            except Exception:  # the model never promised to accept these inputs
                return []
            if states != (generator_states(self._device), random.getstate()):
                return []
            return [each.clone() for each in tensors_of(output) if each.dim() and each.is_floating_point()]


def _may_hold_sequences(tensors: Sequence[Tensor]) -> bool:
    """Whether the first dimension of these inputs could be time: of feature vectors, or of token ids."""
    return any(tensor.dim() == (3 if tensor.is_floating_point() else 2) for tensor in tensors)


def _differ(one: Tensor, other: Tensor) -> bool:
    """Whether two outputs differ by more than rounding, for which the kernels may depend on the other samples."""
    if one.shape != other.shape:
        return False
    tolerance = 5e-2 if one.itemsize < 4 else 5e-3
    return bool((one.float() - other.float()).norm() > tolerance * one.float().norm() + 1e-5)
