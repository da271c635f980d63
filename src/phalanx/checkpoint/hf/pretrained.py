"""Reads from a Hugging Face name or folder what `from_pretrained` would load, a shard at a time."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint.hf.checksums import require_same_weights
from phalanx.checkpoint.hf.key_mapping import match_keys
from phalanx.checkpoint.hf.locate import Source, download_once, entry_file, is_hub_name
from phalanx.checkpoint.hf.new_tokens import WithNewTokens
from phalanx.checkpoint.hf.new_weights import NewWeights
from phalanx.checkpoint.hf.origin import Origin
from phalanx.checkpoint.hf.quantized_files import QuantizedFiles, StoredWeight
from phalanx.checkpoint.hf.shadow_copies import Unwrapped
from phalanx.checkpoint.hf.weight_files import UNKNOWN_FORMAT, stored_tensors
from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.consistency import first_different
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shared_errors import BUILDING
from phalanx.errors import ConfigError, UsageError, failing_as, some, warn
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.quantization import BlockCodec
from phalanx.model.quantization.formats import BITSANDBYTES_KINDS


def open_weights(model: nn.Module, source: Source, mesh: Mesh) -> "Pretrained":
    """Checks the files' keys and shapes against the model, and changes nothing. Collective."""
    opened: list[Pretrained] = []

    def open_files() -> LocalWork:
        with failing_as(UsageError, f"{source} cannot be loaded"):
            opened.append(Pretrained(model, source, mesh.warn))
            if mesh.rank == 0:
                opened[0].origin.remember()
        yield
        return opened[0].revision

    download_once(source, mesh.host, BUILDING)
    if odd := first_different(run_or_raise(mesh.host, BUILDING, open_files())):
        raise ConfigError(
            f"ranks 0 and {odd} have different versions of {source}; run `hf download` for it on each node"
        )
    require_same_weights(source, mesh.host, BUILDING)
    return opened[0]


