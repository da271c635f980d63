"""Reads each type of data file a row at a time, so that none is ever whole in memory."""

import csv
import io
import itertools
import json
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from phalanx.finetune.data import limits, plain_text
from phalanx.finetune.data.config import normalize_name
from phalanx.finetune.data.json_values import CHUNK, JsonStream, brief, fields_of, parse_json
from phalanx.finetune.data.limits import FileFormatError, bounded_lines

Rows = Iterator[tuple[str, Any]]
HeaderScore = Callable[[list[str]], int]  # how many of a format's columns these cells name, if they name all it needs

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
_TITLE_LINES = 20
_TITLE_CHARACTERS = 1 << 16  # of each line that may be the header
_PARQUET_ROWS = 32  # that are decoded at once
_FENCES = ("```", "~~~")


class ReadNotice(dict[str, Any]):
    """Takes a row's place, to report a line or a file that is left out or read in another way."""

    def __init__(self, noun: str, fate: str) -> None:
        self.noun, self.fate = noun, fate


def type_of(path: Path) -> str:
    """Returns a file's suffix, before that of a compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_file(path: Path, score_header: HeaderScore, sample_by: str) -> Rows:
    if (kind := type_of(path)) in (".parquet", ".arrow"):
        yield from from_arrow(_arrow_rows(path, kind))
        return
    try:
        with _open(path) as file:
            if kind in (".csv", ".tsv"):
                yield from _table(bounded_lines(file), "\t,;|" if kind == ".tsv" else ",\t;|", score_header)
            elif kind == ".txt":
                yield from _text(bounded_lines(file), sample_by)
            elif kind == ".json":
                yield from _json(file)
            else:
                yield from _json_lines(bounded_lines(file))
    except UnicodeDecodeError:
        raise FileFormatError(
            f"line {_undecodable_line(path)}: this is not UTF-8 text; save the file as UTF-8"
        ) from None
    except (lzma.LZMAError, EOFError) as error:
        raise OSError(error) from None


def from_arrow(rows: Iterable[Any]) -> Rows:
    """Numbers Arrow's rows, and drops the null fields that it adds to give a column's objects one schema."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(item) for key, item in value.items() if item is not None}
        return list(map(pruned, value)) if isinstance(value, list) else value

    for number, row in enumerate(rows, 1):
        row.update({name: pruned(cell) for name, cell in row.items()})
        yield f"row {number}", row


def _open(path: Path, errors: str = "strict") -> TextIO:
    import pyarrow

    if (compression := COMPRESSIONS.get(path.suffix.lower())) in (None, "xz"):
        raw: Any = lzma.open(path) if compression else path.open("rb")  # noqa: SIM115
    else:
        raw = pyarrow.input_stream(path, compression)
    return io.TextIOWrapper(raw, encoding="utf-8-sig", errors=errors)


def _undecodable_line(path: Path) -> int:
    line = 1
    with _open(path, "surrogateescape") as file:
        while text := file.read(CHUNK):
            if found := re.search("[\udc80-\udcff]", text):
                return line + text.count("\n", 0, found.start())
            line += text.count("\n")
    return line


def _text(lines: Iterator[str], unit: str) -> Rows:
    if unit == "auto":
        unit, lines = plain_text.choose_unit(lines)
        if unit == "paragraph":
            yield "line 1", ReadNotice("file", "read by paragraph, because its lines are wrapped; see data.sample_by")
    for number, text in plain_text.samples(lines, unit):
        yield f"line {number}", {"text": text}


