"""Reads preference pairs, in TRL's and LLaMA-Factory's forms, as examples of two documents: chosen, then rejected."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.data.answers import shared_start
from phalanx.finetune.data.config import PAIR_FORMATS, DataConfig, Format, normalize_name
from phalanx.finetune.data.examples import Cells, Draft, ExampleReader
from phalanx.finetune.data.formats import as_document, decode_messages
from phalanx.finetune.data.messages import Turn, as_text, read_turns, with_results_matched
from phalanx.finetune.data.reasoning import has_reasoning
from phalanx.finetune.data.sources import first_row
from phalanx.finetune.data.template import VARIABLES
from phalanx.finetune.data.tokens import Encoder, Example
from phalanx.finetune.data.tools import read_tools

SIDES = ("chosen", "rejected")
# The columns that may hold the prompt, in the order of preference.
_CONVERSATIONS = {"conversations": "sharegpt", "messages": "messages"}  # with their formats
_TEXT_PROMPTS = ("instruction", "prompt", "question", "input")
_PROMPTS = (*_CONVERSATIONS, *_TEXT_PROMPTS)
_FORMATS = {
    "preference": Format(SIDES, (*PAIR_FORMATS["preference"].optional, "question")),
    "text": Format(SIDES, ("prompt",)),
}
_SAME = "dropped for having the same chosen and rejected answer"
_NO_PROMPT = (
    "it has no prompt: 'chosen' and 'rejected' do not begin alike, and none of the columns "
    f"{', '.join(_PROMPTS)} holds one; data.columns.prompt names another column"
)


def holds_pairs(data: DataConfig, may_download: bool) -> bool:
    """Returns whether the first row is a pair, unless the job says how to train on such a row without one."""
    data = data.each_source[0]
    mapping = {ours: normalize_name(theirs) for ours, theirs in data.columns.items()}
    columns = [mapping.pop(side, side) for side in SIDES]
    if data.format == "preference" or columns != list(SIDES):
        return True
    if "markers" in data.ignore or not set(SIDES).isdisjoint(mapping.values()):
        return False
    try:
        row = {normalize_name(name): value for name, value in first_row(data, may_download).items()}
    except (ConfigError, DataError):  # reading the data reports it
        return False
    # A column of that name may also be a flag on a single answer.
    cells = [str(row.get(side)).strip().lower() for side in SIDES]
    return row.keys() >= set(SIDES) and not {"true", "false", "none", ""}.issuperset(cells)


class _Prompt(NamedTuple):
    turns: list[Turn]
    columns: tuple[str, ...] = ()  # that it was read from


class PairReader(ExampleReader):
    formats, reads_preferences, document_names = _FORMATS, True, SIDES

    def __init__(self, data: DataConfig, tokenizer: Any, max_length: int) -> None:
        if data.train_on_prompt:
            raise ConfigError("data.train_on_prompt: DPO compares answers, and cannot train on a prompt; remove it")
        super().__init__(data, tokenizer, max_length)

    def read(self, row: dict[str, Any], place: str) -> Cells | None:
        if not self.format:
            self._is_alpaca = "instruction" in {*map(normalize_name, row), *self.data.columns}
        return super().read(row, place)

    def build_encoder(self) -> Encoder:
        """Without a chat template, a prompt is written as supervised fine-tuning on the same columns writes it."""
        format = "alpaca" if self._is_alpaca and not self.data.alpaca_prompt else "prompt_completion"
        return Encoder.of_data(self.tokenizer, format, self.data)

    def draft(self, cells: Cells) -> Draft:
        for side in SIDES:
            if cells[side] is None:
                raise DataError(f"'{side}' is missing")
        values = [_as_messages(cells[side]) for side in SIDES]
        if not all(isinstance(value, list) for value in values):  # beside plain text, JSON is text too
            values = [cells[side] if isinstance(cells[side], str) else v for side, v in zip(SIDES, values, strict=True)]
        is_text = not any(isinstance(value, list) for value in values)
        if self.format == "text" or (is_text and all(cells.get(name) is None for name in _PROMPTS)):
            return self._draft_text(cells)

        answers = [self._turns(value, side) for value, side in zip(values, SIDES, strict=True)]
        if any(turns and turns[0].role != "assistant" for turns in answers):
            shared = _count_shared(*answers)
            prompt = self._shared_prompt(values[0], answers[0], shared, cells)
            answers = [turns[shared:] for turns in answers]
        else:
            prompt = self._own_prompt(cells)
        if answers[0] == answers[1]:
            return Draft([], (_SAME,))
        if any(turns and turns[0].role != "assistant" for turns in answers):
            return Draft([], ("dropped because 'chosen' and 'rejected' answer different prompts",))
        if not prompt.turns:
            raise DataError(_NO_PROMPT)
        context, tools = [replace(turn, trained=False) for turn in prompt.turns], read_tools(cells.get("tools"))
        encoder = self.encoder.with_variables(cells.get(VARIABLES))
        texts = encoder.draft_alike([with_results_matched(context + turns) for turns in answers], tools)
        unused = {name for name in (*_PROMPTS, "history") if name not in prompt.columns and _is_given(cells.get(name))}
        fields = (turn.unused for turns in (context, *answers) for turn in turns)
        is_empty = any(turn.role == "user" and not turn.content.strip() for turn in context)
        remarks = ("kept with an empty prompt",) if is_empty else ()
        reasons = any(has_reasoning(turn) for turns in answers for turn in turns)
        return Draft(texts, remarks, frozenset(unused).union(*fields), reasons)

    def assemble(self, examples: list[Example], cells: Cells) -> tuple[list[Example], list[str]]:
        if not examples:  # drafting has given the reason
            return [], []
        if not all(example.trained.any() for example in examples):
            return [], ["dropped for having no answer in 'chosen' or in 'rejected'"]
        documents, fates = [], []
        for example in _from_the_same_token(*examples):
            pieces, fate = self.fit_to_length(example, may_split=False)
            if not pieces:
                return [], [fate or ""]
            documents += pieces
            fates += [fate] if fate else []
        if np.array_equal(documents[0].ids, documents[1].ids):
            return [], [f"{_SAME} within data.max_length {self.max_length}" if fates else _SAME]
        return [Example.joined(documents)], fates

    def _draft_text(self, cells: Cells) -> Draft:
        """Joins texts as they are. Without a prompt of their own, it is what both begin with."""
        prompt, *answers = (as_text(cells.get(name), f"'{name}'") for name in ("prompt", *SIDES))
        if answers[0] == answers[1]:
            return Draft([], (_SAME,))
        if not prompt.strip():
            shared = shared_start(*answers)
            prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
            if not prompt.strip():
                raise DataError(_NO_PROMPT)
        if self.data.system is not None or any(_is_given(cells.get(name)) for name in ("system", "tools", "history")):
            raise DataError(
                "its prompt is the text that 'chosen' and 'rejected' begin with, which has no place for a system "
                "message, tools or a history; data.columns.prompt names the column of the prompt"
            )
        return Draft([self.encoder.joined(prompt, answer) for answer in answers])

    def _turns(self, value: Any, side: str) -> list[Turn]:
        if not isinstance(value, list):
            value = [{"role": "assistant", "content": as_text(value, f"'{side}'")}]
        try:
            return read_turns(value, side, "markers" not in self.data.ignore)
        except DataError as error:
            raise DataError(f"'{side}': {error}") from None

    def _shared_prompt(self, messages: Any, turns: list[Turn], shared: int, cells: Cells) -> _Prompt:
        """Returns the turns that both conversations begin with. A prompt column may repeat them, or go before them."""
        whole = self._conversation({**cells, "messages": messages}, "messages")
        own = whole[: len(whole) - (len(turns) - shared)] if shared else []
        before = decode_messages(cells.get("prompt"))
        if isinstance(before, list):
            earlier = self._conversation({**cells, "messages": before}, "messages")
            return _Prompt(_joined(earlier, own), ("prompt",))
        return _Prompt(own)

    def _own_prompt(self, cells: Cells) -> _Prompt:
        """Returns the prompt of the first column that has one. A conversation that ends in an answer is none."""
        given = [name for name in _PROMPTS if _is_given(cells.get(name))]
        given = given or [name for name in _TEXT_PROMPTS if isinstance(cells.get(name), str)]  # which are blank
        given.sort(key=lambda name: name not in self.data.columns)
        for name in given:
            if name in _CONVERSATIONS:
                turns = self._conversation(cells, _CONVERSATIONS[name])
                if turns and turns[-1].role != "assistant":
                    return _Prompt(turns, (name,))
            elif name in ("instruction", "input"):
                row = {**cells, "instruction": cells.get("instruction") or "", "output": "?"}
                return _Prompt(self._conversation(row, "alpaca")[:-1], ("instruction", "input", "history"))
            else:
                row = {**cells, "prompt": cells[name], "completion": "?"}
                return _Prompt(self._conversation(row, "prompt_completion")[:-1], (name,))
        if given:
            raise DataError(f"'{given[0]}' should end with the message that 'chosen' and 'rejected' answer")
        return _Prompt([])

    def _conversation(self, row: Mapping[str, Any], format: str) -> list[Turn]:
        turns = as_document(row, format, self.data)
        assert not isinstance(turns, str)
        return turns


def _is_given(value: Any) -> bool:
    return bool(value.strip() and value != "[]") if isinstance(value, str) else value not in (None, [])


def _as_messages(value: Any) -> Any:
    """Returns a list if the cell holds a message or several, which a table holds as JSON, and otherwise its text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        messages = decode_messages(f"[{value}]")
        return messages if isinstance(messages, list) else value
    value = decode_messages(value)
    if isinstance(value, list) and value and all(isinstance(part, dict) and _is_part(part) for part in value):
        return [{"role": "assistant", "content": value}]
    return [value] if isinstance(value, dict) else value


