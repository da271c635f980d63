"""Reads a split of a job's files or hub data set as rows, each with the place that a message about it should name."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from phalanx.errors import DataError, first_line
from phalanx.finetune.data import limits
from phalanx.finetune.data.config import FORMATS, PAIR_FORMATS, SPLIT, DataConfig, normalize_name, split_name
from phalanx.finetune.data.json_values import brief
from phalanx.finetune.data.limits import FileFormatError
from phalanx.finetune.data.readers import COMPRESSIONS, SUFFIXES, ReadNotice, Rows, from_arrow, read_file, type_of
from phalanx.record import recorder

_HELD_OUT = "test|testing|validation|valid|val|dev|eval|evaluation"
_NO_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|.*\.md", re.I)
_IMAGE = re.compile(r".*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|ppm)", re.I)  # which the rows may name


class Place(str):
    """Where a row is, as messages name it."""

    file: Path | None = None  # which holds the row, unless it is from the hub


def read_rows(data: DataConfig, split: str, hub_data: Iterable[Any] | None = None) -> Rows:
    """Yields ("train.jsonl, line 3", row). Blank rows are passed over. `hub_data` is that split already."""
    if hub_data is not None:
        yield from _checked(data.name, _hub_rows(hub_data))
        return
    if data.subset:
        raise DataError(f"{data.name}: data.subset chooses a part of a hub data set, and this is not one")
    if data.revision:
        raise DataError(f"{data.name}: data.revision chooses a version of a hub data set, and this is not one")
    bounds = SPLIT.fullmatch(split).group("start", "stop")  # type: ignore[union-attr]
    rows = partial(_rows_of_split, data, split)
    needs_count = any("%" in bound or "-" in bound for bound in filter(None, bounds))
    count = sum(not isinstance(row, ReadNotice) for _, row in rows()) if needs_count else 0
    start, stop = (None if bound is None else _row_number(bound, count) for bound in bounds)
    number = 0
    for place, row in rows():
        if stop is not None and number >= stop:
            return
        if number >= (start or 0):
            yield place, row
        number += not isinstance(row, ReadNotice)


def _row_number(bound: str, count: int) -> int:
    """Resolves a bound of a split's slice. Percentages round as they do in `datasets`."""
    number = round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)
    return max(number + count, 0) if number < 0 else number


def read_validation_rows(data: DataConfig) -> Rows:
    yield from _rows_of_files(data, validation_files(data))


def files_of_split(data: DataConfig, split: str) -> tuple[list[str], list[str]]:
    """Returns the sorted files of a split, and those that are left out for being in none of the job's splits."""
    held_out = set(map(_real, validation_files(data)))
    files, unread = _files(data.name, split_name(split), list(map(split_name, data.splits)), held_out)
    return files, [name for name in unread if _real(name) not in held_out]


def validation_files(data: DataConfig) -> list[str]:
    return _files(data.validation_file, None, [], set())[0] if data.validation_file else []


def _rows_of_split(data: DataConfig, split: str) -> Rows:
    files, unread = files_of_split(data, split)
    for name in unread if split_name(split) == "train" else ():
        yield name, ReadNotice("file", "left out for being named as another split than train")
    yield from _rows_of_files(data, files)


def _rows_of_files(data: DataConfig, files: list[str]) -> Rows:
    def score_header(cells: list[str]) -> int:
        names = set(map(normalize_name, cells))
        names |= {ours for ours, theirs in data.columns.items() if normalize_name(theirs) in names}
        formats = (*FORMATS.values(), *PAIR_FORMATS.values())
        return max((len(each.required) for each in formats if names.issuperset(each.required)), default=0)

    for name in files:
        file = Path(os.path.expanduser(name))
        yield from _checked(name, read_file(file, score_header, data.sample_by), file)


