"""Opens the adapter that a job goes on from, and gives its values to the adapter of a model on the meta device."""

import json
import os
import re
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor, nn

from phalanx.checkpoint.hf.adapters import ADAPTER_FILE
from phalanx.checkpoint.hf.checksums import tensor_checksum
from phalanx.checkpoint.hf.locate import cached_file, is_repo_id
from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.hf.rate_limit import retrying_rate_limits
from phalanx.checkpoint.hf.weight_files import stored_tensors
from phalanx.checkpoint.lazy import LazyTensor
from phalanx.errors import ConfigError, failing_as, first_line, some
from phalanx.finetune.hub import hub_answers
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.lora_config import LoraConfig
from phalanx.model.huggingface import is_hugging_face
from phalanx.record import recorder

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = (ADAPTER_FILE, "adapter_model.bin")
_TOWER_NAME = re.compile(r"visual|vision|projector|connector")
_PREFIX = "base_model.model."
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # other initializations move the base model's weights
# How the language model is named in its own class, and in the classes that have a vision tower too.
_DECODERS = ("model.", "model.language_model.", "language_model.model.")


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    folder: Path
    settings: dict[str, Any]  # of its config

    @cached_property
    def checksum(self) -> int:
        tensors = sorted(self._tensors().items())
        return zlib.crc32(repr([(key, tensor_checksum(tensor)) for key, tensor in tensors]).encode())

    def resolve(self, lora: LoraConfig) -> LoraConfig:
        """Returns the job's section with the adapter's rank and alpha, and refuses keys that ask for another shape."""
        own = {"rank": self.settings["r"], "alpha": float(self.settings["lora_alpha"])}
        for key in ("rank", "alpha", "targets", "target_parameters", "modules_to_save"):
            if (given := getattr(lora, key)) != getattr(LoraConfig(), key) and not self._has(own.get(key), given):
                raise ConfigError(
                    f"lora.{key}: {given} is not what the adapter {self.name} was made with, and training goes on "
                    "with its own shape; remove the key, or merge the adapter and start a new one"
                )
        return lora.model_copy(update=own)

    def config_for(self, model: Any) -> Any:
        """Returns peft's config for training, with the names that the layers have in the class of `model`."""
        import peft

        with failing_as(ConfigError, f"lora.adapter: the config of {self.name} cannot be read"):
            config: Any = peft.LoraConfig.from_pretrained(str(self.folder))
        config.inference_mode, config.init_lora_weights, config.lora_dropout = False, True, 0.0
        config.base_model_name_or_path = None  # peft fills it in, and warns if it was spelled differently
        modules = dict(model.named_modules())
        layers = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in self._tensors() if ".lora_" in key}
        renamed = {_own_name(layer, modules) for layer in layers}
        if renamed != layers:
            config.target_modules = {
                name for name in renamed if isinstance(modules.get(name), nn.Linear | nn.Embedding)
            }
        if isinstance(excluded := config.exclude_modules, set | list):  # peft warns if the model has none of them
            config.exclude_modules = {end for end in excluded if any(name.endswith(end) for name in modules)} or None
        if config.modules_to_save:
            config.modules_to_save = list(dict.fromkeys(_own_name(name, modules) for name in config.modules_to_save))
        if isinstance(tokens := config.trainable_token_indices, list):
            embedding = next(name for name, module in modules.items() if module is model.get_input_embeddings())
            config.trainable_token_indices = {embedding: tokens}
        return config

    def load_into(self, model: Any, base: Pretrained) -> None:
        """Sets the trainable parameters, on the CPU. `base` has the values of all others."""
        import peft

        names = {name.removeprefix(_PREFIX) for name, _ in model.named_modules()}
        with failing_as(ConfigError, f"lora.adapter: {self.name} cannot be read"):
            state = {
                _PREFIX + _own_name(key.removeprefix(_PREFIX), names): tensor.read(())
                for key, tensor in self._tensors().items()
            }
        self._drop_base_weights(state, model, base)
        _add_new_tokens(state, model, base)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for parameter in trained.values():  # in place, which keeps the ties
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.full(parameter.shape, torch.nan, device="cpu")))
        does_not_fit = f"lora.adapter: {self.name} does not fit {base.name}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of each frozen tensor that is on the meta device
                loaded: Any = peft.set_peft_model_state_dict(model, state)
        except KeyError as error:
            raise ConfigError(f"{does_not_fit}: it has no values for {error}") from None
        except RuntimeError as error:  # its second line is the first mismatch
            cause = " ".join(str(error).splitlines()[:2][-1].split())
            raise ConfigError(f"{does_not_fit}: {cause}") from None
        if lost := [key for key in loaded.unexpected_keys if not _has_no_effect(key, state)]:
            advice = "; a job on text alone builds no vision tower, so merge an adapter that has trained one"
            is_of_tower = any(map(_TOWER_NAME.search, lost))
            raise ConfigError(f"{does_not_fit}, which has no place for {some(lost)}{advice if is_of_tower else ''}")
        if unset := [name for name, parameter in trained.items() if not parameter.isfinite().all()]:
            raise ConfigError(f"{does_not_fit}: it has no finite values for {some(unset)}")

    def _drop_base_weights(self, state: dict[str, Tensor], model: Any, base: Pretrained) -> None:
        """peft stores an embedding beside its adapter. The job reads such weights from the base model."""
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in state and not tensor.requires_grad and base.holds(tensor):
                stored, own = state.pop(key), base.read(tensor, (slice(None),) * tensor.dim())
                if stored.shape != own.shape or not torch.equal(stored, own.to(stored.dtype)):
                    raise ConfigError(
                        f"lora.adapter: {self.name} also changes {key.removeprefix(_PREFIX)} of {base.name}, which "
                        "stays frozen; merge the adapter with peft, and start a new one on that model"
                    )

    def _has(self, own: float | None, given: Any) -> bool:
        """Whether a job's value is true of the adapter. peft respells names, so the job that made it must pass."""
        if not isinstance(given, list):
            return bool(given == own)
        names = [f".{key}." for key in (*self._tensors(), *(self.settings.get("target_parameters") or ()))]
        names += [name.replace("gate_up_proj", half) for name in names for half in ("gate_proj", "up_proj")]
        return all(any(f".{wanted}." in name for name in names) for wanted in given)

    def _tensors(self) -> dict[str, LazyTensor]:
        found = next(path for name in _WEIGHT_FILES if (path := self.folder / name).is_file())
        with failing_as(ConfigError, f"lora.adapter: {found} cannot be read"):
            return dict(stored_tensors(found))


