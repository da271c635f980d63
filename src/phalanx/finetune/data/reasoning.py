"""Finds out how a chat template takes an answer's reasoning, by rendering a marker in each form that templates use.

Some templates write no reasoning even for the last answer, because they are made for serving alone. There it is put
where the model generates it: after the generation prompt.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from phalanx.errors import DataError
from phalanx.finetune.data.messages import REASONING_FIELDS, Turn
from phalanx.finetune.data.tools import PROBE_CALL

OPEN, CLOSE = "<think>", "</think>"
_SWITCHES = ("enable_thinking", "thinking")  # the variables by which a server turns reasoning on
_EFFORT = "reasoning_effort"  # which does so for templates where it is "none" by default
_MARKER = "\ue000reasoning\ue001"  # private-use characters, which no template trims or rewrites
_QUESTION = Turn("user", "a")


class Tags(NamedTuple):
    """What stands before and after reasoning."""

    before: str
    after: str

    def around(self, reasoning: str) -> str:
        return self.before + reasoning + self.after

    def after_prompt(self, prompt: str, reasoning: str) -> str:
        """Returns the reasoning as it continues a prompt, which may have opened it."""
        if not reasoning:
            return ""
        return reasoning + self.after if prompt.rstrip().endswith(self.before.strip()) else self.around(reasoning)


THINK = Tags(f"{OPEN}\n", f"\n{CLOSE}\n\n")
_CHANNEL = Tags("<|channel>thought\n", "\n<channel|>")  # Gemma's, some of whose templates only ever remove it


class Form(NamedTuple):
    """Where a message holds its reasoning: in a field, in a typed part, between tags in its content, or nowhere."""

    field: str | None = None
    part: str | None = None
    tags: Tags | None = None


PLAIN = Form()


class Style(NamedTuple):
    """What a template does with reasoning."""

    form: Form
    tags: Tags  # for where it writes none
    in_answers: bool = False  # whether it writes that of a last answer without tool calls
    in_calls: bool = False
    is_opened: bool = False  # whether the generation prompt ends in <think>
    knows_tags: bool = False

    def writes(self, last: Turn) -> bool:
        return self.in_calls if last.calls else self.in_answers

    @property
    def is_foreign(self) -> bool:
        """Whether the template knows nothing of reasoning, and takes it for a part of the answer."""
        return self.form.tags is not None and not self.knows_tags


def with_thinking(variables: Mapping[str, Any], render: Callable[..., str]) -> Mapping[str, Any]:
    """Turns a template's thinking mode on, unless the job has set it. `render` takes variables and turns."""
    if not variables.keys() & _SWITCHES:
        variables = {**dict.fromkeys(_SWITCHES, True), **variables}
    if _EFFORT not in variables:
        with suppress(DataError):
            if render(variables, [_QUESTION]) == render({**variables, _EFFORT: "none"}, [_QUESTION]):
                raised = {**variables, _EFFORT: "high"}
                return variables if render(raised, [_QUESTION]) == render(variables, [_QUESTION]) else raised
    return variables


def has_reasoning(turn: Turn) -> bool:
    if turn.role != "assistant" or CLOSE not in turn.content:
        return bool(turn.reasoning)
    return bool(turn.reasoning or turn.content.partition(CLOSE)[0].strip().removeprefix(OPEN))


def has_tags(turn: Turn) -> bool:
    return turn.role == "assistant" and (CLOSE in turn.content or _CHANNEL.after.strip() in turn.content)


