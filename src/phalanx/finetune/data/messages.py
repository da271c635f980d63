"""Reads a conversation's messages, under each of their public spellings, as turns."""

import itertools
import json
from dataclasses import dataclass, field, replace
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.data import channels
from phalanx.finetune.data.columns import with_normalized_names
from phalanx.finetune.data.json_values import Number, brief, decoded
from phalanx.finetune.data.limits import MAX_CALLS, MAX_MESSAGES
from phalanx.finetune.data.markers import EXCLUDING_VALUES, IGNORE_HINT, is_excluded
from phalanx.finetune.data.tools import Call, as_json, read_calls

IMAGE = "\ue002image\ue003"  # marks an image's place in a turn's content, in private-use characters

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
_FIELDS = {"role", "from", "content", "value", "weight", "loss_weight", "tool_calls", "function_call"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PARTS = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "video")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PARTS = (*REASONING_FIELDS, "reasoning_text")


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    trained: bool = False
    unused: frozenset[str] = field(default=frozenset(), compare=False)  # the message's other fields
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # of a tool's result
    reasoning: str = ""  # that an answer begins with


def with_results_matched(turns: list[Turn]) -> list[Turn]:
    """Gives each call an id, and each result its call: by id, else by name, else in order. Some templates need them."""
    matched: list[Turn] = []
    waiting: list[Call] = []
    numbers = itertools.count(1)
    for turn in turns:
        if turn.calls:
            waiting = [replace(call, id=call.id or f"call{next(numbers):05}") for call in turn.calls]
            turn = replace(turn, calls=tuple(waiting))
        elif (told := turn.answers) and waiting:
            call = max(waiting, key=lambda call: (call.id == told.id, call.name == told.name))
            waiting.remove(call)
            turn = replace(turn, answers=call)
        matched.append(turn)
    return matched


def read_turns(value: Any, column: str, obeys_markers: bool) -> list[Turn]:
    turns: list[Turn] = []
    analysis: tuple[Turn, str] | None = None  # a message of reasoning alone and its name, until its answer comes
    for number, message in enumerate(as_list(value, column), 1):
        turn = _turn(message, name := f"message {number}")
        if obeys_markers:
            fields = with_normalized_names(message)
            turn = channels.as_addressed(_as_marked(turn, fields, name), fields, name)
            if analysis:
                turn, analysis = channels.continued(turn, *analysis), None
            if turn.role == "assistant" and not turn.calls and channels.channel_of(fields) == "analysis":
                analysis = turn, name
                continue
        if turn.role == "call":  # ShareGPT gives each call a message; they belong to the answer that is under way
            if turns and turns[-1].role == "assistant" and turns[-1].trained == turn.trained and not turn.reasoning:
                before = turns.pop()
                turn = replace(before, calls=before.calls + turn.calls)
            else:
                turn = replace(turn, role="assistant")
        if len(turn.calls) > MAX_CALLS:
            raise DataError(f"message {number} has more tool calls than the limit of {MAX_CALLS:,}; split it")
        turns.append(turn)
    return [*turns, channels.continued(None, *analysis)] if analysis else turns


def _as_marked(turn: Turn, fields: dict[str, Any], name: str) -> Turn:
    """Applies a message's markers. Only answers are trained, so a marker on another message changes nothing."""
    if turn.unused:
        turn = replace(turn, unused=turn.unused.difference(EXCLUDING_VALUES))
    if not turn.trained:
        return turn
    if is_excluded(fields, name):
        return replace(turn, trained=False)
    content = fields.get("content") or fields.get("value")
    if (
        (turn.content or turn.reasoning)
        and isinstance(content, list)
        and any(is_excluded(with_normalized_names(part), name) for part in content)
    ):
        raise DataError(
            f"{name}: a part of an answer is marked as not to train; mark whole answers only; {IGNORE_HINT}"
        )
    return turn