class Pretrained:
    def __init__(self, model: nn.Module, source: Source, warn: Callable[[str], object] = warn) -> None:
        self.name, self._warn = str(source), warn
        entry = entry_file(source).absolute()  # an export may read the weights again, from another working folder
        settings = _settings(entry.parent / "config.json")
        files = QuantizedFiles(self.name, settings, partial(stored_tensors, entry))
        stored = files.tensors
        self.revision = entry.parent.name if is_hub_name(source) else None

        bare = Unwrapped(model).model
        entries = {name: t for name, t in bare.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        self._match = match = match_keys(bare, entries, stored)
        if not match.found:
            example = f", such as {next(iter(stored))}," if stored else ""
            raise UsageError(f"none of the keys in {source}{example} is a weight of {type(bare).__name__}")
        quantized = [name for name, t in match.found.items() if files.is_quantized(t, match.conversions.get(name))]
        self._packed, self._widened = self._find_packed(files, quantized, bare, entries)
        extended = source.tables(bare, match.found) if isinstance(source, WithNewTokens) else {}
        match.found |= extended
        for name in extended:
            self._packed.pop(entries[name], None)
        self._sources: dict[Tensor, dict[str, LazyTensor]] = {}  # a tied weight may be stored under several names
        for name, found in match.found.items():
            self._require_fit(name, found, entries[name])
            self._sources.setdefault(entries[name], {})[name] = found
        unused = self._judge_unmatched(bare, entries, settings)
        self._extra_states = {name: t.read(()) for name, t in match.found.items() if name.endswith("_extra_state")}

        absent = {name: tensor for name, tensor in entries.items() if tensor not in self._sources}
        expected = [*(getattr(bare, "_keys_to_ignore_on_load_missing", None) or ()), r"\.num_batches_tracked$"]
        self._computed = set(model.buffers()) - set(entries.values())
        self._computed |= {tensor for name, tensor in absent.items() if _matches(name, expected)}
        self.missing = [name for name, tensor in absent.items() if tensor not in self._computed]
        for original, copy in _copies_for_training(model):
            if original in self._sources:
                self._sources[copy] = self._sources[original]
            elif original not in self._computed:
                self._computed.discard(copy)
        for table, tokens, copy in _trainable_tokens(model):
            if table in self._sources:
                self._sources[copy] = {name: _rows(found, tokens) for name, found in self._sources[table].items()}
        self._dtypes = {tensor: tensor.dtype for tensor in self._sources}  # an engine changes them to the compute type
        spare = [key for key in match.unmatched if key in stored and not _is_constant(key, stored[key])]
        lacking = [entries[name] for name in self.missing]
        lacking += {entries[name] for name in extended} - {table for table, _, _ in _trainable_tokens(model)}
        self.origin = Origin(bare, entry, settings, files.in_own_types(), spare=spare, lacking=lacking)
        self.origin.dtypes = {name: found.dtype for name, found in match.found.items()}
        self.origin.dtypes |= dict.fromkeys(quantized, files.dtype)
        self._unused = [key for key in unused if key not in self.origin.carried]
        self._adapter_configs = list(getattr(model, "peft_config", {}).values())
        self._fresh = NewWeights(model)
        self._base = base_of(model)
        self._generation = _generation_config(self._base, entry.parent)

    @property
    def codecs(self) -> dict[Any, BlockCodec]:
        """The codec of each parameter that can be read in a packed form."""
        return {parameter: weight.codec for parameter, weight in self._packed.items()}

    def read_packed(self, parameter: Tensor) -> Tensor:
        with failing_as(UsageError, f"{next(iter(self._sources[parameter]))} cannot be read from {self.name}"):
            return self._packed[parameter].packed()

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._sources

    def read(self, tensor: Tensor, region: Slices) -> Tensor:
        (name, source), *others = self._sources[tensor].items()
        with failing_as(UsageError, f"{name} cannot be read from {self.name}"):
            values = source.read(region).to(dtype := self._dtypes[tensor])
            for other, source in others:
                if not torch.allclose(source.read(region).to(dtype), values, rtol=0, atol=0, equal_nan=True):
                    raise UsageError(
                        f"{name} and {other} are tied in the model, but differ in {self.name}; "
                        "give one of them a parameter of its own"
                    )
        return values

    def rebuild(self, module: nn.Module) -> None:
        self._fresh.rebuild(module, self._computed)

    def finish(self) -> None:
        for name, state in self._extra_states.items():
            self._base.get_submodule(name.rpartition(".")[0]).set_extra_state(state)
        if is_hugging_face(self._base, "PreTrainedModel"):
            self._base._weight_conversions = self._match.transforms  # so that it is saved in the form that it came in
        if self._generation:
            self._base.generation_config = self._generation
        for config in self._adapter_configs:  # so that a later push to the hub does not change the adapter's base
            if config.base_model_name_or_path == self.name:
                config.revision = config.revision or self.revision
        if self._unused:
            self._warn(f"{self.name} holds {some(self._unused)}, which {type(self._base).__name__} does not use")
        if self.missing:
            self._warn(f"{self.name} has no values for {some(self.missing)}, so that part starts untrained")
        if self._widened:
            self._warn(f"{some(self._widened)} cannot stay quantized, since loading {self.name} rearranges its blocks")

    def _find_packed(
        self, files: QuantizedFiles, names: list[str], bare: nn.Module, entries: dict[str, Tensor]
    ) -> tuple[dict[Tensor, StoredWeight], list[str]]:
        """Returns those of the quantized `names` that have a packed form, and the frozen ones that do not."""
        packed, widened, match = {}, [], self._match
        for name in names:
            weight = files.weight_of(name, match.found[name], match.conversions.get(name))
            is_conv1d = is_hugging_face(bare.get_submodule(name.rpartition(".")[0]), "Conv1D")
            if weight and is_conv1d and weight.codec.kind in BITSANDBYTES_KINDS:  # saved as the Linear4bit that it was
                weight = weight.transposed()
                match.found[name] = weight.widened()
            if weight and isinstance(entries[name], nn.Parameter):
                packed[entries[name]] = weight
            elif not entries[name].requires_grad:
                widened.append(name)
        return packed, widened

    def _require_fit(self, name: str, found: LazyTensor, tensor: Tensor) -> None:
        narrow = not found.dtype.is_floating_point or found.dtype.itemsize < 2
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and narrow and found.dtype != tensor.dtype:
            raise ConfigError(f"{self.name} is quantized ({name} is {found.dtype}), {UNKNOWN_FORMAT}")
        if found.shape != tensor.shape:
            raise UsageError(f"{name} has shape {tuple(tensor.shape)} in the model, but {found.shape} in {self.name}")

    def _judge_unmatched(self, bare: Any, entries: dict[str, Tensor], settings: dict[str, Any]) -> list[str]:
        """Returns the keys that are worth a warning, and raises for those that the model should have had."""
        unmatched, unused = self._match.unmatched, []
        if is_hugging_face(bare, "PreTrainedModel"):
            computed = {name.rpartition(".")[2] for name, _ in bare.named_buffers() if name not in entries}
            ignorable = [*(bare._keys_to_ignore_on_load_unexpected or ()), *_prediction_layers(settings)]
            ignorable += [rf"(^|\.){name}$" for name in computed & {"inv_freq", "position_ids"}]
            buffers = {name for name, _ in bare.base_model.named_buffers()}
            unmatched = {
                key: name
                for key, name in unmatched.items()
                if not _matches(name, ignorable) and name.removeprefix(f"{bare.base_model_prefix}.") not in buffers
            }
            unused = [key for key, name in unmatched.items() if _is_spare(bare, name, entries)]
        if foreign := [key for key in unmatched if key not in unused]:
            raise UsageError(f"{self.name} holds {some(foreign)}, for which {type(bare).__name__} has no place")
        return unused


def _is_spare(model: Any, name: str, entries: Iterable[str]) -> bool:
    """Whether it belongs to a head or pooler that this class lacks, and not to a layer that the model has."""
    if name.endswith(".masked_bias"):  # a constant in many older GPT files
        return True
    if name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in dict(model.base_model.named_children()):
        return False
    return name.rpartition(".")[0] not in {entry.rpartition(".")[0] for entry in entries}


def _prediction_layers(settings: dict[str, Any]) -> list[str]:
    """Layers for multi-token prediction follow the model's own. transformers knows only the published numbers."""
    text = settings.get("text_config") or settings
    first, count = text.get("num_hidden_layers") or 0, text.get("num_nextn_predict_layers") or 0
    return [rf"(^|\.)layers\.{number}\." for number in range(first, first + count)]


def _is_constant(key: str, tensor: LazyTensor) -> bool:
    """Whether a key is a mask or positions, which older files hold and the model computes."""
    name = key.rpartition(".")[2]
    if name in ("bias", "causal_mask"):
        return len(tensor.shape) == 4
    return name in ("inv_freq", "position_ids", "masked_bias")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _copies_for_training(model: nn.Module) -> Iterable[tuple[Tensor, Tensor]]:
    """Each tensor of peft's `modules_to_save`, after its original."""
    wrappers: list[Any] = [module for module in model.modules() if is_hugging_face(module, "ModulesToSaveWrapper")]
    for wrapper in wrappers:
        originals = wrapper.original_module.state_dict(keep_vars=True)
        for copy in wrapper.modules_to_save.values():
            yield from ((originals[name], t) for name, t in copy.state_dict(keep_vars=True).items() if t.is_meta)


def _trainable_tokens(model: nn.Module) -> Iterable[tuple[Tensor, list[int], Tensor]]:
    """Each tensor of peft's `trainable_token_indices`, after the table and the tokens that it starts as a copy of."""
    layers: list[Any] = [module for module in model.modules() if is_hugging_face(module, "TrainableTokensLayer")]
    for layer in layers:
        for name, tokens in layer.token_indices.items():
            copies = layer.trainable_tokens_delta[name], layer.trainable_tokens_original[name]
            yield from ((layer.get_base_layer().weight, tokens, copy) for copy in copies if copy.is_meta)


def _rows(table: LazyTensor, rows: list[int]) -> LazyTensor:
    return LazyTensor(table.dtype, (len(rows), *table.shape[1:]), partial(_read_rows, table, rows))


def _read_rows(table: LazyTensor, rows: list[int], region: Slices) -> Tensor:
    return torch.cat([table.read((slice(row, row + 1),)) for row in rows])[region]


def _settings(path: Path) -> dict[str, Any]:
    with failing_as(ConfigError, f"{path} cannot be read"):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _generation_config(model: Any, folder: Path) -> Any:
    """Reads the folder's generation config, such as a chat model's end tokens, unless the script has set any."""
    current = getattr(model, "generation_config", None) if is_hugging_face(model, "PreTrainedModel") else None
    if current is None or not (folder / "generation_config.json").is_file():
        return None
    return type(current).from_pretrained(folder) if current == type(current).from_model_config(model.config) else None
