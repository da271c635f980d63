"""The `data` section of a job."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from phalanx.config.engine import Fraction, NonEmptyStr, NonNegativeInt
from phalanx.config.sections import Section

COLUMNS = (
    "messages",
    "conversations",
    "instruction",
    "input",
    "output",
    "history",
    "prompt",
    "completion",
    "system",
    "tools",
    "text",
    "chosen",
    "rejected",
)


class Format(NamedTuple):
    """The columns that a format reads."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_CHAT = ("system", "tools")
# In the order of preference: public data sets often add a `text` or `prompt` column beside the structured one.
FORMATS = {
    "messages": Format(("messages",), _CHAT),
    "sharegpt": Format(("conversations",), _CHAT),
    "alpaca": Format(("instruction", "output"), ("input", "history", *_CHAT)),
    "prompt_completion": Format(("prompt", "completion"), _CHAT),
    "text": Format(("text",)),
}
PAIR_FORMATS = {
    "preference": Format(
        ("chosen", "rejected"), ("prompt", "messages", "conversations", "instruction", "input", "history", *_CHAT)
    )
}
SPLIT = re.compile(r"(?P<name>[A-Za-z][\w.]*)(\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?", re.ASCII)


class DataConfig(Section):
    path: NonEmptyStr
    subset: NonEmptyStr | None = None
    split: str = "train"
    format: Literal["auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "preference"] = "auto"
    columns: dict[str, str] = Field(default={})
    sample_by: Literal["auto", "line", "paragraph", "file"] = "auto"
    ignore: list[Literal["markers", "omissions"]] = Field(default=[])
    system: str | None = None
    alpaca_prompt: bool = False
    max_length: Annotated[int, Field(strict=True, ge=2)] | Literal["longest"] | None = None
    packed: bool = True
    shuffle: bool = True
    train_on_prompt: bool = False
    drop_last: bool = False
    validation: NonNegativeInt | Fraction | str = 0

    @property
    def splits(self) -> list[str]:
        return [self.split, self.validation] if isinstance(self.validation, str) else [self.split]

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        for name in columns:
            if name not in COLUMNS:
                raise ValueError(
                    f"'{name}' is not one of {', '.join(COLUMNS)}; write Phalanx's name first, as in prompt: question"
                )
        return columns

    @field_validator("split", "validation")
    @classmethod
    def _check_split(cls, split: Any, info: Any) -> Any:
        if isinstance(split, str) and not SPLIT.fullmatch(split):
            numbers = "a count, a fraction below 1 or " if info.field_name == "validation" else ""
            raise ValueError(f"should be {numbers}a split such as test, train[:1000] or train[95%:], not {split!r}")
        return split


def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, without the spaces around it."""
    return name.strip().lower()
