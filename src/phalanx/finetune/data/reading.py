"""Turns rows into the examples that training sees, and accounts for every row that is cut or dropped."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from phalanx.errors import DataError
from phalanx.finetune.data.columns import Columns
from phalanx.finetune.data.formats import as_document
from phalanx.finetune.data.json_values import brief
from phalanx.finetune.data.readers import Aside, Rows
from phalanx.finetune.data.tokens import Draft, Encoder, Example
from phalanx.finetune.data.tools import read_tools
from phalanx.finetune.data_config import DataConfig
from phalanx.wording import escaped

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1 << 17  # the tokenizer takes a batch on all cores


class Fitted(NamedTuple):
    place: str
    pieces: list[Example]  # none if the row is dropped
    fates: list[str]


class Reading:
    """Its memory does not grow with the rows."""

    def __init__(self, data: DataConfig, tokenizer: Any, max_length: int) -> None:
        self._data, self._tokenizer, self._length = data, tokenizer, max_length
        self._counts: Counter[tuple[str, str]] = Counter()
        self._firsts: dict[tuple[str, str], str] = {}
        self._unused: set[str] = set()
        self.format, self.kept = "", 0

    def fit(self, rows: Rows) -> Iterator[Fitted]:
        batch: list[tuple[str, Draft]] = []
        characters = 0
        for place, row in rows:
            if isinstance(row, Aside):
                self._note(place, row.fate, row.noun)
                continue
            try:
                batch.append((place, draft := self._draft(row)))
            except DataError as error:
                raise DataError(escaped(f"{place}: {error}")) from None
            characters += len(draft.text)
            if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
                yield from self._fit_batch(batch)
                batch, characters = [], 0
        yield from self._fit_batch(batch)

    def require_something(self) -> None:
        """After the last row."""
        data = self._data
        if not self.format:
            raise DataError(f"{data.path}: {'it' if data.split == 'train' else data.split} holds no rows")
        if complaint := self._columns.absent():
            raise DataError(f"{data.path}: {complaint}")
        if not self.kept:
            raise DataError(f"{data.path}: there is nothing to learn from: {'; '.join(self._losses())}")

    def remarks(self, more: str) -> list[str]:
        summary = f"{self._data.path}: {counted(self.kept, 'row')} of {self.format} data, {more}"
        if names := sorted(self._unused | self._columns.unused()):
            summary += f"; not used: {', '.join(map(brief, names))}"
        warnings = self._losses()
        if not self._encoder.has_template and self.format != "text":
            is_wrapped = self._encoder.format == "alpaca"
            how = "under '### Instruction:' and '### Response:'" if is_wrapped else "as they are"
            warnings += [
                f"{self._tokenizer.name_or_path} has no chat template, so prompts and answers are joined {how}"
            ]
        return [summary, *(f"warning: {warning}" for warning in warnings)]

    def _draft(self, row: dict[str, Any]) -> Draft:
        data = self._data
        if not self.format:
            self._columns = Columns(row, data.format, data.columns)
            self.format = self._columns.format
            if data.alpaca_prompt and self.format != "alpaca":
                raise DataError(f"data.alpaca_prompt is for alpaca data, and this is {self.format} data")
            if data.system is not None and self.format == "text":
                raise DataError("data.system is for prompts and conversations, and this is text data")
            format = "prompt_completion" if data.alpaca_prompt else self.format
            self._encoder = Encoder(self._tokenizer, format, data.train_on_prompt)
        cells = self._columns.read(row)
        document = as_document(cells, self.format, data)
        draft = self._encoder.draft(document, read_tools(cells.get("tools")))
        turns = [] if isinstance(document, str) else document
        self._unused.update(*(turn.unused for turn in turns))
        doubts = {
            "kept with an empty prompt": any(turn.role == "user" and not turn.content.strip() for turn in turns),
            "trained although 'label' is false, which may mark a bad answer": turns
            and self._columns.is_labelled_false(row),
            "trained although an answer is marked as masked or not to train; only a weight of 0 spares it": any(
                turn.trained and turn.is_masked for turn in turns
            ),
        }
        return draft._replace(remarks=(*draft.remarks, *filter(doubts.get, doubts)))

    def _fit_batch(self, batch: list[tuple[str, Draft]]) -> Iterator[Fitted]:
        examples = self._encoder.tokenize([draft for _, draft in batch]) if batch else []
        for (place, draft), example in zip(batch, examples, strict=True):
            pieces, cut = _fit(example, self._length, split=self.format == "text")
            fates = list(filter(None, [cut, *(draft.remarks if pieces else ())]))
            for fate in fates:
                self._note(place, fate)
            self.kept += bool(pieces)
            yield Fitted(place, pieces, fates)

    def _note(self, place: str, fate: str, noun: str = "row") -> None:
        self._counts[noun, fate] += 1
        self._firsts.setdefault((noun, fate), place.removeprefix(f"{self._data.path}, "))

    def _losses(self) -> list[str]:
        return [
            f"{counted(count, noun)} {fate} (first: {escaped(self._firsts[noun, fate])})"
            for (noun, fate), count in self._counts.items()
        ]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _fit(example: Example, length: int, split: bool) -> tuple[list[Example], str | None]:
    """What is left of an example, and what happened to it."""
    if not example.trained.any():
        return [], f"dropped for having no {'text to predict' if split else 'answer'}"
    if len(example) <= length:
        return [example], None
    if split:  # pieces overlap by a token, so that each token is predicted once
        starts = range(0, len(example) - 1, length - 1)
        return [example.piece(start, start + length) for start in starts], f"split at data.max_length {length}"
    if not example.trained[:length].any():
        return [], f"dropped because the prompt alone fills data.max_length {length}"
    return [example.piece(0, length)], f"cut at data.max_length {length}"
