"""The `data` section of a job."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, JsonValue, StrictBool, ValidationError, ValidationInfo, field_validator

from phalanx.config.engine import Fraction, NonEmptyStr, NonNegativeInt, PositiveFloat, PositiveInt
from phalanx.config.problems import list_problems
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
    "images",
    "chosen",
    "rejected",
    "reasoning",
    "input_ids",
    "labels",
)


class Format(NamedTuple):
    """The columns that a format reads."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    if_mapped: tuple[str, ...] = ()  # a column of such a name often means something else


TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_CHAT = ("system", "tools")
# In the order of preference: public data sets often add a `text` or `prompt` column beside the structured one.
FORMATS = {
    "messages": Format(("messages",), _CHAT),
    "sharegpt": Format(("conversations",), _CHAT),
    "alpaca": Format(("instruction", "output"), ("input", "history", *_CHAT), ("reasoning",)),
    "prompt_completion": Format(("prompt", "completion"), _CHAT, ("reasoning",)),
    "text": Format(("text",)),
    "input_ids": Format(("input_ids",), ("labels", *TOKEN_MASKS, "attention_mask", "position_ids", "seq_lengths")),
}
UNTEMPLATED_FORMATS = ("text", "input_ids")  # which have no prompt, and so no chat template
PAIR_FORMATS = {
    "preference": Format(
        ("chosen", "rejected"), ("prompt", "messages", "conversations", "instruction", "input", "history", *_CHAT)
    )
}
SPLIT = re.compile(r"(?P<name>[A-Za-z][\w.]*)(\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?", re.ASCII)


FormatName = Literal["auto", "messages", "sharegpt", "alpaca", "prompt_completion", "text", "input_ids", "preference"]
SampleUnit = Literal["auto", "line", "paragraph", "file"]
# What `apply_chat_template` would take for itself, and not pass to the template.
_NOT_VARIABLES = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs"),
}


def _check_columns(columns: dict[str, str]) -> dict[str, str]:
    for name in columns:
        if name not in COLUMNS:
            raise ValueError(
                f"'{name}' is not one of {', '.join(COLUMNS)}; write Phalanx's name first, as in prompt: question"
            )
    return columns


def check_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if taken := sorted(_NOT_VARIABLES & variables.keys()):
        raise ValueError(f"'{taken[0]}' cannot be set; give only the template's own variables")
    return variables


def _check_split(split: Any, info: ValidationInfo) -> Any:
    if isinstance(split, str) and not SPLIT.fullmatch(split):
        numbers = "a count, a fraction below 1 or " if info.field_name == "validation" else ""
        raise ValueError(f"should be {numbers}a split such as test, train[:1000] or train[95%:], not {split!r}")
    return split


class SourceConfig(Section):
    """One of `data.sources`. A key that is null has the value that `data` gives it."""

    path: NonEmptyStr
    weight: PositiveFloat | None = None
    subset: NonEmptyStr | None = None
    revision: NonEmptyStr | None = None
    split: Annotated[str, AfterValidator(_check_split)] | None = None
    format: FormatName | None = None
    columns: Annotated[dict[str, str], AfterValidator(_check_columns)] | None = None
    sample_by: SampleUnit | None = None
    system: str | None = None
    alpaca_prompt: bool | None = None


class DataConfig(Section):
    sources: Annotated[list[SourceConfig], Field(min_length=1)] | None = None
    path: NonEmptyStr | None = Field(default=None, validate_default=True)
    subset: NonEmptyStr | None = None
    revision: NonEmptyStr | None = None
    split: str = "train"
    format: FormatName = "auto"
    columns: Annotated[dict[str, str], AfterValidator(_check_columns)] = Field(default={})
    sample_by: SampleUnit = "auto"
    stopping_strategy: Literal["all_exhausted", "first_exhausted"] = "all_exhausted"
    ignore: list[Literal["markers", "omissions"]] = Field(default=[])
    system: str | None = None
    alpaca_prompt: bool = False
    chat_template: NonEmptyStr | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default={})
    split_turns: Literal["auto", "always", "never"] = "auto"
    max_length: Annotated[int, Field(strict=True, ge=2)] | Literal["longest"] | None = None
    packed: bool = True
    shuffle: bool = True
    train_on_prompt: bool = False
    drop_last: bool = False
    validation: NonNegativeInt | Fraction | str = 0
    validation_file: NonEmptyStr | None = None
    num_proc: PositiveInt | None = None
    cache: StrictBool | NonEmptyStr = True

    @property
    def name(self) -> str:
        """What messages call the data. For one source it is the path."""
        return self.path or "data.sources"

    @property
    def splits(self) -> list[str]:
        return [self.split, self.validation] if isinstance(self.validation, str) else [self.split]

    @property
    def has_validation(self) -> bool:
        return bool(self.validation or self.validation_file)

    @property
    def each_source(self) -> list["DataConfig"]:
        """The section as each source is read with it."""
        if not self.sources:
            return [self]
        own = (source.model_dump(exclude_none=True, exclude={"weight"}) for source in self.sources)
        return [self.model_copy(update=keys | {"sources": None}) for keys in own]

    @property
    def paths(self) -> list[str]:
        """Every file, folder, pattern or hub name that samples come from."""
        return [*(source.name for source in self.each_source), *filter(None, [self.validation_file])]

    _check_splits = field_validator("split", "validation")(_check_split)
    _check_variables = field_validator("chat_template_kwargs")(check_variables)

    @field_validator("sources", mode="before")
    @classmethod
    def _check_sources(cls, sources: Any) -> Any:
        if not isinstance(sources, list):
            return sources
        checked = [_as_source(source, number) for number, source in enumerate(sources, 1)]
        if len({source.weight is None for source in checked}) > 1:
            raise ValueError("give every source a weight, or none, which trains on each of them once")
        return checked

    @field_validator("path")
    @classmethod
    def _need_path_or_sources(cls, path: str | None, info: ValidationInfo) -> str | None:
        if path and info.data.get("sources"):
            raise ValueError("data.sources names the data too; remove one of them")
        if not path and info.data.get("sources", "invalid") is None:
            raise ValueError("this key is required")
        return path

    @field_validator("subset", "revision")
    @classmethod
    def _need_one_source(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value and info.data.get("sources"):
            raise ValueError("it belongs to one dataset; give it in that entry of data.sources")
        return value

    @field_validator("validation_file")
    @classmethod
    def _need_one_validation_set(cls, file: str | None, info: ValidationInfo) -> str | None:
        if file and info.data.get("validation"):
            raise ValueError("data.validation chooses the validation set too; remove one of them")
        return file


def _as_source(source: Any, number: int) -> SourceConfig:
    """Validates one source, with its number in a complaint. A text is its path."""
    keys = SourceConfig.model_fields
    if isinstance(source, dict) and (unknown := [key for key in source if key not in keys]):
        raise ValueError(f"source {number} has the unknown key '{unknown[0]}'; its keys are {', '.join(keys)}")
    try:
        return SourceConfig.model_validate({"path": source} if isinstance(source, str) else source)
    except ValidationError as error:
        raise ValueError(f"source {number}: {'; '.join(list_problems(error, source, SourceConfig))}") from None


def split_name(split: str) -> str:
    """Returns a split's name without its slice."""
    return split.partition("[")[0]


def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, without the spaces around it."""
    return name.strip().lower()
