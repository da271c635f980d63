"""Finds the few lines of a log that are worth reading, at the speed of `bytes` methods.

A log says the same things over and over with other numbers. A line's shape is the line without whatever a number, an
address or a progress bar is made of. Cues are looked for once in each shape, and not in each line.

Invariant: the first and the last line of each shape that has a cue are read in every block, until the cue's lines are
so many that only a sample of shapes is.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate, compress, repeat

import numpy as np

from phalanx.diagnose.doctor.inputs import MIB, MOST_LOG, Source, Unreadable
from phalanx.diagnose.doctor.logs.joined_lines import lines_in

MOST_LINE, MOST_LINES = 16 * MIB, 100_000_000
IN_FULL = 100_000  # lines of one cue, after which they are sampled
_SAMPLED = 16  # shapes in a block
_KEPT = 16 * MIB  # of shapes
_READ = 2000  # characters of a line, from each end
_ANY_PARTED, _MOST_PARTED = MIB // 16, 16 * MIB  # of any lines, and of long ones, searched for lost line ends
_MARK_BITS, _MIXER = 20, np.uint32(2654435761)

_VARYING = b"0123456789abcdef .+-#\t" + bytes(range(128, 256))
_LINE_ENDS = bytes.maketrans(b"\r", b"\n")
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


@cache
def _shapes_of(cues: tuple[str, ...]) -> dict[bytes, list[str]]:
    """The cues by their shapes. One whose shape holds another's is filed under that, to be found by the same search."""
    filed: dict[bytes, list[str]] = {}
    for shape, cue in sorted(((cue.encode().translate(None, _VARYING), cue) for cue in cues), key=lambda x: len(x[0])):
        filed.setdefault(next((other for other in filed if len(other) > 4 and other in shape), shape), []).append(cue)
    return filed


def _marks(text: bytes) -> np.ndarray:
    """A hash of each run of four bytes."""
    runs = np.ndarray(max(len(text) - 3, 0), np.uint32, text, strides=(1,))
    return (runs * _MIXER >> (32 - _MARK_BITS)).astype(np.intp)


@cache
def _marks_of_keys(keys: tuple[bytes, ...]) -> np.ndarray:
    """A text that holds a key has all the marks in its row. Rows are filled up with 0."""
    rows = np.zeros((len(keys), max(map(len, keys), default=0)), np.intp)
    for row, marks in zip(rows, map(_marks, keys), strict=True):
        row[: len(marks)] = marks
    return rows


class Sieve:
    def __init__(self, cues: Iterable[str], wants_next: Callable[[int], bool]) -> None:
        """`wants_next(number)` asks for a line whatever it holds."""
        self._cues, self._wants_next = _shapes_of(tuple(cues)), wants_next
        self._marks = _marks_of_keys(tuple(self._cues))
        self._known: dict[bytes, tuple[bytes, ...]] = {}
        self._kept = self._parted = 0
        self._spent: Counter[bytes] = Counter()
        self.is_sampled = False

    def lines(self, source: Source) -> Iterator[tuple[int, str, list[str]]]:
        """Each line's number, its text, and the cues in it. Those that no line feed parts have one number."""
        first, total = 1, 0
        for block in _whole_lines(source):
            shapes = block.translate(_LINE_ENDS, _VARYING).split(b"\n")[:-1]
            if (total := total + len(shapes)) > MOST_LINES:
                raise Unreadable(f"{source.name} is over the limit of {MOST_LINES:,} lines")
            places = self._places(shapes)
            if places or self._wants_next(first):
                yield from self._read(block, shapes, places, first)
            first += block.count(b"\n")

    def _read(
        self, block: bytes, shapes: list[bytes], places: list[int], first: int
    ) -> Iterator[tuple[int, str, list[str]]]:
        lines = block.splitlines(keepends=True)
        numbers: range | list[int] = range(first, first + len(lines))
        if b"\r" in block:
            numbers = list(accumulate(map(bytes.endswith, lines, repeat(b"\n")), initial=first))
        index = 0
        for place in (*places, len(lines)):
            while index <= place and index < len(lines):
                if index < place and not self._wants_next(numbers[index]):
                    index = place
                    continue
                cues = [cue for key in self._known[shapes[index]] for cue in self._cues[key]]
                for part in self._parts(lines[index]):
                    text = part if len(part) < 2 * _READ else part[:_READ] + part[-_READ:]
                    yield numbers[index], text, [cue for cue in cues if cue in text]
                index += 1

    def _parts(self, line: bytes) -> list[str]:
        """Lost line ends leave few lines or long ones, so most lines of a large log need not be searched."""
        if self._parted > (_MOST_PARTED if len(line) > _READ else _ANY_PARTED):
            line = line if len(line) < 2 * _READ else line[:_READ] + line[-_READ:]
            return [line.decode("utf-8-sig", "replace").rstrip()]
        self._parted += len(line)
        return lines_in(line.decode("utf-8-sig", "replace").rstrip())

    def _places(self, shapes: list[bytes]) -> list[int]:
        present = dict.fromkeys(shapes)
        if self._kept > _KEPT:
            self._known, self._kept = {}, 0
        known = self._known
        if new := [shape for shape in present if shape not in known]:
            self._learn(new)
        cued = [shape for shape in present if known[shape]]
        tired = {key for key, spent in self._spent.items() if spent > IN_FULL}
        fresh = {shape for shape in cued if not tired.issuperset(known[shape])}
        places = [index for index, shape in enumerate(shapes) if shape in fresh] if fresh else []
        for shape, count in Counter(map(shapes.__getitem__, places)).items():
            for key in known[shape]:
                self._spent[key] += count
        if len(fresh) < len(cued):
            self.is_sampled, sampled = True, [shape for shape in cued if shape not in fresh]
            backwards = shapes[::-1]
            for shape in {*sampled[: _SAMPLED // 2], *sampled[-_SAMPLED // 2 :]}:
                places += {shapes.index(shape), len(shapes) - 1 - backwards.index(shape)}
        return sorted(places)

    def _learn(self, shapes: list[bytes]) -> None:
        """One pass over the text rules out most cues, each of which would cost a pass of its own."""
        known, text = self._known, b"\n".join([b"", *shapes, b""])
        known.update(dict.fromkeys(shapes, ()))
        self._kept += len(text) + 100 * len(shapes)
        is_there = np.zeros(1 << _MARK_BITS, bool)
        is_there[_marks(text)] = is_there[0] = True
        for key in compress(self._cues, is_there[self._marks].all(1)):
            end = 0
            while (at := text.find(key, end)) >= 0:
                end = text.index(b"\n", at)
                known[text[text.rindex(b"\n", 0, at) + 1 : end]] += (key,)


def _whole_lines(source: Source) -> Iterator[bytes]:
    """Blocks that end with a line's end, without colours, and without the zeros that a network disk leaves."""
    rest = b""
    for block in source.blocks(MOST_LOG):
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1  # a last \r may be half of \r\n
        if end:
            yield _plain(rest + block[:end])
        rest = block[end:] if end else rest + block
        if len(rest) > MOST_LINE:
            raise Unreadable(f"{source.name} has a line of over {MOST_LINE // MIB} MiB, which is the limit")
    if rest:
        yield _plain(rest + b"\n")


def _plain(block: bytes) -> bytes:
    block = block.replace(b"\0", b"")
    block = _ESCAPES.sub(b"", block) if b"\x1b" in block else block
    return block.replace(b"\r\n", b"\n") if b"\r" in block else block
