"""Finds the answers in what a chat template writes.

An answer is found by rendering again with a marker in its place: what comes before and after the marker is the
template's. This needs no help from the template and no search for the answer's text, and a template for which it does
not hold is refused. An answer with tool calls ends as the conversation would if it stopped there.

Rendering a long conversation for each of its answers would take quadratic time. Its answers are found in short
excerpts instead, and what an excerpt shows counts only where the whole text reads the same.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from phalanx.errors import DataError
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.template import Template, Tools

_MARKER = "\ue000answer\ue001"  # private-use characters, which no template trims or rewrites
_EXCERPT = 8  # answers
_NUMBER = re.compile(r"\d+")


class Answer(NamedTuple):
    start: int
    stop: int
    closing: int  # the length of what then closes it


class AnswerFinder:
    def __init__(self, template: Template, special: re.Pattern[str], end_token: str, remedy: str) -> None:
        self._template, self._special, self._end_token, self._remedy = template, special, end_token, remedy

    def find(self, text: str, turns: list[Turn], tools: Tools, wanted: Collection[int]) -> list[Answer]:
        """Returns where in `text` the turns with the indices in `wanted` are, in their order."""
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        found = dict(self._by_excerpts(text, turns, tools, answers)) if len(wanted) > 2 * _EXCERPT else {}
        return [found.get(index) or self._find(text, turns, tools, index) for index in wanted]

    def _by_excerpts(
        self, text: str, turns: list[Turn], tools: Tools, answers: list[int]
    ) -> Iterator[tuple[int, Answer]]:
        """Yields the answers that excerpts can locate, with their turns' indices.

        An excerpt is made of exchanges: an answer and the turns up to the next one, so calls keep their results.
        It begins at an answer whose place is known. It also has the first turns, the last question and the last
        exchange, since templates treat turns by their place among those.
        """
        edges = [*answers, len(turns)]
        last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        ending = {max(sum(index < last_question for index in answers) - 1, 0), len(answers) - 1}
        known: tuple[int, Answer] | None = None
        for first in range(0, len(answers) - 1, _EXCERPT):
            numbers = range(first, min(first + _EXCERPT + 1, len(answers)))
            exchanges = sorted(number for number in {*numbers, numbers.stop, *ending} if first <= number < len(answers))
            kept = [*range(answers[0]), *(index for n in exchanges for index in range(edges[n], edges[n + 1]))]
            excerpt, places = [turns[index] for index in kept], {index: at for at, index in enumerate(kept)}
            with suppress(DataError):  # the whole conversation decides whether that is a fault
                short = self._template.render(excerpt, tools)
                anchor = answers[first]
                if known is None or known[0] != anchor:
                    known = anchor, self._find(text, turns, tools, anchor)
                    yield known
                before = self._find(short, excerpt, tools, places[anchor])
                for index in (answers[number] for number in numbers[1:]):
                    local = self._find(short, excerpt, tools, places[index])
                    start = _after(short[before.stop : local.start], text, known[1].stop)
                    if start is None or not text.startswith(short[local.start : local.stop + local.closing], start):
                        break
                    known, before = (index, Answer(start, start + local.stop - local.start, local.closing)), local
                    yield known

    def _find(self, text: str, turns: list[Turn], tools: Tools, index: int) -> Answer:
        render, turn, later = self._template.render, turns[index], turns[index + 1 :]
        marked = [*turns[:index], Turn("assistant", _MARKER), *later]
        # Whatever follows the generation prompt is the model's to write, a reasoning block included.
        prompt = render(turns[:index], tools, generation_prompt=True) if index else None
        opening = prompt if prompt is not None and text.startswith(prompt) else None
        if opening is None and turn.reasoning and prompt:  # they may differ in the spaces after a tag that opens it
            opening = prompt.rstrip() if text.startswith(prompt.rstrip()) else None
        if opening is None or not turn.calls:
            before, *after = render(marked, tools).split(_MARKER)
            opening = before if opening is None and text.startswith(before) else opening
        if opening is not None and turn.calls:
            stop, closing = self._end_of_calls(text, turns, tools, index)
            if len(opening) < stop:
                return Answer(len(opening), stop, closing)
        elif opening is not None and len(after) == 1 and text.endswith(after[0]):
            start, stop = len(opening), len(text) - len(after[0])
            if start < stop or (start == stop and not turn.trained):
                return Answer(start, stop, self._closing(text[stop:], later))
        raise DataError(
            f"the answer in message {index + 1} cannot be told from the prompt in what {self._template.name} writes; "
            f"{self._remedy}"
        )

    def _end_of_calls(self, text: str, turns: list[Turn], tools: Tools, index: int) -> tuple[int, int]:
        *calls, last = turns[index].calls
        longer = replace(turns[index], calls=(*calls, replace(last, arguments={**last.arguments, "zzzz": "z"})))

        def after_arguments(text: str, later: list[Turn]) -> str:
            changed = self._template.render([*turns[:index], longer, *later], tools)
            return text[len(text) - shared_start(text[::-1], changed[::-1]) :]

        rest = after_arguments(text, turns[index + 1 :])
        ending = rest[: shared_start(rest, after_arguments(self._template.render(turns[: index + 1], tools), []))]
        stop, specials = len(text) - len(rest), list(self._special.finditer(ending))
        if not specials:  # the next turn's first token ends it, which `ending` may hold a part of
            specials = [found for found in [self._special.search(rest)] if found and found.start() <= len(ending)]
        if not specials:
            return stop + len(ending.rstrip()), 0
        closing = next((found for found in specials if found[0].endswith(self._end_token)), specials[-1])
        return stop + closing.start(), len(closing[0])

    def _closing(self, rest: str, later: list[Turn]) -> int:
        """Measures the text that closes an answer: up to a special token next to it, or to the end token."""
        if adjacent := self._special.match(rest):
            return adjacent.end()
        gap = rest[: max(rest.find(later[0].content.strip()), 0)] if later else rest
        head, end, _ = gap.partition(self._end_token)
        return len(head + end) if end else 0


def _after(gap: str, text: str, at: int) -> int | None:
    """Returns where `gap` ends, if `text` has it at `at`. Its numbers may differ, since some templates count rounds."""
    if text.startswith(gap, at):
        return at + len(gap)
    for count, part in enumerate(_NUMBER.split(gap)):
        if count:
            if not (number := _NUMBER.match(text, at)):
                return None
            at = number.end()
        if not text.startswith(part, at):
            return None
        at += len(part)
    return at


def shared_start(one: str, other: str) -> int:
    """Returns the length of the common prefix."""
    differences = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))
