"""Turns the rows of the data's files into tokenized examples, and accounts for every sample that is cut or dropped."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from phalanx.errors import DataError, counted, escaped
from phalanx.finetune.data.columns import Columns, with_normalized_names
from phalanx.finetune.data.config import FORMATS, UNTEMPLATED_FORMATS, DataConfig, Format, normalize_name
from phalanx.finetune.data.conversations import NOTES
from phalanx.finetune.data.formats import Document, as_document
from phalanx.finetune.data.json_values import brief
from phalanx.finetune.data.limits import size_of
from phalanx.finetune.data.markers import SampleMarkers, refuse_preferences
from phalanx.finetune.data.messages import REASONING_FIELDS
from phalanx.finetune.data.pretokenized import read_documents
from phalanx.finetune.data.readers import ReadNotice, Rows
from phalanx.finetune.data.reasoning import has_reasoning
from phalanx.finetune.data.template import VARIABLES, read_variables
from phalanx.finetune.data.tokens import Encoder, Example, RenderedText
from phalanx.finetune.data.tools import read_tools
from phalanx.finetune.data.workers import map_in_order

_BATCH_SAMPLES, _BATCH_CHARACTERS = 256, 1 << 17  # that a worker takes at once
_TEXT_LENGTH = 8192  # by default, so that a book does not make each sequence as long as the model allows
_EXCLUDED = "dropped for being marked as not to train"
_NO_ANSWER = "dropped for having no answer"
_PROMPT_FILLS = "dropped because the prompt alone fills"
Cells = dict[str, Any]  # a row's columns, under Phalanx's names
Pending = tuple[str, Cells | ReadNotice | None]  # a place, and what `read` made of its row


class Draft(NamedTuple):
    """A sample as text."""

    texts: list[RenderedText]
    remarks: tuple[str, ...] = ()  # warnings beside those of the texts, in words that follow "3 samples"
    unused: frozenset[str] = frozenset()  # the fields of its messages that were not read
    has_reasoning: bool = False


class FittedSample(NamedTuple):
    """A sample, fitted to the sequence length."""

    place: str
    pieces: list[Example]  # none if the sample is dropped; they stay on one side of the validation split
    fates: list[str]  # what the user is warned of


class ExampleReader:
    """Encodes samples in constant memory. `max_length` is the model's limit, unless `data` states a length.

    A task's own reader overrides the steps that a sample goes through: `read`, `draft` and `assemble`. Each may raise
    `DataError`, to which the sample's place is added. `read` sees all rows in order. The other two may run in a forked
    worker, so what they change in the reader is lost, and the cells must be picklable.
    """

    formats: Mapping[str, Format] = FORMATS
    reads_preferences = False  # otherwise their columns are refused
    document_names: tuple[str, ...] = ()  # for the preview, if an example has several documents

    def __init__(self, data: DataConfig, tokenizer: Any, max_length: int) -> None:
        self.data, self.tokenizer, self.max_length = data, tokenizer, max_length
        self._counts: Counter[tuple[str, str]] = Counter()
        self._firsts: dict[tuple[str, str], str] = {}
        self._unused: set[str] = set()
        self.longest, self.longest_place = 0, ""  # of the documents
        self.format, self.kept = "", 0
        self.has_reasoning = False  # in any sample that is kept

    # The steps

    def read(self, row: dict[str, Any], place: str) -> Cells | None:
        """Returns the cells that the format reads, or None if a marker excludes the sample."""
        data, named = self.data, with_normalized_names(row)
        obeys_markers = "markers" not in data.ignore
        if obeys_markers and not self.reads_preferences:
            refuse_preferences(named, set(map(normalize_name, data.columns.values())))
        if not self.format:
            self._begin(row)
        cells = self._columns.read(row)
        if obeys_markers and self._markers.excludes(self._columns.free(named), place):
            return None
        if obeys_markers and self.encoder.has_template and self.format not in UNTEMPLATED_FORMATS:
            cells[VARIABLES] = read_variables(self._columns.take(named, VARIABLES))
        return {"documents": read_documents(cells, self._vocabulary)} if self.format == "input_ids" else cells

    def draft(self, cells: Cells) -> Draft:
        if self.format == "input_ids":
            return Draft([])
        return self.draft_document(as_document(cells, self.format, self.data), cells)

    def draft_document(self, document: Document, cells: Cells) -> Draft:
        texts = self.encoder.with_variables(cells.get(VARIABLES)).drafts(document, read_tools(cells.get("tools")))
        turns = [] if isinstance(document, str) else document
        is_empty = any(turn.role == "user" and not turn.content.strip() for turn in turns)
        remarks = ("kept with an empty prompt",) if is_empty else ()
        unused = frozenset[str]().union(*(turn.unused for turn in turns))
        return Draft(texts, remarks, unused, any(map(has_reasoning, turns)))

    def assemble(self, examples: list[Example], cells: Cells) -> tuple[list[Example], list[str]]:
        """Returns what is stored of a sample, and what happened to it. `examples` are the tokens of its texts."""
        fitted = [self.fit_to_length(example) for example in cells.get("documents", examples)]
        pieces = [piece for some, _ in fitted for piece in some]
        fates = [fate for _, fate in fitted if fate]
        if pieces:  # a sample that loses one of its sequences is cut, not dropped
            cut = f"cut at data.max_length {self.max_length}"
            fates = [cut if fate.startswith(_PROMPT_FILLS) else fate for fate in fates if fate != _NO_ANSWER]
        return pieces, list(dict.fromkeys(fates))

    def fit_to_length(self, example: Example, *, may_split: bool = True) -> tuple[list[Example], str | None]:
        """Returns what is left of an example, and what happened to it. Only an explicit max_length loses tokens."""
        length, wanted = self.max_length, self.data.max_length
        is_text = self.format == "text" or (self.format == "input_ids" and bool(example.trained[1:].all()))
        is_text &= may_split
        if not example.trained.any():
            return [], "dropped for having no text to predict" if self.format == "text" else _NO_ANSWER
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
            return [], f"{_PROMPT_FILLS} data.max_length {length}"
        return [self.cut(example, length)], f"cut at data.max_length {length}"

    def cut(self, example: Example, length: int) -> Example:
        return example.piece(0, length)

    def build_encoder(self) -> Encoder:
        """Is called once the first row has shown the format."""
        format = "prompt_completion" if self.data.alpaca_prompt else self.format
        return Encoder.of_data(self.tokenizer, format, self.data)

    def cache_key(self) -> Any:
        """Returns, as a JSON value, whatever the examples depend on beside the data's files, `data`, the tokenizer
        and Phalanx's code. None means that they must not be cached."""
        return []

    def size_of(self, cells: Any) -> int:
        """Estimates, in characters, the memory and the work of what `read` has returned."""
        return size_of(cells)

    def is_current(self, examples: Iterable[Example]) -> bool:
        """Returns whether these cached examples, which have attachments, still agree with the files that they name."""
        return True

    # The samples of a split, and the account of them

    def fit(self, rows: Rows, workers: int = 1) -> Iterator[FittedSample]:
        """Yields the samples in their order, however many processes encode them."""
        for batch, encoded in map_in_order(self._encode, self._batches(rows), workers):
            for (place, cells), (pieces, fates, draft) in zip(batch, encoded, strict=True):
                if isinstance(cells, ReadNotice):
                    self._note(place, cells.fate, cells.noun)
                    continue
                lengths = (len(document) for piece in pieces for document in piece.documents)
                if (longest := max(lengths, default=0)) > self.longest:
                    self.longest, self.longest_place = longest, place
                for fate in fates:
                    self._note(place, fate)
                self._unused |= draft.unused
                self.has_reasoning |= bool(pieces) and draft.has_reasoning
                self.kept += bool(pieces)
                yield FittedSample(place, pieces, fates)

    def require_something(self) -> None:
        """Raises the errors that only show after a split's last sample, such as having nothing to train on."""
        data = self.data
        if not self.format:
            raise DataError(f"{data.name}: {'it' if data.split == 'train' else data.split} holds no rows")
        if complaint := self._columns.absent():
            raise DataError(f"{data.name}: {complaint}")
        if complaint := self._markers.complaint():
            raise DataError(escaped(complaint))
        if not self.kept:
            raise DataError(f"{data.name}: there is nothing to learn from: {'; '.join(self._losses())}")

    def remarks(self, more: str) -> list[str]:
        summary = f"{self.data.name}: {counted(self.kept, 'sample')} of {self.format} data, {more}"
        if names := sorted(self._unused | (self._columns.unused() - self._markers.obeyed)):
            summary += f"; not used: {', '.join(map(brief, names))}"
        warnings = self._losses()
        if not self.encoder.has_template and self.format not in UNTEMPLATED_FORMATS:
            is_wrapped = self.encoder.format == "alpaca"
            how = "under '### Instruction:' and '### Response:'" if is_wrapped else "as they are"
            warnings += [f"{self.tokenizer.name_or_path} has no chat template, so prompts and answers are joined {how}"]
        for name in sorted(set(REASONING_FIELDS).intersection(names)) if self.formats[self.format].if_mapped else ():
            warnings += [f"the column '{name}' is not trained; if it is reasoning, set data.columns.reasoning={name}"]
        return [escaped(line) for line in (summary, *self._losses(notes=True), *(f"warning: {w}" for w in warnings))]

    def _begin(self, row: dict[str, Any]) -> None:
        data = self.data
        self._columns = Columns(row, data.format, data.columns, self.formats)
        self.format = self._columns.format
        if data.alpaca_prompt and self.format not in ("alpaca", "preference"):
            raise DataError(f"data.alpaca_prompt is for alpaca data, and this is {self.format} data")
        if data.system is not None and self.format in UNTEMPLATED_FORMATS:
            raise DataError(f"data.system is for prompts and conversations, and this is {self.format} data")
        self.encoder = self.build_encoder()
        self._markers = SampleMarkers(is_text=self.format == "text")
        self._vocabulary = max(self.tokenizer.get_vocab().values()) + 1 if self.format == "input_ids" else 0

    def _batches(self, rows: Rows) -> Iterator[tuple[list[Pending], int]]:
        """Yields batches of rows with their sizes. A fault is raised after the rows before it, which may have one."""
        batch: list[Pending] = []
        size = 0
        try:
            for place, row in rows:
                with _at(place):
                    cells = row if isinstance(row, ReadNotice) else self.read(row, place)
                batch.append((place, cells))
                size += self.size_of(cells)
                if len(batch) == _BATCH_SAMPLES or size >= _BATCH_CHARACTERS:
                    yield batch, size
                    batch, size = [], 0
        except DataError:
            yield batch, size
            raise
        yield batch, size

    def _encode(self, batch: list[Pending]) -> list[tuple[list[Example], list[str], Draft]]:
        """Returns the pieces and fates of each sample, and its draft without the texts."""
        drafts = []
        for place, cells in batch:
            with _at(place):
                drafts.append(Draft([]) if cells is None or isinstance(cells, ReadNotice) else self.draft(cells))
        texts = [text for draft in drafts for text in draft.texts]
        examples = self.encoder.tokenize(texts) if texts else iter(())
        encoded = []
        for (place, cells), draft in zip(batch, drafts, strict=True):
            pieces: list[Example] = []
            fates = [_EXCLUDED]
            if cells is not None and not isinstance(cells, ReadNotice):
                with _at(place):
                    pieces, fates = self.assemble(list(islice(examples, len(draft.texts))), cells)
            remarks = [*(remark for text in draft.texts for remark in text.remarks), *draft.remarks]
            if pieces or not draft.texts:  # without a text, the remarks say why the sample is dropped
                fates += remarks
            encoded.append((pieces, list(dict.fromkeys(fates)), draft._replace(texts=[])))
        return encoded

    def _note(self, place: str, fate: str, noun: str = "sample") -> None:
        self._counts[noun, fate] += 1
        self._firsts.setdefault((noun, fate), place.removeprefix(f"{self.data.name}, "))

    def _losses(self, *, notes: bool = False) -> list[str]:
        """Returns the lines that warn of a loss, or with `notes` those that only inform."""
        return [
            f"{counted(count, noun)} {fate} (first: {escaped(self._firsts[noun, fate])})"
            for (noun, fate), count in self._counts.items()
            if (fate in NOTES) == notes
        ]


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(escaped(f"{place}: {error}")) from None
