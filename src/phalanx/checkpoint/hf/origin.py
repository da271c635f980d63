"""What an export needs to know of the files that a model started from.

A language model may be only a part of them, beside a vision tower or layers for multi-token prediction. The export
then has the files' own architecture and keys, and copies the tensors that the model has no place for.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.hf.checksums import tensor_checksum
from phalanx.checkpoint.hf.locate import entry_file
from phalanx.checkpoint.hf.quantized_files import QuantizedFiles
from phalanx.checkpoint.hf.weight_files import stored_tensors
from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.errors import ConfigError, UsageError, some


class Origin:
    def __init__(
        self,
        model: Any,
        entry: Path,
        settings: Mapping[str, Any],
        stored: Mapping[str, LazyTensor],
        *,
        spare: Collection[str],
        lacking: Collection[Tensor],
    ) -> None:
        """`settings` are those of config.json, `spare` the keys that `model` has no place for."""
        self.lacking = set(lacking)  # the model's tensors that the files have no values for
        self.dtypes: dict[str, torch.dtype] = {}  # in the files, by the model's own names
        self._entry, self._settings, self._keys = entry.absolute(), settings, set(stored)
        kind = getattr(getattr(model, "config", None), "model_type", None)
        has_text_config = isinstance(settings.get("text_config"), dict)
        self.is_composite = has_text_config and kind not in (None, settings.get("model_type")) and _is_causal(model)
        has_same_class = type(model).__name__ in (settings.get("architectures") or ())
        self.carried = {key: stored[key] for key in spare if self.is_composite or has_same_class}
        self._checksums: dict[str, int] = {}

    def remember(self) -> None:
        """Keeps the files' places on the rank that writes exports, which reads the carried tensors again each time."""
        self._checksums = {key: tensor_checksum(tensor) for key, tensor in self.carried.items()}

    def completed(self, model: Any, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """The model's tensors under the files' keys, and the carried ones."""
        tensors = dict(stored)
        if self.is_composite:  # transformers drops the language model's prefix on loading, and does not put it back
            prefix = f"{model.base_model_prefix}."
            if any(prefix + key in self._keys for key in stored):
                tensors = {prefix + key: tensor for key, tensor in stored.items()}
        if not self.carried:
            return tensors
        try:
            entry = self._entry if self._entry.exists() else entry_file(self._entry.parent)
            now = QuantizedFiles(str(entry.parent), self._settings, partial(stored_tensors, entry)).in_own_types()
        except ConfigError:
            now = {}
        if gone := [key for key in self.carried if key not in now]:
            raise UsageError(self._changed(gone))
        return {key: replace(now[key], read=partial(self._read, key, now[key])) for key in self.carried} | tensors

    def restore_config(self, path: Path, *, untie: bool) -> None:
        """Puts the language model's config.json back inside that of the files."""
        if not self.is_composite:
            return
        text = json.loads(path.read_bytes())
        del text["architectures"]
        settings = {**self._settings, "text_config": text}
        settings |= {key: text.pop(key) for key in ("dtype", "transformers_version") if key in text}
        settings.pop("torch_dtype", None)
        settings.pop("quantization_config", None)
        if untie:
            settings["tie_word_embeddings"] = False
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    def module_names(self, model: Any) -> dict[str, str]:
        """The names of the model's decoder and head, each with its name in the files' own class if that differs."""
        import transformers

        names = self._settings.get("architectures") or [""]
        if not (self.is_composite and (own_class := getattr(transformers, names[0], None))):
            return {}
        with torch.device("meta"):
            whole = own_class(own_class.config_class.from_dict(dict(self._settings)))
        pairs = zip(_decoder_and_head(model), _decoder_and_head(whole), strict=True)
        return {ours: theirs for ours, theirs in pairs if ours and theirs and ours != theirs}

    def _read(self, key: str, tensor: LazyTensor, region: Slices) -> Tensor:
        values = tensor.read(())
        if tensor_checksum(replace(tensor, read=values.__getitem__)) != self._checksums[key]:
            raise UsageError(self._changed([key]))
        return values[region]

    def _changed(self, keys: list[str]) -> str:
        return (
            f"the export copies {some(keys)} from {self._entry.parent}, whose files have changed since the start; "
            "restore them and export again"
        )


def _is_causal(model: Any) -> bool:
    return type(model).__name__.endswith("ForCausalLM")


def _decoder_and_head(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names.get(model.get_output_embeddings(), "")
