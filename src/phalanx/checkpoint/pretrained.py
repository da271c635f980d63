"""Reads a model's first weights from a Hugging Face name or folder."""

from os import PathLike
from typing import Any

from torch import nn

from phalanx.errors import ConfigError
from phalanx.mesh import Mesh


def open_weights(model: nn.Module, source: str | PathLike[str], mesh: Mesh) -> Any:
    raise ConfigError("this version of Phalanx does not support `weights`; pass a loaded model, or use `init`")
