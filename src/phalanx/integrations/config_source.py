"""Reads the config that a trainer is given, which is the engine's or DeepSpeed's. It imports no torch."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from phalanx.compat.deepspeed_config import engine_section, is_config, mentions_its_keys, open_keys, parse_json
from phalanx.config.engine import Config, as_config
from phalanx.config.sections import read_text
from phalanx.errors import ConfigError


class TrainerConfig:
    def __init__(self, source: Any) -> None:
        self.deepspeed_keys = _deepspeed_keys(source)
        if self.deepspeed_keys is None:
            self.given: Config = as_config(source)  # without what the training arguments decide
        else:
            keys, _ = open_keys(self.deepspeed_keys)
            self.given = keys.check_engine(engine_section(keys))

    @property
    def shards_weights(self) -> bool:
        """Whether the whole model may not fit on a rank's device."""
        config = self.given
        is_split = config.zero.stage == 3 or config.splits_model
        return is_split or config.quantize != "none" or config.zero.offload_optimizer != "none"


def _deepspeed_keys(source: Any) -> Mapping[str, Any] | None:
    values = source
    if isinstance(source, str | PathLike):
        text = read_text(source)
        try:
            values = parse_json(text, source)
        except ConfigError:
            if mentions_its_keys(text):
                raise
    return values if is_config(values) else None
