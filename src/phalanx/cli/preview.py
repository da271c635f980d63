"""`phalanx train --preview`: shows a few samples as training sees them. It reads no weights, and writes nothing."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import typer

from phalanx.errors import DataError, counted, escaped
from phalanx.finetune.config import JobConfig

if TYPE_CHECKING:
    from phalanx.finetune.data.examples import ExampleReader, FittedSample
    from phalanx.finetune.data.sources import Source
    from phalanx.finetune.data.tokens import Example

SHOWN = 3  # and the first sample of each kind that gets a warning
MOST_SAMPLES, MOST_TOKENS = 2000, 1_000_000  # that are read
_REPEATED = re.compile(r"(<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\])\1{2,}")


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
    from phalanx.finetune.data.hub_data import load_hub_data
    from phalanx.finetune.data.sources import open_sources
    from phalanx.finetune.model.opening import open_model
    from phalanx.finetune.tasks.registry import task_for
    from phalanx.finetune.vision.sources import reading_images

    data, task = job.data, task_for(job, may_download=True)
    model = open_model(job, may_download=True, task=task)
    task, length = reading_images(model, job).task, model.max_length(data.max_length or "longest")
    for number, source in enumerate(open_sources(data, partial(load_hub_data, may_download=True))):
        if number:
            yield "", False
        yield from _lines_of_source(source, task.build_reader(source.data, model.tokenizer, length), job)


def _lines_of_source(source: "Source", reader: "ExampleReader", job: JobConfig) -> Iterator[tuple[str, bool]]:
    from phalanx.finetune.data.corpus import held_out

    samples = tokens = trained = 0
    totals: list[int] = []
    explained: set[str] = set()

    def fitted() -> Iterator["FittedSample"]:
        for rows in source.splits:
            yield from reader.fit(rows)
            reader.require_something()
            totals.append(reader.kept)

    for samples, sample in enumerate(fitted(), 1):
        if (sample.pieces and reader.kept <= SHOWN) or not explained.issuperset(sample.fates):
            explained.update(sample.fates)
            yield from _shown(sample, reader)
        tokens += sum(map(len, sample.pieces))
        trained += sum(int(piece.trained.sum()) for piece in sample.pieces)
        if samples >= MOST_SAMPLES or tokens >= MOST_TOKENS:
            extent = f"in the first {counted(samples, 'sample')}; the preview reads no further"
            break
    else:
        extent = (
            _share(source) if job.data.sources else f"{held_out(job.data, totals, job.seed).sum():,} for validation"
        )
    summary, *warnings = reader.remarks(extent)
    yield from ((line, False) for line in [summary, f"{counted(tokens, 'token')}, {trained:,} trained", *warnings])


def _share(source: "Source") -> str:
    if source.is_validation:
        return "all for validation"
    return f"for {source.share:.1%} of the mix's tokens" if source.share else "each trained once in an epoch"


def _shown(sample: "FittedSample", reader: "ExampleReader") -> Iterator[tuple[str, bool]]:
    if not sample.pieces:
        yield from [(f"{sample.place}: {'; '.join(sample.fates)}", False), ("", False)]
    for number, piece in enumerate(sample.pieces[:2], 1):
        part = f", part {number} of {len(sample.pieces):,}" if len(sample.pieces) > 1 else ""
        yield (
            "; ".join([f"{sample.place}{part}: {len(piece):,} tokens, {piece.trained.sum():,} trained", *sample.fates]),
            False,
        )
        for document, name in itertools.zip_longest(piece.documents, reader.document_names):
            if name:
                yield f"{name}: {len(document):,} tokens, {document.trained.sum():,} trained", False
            for text, is_trained in _runs(document, reader.tokenizer):
                for line in re.findall(r"[^\n]*\n|[^\n]+", _counting_repeats(text) if piece.attachment else text):
                    yield f"{'trained >' if is_trained else 'context |'} {line}", is_trained
        yield "", False


def _counting_repeats(text: str) -> str:
    """Writes a run of an image's tokens as one of them and their number."""
    return _REPEATED.sub(lambda run: f"{run[1]} ({len(run[0]) // len(run[1]):,} times)", text)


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