def _json_lines(lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"line {number}", parse_json(line.rstrip())
        except json.JSONDecodeError as error:
            hint = "; a file that holds one list should end in .json" if line.strip() == "[" else ""
            raise FileFormatError(f"line {number}: not valid JSON ({error.msg}: column {error.colno}){hint}") from None
        except RecursionError:
            raise FileFormatError(f"line {number}: {limits.TOO_DEEP}") from None


def _json(file: TextIO) -> Rows:
    """Reads one list, or objects one after another: datasets and pandas write JSON lines under this suffix."""
    stream = JsonStream(file)
    if not stream.takes("["):
        while stream.peek():
            yield f"line {stream.line}", stream.value()
        return
    for number in itertools.count(1):
        if number == 1 and stream.takes("]"):
            break
        if stream.peek() == "]":
            raise FileFormatError(f"line {stream.line}: not valid JSON (remove the comma after the last row)")
        yield f"row {number} (line {stream.line})", stream.value()
        if stream.takes("]"):
            break
        if not stream.takes(","):
            raise FileFormatError(f"line {stream.line}: not valid JSON (a comma or ']' should follow row {number})")
    if stream.peek():
        raise FileFormatError(f"line {stream.line}: not valid JSON (there is more after the end of the list)")


def _table(file: Iterator[str], separators: str, score_header: HeaderScore) -> Rows:
    def dialect(line: str) -> dict[str, Any]:
        """Finds the separator, and any space after it, in a header. Rows of prose would mislead `csv.Sniffer`."""
        separator = max(separators, key=line.count)
        return {"delimiter": separator, "skipinitialspace": f"{separator} " in line}

    characters = 0

    def measured(lines: Iterator[str]) -> Iterator[str]:
        """Limits a row's size, since a quote that is never closed would make one row of the rest of the file."""
        nonlocal characters
        for line in lines:
            if (characters := characters + len(line)) > limits.MAX_CHARACTERS + 1:
                raise FileFormatError(f"{place}: {limits.TOO_LARGE}, or close its quotes")
            yield line

    csv.field_size_limit(2**31 - 1)
    top = []
    for line in itertools.islice(file, _TITLE_LINES):
        top.append(line)
        if (characters := characters + len(line)) > limits.MAX_CHARACTERS:
            break
    starts = (line[:_TITLE_CHARACTERS] for line in top)
    above = _find_header([next(csv.reader([line], **dialect(line))) for line in starts], score_header)
    for number, line in enumerate(top[:above], 1):
        if line.strip(f' \n"{separators}'):
            yield f"line {number}", ReadNotice("line", "above the header left out")
    is_fenced = sum(line.lstrip().startswith(_FENCES) for line in top[:above]) % 2
    lines, first = itertools.tee(itertools.chain(top[above:], file))
    reader = csv.reader(measured(lines), **dialect(next(filter(str.strip, first), "")), strict=True)
    del first  # or it would keep every line
    header: list[str] = []
    names: list[str] = []
    for number in itertools.count(above + 1):
        start, characters = above + reader.line_num + 1, 0
        place = f"row {number}" if start == number else f"row {number} (line {start})"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise FileFormatError(f"{place}: a quote is out of place ({error})") from None
        if cells is None:
            return
        if not "".join(cells).strip():
            yield place, {}
            continue
        if is_fenced and len(cells) == 1 and cells[0].strip() in _FENCES:
            raise FileFormatError(f"{place}: this closes a Markdown code block; keep only the table that is inside it")
        if header and _as_names(cells) == names:
            yield place, ReadNotice("row", "left out for repeating the header")
        elif not header:
            header, names = cells, _as_names(cells)
            if twice := [name for name, times in Counter(header).items() if name and times > 1]:
                raise FileFormatError(f"{place}: two columns are named {brief(twice[0])}")
        elif len(cells) != len(header):
            raise FileFormatError(
                f"{place}: {len(cells)} cells under a header of {len(header)}, {brief(header)}; "
                "text that holds a separator needs quotes"
            )
        else:
            yield place, dict(zip(header, cells, strict=True))


def _as_names(cells: list[str]) -> list[str]:
    """Normalizes a header. Where files were joined, a later one's byte-order mark keeps the first quotes on."""
    return [normalize_name(cell).strip('\ufeff"') for cell in cells]


def _find_header(lines: list[list[str]], score_header: HeaderScore) -> int:
    """Returns the index of the header among a table's first lines.

    One word such as "text" is weak evidence: it may be a title, or a cell of a row under an unknown header.
    """
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in lines]
    found = [number for number, cells in enumerate(lines) if score_header(cells)]
    if not found:  # the likeliest, whose columns the refusal then lists
        return next((number for number, width in enumerate(widths) if width > 1), 0)
    first, *later = found
    if widths[first] == 1 and lines[first][0].strip():
        is_padded = len(lines[first]) > 1  # as a spreadsheet saves a title
        wider = (n for n in later if score_header(lines[n]) > 1 or (is_padded and widths[n] > 1))
        return next(wider, next((n for n in range(first, len(lines)) if is_padded and widths[n] > 1), first))
    if score_header(lines[first]) == 1:
        block = itertools.takewhile(widths.__getitem__, reversed(range(first)))
        return min(
            (n for n in block if widths[n] >= widths[first] and len(lines[n]) == len(lines[first])), default=first
        )
    return first


def _parquet_batches(parquet: Any) -> Iterator[Any]:
    """Yields small batches. A row group's metadata shows samples that are far too large before they are decoded."""
    first = 1
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        size = group.total_byte_size // max(group.num_rows, 1)
        if size > 4 * limits.MAX_CHARACTERS:  # UTF-8 takes up to four bytes a character
            raise FileFormatError(f"row {first} or one of the next: {limits.TOO_LARGE}")
        yield from parquet.iter_batches(1 if size > CHUNK else _PARQUET_ROWS, [number], use_threads=False)
        first += group.num_rows


def _arrow_rows(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.OSFile(str(path)) as file:
            if kind == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
                batches = _parquet_batches(parquet)
            for batch in batches:
                # Widened directly, a float32 1.1 would be learned as 1.100000023841858.
                columns = (c.cast("string").cast("double") if c.type == "float" else c for c in batch.columns)
                for values in zip(*(cells.to_pylist() for cells in columns), strict=True):
                    yield fields_of(list(zip(batch.schema.names, values, strict=True)))
    except pyarrow.ArrowException as error:
        raise OSError(f"not a readable {kind[1:].title()} file ({error})") from None
