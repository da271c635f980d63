"""A tokenizer's chat template, and what it leaves out. That is found by rendering numbers in the place of the texts."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any

from jinja2 import TemplateSyntaxError

from phalanx.config.sections import read_text
from phalanx.errors import ConfigError, DataError
from phalanx.finetune.data.config import check_variables
from phalanx.finetune.data.json_values import brief, decoded
from phalanx.finetune.data.messages import IMAGE, Turn
from phalanx.finetune.data.reasoning import PLAIN, Form, Style, find_style, with_last_reasoning
from phalanx.finetune.data.tools import PROBE_CALL, Call, as_json, probe_tool

VARIABLES = "chat_template_kwargs"  # the column of a sample's own variables, as TRL names it
Tools = Sequence[dict[str, Any]]
_Shape = tuple[tuple[str, bool, int], ...]  # each turn's role, whether it has text, and its number of calls
# Some templates write today's date. Tokens that depend on the clock would differ between nodes, and on resuming.
_TODAY = datetime(2024, 7, 26)  # what Llama's templates write when they have no clock
_JINJA = re.compile(r"\{[{%]")
_CLOCK = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")


class OwnTemplate(str):
    """The source of a template that replaces the model's."""

    name = "data.chat_template"  # for messages


def use_own_template(tokenizer: Any, given: str | None) -> None:
    """Gives the tokenizer `data.chat_template`, which is a template's text, or a file with it."""
    if given is None:
        return
    source: Any = given
    if not _JINJA.search(given):
        try:
            source = read_text(os.path.expanduser(given))
            if given.lower().endswith(".json"):
                source = json.loads(source)["chat_template"]
        except ConfigError as error:
            raise ConfigError(f"data.chat_template: {error}; give a Jinja template's text, or a file with it") from None
        except (ValueError, KeyError, TypeError):
            source = None
        if not (isinstance(source, str) and _JINJA.search(source)):
            raise ConfigError(
                f"data.chat_template: {given} holds no Jinja template, nor JSON with one as 'chat_template'"
            )
    # The export's file is read back with "\n" for each line end, and Jinja reads them so too.
    tokenizer.chat_template = OwnTemplate(re.sub(r"\r\n?", "\n", source))
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"data.chat_template: line {error.lineno}: {error.message}") from None
    except Exception:  # it may want another conversation; the samples will show
        return


def has_own_template(tokenizer: Any) -> bool:
    return isinstance(tokenizer.chat_template, OwnTemplate)


def read_variables(cell: Any) -> dict[str, Any]:
    """Reads a sample's own variables. A null is no value, since a table gives every row the keys of all rows."""
    if cell is None or (isinstance(cell, str) and cell.strip() in ("", "null")):
        return {}
    if not isinstance(given := decoded(cell), dict):
        raise DataError(f"'{VARIABLES}' should be a JSON object, not {brief(cell)}")
    try:
        return check_variables({name: value for name, value in as_json(given).items() if value is not None})
    except ValueError as error:
        raise DataError(f"'{VARIABLES}': {error}") from None


