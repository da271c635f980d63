"""Turns a row of any format into a document: plain text, or turns. What cannot be kept is refused, never left out."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.rows import brief, parse_json

# In the order of preference: public data sets often add a `text` or `prompt` column beside the structured one.
REQUIRED = {
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "prompt_completion": ("prompt", "completion"),
    "text": ("text",),
}
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    trained: bool = False


Document = str | list[Turn]


def rename(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """The row under Phalanx's column names. Letter case and spaces around a name do not matter."""
    named = {name.strip().lower(): value for name, value in row.items()}
    if len(named) < len(row):
        raise DataError(f"two columns differ only in case or spaces, among {', '.join(row)}")
    return named | {ours: named.get(theirs.strip().lower()) for ours, theirs in columns.items()}


def choose_format(row: Mapping[str, Any], wanted: str, columns: Mapping[str, str]) -> str:
    """The format of the data, given its first row."""
    found = ", ".join(map(brief, row))
    for theirs in columns.values():
        if theirs.strip().lower() not in rename(row, {}):
            raise DataError(f"data.columns names '{theirs}', but the columns are {found}")
    names = rename(row, columns)
    candidates = REQUIRED if wanted == "auto" else {wanted: REQUIRED[wanted]}
    if fitting := [name for name, required in candidates.items() if all(column in names for column in required)]:
        return max(fitting, key=lambda name: sum(column in columns for column in REQUIRED[name]))
    expected = "; or ".join(" and ".join(required) for required in candidates.values())
    raise DataError(f"the columns are {found}, but should include {expected} (data.columns maps other names)")


def as_document(row: Mapping[str, Any], format: str) -> Document:
    for column in REQUIRED[format]:
        if row.get(column) is None:
            raise DataError(f"'{column}' is missing")
    if format == "text":
        return _text(row["text"], "'text'")
    if row.get("tools") not in (None, "", "[]", []):
        raise DataError("this version of Phalanx does not support 'tools'")
    if format == "alpaca":
        parts = [_text(row.get(column), f"'{column}'") for column in ("instruction", "input")]
        turns = _history(row.get("history")) + _exchange("\n\n".join(filter(str.strip, parts)), row["output"], "output")
    elif format != "prompt_completion":
        turns = _turns(row, REQUIRED[format][0])
    elif _holds_messages(row["prompt"]):
        turns = [Turn(turn.role, turn.content) for turn in _turns(row, "prompt")]
        turns += _turns(row, "completion") if _holds_messages(row["completion"]) else [_answer(row["completion"])]
    else:
        turns = _exchange(_text(row["prompt"], "'prompt'"), row["completion"], "completion")
    system = _text(row.get("system"), "'system'")
    if system.strip() and turns[:1] != [Turn("system", system)]:
        turns.insert(0, Turn("system", system))
    return turns


def _exchange(question: str, answer: Any, column: str) -> list[Turn]:
    return [Turn("user", question), _answer(answer, column)]


def _answer(value: Any, column: str = "completion") -> Turn:
    content = _text(value, f"'{column}'")
    return Turn("assistant", content, trained=bool(content.strip()))


def _history(value: Any) -> list[Turn]:
    pairs = _list(value or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"'history' should hold pairs of a question and an answer, not {brief(value)}")
    return [turn for ask, answer in pairs for turn in _exchange(_text(ask, "'history'"), answer, "history")]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "type" not in item for item in value)


def _turns(row: Mapping[str, Any], column: str) -> list[Turn]:
    return [_turn(message, f"message {number}") for number, message in enumerate(_list(row[column], column), 1)]


def _turn(message: Any, name: str) -> Turn:
    if not isinstance(message, dict):
        raise DataError(f"{name} should hold a role and content, not {brief(message)}")
    fields = {key: value for key, value in rename(message, {}).items() if value is not None}
    for key in ("tool_calls", "function_call", "reasoning_content", "thinking"):
        if fields.get(key):
            raise DataError(f"{name}: this version of Phalanx does not support '{key}'")
    speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if speaker is None or content is None:
        raise DataError(f"{name} has no {'role' if speaker is None else 'content'}")
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise DataError(f"{name}: the role {brief(speaker)} is not one of system, user or human, assistant or gpt")
    text = _text(content, f"the content of {name}")
    weight = str(fields.get("loss_weight", fields.get("weight", role == "assistant"))).lower()
    if weight in ("0", "0.0", "false"):
        return Turn(role, text)
    if weight in ("1", "1.0", "true") and role == "assistant":
        return Turn(role, text, trained=bool(text.strip()))
    raise DataError(f"{name}: a weight should be 0, or 1 on an answer, not {weight} on a {role} message")


def _list(value: Any, column: str) -> list[Any]:
    try:
        items = parse_json(value) if isinstance(value, str) else value  # a table's cell holds the list as JSON
    except json.JSONDecodeError:
        items = None
    if not isinstance(items, list):
        raise DataError(f"'{column}' should be a JSON list, not {brief(value)}")
    return items


def _text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        return "".join(_typed_part(part, name) for part in value)
    if type(value) not in (str, int, float) or value != value:
        raise DataError(f"{name} should be text, not {brief(value)}")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise DataError(f"{name} holds half of a surrogate pair, which is not a character") from None


def _typed_part(part: dict[str, Any], name: str) -> str:
    fields = rename(part, {})
    text = fields["text"] if fields.get("text") is not None else fields.get("value")
    if str(fields.get("type")).strip().lower() != "text" or text is None:
        raise DataError(f"{name} should hold only parts of type 'text', not {brief(part)}")
    return _text(text, name)
