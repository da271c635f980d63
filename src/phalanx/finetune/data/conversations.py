"""Renders a conversation as one or more texts, and marks what each of them trains.

A served model writes each answer after the generation prompt. Where the template then rewrites that answer, as most do
by dropping its reasoning, no single text holds all answers as they were written. So a text trains only those answers
whose own rendering it begins with, and the others get earlier texts.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from phalanx.errors import DataError
from phalanx.finetune.data import limits
from phalanx.finetune.data.answers import Answer, AnswerFinder
from phalanx.finetune.data.messages import IMAGE, Turn
from phalanx.finetune.data.reasoning import has_reasoning, has_tags, with_reasoning_apart
from phalanx.finetune.data.template import Template, Tools
from phalanx.record import recorder

SPLIT = "trained as several sequences, so that each answer has the context in which it is served"
TAGGED = "trained with the reasoning between <think> tags, since the chat template has no place for it"
NOTES = (SPLIT, TAGGED)  # the remarks that warn of no loss
_REWRITTEN = "shortened or rewritten by the chat template"
_ACCEPT = "or set data.ignore=[omissions] to train on what it writes"
_ALWAYS_RENDERED = 16  # answers of one text; beyond them, one of each kind stands for the others
TextSpan = tuple[int, int]


class RenderedText(NamedTuple):
    """A document's text, and the parts of it that are trained."""

    text: str
    spans: list[TextSpan]
    add_start: bool = False
    remarks: tuple[str, ...] = ()  # warnings, in words that follow "3 samples"


class Rules(NamedTuple):
    special: re.Pattern[str]  # matches a special token, with the spaces before it
    end_token: str
    train_on_prompt: bool
    accepts_omissions: bool
    split_turns: str


