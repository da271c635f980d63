"""Turns pydantic's errors into one message that names every bad key, with the key to use where there is one."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from phalanx.config.foreign_keys import Counterpart, find_counterpart
from phalanx.errors import ConfigError

NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
NO_BREAK_HINT = "the file has no-break spaces, as text from a web page may; type plain ones"

_SCRIPT_HINTS = {
    "batch_size": "pass the global batch size to engine.loader()",
    "lr": "set it on your optimizer",
    "gradient_accumulation_steps": "use micro_batch_size, and multiply the loader's batch_size by these steps",
}
_NUMBER_AS_TEXT = r"'-?[\d.]+([eE][-+]?\d+)?'"


def config_error(problems: Sequence[str]) -> ConfigError:
    """Returns an error of one line for one problem, and with a line for each if there are several."""
    if len(problems) == 1:
        return ConfigError(problems[0])
    return ConfigError("\n  ".join(["several keys are invalid:", *problems]))


def list_problems(error: ValidationError, values: Any, root: type[BaseModel]) -> list[str]:
    """Returns a line for each bad value, then one for each group of unknown keys that get the same hint."""
    known = list(_dotted_keys(root))
    complaints: dict[str, list[str]] = {}  # by key; each type that a key allows has its own
    unknown: dict[str, list[str]] = {}  # the keys, by hint
    for detail in error.errors():
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            *section, name = map(str, detail["loc"])
            unknown.setdefault(_hint(".".join(section), name, known), []).append(".".join([*section, name]))
        else:
            key = _key_of(detail["loc"], values, known)
            complaints.setdefault(key, []).append(_complaint(detail, _keys_in(key, known)))
    problems = [": ".join(filter(None, [key, "; or ".join(dict.fromkeys(found))])) for key, found in complaints.items()]
    for hint, keys in unknown.items():
        problems.append(f"{', '.join(keys)}: unknown {'key' if len(keys) == 1 else 'keys'}; {hint}")
    return problems


def _key_of(location: Sequence[int | str], values: Any, known: list[str]) -> str:
    """Returns an error's dotted key. Its location also holds the names of a union's members, which are left out."""
    path: list[str] = []
    for part in location:
        if isinstance(values, Mapping) and (part in values or ".".join([*path, str(part)]) in known):
            path.append(str(part))
            values = values.get(part, {})
    return ".".join(path)


def _complaint(detail: Mapping[str, Any], inner_keys: list[str]) -> str:
    if detail["type"] == "missing":
        return "this key is required"
    if detail["type"] == "model_type":
        return f"should hold keys and values, not {detail['input']!r}; its keys are {', '.join(inner_keys)}"
    if cause := detail.get("ctx", {}).get("error"):
        return str(cause)
    complaint = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r}"
    if detail["type"] in ("float_type", "int_type") and re.fullmatch(_NUMBER_AS_TEXT, repr(detail["input"])):
        return f"{complaint} (remove the quotes)"
    return complaint


def _hint(section: str, name: str, known: list[str]) -> str:
    """Says what to write in place of the unknown key `name` of `section`."""
    if NO_BREAK_SPACE in name:
        return NO_BREAK_HINT
    name, siblings = name.lower(), _keys_in(section, known)
    if name in siblings:
        return f"did you mean '{name}'?"
    if "." in name and f"{section}.{name}".removeprefix(".") in known:
        return f"a file nests its keys, as in {name.replace('.', ': {')}: ...{'}' * name.count('.')}"
    is_job = "engine" in known
    if not (is_job or section) and name in _SCRIPT_HINTS:
        return _SCRIPT_HINTS[name]
    misplaced = [key for key in known if key.endswith(f".{name}") or key == name]
    # `lora.r` stands for `lora_r`. Only at the top of a job is `stage` LLaMA-Factory's key, and not a misplaced one.
    for spelling in (f"{section}.{name}".lstrip(".").replace(".", "_"), name):
        counterpart = find_counterpart(spelling)
        if counterpart and (counterpart.key or (is_job and not section) or not misplaced):
            return _describe(counterpart, is_job=is_job)
    close = difflib.get_close_matches(name, siblings, n=1)
    if suggestions := misplaced if len(misplaced) == 1 else close or misplaced:
        return f"did you mean {' or '.join(map(repr, suggestions))}?"
    return f"the keys here are {', '.join(siblings)}"


def _describe(counterpart: Counterpart, *, is_job: bool) -> str:
    key, note = counterpart
    if key is None:
        return f"Phalanx has no such setting ({note})" if note and is_job else "Phalanx has no such setting"
    if not is_job and not key.startswith("engine."):
        advice = f"set that in your script; only a job has {key}"
    else:
        advice = f"use {key}"
    if note:
        advice += f" ({note})"
    return advice if is_job else advice.replace("engine.", "")


def _keys_in(section: str, known: list[str]) -> list[str]:
    return [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == section]


def _dotted_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type(BaseModel)):
                yield from _dotted_keys(kind, f"{prefix}{name}.")