def _real(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


def _files(source: str, split: str | None, splits: list[str], held_out: set[str]) -> tuple[list[str], list[str]]:
    try:
        found, unread = _files_by_split(source, split, splits)
        files = [name for name, is_in in found.items() if is_in]
        is_folder = os.path.isdir(os.path.expanduser(source))
        if not files:
            rule = "no file in it is named so" if is_folder else "a file's only split is train"
            if type_of(Path(split or "")) in SUFFIXES:
                rule += "; to validate on a file, set data.validation_file"
            cause = f"there is no split '{split}': {rule}" if found else "it holds no data files"
            raise DataError(f"{source}: {cause}")
        if held_out and not (files := [name for name in files if _real(name) not in held_out]):
            raise DataError(f"{source}: data.validation_file names the same files, which leaves none to train on")
        _require_distinct_and_readable(source, files, in_folder=is_folder)
    except OSError as error:
        raise DataError(f"{source}: {error.strerror}") from None
    return files, unread


def _files_by_split(source: str, split: str | None, splits: list[str]) -> tuple[dict[str, bool], list[str]]:
    """Returns whether each file is in `split`, and the files of none of the job's `splits`.

    A single file is all train. A split of None has every file.
    """
    path, unread = Path(os.path.expanduser(source)), []
    if path.is_dir():
        names = sorted(
            name for name in _walk(path) if not (_NO_DATA.fullmatch(Path(name).name) or _IMAGE.fullmatch(name))
        )
        if split is None:
            return {os.path.join(source, name): True for name in names}, []
        others = [re.escape(each) for each in splits if each != "train"]
        words = [_HELD_OUT, *others] if split == "train" else [re.escape(split)]
        found = {os.path.join(source, name): _has_word(name, words) != (split == "train") for name in names}
        unread = [os.path.join(source, n) for n in names if _has_word(n, [_HELD_OUT]) and not _has_word(n, others)]
    elif path.exists():
        found = {source: split in ("train", None)}
        if type_of(path) in SUFFIXES and path.is_file() and not path.stat().st_size:
            raise DataError(f"{source}: the file is empty")
    else:
        matches = sorted(glob.glob(os.path.expanduser(source), recursive=True))
        found = dict.fromkeys(itertools.filterfalse(os.path.isdir, matches), split in ("train", None))
        if not found:
            raise DataError(f"{source}: no such file" + ("" if path.is_absolute() else f" in {Path.cwd()}"))
    return found, unread


def _require_distinct_and_readable(source: str, files: list[str], *, in_folder: bool) -> None:
    seen: dict[Path, str] = {}
    for name in files:
        real = Path(name).expanduser().resolve()
        unpacked = real.with_suffix("") if real.suffix.lower() in COMPRESSIONS else real
        if (earlier := seen.setdefault(unpacked, name)) != name:
            raise DataError(f"{source}: {earlier} and {name} would give the same rows twice; choose with a pattern")
        if type_of(Path(name)) not in SUFFIXES:
            advice = f"; to leave it out, use a pattern such as {source}/*.jsonl" if in_folder else ""
            raise DataError(
                f"{name}: the name should end in one of {', '.join(SUFFIXES)}, with {', '.join(COMPRESSIONS)} after it "
                f"if it is compressed{advice}"
            )
        if in_folder and type_of(Path(name)) != (first := type_of(Path(files[0]))):  # often the same rows twice
            raise DataError(
                f"{source}: {files[0]} and {name} are of different types; choose with a pattern such as "
                + os.path.join(source, f"*{first}")
            )


def _has_word(name: str, words: list[str]) -> bool:
    return any(re.search(rf"(?<![a-z])({word})(?![a-z])", name, re.IGNORECASE) for word in words)


def _walk(folder: Path) -> Iterator[str]:
    """Yields the files that are not hidden. Unlike a glob, it raises for a folder that may not be read."""
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from (f"{path.name}/{name}" for name in _walk(path)) if path.is_dir() else [path.name]


def _checked(source: str, rows: Rows, file: Path | None = None) -> Rows:
    blanks = 0
    try:
        for place, row in rows:
            recorder.progress()
            try:
                limits.require_within_limits(row)
            except DataError as error:
                raise FileFormatError(f"{place}: {error}") from None
            if not isinstance(row, dict):
                raise DataError(f"{source}, {place}: a row should hold keys and values, not {brief(row)}")
            is_blank = all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values())
            if isinstance(row, ReadNotice) or not is_blank:
                blanks = 0
                place = Place(f"{source}, {place}")
                place.file = file
                yield place, row
            elif (blanks := blanks + 1) > limits.MAX_BLANKS:
                raise FileFormatError(f"{place}: {limits.TOO_BLANK}")
    except FileFormatError as fault:
        raise DataError(f"{source}, {fault}") from None
    except RecursionError:
        raise DataError(f"{source}: {limits.TOO_DEEP}") from None
    except OSError as error:
        raise DataError(f"{source}: {error.strerror or first_line(error)}") from None


def _hub_rows(data: Iterable[Any]) -> Rows:
    number = 0
    try:
        for row in from_arrow(data):
            number += 1
            yield row
    except Exception as error:  # each column type has a decoder, with errors of its own
        raise FileFormatError(f"row {number + 1}: cannot be read ({first_line(error)})") from None
