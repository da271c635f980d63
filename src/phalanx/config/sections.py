"""Typed settings: read from YAML or JSON, with unknown keys refused in one line that names the key."""

import difflib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from phalanx.config.limits import MOST_CHARACTERS, require_few_references, require_shallow
from phalanx.errors import ConfigError

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_NO_BREAK = "\N{NO-BREAK SPACE}"
_HINTS = {
    r"(?m)^ *\t": "indent with spaces, not tabs",
    _NO_BREAK: "the file has no-break spaces, as text from a web page may; type plain ones",
}
_LIST = "tag:yaml.org,2002:seq"
_OCTAL = re.compile(r"[-+]?0[0-7_]+")


class KeyFault(ValueError):
    """What is wrong with one key of a section; pydantic supplies the section's path."""

    def __init__(self, key: str, complaint: str) -> None:
        super().__init__(complaint)
        self.key = key


class Section(BaseModel):
    """A group of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_spelling(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key in values:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = f"did you mean '{close[0]}'?" if close else f"the keys here are {', '.join(cls.model_fields)}"
                raise KeyFault(str(key), f"unknown key; {_HINTS[_NO_BREAK] if _NO_BREAK in str(key) else hint}")
        return {key: _spelled(value, cls.model_fields[key].annotation) for key, value in values.items()}


class Settings(Section):
    """The outermost section, which turns a fault at any depth into one `ConfigError`."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise ConfigError(_describe(error, values)) from None

    # Unmarked, pydantic would call this __init__ for nested settings too, and their faults would lose their path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def from_mapping(cls, values: Mapping[Any, Any]) -> Self:
        return cls(**{str(key): value for key, value in values.items()})

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        values = read_settings(path)
        try:
            return cls.from_mapping(values)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"the environment variable {variable} should be a whole number, not {text!r}")
    return int(text) if text else None


def read_settings(path: str | PathLike[str], overrides: Sequence[str] = ()) -> dict[Any, Any]:
    """The mapping in a YAML or JSON file, with `key.path=value` overrides applied."""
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
    """`path` is for messages. `resolve` replaces each `${key}`."""
    for override in overrides:
        if "=" not in override:
            raise ConfigError(f"'{override}' is not an override; write key=value")
    try:
        with suppress(json.JSONDecodeError):  # YAML reads JSON, but for its tabs and some escapes
            text = json.dumps(json.loads(text, object_pairs_hook=once_each), ensure_ascii=False)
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
        _refuse_other_bases(root, "", f"{path}: ")
        for key, _, value in (override.partition("=") for override in overrides):
            _refuse_other_bases(yaml.compose(value, _LOADER), key, "")
    except ConfigError:
        raise
    except (yaml.YAMLError, OmegaConfBaseException, TypeError, ValueError, RecursionError) as error:
        hints = [
            hint for pattern, hint in _HINTS.items() if isinstance(error, yaml.YAMLError) and re.search(pattern, text)
        ]
        raise ConfigError("; ".join([f"{path}: {' '.join(str(error).split())}", *hints])) from None
    assert isinstance(values, dict)
    return values


def as_yaml(values: Mapping[str, Any]) -> str:
    """Text that `parse_settings` reads as these values."""
    return OmegaConf.to_yaml(_literal(json.loads(json.dumps(values, default=str))))


def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]} is there twice")
    return dict(pairs)


def merged(defaults: Any, given: Any) -> Any:
    if isinstance(defaults, Mapping) and isinstance(given, Mapping):
        return {**defaults, **{key: merged(defaults.get(key), value) for key, value in given.items()}}
    return given


def _literal(value: Any) -> Any:
    """OmegaConf takes `\\${` for the text `${`, and halves the backslashes before it."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _spelled(value: Any, annotation: Any) -> Any:
    """One of a key's choices, whatever its letter case."""
    if isinstance(value, list) and get_origin(annotation) is list:
        return [_spelled(item, get_args(annotation)[0]) for item in value]
    for kind in (annotation, *get_args(annotation)) if isinstance(value, str) else ():
        if get_origin(kind) is Literal and value.lower() in get_args(kind):
            return value.lower()
    return value


def _refuse_other_bases(node: yaml.Node | None, key: str, where: str) -> None:
    """YAML reads 1:30:00 as 5400 and 0500 as 320."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            _refuse_other_bases(value, f"{key}.{name.value}".removeprefix("."), where)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            _refuse_other_bases(value, key, where)
    elif node and node.tag in _NUMBERS and (":" in node.value or _OCTAL.fullmatch(node.value)):
        base, without = (60, "colons") if ":" in node.value else (8, "leading zeros")
        raise ConfigError(
            f"{where}{key}: YAML reads {node.value} in base {base}; write a number without {without}, or put text "
            "in quotes"
        )


def _describe(error: ValidationError, values: Any) -> str:
    """The first faulty key, with what each of its allowed types had against the value."""
    complaints: dict[str, list[str]] = {}
    for fault in error.errors():
        path, value = [], values
        for part in fault["loc"]:  # it also holds the names of a union's members, which the user never wrote
            if isinstance(value, Mapping) and (part in value or fault["type"] == "missing"):
                path.append(str(part))
                value = value.get(part, {})
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, KeyFault):
            return f"{'.'.join([*path, cause.key])}: {cause}"
        if fault["type"] == "missing":
            complaint = "this key is required"
        elif fault["type"] == "model_type":
            complaint = f"should hold keys and values, not {fault['input']!r}"
        else:
            complaint = str(cause or f"{fault['msg'].removeprefix('Input ')}, not {fault['input']!r}")
        complaints.setdefault(".".join(path), []).append(complaint)
    key, found = next(iter(complaints.items()))
    return ": ".join(filter(None, [key, "; or ".join(found)]))
