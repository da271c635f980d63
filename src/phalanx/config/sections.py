"""The base classes of typed settings, and their reading from YAML or JSON with overrides."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from phalanx.config.limits import MOST_CHARACTERS, require_few_references, require_shallow
from phalanx.config.problems import NO_BREAK_HINT, NO_BREAK_SPACE, config_error, list_problems
from phalanx.errors import ConfigError, first_line

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_HINTS = {
    r"(?m)^ *\t": "indent with spaces, not tabs",
    r"(?m)^```": "remove the lines of Markdown's code fence",
    NO_BREAK_SPACE: NO_BREAK_HINT,
}
_LIST = "tag:yaml.org,2002:seq"
_OCTAL = re.compile(r"[-+]?0[0-7_]+")


class Section(BaseModel):
    """A group of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _ignore_letter_case(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        types = {name: field.annotation for name, field in cls.model_fields.items()}
        return {key: _lowercase_choice(value, types.get(key)) for key, value in values.items()}


class Settings(Section):
    """The outermost section, which reports the bad keys of all depths in one `ConfigError`."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise config_error(list_problems(error, values, type(self))) from None

    # Unmarked, pydantic would call this __init__ for nested settings too, and their errors would lose their path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def from_mapping(cls, values: Mapping[Any, Any]) -> Self:
        return cls(**{str(key): value for key, value in values.items()})

    @classmethod
    def find_problems(cls, values: Mapping[Any, Any]) -> list[str]:
        """Returns the lines that an error about these values would have."""
        try:
            cls.model_validate(values)
        except ValidationError as error:
            return list_problems(error, values, cls)
        return []

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        values = read_settings(path)
        try:
            return cls.from_mapping(values)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def int_from_env(variable: str) -> int | None:
    """Returns the whole number in an environment variable, or None if it is unset or empty."""
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"the environment variable {variable} should be a whole number, not {text!r}")
    return int(text) if text else None


def read_settings(path: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[Any, Any]:
    """Returns the mapping in a YAML or JSON file, with `key.path=value` overrides applied."""
    return parse_settings(read_text(path), path, overrides)


def read_text(path: str | PathLike[str]) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MOST_CHARACTERS:
        raise ConfigError(f"{path}: it has over {MOST_CHARACTERS:,} characters, which is too many for settings")
    return text


def parse_settings(
    text: str, path: str | PathLike[str], overrides: Sequence[str] = (), *, resolve: bool = True
) -> dict[Any, Any]:
    """Parses YAML or JSON, and applies the overrides. `path` is for messages, and `resolve` replaces each `${key}`."""
    for override in overrides:
        if "=" not in override:
            raise ConfigError(f"'{override}' is not an override; write key=value")
    try:
        with suppress(json.JSONDecodeError):  # YAML reads JSON, but for its tabs and some escapes
            text = json.dumps(json.loads(text, object_pairs_hook=unique_keys), ensure_ascii=False)
        stream = io.StringIO(text)
        stream.name = str(path)  # for YAML's messages
        for written in (stream, *(override.partition("=")[2] for override in overrides)):
            require_shallow(written, _LOADER)
        stream.seek(0)
        if (root := yaml.compose(stream, _LOADER)) and not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path}: expected keys and values, found {'a list' if root.tag == _LIST else 'text'}")
        stream.seek(0)
        whole = OmegaConf.merge(OmegaConf.load(stream), OmegaConf.from_dotlist(list(overrides)))
        require_few_references(OmegaConf.to_container(whole))
        values = OmegaConf.to_container(whole, resolve=resolve)
        if misread := list(_numbers_in_other_bases(root, "")):
            raise ConfigError(f"{path}: {config_error(misread)}")
        for key, _, value in (override.partition("=") for override in overrides):
            misread += _numbers_in_other_bases(yaml.compose(value, _LOADER), key)
        if misread:
            raise config_error(misread)
    except ConfigError:
        raise
    except InterpolationKeyError as error:
        raise ConfigError(
            f"{error.full_key}: {first_line(error)}; ${{KEY}} stands for another key's value, so write \\${{ for the "
            "text itself, or ${oc.env:NAME} for an environment variable"
        ) from None
    except (yaml.YAMLError, OmegaConfBaseException, TypeError, ValueError, RecursionError) as error:
        hints = [
            hint for pattern, hint in _HINTS.items() if isinstance(error, yaml.YAMLError) and re.search(pattern, text)
        ]
        raise ConfigError("; ".join([f"{path}: {' '.join(str(error).split())}", *hints])) from None
    assert isinstance(values, dict)
    return values


def as_yaml(values: Mapping[str, Any]) -> str:
    """Returns text that `parse_settings` reads as these values."""
    return OmegaConf.to_yaml(_escape_references(json.loads(json.dumps(values, default=str))))


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a key that is repeated."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]} is there twice")
    return dict(pairs)


def merged(defaults: Any, given: Any) -> Any:
    """Lays `given` over `defaults`, section by section."""
    if isinstance(defaults, Mapping) and isinstance(given, Mapping):
        return {**defaults, **{key: merged(defaults.get(key), value) for key, value in given.items()}}
    return given


def _escape_references(value: Any) -> Any:
    """Escapes interpolations. OmegaConf takes `\\${` for the text `${`, and halves the backslashes before it."""
    if isinstance(value, dict):
        return {key: _escape_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_references, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _lowercase_choice(value: Any, annotation: Any) -> Any:
    """Returns the value in lower case if that makes it one of the type's choices."""
    if isinstance(value, list) and get_origin(annotation) is list:
        return [_lowercase_choice(item, get_args(annotation)[0]) for item in value]
    for kind in (annotation, *get_args(annotation)) if isinstance(value, str) else ():
        if get_origin(kind) is Literal and value.lower() in get_args(kind):
            return value.lower()
    return value


def _numbers_in_other_bases(node: yaml.Node | None, key: str) -> Iterator[str]:
    """Yields a problem for each number that YAML misreads: it takes 1:30:00 for 5400, and 0500 for 320."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _numbers_in_other_bases(value, f"{key}.{name.value}".removeprefix("."))
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _numbers_in_other_bases(value, key)
    elif node and node.tag in _NUMBERS and (":" in node.value or _OCTAL.fullmatch(node.value)):
        base, without = (60, "colons") if ":" in node.value else (8, "leading zeros")
        yield f"{key}: YAML reads {node.value} in base {base}; write a number without {without}, or put text in quotes"
