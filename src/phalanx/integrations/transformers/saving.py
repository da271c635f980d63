"""The methods of a trainer that save and resume."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME, Trainer
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from phalanx.distributed import all_or_none
from phalanx.integrations.transformers.checkpoints import (
    ENGINE_FOLDER,
    StepBatch,
    clear_drafts,
    draft_in,
    publish,
    require_resumable,
)
from phalanx.integrations.transformers.run import TrainerRun
from phalanx.record import recorder

_SAVING = "saving a checkpoint"


class SavingTrainer(Trainer):
    _run: TrainerRun
    _training_loader: Any

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        policy = self._run.policy
        if policy.engine is None or state_dict is not None:
            return super()._save(output_dir, state_dict)
        folder: Any = output_dir or self.args.output_dir
        if self.args.should_save:  # first, since the other ranks go on when the export ends
            os.makedirs(folder, exist_ok=True)
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))
        return policy.export(folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, ranks, run_dir = self.args, self._run.ranks, Path(self._get_output_dir(trial))
        folder, draft = run_dir / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}", draft_in(run_dir)
        ranks.sync.synchronize(_SAVING)
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        with all_or_none(ranks.group, _SAVING):
            if ranks.is_main:
                clear_drafts(run_dir)
        self.save_model(str(draft), _internal_call=True)
        best = os.path.join(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}")
        if self.state.best_global_step and (
            self.state.best_global_step == self.state.global_step or os.path.isdir(best)
        ):
            self.state.best_model_checkpoint = best
        if not args.save_only_model:
            self._save_optimizer_and_scheduler(str(draft))
        ranks.sync.synchronize(_SAVING)
        with all_or_none(ranks.group, _SAVING):
            if not args.save_only_model:
                self._save_rng_state(str(draft))
        with all_or_none(ranks.group, _SAVING), recorder.busy():
            if ranks.is_main:
                self._write_state(draft)
                publish(folder)
                if args.push_to_hub:
                    self._push_from_checkpoint(str(folder))
                rotate_checkpoints(
                    output_dir=self._get_output_dir(trial),
                    save_total_limit=args.save_total_limit,
                    best_model_checkpoint=self.state.best_model_checkpoint,
                    use_mtime=True,
                )

    def _write_state(self, folder: Path) -> None:
        saved: Any = self.state.stateful_callbacks
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                saved[name] = (
                    [*saved[name], callback.state()] if isinstance(saved.get(name), list) else callback.state()
                )
        self.state.save_to_json(str(folder / TRAINER_STATE_NAME))
        self._step_batch().write(folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        policy = self._run.policy
        order = self._training_loader.shared.order_state
        with policy.unwrapped() as engine, policy.internals.gradients_aside():
            engine.save(Path(output_dir, ENGINE_FOLDER), extra={"order": order})
        if self.args.should_save and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Runs before the loader is made. The engine's checkpoint is loaded later, and one of stock Trainer's now."""
        folder, run = Path(resume_from_checkpoint), self._run
        require_resumable(folder)
        run.batches_per_step = self._step_batch().batches_to_resume(folder, self.args)
        if run.batches_per_step != run.layout.size:
            run.ranks.warn(
                f"this run keeps the {self._step_batch().total} samples a step of {folder}, so its per-device batch "
                f"size is about {self._train_batch_size * run.batches_per_step / run.layout.size:.3g}"
            )
        if not (folder / ENGINE_FOLDER).is_dir():
            run.policy.close()
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and Path(checkpoint, ENGINE_FOLDER).is_dir() and self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        elif checkpoint and Path(checkpoint, OPTIMIZER_NAME).exists():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_engine_checkpoint(self, checkpoint: str) -> bool:
        """Returns whether the folder has one."""
        if not (folder := Path(checkpoint, ENGINE_FOLDER)).is_dir():
            return False
        with self._run.policy.unwrapped() as engine:
            self._training_loader.shared.order_state = engine.load(folder)["order"]
        return True

    def _load_best_model(self) -> None:
        if not self._load_engine_checkpoint(str(self.state.best_model_checkpoint)):
            self._run.policy.close()
            super()._load_best_model()
        self._run.ranks.sync.synchronize("loading the best model")  # rank 0 goes on to delete checkpoints

    def _step_batch(self) -> StepBatch:
        batches = 1 if self.accelerator.split_batches else self._run.batches_per_step
        return StepBatch(self._train_batch_size, batches, self.args.gradient_accumulation_steps)
