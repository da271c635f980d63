"""Finds the few lines of a log that are worth parsing: those that contain a cue.

A log says the same things over and over with other numbers. A line's template is the line without the characters that
numbers, addresses and progress bars are made of. One Aho-Corasick search finds all cues in a template, and it runs once
for each distinct template in a block.

Invariant: every line with a cue is read until that cue has had `IN_FULL` lines. After that, each block gives the first
and the last line of a sample of its templates.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate, repeat
from operator import itemgetter

from ahocorasick_rs import BytesAhoCorasick, Implementation

from phalanx.diagnose.doctor.inputs import MIB, MOST_LOG, InputStream, UnreadableInputError
from phalanx.diagnose.doctor.logs.joined_lines import lines_in

MOST_LINE, MOST_LINES = 16 * MIB, 100_000_000
IN_FULL = 100_000  # lines of one cue, after which they are sampled
_SAMPLED = 16  # templates in a block
_READ = 2000  # characters of a line, from each end
_ANY_SPLIT, _MOST_SPLIT = MIB // 16, 16 * MIB  # of any lines, and of long ones, searched for lost line ends
_WINDOW = MIB // 16  # bytes in one search, which bounds the memory of its matches

_VARYING = b"0123456789abcdef .+-#\t" + bytes(range(128, 256))
_LINE_ENDS = bytes.maketrans(b"\r", b"\n")
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


class _CueSearch:
    """Searches templates for the cues' own templates, which are called keys and known by their index."""

    def __init__(self, cues: tuple[str, ...]) -> None:
        by_key: dict[bytes, list[str]] = {}
        for cue in cues:
            by_key.setdefault(cue.encode().translate(None, _VARYING), []).append(cue)
        self._cues_of_key = list(by_key.values())
        self._longest = max(map(len, by_key))
        self._find = BytesAhoCorasick(by_key, implementation=Implementation.DFA).find_matches_as_indexes

    def keys_by_template(self, templates: Iterable[bytes]) -> dict[bytes, set[int]]:
        """Returns the keys in each template that has any, in the order of the templates."""
        found: dict[bytes, set[int]] = {}
        for template in dict.fromkeys(templates):
            for window in (template,) if len(template) <= _WINDOW else self._windows(template):
                if matches := self._find(window, True):  # with those that overlap
                    found.setdefault(template, set()).update(map(itemgetter(0), matches))
        return found

    def cues_of(self, keys: Iterable[int]) -> list[str]:
        return [cue for key in keys for cue in self._cues_of_key[key]]

    def _windows(self, template: bytes) -> Iterator[bytes]:
        return (template[start : start + _WINDOW + self._longest] for start in range(0, len(template), _WINDOW))


_search_for = cache(_CueSearch)  # a job may have a log for each rank


class Prefilter:
    """Picks the lines of one log that the parser needs."""

    def __init__(self, cues: Iterable[str], wants_next: Callable[[int], bool]) -> None:
        """`wants_next(number)` asks for a line whatever it holds."""
        self._search, self._wants_next = _search_for(tuple(cues)), wants_next
        self._split_bytes = 0
        self._lines_read: Counter[int] = Counter()  # by key
        self.is_sampled = False

    def lines(self, source: InputStream) -> Iterator[tuple[int, str, list[str]]]:
        """Yields each line's number, text and cues. Lines with no line feed between them share a number."""
        first, total = 1, 0
        for block in _whole_lines(source):
            templates = block.translate(_LINE_ENDS, _VARYING).split(b"\n")[:-1]
            total += len(templates)
            if total > MOST_LINES:
                raise UnreadableInputError(f"{source.name} is over the limit of {MOST_LINES:,} lines")
            keys = self._search.keys_by_template(templates)
            selected = self._select(templates, keys)
            if selected or self._wants_next(first):
                cues = {template: self._search.cues_of(its) for template, its in keys.items()}
                for number, index, line in self._read(block, first, selected):
                    candidates = cues.get(templates[index], ())
                    for part in self._split(line):
                        text = part if len(part) < 2 * _READ else part[:_READ] + part[-_READ:]
                        yield number, text, [cue for cue in candidates if cue in text]
            first += block.count(b"\n")

    def _read(self, block: bytes, first: int, selected: list[int]) -> Iterator[tuple[int, int, bytes]]:
        """Yields the number, the index and the bytes of each line that is selected or that the parser asks for."""
        lines = block.splitlines(keepends=True)
        numbers: range | list[int] = range(first, first + len(lines))
        if b"\r" in block:
            numbers = list(accumulate(map(bytes.endswith, lines, repeat(b"\n")), initial=first))
        index = 0
        for wanted in (*selected, len(lines)):
            while index <= wanted and index < len(lines):
                if index < wanted and not self._wants_next(numbers[index]):
                    index = wanted
                    continue
                yield numbers[index], index, lines[index]
                index += 1

    def _split(self, line: bytes) -> list[str]:
        """Decodes a line, and splits it where line ends were lost. In a large log only long lines are searched."""
        if self._split_bytes > (_MOST_SPLIT if len(line) > _READ else _ANY_SPLIT):
            line = line if len(line) < 2 * _READ else line[:_READ] + line[-_READ:]
            return [line.decode("utf-8-sig", "replace").rstrip()]
        self._split_bytes += len(line)
        return lines_in(line.decode("utf-8-sig", "replace").rstrip())

    def _select(self, templates: list[bytes], keys: dict[bytes, set[int]]) -> list[int]:
        """Returns the indices of the lines to read, in order."""
        exhausted = {key for key, count in self._lines_read.items() if count > IN_FULL}
        in_full = {template for template, its in keys.items() if not its <= exhausted}
        selected = [index for index, template in enumerate(templates) if template in in_full] if in_full else []
        for template, count in Counter(map(templates.__getitem__, selected)).items():
            for key in keys[template]:
                self._lines_read[key] += count
        if sampled := [template for template in keys if template not in in_full]:
            self.is_sampled, backwards = True, templates[::-1]
            for template in {*sampled[: _SAMPLED // 2], *sampled[-_SAMPLED // 2 :]}:
                selected += {templates.index(template), len(templates) - 1 - backwards.index(template)}
        return sorted(selected)


def _whole_lines(source: InputStream) -> Iterator[bytes]:
    """Yields blocks of whole lines, without colours and without the NUL bytes that a network file system leaves."""
    rest = b""
    for block in source.blocks(MOST_LOG):
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1  # a last \r may be half of \r\n
        if end:
            yield _plain(rest + block[:end])
        rest = block[end:] if end else rest + block
        if len(rest) > MOST_LINE:
            raise UnreadableInputError(f"{source.name} has a line of over {MOST_LINE // MIB} MiB, which is the limit")
    if rest:
        yield _plain(rest + b"\n")


def _plain(block: bytes) -> bytes:
    block = block.replace(b"\0", b"")
    block = _ESCAPES.sub(b"", block) if b"\x1b" in block else block
    return block.replace(b"\r\n", b"\n") if b"\r" in block else block
