"""Turns a document into tokens, and marks those that are trained.

The whole conversation is rendered and tokenized once, as it is at inference.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.data.answers import AnswerFinder
from phalanx.finetune.data.formats import Document
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.template import Template, Tools
from phalanx.finetune.data.tokenizing import Tokens, tokenize

_TEMPLATED = "taken as already templated, because the prompt begins with a special token"
_REWRITTEN = "shortened or rewritten by the chat template"
_ACCEPT = "or set data.ignore=[omissions] to train on what it writes"
Span = tuple[int, int]


@dataclass(frozen=True)
class Example:
    """Tokens that are stored, shuffled and packed as a unit: one document, or several that belong together.

    `trained[i]` says that token i is predicted, so it is false where a document starts.
    """

    ids: np.ndarray
    trained: np.ndarray
    starts: tuple[int, ...] = ()  # of the documents after the first
    attachment: bytes = b""  # what else the task needs of the sample, such as where its images are

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def joined(cls, documents: Sequence["Example"], attachment: bytes = b"") -> "Example":
        """Returns one example whose `documents` have these tokens."""
        ids, trained = np.concatenate([d.ids for d in documents]), np.concatenate([d.trained for d in documents])
        return cls(ids, trained, tuple(accumulate(map(len, documents[:-1]))), attachment)

    @property
    def documents(self) -> list["Example"]:
        """The runs of tokens that attend only to themselves. Each has the example's attachment."""
        return [self.piece(*edges) for edges in pairwise((0, *self.starts, len(self)))] if self.starts else [self]

    def piece(self, start: int, stop: int) -> "Example":
        """Returns these tokens as one document."""
        trained = self.trained[start:stop].copy()
        trained[:1] = False
        return Example(self.ids[start:stop], trained, attachment=self.attachment)


class RenderedText(NamedTuple):
    """A document's text, and the parts of it that are trained."""

    text: str
    spans: list[Span]
    add_start: bool = False
    remarks: tuple[str, ...] = ()  # warnings, in words that follow "3 samples"


