"""A trainer's `checkpoint-N` folders: transformers' own files, with the engine's checkpoint for `optimizer.pt`.

Invariant: a folder gets that name by one rename, after all its files are on the disk.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from phalanx.checkpoint.safetensors_writer import sync
from phalanx.errors import ConfigError

ENGINE_FOLDER = "engine"
_BATCH_FILE, _STATE_FILE = "batch_size.json", "trainer_state.json"
_DRAFT, _REPLACED = "_draft-of-checkpoint", "_replaced-checkpoint"


@dataclass(frozen=True)
class StepBatch:
    """The factors of the number of samples in a step. The fields are stored."""

    per_device: int
    batches: int
    accumulation_steps: int

    @property
    def total(self) -> int:
        return self.per_device * self.batches * self.accumulation_steps

    def write(self, folder: Path) -> None:
        (folder / _BATCH_FILE).write_text(json.dumps(asdict(self)) + "\n")

    def batches_to_resume(self, folder: Path, args: Any) -> int:
        """Returns the `batches` with which a run goes on with the checkpoint's samples, whatever its ranks."""
        if not (folder / _BATCH_FILE).exists() or args.ignore_data_skip:
            return self.batches
        saved = StepBatch(**json.loads((folder / _BATCH_FILE).read_bytes()))
        if saved.total == self.total:
            return self.batches
        is_same_script = (saved.per_device, saved.accumulation_steps) == (self.per_device, self.accumulation_steps)
        if is_same_script and not hasattr(args, "generation_batch_size"):  # which GRPO derives from the ranks
            return saved.batches
        raise ConfigError(
            f"{folder} was trained with {saved.total} samples a step, and this run has {self.total}, so it would "
            "repeat or miss samples; make them equal with per_device_train_batch_size or gradient_accumulation_steps, "
            "or set ignore_data_skip"
        )


def require_resumable(folder: Path) -> None:
    if next(folder.glob("global_step*"), None) or next(folder.glob("optimizer_*"), None):
        raise ConfigError(
            f"{folder} holds DeepSpeed's or FSDP's optimizer state, which the engine cannot read; load its model with "
            "from_pretrained, and start a new run"
        )


def draft_in(run_dir: Path) -> Path:
    return run_dir / _DRAFT


def clear_drafts(run_dir: Path) -> None:
    for name in (_DRAFT, _REPLACED):
        shutil.rmtree(run_dir / name, ignore_errors=True)
    draft_in(run_dir).mkdir(parents=True)


def publish(folder: Path) -> None:
    """Renames the draft to `folder`. Files that a subclass or a callback has already put there are kept."""
    draft, replaced = draft_in(folder.parent), folder.with_name(_REPLACED)
    if folder.exists() and not (folder / _STATE_FILE).exists():
        for path in (path for path in folder.iterdir() if not (draft / path.name).exists()):
            path.rename(draft / path.name)
    for path in (*draft.rglob("*"), draft):
        sync(path)
    if folder.exists():
        folder.rename(replaced)
    draft.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)
