"""Turns a document into tokens, and marks those that are trained.

The whole conversation is rendered and tokenized once, as it is at inference. An answer is found by rendering again
with a marker in its place: what comes before and after the marker is the template's. This needs no help from the
template and no search for the answer's text, and a template for which it does not hold is refused.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.formats import Document, Turn

_MARKER = "\ue000answer\ue001"  # private-use characters, which no template trims or rewrites
_TEMPLATED = "taken as already templated, because the prompt begins with a special token"
_REWRITTEN = "shortened or rewritten by the chat template"
Span = tuple[int, int]


@dataclass(frozen=True)
class Example:
    """One document's tokens. `trained[i]` says that token i is predicted, so `trained[0]` is false."""

    ids: np.ndarray
    trained: np.ndarray
    remark: str | None = None  # what its owner would not expect, as it follows "3 rows"

    def __len__(self) -> int:
        return len(self.ids)

    def piece(self, start: int, stop: int) -> "Example":
        trained = self.trained[start:stop].copy()
        trained[:1] = False
        return Example(self.ids[start:stop], trained)


class Encoder:
    def __init__(self, tokenizer: Any, format: str, train_on_prompt: bool) -> None:
        self.tokenizer, self.format, self.train_on_prompt = tokenizer, format, train_on_prompt
        self.has_template = bool(tokenizer.chat_template)
        if tokenizer.eos_token is None:
            raise ConfigError(f"model: the tokenizer of {tokenizer.name_or_path} has no end token (eos_token)")
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        choices = "|".join(map(re.escape, sorted({*specials, tokenizer.eos_token}, key=len, reverse=True)))
        self._special = re.compile(rf"\s*(?:{choices})")
        # Only the start token is taken from the tokenizer's additions; some add an end token, which has its own rule.
        start = tokenizer.bos_token_id
        self._adds_start = start is not None and tokenizer("a")["input_ids"][:1] == [start]

    def __call__(self, document: Document) -> Example:
        if isinstance(document, str):
            return self._joined("", document) if document.strip() else self._tokenize("", [])
        if not any(turn.trained for turn in document):
            return self._tokenize("", [])
        single = [turn.role for turn in document] in (["user", "assistant"], ["system", "user", "assistant"])
        if self.format == "prompt_completion" and single and self._is_verbatim(document[-2].content):
            if len(document) > 2 and self._special.match(document[-2].content):
                raise DataError(
                    "the prompt begins with a special token, so it is taken as already templated, "
                    "and a system message cannot be put before it"
                )
            example = self._joined("\n\n".join(turn.content for turn in document[:-1]), document[-1].content)
            return replace(example, remark=_TEMPLATED if self.has_template else None)
        if self.has_template:
            text = self._render(document)
            mark = self._mark_all if self.train_on_prompt else self._mark_answers
            kept = all(turn.content.strip() in text for turn in document)
            return replace(self._tokenize(*mark(text, document)), remark=None if kept else _REWRITTEN)
        if self.format == "alpaca" and single:
            system = "".join(f"{turn.content}\n\n" for turn in document[:-2])
            prompt = f"{system}### Instruction:\n{document[-2].content}\n\n### Response:\n"
            return self._joined(prompt, document[-1].content)
        raise DataError(
            f"this is a conversation, and {self.tokenizer.name_or_path} has no chat template; "
            "use an instruction-tuned model, or a model folder with a chat_template.jinja"
        )

    def _is_verbatim(self, prompt: str) -> bool:
        """A prompt that opens with a special token has been through a template already."""
        return not self.has_template or bool(self._special.match(prompt))

    def _joined(self, prompt: str, answer: str) -> Example:
        end = self.tokenizer.eos_token
        text = prompt + (answer.rstrip() if answer.rstrip().endswith(end) else answer + end)
        return self._tokenize(text, [(0 if self.train_on_prompt else len(prompt), len(text))], self._adds_start)

    def _mark_all(self, text: str, turns: list[Turn]) -> tuple[str, list[Span]]:
        """Everything is trained but the answers that are empty or have a weight of 0."""
        edges = [0]
        for index, turn in enumerate(turns):
            if turn.role == "assistant" and not turn.trained:
                start, stop = self._find_answer(text, turns, index)
                edges += [start, stop + self._closing(text[stop:], turns[index + 1 :])]
        text = text.rstrip()
        if turns[-1].trained and not any(match.end() == len(text) for match in self._special.finditer(text)):
            text += self.tokenizer.eos_token
        return text, list(zip(edges[::2], [*edges[1::2], len(text)], strict=True))

    def _mark_answers(self, text: str, turns: list[Turn]) -> tuple[str, list[Span]]:
        spans, closed = [], True
        for index in (index for index, turn in enumerate(turns) if turn.trained):
            start, stop = self._find_answer(text, turns, index)
            closing = self._closing(text[stop:], turns[index + 1 :])
            spans.append((start, stop + closing))
            closed = closing > 0 or text[start:stop].rstrip().endswith(self.tokenizer.eos_token)
        text = text[: spans[-1][1]] + ("" if closed else self.tokenizer.eos_token)
        return text, [*spans[:-1], (spans[-1][0], len(text))]

    def _find_answer(self, text: str, turns: list[Turn], index: int) -> Span:
        marked = self._render([*turns[:index], Turn("assistant", _MARKER), *turns[index + 1 :]])
        before, *after = marked.split(_MARKER)
        # Whatever follows the generation prompt is the model's to write, a reasoning block included.
        prompt = self._render(turns[:index], generation_prompt=True) if index else before
        opening = next((opening for opening in (prompt, before) if text.startswith(opening)), None)
        if len(after) == 1 and opening is not None and text.endswith(after[0]):
            start, stop = len(opening), len(text) - len(after[0])
            if start < stop or (start == stop and not turns[index].trained):
                return start, stop
        remedy = "remove that message" if self.train_on_prompt else "set data.train_on_prompt to train on all of it"
        raise DataError(
            f"the answer in message {index + 1} cannot be told from the prompt in what the chat template of "
            f"{self.tokenizer.name_or_path} writes; {remedy}"
        )

    def _closing(self, rest: str, later: list[Turn]) -> int:
        """How much of the text after an answer ends it: up to a special token next to it, or to the end token."""
        if adjacent := self._special.match(rest):
            return adjacent.end()
        gap = rest[: max(rest.find(later[0].content.strip()), 0)] if later else rest
        head, end, _ = gap.partition(self.tokenizer.eos_token)
        return len(head + end) if end else 0

    def _render(self, turns: list[Turn], generation_prompt: bool = False) -> str:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generation_prompt)
        except Exception as error:  # a template is a program, which may fail in any way
            raise DataError(f"the chat template of {self.tokenizer.name_or_path} refuses it: {error}") from None

    def _tokenize(self, text: str, spans: list[Span], add_start: bool = False) -> Example:
        """A token is trained if any of its characters lies in a span."""
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = np.array(encoding["input_ids"], dtype=np.int32)
        starts, stops = np.array(encoding["offset_mapping"], dtype=np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), dtype=bool)
        for start, stop in spans:
            # Tokenizers that trim offsets report a run of spaces as empty, at its end.
            trained |= (stops > start) & ((starts < stop) | (stops == stop))
        if add_start and len(ids) and ids[0] != self.tokenizer.bos_token_id:
            ids, trained = np.insert(ids, 0, self.tokenizer.bos_token_id), np.insert(trained, 0, False)
        return Example(ids, trained).piece(0, len(ids))
