"""The files of the model that a job starts from, beyond its config and tokenizer."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.errors import EntryNotFoundError

from phalanx.checkpoint.hf.checksums import weights_checksum
from phalanx.checkpoint.hf.locate import download_once, entry_file
from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.hf.rate_limit import retrying_rate_limits
from phalanx.errors import ConfigError, UsageError, failing_as, some
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.template import has_own_template
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.record import recorder

_READING = "reading the model's weights"
_COMPANION_SUFFIXES = ("", ".json", ".jinja", ".txt", ".model", ".tiktoken", ".md", ".py")
# What the export writes anew, and what describes other weights or another run.
_NOT_COMPANIONS = (
    *("config.json", "adapter_config.json", "params.json", "phalanx.json"),
    *("trainer_state.json", "all_results.json", "train_results.json", "eval_results.json"),
)
_USUAL_COMPANIONS = (  # for a mirror of the hub that lists no files
    *("generation_config.json", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)


@dataclass(frozen=True)
class BaseFiles:
    checksum: int | None  # of the weights; None from scratch
    companions: list[Path]  # on rank 0: what an export is to have too, such as an image processor's settings


def fetch_base_files(job: JobConfig, source: ModelSource, group: JobGroup) -> BaseFiles:
    """Downloads the weights once on each node, and checksums them. Collective."""
    checksum = None
    if not job.from_scratch:
        download_once(source.name, group.communicator, _READING, job.model_revision)
        group.run_on_all(_READING, partial(_require_one_revision, source, job.model_revision))
        checksum = weights_checksum(source.folder, group.communicator, _READING)
    companions = group.run_on_all(
        "fetching the model's other files", lambda: _companions(job, source) if group.is_main else []
    )
    return BaseFiles(checksum, companions)


def open_files(model: Any, source: ModelSource) -> Pretrained:
    with failing_as(UsageError, f"{source.name} cannot be loaded"):
        return Pretrained(model, source.weights)


def require_all_weights(model: Any, source: ModelSource) -> None:
    if missing := open_files(model, source).missing:
        advice = "use a folder with the whole model, or from_scratch=true"
        raise ConfigError(
            f"model: {source.name} has no values for {some(missing)}, which would start at random; {advice}. "
            "If that is meant, load it with from_pretrained() and save it with save_pretrained()"
        )


def _require_one_revision(source: ModelSource, revision: str | None) -> None:
    if entry_file(source.name, revision).parent != source.folder:
        raise ConfigError(f"model: {source.name} changed on the hub while the job started; run the same command again")


def _companions(job: JobConfig, source: ModelSource) -> list[Path]:
    if source.is_online:
        with failing_as(ConfigError, f"model: the files of {source.name} cannot be downloaded"):
            _download_companions(source)
    data = {os.path.realpath(os.path.expanduser(path)) for path in job.data.paths}
    files = [path for path in sorted(source.folder.iterdir()) if path.is_file() and _is_companion(path.name)]
    if job.from_scratch:  # a model card or a license is that of the weights
        files = [path for path in files if path.suffix in (".json", ".jinja")]
    if has_own_template(source.tokenizer):  # a processor would prefer the base model's file to the tokenizer's new one
        files = [path for path in files if path.stem != "chat_template"]
    return [path for path in files if os.path.realpath(path) not in data and os.access(path, os.R_OK)]


def _download_companions(source: ModelSource) -> None:
    with recorder.busy(), retrying_rate_limits():
        try:
            names = list_repo_files(source.name, revision=source.revision)
        except Exception:  # the class of an HTTP fault depends on the client's version
            names = list(_USUAL_COMPANIONS)
        for name in filter(_is_companion, names):
            with suppress(EntryNotFoundError):
                hf_hub_download(source.name, name, revision=source.revision)


def _is_companion(name: str) -> bool:
    is_other = name in _NOT_COMPANIONS or name.startswith(".") or name.endswith(".index.json") or "/" in name
    return not is_other and Path(name).suffix in _COMPANION_SUFFIXES