def _turn(message: Any, name: str) -> Turn:
    if not isinstance(message, dict):
        raise DataError(f"{name} should hold a role and content, not {brief(message)}")
    fields = {key: value for key, value in with_normalized_names(message).items() if value is not None}
    speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    calls = read_calls(fields.get("tool_calls") or [], name) + read_calls(fields.get("function_call") or [], name)
    reasoning, content = _reasoning_and_content(fields, content, name)
    if speaker is None or (content is None and not calls and not reasoning):
        raise DataError(f"{name} has no {'role' if speaker is None else 'content'}")
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise DataError(
            f"{name}: the role {brief(speaker)} is not one of system, user or human, assistant or gpt, tool"
        )
    if calls and role != "assistant":
        raise DataError(f"{name}: only an assistant calls tools, and its role is {brief(speaker)}")
    if reasoning and role not in ("assistant", "call"):
        raise DataError(f"{name}: only an assistant has reasoning, and its role is {brief(speaker)}")
    unused, answers = frozenset(fields.keys() - _FIELDS - {*REASONING_FIELDS}), None
    if role == "call":
        calls, content = read_calls(content, name), ""
    elif role == "tool":
        unused -= {"name", "tool_call_id"}
        answers = Call(str(fields.get("name", "")), {}, str(fields.get("tool_call_id", "")) or None)
        content = _result(content)
    text, is_answer = as_text(content, f"the content of {name}"), role in ("assistant", "call")
    weight = str(fields.get("loss_weight", fields.get("weight", is_answer))).lower()
    if weight in ("0", "0.0", "false"):
        return Turn(role, text, False, unused, calls, answers, reasoning)
    if weight in ("1", "1.0", "true") and is_answer:
        return Turn(role, text, bool(text.strip() or calls or reasoning), unused, calls, reasoning=reasoning)
    raise DataError(f"{name}: a weight should be 0, or 1 on an answer, not {weight} on a {role} message")


def _reasoning_and_content(fields: dict[str, Any], content: Any, name: str) -> tuple[str, Any]:
    """Returns a message's reasoning, from a field or from typed parts, and its content without those parts."""
    given = {key: _reasoning_text(fields[key], f"'{key}' in {name}") for key in REASONING_FIELDS if fields.get(key)}
    speaker = str(fields.get("role", fields.get("from"))).strip().lower()
    if isinstance(content, list) and _ROLES.get(speaker) == "assistant":
        parts, rest = leading_reasoning(content, name)
        if len(rest) < len(content):
            given["content"], content = parts, rest or ""
    texts = {text.strip(): key for key, text in given.items() if text.strip()}
    if len(texts) > 1:
        first, second, *_ = texts.values()
        raise DataError(f"{name}: '{first}' and '{second}' hold different reasoning; keep one of them")
    return next(iter(texts), ""), content


def leading_reasoning(parts: list[Any], name: str) -> tuple[str, list[Any]]:
    """Returns the text of the parts that are reasoning, and the other parts."""
    reasoning = list(itertools.takewhile(_is_reasoning, parts))
    if any(map(_is_reasoning, rest := parts[len(reasoning) :])):
        raise DataError(f"{name}: reasoning follows a part of the answer; put it first, or begin another message")
    return _reasoning_text(reasoning, f"the reasoning of {name}").strip() if reasoning else "", rest


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and str(with_normalized_names(part).get("type")).strip().lower() in _REASONING_PARTS


def _reasoning_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(map(_is_reasoning, value)):
        texts = []
        for fields in map(with_normalized_names, value):
            keys = [key for key in (*REASONING_FIELDS, "text", "value", "content") if fields.get(key) is not None]
            if not keys:
                raise DataError(f"{name} has a part without text, {brief(fields)}")
            texts.append(as_text(fields[keys[0]], name).strip())
        return "\n\n".join(filter(None, texts))
    return as_text(value, name)


def _result(content: Any) -> Any:
    """Returns a tool's result, which may be any JSON, as text or as typed parts."""
    is_parts = isinstance(content, list) and any(isinstance(p, dict) and p.get("type") in _PARTS for p in content)
    return content if isinstance(content, str) or is_parts else json.dumps(as_json(content), ensure_ascii=False)


def as_list(value: Any, column: str) -> list[Any]:
    items = decoded(value)
    if not isinstance(items, list):
        raise DataError(f"'{column}' should be a JSON list, not {brief(value)}")
    if len(items) > MAX_MESSAGES:
        raise DataError(f"'{column}' has more messages than the limit of {MAX_MESSAGES:,}; split the conversation")
    return items


def as_text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        return "".join(_typed_part(part, name) for part in value)
    if type(value) not in (str, Number, int, float) or value != value:
        raise DataError(f"{name} should be text, not {brief(value)}")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise DataError(f"{name} holds half of a surrogate pair, which is not a character") from None


def _typed_part(part: dict[str, Any], name: str) -> str:
    fields = with_normalized_names(part)
    text = next((fields[key] for key in ("text", "value", "content") if fields.get(key) is not None), None)
    if (kind := str(fields.get("type")).strip().lower()) not in _TEXT_PARTS or text is None:
        found = f"one of type {brief(kind)}" if fields.get("type") and kind not in _TEXT_PARTS else brief(part)
        raise DataError(f"{name} should hold only parts of type 'text', not {found}")
    return as_text(text, name)
