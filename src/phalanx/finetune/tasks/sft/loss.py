"""The job's loss: the model's own, computed without its logits.

While training, the head only hands over its input, and the loss applies it to the labelled positions (head.py).
probes.py decides whether that gives the model's own loss; where it does not, the model keeps its head.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from phalanx.finetune.data.packing import IGNORED
from phalanx.finetune.tasks.sft.head import LogitTransform, head_loss
from phalanx.finetune.tasks.sft.router import RouterLoss
from phalanx.model.fusion import use_sparse_gradients
from phalanx.model.huggingface import inside_token_wrapper
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.tensor import VocabShard
from phalanx.runtime.device import host_copy_of, upload


class CausalLMLoss:
    """A `loss_fn` for the engine, valid inside `installed()`. Without a `transform` it reads the model's logits."""

    def __init__(self, model: Any, transform: LogitTransform | None) -> None:
        self.model, self.transform = model, transform
        self.vocabulary: VocabShard | None = None  # under tensor parallelism
        self.compiles = self.fuses = self.on_gpu = self.looks_up_sparsely = False
        self._head = model.get_output_embeddings()
        self._hidden: Tensor | None = None
        self._router = RouterLoss(model)

    @contextmanager
    def installed(self) -> Iterator[None]:
        # transformers ignores the positions that isolate documents once there is a cache.
        hook = self.model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {**kwargs, "use_cache": False}), with_kwargs=True
        )
        with hook, ExitStack() as undo:
            if self.transform:
                wrap_method(self._head, "forward", self._hand_over, undo, Order.ENTRY)
            if self.looks_up_sparsely:
                use_sparse_gradients(self.model, undo)
            yield

    def __call__(self, output: Any, target: Mapping[str, Tensor]) -> tuple[Tensor, int]:
        # The batch came from the host, so its labels can be counted there without waiting for the GPU.
        known = host_copy_of(labels := target["labels"])
        places = upload(((labels if known is None else known).flatten() != IGNORED).nonzero()[:, 0], labels.device)
        labels, count = labels.flatten()[places], len(places)
        if self.transform:
            hidden, self._hidden = self._hidden, None
            assert hidden is not None
            total = head_loss(
                hidden.flatten(0, -2).index_select(0, places),
                self._head.weight,
                inside_token_wrapper(self._head).bias,
                labels,
                self.transform,
                self.vocabulary,
                compiles=self.compiles,
                fuses=self.fuses,
                on_gpu=self.on_gpu,
            )
        else:
            total = cross_entropy(output.logits.flatten(0, -2)[places].float(), labels, reduction="sum")
        if (router_loss := self._router(output, target.get("lengths"), target["labels"].shape[-1])) is not None:
            total = total + self._router.weight * router_loss * count
        return total, count

    def _hand_over(self, _: Any, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return hidden.new_zeros(*hidden.shape[:-2], 0, inside_token_wrapper(self._head).out_features)
