"""A tokenizer's chat template, and what it leaves out. That is found by rendering numbers in the place of the texts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.tools import Call

Tools = Sequence[dict[str, Any]]
_Shape = tuple[tuple[str, bool, int], ...]  # each turn's role, whether it has text, and its number of calls
# Some templates write today's date. Tokens that depend on the clock would differ between nodes, and on resuming.
_TODAY = datetime(2024, 7, 26)  # what Llama's templates write when they have no clock
_CLOCK = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.name = tokenizer, f"the chat template of {tokenizer.name_or_path}"
        self._left_out = lru_cache(1024)(self._find_left_out)

    def render(self, turns: Sequence[Turn], tools: Tools, generation_prompt: bool = False) -> str:
        return self._render(turns, tools, generation_prompt, any(turn.calls for turn in turns) and self._wants_text)

    def left_out(self, turns: Sequence[Turn], tools: Tools) -> str | None:
        """Returns the role of the first message that is not written. Raises if a tool, call or result is not."""
        return self._left_out(tuple((t.role, bool(t.content.strip()), len(t.calls)) for t in turns), len(tools))

    def _find_left_out(self, shape: _Shape, tool_count: int) -> str | None:
        needed: dict[str, str] = {}

        def mark(what: str) -> str:
            needed[number := f"7{len(needed):07}913"] = what
            return number

        turns: list[Turn] = []
        waiting: list[Call] = []
        for number, (role, has_text, count) in enumerate(shape, 1):
            of_call = f"a tool call in message {number}"
            calls = tuple(Call(f"f{mark(of_call)}", {"a": f"x{mark(of_call)}"}, f"call{n:05}") for n in range(count))
            what = f"the tool's result in message {number}" if role == "tool" else role
            answered = waiting.pop(0) if role == "tool" and waiting else None
            turns.append(Turn(role, f"x{mark(what)}" if has_text else "", calls=calls, answers=answered))
            waiting = waiting if role == "tool" else list(calls)
        empty = {"description": "a", "parameters": {"type": "object", "properties": {}, "required": []}}
        tools = [
            {"type": "function", "function": {"name": f"f{mark('the tools')}", **empty}} for _ in range(tool_count)
        ]
        try:
            text = self.render(turns, tools)
        except DataError:  # it wants something of the texts, and has rendered the real ones
            return None
        written = set(re.findall(r"(?=(7\d{7}913))", text))
        missing = [what for number, what in needed.items() if number not in written]
        if of_tools := [what for what in missing if "tool" in what]:
            raise DataError(f"{self.name} leaves out {of_tools[0]}; use a model whose template writes tool calls")
        return next(iter(missing), None)

    @cached_property
    def _wants_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Such templates fail on a dict, or write its `repr`."""
        call = Call("f", {"a": "b"}, "call00000")
        turns = [Turn("user", "a"), Turn("assistant", "", calls=(call,))]
        with suppress(DataError):
            if repr(call.arguments) not in self._render(turns, [], False, as_text=False):
                return False
        with suppress(DataError):
            return '{"a": "b"}' in self._render(turns, [], False, as_text=True)
        return False

    def _render(self, turns: Sequence[Turn], tools: Tools, generation_prompt: bool, as_text: bool) -> str:
        messages = []
        for turn in turns:
            message: dict[str, Any] = {"role": turn.role, "content": turn.content}
            if turn.calls:
                message["tool_calls"] = [call.for_template(as_text) for call in turn.calls]
            if turn.answers:
                message |= {"name": turn.answers.name, "tool_call_id": turn.answers.id}
            messages.append(message)
        options = {"tools": tools or None, "add_generation_prompt": generation_prompt}
        try:
            source = _without_clock(self._tokenizer.get_chat_template(tools=tools or None))
            return self._tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except Exception as error:  # a template is a program, which may fail in any way
            raise DataError(f"{self.name} refuses it: {error}") from None


@lru_cache
def _without_clock(source: str) -> str:
    """Puts a fixed date in the template's source, since transformers lets no function be passed to a template."""
    return _CLOCK.sub(lambda call: _TODAY.strftime(call[1]), source)
