"""Brings tools and calls of them, in each of their public spellings, into the one that chat templates take."""

import json
from dataclasses import dataclass
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.data.columns import with_normalized_names
from phalanx.finetune.data.json_values import DuplicateKeyDict, Number, brief, decoded

_CALL_FIELDS = {"name", "arguments", "parameters", "args", "id", "type", "index"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None

    def for_template(self, as_text: bool) -> dict[str, Any]:
        arguments = json.dumps(self.arguments, ensure_ascii=False) if as_text else self.arguments
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


PROBE_CALL = Call("f", {"a": "b"}, "call00000")  # for finding out how a chat template writes calls


def probe_tool(name: str) -> dict[str, Any]:
    """Returns the smallest description of a tool that chat templates take."""
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}


def read_calls(value: Any, name: str) -> tuple[Call, ...]:
    calls = []
    for item in _objects(value, f"{name}: a tool call"):
        outer = with_normalized_names(item)
        fields = with_normalized_names(outer["function"]) if isinstance(outer.get("function"), dict) else outer
        given = next((fields[key] for key in ("arguments", "parameters", "args") if key in fields), None)
        is_clear = given is not None or fields.keys() <= _CALL_FIELDS  # or its arguments may be under another name
        if not (isinstance(fields.get("name"), str) and fields["name"].strip() and is_clear):
            raise DataError(f"{name}: a tool call should hold a name and arguments, not {brief(fields)}")
        if not isinstance(arguments := decoded(decoded(given or {})), dict):  # public files encode some twice
            raise DataError(f"{name}: the arguments of {brief(fields['name'])} are not a JSON object: {brief(given)}")
        calls.append(Call(as_json(fields["name"]), as_json(arguments), str(outer.get("id") or "") or None))
    return tuple(calls)


def read_tools(value: Any) -> list[dict[str, Any]]:
    if not value or (isinstance(value, str) and not value.strip()):
        return []
    tools = as_json(_objects(value, "'tools'"))
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    for tool in tools:
        if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
            raise DataError(f"each of 'tools' should have a name, unlike {brief(tool['function'])}")
    return tools


def as_json(value: Any) -> Any:
    """Returns a plain JSON value, in which each `Number` is a number again."""
    if isinstance(value, DuplicateKeyDict):
        raise DataError(f"{brief(value.key)} is given twice in {brief(value)}")
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    if not isinstance(value, str | int | float | None):
        raise DataError(f"{brief(value)} cannot be written as JSON")
    return json.loads(value) if isinstance(value, Number) else value


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads one object or a list of them. Each may be JSON in a string."""
    items = decoded(value)
    items = list(map(decoded, items)) if isinstance(items, list) else [items]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f"{what} should be a JSON object or a list of them, not {brief(value)}")
    return items
