"""The job's folder. `model/` appears by a rename after it was read back, so it is whole, and it is never replaced."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pydantic import BaseModel, ValidationError

from phalanx.checkpoint.files import sync_folder
from phalanx.errors import ConfigError, Error
from phalanx.finetune.history import History
from phalanx.finetune.job import Job
from phalanx.finetune.lease import Lease
from phalanx.finetune.preparation import Prepared
from phalanx.finetune.readback import read_back

RECEIPT = "phalanx.json"


class _Receipt(BaseModel):
    history: History
    files: dict[str, int]  # their sizes


class Output:
    """Only rank 0 writes, except in `require_shared` and `export`."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(os.path.expanduser(folder))
        self.model, self._draft = self.folder / "model", self.folder / "model.partial"
        self.checkpoints, self._metrics = self.folder / "checkpoints", self.folder / "metrics.jsonl"
        self._lease = Lease(self.folder)
        self._made: list[Path] = []

    def claim(self, say: Callable[[str], object]) -> str | None:
        """Returns the token by which the other ranks know the folder."""
        with self._reporting():
            self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lease.acquire(say)
            shutil.rmtree(self._draft, ignore_errors=True)
        return self._lease.token

    def release(self) -> None:
        """A job that was refused leaves no empty folder."""
        self._lease.release()
        with suppress(OSError):
            for path in self._made:
                path.rmdir()

    def finished(self) -> History | None:
        """That of the model, if there is one."""
        if not os.path.lexists(self.model):
            return None
        try:
            receipt = _Receipt.model_validate_json((self.model / RECEIPT).read_bytes())
        except (OSError, ValidationError):
            raise ConfigError(
                f"output_dir: {self.model} exists already; remove it, or choose another output_dir"
            ) from None
        for name, size in receipt.files.items():
            if not (path := self.model / name).is_file() or path.stat().st_size != size:
                raise ConfigError(f"output_dir: {path} is not as it was saved; move {self.model} away to export again")
        return receipt.history

    def require_shared(self, token: str) -> None:
        """Every rank writes its own part of a checkpoint."""
        if self._lease.token != token:
            raise ConfigError(f"output_dir: {self.folder} is not the folder that rank 0 has; all ranks must share it")
        with self._reporting():
            self.checkpoints.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.checkpoints).close()

    def begin(self, job: Job, recorded: int) -> None:
        """Forgets the metrics after step `recorded`, since those steps will be taken again."""
        with self._writing():
            OmegaConf.save(job.model_dump(mode="json"), draft := self.folder / ".resolved.yaml")
            draft.replace(self.folder / "resolved.yaml")
            with self._metrics.open("a+b") as file:
                file.seek(0)
                file.truncate(max((file.tell() for line in file if _is_of_a_step_up_to(recorded, line)), default=0))

    def record(self, step: Mapping[str, Any]) -> None:
        with self._writing(), self._metrics.open("a") as file:
            print(json.dumps(step, allow_nan=False), file=file)

    def settle(self) -> None:
        """Before a checkpoint: the steps in it are never taken again, so their metrics must outlast a crash."""
        with self._writing():
            _sync(self._metrics)

    def export(self, run: Prepared) -> None:
        try:
            run.engine.export(self._draft, merge=bool(run.job.lora and run.job.lora.merge))
        except (OSError, Error) as error:  # the rank that writes gets the first, and the others hear of it
            raise ConfigError(
                f"output_dir: the model could not be saved: {error}; the same command tries again"
            ) from None

    def publish(self, run: Prepared, history: History) -> None:
        with self._writing():
            try:
                run.inputs.source.tokenizer.save_pretrained(self._draft)
            except Exception as error:  # the tokenizers library raises this very class for a full disk
                raise OSError(error) from error
            read_back(self._draft, run)
            files = [path for path in self._draft.rglob("*") if path.is_file()]
            # peft's model card is there to be edited.
            sizes = {str(path.relative_to(self._draft)): path.stat().st_size for path in files if path.suffix != ".md"}
            (self._draft / RECEIPT).write_text(_Receipt(history=history, files=sizes).model_dump_json(indent=2))
            for path in [*files, self._draft / RECEIPT]:
                _sync(path)
            sync_folder(self._draft)
            self._draft.rename(self.model)
            sync_folder(self.folder)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._lease.confirm()
        with self._reporting():
            yield

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"output_dir: cannot write in {self.folder}: {error.strerror or error}") from None


def _is_of_a_step_up_to(step: int, line: bytes) -> bool:
    """A kill or a full disk may have cut the line short."""
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, LookupError, TypeError):
        return False


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
