"""Turns the rows of the data's files into tokenized examples, and accounts for every sample that is cut or dropped."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from phalanx.errors import DataError, counted, escaped
from phalanx.finetune.data.columns import Columns, with_normalized_names
from phalanx.finetune.data.config import DataConfig, normalize_name
from phalanx.finetune.data.formats import as_document
from phalanx.finetune.data.json_values import brief
from phalanx.finetune.data.markers import SampleMarkers, refuse_preferences
from phalanx.finetune.data.readers import ReadNotice, Rows
from phalanx.finetune.data.tokens import Encoder, Example, RenderedText
from phalanx.finetune.data.tools import read_tools

_BATCH_SAMPLES, _BATCH_CHARACTERS = 256, 1 << 17  # the tokenizer takes a batch on all cores
_TEXT_LENGTH = 8192  # by default, so that a book does not make each sequence as long as the model allows
_EXCLUDED = "dropped for being marked as not to train"


class FittedSample(NamedTuple):
    """A sample, fitted to the sequence length."""

    place: str
    pieces: list[Example]  # none if the sample is dropped
    fates: list[str]  # what the user is warned of


class ExampleReader:
    """Encodes samples in constant memory. `max_length` is the model's limit, unless `data` states a length."""

    def __init__(self, data: DataConfig, tokenizer: Any, max_length: int) -> None:
        self._data, self._tokenizer, self._length = data, tokenizer, max_length
        self._counts: Counter[tuple[str, str]] = Counter()
        self._firsts: dict[tuple[str, str], str] = {}
        self._unused: set[str] = set()
        self._longest = 0, ""  # its tokens and its place
        self.format, self.kept = "", 0

    def fit(self, rows: Rows) -> Iterator[FittedSample]:
        batch: list[tuple[str, RenderedText]] = []
        characters = 0
        for place, row in rows:
            if isinstance(row, ReadNotice):
                self._note(place, row.fate, row.noun)
                continue
            try:
                draft = self._draft(row, place)
            except DataError as error:
                raise DataError(escaped(f"{place}: {error}")) from None
            batch.append((place, draft))
            characters += len(draft.text)
            if len(batch) == _BATCH_SAMPLES or characters >= _BATCH_CHARACTERS:
                yield from self._fit_batch(batch)
                batch, characters = [], 0
        yield from self._fit_batch(batch)

    def require_something(self) -> None:
        """Raises the errors that only show after a split's last sample, such as having nothing to train on."""
        data = self._data
        if not self.format:
            raise DataError(f"{data.path}: {'it' if data.split == 'train' else data.split} holds no rows")
        if complaint := self._columns.absent():
            raise DataError(f"{data.path}: {complaint}")
        if complaint := self._markers.complaint():
            raise DataError(escaped(complaint))
        if not self.kept:
            raise DataError(f"{data.path}: there is nothing to learn from: {'; '.join(self._losses())}")

    def remarks(self, more: str) -> list[str]:
        summary = f"{self._data.path}: {counted(self.kept, 'sample')} of {self.format} data, {more}"
        if names := sorted(self._unused | (self._columns.unused() - self._markers.obeyed)):
            summary += f"; not used: {', '.join(map(brief, names))}"
        warnings = self._losses()
        if not self._encoder.has_template and self.format != "text":
            is_wrapped = self._encoder.format == "alpaca"
            how = "under '### Instruction:' and '### Response:'" if is_wrapped else "as they are"
            warnings += [
                f"{self._tokenizer.name_or_path} has no chat template, so prompts and answers are joined {how}"
            ]
        return [escaped(summary), *(escaped(f"warning: {warning}") for warning in warnings)]

    @property
    def longest_place(self) -> str:
        return escaped(self._longest[1].removeprefix(f"{self._data.path}, "))

    def _draft(self, row: dict[str, Any], place: str) -> RenderedText:
        data, named = self._data, with_normalized_names(row)
        if obeys_markers := "markers" not in data.ignore:
            refuse_preferences(named, set(map(normalize_name, data.columns.values())))
        if not self.format:
            self._columns = Columns(row, data.format, data.columns)
            self.format = self._columns.format
            if data.alpaca_prompt and self.format != "alpaca":
                raise DataError(f"data.alpaca_prompt is for alpaca data, and this is {self.format} data")
            if data.system is not None and self.format == "text":
                raise DataError("data.system is for prompts and conversations, and this is text data")
            format = "prompt_completion" if data.alpaca_prompt else self.format
            self._encoder = Encoder(self._tokenizer, format, data.train_on_prompt, "omissions" in data.ignore)
            self._markers = SampleMarkers(is_text=self.format == "text")
        cells = self._columns.read(row)
        if obeys_markers and self._markers.excludes(self._columns.free(named), place):
            return RenderedText("", [], remarks=(_EXCLUDED,))
        document = as_document(cells, self.format, data)
        draft = self._encoder.draft(document, read_tools(cells.get("tools")))
        turns = [] if isinstance(document, str) else document
        self._unused.update(*(turn.unused for turn in turns))
        if any(turn.role == "user" and not turn.content.strip() for turn in turns):
            return draft._replace(remarks=(*draft.remarks, "kept with an empty prompt"))
        return draft

    def _fit_batch(self, batch: list[tuple[str, RenderedText]]) -> Iterator[FittedSample]:
        examples = self._encoder.tokenize([draft for _, draft in batch]) if batch else iter(())
        for place, draft in batch:
            try:
                pieces, cut = self._fit(next(examples))
            except DataError as error:
                raise DataError(escaped(f"{place}: {error}")) from None
            if _EXCLUDED in draft.remarks:
                cut = _EXCLUDED
            if pieces and len(pieces[0]) > self._longest[0]:
                self._longest = len(pieces[0]), place
            fates = list(filter(None, [cut, *(draft.remarks if pieces else ())]))
            for fate in fates:
                self._note(place, fate)
            self.kept += bool(pieces)
            yield FittedSample(place, pieces, fates)

    def _fit(self, example: Example) -> tuple[list[Example], str | None]:
        """Returns what is left of an example, and what happened to it. Only an explicit max_length loses tokens."""
        length, wanted, is_text = self._length, self._data.max_length, self.format == "text"
        if not example.trained.any():
            return [], f"dropped for having no {'text to predict' if is_text else 'answer'}"
        if is_text and wanted is None:
            length = min(length, _TEXT_LENGTH)
        if len(example) <= length:
            return [example], None
        if is_text:  # pieces overlap by a token, so that each token is predicted once
            pieces = [example.piece(start, start + length) for start in range(0, len(example) - 1, length - 1)]
            at = f"data.max_length {length}" if isinstance(wanted, int) else f"{length} tokens"
            return pieces, f"split at {at}"
        if not isinstance(wanted, int):
            raise DataError(
                f"the sample has {len(example):,} tokens, and the model has only {length:,} positions; shorten it, "
                f"or set data.max_length={length} to cut such samples"
            )
        if not example.trained[:length].any():
            return [], f"dropped because the prompt alone fills data.max_length {length}"
        return [example.piece(0, length)], f"cut at data.max_length {length}"

    def _note(self, place: str, fate: str, noun: str = "sample") -> None:
        self._counts[noun, fate] += 1
        self._firsts.setdefault((noun, fate), place.removeprefix(f"{self._data.path}, "))

    def _losses(self) -> list[str]:
        return [
            f"{counted(count, noun)} {fate} (first: {escaped(self._firsts[noun, fate])})"
            for (noun, fate), count in self._counts.items()
        ]
