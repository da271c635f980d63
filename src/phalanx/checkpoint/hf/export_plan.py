"""What an export holds: the files and keys that the model's own `save_pretrained` would write, not yet read."""

import copy
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.hf.adapters import AdapterExport
from phalanx.checkpoint.hf.export_types import ExportType, main_type, whole_model_types, with_types
from phalanx.checkpoint.hf.key_mapping import match_keys, to_file_keys
from phalanx.checkpoint.hf.merging import merged_state
from phalanx.checkpoint.hf.origin import Origin
from phalanx.checkpoint.hf.quantized_files import why_unreadable
from phalanx.checkpoint.hf.shadow_copies import has_adapters, shadow_copy
from phalanx.checkpoint.lazy import LazyTensor
from phalanx.errors import UsageError, some, warn
from phalanx.model.huggingface import is_hugging_face

SHARD_BYTES = 50 * 10**9  # as in save_pretrained

State = dict[str, LazyTensor]  # names that are tied have one value
ToLazy = Callable[[Tensor], LazyTensor]


@dataclass(frozen=True)
class ExportPlan:
    files: dict[str, State]
    write_settings: Callable[[Path], object]  # the small files; it runs first
    is_whole_model: bool = True


@dataclass(frozen=True)
class ExportRequest:
    """What to export."""

    model: Any
    entries: Mapping[str, Any]  # its state dict, with `keep_vars`
    merge: bool
    trained: Collection[Tensor]  # the parameters that may differ from the base model's
    origin: Origin | None
    dtype: ExportType = None


def plan_export(request: ExportRequest, lazy: ToLazy) -> ExportPlan:
    model, entries, lazy, untie = request.model, request.entries, cache(lazy), False
    if odd := [name for name, entry in entries.items() if not isinstance(entry, Tensor)]:
        raise UsageError(f"{odd[0]} is no tensor, so safetensors cannot hold it; use engine.full_state_dict()")
    if request.merge:
        model, state, untie = merged_state(model, lazy)
    elif is_hugging_face(model, "PeftModel") or (is_hugging_face(model, "PreTrainedModel") and has_adapters(model)):
        if not getattr(model, "peft_config", None):
            raise UsageError(
                "a part of this model has an adapter, with which from_pretrained cannot load it; pass merge=True"
            )
        adapter = AdapterExport(model, entries, lazy, request.trained, request.origin)
        files = adapter.files
        if isinstance(dtype := request.dtype, torch.dtype):
            files = {file: with_types(tensors, dict.fromkeys(tensors, dtype)) for file, tensors in files.items()}
        return ExportPlan(files, adapter.write_configs, is_whole_model=False)
    else:
        state = {name: lazy(entry) for name, entry in entries.items()}
    if is_hugging_face(model, "PreTrainedModel"):
        light = shadow_copy(model, lambda tensor: lazy(tensor).on_meta())
        types = whole_model_types(light, request.dtype, request.origin.dtypes if request.origin else {})
        state = with_types(state, types)
        return _pretrained(light, state, request.origin, main_type(state) if types else light.dtype, untie=untie)
    # A tied weight is stored under each of its names, so that `load_state_dict` takes the file as it is.
    return ExportPlan({"model.safetensors": state}, lambda _: None)


def _pretrained(model: Any, state: State, origin: Origin | None, dtype: torch.dtype, *, untie: bool) -> ExportPlan:
    from huggingface_hub import split_state_dict_into_shards_factory

    ties = {} if untie else model.get_expanded_tied_weights_keys(all_submodels=True)
    dropped = {name for name, source in ties.items() if state.get(name) is state.get(source)}
    dropped |= set(model._keys_to_ignore_on_save or ())
    kept = {name: tensor for name, tensor in state.items() if name not in dropped}
    stored = to_file_keys(model, kept)
    if _lost(model, state, kept, stored):  # not every mapping can be reversed, and the model's own names load too
        stored = kept
        if lost := _lost(model, state, kept, stored):
            raise UsageError(f"from_pretrained would not find {some(lost)} in the files of this model")
    if origin:
        stored = origin.completed(model, stored)
    shards: Any = split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )

    def write_settings(folder: Path) -> None:
        _write_configs(model, folder, dtype, untie=untie)
        if origin:
            origin.restore_config(folder / "config.json", untie=untie)
        if shards.is_sharded:
            metadata = {"total_parameters": model.num_parameters(), **shards.metadata}
            index = json.dumps(
                {"metadata": metadata, "weight_map": shards.tensor_to_filename}, indent=2, sort_keys=True
            )
            (folder / "model.safetensors.index.json").write_text(index + "\n")

    return ExportPlan(
        {file: {key: stored[key] for key in keys} for file, keys in shards.filename_to_tensors.items()}, write_settings
    )


def _lost(model: Any, state: State, kept: State, stored: State) -> list[str]:
    """The names that loading `stored` would not fill."""
    found = match_keys(model, state, stored).found
    return [name for name, tensor in kept.items() if name not in found or found[name].shape != tensor.shape]


def _write_configs(model: Any, folder: Path, dtype: torch.dtype, *, untie: bool) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    for part in filter(None, (getattr(config, key, None) for key in config.sub_configs)):
        part.dtype = part.dtype and dtype
    for part in (config, config.get_text_config()):
        quantization = getattr(part, "quantization_config", None)
        settings = quantization if quantization is None or isinstance(quantization, dict) else quantization.to_dict()
        is_readable = settings and not why_unreadable(settings)
        if is_readable and all(parameter.element_size() > 1 for parameter in model.parameters()):  # they were widened
            del part.quantization_config
    if untie:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        try:
            model.generation_config.save_pretrained(folder)
        except ValueError as error:  # flags that contradict each other are no reason to lose the weights
            warn(f"generation_config.json is written as it is, although {' '.join(str(error).split())}")
            model.generation_config.to_json_file(folder / "generation_config.json")
