"""The Lightning strategy: it answers Lightning's calls with the parts beside it, and holds no algorithm."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.optim import Optimizer

from phalanx.config import Config, as_config
from phalanx.distributed import World, join_world
from phalanx.distributed.launched import is_whole_world, was_launched
from phalanx.engine import Engine
from phalanx.engine.loop_internals import LoopInternals
from phalanx.errors import UsageError, warn
from phalanx.integrations.lightning import checkpoints, settings, stopping
from phalanx.integrations.lightning.feeding import Feeder, emptied
from phalanx.integrations.lightning.holding import EngineHolder
from phalanx.integrations.lightning.launching import join_lightnings_ranks
from phalanx.integrations.lightning.loaders import LoaderContext
from phalanx.integrations.lightning.logs import ALREADY_REDUCED
from phalanx.integrations.lightning.metrics import metrics_of, synchronize_over
from phalanx.integrations.lightning.precision import EnginePrecision
from phalanx.integrations.lightning.predictions import gather_predictions
from phalanx.integrations.lightning.ranks import Ranks
from phalanx.integrations.lightning.seams import moved, require_seams
from phalanx.integrations.lightning.steps import Steps
from phalanx.integrations.metrics_file import MetricsFile
from phalanx.model.results import StepResult
from phalanx.model.spilling import Spill
from phalanx.record import recorder
from phalanx.runtime.device import pick_device

T = TypeVar("T")
_VALIDATION_LOSS = re.compile(r"(val|valid|validation|eval)[_/ .-]?loss")  # the report draws what is logged under it


class PhalanxStrategy(ParallelStrategy):
    """Trains a LightningModule on the engine, with the results of one process on the global batch."""

    strategy_name = "phalanx"

    def __init__(
        self,
        config: Config | Mapping[str, Any] | str | PathLike[str] | None = None,
        *,
        init: Callable[[nn.Module], object] | None = None,
    ) -> None:
        """`config` is the engine's. `init` sets the values of a module that was built on the meta device."""
        self._config, self._init = as_config(config), init
        settings.check_config(self._config)
        super().__init__()
        self.num_nodes = 1
        self.last_step: StepResult | None = None
        self._ranks: Ranks | None = None
        self._holder: EngineHolder | None = None
        # The rest belongs to one run of the Trainer.
        self._undo = ExitStack()
        self._feeder: Feeder
        self._fit_feeder: Feeder  # that of the latest `fit`, for a checkpoint after it
        self._steps: Steps
        self._resumed: Mapping[str, Any] = {}  # the checkpoint, until the engine has its state
        self._resumed_path: Any = None
        self._metrics: MetricsFile | None = None  # on rank 0
        self._error: BaseException | None = None
        self._loss: Tensor | None = None  # that `training_step` last gave to Lightning

    @property
    def engine(self) -> Engine | None:
        """The engine, while the Trainer runs. A model that is too large for one rank keeps it afterwards."""
        return self._holder.engine if self._holder else None

    @property
    def data_rank(self) -> int:
        return self.global_rank // (self._config.context.size * self._config.tensor.size)

    @property
    def data_size(self) -> int:
        return self.world_size // (self._config.context.size * self._config.tensor.size)

    # The ranks

    @property
    def global_rank(self) -> int:
        return self._ranks.world.rank if self._ranks else super().global_rank

    @property
    def local_rank(self) -> int:
        return self._ranks.world.local_rank if self._ranks else super().local_rank

    @property
    def node_rank(self) -> int:
        return self.global_rank // self._ranks.world.local_size if self._ranks else super().node_rank

    @property
    def world_size(self) -> int:
        return self._ranks.world.size if self._ranks else super().world_size

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        if self.local_rank < len(self.parallel_devices):
            return self.parallel_devices[self.local_rank]
        return pick_device(self.parallel_devices[0].type, self.local_rank)  # a launcher has started more ranks

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.data_size, "rank": self.data_rank}

    def set_world_ranks(self) -> None:
        assert self.parallel_devices and self.cluster_environment
        devices = len(self.parallel_devices)
        if was_launched():
            self._connect(world := join_world(self._config.timeout))
            if world.local_size < devices and world.rank == 0:
                warn(f"the Trainer has {devices} devices, but the launcher has started {world.local_size} ranks a node")
        else:
            if isinstance(self.cluster_environment, SLURMEnvironment):  # a batch script without srun has no other tasks
                self.cluster_environment = LightningEnvironment()
            self.cluster_environment.set_global_rank(self.node_rank * devices + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * devices)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _configure_launcher(self) -> None:
        assert self.parallel_devices and self.cluster_environment
        if not self._ranks and self.world_size > 1:
            devices = len(self.parallel_devices)
            self._launcher = _SubprocessScriptLauncher(self.cluster_environment, devices, self.num_nodes)

    def _connect(self, world: World) -> None:
        self._ranks = Ranks(world, self._config)

    # Collectives

    def barrier(self, name: str | None = None) -> None:
        if self._ranks:
            self._ranks.exchange("strategy.barrier()")

    def broadcast(self, obj: T, src: int = 0) -> T:
        if not self._ranks:
            return obj
        if isinstance(obj, Tensor):
            return self._ranks.broadcast("strategy.broadcast()", obj.cpu(), src).to(obj.device)
        return self._ranks.broadcast("strategy.broadcast()", obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (self._ranks and isinstance(tensor, Tensor)) or group == ALREADY_REDUCED:
            return tensor
        _require_all_ranks(group)
        return self._ranks.reduce(tensor, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        _require_all_ranks(group)
        return self._ranks.all_gather(tensor, sync_grads=sync_grads) if self._ranks else tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self._ranks.exchange("a decision", bool(decision)) if self._ranks else [decision]
        return False not in votes if all else True in votes

    # Setting up and tearing down

    @property
    def precision_plugin(self) -> EnginePrecision:
        assert isinstance(self._precision_plugin, EnginePrecision)
        return self._precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        if plugin is not None and not isinstance(plugin, EnginePrecision):
            plugin = EnginePrecision(plugin, self._config, self._open_batch)
        self._precision_plugin = plugin

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Builds on the CPU, and in files where memory would not suffice. The weights always get their values."""
        local_size = self._ranks.world.local_size if self._ranks else len(self.parallel_devices or [None])
        with Spill(self._config.zero.offload_dir, local_size).new_parameters(), recorder.busy():
            yield

    def setup_environment(self) -> None:
        module, self._error, self._resumed = self._module, None, {}
        require_seams(module.trainer)
        settings.check_trainer(module.trainer, self._config)
        config = settings.for_run(
            self._config, module.trainer, self.root_device, self.precision_plugin.engine_precision
        )
        super().setup_environment()
        if not self._ranks:
            assert self.parallel_devices and self.cluster_environment
            self._connect(join_lightnings_ranks(self.cluster_environment, len(self.parallel_devices), config.timeout))
        assert self._ranks
        if not self._holder or self._holder.module is not module:
            self._holder = EngineHolder(module, config, self._ranks, self._init)
        self._holder.prepare(trains=module.trainer.state.fn == TrainerFn.FITTING)
        self._feeder = Feeder(module.trainer, LoaderContext(self._ranks, config.timeout))

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator and self._holder and self._ranks
        self.accelerator.setup(trainer)
        optimizer = None
        if trainer.state.fn == TrainerFn.FITTING:
            self._fit_feeder = self._feeder
            self._feeder.resume(self._resumed, self._resumed.get(checkpoints.KEY, {}).get("loop"))
            self.setup_optimizers(trainer)
            optimizer = self.optimizers[0]
            for state in self._resumed.get("optimizer_states", ()):  # Lightning's own, which the engine then shards
                optimizer.load_state_dict(state)
        self.model_to_device()
        engine = self._holder.open(optimizer)
        if self.world_size > 1:
            for metric in metrics_of(trainer):
                synchronize_over(self._ranks, metric, self._undo)
        self._steps = Steps(self._module, engine, self._ranks, self._feeder, self._undo)
        stopping.take_over_signals(trainer, self._undo)

    def model_to_device(self) -> None:
        """Moves the metrics, whose states are neither parameters nor buffers. The engine moves the rest."""
        for metric in metrics_of(self._module.trainer):
            metric.to(self.root_device)

    def on_exception(self, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException) or self.engine is None:
            self._error = exception
            recorder.fail(exception)
            return
        exception.code = stopping.EXIT_CODE
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            stopping.save_for_requeue(self._module.trainer)

    def teardown(self) -> None:
        self._resumed, self._metrics = {}, None
        with self._undo:
            if self._holder:
                self._holder.release(self._error)
        if self.engine is None and self._error is None:
            super().teardown()

    # Data

    def process_dataloader(self, dataloader: object) -> object:
        return self._feeder.split(dataloader)

    def _open_batch(self, shares: Any) -> Any:
        batch = self._feeder.open_batch(shares)
        self._internals.require_same_batch(batch)
        return batch

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        is_the_loops = self._module._current_fx_name == "batch_to_device"
        return emptied(batch) if is_the_loops and not self._feeder.samples else batch

    # Steps

    def on_train_start(self) -> None:
        assert self.engine
        self._feeder.align_progress()
        if self.is_global_zero:
            self._metrics = MetricsFile(Path(self.engine.config.run_dir or "").expanduser(), self.engine.steps)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self._steps.begin_epoch("train")

    def training_step(self, *args: Any) -> Any:
        trainer = self._module.trainer
        is_first = trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches == 0
        output = self._steps.train(args, is_first=is_first, is_last=not trainer.fit_loop._should_accumulate())
        self._loss = output["loss"] if isinstance(output, Mapping) else output
        return output

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        loss, self._loss, batches = self._loss, None, self._module.trainer.accumulate_grad_batches
        if loss is None:
            raise moved("the order of training_step and backward")
        if self.last_step is None and not torch.allclose(closure_loss * batches, loss, rtol=0.02, equal_nan=True):
            raise moved("how it scales the loss for gradient accumulation")
        self.precision_plugin.pre_backward(closure_loss, self._module)
        self._steps.backward(batches)
        return self.precision_plugin.post_backward(closure_loss, self._module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], T], model: Any = None, **kwargs: Any) -> T:
        assert self.engine and self._holder
        if optimizer is not self._holder.optimizer:
            raise UsageError("the optimizer was replaced during fit, but the engine holds the state of the first one")
        result = closure()
        self.precision_plugin.before_update(self._module, optimizer)
        self._internals.clip_to(self.precision_plugin.max_norm or self._config.clip_grad_norm)
        self.last_step = self.engine.step()
        self._steps.note_update()
        if self._metrics:
            self._metrics.add_step(self.engine.steps, self.last_step)
        stopping.pass_on_stop(self._module.trainer, self.engine)
        return result

    def on_validation_start(self) -> None:
        self._begin_evaluation("validation")

    def on_validation_end(self) -> None:
        logged = self._module.trainer.callback_metrics
        if self._metrics and (name := next((name for name in logged if _VALIDATION_LOSS.fullmatch(name)), None)):
            self._metrics.add_validation(float(logged[name]))

    def on_test_start(self) -> None:
        self._begin_evaluation("test")

    def on_predict_start(self) -> None:
        self._begin_evaluation("predict")

    def on_predict_end(self) -> None:
        assert self._ranks
        gather_predictions(self._module.trainer, self._ranks, self._steps.predicted)

    def validation_step(self, *args: Any) -> Any:
        return self._evaluate("validation_step", args)

    def test_step(self, *args: Any) -> Any:
        return self._evaluate("test_step", args)

    def predict_step(self, *args: Any) -> Any:
        return self._evaluate("predict_step", args)

    def _begin_evaluation(self, stage: str) -> None:
        self._steps.begin_epoch(stage)
        self._internals.begin_evaluation(f"the start of {stage}")

    def _evaluate(self, name: str, args: tuple[Any, ...]) -> Any:
        assert self.engine
        output = self._steps.evaluate(name, args)
        if name != "predict_step":  # whose loop does not look for the signal
            stopping.pass_on_stop(self._module.trainer, self.engine)
        return output

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._holder.state_dict() if self._holder else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}  # `save_checkpoint` writes it in shards

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise UsageError("save_checkpoint(storage_options) is not supported; name a folder that all ranks share")
        ranks = self._ranks or Ranks(join_world(self._config.timeout), self._config)
        path = checkpoints.local_path(self.broadcast(filepath))
        if checkpoint.pop("optimizer_states", None) and self._holder and self._holder.optimizer:
            with self._holder.with_training_state() as engine:
                checkpoints.save_whole(checkpoint, path, ranks, engine, self._fit_feeder.state())
        else:
            checkpoints.save_file(checkpoint, path, ranks)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            checkpoints.remove(checkpoints.local_path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._resumed_path = path = checkpoints.local_path(checkpoint_path)
        with recorder.busy():
            checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
        if checkpoints.KEY in checkpoint:
            checkpoint["optimizer_states"] = []
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self._holder
        self._resumed = checkpoint
        with recorder.busy():
            self._holder.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.engine and self._ranks
        self._resumed = {}
        if entry := checkpoint.get(checkpoints.KEY):
            checkpoints.load_shards(self.engine, self._resumed_path, entry, self._ranks)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _internals(self) -> LoopInternals:
        assert self.engine
        return LoopInternals(self.engine)


def _require_all_ranks(group: Any) -> None:
    if not is_whole_world(group):
        raise UsageError("the strategy's collectives span the data ranks; for another group, call torch.distributed")
