"""Tells torchtune's overrides from Phalanx's. A key that both have is torchtune's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from phalanx.compat.torchtune.model import COMPONENT
from phalanx.errors import ConfigError

_OURS = (
    *("data", "engine", "lora", "dpo", "schedule", "checkpoint", "guard", "eval", "export", "log"),
    *("max_steps", "from_scratch", "model_revision", "special_tokens"),
)
_COMPONENTS = (
    "model",
    "dataset",
    "dataset_val",
    "optimizer",
    "lr_scheduler",
    "loss",
    "tokenizer",
    "checkpointer",
    "ref_checkpointer",
    "metric_logger",
)
_PINS = {
    "tensor_parallel_dim": ["tensor.size"],
    "context_parallel_dim": ["context.size"],
    "data_parallel_replicate_dim": ["zero.replicas"],
    "fsdp_cpu_offload": ["zero.offload_optimizer", "zero.offload_params"],
    "enable_activation_checkpointing": ["activation_checkpointing"],
    "enable_activation_offloading": ["activation_offload"],
    "batch_size": ["micro_batch_size"],
}
# The engine's keys of a torchtune file that `engine=auto` chooses anew, unless an override pins them.
LAYOUT_KEYS = frozenset({"zero.stage"}.union(*_PINS.values()))


class Overrides:
    """A command's overrides, divided into those of the torchtune file (`theirs`) and those of the job (`ours`)."""

    def __init__(self, overrides: Sequence[str]) -> None:
        self.ours: list[str] = []
        self.theirs: list[str] = []
        self._removed: list[str] = []
        self.named: set[str] = set()  # the keys of ours
        self.pinned: set[str] = set()  # the engine's keys that theirs lead to
        for override in overrides:
            key, equals, value = override.partition("=")
            if equals and key == "optimizer.name":
                key, value = "optimizer", f"torch.optim.{value}"
            is_folder = key == "model" and not value.startswith("torchtune.")
            if key.startswith("~"):
                self._removed.append(key[1:])
            elif not equals or is_folder or key.partition(".")[0] in _OURS:
                self.ours.append(override)
                self.named.add(key)
            else:
                self.theirs.append(_normalize(key, value))
                self.pinned.update(_PINS.get(key, ()))

    def without_removed(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns a copy of the values without the keys that a `~key` override removes."""
        values = copy.deepcopy(values)
        for path in self._removed:
            *names, key = path.split(".")
            section: Any = values
            for name in names:
                section = section.get(name) if isinstance(section, dict) else None
            if not isinstance(section, dict) or key not in section:
                raise ConfigError(f"~{path}: the file has no such key to remove")
            del section[key]
        return values


def _normalize(key: str, value: str) -> str:
    """Rewrites an override as torchtune reads it: `None` is null, and a bare value for a section is its component."""
    if value == "None":
        value = "null"
    elif key.endswith("max_filename"):  # such as 00004, which is not a number
        value = f"'{value}'"
    if key in _COMPONENTS and value != "null" and not value.startswith(("{", "[")):
        key = f"{key}.{COMPONENT}"
    return f"{key}={value}"