class Template:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], *, is_served: bool = False) -> None:
        self._tokenizer, self._variables, self._is_served = tokenizer, variables, is_served
        is_own = has_own_template(tokenizer)
        self.name = tokenizer.chat_template.name if is_own else f"the chat template of {tokenizer.name_or_path}"
        self._left_out = lru_cache(1024)(self._find_left_out)

    def as_served(self) -> "Template":
        """Returns the same template, but with each last answer after exactly the prompt that a server renders."""
        return Template(self._tokenizer, self._variables, is_served=True)

    def render(self, turns: Sequence[Turn], tools: Tools, generation_prompt: bool = False) -> str:
        """Returns the template's text. Unless it ends in the generation prompt, it has the last answer's reasoning."""
        text = self._with_reasoning(turns, tools, generation_prompt)
        if not self._is_served or generation_prompt or not any(turn.calls for turn in turns[:-1]):
            return text
        # Some templates drop the reasoning of tool calls as soon as the answer after them is there.
        if turns[-1].role != "assistant" or text.startswith(prompt := self._with_reasoning(turns[:-1], tools, True)):
            return text
        question = Turn("user", "a")
        answer = self._with_reasoning([question, turns[-1]], tools, False)
        answer = answer.removeprefix(self._with_reasoning([question], tools, True))
        return prompt + answer if text.endswith(answer) else text

    def _with_reasoning(self, turns: Sequence[Turn], tools: Tools, generation_prompt: bool) -> str:
        as_text = any(turn.calls for turn in turns) and self._wants_text
        if not any(turn.reasoning for turn in turns):
            return self._render(turns, tools, generation_prompt, as_text)
        style, last = self.style, turns[-1]
        render = partial(self._render, tools=tools, as_text=as_text, form=style.form)
        if last.reasoning and not generation_prompt and not style.writes(last):
            return with_last_reasoning(render, turns, style.tags)
        return render(turns, generation_prompt=generation_prompt)

    @cached_property
    def style(self) -> Style:
        """How the template takes and writes reasoning."""

        def render(turns: Sequence[Turn], generation_prompt: bool, form: Form) -> str:
            as_text = any(turn.calls for turn in turns) and self._wants_text
            return self._render(turns, [], generation_prompt, as_text, form)

        return find_style(render, str(self._tokenizer.chat_template))

    def left_out(self, turns: Sequence[Turn], tools: Tools) -> list[str]:
        """Returns the roles of the messages that are not written. Raises if a tool, call or result is not."""
        return self._left_out(tuple((t.role, bool(t.content.strip()), len(t.calls)) for t in turns), len(tools))

    def _find_left_out(self, shape: _Shape, tool_count: int) -> list[str]:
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
        tools = [probe_tool(f"f{mark('the tools')}") for _ in range(tool_count)]
        try:
            text = self.render(turns, tools)
        except DataError:  # it wants something of the texts, and has rendered the real ones
            return []
        written = set(re.findall(r"(?=(7\d{7}913))", text))
        missing = [what for number, what in needed.items() if number not in written]
        if of_tools := [what for what in missing if "tool" in what]:
            raise DataError(f"{self.name} leaves out {of_tools[0]}; use a model whose template writes tool calls")
        return missing

    @cached_property
    def _wants_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Such templates fail on a dict, or write its `repr`."""
        turns = [Turn("user", "a"), Turn("assistant", "", calls=(PROBE_CALL,))]
        with suppress(DataError):
            if repr(PROBE_CALL.arguments) not in self._render(turns, [], False, as_text=False):
                return False
        with suppress(DataError):
            return json.dumps(PROBE_CALL.arguments) in self._render(turns, [], False, as_text=True)
        return False

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether even plain text must be a list of parts, as for the templates of some vision-language models."""

        def writes(content: Any) -> bool:
            with suppress(Exception):  # a template is a program, which may fail in any way
                messages = [{"role": "user", "content": content}]
                return "70913" in self._tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        return not writes("70913") and writes(_as_parts("70913"))

    def _render(
        self, turns: Sequence[Turn], tools: Tools, generation_prompt: bool, as_text: bool, form: Form = PLAIN
    ) -> str:
        messages = []
        for turn in turns:
            if turn.reasoning and form.tags:
                turn = replace(turn, content=form.tags.around(turn.reasoning) + turn.content)
            content = _as_parts(turn.content) if IMAGE in turn.content or self._wants_parts else turn.content
            message: dict[str, Any] = {"role": turn.role, "content": content}
            if turn.reasoning and form.field:
                message[form.field] = turn.reasoning
            elif turn.reasoning and form.part:
                message["content"] = [
                    {"type": form.part, form.part: turn.reasoning, "text": turn.reasoning},
                    *_as_parts(turn.content),
                ]
            if turn.calls:
                message["tool_calls"] = [call.for_template(as_text) for call in turn.calls]
            if turn.answers:
                message |= {"name": turn.answers.name, "tool_call_id": turn.answers.id}
            messages.append(message)
        options = {**self._variables, "tools": tools or None, "add_generation_prompt": generation_prompt}
        try:
            source = _without_clock(self._tokenizer.get_chat_template(tools=tools or None))
            return self._tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except Exception as error:  # a template is a program, which may fail in any way
            raise DataError(f"{self.name} refuses it: {error}") from None


def _as_parts(content: str) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({IMAGE})", content) if piece] or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


@lru_cache
def _without_clock(source: str) -> str:
    """Puts a fixed date in the template's source, since transformers lets no function be passed to a template."""
    return _CLOCK.sub(lambda call: _TODAY.strftime(call[1]), source)
