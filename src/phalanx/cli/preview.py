"""`phalanx train --preview`: shows a few samples as training sees them. It reads no weights, and writes nothing."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import typer

from phalanx.errors import DataError, escaped
from phalanx.finetune.config import JobConfig

if TYPE_CHECKING:
    from phalanx.finetune.data.examples import Fitted
    from phalanx.finetune.data.tokens import Example

SHOWN = 3  # and the first sample of each kind that gets a warning
MOST_ROWS, MOST_TOKENS = 2000, 1_000_000  # that are read


def show_preview(job: JobConfig) -> None:
    from phalanx.cli.library_logs import silence_libraries
    from phalanx.cli.startup import require_data

    require_data(job.data)
    silence_libraries()
    try:
        for line, is_trained in _lines(job):
            typer.secho(escaped(line), fg="green" if is_trained else None)
    except DataError as error:
        raise DataError(escaped(str(error))) from None


def _lines(job: JobConfig) -> Iterator[tuple[str, bool]]:
    """Yields each line of the preview, with whether it shows trained tokens."""
    from phalanx.finetune.data.corpus import held_out
    from phalanx.finetune.data.examples import ExampleReader, counted
    from phalanx.finetune.data.hub_data import load_hub_data, names_hub_data
    from phalanx.finetune.data.rows import read_rows
    from phalanx.finetune.model.pretrained import open_source

    data, source = job.data, open_source(job.model, may_download=True)
    reading = ExampleReader(data, source.tokenizer, source.max_length(data.max_length or "longest"))
    rows = tokens = trained = 0
    totals: list[int] = []
    explained: set[str] = set()

    def fitted() -> Iterator["Fitted"]:
        for split in data.splits:
            hub_data = load_hub_data(data, split, may_download=True) if names_hub_data(data.path) else None
            yield from reading.fit(read_rows(data, split, hub_data))
            reading.require_something()
            totals.append(reading.kept)

    for rows, row in enumerate(fitted(), 1):
        if (row.pieces and reading.kept <= SHOWN) or not explained.issuperset(row.fates):
            explained.update(row.fates)
            yield from _shown(row, source.tokenizer)
        tokens += sum(map(len, row.pieces))
        trained += sum(int(piece.trained.sum()) for piece in row.pieces)
        if rows >= MOST_ROWS or tokens >= MOST_TOKENS:
            extent = f"in the first {counted(rows, 'row')}; the preview reads no further"
            break
    else:
        extent = f"{held_out(data, totals, job.seed).sum():,} for validation"
    summary, *warnings = reading.remarks(extent)
    yield from ((line, False) for line in [summary, f"{counted(tokens, 'token')}, {trained:,} trained", *warnings])


def _shown(row: "Fitted", tokenizer: Any) -> Iterator[tuple[str, bool]]:
    if not row.pieces:
        yield from [(f"{row.place}: {'; '.join(row.fates)}", False), ("", False)]
    for number, piece in enumerate(row.pieces[:2], 1):
        part = f", part {number} of {len(row.pieces):,}" if len(row.pieces) > 1 else ""
        yield (
            "; ".join([f"{row.place}{part}: {len(piece):,} tokens, {piece.trained.sum():,} trained", *row.fates]),
            False,
        )
        for text, is_trained in _runs(piece, tokenizer):
            for line in re.findall(r"[^\n]*\n|[^\n]+", text):
                yield f"{'trained >' if is_trained else 'context |'} {line}", is_trained
        yield "", False


def _runs(example: "Example", tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """Yields the text of each run of trained or untrained tokens.

    A run is decoded after the one before it, since a tokenizer may drop the space that a text begins with.
    """
    from phalanx.finetune.data.answers import shared_start

    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    context = start = 0
    for is_trained, run in itertools.groupby(example.trained.tolist()):
        stop = start + len(list(run))
        text = decode(example.ids[context:stop])
        yield text[shared_start(decode(example.ids[context:start]), text) :], is_trained
        context, start = start, stop
