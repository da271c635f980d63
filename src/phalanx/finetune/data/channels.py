"""Joins the messages of OpenAI's harmony format, which gives an answer's reasoning, text and calls one each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from phalanx.errors import DataError
from phalanx.finetune.data.json_values import brief
from phalanx.finetune.data.markers import IGNORE_HINT
from phalanx.finetune.data.tools import read_calls

if TYPE_CHECKING:
    from phalanx.finetune.data.messages import Turn

_CHANNELS = ("analysis", "commentary", "final")  # in other data the field may mean something else, such as "email"
_READERS = ("", "all", "user", "assistant")  # recipients that are no tool
_FUNCTIONS = "functions."


def channel_of(fields: Mapping[str, Any]) -> str | None:
    channel = str(fields.get("channel")).strip().lower()
    return channel if channel in _CHANNELS else None


def as_addressed(turn: "Turn", fields: Mapping[str, Any], name: str) -> "Turn":
    """Returns a message to a function as a call, and one in the analysis channel as reasoning."""
    channel, recipient = channel_of(fields), str(fields.get("recipient") or "").strip()
    if turn.answers and turn.answers.name.startswith(_FUNCTIONS) and channel:
        turn = replace(turn, answers=replace(turn.answers, name=turn.answers.name.removeprefix(_FUNCTIONS)))
    if not (channel or recipient.startswith(_FUNCTIONS)):
        return turn
    turn = replace(turn, unused=turn.unused - {"channel", "recipient", "content_type"})
    if turn.role != "assistant":
        return turn
    if recipient not in _READERS and not turn.calls:
        if not recipient.startswith(_FUNCTIONS):
            raise DataError(
                f"{name}: the recipient {brief(recipient)} is a built-in tool, and only calls to '{_FUNCTIONS}NAME' "
                f"are read; write the call in 'tool_calls'; {IGNORE_HINT}"
            )
        call = {"name": recipient.removeprefix(_FUNCTIONS), "arguments": turn.content}
        return replace(turn, role="call", content="", calls=read_calls(call, name))
    if channel == "analysis":
        return replace(turn, content="", reasoning=_paragraphs(turn.reasoning, turn.content))
    return turn


def continued(turn: "Turn | None", analysis: "Turn", name: str) -> "Turn":
    """Returns the turn that follows the message `name`, with that message's reasoning before its own."""
    if turn is None or turn.role not in ("assistant", "call"):
        raise DataError(f"{name} is in the analysis channel, and no answer or tool call follows it; {IGNORE_HINT}")
    if not analysis.reasoning:
        return turn
    if analysis.trained != turn.trained and (turn.content.strip() or turn.calls or turn.reasoning):
        raise DataError(f"{name} is the reasoning of the next message, and only one of them is marked as not to train")
    reasoning, unused = _paragraphs(analysis.reasoning, turn.reasoning), analysis.unused | turn.unused
    return replace(turn, trained=analysis.trained, reasoning=reasoning, unused=unused)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, map(str.strip, texts)))