def with_reasoning_apart(turn: Turn, style: Style, name: str) -> Turn:
    """Moves the reasoning that an answer's content begins with into its own field, where the template needs that."""
    content = turn.content.lstrip()
    opening, closing = (tag.strip() for tag in (_CHANNEL if content.startswith(_CHANNEL.before.strip()) else THINK))
    head, is_closed, rest = content.partition(closing)
    if not is_closed:
        return turn
    if head.startswith(opening):
        if style.form.tags and not (style.is_opened or turn.reasoning):
            return turn  # the template takes it as it is
    elif OPEN in head or not style.knows_tags:  # data lacks the opening tag where a prompt ended in it
        return turn
    reasoning = head.removeprefix(opening).strip()
    if reasoning and turn.reasoning not in ("", reasoning):
        raise DataError(f"{name} has different reasoning in a field and before {closing}; keep one of them")
    if not (reasoning or turn.reasoning) and (style.form.tags or not (rest.strip() or turn.calls)):
        return turn
    rest = rest.lstrip("\n") if rest.startswith("\n") else rest.lstrip()
    return replace(turn, content=rest, reasoning=turn.reasoning or reasoning)


def find_style(render: Callable[[Sequence[Turn], bool, Form], str], source: str) -> Style:
    """`render` takes turns, whether to add the generation prompt, and the form. `source` is the template's."""

    def text_of(form: Form, *answer: Turn) -> str:
        with suppress(DataError):  # it takes no such form, or no tool calls
            return render([_QUESTION, *answer], not answer, form)
        return ""

    prompt = text_of(PLAIN)
    is_opened = prompt.rstrip().endswith(OPEN)
    think = Tags(OPEN, CLOSE) if prompt.endswith(OPEN) else THINK
    if _CHANNEL.after.strip() in source:
        think = _CHANNEL
    elif is_opened:
        think = think._replace(before=prompt[prompt.rindex(OPEN) :])
    style = Style(PLAIN, think, is_opened=is_opened, knows_tags=OPEN in source or CLOSE in source)
    answer = Turn("assistant", "b", reasoning=_MARKER)
    call = Turn("assistant", "", calls=(PROBE_CALL,), reasoning=_MARKER)
    fields = [Form(field=name) for name in REASONING_FIELDS]
    parts = [Form(part=name) for name in ("thinking", "reasoning")]
    for form in (*fields, *parts, Form(tags=think)):
        with_answer, with_call = text_of(form, answer), text_of(form, call)
        if form.part and not _is_set_apart(with_answer):
            continue
        if _MARKER in with_answer or (_MARKER in with_call and not form.tags):
            tags = _tags_in(with_call, text_of(PLAIN, call), prompt) or think
            return style._replace(
                form=form, tags=tags, in_answers=_MARKER in with_answer, in_calls=_MARKER in with_call
            )
    return style


def with_last_reasoning(render: Callable[..., str], turns: Sequence[Turn], tags: Tags) -> str:
    """Returns the generation prompt, the last answer's reasoning, and that answer as the template writes it.

    If the template's answer does not follow that prompt, it returns the template's text, which lacks the reasoning.
    """
    *earlier, last = turns
    prompt = render(earlier, generation_prompt=True)
    text = render([*earlier, replace(last, content=last.content.lstrip(), reasoning="")], generation_prompt=False)
    opening, closing = (re.escape(tag.strip()) for tag in tags)
    head = re.sub(rf"{opening}\s*\Z", "", prompt)
    if prompt.rstrip().endswith(tags.after.strip()) or not text.startswith(head):
        return text
    answer = re.sub(rf"\A(\s*{opening})?(\s*{closing}\s*)?", "", text[len(head) :])  # without an empty block
    return prompt + tags.after_prompt(prompt, last.reasoning) + answer


def _is_set_apart(text: str) -> bool:
    """Returns whether a typed part was understood. Other templates print the list, or join its texts."""
    return text.count(_MARKER) == 1 and not re.search(f"{_MARKER}\\s*b|'type'|\"type\"", text[text.find(_MARKER) :])


def _tags_in(text: str, without: str, prompt: str) -> Tags | None:
    """Returns what a template writes around the marker, if that is all by which the two texts differ."""
    answer = without.removeprefix(prompt)
    if _MARKER not in text or not (text.startswith(prompt) and without.startswith(prompt) and text.endswith(answer)):
        return None
    before, _, after = text[len(prompt) : len(text) - len(answer)].partition(_MARKER)
    return Tags(before, after) if before.strip() and after.strip() else None