class Encoder:
    """Renders documents as text, through the chat template where there is one, and tokenizes them."""

    def __init__(self, tokenizer: Any, format: str, train_on_prompt: bool, accepts_omissions: bool = False) -> None:
        self.tokenizer, self.format, self.train_on_prompt = tokenizer, format, train_on_prompt
        self.has_template, self._template = bool(tokenizer.chat_template), Template(tokenizer)
        if tokenizer.eos_token is None:
            raise ConfigError(f"model: the tokenizer of {tokenizer.name_or_path} has no end token (eos_token)")
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        choices = "|".join(map(re.escape, sorted({*specials, tokenizer.eos_token}, key=len, reverse=True)))
        self._special = re.compile(rf"(?:(?<!\s)\s+)?(?:{choices})")  # the look-behind keeps a search linear
        remedy = "remove that message" if train_on_prompt else "set data.train_on_prompt to train on all of it"
        self._answers = AnswerFinder(self._template, self._special, tokenizer.eos_token, remedy)
        self._accepts_omissions = accepts_omissions
        # Only the start token is taken from the tokenizer's additions; some add an end token, which has its own rule.
        start = tokenizer.bos_token_id
        self._adds_start = start is not None and tokenizer("a")["input_ids"][:1] == [start]

    def drafts(self, document: Document, tools: Tools) -> list[RenderedText]:
        """Returns the texts that together train each answer once."""
        return [self.draft(document, tools)]

    def draft(self, document: Document, tools: Tools) -> RenderedText:
        """Returns the whole document as one text."""
        if isinstance(document, str):
            return self._joined("", document) if document.strip() else RenderedText("", [])
        if not any(turn.trained for turn in document):
            return RenderedText("", [])
        single = [turn.role for turn in document] in (["user", "assistant"], ["system", "user", "assistant"])
        single = single and not (tools or document[-1].calls)
        if self.format == "prompt_completion" and single and self._is_verbatim(document[-2].content):
            if len(document) > 2 and self._special.match(document[-2].content):
                raise DataError(
                    "the prompt begins with a special token, so it is taken as already templated, "
                    "and a system message cannot be put before it"
                )
            draft = self._joined("\n\n".join(turn.content for turn in document[:-1]), document[-1].content)
            return draft._replace(remarks=(_TEMPLATED,) if self.has_template else ())
        if self.has_template:
            return self._templated(document, tools)
        if self.format == "alpaca" and single:
            system = "".join(f"{turn.content}\n\n" for turn in document[:-2])
            prompt = f"{system}### Instruction:\n{document[-2].content}\n\n### Response:\n"
            return self._joined(prompt, document[-1].content)
        raise DataError(
            f"this is a conversation, and {self.tokenizer.name_or_path} has no chat template; "
            "use an instruction-tuned model, or a model folder with a chat_template.jinja"
        )

    def tokenize(self, drafts: list[RenderedText]) -> Iterator[Example]:
        for draft, parts in zip(drafts, tokenize(self.tokenizer, [draft.text for draft in drafts]), strict=True):
            marked = [(tokens.ids, _lie_in(tokens, draft.spans)) for tokens in parts]
            ids, trained = map(np.concatenate, zip(*marked, strict=True))
            if draft.add_start and len(ids) and ids[0] != (first := self.tokenizer.bos_token_id):
                ids, trained = np.insert(ids, 0, first), np.insert(trained, 0, False)
            yield Example(ids, trained).piece(0, len(ids))

    def _templated(self, turns: list[Turn], tools: Tools) -> RenderedText:
        text, name = self._template.render(turns, tools), self._template.name
        if re.search("[\ud800-\udfff]", text):
            raise DataError("a tool or a call holds half of a surrogate pair, which is not a character")
        role = self._template.left_out(turns, tools)
        contents = (turn.content.strip() for turn in turns if turn.role != "tool")  # results may be quoted
        is_rewritten = not _has_in_order(text, contents)
        mark = self._mark_all if self.train_on_prompt else self._mark_answers
        draft = RenderedText(*mark(text, turns, tools))
        if role:
            if not self._accepts_omissions:
                raise DataError(f"{name} leaves out a message by the {role}; use a template that writes it, {_ACCEPT}")
            remark = f"trained without the text of a message by the {role}, which the chat template leaves out"
            return draft._replace(remarks=(remark,))
        if is_rewritten and not self._accepts_omissions:
            # Earlier answers may lose their reasoning, as they do at inference.
            last = next(turn for turn in reversed(turns) if turn.trained)
            if _without_spaces(last.content) not in _without_spaces(text):
                raise DataError(
                    f"{name} leaves out or rewrites a part of the last answer, such as its reasoning, which would "
                    f"never be trained; use a template that keeps it, {_ACCEPT}"
                )
        return draft._replace(remarks=(_REWRITTEN,)) if is_rewritten else draft

    def _is_verbatim(self, prompt: str) -> bool:
        """Returns whether to skip the template. A prompt that opens with a special token has been through one."""
        return not self.has_template or bool(self._special.match(prompt))

    def _joined(self, prompt: str, answer: str) -> RenderedText:
        end = self.tokenizer.eos_token
        text = prompt + (answer.rstrip() if answer.rstrip().endswith(end) else answer + end)
        return RenderedText(text, [(0 if self.train_on_prompt else len(prompt), len(text))], self._adds_start)

    def _mark_all(self, text: str, turns: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        """Marks everything as trained but the answers that are empty or excluded by a marker."""
        edges = [0]
        excluded = [index for index, turn in enumerate(turns) if turn.role == "assistant" and not turn.trained]
        for start, stop, closing in self._answers.find(text, turns, tools, excluded):
            edges += [start, stop + closing]
        text = text.rstrip()
        if turns[-1].trained and not any(match.end() == len(text) for match in self._special.finditer(text)):
            text += self.tokenizer.eos_token
        return text, list(zip(edges[::2], [*edges[1::2], len(text)], strict=True))

    def _mark_answers(self, text: str, turns: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        spans, closed = [], True
        trained = [index for index, turn in enumerate(turns) if turn.trained]
        for start, stop, closing in self._answers.find(text, turns, tools, trained):
            spans.append((start, stop + closing))
            closed = closing > 0 or text[start:stop].rstrip().endswith(self.tokenizer.eos_token)
        text = text[: spans[-1][1]] + ("" if closed else self.tokenizer.eos_token)
        return text, [*spans[:-1], (spans[-1][0], len(text))]


def _lie_in(tokens: Tokens, spans: list[Span]) -> np.ndarray:
    """Returns for each token whether any of its characters lies in one of the spans, which are in order."""
    starts, stops = np.array([(-1, -1), *spans]).T
    stop = np.maximum.accumulate(stops)[np.searchsorted(starts, tokens.stops) - 1]
    # Tokenizers that trim offsets report a run of spaces as empty, at its end.
    return (tokens.starts < stop) | (tokens.stops == stop)


def _has_in_order(text: str, parts: Iterable[str]) -> bool:
    at = 0
    for part in parts:
        if (found := text.find(part, at)) >= 0:
            at = found
        elif part not in text:  # some templates move the system message to the last question
            return False
    return True


def _without_spaces(text: str) -> str:
    return re.sub(r"\s+", "", text)
