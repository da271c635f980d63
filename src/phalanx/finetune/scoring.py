"""Scores every document with the starting weights, for a task that compares the model with what it was.

The scores are kept in `output_dir` under a checksum of all that they depend on. A run that finds none that fit, or only
the first ones, computes the rest.

Invariant: scores are computed only by an engine that has neither taken a step nor loaded a checkpoint.
"""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from phalanx.checkpoint.safetensors_writer import sync
from phalanx.errors import ConfigError, counted
from phalanx.finetune.data.packing import PackedSequence
from phalanx.finetune.job_group import JobGroup, JobStopped
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import changes_on_resuming, new_history
from phalanx.finetune.output.previous_run import earlier_history
from phalanx.finetune.preparation import PreparedJob
from phalanx.finetune.tasks.scores import SCORE, as_scores

FILE = "reference.npz"
SAVE_SECONDS = 60.0  # the most work that a kill loses
# What cannot change a score. Any other key, a new one too, counts. Checksums stand for the model and the data's place.
_IDLE_KEYS = {
    *("model", "dpo", "batch_size", "epochs", "max_steps", "optimizer", "schedule"),
    *("checkpoint", "guard", "eval", "export", "log", "engine", "data"),
}
_IDLE_HISTORY = {"given", "resolved", "ranks", "base", "revision", "adapter_folder"}


def prepare_scores(run: PreparedJob, output: OutputFolder, group: JobGroup) -> None:
    """Fills the task's table for the training and validation data, from the file or from the engine. Collective."""
    if (table := run.task.starting_scores) is None:
        return
    path, key = output.folder / FILE, _checksum(run)
    scores, done = _share(_read(path, key) if group.is_main else None, group)
    if done < len(run.train) + len(run.validation):
        # A run that will be refused must not replace the scores of the one that it differs from.
        group.run_on_main("comparing the settings", partial(_require_resumable, run, output))
        with run.loss_fn.installed():
            scores = _score_the_rest(run, scores, done, partial(_write, path, key), group)
    table.fill(scores)


def _score_the_rest(
    run: PreparedJob, known: np.ndarray, skipped: int, write: Callable[[np.ndarray, int], None], group: JobGroup
) -> np.ndarray:
    """Adds to the scores of the first `skipped` sequences those of the others, and saves them as it goes."""
    total, done, parts = len(run.train) + len(run.validation), skipped, [known]
    resumed = f", after the {skipped:,} that are saved" if skipped else ""
    group.log(f"computing the reference log-probabilities of {counted(total, 'sequence')}{resumed}")
    began = saved = time.monotonic()
    for sequences in _batches(run, skipped, run.job.batch_size):
        parts.append(score(run, sequences))
        done, now = done + len(sequences), time.monotonic()
        if group.exchange(done == total or now - saved >= SAVE_SECONDS, "scoring the data")[0]:
            parts, saved = [np.concatenate(parts)], now
            group.run_on_main("saving the scores", partial(write, parts[0], done))
            if done < total:
                left = timedelta(seconds=round((now - began) * (total - done) / (done - skipped)))
                group.log(f"reference {done:,}/{total:,}  {left} left")
    return parts[0]


def score(run: PreparedJob, sequences: Sequence[PackedSequence]) -> np.ndarray:
    """Returns the scores of a global batch's documents on every rank. Collective, inside the loss's `installed()`."""
    engine, table = run.engine, run.task.starting_scores
    assert table is not None and engine.steps == 0, "only the starting weights may give scores"
    with table.scoring():
        batch = run.collate(sequences[engine.data_rank :: engine.data_size])
    scores = as_scores(engine.eval_step(*batch).metrics)
    if not np.isfinite(scores["value"]).all():
        cause = "set engine.precision=bf16" if engine.precision == "fp16" else "its weights may be damaged"
        raise JobStopped(f"before any training, {run.job.model} gives a log-probability that is not finite; {cause}")
    return scores


def _batches(run: PreparedJob, skipped: int, size: int) -> Iterator[list[PackedSequence]]:
    for sequences in (run.train, run.validation):
        for start in range(skipped, len(sequences), size):
            yield sequences[start : start + size]
        skipped = max(skipped - len(sequences), 0)


def _checksum(run: PreparedJob) -> int:
    """Covers the starting weights, the form in which the engine holds them, and the tokens and their order."""
    history, engine, data = new_history(run, 1), run.job.engine, run.job.data
    settings: dict[str, Any] = {key: value for key, value in history.resolved.items() if key not in _IDLE_KEYS}
    if settings["lora"]:
        settings["lora"] = {key: value for key, value in settings["lora"].items() if key != "merge"}
    files = history.model_dump(mode="json", exclude=_IDLE_HISTORY, exclude_defaults=True)
    facts = [settings, files, engine.precision, engine.quantize, data.packed, data.max_length]
    return zlib.crc32(json.dumps(facts, sort_keys=True).encode())


def _require_resumable(run: PreparedJob, output: OutputFolder) -> None:
    if history := earlier_history(output):
        changes_on_resuming(history, run)


def _read(path: Path, key: int) -> tuple[np.ndarray, int]:
    """Returns the saved scores and the number of sequences that they cover. The archive's CRC finds damage."""
    with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), open(path, "rb") as file:
        saved = np.load(file)
        if saved["key"] == key:
            return saved["scores"], int(saved["sequences"])
    return np.empty(0, SCORE), 0


def _write(path: Path, key: int, scores: np.ndarray, sequences: int) -> None:
    draft = path.with_name(f".{path.name}")
    try:
        np.savez(draft, key=key, scores=scores, sequences=sequences)
        sync(draft)
        os.replace(draft, path)
    except OSError as error:
        raise ConfigError(f"output_dir: cannot write {path}: {error.strerror or error}") from None


def _share(saved: tuple[np.ndarray, int] | None, group: JobGroup) -> tuple[np.ndarray, int]:
    """Gives all ranks what rank 0 has read, since another node may not see its last write yet."""
    count, sequences = group.exchange(saved and [len(saved[0]), saved[1]], "the saved scores")[0]
    scores = saved[0] if saved else np.empty(count, SCORE)
    if count:
        group.communicator.broadcast(torch.from_numpy(scores.view(np.uint8)), 0, what="the saved scores").wait()
    return scores, sequences
