"""The `lora` section of a job's file. It imports no torch."""

from typing import Annotated, Literal

from pydantic import Field

from phalanx.config.engine import Fraction, NonEmptyStr, PositiveFloat, PositiveInt
from phalanx.config.sections import Section


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: Literal["all-linear"] | Annotated[list[NonEmptyStr], Field(min_length=1)] = "all-linear"
    tokens: Literal["auto"] | list[NonEmptyStr] = "auto"
    dropout: Fraction = 0
    merge: bool = False
