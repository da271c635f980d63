"""Refuses a model whose blocks give other results when their sequences are cut.

No list of layers could be complete, so an experiment decides: the model runs on whole sequences and on cut ones, and
each block's results are compared. It has stand-in weights, so only the context group communicates. It runs on a few
tokens first, and again whenever a sequence is the longest so far, up to a limit that keeps it cheap.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed import Group
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.transports.base import Work
from phalanx.distributed.transports.single_rank import DONE
from phalanx.errors import ClusterError, UsageError, first_line
from phalanx.model.batch import MicroBatch, place, tensors_of
from phalanx.model.huggingface import passes_cache
from phalanx.model.patching import Order, untraced, wrap_method
from phalanx.model.precision import DTYPES
from phalanx.parallel.context.collectives import all_gather
from phalanx.parallel.context.model import ContextParallelModel
from phalanx.parallel.context.stand_ins import repeatable, stand_in_weights
from phalanx.parallel.context.tensors import make_whole
from phalanx.parallel.context.trial import Run, Trial
from phalanx.parallel.context.trial_inputs import Inputs, as_call, is_text_call
from phalanx.runtime.device import seeded
from phalanx.runtime.torch_private import DisableTorchFunction, is_in_backward

Scope = Callable[[], AbstractContextManager[Any]]
Size = tuple[int, int] | None  # rows and length. None stands for the inputs as they are.
_MOST_TOKENS = 4096
_MOST_ELEMENTS = 2**28  # of the widest activation, which is usually the logits
_ATTEMPTS = 3  # rounding may route a token to another expert, but not each time
_ADVICE = "use tensor.size or activation_checkpointing instead"


@dataclass
class _Passed:
    """What is known of one kind of call."""

    sizes: set[Any] = field(default_factory=set)
    longest: int = 0
    needs_real_inputs: bool = False
    counts_places: nn.Module | None = None


class _CannotRun(Exception):
    """The model does not run on whole sequences with the stand-ins, so nothing can be compared."""


class ContextCheck:
    def __init__(self, model: nn.Module, context: ContextParallelModel, mesh: Mesh, around_trial: Scope) -> None:
        """`around_trial` runs the layers as they were written, but for `context`, and undoes their side effects.

        The parameters must still have their whole shapes.
        """
        self._model, self._context, self._mesh, self._around_trial = model, context, mesh, around_trial
        self._names = {module: name for name, module in model.named_modules()}
        self._shapes: dict[Tensor, torch.Size] = {parameter: parameter.shape for parameter in model.parameters()}
        widths = {size for shape in self._shapes.values() for size in shape}
        # Each rank has a prime number of tokens, which no block of tokens divides, and no layer has as its width.
        primes = (n for n in count(11) if all(n % divisor for divisor in range(2, n)))
        self._short = mesh.context.size * next(n for n in primes if n not in widths)
        self._limit = max(min(_MOST_TOKENS, _MOST_ELEMENTS // max(widths, default=1)), self._short)
        self._passed: dict[Any, _Passed] = {}
        self._depth, self._seeds = 0, count()

    def attach(self, undo: ExitStack) -> None:
        """Checks the calls that a script or another library's loop makes, at the outermost module around the blocks."""
        blocks = set(self._context.plan.blocks)
        for module in self._names:
            if type(module).forward is not nn.Module.forward and not blocks.isdisjoint(module.modules()):
                wrap_method(module, "forward", partial(self._enter, module), undo, Order.ENTRY, in_graph=untraced)

    def is_due(self, batches: Sequence[MicroBatch]) -> bool:
        return any(self._is_due(self._model, as_call(self._model, batch.inputs)) for batch in batches)

    def require_exact(self, batches: Sequence[MicroBatch]) -> None:
        """Checks a step's micro-batches before it begins. Collective in the context group, if that `is_due`."""
        for batch in batches:
            self._require_exact(self._model, as_call(self._model, batch.inputs))

    def _enter(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_new_call = not self._depth and self._context.cuts and not is_in_backward()
        if is_new_call and not passes_cache(args, kwargs) and self._is_due(module, Inputs(args, kwargs)):
            self._require_exact(module, Inputs(args, kwargs))
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1

    def _is_due(self, module: nn.Module, inputs: Inputs) -> bool:
        with DisableTorchFunction():  # or the trace of a loss would think that the model reads the batch size
            return bool(self._due(module, inputs)) or self._unproven(module, inputs) is not None

    def _record_of(self, module: nn.Module, inputs: Inputs) -> _Passed:
        return self._passed.setdefault((module, module.training, inputs.names), _Passed())

    def _due(self, module: nn.Module, inputs: Inputs) -> list[Size]:
        passed, tokens = self._record_of(module, inputs), inputs.tokens
        if tokens is None or passed.needs_real_inputs:
            return [] if _shapes_of(inputs) in passed.sizes else [None]
        rows, length = tokens.shape[:2]
        if not rows or not length:
            return []
        short = min(rows, self._mesh.context.size + 1), min(length, self._short)
        due: list[Size] = [] if short in passed.sizes else [short]
        if min(length, self._limit) > max(passed.longest, self._short):
            due.append((1, min(length, self._limit)))
        return due

    def _unproven(self, module: nn.Module, inputs: Inputs) -> nn.Module | None:
        """Returns a layer that numbers its tokens, if they are more than the experiment has had."""
        is_longer = inputs.tokens is not None and inputs.tokens.shape[1] > self._limit
        return self._record_of(module, inputs).counts_places if is_longer else None

    def _require_exact(self, module: nn.Module, inputs: Inputs) -> None:
        while due := self._due(module, inputs):
            self._depth += 1
            try:
                with repeatable(module, self._mesh.device):
                    self._check(module, inputs, due[0])
            finally:
                self._depth -= 1
        if layer := self._unproven(module, inputs):
            raise UsageError(
                f"context.size: {self._describe(layer)} numbers its tokens by itself, which would start anew on each "
                f"rank; give its block the position ids as an argument, or {_ADVICE}"
            )

    def _check(self, module: nn.Module, inputs: Inputs, size: Size) -> None:
        passed, is_short = self._record_of(module, inputs), size is not None and size[1] <= self._short
        real = Inputs(*place(make_whole((tuple(inputs.args), dict(inputs.kwargs))), self._mesh.device))
        for dtype in dict.fromkeys((torch.float32, DTYPES[self._mesh.precision])):  # some kernels need 16 bits
            try:
                cut = self._pass(Trial(module, real, size, dtype, fixes_choices=not is_short or dtype.itemsize < 4))
            except _CannotRun as error:
                obstacle = error
                continue
            passed.sizes.add(size or _shapes_of(inputs))
            passed.longest = max(passed.longest, size[1] if size else 0)
            if size and size[1] == self._short:  # at another length, an `arange` could be one over a layer's width
                passed.counts_places = passed.counts_places or cut.counts_places
            return
        if size is None and isinstance(obstacle.__cause__, UsageError):  # the real call would be refused likewise
            raise obstacle.__cause__
        if size is None:
            raise UsageError(
                f"context.size: {type(module).__name__} cannot be checked for layers that mix tokens, since on these "
                f"inputs and with random weights {obstacle}"
            ) from obstacle.__cause__
        passed.needs_real_inputs = True

    def _pass(self, trial: Trial) -> Run:
        """Returns a run on cut sequences that gives the results of whole ones, or refuses the model."""
        for seed in range(_ATTEMPTS):
            whole = self._run_whole(trial, seed)
            if not seed:
                self._rehearse(trial)
            cut = self._run_cut(trial, seed)
            if (wrong := self._first_wrong(whole, cut)) is None:
                return cut
            may_draw = trial.module.training and not trial.evaluates and not seed  # in a way that we do not know
            if may_draw and self._first_wrong(whole, self._run_whole(trial, seed)) is not None:
                return self._pass(replace(trial, evaluates=True))
        raise UsageError(
            f"context.size: {self._describe(wrong)} mixes tokens, or depends on their places or their number, in a way "
            f"that is not known, and gives other results when its sequences are cut; {_ADVICE}"
        )

    def _run_whole(self, trial: Trial, seed: int) -> Run:
        run = Run(self._context, trial)
        try:
            with self._context.suspended():
                self._call(run, trial, seed)
        except (ClusterError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _CannotRun(f"it raises {type(error).__name__}: {first_line(error)}") from error
        if not run.is_finite:
            raise _CannotRun("its hidden states are not finite")
        if trial.size and is_text_call(trial.module, trial.real) and _has_other_inputs(trial.real):
            own = set(trial.module.modules())
            if any(block in own and block not in run.calls for block in self._context.plan.blocks):
                raise _CannotRun("some of its blocks run only for images")
        return run

    def _run_cut(self, trial: Trial, seed: int) -> Run:
        run = Run(self._context, trial)
        with self._context.cutting():
            self._call(run, trial, seed)
        return run

    def _rehearse(self, trial: Trial) -> None:
        """Runs cut sequences without communication. A rank that raised in a real run would leave the others waiting."""
        run, words, cause = Run(self._context, trial), None, None
        try:
            with self._context.cutting(), _cut_off(self._mesh.context):
                self._call(run, trial, 0)
        except torch.OutOfMemoryError:
            raise
        except UsageError as error:
            words = str(error)
        except Exception as error:
            cause, layer = error, self._describe(run.running[-1] if run.running else trial.module)
            words = (
                f"context.size: {layer} needs whole sequences, and on a rank's part of them raises "
                f"{type(error).__name__}: {first_line(error).rstrip('.')}; {_ADVICE}"
            )
        for refusal in filter(None, self._mesh.same_inputs.exchange(words, what="the check of context.size")):
            raise UsageError(refusal) from cause

    def _call(self, run: Run, trial: Trial, seed: int) -> None:
        device = self._mesh.device
        with (
            self._around_trial(),
            stand_in_weights(trial.module, self._shapes, device, trial.dtype, seed),
            seeded(device, next(self._seeds)),  # two runs then show whether the model draws random numbers
        ):
            run.call(seed)

    def _first_wrong(self, whole: Run, other: Run) -> nn.Module | None:
        """Collective, so that all ranks of the group come to one verdict."""
        group, own = self._mesh.context, [torch.zeros((), device=self._mesh.device), *whole.gaps_to(other)]
        gaps = all_gather(torch.stack(own)[None], group, [1] * group.size, "the check of context.size")
        return whole.first_wrong(gaps.amax(0)[1:].tolist())

    def _describe(self, module: nn.Module | None) -> str:
        name, kind = self._names.get(module), type(module).__name__
        return f"{name} ({kind})" if name else kind


@contextmanager
def _cut_off(group: Group) -> Iterator[None]:
    """Makes the group's all-to-all, which is all that cut layers use, deliver a constant."""

    def all_to_all(output: Tensor, *_: Any, what: str) -> Work:
        output.fill_(0.5)
        return DONE

    vars(group)["all_to_all"] = all_to_all
    try:
        yield
    finally:
        del vars(group)["all_to_all"]


def _shapes_of(inputs: Inputs) -> tuple[Any, ...]:
    return None, *(tensor.shape[1:] for tensor in tensors_of((inputs.args, inputs.kwargs)))


def _has_other_inputs(inputs: Inputs) -> bool:
    return any(tensor.is_floating_point() and tensor.dim() > 1 for tensor in tensors_of(inputs.kwargs))
