"""Next-token cross-entropy, computed without materializing the logits.

During training the head only records its input, and the loss applies it to the labelled positions (parallel/head.py).
probes.py decides whether that gives the model's own loss; where it does not, the model keeps its head.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from phalanx.finetune.data.packing import IGNORED
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.finetune.tasks.sft.router import RouterLoss
from phalanx.model.fusion import use_sparse_gradients
from phalanx.model.huggingface import inside_token_wrapper
from phalanx.model.patching import Order, wrap_method
from phalanx.model.results import Loss
from phalanx.model.router_loss import is_counting
from phalanx.parallel.context import OwnRows, own_rows
from phalanx.parallel.head import head_loss
from phalanx.runtime.device import host_copy_of, upload


class CausalLMLoss:
    """A `loss_fn` for the engine, valid inside `installed()`."""

    def __init__(self, model: Any, options: LossOptions) -> None:
        self._model, self._options = model, options
        self._head = model.get_output_embeddings()
        self._hidden: Tensor | None = None
        self._router = RouterLoss(model)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self._options.transform:
                wrap_method(self._head, "forward", self._record_hidden, undo, Order.ENTRY)
            if self._options.sparse_embedding_grads:
                use_sparse_gradients(self._model, undo)
            self._router.install(undo)
            yield

    def __call__(self, output: Any, target: Mapping[str, Tensor]) -> tuple[Tensor, int] | Loss:
        positions = labelled_positions(target["labels"])
        labels, count = target["labels"].flatten()[positions], len(positions)
        if is_counting.get():
            return self._router_loss_alone(count, output, target)
        if (rows := self._take_hidden(positions)) is not None:
            total = rows.sum(head_loss(rows.values, labels=rows.own(labels), **self._head_options()))
        else:
            total = cross_entropy(output.logits.flatten(0, -2)[positions].float(), labels, reduction="sum")
        return self._with_router_loss(total, count, output, target), count

    def _take_hidden(self, positions: Tensor) -> OwnRows | None:
        """Returns this rank's share of the head's input at these positions, or None if the model has its logits."""
        if not self._options.transform:
            return None
        hidden, self._hidden = self._hidden, None
        assert hidden is not None
        return own_rows(hidden.flatten(0, -2).index_select(0, positions)).balanced()

    def _head_options(self) -> dict[str, Any]:
        """Returns the other arguments of `head_inputs`."""
        options = self._options
        return {
            "weight": self._head.weight,
            "bias": inside_token_wrapper(self._head).bias,
            "transform": options.transform,
            "shard": options.vocab_shard,
            "compiles": options.compile,
            "fuses": options.fuse,
            "on_gpu": options.on_gpu,
        }

    def _with_router_loss(self, total: Tensor, count: int, output: Any, target: Mapping[str, Tensor]) -> Tensor:
        router_loss = self._router(output, target.get("lengths"), target["labels"].shape[-1])
        return total if router_loss is None else total + self._router.weight * router_loss * count

    def _router_loss_alone(self, count: int, output: Any, target: Mapping[str, Tensor]) -> Loss:
        """Spares the head in the pass in which the engine only counts the routed tokens."""
        self._hidden, zero = None, torch.zeros((), device=target["labels"].device)
        return Loss(self._with_router_loss(zero, count, output, target), count)

    def _record_hidden(self, _: Any, hidden: Tensor) -> Tensor:
        """Replaces the head's forward, and returns logits for no position."""
        self._hidden = hidden
        return hidden.new_zeros(*hidden.shape[:-2], 0, inside_token_wrapper(self._head).out_features)


def labelled_positions(labels: Tensor) -> Tensor:
    """Returns indices into the flattened labels. It reads their CPU copy, so the host does not wait for the GPU."""
    on_cpu = host_copy_of(labels)
    is_labelled = (labels if on_cpu is None else on_cpu).flatten() != IGNORED
    return upload(is_labelled.nonzero()[:, 0], labels.device)
