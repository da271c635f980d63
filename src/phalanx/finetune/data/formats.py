"""Turns a row of any format into a document: plain text, or turns. What cannot be kept is refused, never left out."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.data.config import FORMATS, DataConfig, normalize_name
from phalanx.finetune.data.json_values import brief, decoded
from phalanx.finetune.data.messages import (
    REASONING_FIELDS,
    Turn,
    as_list,
    as_text,
    leading_reasoning,
    read_turns,
    with_results_matched,
)

_ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{}\n\n{}### Response:\n"
)
_CONTENT_FIELDS = ("content", "tool_calls", "function_call", *REASONING_FIELDS)
_PYTHON_REPR = (r"\A\[\{'(role|content)': ", r"'role': '(user|assistant)'", r"\}\]\Z")  # pandas' to_csv does so

Document = str | list[Turn]


def as_document(row: Mapping[str, Any], format: str, data: DataConfig) -> Document:
    for column in FORMATS[format].required:
        if row.get(column) is None:
            raise DataError(f"'{column}' is missing")
    if format == "text":
        return as_text(row["text"], "'text'")
    obeys_markers = "markers" not in data.ignore
    if format == "alpaca":
        parts = [as_text(row.get(column), f"'{column}'") for column in ("instruction", "input")]
        question = Turn("user", _alpaca(*parts) if data.alpaca_prompt else "\n\n".join(filter(str.strip, parts)))
        turns = [*_history(row.get("history")), question, _answer(row["output"], "output")]
    elif format == "prompt_completion":
        prompt, completion = _prompt_and_completion(row["prompt"], row["completion"], obeys_markers)
        turns = [replace(turn, trained=turn.trained and data.train_on_prompt) for turn in prompt] + completion
    else:
        [column] = FORMATS[format].required
        turns = read_turns(row[column], column, obeys_markers)
    turns = _with_reasoning(turns, row.get("reasoning"))
    system = as_text(row.get("system") if data.system is None else data.system, "'system'")
    if data.system is not None:
        turns = [turn for turn in turns if turn.role != "system"]
    if system.strip() and turns[:1] != [Turn("system", system)]:
        turns.insert(0, Turn("system", system))
    return with_results_matched(turns)


def _alpaca(instruction: str, given: str) -> str:
    """Returns Stanford Alpaca's prompt, which models that were tuned on it expect."""
    if not given:
        return _ALPACA.format("", instruction, "")
    return _ALPACA.format(
        ", paired with an input that provides further context", instruction, f"### Input:\n{given}\n\n"
    )


def _prompt_and_completion(prompt: Any, completion: Any, obeys_markers: bool) -> tuple[list[Turn], list[Turn]]:
    """Reads both as turns. A table holds messages as JSON; after a text prompt, such JSON is a plain answer."""
    prompt = decode_messages(prompt)
    if _holds_messages(prompt):
        asked, completion = read_turns(prompt, "prompt", obeys_markers), decode_messages(completion)
    else:
        asked = [Turn("user", as_text(prompt, "'prompt'"))]
    if isinstance(completion, dict) and {"role", "from"} & completion.keys():
        completion = [completion]  # one message, as preference data holds its answers
    if _holds_messages(completion):
        return asked, read_turns(completion, "completion", obeys_markers)
    return asked, [_answer(completion, "completion")]


def decode_messages(value: Any) -> Any:
    """Returns the messages that a text holds as JSON, and any other value as it is."""

    def is_message(item: Any) -> bool:
        names = set(map(normalize_name, item)) if isinstance(item, dict) else set()
        return {"from", "value"} <= names or ("role" in names and not names.isdisjoint(_CONTENT_FIELDS))

    try:
        items = decoded(value)
    except DataError:  # too deep for messages, but any text may be a prompt
        return value
    if items is None and isinstance(value, str) and all(re.search(pattern, value) for pattern in _PYTHON_REPR):
        raise DataError(f"{brief(value)} holds messages as Python prints them; write them with json.dumps")
    return items if _holds_messages(items) and all(map(is_message, items)) else value


def _answer(value: Any, column: str) -> Turn:
    reasoning = ""
    if isinstance(value, list) and value:
        reasoning, rest = leading_reasoning(value, f"'{column}'")
        value = rest or ""
    content = as_text(value, f"'{column}'")
    return Turn("assistant", content, trained=bool(content.strip() or reasoning), reasoning=reasoning)


def _with_reasoning(turns: list[Turn], value: Any) -> list[Turn]:
    """Gives the last answer the reasoning of a column."""
    if not (reasoning := as_text(value, "'reasoning'").strip()):
        return turns
    if not turns or turns[-1].role != "assistant" or turns[-1].reasoning not in ("", reasoning):
        raise DataError("the column of data.columns.reasoning needs a last answer without other reasoning")
    return [*turns[:-1], replace(turns[-1], reasoning=reasoning)]


def _history(value: Any) -> list[Turn]:
    pairs = as_list(value or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError(f"'history' should hold pairs of a question and an answer, not {brief(value)}")
    return [
        turn for ask, answer in pairs for turn in (Turn("user", as_text(ask, "'history'")), _answer(answer, "history"))
    ]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and ("role" in item or "type" not in item) for item in value
    )
