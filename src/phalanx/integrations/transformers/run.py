"""What a trainer has on the engine: its models, the batch under way, and the loss that is being traced."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import proxy

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from torch.utils.data import DataLoader

from phalanx.config import Config
from phalanx.engine.internals import EngineInternals
from phalanx.errors import ConfigError, UsageError
from phalanx.integrations.loader import Share, SharedLoader
from phalanx.integrations.loss_shares import SharedLoss, in_language_model, note_output
from phalanx.integrations.ranks import DataLayout, LoopRanks
from phalanx.integrations.transformers.hosted_model import HostedModel
from phalanx.integrations.transformers.loaders import PreparedLoader, as_accelerate_prepares
from phalanx.integrations.transformers.probes import LossProbes
from phalanx.integrations.transformers.settings import TrainerSettings
from phalanx.integrations.transformers.step_logs import StepLogs
from phalanx.integrations.transformers.trl_head import faster_fused_head
from phalanx.model.huggingface import base_of, is_hugging_face


class TrainerRun:
    def __init__(self, trainer: Any, settings: TrainerSettings, ranks: LoopRanks, *, has_own_loss: bool) -> None:
        """It holds the trainer weakly, since the models' engines outlive it."""
        self.trainer: Any = proxy(trainer)
        self.settings, self.ranks = settings, ranks
        self.layout, self.has_own_loss = DataLayout.of(settings.given, ranks), has_own_loss
        self.batches_per_step = self.layout.size  # of the per-device size, in a global micro-batch of training
        self.share: Share | None = None  # of the batch under way
        self.training_shares: deque[Share] = deque()  # Trainer fetches a step's batches before it runs the first
        self.trace: SharedLoss | None = None
        self.probes = LossProbes(self.trainer, allows_state=settings.given.per_rank_buffers)
        self.logs = StepLogs(ranks, self.layout)
        self.is_in_loss = False
        self.before_backward: Callable[[Tensor], None] | None = None
        self.backpropagated: list[Tensor] | None = None  # inside a training step: this rank's shares of the loss
        self.evaluation_loss: Tensor | None = None  # of a whole batch, until the loop has gathered it
        self.grad_norm = torch.tensor(torch.nan)
        self._new_host = partial(HostedModel, ranks=ranks, around_forward=self._around_forward)
        self._policy: HostedModel | None = None

    @property
    def policy(self) -> HostedModel:
        """Holds `trainer.model`, which `model_init` replaces for each run."""
        if self._policy is None or self._policy.model is not self.trainer.model:
            if self._policy:
                self._policy.close()
            self._policy = self._new_host(self.trainer.model, owner=self.trainer.accelerator)
        return self._policy

    def config_for(self, model: nn.Module) -> Config:
        return self.settings.engine_config(self.trainer.args, model, reads_head=self.has_own_loss)

    def host_frozen(self, model: nn.Module) -> None:
        """Puts a reference, reward or teacher model on an engine of its own."""
        config = self.config_for(model).model_copy(update={"activation_checkpointing": False})
        if config.pipeline.size > 1:
            raise ConfigError("pipeline.size: a trainer with a second model cannot use a pipeline; use zero.stage 3")
        self._new_host(model, owner=self.trainer.accelerator).open(config)

    # Data

    def prepare_loader(self, source: DataLoader[Any], settings: Any, *, trains: bool = False) -> PreparedLoader:
        batches = self.batches_per_step if trains else self.layout.size
        source = as_accelerate_prepares(source, settings, self.layout.rank)
        batches = 1 if settings.split_batches else batches
        shared = SharedLoader(source, self.ranks, self.layout, batches=batches, pads_alike=self._may_see_padding())
        loader = PreparedLoader(shared, self.trainer.args.device, self._queue if trains else self._begin_batch)
        if not trains:
            loader.around_epoch = self._able_to_run_forward
        return loader

    def _may_see_padding(self) -> bool:
        """A language model under a library's loss masks its padding, and is faster with less of it."""
        trainer, model = self.trainer, base_of(self.trainer.model)
        is_language_model = is_hugging_face(model, "GenerationMixin") and model.main_input_name == "input_ids"
        methods = ("training_step", "compute_loss")
        is_known = all(map(self.probes.is_from_library, methods)) and not trainer.compute_loss_func
        is_masked = is_known and (is_language_model or self.has_own_loss)  # then the loss is TRL's
        return self.settings.given.sync_batch_norm and not is_masked

    def _queue(self, share: Share | None) -> None:
        if share:
            self.training_shares.append(share)

    def _begin_batch(self, share: Share | None) -> None:
        self.share = share

    @contextmanager
    def _able_to_run_forward(self) -> Iterator[None]:
        """Before any training, the model is on an engine only for one loop over the data."""
        policy = self.policy
        if policy.engine is None:
            policy.open(self.config_for(policy.model))
        yield
        if policy.optimizer is None:
            policy.close()

    # The loss

    @contextmanager
    def tracing(self) -> Iterator[None]:
        if self.layout.size == 1 or self.share is None:
            yield
            return
        allows_coupling = not self.settings.given.sync_batch_norm
        self.trace = SharedLoss(self.share, self.ranks, self.layout, allows_coupling=allows_coupling)
        try:
            with self.trace:
                yield
        finally:
            self.trace = None

    def holding_logs(self) -> AbstractContextManager[None]:
        """Surrounds a step. The libraries' own steps log nothing, and so need no exchange."""
        methods = ("training_step", "prediction_step", "compute_loss")
        is_known = all(map(self.probes.is_from_library, methods)) and not self.trainer.compute_loss_func
        if is_known or self.layout.size == 1 or self.share is None:
            return nullcontext()
        return self.logs.holding(self.trainer, self.share)

    def backward(self, loss: Tensor) -> None:
        if self.backpropagated is None or self.policy.engine is None:
            raise UsageError("accelerator.backward() was called outside the trainer's training_step")
        if self.before_backward:
            self.before_backward(loss)
        if self.probes.trace:
            return
        share = self.trace.share_of(loss) if self.trace else loss
        with self.trace.paused() if self.trace else nullcontext():
            scaled = share * self.layout.size  # the engine and Trainer's logs both average over the ranks
            self.policy.engine.backward(scaled)
            self.backpropagated.append(scaled.detach())

    def take_evaluation_losses(self, repeated: Any) -> Tensor | None:
        """Recognizes the loop's copies of a batch's loss, and returns as many as one process would have made."""
        loss, size = self.evaluation_loss, self.trainer.args.eval_batch_size
        if loss is None or not (isinstance(repeated, Tensor) and repeated.shape == (size,)):
            return None
        self.evaluation_loss = None
        is_loss = repeated.dtype == loss.dtype and repeated.isclose(loss, rtol=0, atol=0, equal_nan=True).all()
        batches = 1 if self.trainer.accelerator.split_batches else self.layout.size
        return repeated.repeat(batches) if is_loss else None

    def _around_forward(self, host: HostedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trace = next((each for each in (self.probes.trace, self.trace) if each and not each.is_paused), None)
        scope: Any = nullcontext()
        if trace and is_hugging_face(base_of(host.model), "GenerationMixin"):
            scope = trace.paused() if kwargs.get("labels") is None else in_language_model(trace)
        assert host.engine
        if self.trace:
            EngineInternals(host.engine).quiet_blocks.serve(self.trace)
        with scope, faster_fused_head(kwargs, fuses=host.engine.config.fuse_layers):
            output = forward(*args, **kwargs)
        if host.engine.precision != "fp32":  # as accelerate's mixed precision does
            output = convert_to_fp32(output)
        if trace:
            note_output(trace, output, kwargs)
        return output
