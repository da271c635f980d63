"""The job's folder. `model/` appears by a rename, so it is whole if it is there, and it is never replaced."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from phalanx.engine import Engine
from phalanx.errors import ConfigError, Error
from phalanx.finetune.job import Job


class Output:
    def __init__(self, folder: str) -> None:
        self.folder = Path(os.path.expanduser(folder))
        self.model, self._draft = self.folder / "model", self.folder / "model.partial"
        self._metrics = self.folder / "metrics.jsonl"

    def refuse_finished(self) -> None:
        with self._writing():
            if self.model.exists():
                raise ConfigError(f"output_dir: {self.model} exists already; remove it, or choose another output_dir")

    def begin(self, job: Job) -> None:
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(self._draft, ignore_errors=True)
            OmegaConf.save(job.model_dump(mode="json"), self.folder / "resolved.yaml")
            self._metrics.write_text("")

    def record(self, step: Mapping[str, Any]) -> None:
        with self._writing(), self._metrics.open("a") as file:
            print(json.dumps(step), file=file)

    def export(self, engine: Engine) -> None:
        try:
            engine.export(self._draft)
        except (OSError, Error) as error:  # the rank that writes gets the first, and the others hear of it
            raise ConfigError(f"output_dir: the model could not be saved: {error}") from None

    def publish(self, tokenizer: Any) -> None:
        with self._writing():
            tokenizer.save_pretrained(self._draft)
            self._draft.rename(self.model)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"output_dir: cannot write in {self.folder}: {error.strerror or error}") from None
