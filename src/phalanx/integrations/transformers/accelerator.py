"""The `Accelerator` through which a trainer reaches the engine and the other ranks.

It counts data-parallel ranks only. Its gathers take tensors of unequal lengths, and leave out a rank without samples.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from phalanx.errors import UsageError
from phalanx.integrations import scalars
from phalanx.integrations.transformers.loaders import PreparedLoader
from phalanx.integrations.transformers.optimizer import EngineOptimizer
from phalanx.integrations.transformers.run import TrainerRun
from phalanx.model.batch import leaves_of, map_leaves
from phalanx.parallel.context import make_whole
from phalanx.runtime.torch_private import DisableTorchFunction


class EngineAccelerator(Accelerator):
    run: TrainerRun

    @classmethod
    def adopt(cls, accelerator: Any, run: TrainerRun) -> None:
        accelerator.__class__, accelerator.run = cls, run

    @property
    def num_processes(self) -> int:
        """Inside `compute_loss` it is 1, so that the loss is one process's and is not scaled for DDP's average."""
        return 1 if self.run.is_in_loss else self.run.layout.size

    @property
    def process_index(self) -> int:
        return 0 if self.run.is_in_loss else self.run.layout.rank

    # Preparing

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        kinds: dict[type, Callable[[Any], Any]] = {
            DataLoader: self.prepare_data_loader,
            nn.Module: self.prepare_model,
            Optimizer: self.prepare_optimizer,
        }
        prepared = [next((f(each) for kind, f in kinds.items() if isinstance(each, kind)), each) for each in objects]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *_: Any, **__: Any) -> PreparedLoader:
        return self.run.prepare_loader(data_loader, self.dataloader_config)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if model is not self.run.trainer.model:
            if not evaluation_mode and any(parameter.requires_grad for parameter in model.parameters()):
                raise UsageError(
                    f"the engine trains only trainer.model, and accelerator.prepare got another, a "
                    f"{type(model).__name__}; make it a submodule, or pass evaluation_mode=True to prepare_model"
                )
            self.run.host_frozen(model)
        self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> EngineOptimizer:
        prepared = optimizer if isinstance(optimizer, EngineOptimizer) else EngineOptimizer(optimizer)
        self._optimizers.append(prepared)
        return prepared

    # A step

    def backward(self, loss: Tensor, **options: Any) -> None:
        self.run.backward(loss)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        yield  # the engine decides when gradients are reduced

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        """The engine clips in its update. The tensor that this returns gets the norm then."""
        if norm_type != 2 or max_norm not in (self.run.trainer.args.max_grad_norm, float("inf")):
            raise UsageError("the engine clips all gradients together, by their 2-norm; set max_grad_norm")
        return self.run.grad_norm

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return model.state_dict()

    # Collectives

    def wait_for_everyone(self) -> None:
        self.run.probes.collective(partial(self.run.ranks.wait_for_all, "accelerator.wait_for_everyone()"))

    def gather(self, tensor: Any) -> Any:
        """Concatenates the ranks' tensors. A scalar sum or mean over a rank's samples becomes that over all samples."""
        return self.run.probes.collective(partial(self._gather, make_whole(tensor)))

    def _gather(self, tensor: Any) -> Any:
        if (losses := self.run.take_evaluation_losses(tensor)) is not None:
            return losses
        trace, share = self.run.trace, self.run.share
        part = trace.describe(tensor) if trace else None
        with DisableTorchFunction():
            own = _plain(tensor), part, share.own if share else 0
            by_rank = self._of_shares(own, "accelerator.gather()")
            if part and all(each for _, each, _ in by_rank):
                _, parts, samples = zip(*by_rank, strict=True)
                return tensor.new_tensor([scalars.combine(parts, samples)])
            return map_leaves(_concatenate, tensor, *(each for each, _, _ in by_rank))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if (losses := self.run.take_evaluation_losses(input_data)) is not None:
            return losses[: self.run.share.total if self.run.share else None]
        if use_gather_object or not all(isinstance(leaf, Tensor) for leaf in leaves_of(input_data)):
            gather = partial(self._of_shares, make_whole(input_data), "accelerator.gather_for_metrics()")
            return [item for items in self.run.probes.collective(gather) for item in items]
        return self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def combine(own: Tensor, *by_rank: Tensor) -> Tensor:
            stacked = torch.stack(by_rank).to(own.device)
            total = stacked.amax(0) if reduction == "max" else stacked.sum(0)
            return (total / len(by_rank) if reduction == "mean" else total) * (1 if scale == 1 else scale)

        tensor = make_whole(tensor)
        with DisableTorchFunction():
            by_rank = self.run.probes.collective(partial(self._of_shares, _plain(tensor), "accelerator.reduce()"))
            return map_leaves(combine, tensor, *by_rank)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        if self.run.probes.trace:
            return tensor
        tensors: list[Tensor] = []
        recursively_apply(tensors.append, tensor)
        own = [each.shape[dim] if -each.dim() <= dim < each.dim() else 0 for each in tensors]
        by_rank = self.run.ranks.sync.synchronize("accelerator.pad_across_processes()", own)
        missing = iter([max(sizes) - sizes[0] for sizes in zip(own, *filter(None, by_rank), strict=True)])

        def pad(each: Tensor) -> Tensor:
            if not (length := next(missing)):
                return each
            later_dims = (0, 0) * (each.dim() - 1 - dim % each.dim())
            return functional.pad(each, (*later_dims, *((length, 0) if pad_first else (0, length))), value=pad_index)

        return recursively_apply(pad, tensor)

    def _of_shares(self, value: Any, call: str) -> list[Any]:
        run = self.run
        if run.layout.size == 1:
            return [value]
        is_counted = run.ranks.rank in run.layout.leaders and (run.share is None or run.share.own > 0)
        return run.layout.of_shares(run.ranks.all_gather(value if is_counted else None, call))


def _plain(tree: Any) -> Any:
    """Turns a mapping of another class into a dict, which any rank accepts."""
    return dict(tree) if hasattr(tree, "keys") else tree


def _concatenate(own: Any, *by_rank: Any) -> Any:
    if not isinstance(own, Tensor):
        return own
    parts = [torch.atleast_1d(part.detach()) for part in by_rank]
    if len({part.shape[1:] for part in parts}) > 1:
        shapes = ", ".join(str(tuple(part.shape)) for part in parts)
        raise UsageError(f"accelerator.gather() got the shapes {shapes}; use accelerator.pad_across_processes first")
    return torch.cat(parts).to(own.device)
