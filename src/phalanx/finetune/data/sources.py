"""Opens the rows of a job's data, wherever they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phalanx.finetune.data.config import DataConfig, split_name
from phalanx.finetune.data.hub_data import load_hub_data, names_hub_data
from phalanx.finetune.data.readers import ReadNotice, Rows
from phalanx.finetune.data.rows import files_of_split, read_rows, read_validation_rows, validation_files


@dataclass(frozen=True)
class Source:
    """Rows that one reader encodes. They can be read once."""

    data: DataConfig  # with this source's own keys
    splits: list[Rows]  # the rows to train on, and then any that are named for validation
    list_files: Callable[[], list[str]]  # returns all that the rows come from
    share: float | None = None  # of a mix's tokens, if its sources have weights
    is_validation: bool = False  # whether it is a mix's validation file


def open_sources(data: DataConfig, load: Callable[[DataConfig, str], Any]) -> list[Source]:
    """Returns the data's one source, or those of a mix and then its validation file. `load` opens a hub split."""
    if not data.sources:
        return [_open(data, load, with_validation_file=True)]
    heaviest = max(source.weight or 0 for source in data.sources)
    weights = [source.weight and source.weight / heaviest for source in data.sources]  # so that the sum is finite
    total = sum(filter(None, weights))
    sources = [
        _open(own, load, share=weight and weight / total) for own, weight in zip(data.each_source, weights, strict=True)
    ]
    if data.validation_file:
        own = data.model_copy(update={"path": data.validation_file, "sources": None, "split": "train"})
        sources.append(Source(own, [read_validation_rows(own)], lambda: validation_files(own), is_validation=True))
    return sources


def first_row(data: DataConfig, may_download: bool = True) -> dict[str, Any]:
    """Returns the first row to train on, as the file has it, or an empty one if there is none."""
    data = data.each_source[0]
    hub_data = load_hub_data(data, data.split, may_download) if names_hub_data(data.name) else None
    split = split_name(data.split)  # a slice may need all rows to be counted
    return next((row for _, row in read_rows(data, split, hub_data) if not isinstance(row, ReadNotice)), {})


def _open(
    data: DataConfig,
    load: Callable[[DataConfig, str], Any],
    *,
    share: float | None = None,
    with_validation_file: bool = False,
) -> Source:
    loaded = {split: load(data, split) for split in data.splits} if names_hub_data(data.name) else {}
    splits = [read_rows(data, split, loaded.get(split)) for split in data.splits]
    if with_validation_file and data.validation_file:
        splits.append(read_validation_rows(data))

    def list_files() -> list[str]:
        if loaded:
            files = [file["filename"] for split in loaded.values() for file in split.cache_files]
        else:
            files = [name for split in data.splits for name in files_of_split(data, split)[0]]
        return files + validation_files(data)

    return Source(data, splits, list_files, share)
