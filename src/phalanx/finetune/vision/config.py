"""The `vision` section of a job. It imports no torch."""

from typing import Any, Literal

from pydantic import Field

from phalanx.config.engine import NonEmptyStr
from phalanx.config.sections import Section


class VisionConfig(Section):
    freeze_tower: Literal["auto"] | bool = "auto"
    freeze_projector: Literal["auto"] | bool = "auto"
    image_folder: NonEmptyStr | None = None
    processor: dict[str, Any] = Field(default={})  # settings of the image processor that replace the model's own
