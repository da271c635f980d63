"""Opens a model and its tokenizer. Whatever keeps one from loading becomes a one-line message."""

import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedModel

from phalanx.checkpoint.hf.locate import cached_file, is_repo_id
from phalanx.checkpoint.hf.new_tokens import Pieces, WithNewTokens
from phalanx.checkpoint.hf.quantized_files import why_unreadable
from phalanx.checkpoint.hf.rate_limit import retrying_rate_limits
from phalanx.errors import ConfigError, first_line
from phalanx.finetune.hub import hub_answers
from phalanx.finetune.tasks.interface import Task
from phalanx.finetune.vision.parts import Part, freeze, is_wrapper_only, sees_images
from phalanx.finetune.vision.processor import fetch_processor_files
from phalanx.record import recorder

DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class ModelSource:
    """A model's small files, which are read first so that the data is checked before the weights are fetched."""

    name: str
    config: Any
    fingerprint: int  # of config.json as it is written; the parsed config changes with transformers' version
    tokenizer: Any
    task: Task  # which gives the model's class
    folder: Path = Path()  # where the files are: its own, or a snapshot in the hub's cache
    revision: str | None = None  # on the hub
    is_online: bool = False
    new_tokens: Pieces = field(default_factory=dict)  # those that the job adds to the tokenizer
    has_images: bool = False  # in the job's data
    frozen: tuple[Part, ...] = ()  # of a vision-language model

    @property
    def model_class(self) -> Any:
        """The task's auto class, unless the job needs the wrapper that holds the vision tower too."""
        needs_wrapper = self.has_images or is_wrapper_only(self.config)
        return AutoModelForImageTextToText if needs_wrapper else self.task.model_class

    @property
    def weights(self) -> Path | WithNewTokens:
        """What the engine reads the weights from."""
        return WithNewTokens(self.folder, self.new_tokens) if self.new_tokens else self.folder

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens at which `generate` stops. They are known once the companion files are fetched."""
        path = self.folder / "generation_config.json"
        with _loading(self.name, path.name):
            own = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        configs = (self.config, self.config.get_text_config())
        stops = [own, *(getattr(config, "eos_token_id", None) for config in configs)]
        first: Any = next((each for each in stops if each is not None), [])
        return [first] if isinstance(first, int) else list(first)

    def max_length(self, wanted: int | str | None) -> int:
        """Resolves `data.max_length` against the model's positions. For `longest` it returns all of them."""
        text = self.config.get_text_config()
        limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        if isinstance(wanted, str):
            return limit or sys.maxsize
        if wanted and limit and wanted > limit:
            raise ConfigError(f"data.max_length: {wanted} is beyond the {limit} positions of {self.name}")
        return wanted or min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)

    def empty_model(self) -> PreTrainedModel:
        """Builds the model in fp32 on the meta device. The engine loads each rank's shards of the weights."""
        with _loading(self.name, "architecture"), torch.device("meta"):
            model = self.model_class.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        if os.path.isdir(self.name):  # an adapter names its base, and may be loaded from anywhere
            model.name_or_path = os.path.abspath(self.name)
        freeze(model, self.frozen)
        return model.train()


def open_source(name: str, may_download: bool, task: Task, revision: str | None = None) -> ModelSource:
    folder = os.path.expanduser(name)  # pathlib would raise for an unknown user, or a folder that may not be read
    if is_folder := os.path.isdir(folder):
        if not os.path.isfile(os.path.join(folder, "config.json")):
            raise ConfigError(f"model: the folder {name} has no config.json that can be read{_advice(Path(name))}")
        name, online = folder, False
    elif os.path.exists(folder) or not is_repo_id(name):
        raise ConfigError(f"model: there is no folder {name}")
    else:
        online = may_download and hub_answers(name, "config.json", "model")
    with _loading(name, "config", online=online):
        try:
            config = AutoConfig.from_pretrained(name, **_options(online, revision))
        except OSError as error:
            if is_folder:
                raise
            if "gated" in str(error):
                raise ConfigError(
                    f"model: {name} is gated; ask for access on the hub, and run `hf auth login`"
                ) from None
            hub = "the hub has no such model (or it is private)" if online else "the hub is unreachable"
            if revision:
                hub = "the hub has no such model or revision" if online else hub
                raise ConfigError(f"model_revision: {revision} of {name} is not in the cache, and {hub}") from None
            raise ConfigError(f"model: {name} is not a folder, it is not in the cache, and {hub}") from None
    if obstacle := why_untrainable(config, task):
        raise ConfigError(f"model: {name} {obstacle}")
    with _loading(name, "tokenizer", online=online):
        tokenizer = AutoTokenizer.from_pretrained(name, **_options(online, revision))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when it finds no files
        raise ConfigError(f"model: {name} has no tokenizer files")
    if not getattr(tokenizer, "is_fast", False):
        raise ConfigError(f"model: the tokenizer of {name} gives no offsets, so answers cannot be found in its tokens")
    if sees_images(config):
        with _loading(name, "processor", online=online):
            template = fetch_processor_files(name, local_files_only=not online, revision=revision or "main")
        if template and (is_wrapper_only(config) or not tokenizer.chat_template):
            tokenizer.chat_template = template  # the tokenizer's own may be for text alone
    written, _ = config.get_config_dict(name, **_options(online=False, revision=revision))
    settings = {key: value for key, value in written.items() if not key.startswith("_")}
    fingerprint = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
    if is_folder:
        return ModelSource(name, config, fingerprint, tokenizer, task, Path(name))
    if not (cached := cached_file(name, "config.json", revision)):
        raise ConfigError(f"model: {name} changed on the hub while the job started; run the same command again")
    return ModelSource(name, config, fingerprint, tokenizer, task, cached.parent, cached.parent.name, online)


def why_untrainable(config: Any, task: Task) -> str | None:
    """Returns why such a model cannot be trained, in words that follow its name."""
    if not is_wrapper_only(config) and (obstacle := task.why_untrainable(config)):
        return obstacle
    if quantization := getattr(config, "quantization_config", None):
        return why_unreadable(quantization)
    return None


def _advice(folder: Path) -> str:
    """Says what to do with a folder that an earlier job has written."""
    for place in (folder, folder / "model"):
        if os.path.isfile(os.path.expanduser(place / "adapter_config.json")):
            return f"; to go on from the adapter in it, set model to its base model, and lora.adapter={place}"
    is_run = os.path.isfile(os.path.expanduser(folder / "model/config.json"))
    return f"; its model is in {folder / 'model'}" if is_run else ""


def _options(online: bool, revision: str | None) -> dict[str, Any]:
    # If trust_remote_code were unset, each rank would ask on the terminal.
    return {"local_files_only": not online, "revision": revision, "trust_remote_code": False}


@contextmanager
def _loading(name: str, part: str, *, online: bool = False) -> Iterator[None]:
    try:
        with recorder.busy() if online else nullcontext(), retrying_rate_limits():
            yield
    except ConfigError:
        raise
    except Exception as error:  # each file format under from_pretrained has errors of its own
        raise ConfigError(f"model: the {part} of {name} cannot be loaded: {first_line(error)}") from None
