"""One run of the check: calls the model, and keeps a few numbers for each token of what the layers give."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.model.batch import leaves_of, map_leaves
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.modes import eval_mode
from phalanx.model.tensor_calls import name_of, tensors_among
from phalanx.parallel.context.model import ContextParallelModel
from phalanx.parallel.context.stand_ins import StandInArithmetic
from phalanx.parallel.context.tensors import make_whole
from phalanx.parallel.context.trial_inputs import Inputs, padding_of, shortened
from phalanx.record import recorder
from phalanx.runtime.torch_private import DisableTorchFunction

# A result is wrong if it is off by more than the first number, and by the second times as much as any earlier block's.
_TOLERANCE, _TOLERANCE_IN_16_BITS = (5e-5, 30.0), (4e-2, 4.0)
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "truediv", "outer", "einsum", "matmul", "pow"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})


@dataclass(frozen=True)
class Trial:
    module: nn.Module
    real: Inputs
    size: tuple[int, int] | None  # the rows and the length; None for the real inputs
    dtype: torch.dtype
    fixes_choices: bool
    evaluates: bool = False

    def inputs(self, seed: int) -> Inputs:
        inputs = shortened(self.module, self.real, *self.size, seed) if self.size else self.real

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return leaf.detach().to(self.dtype if leaf.is_floating_point() else leaf.dtype, copy=True)

        return Inputs(*map_leaves(copy, (tuple(inputs.args), dict(inputs.kwargs))))


class Result(NamedTuple):
    values: Tensor
    span: slice | None  # of the tokens along dimension 1, if they are only this rank's
    blames: nn.Module  # whose code ran last
    decides: bool = False  # whether it leaves a block. The others only tell where in the block a fault begins.
    is_required: bool = False  # whether it must be there on cut sequences, in the same shape


class Run:
    def __init__(self, context: ContextParallelModel, trial: Trial) -> None:
        self._context, self._trial, self._blocks = context, trial, set(context.plan.blocks)
        self._arithmetic = StandInArithmetic(fixes_choices=trial.fixes_choices)
        self._padding = padding_of(trial.module, trial.real) if trial.size else 0
        self.results: dict[Any, Result] = {}
        self.running: list[nn.Module] = []  # after an error, the layer that raised it is the last
        self.calls: Counter[nn.Module] = Counter()
        self.counts_places: nn.Module | None = None  # the first layer that numbers its own tokens

    def call(self, seed: int) -> None:
        root, (args, kwargs) = self._trial.module, self._trial.inputs(seed)
        layers = [*dict.fromkeys(m for block in root.modules() if block in self._blocks for m in block.modules())]
        before = _kept_losses(layers)
        with ExitStack() as undo:
            if self._trial.evaluates:
                undo.enter_context(eval_mode(root))
            for layer in layers:  # a ScriptModule refuses its own methods for this
                undo.enter_context(nn.Module.register_forward_pre_hook(layer, self._before, with_kwargs=True))
                undo.enter_context(nn.Module.register_forward_hook(layer, self._after))
            with self._arithmetic, _PlaceWatch(self._context, self):
                output = root(*args, **kwargs)
        # Only a router's loss passes from transformers' blocks to its output unseen, and the engine sums that.
        if not any(is_hugging_face(module, "PreTrainedModel") for module in root.modules()):
            for place, leaf in enumerate(leaves_of(output)):
                self._keep((None, place), leaf, root, decides=True, is_required=True)
        for key, loss in _kept_losses(layers).items():
            if loss is not before.get(key):
                self._keep(key, loss, key[0], decides=True, is_required=True)

    @property
    def is_finite(self) -> bool:
        hidden = (each.values for each in self.results.values() if each.is_required and each.blames in self._blocks)
        return all(bool(self._without_padding(values).isfinite().all()) for values in hidden)

    def gaps_to(self, other: "Run") -> list[Tensor]:
        """Returns how far each of the other run's results is from this one's, which had whole sequences."""
        return [self._gap(result, other.results.get(key)) for key, result in self.results.items()]

    def first_wrong(self, gaps: Sequence[float]) -> nn.Module | None:
        """Returns the layer at which the results go wrong. Rounding grows from block to block, and a fault jumps."""
        floor, jump = _TOLERANCE_IN_16_BITS if self._arithmetic.has_rounded else _TOLERANCE
        allowed, suspect = floor, None
        for result, gap in zip(self.results.values(), gaps, strict=True):
            if gap > allowed and suspect is None:
                suspect = result.blames
            if result.decides and gap > allowed:
                return suspect
            if result.decides:
                allowed, suspect = max(allowed, jump * gap), None
        return None

    def _before(self, layer: nn.Module, args: Sequence[Any], kwargs: Any) -> None:
        self.calls[layer] += 1
        if self.running:
            first = next(tensors_among((*args, *kwargs.values())), None)
            self._keep((layer, self.calls[layer], None), first, self.running[-1])
        self.running.append(layer)

    def _after(self, layer: nn.Module, _: Any, output: Any) -> None:
        self.running.pop()
        leaves = leaves_of(output)
        if layer in self._blocks:
            recorder.progress()
            for place, leaf in enumerate(leaves):
                self._keep((layer, self.calls[layer], place), leaf, layer, decides=True, is_required=not place)
        elif leaves:
            self._keep((layer, self.calls[layer], 0), leaves[0], layer)

    def _keep(
        self, key: Any, value: Any, blames: nn.Module, *, decides: bool = False, is_required: bool = False
    ) -> None:
        if not isinstance(value, Tensor) or not value.is_floating_point() or not (decides or value.dim() > 2):
            return
        cut, values = self._context.current, value.float()
        is_own = cut and value.dim() > 2 and value.shape[1] == cut.lengths[cut.group.rank]
        values = values @ _projection(value.shape[-1], value.device) if value.dim() > 1 else values.clone()
        self.results[key] = Result(
            make_whole(values), cut.span if cut and is_own else None, blames, decides, is_required
        )

    def _gap(self, result: Result, found: Result | None) -> Tensor:
        whole = result.values.nan_to_num(0, 0, 0)
        error = torch.zeros_like(whole)
        own = (slice(None), found.span) if found and found.span and whole.dim() > 2 else ...
        if found is None or found.values.shape != whole[own].shape:
            return whole.new_tensor(torch.inf if result.is_required else 0)
        error[own] = whole[own] - found.values.nan_to_num(0, 0, 0)
        error, whole = self._without_padding(error), self._without_padding(whole)
        return error.abs().max() / (whole.square().mean().sqrt() + 1e-12) if error.numel() else whole.new_zeros(())

    def _without_padding(self, values: Tensor) -> Tensor:
        return values[:, : -self._padding] if self._padding and values.dim() > 2 else values


def _kept_losses(layers: Sequence[nn.Module]) -> dict[tuple[nn.Module, str], Tensor]:
    """Returns the auxiliary losses that layers have left in their attributes, for a `loss_fn` to read."""
    attributes = (((layer, name), value) for layer in layers for name, value in vars(layer).items())
    named = ((key, value) for key, value in attributes if "loss" in key[1] or "aux" in key[1])
    return {key: value for key, value in named if isinstance(value, Tensor)}


@lru_cache(maxsize=32)
def _projection(width: int, device: torch.device) -> Tensor:
    with DisableTorchFunction(), torch.inference_mode(False):
        return torch.randn(width, 2, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


class _PlaceWatch(TorchFunctionMode):
    """Notices a layer that computes with an `arange` over its tokens. The effect may begin at any length."""

    def __init__(self, context: ContextParallelModel, run: Run) -> None:
        super().__init__()
        self._context, self._run, self._places = context, run, WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, cut = function(*args, **(kwargs or {})), self._context.current
        if cut is None or type(result) is not Tensor:
            return result
        name = name_of(function).strip("_")
        if name == "arange":
            has_places = len(result) == cut.lengths[cut.group.rank]
        else:  # as an index, they only select among the rank's own tokens
            operands = args if name in _ARITHMETIC or name.removeprefix("r") in _ARITHMETIC else args[:1]
            has_places = any(tensor in self._places for tensor in tensors_among(operands))
        if not has_places:
            return result
        is_threshold = name in _COMPARISONS and not isinstance(args[-1], Tensor)
        if result.is_floating_point() or is_threshold:
            self._run.counts_places = self._run.counts_places or self._run.running[-1]
        elif result.dtype != torch.bool:
            self._places[result] = True
        return result
