"""DeepSpeed's engine calls, on a `phalanx.Engine`."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from phalanx.checkpoint.atomic_file import write_atomically
from phalanx.compat.deepspeed.checkpoints import LATEST, load_parts, save_last_update
from phalanx.compat.deepspeed.sharded import ShardedParameters
from phalanx.compat.deepspeed_config import ScriptSettings
from phalanx.distributed import World
from phalanx.engine import Engine, EngineInternals
from phalanx.errors import UsageError, warn

_COUNTERS = ("micro_steps", "global_steps", "global_samples", "skipped_steps")


class DeepSpeedEngine(nn.Module):
    """Wraps a `phalanx.Engine`, which is its `engine`, in DeepSpeed's calls. Other attributes are the model's."""

    def __init__(
        self, engine: Engine, optimizer: Optimizer | None, scheduler: Any, settings: ScriptSettings, world: World
    ) -> None:
        super().__init__()
        self.module, self.engine, self.optimizer, self.lr_scheduler = engine.model, engine, optimizer, scheduler
        EngineInternals(engine).allow_extra_scheduler_steps()
        self.device, self.global_rank, self.dp_world_size = engine.device, engine.rank, engine.data_size
        self.local_rank, self.world_size = world.local_rank, world.size
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader: DataLoader[Any] | None = None
        self._batch, self._settings = settings.batch, settings
        self.collate_fn: Callable[[Any], Any] | None = None
        self._boundary: bool | None = None
        self._norm: float | None = None
        self._was_applied = False
        self._pending = 0  # micro-steps since the last update
        self._sharded = ShardedParameters(engine)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        self._sharded.in_training_pass = torch.is_grad_enabled() and self.optimizer is not None
        return self.engine(*inputs, **options)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Returns the loss as it counts: divided by the accumulation steps."""
        if retain_graph:
            raise UsageError("backward(retain_graph=True) is not supported; add the losses, and call backward once")
        loss = loss / self._batch.accumulation_steps if scale_wrt_gas else loss
        self._sharded.require_none_gathered("backward()")
        self.engine.backward(loss)
        self._sharded.in_training_pass = False
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Ends a micro-batch, and updates the weights at a gradient accumulation boundary."""
        if lr_kwargs:
            raise UsageError("step(lr_kwargs) is not supported; step that scheduler yourself, and give initialize none")
        self._sharded.require_none_gathered("step()")
        self._was_applied = self._sharded.in_training_pass = False
        self._pending += 1
        if self.is_gradient_accumulation_boundary():
            self._pending = 0
            result = self.engine.step()
            self._was_applied, self._norm = not result.skipped, result.grad_norm
            self.global_steps += 1
            self.global_samples += self._batch.total
            self.skipped_steps += result.skipped
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._pending:  # DeepSpeed keeps or drops them, depending on the stage and the precision
            raise UsageError("zero_grad() would drop the gradients of earlier micro-batches; remove it, step() does it")
        self.engine.zero_grad()

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self._batch.accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary = is_boundary

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """Returns a loader like DeepSpeed's: padded to fill the ranks, in one order until `data_sampler.set_epoch`."""
        if not hasattr(dataset, "__len__"):
            raise UsageError("training_data needs a length to be shared among the ranks; load an iterable yourself")
        if data_sampler is None:
            data_sampler = DistributedSampler(dataset, self.dp_world_size, self.engine.data_rank, route == "train")
        batch_size, collate_fn = batch_size or self._batch.micro, collate_fn or self.collate_fn
        loader = DataLoader(
            dataset, batch_size, sampler=data_sampler, collate_fn=collate_fn, drop_last=self._settings.drop_last
        )
        loader.data_sampler = data_sampler
        return loader

    def save_checkpoint(
        self,
        save_dir: str | PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves a Phalanx checkpoint in `save_dir/tag`. It loads on any ranks, and always has the frozen weights."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        counters = {name: getattr(self, name) for name in _COUNTERS}
        counters["micro_steps"] -= self._pending
        tied = {name: names for name, names in EngineInternals(self.engine).aliases.items() if len(names) > 1}
        extra = {"client": dict(client_state or {}), "counters": counters, "aliases": tied}
        self._sharded.require_none_gathered("save_checkpoint()")
        save_last_update(self.engine, Path(save_dir, tag), extra)
        if save_latest:
            self._write("save_checkpoint()", Path(save_dir, LATEST), lambda path: path.write_text(tag))
        return True

    def load_checkpoint(
        self,
        load_dir: str | PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Loads a checkpoint, and returns its path and `client_state`, or two Nones if there is no latest one."""
        if tag is None:
            if not (latest := Path(load_dir, LATEST).expanduser()).is_file():
                warn(f"there is no {latest}, so no checkpoint is loaded")
                return None, None
            tag = latest.read_text().strip()
        folder = Path(load_dir, str(tag)).expanduser()
        self._sharded.require_none_gathered("load_checkpoint()")
        extra = load_parts(
            self.engine,
            self.lr_scheduler,
            folder,
            with_optimizer=load_optimizer_states and not load_module_only,
            with_scheduler=load_lr_scheduler_states and not load_module_only,
        )
        self.micro_steps, self._pending = self.micro_steps - self._pending, 0
        if not load_module_only:
            vars(self).update(extra["counters"])
        return str(folder), extra["client"]

    def save_16bit_model(
        self,
        save_dir: str | PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves the full state dict in the compute type, whatever the config says. Only rank 0 holds it."""
        call = "save_16bit_model()"
        state = EngineInternals(self.engine).state_on_main(call, frozen=not exclude_frozen_parameters)
        self._write(call, Path(save_dir, save_filename), lambda path: torch.save(state, path))
        return True

    save_fp16_model = save_16bit_model

    def _write(self, call: str, path: Path, write: Callable[[Path], object]) -> None:
        """Writes a file atomically on rank 0. If that fails, all ranks raise."""
        path = path.expanduser()
        with EngineInternals(self.engine).all_or_none(call):
            if self.engine.is_main:
                try:
                    write_atomically(path, write)
                except RuntimeError as error:  # torch's word for a full disk
                    raise OSError(f"cannot write {path}: {error}") from error

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation_steps

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._batch

    def gradient_clipping(self) -> float:
        return self.engine.config.clip_grad_norm or 0.0

    def zero_optimization_stage(self) -> int:
        return self.engine.config.zero.stage

    def zero_optimization(self) -> bool:
        return self.engine.config.zero.stage > 0

    def fp16_enabled(self) -> bool:
        return self.engine.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self.engine.precision == "bf16"

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum")) for group in getattr(self.optimizer, "param_groups", ())]

    def optimizer_name(self) -> str | None:
        return self._settings.optimizer.name.lower() if self._settings.optimizer else None

    def scheduler_name(self) -> str | None:
        return self._settings.scheduler.name if self._settings.scheduler else None

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print

    def get_data_parallel_rank(self) -> int:
        return self.engine.data_rank

    def get_global_grad_norm(self) -> float | None:
        return self._norm

    def was_step_applied(self) -> bool:
        return self._was_applied

    def destroy(self) -> None:
        self._sharded.require_none_gathered("destroy()")
        self._sharded.close()
        self.engine.close()
