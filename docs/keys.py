"""Writes reference/config.md from the keys, types and defaults of the config classes, and the meanings in keys.toml."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from phalanx import Config
from phalanx.config.sections import Section
from phalanx.finetune.config import ENGINE_DEFAULTS, JobConfig

PAGE = Path(__file__).parent / "reference" / "config.md"
MEANINGS = Path(__file__).with_name("keys.toml")

_TEMPLATE = """\
# Config keys

<!-- Written by `python docs/keys.py`, from the settings' classes and docs/keys.toml. Edit those, not this page. -->

Settings are YAML or JSON. One error lists all unknown keys and invalid values, also those of overrides. For a misspelt
or misplaced key it names the right one, and for another trainer's key it names ours. Syntax errors, and conflicts
between sections, are reported separately. Numbers that YAML would read in base 60 or 8, such as `1:30:00` and `0500`,
are refused.

## The engine

The `config` of an [`Engine`](engine.md) is a `phalanx.Config`, a dict or a file's path. A job has these keys under
`engine`.

{engine}

## A job

These are the keys of the file that [`phalanx train`](finetune.md) and [`phalanx plan`](plan.md) read. A `key=value` on
the command line overrides the file. Paths are relative to the current folder.

{job}
"""
_NOUNS = {"integer": "integer", "number": "number", "string": "text", "boolean": "boolean", "null": "`null`"}
_BOUNDS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}


class Key(NamedTuple):
    name: str
    type: str
    default: str


def keys_of(section: type[Section], prefix: str = "") -> Iterator[Key]:
    schemas = section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type(Section))), None)
        if inner is Config:
            yield Key(name, "[the engine's keys](#the-engine), `auto` or a path", _shown(ENGINE_DEFAULTS))
        elif inner:
            if field.default is None:
                yield Key(prefix + name, "the keys below or `null`", _shown(None))
            yield from keys_of(inner, f"{prefix}{name}.")
        elif name == "output_dir":  # the class requires it, and reading a file supplies it
            yield Key(name, _type(schemas[name]), "`runs/NAME` for `NAME.yaml`")
        else:
            yield Key(prefix + name, _type(schemas[name]), "required" if field.is_required() else _shown(field.default))


def _type(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "$ref" in schema or schema.get("additionalProperties") is True:
        return "{keys}"
    if schema["type"] == "array":
        return f"[{_type(schema['items'])}, ...]"
    if schema["type"] == "object":
        return f"{{name: {_type(schema['additionalProperties'])}}}"
    bounds = " and ".join(f"{sign} {schema[name]:,.10g}" for name, sign in _BOUNDS.items() if name in schema)
    return f"{_NOUNS[schema['type']]} {bounds}".strip()


def _shown(default: Any) -> str:
    return "`" + json.dumps(default).replace('"', "") + "`"


def _table(section: type[Section], meanings: Mapping[str, str]) -> str:
    keys = list(keys_of(section))
    if lacking := [key.name for key in keys if not meanings.get(key.name, "").strip()]:
        raise ValueError(f"{MEANINGS.name} gives no meaning for {', '.join(lacking)}")
    if unknown := sorted(meanings.keys() - {key.name for key in keys}):
        raise ValueError(f"{MEANINGS.name} has {', '.join(unknown)}, and {section.__name__} does not")
    rows = (f"| `{key.name}` | {key.type} | {key.default} | {meanings[key.name]} |" for key in keys)
    return "\n".join(["| Key | Type | Default | Meaning |", "| --- | --- | --- | --- |", *rows])


def read_meanings() -> dict[str, dict[str, str]]:
    return tomllib.loads(MEANINGS.read_text("utf-8"))


def page(meanings: Mapping[str, Mapping[str, str]]) -> str:
    return _TEMPLATE.format(engine=_table(Config, meanings["engine"]), job=_table(JobConfig, meanings["job"]))


if __name__ == "__main__":
    PAGE.write_text(page(read_meanings()), "utf-8")
