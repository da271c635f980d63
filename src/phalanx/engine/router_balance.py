"""Makes a router's load-balancing loss that of the whole batch, however ranks and micro-batches divide it.

The model gets the whole batch's value, as a leaf that leads to no weight. The gradient is added to the loss afterwards:
each part's own sums, times the derivative of all parts' losses by that value. Both the value and that derivative must
be known before the first backward pass, and there are two ways to learn them:

- The ranks *join* in each call of the model, and again before the backward pass. That needs a batch in one piece on
  each rank, as in a manual loop.
- A step with several micro-batches, or with a pipeline, first *counts*: it runs all forward passes once more.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.distributed import Group
from phalanx.distributed.layout import even_run
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, map_leaves
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.losses import Term
from phalanx.model.router_loss import (
    SWITCH,
    RouterCall,
    RouterFunctions,
    RouterSums,
    in_trial,
    is_counting,
    of_whole_batch,
)
from phalanx.parallel.context import CutTensor, own_rows
from phalanx.parallel.zero import EVAL, CollectiveScheduler
from phalanx.runtime.torch_private import DisableTorchFunction

Sums = dict[str, Tensor]
TermOf = Callable[..., Term]  # takes a micro-batch and, in a pipeline, what stands for the model

# A rank that is in a later one of these calls waits for the ranks that are still in an earlier one.
_EVALUATION, _FORWARD, _BACKWARD = (f"the router loss of {each}" for each in ("an evaluation", "a batch", "a gradient"))
_NONLINEAR = "nonlinear"


class RouterBalance:
    def __init__(self, model: nn.Module, mesh: Mesh, collectives: CollectiveScheduler) -> None:
        self._functions, self._mesh, self._collectives = RouterFunctions(model), mesh, collectives
        self._is_wrapped = not is_hugging_face(base_of(model), "PreTrainedModel")  # then its code may switch them on
        self._was_used: dict[bool, bool] = {}  # in evaluation and in training
        self._totals: Sums | None = None  # of the step's calls of the loss function; None while the ranks join
        self._is_whole = False  # whether the step's batch is in one piece
        self._values: list[Tensor] = []  # what the last forward pass got
        self._gradient: Tensor | None = None  # a zero, to be added to that pass's loss
        self._joined = WeakIdKeyDictionary()  # by leaf: its number, and its part's zero, until the backward pass
        self._shape: Sequence[int] = ()  # of the whole sequences that a context group has last run
        self._exchanges = 0
        self._sent: Sums = {}
        self._received: Sums = {}
        for call in (_EVALUATION, _FORWARD, _BACKWARD) if self._functions else ():
            mesh.sync.offer(call, self._add_up)

    @property
    def joins(self) -> bool:
        """Whether the ranks may meet between a forward and its backward pass."""
        return bool(self._functions) and self._totals is None and self._mesh.copies.size > 1

    def expects(self, batches: Sequence[MicroBatch], *, trains: bool) -> bool:
        """Whether the model is likely to compute a router loss on these micro-batches."""
        if not self._functions:
            return False
        default = self._functions.are_switched_on or self._was_used.get(trains, self._is_wrapped)
        given = (batch.inputs.get(SWITCH) if isinstance(batch.inputs, Mapping) else None for batch in batches)
        return any(default if each is None else each for each in given)

    @contextmanager
    def step(self, reports: Sequence[Any], count_all: Callable[[], list[Sums]], *, trains: bool) -> Iterator[None]:
        """Surrounds a step. `count_all` runs `count` on this rank's micro-batches, and undoes the side effects."""
        mesh, most = self._mesh, max(report["batches"] for report in reports)
        self._is_whole = most <= 1 and mesh.data_size == mesh.context_size == 1
        is_expected = any(report["routes"] for report in reports) and not self._is_whole
        try:
            if not is_expected:
                self._totals = {}
            elif most > 1 or mesh.pipeline_size > 1:
                self._totals = {}
                with torch.set_grad_enabled(trains), _counting():
                    self._totals = self._total(count_all())
            yield
        finally:
            self._totals, self._is_whole, self._gradient = None, False, None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Surrounds the model and its loss. Unless the backward pass follows at once, their collectives end with it."""
        is_separate = self.joins or is_counting.get()
        if is_separate:
            self._collectives.begin_pass(EVAL)
        if self.joins:
            with self._standing_in(self._join):
                yield
            self._learn(bool(self._values))
        elif self._functions and self._totals is not None and not (self._is_whole or is_counting.get()):
            with self._standing_in(self._look_up):
                yield
        else:
            yield
        if is_separate:
            self._collectives.end_pass()

    def as_written(self) -> AbstractContextManager[None]:
        """Surrounds a prediction, in which each micro-batch keeps its own router loss."""
        return self._functions.replaced(RouterCall.run)

    def with_gradient(self, loss: Tensor) -> Tensor:
        """Adds the router losses' gradient to a loss that is about to be backpropagated. Its value stays the same."""
        gradient, self._gradient = self._gradient, None
        if gradient is not None:
            return loss + gradient
        if not (self.joins and (joined := dict(self._joined.items()))):
            return loss
        with DisableTorchFunction():
            slopes = zip(joined.values(), _slopes(loss, list(joined)), strict=True)
            totals = self._sum(_BACKWARD, {number: slope for (number, _), slope in slopes if slope is not None})
            for leaf, (number, zero) in joined.items():
                if number in totals:
                    loss = loss + (totals[number][0] * zero).to(loss.dtype)
                    del self._joined[leaf]
        return loss

    def in_stages(self, term_of: TermOf) -> TermOf:
        """Returns what a pipeline runs on each micro-batch, where forward and backward passes overlap."""

        def run(*arguments: Any) -> Term:
            with self._functions.replaced(RouterCall.run), self.forward_pass():  # for tracing, also of a whole batch
                term = term_of(*arguments)
            return replace(term, sum=self.with_gradient(term.sum))

        return run if self._functions else term_of

    # Counting

    def count(self, term_of: TermOf, batch: MicroBatch, *model: Any) -> Sums:
        """Runs a micro-batch for the sums of each router loss, each followed by the loss's derivative by it."""
        found: list[tuple[str, Tensor, Tensor]] = []

        def note(key: str, sums: RouterSums) -> Tensor:
            leaf = sums.loss_of(sums.vector.detach()).float().requires_grad_(torch.is_grad_enabled())
            found.append((key, sums.vector.detach(), leaf))
            return leaf

        inputs, target = map_leaves(_cloned, (batch.inputs, batch.target))  # the model may write to them
        with self._standing_in(note):
            loss = term_of(batch._replace(inputs=inputs, target=target), *model).sum
        counted: Sums = {}
        with DisableTorchFunction():
            leaves = [leaf for _, _, leaf in found]
            for (key, vector, _), slope in zip(found, _slopes(loss, leaves, create_graph=True), strict=True):
                counted[key] = torch.cat([vector, vector.new_zeros(1) if slope is None else slope.detach()])
                if slope is not None and any(each is not None for each in _slopes(slope.sum(), leaves)):
                    counted[_NONLINEAR] = vector.new_zeros(1)
        return counted

    def _total(self, parts: Sequence[Sums]) -> Sums:
        own: Sums = {}
        for key, vector in (item for part in parts for item in part.items()):
            own[key] = own[key] + vector if key in own else vector
        totals = self._sum(_FORWARD, own)
        if _NONLINEAR in totals:
            raise UsageError(
                "the loss is not linear in the router's aux_loss, so it cannot be put together from micro-batches; add "
                "a multiple of aux_loss, or use one micro-batch a rank and no pipeline"
            )
        self._learn(bool(totals))
        return totals

    # In the place of the model's loss function

    @contextmanager
    def _standing_in(self, value_of: Callable[[str, RouterSums], Tensor]) -> Iterator[None]:
        """`value_of` gets a key that is equal for the same call on other parts of the batch."""
        if not in_trial.get():
            self._values, self._gradient = [], None
        with ExitStack() as undo:
            for model in self._functions.models if self._mesh.context.size > 1 else ():
                undo.enter_context(model.register_forward_pre_hook(self._note_shape, with_kwargs=True))
            undo.enter_context(
                self._functions.replaced(partial(self._stand_in, value_of, count(), cycle(self._values)))
            )
            yield

    def _note_shape(self, _: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for tokens in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
            self._shape = tokens.shape[:2] if isinstance(tokens, Tensor) else self._shape

    def _stand_in(
        self,
        value_of: Callable[[str, RouterSums], Tensor],
        numbers: Iterator[int],
        held: Iterator[Tensor],
        call: RouterCall,
    ) -> Tensor:
        if in_trial.get():  # a probe must find that the value does not depend on its part of the batch
            return of_whole_batch(next(held).clone()) if self._values else call.zero()
        sums = _sums_of(call, self._mesh.context, self._shape)
        with DisableTorchFunction():  # a loss trace then takes the value for a constant
            value = value_of(f"{next(numbers)}:{len(sums.vector)}", sums)
            self._values.append(value)  # a second run of the model must lead to the same leaf
        return of_whole_batch(value.clone())

    def _join(self, key: str, sums: RouterSums) -> Tensor:
        trains = sums.vector.requires_grad
        total = self._sum(_FORWARD if torch.is_grad_enabled() else _EVALUATION, {key: sums.vector.detach()})[key]
        leaf = sums.loss_of(total).float().requires_grad_(trains)
        if trains:
            self._joined[leaf] = f"{self._exchanges}:{key}", _zero_with_gradient(sums, total)
        return leaf

    def _look_up(self, key: str, sums: RouterSums) -> Tensor:
        assert self._totals is not None
        if key not in self._totals:
            raise UsageError(
                "the model computed a router loss, which must be known before a step that is split over ranks or "
                f"micro-batches; set {SWITCH}=True in the model's config or in the step's inputs"
            )
        total, slope = self._totals[key][:-1], self._totals[key][-1]
        if sums.vector.requires_grad:
            zero = (slope * _zero_with_gradient(sums, total)).float()
            self._gradient = zero if self._gradient is None else self._gradient + zero
        return sums.loss_of(total).float()

    def _learn(self, is_used: bool) -> None:
        trains = torch.is_grad_enabled()
        self._was_used[trains] = self._was_used.get(trains) or is_used

    # Sums over the ranks

    def _sum(self, call: str, own: Sums) -> Sums:
        """Adds up the vectors of the ranks that make this call. The others add nothing, wherever they next wait."""
        self._sent = own
        self._mesh.sync.attend(call, {key: len(vector) for key, vector in own.items()})
        self._sent = {}
        return self._received

    def _add_up(self, by_rank: Sequence[Mapping[str, int] | None]) -> None:
        sizes = dict(sorted(item for each in by_rank if each for item in each.items()))
        own = {} if by_rank[self._mesh.rank] is None else self._sent
        self._exchanges, self._received = self._exchanges + 1, {}
        if sizes:
            zeros = partial(torch.zeros, dtype=torch.float64, device=self._mesh.device)
            with DisableTorchFunction():
                vector = torch.cat([own[key] if key in own else zeros(size) for key, size in sizes.items()])
                self._mesh.copies.all_reduce(vector, what="sum of the routers' statistics").wait()
                self._received = dict(zip(sizes, vector.split(list(sizes.values())), strict=True))


@contextmanager
def _counting() -> Iterator[None]:
    token = is_counting.set(True)
    try:
        yield
    finally:
        is_counting.reset(token)


def _sums_of(call: RouterCall, context: Group, shape: Sequence[int]) -> RouterSums:
    """Returns this rank's part. A context rank gets the whole mask, and the logits of its own tokens or of all."""
    mask, copies = call.arguments.get("attention_mask"), 1
    if context.size > 1 and "gate_logits" in call.arguments:
        logits = call.arguments["gate_logits"]
        call = call.but(gate_logits=tuple(own_rows(x).values if isinstance(x, CutTensor) else x for x in logits))
        if call.arguments["gate_logits"][0].shape[-2] == math.prod(shape if mask is None else mask.shape):
            copies = context.size
        elif mask is not None:
            call = call.but(attention_mask=mask.narrow(1, *even_run(mask.shape[1], context.size, context.rank)))
    sums = call.sums()
    if sums is None:
        raise UsageError(
            f"the router loss in {call.function.__module__} is of no known kind, so it cannot be put together from a "
            f"batch that is split over ranks or micro-batches; set {SWITCH} to false"
        )
    return sums._replace(vector=sums.vector / copies)


def _zero_with_gradient(sums: RouterSums, total: Tensor) -> Tensor:
    """Returns a zero whose gradient is that of the whole batch's loss, through this part's tokens."""
    loss = sums.loss_of(total + (sums.vector - sums.vector.detach()))
    return loss - loss.detach()


def _slopes(loss: Tensor, leaves: Sequence[Tensor], *, create_graph: bool = False) -> list[Tensor | None]:
    """Returns a loss's derivative by each leaf, as a vector of one. Autograd visits only the scalars between them."""
    wanted = [leaf for leaf in leaves if leaf.requires_grad and loss.requires_grad]
    options: Any = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
    found = dict(zip(wanted, torch.autograd.grad(loss, wanted, **options), strict=True)) if wanted else {}
    return [None if found.get(leaf) is None else found[leaf].double().view(1) for leaf in leaves]


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
