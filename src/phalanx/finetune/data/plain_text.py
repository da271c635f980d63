"""Divides a .txt file into samples: by line, by paragraph, or not at all."""

import itertools
import re
from collections.abc import Iterator

from phalanx.finetune.data import limits
from phalanx.finetune.data.limits import FileFormatError

_HEAD_CHARACTERS = 1 << 17  # that `auto` looks at
_WIDTHS = range(20, 201)  # at which editors wrap
_WIDE_SCRIPT = re.compile("[\u2e80-\u9fff]")  # Chinese and Japanese, which are wrapped between any two characters
_STOP = "[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"')\\]\u201d\u2019\u00bb\u300d]*"
_LAST_STOP, _INNER_STOP = re.compile(rf"{_STOP}$"), re.compile(rf"{_STOP}(\s|$)|[\u3002\uff01\uff1f]")


def choose_unit(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Returns "line" or "paragraph", and all the lines. A file that may be either is refused."""
    head, characters = [], 0
    for line in lines:
        head.append(line)
        if (characters := characters + len(line)) >= _HEAD_CHARACTERS:
            break
    return _unit_of([line[:1000].rstrip() for line in head]), itertools.chain(head, lines)


def samples(lines: Iterator[str], unit: str) -> Iterator[tuple[int, str]]:
    """Yields the number of each sample's first line, and its text."""
    numbered = enumerate(lines, 1)
    if unit == "line":
        yield from ((number, line.removesuffix("\n")) for number, line in numbered)
        return
    for is_gap, group in itertools.groupby(numbered, lambda pair: unit == "paragraph" and pair[1].isspace()):
        if not is_gap:
            yield _joined(group)


def _joined(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    first, parts, characters = 0, [], 0
    for number, line in lines:
        first = first or number
        parts.append(line)
        if (characters := characters + len(line)) > limits.MAX_CHARACTERS + 1:
            raise FileFormatError(f"line {first}: {limits.TOO_LARGE}, or choose a smaller unit with data.sample_by")
    return first, "".join(parts).rstrip("\n")


def _unit_of(lines: list[str]) -> str:
    """Tells wrapped prose from one sample a line. An editor wraps where a word does not fit, mostly in mid-sentence."""
    pairs = [(line, following) for line, following in itertools.pairwise(lines) if line and following]
    unfinished = [(line, following) for line, following in pairs if not _LAST_STOP.search(line)]
    if len(unfinished) < max(2, len(pairs) / 2):
        return "line"
    width = sorted(len(line) for line, _ in pairs)[len(pairs) * 9 // 10]
    full = [following for line, following in unfinished if len(line) + 1 + len(following.split()[0]) > 0.85 * width]
    openings = [following.split()[0] for following in full]
    is_wrapped = (
        width in _WIDTHS
        and len(full) >= len(pairs) / 2
        and 2 * sum(not (word[0].isupper() or word[0].isdigit()) for word in openings) > len(openings)
        and len(set(openings)) > 1  # unlike samples that were made from one pattern
    )
    blocks = [len(list(block)) for has_text, block in itertools.groupby(lines, bool) if has_text]
    has_paragraphs = sum(size > 1 for size in blocks) >= 3
    if is_wrapped and (has_paragraphs or any(map(_INNER_STOP.search, lines))):
        return "paragraph"
    if has_paragraphs or (is_wrapped and (width >= 40 or any(map(_WIDE_SCRIPT.search, openings)))):
        raise FileFormatError(
            f"line {next(number for number, line in enumerate(lines, 1) if line)}: each line may be a sample, or a "
            "part of a longer text; set data.sample_by to line, paragraph or file"
        )
    return "line"