def _is_part(fields: Mapping[str, Any]) -> bool:
    return "type" in fields and {"role", "from"}.isdisjoint(map(normalize_name, fields))


def _count_shared(chosen: list[Turn], rejected: list[Turn]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    return next(differences, min(len(chosen), len(rejected)))


def _from_the_same_token(*documents: Example) -> list[Example]:
    """Starts both answers at the earlier one's first token, since only one may have merged with the prompt's end."""
    starts = [int(document.trained.argmax()) for document in documents]
    first, aligned = min(starts), []
    if not np.array_equal(documents[0].ids[:first], documents[1].ids[:first]):
        return list(documents)
    for document, start in zip(documents, starts, strict=True):
        trained = document.trained.copy()
        trained[first:start] = True
        aligned.append(replace(document, trained=trained))
    return aligned


def _joined(earlier: list[Turn], later: list[Turn]) -> list[Turn]:
    """Puts one conversation before another, without the turns that the other repeats, and with one system message."""
    systems = [turns[:1] if turns and turns[0].role == "system" else [] for turns in (earlier, later)]
    earlier, later = earlier[len(systems[0]) :], later[len(systems[1]) :]
    before, after = ([turn.content.strip() for turn in turns] for turns in (earlier, later))
    is_inside = any(after[start : start + len(before)] == before for start in range(len(after)))
    kept = 0 if is_inside else next(n for n in range(len(before) + 1) if before[n:] == after[: len(before) - n])
    return [*(systems[1] or systems[0]), *earlier[:kept], *later]
