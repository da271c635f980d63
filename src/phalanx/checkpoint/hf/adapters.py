"""What the export of a PEFT model holds: its adapters, and whatever else its base model's files cannot give back."""

import copy
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint.hf.locate import cached_file, is_hub_name
from phalanx.checkpoint.hf.origin import Origin
from phalanx.checkpoint.hf.shadow_copies import Unwrapped, shadow_copy
from phalanx.checkpoint.lazy import LazyTensor
from phalanx.errors import UsageError
from phalanx.model.huggingface import is_hugging_face

ADAPTER_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


class AdapterExport:
    """Lets peft pick the keys, from a shadow copy without values.

    Adapters other than LoRA get values, to compute theirs.
    """

    def __init__(
        self,
        model: Any,
        entries: Mapping[str, Tensor],
        lazy: Callable[[Tensor], LazyTensor],
        trained: Collection[Tensor],
        origin: Origin | None,
    ) -> None:
        is_lora = all(config.peft_type == "LORA" for config in model.peft_config.values())
        bare = Unwrapped(model).model
        base = {*bare.parameters(), *bare.buffers()}

        def value(tensor: Tensor) -> Tensor:
            return lazy(tensor).on_meta() if is_lora or tensor in base else lazy(tensor).read(())

        self._light = light = shadow_copy(model, value)
        self._values = values = light.state_dict(keep_vars=True)
        self._renamed = origin.module_names(bare) if origin else {}
        originals = {values[name]: entry for name, entry in entries.items()}
        wrapped = is_hugging_face(model, "PeftModel")
        prefix = "" if wrapped else _PREFIX
        # peft loads any tensor of the base model that it finds in the adapter's file.
        changed = base & {*trained, *_running_statistics(bare), *(origin.lacking if origin else ())}
        self.files: dict[str, dict[str, LazyTensor]] = {}
        for name in list(model.peft_config) if wrapped else _active_adapters(model):
            picked = self._pick(name, has_origin=origin is not None)
            tensors = {key: lazy(originals[tensor] if tensor.is_meta else tensor) for key, tensor in picked.items()}
            left_out = changed - {originals.get(tensor) for tensor in picked.values()}
            for key, entry in entries.items():
                if entry in left_out and ".original_module." not in key:  # for which the adapter has a copy
                    tensors.setdefault(key, lazy(entry))
            tensors = {prefix + key: tensor for key, tensor in tensors.items()}
            tensors |= {
                _PREFIX + self._in_origin(key.removeprefix(_PREFIX)): t for key, t in tensors.items() if self._renamed
            }
            folder = "" if name == "default" or not wrapped else name
            self.files[os.path.join(folder, ADAPTER_FILE)] = tensors

    def write_configs(self, folder: Path) -> None:
        model = self._light
        if is_hugging_face(model, "PeftModel"):  # its files of weights, mostly empty, are then written over
            hollow = {name: torch.empty(0) if tensor.is_meta else tensor for name, tensor in self._values.items()}
            model.save_pretrained(str(folder), state_dict=hollow, save_embedding_layers=False)
        elif len(active := _active_adapters(model)) == 1:
            model.peft_config[active[0]].save_pretrained(str(folder))
        else:
            raise UsageError(f"the model has {len(active)} active adapters, and a folder holds one; use set_adapter()")
        for file, tensors in self.files.items() if self._renamed else ():
            self._name_targets_in_full((folder / file).with_name("adapter_config.json"), tensors)

    def _pick(self, name: str, *, has_origin: bool) -> dict[str, Tensor]:
        from peft import get_peft_model_state_dict

        self._light.peft_config[name] = config = copy.deepcopy(self._light.peft_config[name])
        base_name = config.base_model_name_or_path
        config.base_model_name_or_path = _local(base_name, config.revision)
        # peft would add both embeddings of a grown vocabulary, whose rows are the files' or trainable tokens.
        has_new_rows = has_origin and getattr(config, "trainable_token_indices", None)
        picked: dict[str, Tensor] = get_peft_model_state_dict(
            self._light, self._values, name, save_embedding_layers=False if has_new_rows else "auto"
        )
        config.base_model_name_or_path = base_name
        return picked

    def _name_targets_in_full(self, path: Path, keys: Collection[str]) -> None:
        """Names the targets for both classes.

        A full name matches in only one, and a short one may match the vision tower.
        """
        settings = json.loads(path.read_bytes())
        if settings["peft_type"] == "LORA":
            layers = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in keys if ".lora_" in key}
            settings["target_modules"] = sorted(
                layers - self._names_of("ParamWrapper")
            )  # `target_parameters` has those
        if settings.get("modules_to_save"):
            settings["modules_to_save"] = sorted(self._names_of("ModulesToSaveWrapper"))
        path.write_text(json.dumps(settings, indent=2, sort_keys=True))

    def _names_of(self, wrapper: str) -> set[str]:
        """Returns the names, in both classes, of the modules that are inside this kind of peft's wrappers."""
        modules = self._light.named_modules()
        names = [name.removeprefix(_PREFIX) for name, module in modules if is_hugging_face(module, wrapper)]
        return {*names, *map(self._in_origin, names)}

    def _in_origin(self, name: str) -> str:
        """Returns a tensor's name in the composite model, since peft does not translate between the two."""
        for ours, theirs in self._renamed.items():
            if name.startswith(f"{ours}."):
                return theirs + name.removeprefix(ours)
        return name


def _active_adapters(model: nn.Module) -> list[str]:
    """Asks the layers, since transformers' own method knows only the adapters that it added itself."""
    layer: Any = next(module for module in model.modules() if is_hugging_face(module, "BaseTunerLayer"))
    return list(layer.active_adapters)


def _running_statistics(model: nn.Module) -> list[Tensor]:
    """Returns the norms' running statistics, which change in training even where the parameters are frozen."""
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    return [buffer for norm in norms for buffer in norm.buffers()]


def _local(name: str | None, revision: str | None) -> str | None:
    """Points peft at the cached config of the base model, which it reads to learn whether the vocabulary grew."""
    cached = cached_file(name, "config.json", revision) if name and is_hub_name(name) else None
    return str(cached.parent) if cached else name
