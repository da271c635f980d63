"""A layout: the engine's keys that change how a step is computed, and never what it computes."""

from collections.abc import Collection
from functools import reduce
from typing import Any, NamedTuple

from phalanx.config import Config


class Layout(NamedTuple):
    """The values of the engine's `KEYS`, in their order."""

    data: Any = "auto"
    tensor: int = 1
    sequence_parallel: bool = False
    pipeline: int = 1
    schedule: str = "auto"
    stage: int = 0
    replicas: int = 1
    offload_optimizer: str = "none"
    offload_params: str = "none"
    micro_batch_size: int | None = None
    recomputes: bool | str = False
    offloads_activations: bool = False
    expert: int = 1
    context: int = 1

    @classmethod
    def of(cls, config: Config) -> "Layout":
        return cls(*(reduce(getattr, key.split("."), config) for key in KEYS))  # type: ignore[arg-type]

    def applied_to(self, config: Config) -> Config:
        values = config.model_dump()
        for key, value in zip(KEYS, self, strict=True):
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
        return Config.from_mapping(values)

    def overrides(self, config: Config, *, every: bool, kept: Collection[str]) -> list[str]:
        """Returns the overrides that turn `config` into this layout, and those of the `kept` fields, or `every` one."""
        entries = zip(KEYS, self._fields, Layout.of(config), self, strict=True)
        named = ((key, new) for key, field, old, new in entries if every or field in kept or old != new)
        return [f"engine.{key}={'null' if value is None else str(value).lower()}" for key, value in named]

    def data_size(self, ranks: int) -> int:
        return max(ranks // self.sharing, 1) if self.data == "auto" else self.data

    @property
    def sharing(self) -> int:
        """The number of ranks that work on the same samples."""
        return self.tensor * self.context * self.pipeline


KEYS = (
    "data_size",
    "tensor.size",
    "tensor.sequence_parallel",
    "pipeline.size",
    "pipeline.schedule",
    "zero.stage",
    "zero.replicas",
    "zero.offload_optimizer",
    "zero.offload_params",
    "micro_batch_size",
    "activation_checkpointing",
    "activation_offload",
    "expert.size",
    "context.size",
)


def find_pins(config: Config, pinned: Collection[str]) -> dict[str, Any]:
    """Returns the fields of a `Layout` that the user has pinned, with their values."""
    named = zip(KEYS, Layout._fields, Layout.of(config), strict=True)
    return {field: value for key, field, value in named if key in pinned or key.partition(".")[0] in pinned}
