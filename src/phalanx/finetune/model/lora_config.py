"""The `lora` section of a job's file. It imports no torch."""

from typing import Annotated, Literal

from pydantic import Field

from phalanx.config.engine import Fraction, NonEmptyStr, PositiveFloat, PositiveInt
from phalanx.config.sections import Section


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: Literal["all-linear"] | Annotated[list[NonEmptyStr], Field(min_length=1)] = "all-linear"
    target_parameters: Literal["auto"] | list[NonEmptyStr] = "auto"
    modules_to_save: list[NonEmptyStr] = Field(default=[])
    adapter: NonEmptyStr | None = None
    tokens: Literal["auto"] | list[NonEmptyStr] = "auto"
    dropout: Fraction = 0
    merge: bool = False
