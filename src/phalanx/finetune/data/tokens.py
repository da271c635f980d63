"""Turns a document into tokens, and marks those that are trained.

A text is tokenized whole, as it is at inference.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.conversations import Conversations, RenderedText, Rules, TextSpan
from phalanx.finetune.data.formats import Document
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.reasoning import THINK, has_reasoning, has_tags, with_thinking
from phalanx.finetune.data.template import Template, Tools
from phalanx.finetune.data.tokenizing import TokenizedText, tokenize

_VARIANTS = 64  # sets of variables for which what is known of the template is kept
_TEMPLATED = "taken as already templated, because the prompt begins with a special token"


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


class Encoder:
    """Renders documents as text, through the chat template where there is one, and tokenizes them."""

    def __init__(
        self,
        tokenizer: Any,
        format: str,
        train_on_prompt: bool,
        accepts_omissions: bool = False,
        *,
        split_turns: str = "auto",
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.format, self.train_on_prompt = tokenizer, format, train_on_prompt
        self.has_template = bool(tokenizer.chat_template)
        if tokenizer.eos_token is None:
            raise ConfigError(f"model: the tokenizer of {tokenizer.name_or_path} has no end token (eos_token)")
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        choices = "|".join(map(re.escape, sorted({*specials, tokenizer.eos_token}, key=len, reverse=True)))
        self._special = re.compile(rf"(?:(?<!\s)\s+)?(?:{choices})")  # the look-behind keeps a search linear
        self._rules = Rules(self._special, tokenizer.eos_token, train_on_prompt, accepts_omissions, split_turns)
        self._use_variables(variables or {})
        # Only the start token is taken from the tokenizer's additions; some add an end token, which has its own rule.
        start = tokenizer.bos_token_id
        self._adds_start = start is not None and tokenizer("a")["input_ids"][:1] == [start]

    @classmethod
    def of_data(cls, tokenizer: Any, format: str, data: DataConfig) -> "Encoder":
        accepts, variables = "omissions" in data.ignore, data.chat_template_kwargs
        return cls(tokenizer, format, data.train_on_prompt, accepts, split_turns=data.split_turns, variables=variables)

    def with_variables(self, variables: Mapping[str, Any] | None) -> "Encoder":
        """Returns the encoder for a sample that has template variables of its own, which override the job's."""
        return self._variants(json.dumps(variables)) if variables else self

    def drafts(self, document: Document, tools: Tools) -> list[RenderedText]:
        """Returns the texts that together train each answer once, in the context that it has when it is served."""
        if text := self._without_template(document, tools):
            return [text]
        conversations, turns = self._prepared(document)
        return conversations.split(turns, tools)

    def draft(self, document: Document, tools: Tools) -> RenderedText:
        """Returns the whole document as one text."""
        if text := self._without_template(document, tools):
            return text
        conversations, turns = self._prepared(document)
        return conversations.whole(turns, tools)

    def draft_alike(self, documents: Sequence[Document], tools: Tools) -> list[RenderedText]:
        """Returns one text for each answer to a prompt. If any has reasoning, all get the prompt of thinking mode."""
        texts = [self._without_template(document, tools) for document in documents]
        prepared = {at: self._prepared(document) for at, document in enumerate(documents) if texts[at] is None}
        mode = self._plain if all(own is self._plain for own, _ in prepared.values()) else self._thinking
        return [text or mode.whole(prepared[at][1], tools) for at, text in enumerate(texts)]

    def tokenize(self, drafts: list[RenderedText]) -> Iterator[Example]:
        for draft, parts in zip(drafts, tokenize(self.tokenizer, [draft.text for draft in drafts]), strict=True):
            marked = [(tokens.ids, _lie_in(tokens, draft.spans)) for tokens in parts]
            ids, trained = map(np.concatenate, zip(*marked, strict=True))
            if draft.add_start and len(ids) and ids[0] != (first := self.tokenizer.bos_token_id):
                ids, trained = np.insert(ids, 0, first), np.insert(trained, 0, False)
            yield Example(ids, trained).piece(0, len(ids))

    def _use_variables(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._plain = Conversations(Template(self.tokenizer, variables), self._rules)
        self._variants = lru_cache(_VARIANTS)(self._variant)
        vars(self).pop("_thinking", None)

    def _variant(self, variables: str) -> "Encoder":
        variant = copy.copy(self)
        variant._use_variables({**self._variables, **json.loads(variables)})
        return variant

    @cached_property
    def _thinking(self) -> Conversations:
        variables = with_thinking(
            self._variables, lambda each, turns: Template(self.tokenizer, each).render(turns, [], True)
        )
        return Conversations(Template(self.tokenizer, variables), self._rules)

    def _prepared(self, document: Document) -> tuple[Conversations, list[Turn]]:
        """Returns the turns with their reasoning apart, and what renders them: in thinking mode if they have any."""
        assert not isinstance(document, str)
        if self._rules.split_turns == "never":
            return self._thinking if any(turn.reasoning for turn in document) else self._plain, document
        turns = self._thinking.with_reasoning_apart(document) if any(map(has_tags, document)) else document
        return self._thinking if any(map(has_reasoning, turns)) else self._plain, turns

    def _without_template(self, document: Document, tools: Tools) -> RenderedText | None:
        """Returns the document's text, or None if that is for the chat template to write."""
        if isinstance(document, str):
            return self.joined("", document) if document.strip() else RenderedText("", [])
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
            prompt = "\n\n".join(turn.content for turn in document[:-1])
            draft = self.joined(prompt, THINK.after_prompt(prompt, document[-1].reasoning) + document[-1].content)
            return draft._replace(remarks=(_TEMPLATED,) if self.has_template else ())
        if self.has_template:
            return None
        if self.format == "alpaca" and single:
            system = "".join(f"{turn.content}\n\n" for turn in document[:-2])
            prompt = f"{system}### Instruction:\n{document[-2].content}\n\n### Response:\n"
            return self.joined(prompt, THINK.after_prompt(prompt, document[-1].reasoning) + document[-1].content)
        raise DataError(
            f"this is a conversation, and {self.tokenizer.name_or_path} has no chat template; "
            "use an instruction-tuned model, or set data.chat_template"
        )

    def _is_verbatim(self, prompt: str) -> bool:
        """Returns whether to skip the template. A prompt that opens with a special token has been through one."""
        return not self.has_template or bool(self._special.match(prompt))

    def joined(self, prompt: str, answer: str) -> RenderedText:
        """Joins the texts as they are, with no template, and ends them with the end token."""
        end = self.tokenizer.eos_token
        text = prompt + (answer.rstrip() if answer.rstrip().endswith(end) else answer + end)
        return RenderedText(text, [(0 if self.train_on_prompt else len(prompt), len(text))], self._adds_start)


def _lie_in(tokens: TokenizedText, spans: list[TextSpan]) -> np.ndarray:
    """Returns for each token whether any of its characters lies in one of the spans, which are in order."""
    starts, stops = np.array([(-1, -1), *spans]).T
    stop = np.maximum.accumulate(stops)[np.searchsorted(starts, tokens.stops) - 1]
    # Tokenizers that trim offsets report a run of spaces as empty, at its end.
    return (tokens.starts < stop) | (tokens.stops == stop)