class Conversations:
    """With `is_served`, answers that a text does not train are context, which the template may shorten."""

    def __init__(self, template: Template, rules: Rules, *, is_served: bool = False) -> None:
        self._template, self._rules, self._is_served = template, rules, is_served
        remedy = "remove that message" if rules.train_on_prompt else "set data.train_on_prompt to train on all of it"
        self._answers = AnswerFinder(template, rules.special, rules.end_token, remedy)
        self._served = self if is_served else Conversations(template.as_served(), rules, is_served=True)

    def with_reasoning_apart(self, turns: list[Turn]) -> list[Turn]:
        return [
            with_reasoning_apart(turn, self._template.style, f"message {number}") if has_tags(turn) else turn
            for number, turn in enumerate(turns, 1)
        ]

    def whole(self, turns: list[Turn], tools: Tools) -> RenderedText:
        """Returns one text that trains all answers."""
        trained, conversations = _trained(turns), self
        if any(map(has_reasoning, turns)) and self._rules.split_turns != "never":
            # A question after the last answer would cost it its reasoning.
            turns, conversations = turns[: trained[-1] + 1], self._served
        return conversations._marked(conversations._template.render(turns, tools), turns, tools, trained)

    def split(self, turns: list[Turn], tools: Tools) -> list[RenderedText]:
        """Returns the texts that train each answer once."""
        mode, trained = self._rules.split_turns, _trained(turns)
        if mode == "never":
            return [self.whole(turns, tools)]
        if mode == "auto" and not any(map(has_reasoning, turns)):
            text = self._template.render(turns, tools)
            has_answers = _has_in_order(text, _texts(turns[index] for index in trained))
            if has_answers and "assistant" not in self._template.left_out(turns, tools):
                return [self._marked(text, turns, tools, trained)]
        texts, previous = [], None
        for text, members in reversed(list(self._served._groups(turns, tools, trained))):
            texts.append(self._served._marked(text, turns[: members[-1] + 1], tools, members, previous))
            previous = members[-1]
        return texts if len(texts) == 1 else [text._replace(remarks=(SPLIT, *text.remarks)) for text in texts]

    def _groups(self, turns: list[Turn], tools: Tools, trained: list[int]) -> Iterator[tuple[str, list[int]]]:
        """Yields each text with the indices of the answers that it trains, from the last text to the first."""
        pending, characters = trained.copy(), 0
        while pending:
            recorder.progress()
            members = [pending.pop()]
            text = self._template.render(turns[: members[0] + 1], tools)
            if (characters := characters + len(text)) > limits.MAX_CHARACTERS and members[0] != trained[-1]:
                raise DataError(
                    f"with a sequence for each answer, the sample is over the limit of {limits.MAX_CHARACTERS:,} "
                    "characters; split the conversation, or give earlier answers a weight of 0"
                )
            question = max((index for index in range(members[0]) if turns[index].role == "user"), default=0)
            kinds, end = set(), len(text)
            while pending:
                index = pending[-1]
                if (end := text.rfind(turns[index].reasoning, 0, end)) < 0:
                    break
                kind = _kind(turns, index), index > question
                is_known = kind in kinds and len(members) > _ALWAYS_RENDERED
                if not (is_known or self._begins_as_served(text, turns, tools, index)):
                    break
                kinds.add(kind)
                members.append(pending.pop())
            yield text, members[::-1]

    def _begins_as_served(self, text: str, turns: list[Turn], tools: Tools, index: int) -> bool:
        own = self._template.render(turns[: index + 1], tools)
        if text.startswith(own):
            return True
        try:  # it may go on after the answer, with a token that ends the conversation
            [answer] = self._answers.find(own, turns[: index + 1], tools, [index])
        except DataError:
            return False
        return text.startswith(own[: answer.stop + answer.closing])

    def _marked(
        self, text: str, turns: list[Turn], tools: Tools, trained: list[int], previous: int | None = None
    ) -> RenderedText:
        """Marks the answers at the indices `trained`. An earlier text has trained all up to the answer `previous`."""
        if re.search("[\ud800-\udfff]", text):
            raise DataError("a tool or a call holds half of a surrogate pair, which is not a character")
        missing = self._template.left_out(turns, tools)
        if self._rules.train_on_prompt:
            draft, answers = RenderedText(*self._mark_all(text, turns, tools, previous)), None
        else:
            answers = self._answers.find(text, turns, tools, trained)
            draft = RenderedText(*self._mark_answers(text, answers))
        remarks: list[str] = []
        if any(turns[index].reasoning for index in trained) and self._template.style.is_foreign:
            remarks.append(TAGGED)
        if role := next((role for role in missing if not (self._is_served and role == "assistant")), None):
            self._refuse(f"leaves out a message by the {role}; use a template that writes it")
            remarks.append(f"trained without the text of a message by the {role}, which the chat template leaves out")
            return draft._replace(remarks=tuple(remarks))
        if self._loses_answers(text, turns, trained, answers):
            remarks.append(_REWRITTEN)
        members = set(trained)
        written = (t for at, t in enumerate(turns) if t.role != "assistant" or at in members or not self._is_served)
        if not _has_in_order(text, _texts(turn for turn in written if turn.role != "tool")):  # results may be quoted
            remarks.append(_REWRITTEN)
        return draft._replace(remarks=tuple(dict.fromkeys(remarks)))

    def _loses_answers(self, text: str, turns: list[Turn], trained: list[int], answers: list[Answer] | None) -> bool:
        """Returns whether the text lacks reasoning, or a part of an answer. That is refused unless accepted."""
        is_lost = False
        for number, index in enumerate(trained):
            turn, own = turns[index], text[answers[number].start : answers[number].stop] if answers else text
            if self._is_served or index == trained[-1]:
                parts = turn.content.split(IMAGE)
                if not all(_holds(own, part) or _holds(text, part) for part in parts):
                    is_lost, which = True, "the last answer" if index == trained[-1] else f"message {index + 1}"
                    self._refuse(
                        f"leaves out or rewrites a part of {which}, such as its reasoning, which would never be "
                        "trained; use a template that keeps it"
                    )
            reasoning = turn.reasoning or (turn.content if self._is_served and has_reasoning(turn) else "")
            if not _holds(own, reasoning):
                is_lost = True
                self._refuse(
                    f"leaves out the reasoning of message {index + 1}, which would never be trained; "
                    "use a template that keeps it"
                )
        return is_lost

    def _refuse(self, omission: str) -> None:
        if not self._rules.accepts_omissions:
            raise DataError(f"{self._template.name} {omission}, {_ACCEPT}")

    def _mark_all(self, text: str, turns: list[Turn], tools: Tools, previous: int | None) -> tuple[str, list[TextSpan]]:
        """Marks everything after the answer `previous` as trained, but the answers that are empty or excluded."""
        edges, first = [0], 0
        if previous is not None:
            [answer] = self._answers.find(text, turns, tools, [previous])
            edges, first = [answer.stop + answer.closing], previous
        excluded = [
            at for at, turn in enumerate(turns) if at >= first and turn.role == "assistant" and not turn.trained
        ]
        for start, stop, closing in self._answers.find(text, turns, tools, excluded):
            edges += [start, stop + closing]
        text = text.rstrip()
        if turns[-1].trained and not any(match.end() == len(text) for match in self._rules.special.finditer(text)):
            text += self._rules.end_token
        return text, list(zip(edges[::2], [*edges[1::2], len(text)], strict=True))

    def _mark_answers(self, text: str, answers: list[Answer]) -> tuple[str, list[TextSpan]]:
        spans = [(start, stop + closing) for start, stop, closing in answers]
        start, stop, closing = answers[-1]
        is_closed = closing > 0 or text[start:stop].rstrip().endswith(self._rules.end_token)
        text = text[: stop + closing] + ("" if is_closed else self._rules.end_token)
        return text, [*spans[:-1], (start, len(text))]


def _trained(turns: list[Turn]) -> list[int]:
    return [index for index, turn in enumerate(turns) if turn.trained]


def _texts(turns: Iterable[Turn]) -> Iterator[str]:
    return (part.strip() for turn in turns for part in turn.content.split(IMAGE))


def _kind(turns: list[Turn], index: int) -> tuple[object, ...]:
    """Returns what a template may go by when it decides how to write an answer that is not the last turn."""
    turn, before = turns[index], turns[max(index - 1, 0)]
    return has_reasoning(turn), bool(turn.content.strip()), bool(turn.calls), before.role, turns[index + 1].role


def _has_in_order(text: str, parts: Iterable[str]) -> bool:
    at = 0
    for part in parts:
        if (found := text.find(part, at)) >= 0:
            at = found
        elif part not in text:  # some templates move the system message to the last question
            return False
    return True


def _holds(text: str, part: str) -> bool:
    """Returns whether the text has the part, whatever the spaces in both are."""
    return part.strip() in text or re.sub(r"\s+", "", part) in re.sub(r"\s+", "", text)
