"""The job's folder. `model/` appears by a rename after it was read back, so it is whole, and it is never replaced."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from phalanx.checkpoint.catalog import checkpoints_in, move_into, rename_for_deletion
from phalanx.checkpoint.safetensors_writer import sync
from phalanx.config.sections import as_yaml
from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.logs.loggers import Loggers
from phalanx.finetune.logs.metrics import rewind, rewind_samples, unused_name
from phalanx.finetune.output.extra_files import add_companions
from phalanx.finetune.output.history import History
from phalanx.finetune.output.lease import Lease
from phalanx.finetune.output.readback import read_back
from phalanx.finetune.preparation import PreparedJob

RECEIPT = "phalanx.json"
VISIBLE_SECONDS = 10.0  # a shared file system may take this long to show one node's file to another


class _Receipt(BaseModel):
    history: History
    step: int | None = None  # of the weights, which is the best or the last
    files: dict[str, int]  # their sizes


class OutputFolder:
    """A job's `output_dir`. Only rank 0 writes, except in `require_writable` and under `records`."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(os.path.expanduser(folder))
        self.model, self.draft = self.folder / "model", self.folder / "model.partial"
        self.checkpoints, self._metrics = self.folder / "checkpoints", self.folder / "metrics.jsonl"
        self._samples = self.folder / "samples.jsonl"
        self.records = self.folder / "records"  # every rank writes its own
        self.diverged = self.checkpoints / "diverged"
        self.loggers = Loggers(self.folder)
        self._lease = Lease(self.folder)
        self._made: list[Path] = []
        self._resolved = self.folder / "resolved.yaml"
        self._own_stamp: tuple[int, int] | None = None

    def claim(self, say: Callable[[str], object]) -> str | None:
        """Takes the folder's lease, and returns the token by which the other ranks know the folder."""
        with self._reporting():
            self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lease.acquire(say)
            self._own_stamp = self._stamp()
            shutil.rmtree(self.draft, ignore_errors=True)
        return self._lease.token

    def release(self) -> None:
        """Gives up the lease, and removes the folders that `claim` made if they are still empty."""
        self._lease.release()
        with suppress(OSError):
            for path in self._made:
                path.rmdir()

    def finished(self) -> History | None:
        """Returns the history of the exported model, if there is one."""
        if not os.path.lexists(self.model):
            return None
        path, advice = self.model / RECEIPT, f"move {self.model} away, or choose another output_dir"
        try:
            receipt = _Receipt.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise ConfigError(f"output_dir: {self.model} exists already, and has no {RECEIPT}; {advice}") from None
        except OSError as error:
            raise ConfigError(f"output_dir: {path} cannot be read: {error.strerror or error}; {advice}") from None
        except ValidationError as error:
            first = error.errors()[0]
            fault = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
            raise ConfigError(f"output_dir: {path} cannot be read: {fault}; {advice}") from None
        for name, size in receipt.files.items():
            if not (path := self.model / name).is_file() or path.stat().st_size != size:
                raise ConfigError(f"output_dir: {path} is not as it was saved; move {self.model} away to export again")
        return receipt.history

    def require_shared(self, token: str, *, multi_node: bool) -> None:
        """Checks that this rank sees rank 0's folder, since every rank writes its own shards of a checkpoint."""
        deadline = time.monotonic() + (VISIBLE_SECONDS if multi_node else 0)
        while self._lease.token != token:
            if time.monotonic() >= deadline:
                advice = "all ranks must share it"
                if multi_node:
                    advice += ", so put it on a file system that every node mounts"
                raise ConfigError(f"output_dir: {self.folder} is not the folder that rank 0 has; {advice}")
            for folder in (self.folder.parent, self.folder):
                with suppress(OSError):
                    os.listdir(folder)  # NFS remembers that a name was absent until its folder is read again
            time.sleep(0.2)

    def require_writable(self) -> None:
        with self._reporting():
            self.checkpoints.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.checkpoints).close()

    def begin(self, job: JobConfig, history: History, say: Callable[[str], object]) -> None:
        """Writes `resolved.yaml`, and rewinds the metrics. A new job first moves an earlier one's files aside."""
        resolved, text = self._resolved, as_yaml(job.model_dump(mode="json")).encode()
        recorded = history.step - 1 if history.unvalidated else history.step
        is_new = history.step == 0 and not history.guard.rollbacks
        with self._writing():
            for path in (self._metrics, self._samples, resolved) if is_new else ():
                if path.exists() and path.read_bytes() not in (b"", text):
                    aside = path.rename(unused_name(path))
                    say(f"no step is saved, so the job starts at step 1; the earlier {path.name} is now {aside}")
            draft = self.folder / ".resolved.yaml"
            draft.write_bytes(text)
            draft.replace(resolved)
            self._own_stamp = self._stamp()
            rewind(self._metrics, recorded, say)
            rewind_samples(self._samples, recorded)
        self.loggers.begin(recorded, job.model_dump(mode="json"), is_new=is_new)

    def record(self, step: Mapping[str, Any]) -> None:
        metrics = {key: value for key, value in step.items() if key != "samples"}
        with self._writing():
            if samples := step.get("samples"):
                with self._samples.open("a") as file:
                    file.writelines(json.dumps({"step": step["step"], **sample}) + "\n" for sample in samples)
            with self._metrics.open("a") as file:
                print(json.dumps(metrics, allow_nan=False), file=file)
        self.loggers.record(metrics)

    def sync_logs(self) -> None:
        """Flushes the metrics and the samples to disk before a checkpoint, whose steps are never taken again."""
        with self._writing():
            sync(self._metrics)
            with suppress(FileNotFoundError):
                sync(self._samples)

    def copy_metrics(self) -> str:
        """Copies the metrics before a rollback takes the last steps out of them, and returns the copy's path."""
        with self._writing():
            return str(shutil.copyfile(self._metrics, unused_name(self._metrics)))

    def set_aside(self, healthy: int, *, keep: bool) -> tuple[int, str | None, bool]:
        """Moves the checkpoints after that step to `diverged` if `keep`, and otherwise removes them.

        Returns the step and the path of the newest one that is left, and whether there was any later one.
        """
        with self._writing():
            later = [path for path, step in checkpoints_in(self.checkpoints) if step > healthy]
            for path in reversed(later):  # after a kill, the newest leads the next run to the same verdict
                if keep:
                    move_into(self.diverged, path)
                else:
                    shutil.rmtree(rename_for_deletion(path), ignore_errors=True)
            sync(self.checkpoints)
        newest, step = next(iter(checkpoints_in(self.checkpoints)), (None, 0))
        return step, str(newest) if newest else None, bool(later)

    def publish(self, run: PreparedJob, history: History, step: int) -> str | None:
        """Reads the export back and renames it to `model/`. If a weight is not finite, returns its name instead."""
        with self._writing(), ExitStack() as on_failure:
            on_failure.callback(shutil.rmtree, self.draft, ignore_errors=True)
            add_companions(self.draft, run.inputs)
            if weight := read_back(self.draft, run.inputs, run.engine.model, copied=run.carried):
                return weight
            files = [path for path in self.draft.rglob("*") if path.is_file()]
            # peft's model card is there to be edited.
            sizes = {str(path.relative_to(self.draft)): path.stat().st_size for path in files if path.suffix != ".md"}
            receipt = _Receipt(history=history, step=step, files=sizes)
            (self.draft / RECEIPT).write_text(receipt.model_dump_json(indent=2))
            for path in [*files, self.draft / RECEIPT]:
                sync(path)
            sync(self.draft)
            self.draft.rename(self.model)
            on_failure.pop_all()
            sync(self.folder)
        return None

    def _stamp(self) -> tuple[int, int] | None:
        """Tells runs apart, since each replaces `resolved.yaml` before it writes anything else."""
        with suppress(FileNotFoundError):
            status = self._resolved.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._reporting():
            self._lease.confirm(lambda: self._stamp() not in (None, self._own_stamp))
            yield

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"output_dir: cannot write in {self.folder}: {error.strerror or error}") from None
