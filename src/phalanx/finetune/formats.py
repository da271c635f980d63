"""Turns a row of any format into a document: plain text, or turns. What cannot be kept is refused, never left out."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.columns import REQUIRED, with_plain_names
from phalanx.finetune.rows import brief, parse_json

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}
_FIELDS = {"role", "from", "content", "value", "weight", "loss_weight"}
_UNSUPPORTED = ("tool_calls", "function_call", "reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    trained: bool = False
    unused: frozenset[str] = field(default=frozenset(), compare=False)  # the message's other fields


Document = str | list[Turn]


def as_document(row: Mapping[str, Any], format: str, train_on_prompt: bool) -> Document:
    for column in REQUIRED[format]:
        if row.get(column) is None:
            raise DataError(f"'{column}' is missing")
    if format == "text":
        return _text(row["text"], "'text'")
    if format == "alpaca":
        parts = [_text(row.get(column), f"'{column}'") for column in ("instruction", "input")]
        question = Turn("user", "\n\n".join(filter(str.strip, parts)))
        turns = [*_history(row.get("history")), question, _answer(row["output"], "output")]
    elif format == "prompt_completion":
        prompt, completion = _prompt_and_completion(row["prompt"], row["completion"])
        turns = [replace(turn, trained=turn.trained and train_on_prompt) for turn in prompt] + completion
    else:
        [column] = REQUIRED[format]
        turns = _turns(row[column], column)
    system = _text(row.get("system"), "'system'")
    if system.strip() and turns[:1] != [Turn("system", system)]:
        turns.insert(0, Turn("system", system))
    return turns


def _prompt_and_completion(prompt: Any, completion: Any) -> tuple[list[Turn], list[Turn]]:
    """A table holds messages as JSON. After a prompt that is text, such JSON is an answer like any other."""
    if _holds_messages(prompt := _decode_messages(prompt)):
        asked, completion = _turns(prompt, "prompt"), _decode_messages(completion)
    else:
        asked = [Turn("user", _text(prompt, "'prompt'"))]
    if _holds_messages(completion):
        return asked, _turns(completion, "completion")
    return asked, [_answer(completion, "completion")]


def _decode_messages(value: Any) -> Any:
    items = _decoded(value)
    if _holds_messages(items) and all(
        isinstance(item, dict) and ({"role", "content"} <= item.keys() or {"from", "value"} <= item.keys())
        for item in items
    ):
        return items
    return value


def _answer(value: Any, column: str) -> Turn:
    content = _text(value, f"'{column}'")
    return Turn("assistant", content, trained=bool(content.strip()))


def _history(value: Any) -> list[Turn]:
    pairs = _list(value or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"'history' should hold pairs of a question and an answer, not {brief(value)}")
    return [
        turn for ask, answer in pairs for turn in (Turn("user", _text(ask, "'history'")), _answer(answer, "history"))
    ]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or "type" not in item) for item in value
    )


def _turns(value: Any, column: str) -> list[Turn]:
    return [_turn(message, f"message {number}") for number, message in enumerate(_list(value, column), 1)]


def _turn(message: Any, name: str) -> Turn:
    if not isinstance(message, dict):
        raise DataError(f"{name} should hold a role and content, not {brief(message)}")
    fields = {key: value for key, value in with_plain_names(message).items() if value is not None}
    for key in _UNSUPPORTED:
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
    unused = frozenset(fields.keys() - _FIELDS)
    if weight in ("0", "0.0", "false"):
        return Turn(role, text, False, unused)
    if weight in ("1", "1.0", "true") and role == "assistant":
        return Turn(role, text, bool(text.strip()), unused)
    raise DataError(f"{name}: a weight should be 0, or 1 on an answer, not {weight} on a {role} message")


def _decoded(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value  # a table's cell holds a list as JSON
    except json.JSONDecodeError:
        return None


def _list(value: Any, column: str) -> list[Any]:
    items = _decoded(value)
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
    fields = with_plain_names(part)
    text = fields["text"] if fields.get("text") is not None else fields.get("value")
    if str(fields.get("type")).strip().lower() != "text" or text is None:
        raise DataError(f"{name} should hold only parts of type 'text', not {brief(part)}")
    return _text(text, name)
