"""The subclass of `Trainer` that lies just above it, under any other subclass. The loops stay transformers' own."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, ClassVar, Self

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer import Trainer as StockTrainer

from phalanx.compat.deepspeed.optimizers import make_optimizer, make_scheduler
from phalanx.errors import ConfigError, UsageError
from phalanx.integrations.deferred import TESTED, deferring_weights
from phalanx.integrations.metrics_file import MetricsFile
from phalanx.integrations.processes import join_ranks
from phalanx.integrations.ranks import DataLayout
from phalanx.integrations.seams import moved_seam
from phalanx.integrations.transformers import steps
from phalanx.integrations.transformers.accelerator import EngineAccelerator
from phalanx.integrations.transformers.loaders import PreparedLoader
from phalanx.integrations.transformers.pipelines import PipelineSteps, require_models_own_loss
from phalanx.integrations.transformers.run import TrainerRun
from phalanx.integrations.transformers.saving import SavingTrainer
from phalanx.integrations.transformers.seams import require_trainer_seams
from phalanx.integrations.transformers.settings import TrainerSettings, needs_own_recomputation
from phalanx.optim.foreign import is_8bit_adam
from phalanx.runtime.job_signals import UNFINISHED, print_to_stderr

__all__ = ["EngineTrainer", "StockTrainer"]

Method = Callable[..., Any]
_LOSS_METHODS = ("training_step", "compute_loss")
# The methods that are surrounded on each instance, since any subclass may override them without calling `super()`.
_SURROUNDED = (
    *_LOSS_METHODS,
    "prediction_step",
    "_prepare_inputs",
    "_prepare_dataset",
    "log",
    "get_batch_samples",
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_test_dataloader",
)


class EngineTrainer(SavingTrainer):
    engine_settings: ClassVar[TrainerSettings]
    instances_made = 0
    _must_stop = False
    _metrics_file: MetricsFile | None = None
    _evaluation_metrics: dict[str, Any] | None = None  # until they are logged

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        require_trainer_seams(cls)
        for given in (*args, *kwargs.values()):
            if isinstance(given, TrainingArguments):  # TRL prepares its data, rank 0 first, before it calls `super()`
                join_ranks(cls.engine_settings.given, given)
        trainer = super().__new__(cls)
        for name in (name for name in _SURROUNDED if hasattr(cls, name)):
            surrounded = partial(getattr(trainer, f"_around_{name.lstrip('_')}"), partial(_call, trainer, name))
            setattr(trainer, name, update_wrapper(surrounded, getattr(trainer, name)))
        EngineTrainer.instances_made += 1
        return trainer

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        settings, args = self.engine_settings, self.args
        ranks = join_ranks(settings.given, args)
        ranks.move_records(settings.run_dir(args))
        settings.check(args)
        self._saves_on_signal = args.save_strategy != "no" or args.enable_jit_checkpoint
        args.enable_jit_checkpoint = False  # its ranks would not agree on the step
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ConfigError("accelerate is configured for DeepSpeed or FSDP; start the script with `phalanx run`")
        has_own_loss = any(getattr(type(self), name) is not getattr(StockTrainer, name) for name in _LOSS_METHODS)
        self._run = TrainerRun(self, settings, ranks, has_own_loss=has_own_loss)
        self._pipeline = PipelineSteps(self._run) if settings.given.pipeline.size > 1 else None
        EngineAccelerator.adopt(self.accelerator, self._run)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )
        if hasattr(args, "generation_batch_size") and self._run.layout.size < ranks.size:
            raise ConfigError(
                f"{type(self).__name__} divides its prompts among all ranks, so it cannot use tensor.size, "
                "context.size or pipeline.size; use zero.stage 3"
            )
        if translated := settings.deepspeed(args):
            for remark in (remark for remark in translated.remarks if not remark.startswith('"auto"')):
                ranks.warn(f"DeepSpeed config: {remark}")

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        """The engine casts and compiles."""
        return super()._build_accelerator_args(**kwargs) | {"mixed_precision": "no", "dynamo_plugin": None}

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if not self.engine_settings.shards_weights:
            model.to(device)

    def call_model_init(self, trial: Any = None) -> Any:
        with deferring_weights(enabled=self.engine_settings.shards_weights):
            return super().call_model_init(trial)

    def create_optimizer(self, model: Any = None) -> Any:
        translated = self.engine_settings.deepspeed(self.args)
        if translated and translated.optimizer and self.optimizer is None and not self.optimizer_cls_and_kwargs:
            trained: Any = self.model if model is None else model
            parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
            self.optimizer = make_optimizer(translated.optimizer, parameters, trained)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        translated = self.engine_settings.deepspeed(self.args, num_training_steps)
        if translated and translated.scheduler and self.lr_scheduler is None:
            stepped: Any = optimizer or self.optimizer
            self.lr_scheduler = make_scheduler(translated.scheduler, stepped)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    # Data

    def _around_get_train_dataloader(self, get: Method, *args: Any, **kwargs: Any) -> PreparedLoader:
        source = self._prepared(get(*args, **kwargs)).shared.source
        return self._run.prepare_loader(source, self.accelerator.dataloader_config, trains=True)

    def _around_get_eval_dataloader(self, get: Method, *args: Any, **kwargs: Any) -> PreparedLoader:
        return self._prepared(get(*args, **kwargs))

    _around_get_test_dataloader = _around_get_eval_dataloader

    def _prepared(self, loader: Any) -> PreparedLoader:
        if not isinstance(loader, PreparedLoader | DataLoader):
            raise UsageError(
                f"the engine divides the batches of a DataLoader, and the trainer gave a {type(loader).__name__}; "
                "wrap its samples in an IterableDataset"
            )
        return self.accelerator.prepare(loader)

    def _around_get_batch_samples(self, get: Method, *args: Any, **kwargs: Any) -> Any:
        """Forgets the batches that a callback has looked at, or that a step left over."""
        self._run.share = None
        self._run.training_shares.clear()
        return get(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader.skipping(num_batches)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch_sizes_of_one_process():
            return super()._get_train_sampler(*args, **kwargs)

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._batch_sizes_of_one_process():
            return super()._get_eval_sampler(*args, **kwargs)

    @contextmanager
    def _batch_sizes_of_one_process(self) -> Iterator[None]:
        args, run = self.args, self._run
        self.args = _scaled(args, run.batches_per_step, run.layout.size)
        try:
            yield
        finally:
            self.args = args

    def _around_prepare_dataset(self, prepare: Method, *args: Any, **kwargs: Any) -> Any:
        """KTO pairs each sample with another of its batch, before there is a loader."""
        if not getattr(self, "calculate_KL", False):
            return prepare(*args, **kwargs)

        def of_one_process(value: Any) -> Any:
            if not isinstance(value, TrainingArguments):
                return value
            size = DataLayout.of(config := self.engine_settings.given, join_ranks(config, value)).size
            return _scaled(value, size, size)

        return prepare(*map(of_one_process, args), **{key: of_one_process(value) for key, value in kwargs.items()})

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._step_batch().total

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Counts the labels of the global batches, which all ranks' losses are divided by."""
        run, args = self._run, self.args
        shares: Any = [run.share] if run.share else run.training_shares
        if len(shares) == len(batch_samples):
            batch_samples = [batch for batch, share in zip(batch_samples, shares, strict=True) if share.own]
        averages, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        try:
            own = super()._get_num_items_in_batch(batch_samples, device)
        finally:
            args.average_tokens_across_devices = averages
        if run.layout.size == 1:
            return own
        by_rank = run.ranks.sync.synchronize("counting the labels", None if own is None else float(own))
        counts = run.layout.of_shares(by_rank)
        return torch.tensor(sum(counts), device=device) if counts else None

    def floating_point_ops(self, inputs: Any) -> int:
        run = self._run
        is_counted = run.ranks.rank in run.layout.leaders and (run.share is None or run.share.own > 0)
        return super().floating_point_ops(inputs) if is_counted else 0

    # Training

    def train(self, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        run.batches_per_step = run.layout.size
        try:
            return super().train(*args, **kwargs)
        finally:
            run.policy.is_training, run.share, self._metrics_file = False, None, None
            run.training_shares.clear()
            if run.policy.engine:
                run.policy.internals.stop_watching_signals()

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        run, args, policy = self._run, self.args, self._run.policy
        self.engine_settings.check(args)
        if self._pipeline:
            require_models_own_loss(self)
        if policy.optimizer is None or policy.optimizer is not getattr(self.optimizer, "optimizer", None):
            policy.close()
        model, self._training_loader = super()._prepare_for_training(
            max_steps, train_dataloader, resume_from_checkpoint
        )
        if model is not policy.model or not isinstance(self._training_loader, PreparedLoader):
            raise moved_seam(StockTrainer, "has wrapped the model or the loader", TESTED)
        optimizer: Any = self.optimizer
        config = run.config_for(model)
        if is_8bit_adam(optimizer.optimizer) and "optimizer_state" not in self.engine_settings.given.model_fields_set:
            config = config.model_copy(update={"optimizer_state": "int8"})
        if (args.activation_checkpointing and needs_own_recomputation(config)) or config.activation_checkpointing:
            getattr(model, "activation_checkpointing_disable", lambda: None)()
        policy.open(config, optimizer.optimizer, resumes=resume_from_checkpoint is not None)
        if resume_from_checkpoint:
            self._load_engine_checkpoint(resume_from_checkpoint)
        optimizer.take_step, policy.is_training, self._has_begun_step = self._take_step, True, False
        if run.ranks.is_main:
            self._metrics_file = MetricsFile(self.engine_settings.run_dir(args), self.state.global_step)
        return model, self._training_loader

    def _around_training_step(self, step: Method, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        run = self._run
        if not run.policy.is_training:
            raise UsageError("training_step() needs the engine, which trainer.train() builds")
        if run.training_shares:
            run.share = run.training_shares.popleft()
        if run.share is None:
            raise UsageError("training_step() got a batch that did not come from the trainer's DataLoader")
        if not self._has_begun_step:
            run.policy.internals.begin_step()
            self._has_begun_step = True
        if self._pipeline:
            return self._pipeline.training_step(inputs, *others, **options)
        with run.holding_logs():
            return steps.training_step(run, step, model, inputs, *others, **options)

    def _around_compute_loss(self, compute: Method, *args: Any, **kwargs: Any) -> Any:
        return steps.compute_loss(self._run, compute, *args, **kwargs)

    def _around_log(self, log: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not self._run.probes.trace:
            self._run.logs.log(lambda values: log(values, *args, **kwargs), logs, self._run.trace)

    def _around_prepare_inputs(self, prepare: Method, *args: Any, **kwargs: Any) -> Any:
        return steps.prepare_inputs(self._run, prepare, *args, **kwargs)

    def _take_step(self) -> bool:
        run, engine = self._run, self._run.policy.engine
        assert engine
        result = self._pipeline.result if self._pipeline else engine.step()
        assert result
        run.grad_norm.fill_(result.grad_norm)
        run.grad_norm, run.share, self._has_begun_step = torch.tensor(torch.nan), None, False
        self._must_stop = self._saves_on_signal and engine.should_stop
        if self._metrics_file:
            self._metrics_file.add_step(self.state.global_step + 1, result)
        return result.skipped

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kw: Any
    ) -> None:
        """After a stop signal it saves, and exits so that the script does not go on as if training had finished."""
        self._wait_for_callbacks()
        must_stop, self._must_stop = self._must_stop, False
        if must_stop:
            self.control.should_evaluate, self.control.should_save = False, True
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kw)
        if must_stop:
            if self._run.ranks.is_main:
                print_to_stderr(
                    f"stopped by a signal, and saved step {self.state.global_step}; resume from it to go on"
                )
            raise SystemExit(UNFINISHED)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """A callback's `on_train_end` may take the model off the engine, to merge it or to load its best weights."""
        self._wait_for_callbacks()
        self._run.policy.is_training = False
        return super()._finalize_training(*args, **kwargs)

    def _wait_for_callbacks(self) -> None:
        """Serves a rank whose callback uses the model. In Trainer's own collectives, which follow, no rank could."""
        self._run.ranks.wait_for_all("the end of the callbacks")

    # Evaluation

    def _around_prediction_step(self, step: Method, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if self._pipeline:
            return self._pipeline.prediction_step(inputs, *others, **options)
        with self._run.holding_logs():
            return steps.prediction_step(self._run, step, model, inputs, *others, **options)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._pipeline:
            require_models_own_loss(self)
        output = super().evaluation_loop(*args, **kwargs)
        self._evaluation_metrics = output.metrics
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Gives all ranks rank 0's evaluation metrics, which decide early stopping and the best checkpoint."""
        if logs is self._evaluation_metrics:
            self._evaluation_metrics = None
            logs.update(self._run.ranks.broadcast(logs, "the evaluation's metrics"))
            if self._metrics_file and "eval_loss" in logs:
                self._metrics_file.add_validation(logs["eval_loss"])
        super().log(logs, *args, **kwargs)


def _call(trainer: EngineTrainer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def _scaled(args: TrainingArguments, for_training: int, for_evaluation: int) -> TrainingArguments:
    """Returns a copy of the arguments with the batch sizes of a single process."""
    scaled = copy.copy(args)
    if not getattr(args.accelerator_config, "split_batches", False):
        scaled.per_device_train_batch_size *= for_training
        scaled.per_device_eval_batch_size *= for_evaluation
    return scaled