def fetch_adapter(lora: LoraConfig | None, group: JobGroup) -> AdapterFiles | None:
    """Downloads the adapter once on each node, and checks it. Collective."""
    if not (lora and lora.adapter):
        return None
    adapter = group.download_once("opening the adapter", partial(open_adapter, lora.adapter))
    group.run_on_all("checking the adapter", partial(adapter.resolve, lora))
    checksum = group.run_on_all("reading the adapter", lambda: adapter.checksum)
    group.require_same({f"the checksum of the adapter {lora.adapter}": checksum})
    return adapter


def open_adapter(name: str, may_download: bool = False) -> AdapterFiles:
    """Opens a folder or a name on the hub. One that is not in the cache is downloaded in any case."""
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        if os.path.exists(folder) or not is_repo_id(name):
            raise ConfigError(f"lora.adapter: there is no folder {name}")
        folder = _download(name, may_download)
    if not (folder / _CONFIG_FILE).is_file():
        advice = f"; its adapter is in {folder / 'model'}" if (folder / "model" / _CONFIG_FILE).is_file() else ""
        raise ConfigError(f"lora.adapter: {name} has no {_CONFIG_FILE}{advice}")
    if not any((folder / file).is_file() for file in _WEIGHT_FILES):
        raise ConfigError(f"lora.adapter: {name} has no {ADAPTER_FILE}")
    with failing_as(ConfigError, f"lora.adapter: {folder / _CONFIG_FILE} cannot be read"):
        settings = {"r": 8, "lora_alpha": 8, **json.loads((folder / _CONFIG_FILE).read_bytes())}  # peft's defaults
    if settings.get("peft_type") != "LORA":
        raise ConfigError(
            f"lora.adapter: {name} is of the type {settings.get('peft_type')}, and a job trains only LoRA"
        )
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise ConfigError(
            f"lora.adapter: {name} began with init_lora_weights={start!r}, which changes the base model; save it with "
            "peft's path_initial_model_for_weight_conversion, or merge it"
        )
    return AdapterFiles(name, folder, settings)


def _download(name: str, may_refresh: bool) -> Path:
    if (may_refresh or not cached_file(name, _CONFIG_FILE)) and hub_answers(name, _CONFIG_FILE, "model"):
        try:
            with recorder.busy(), retrying_rate_limits():
                revision = Path(hf_hub_download(name, _CONFIG_FILE)).parent.name
                for file in TOKENIZER_FILES:
                    with suppress(EntryNotFoundError):
                        hf_hub_download(name, file, revision=revision)
                for file in _WEIGHT_FILES:
                    with suppress(EntryNotFoundError):
                        return Path(hf_hub_download(name, file, revision=revision)).parent
        except Exception as error:  # the class of an HTTP fault depends on the client's version
            cause = first_line(error)
            raise ConfigError(f"lora.adapter: {name} is not a folder, and cannot be downloaded: {cause}") from None
    if not (cached := cached_file(name, _CONFIG_FILE)):
        raise ConfigError(f"lora.adapter: {name} is not a folder, it is not in the cache, and the hub is unreachable")
    return cached.parent


def _own_name(name: str, modules: Iterable[str]) -> str:
    """Returns the name that a part of the language model has among `modules`, if it was saved from another class."""
    for theirs in sorted(_DECODERS, key=len, reverse=True):
        if name.startswith(theirs):
            rest = name.removeprefix(theirs)
            return next(
                (ours + rest for ours in (theirs, *_DECODERS) if ours + rest.partition(".")[0] in modules), name
            )
    return name


def _add_new_tokens(state: dict[str, Tensor], model: Any, base: Pretrained) -> None:
    """Starts the embeddings of the tokens that the adapter did not yet train from the base model's."""
    for name, layer in model.named_modules():
        if is_hugging_face(layer, "TrainableTokensLayer") and not layer.tied_adapter:
            key, table = f"{name}.trainable_tokens_delta", layer.get_base_layer().weight
            known = [state[key].float()] if key in state else []
            new = layer.token_indices[model.active_adapter][sum(map(len, known)) :]
            state[key] = torch.cat([*known, *(base.read(table, (slice(token, token + 1),)) for token in new)])


def _has_no_effect(key: str, state: dict[str, Tensor]) -> bool:
    """Whether it is of an adapter that was never trained, such as a vision tower's after a job on text."""
    up = state.get(f"{key.partition('.lora_')[0]}.lora_B.weight")
    return up is not None and not up.any()
