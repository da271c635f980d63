"""JSON as it was written: a number keeps its spelling, and a key that is given twice is noticed."""

import json
import re
from collections import Counter
from typing import Any, TextIO

from phalanx.errors import DataError
from phalanx.finetune.data import limits
from phalanx.finetune.data.limits import FileFormatError

CHUNK = 1 << 20
_SPACE = re.compile(r"[ \t\n\r]*")


class Number(str):
    """A JSON number as it was spelled, since an answer of 1.10 is text to learn. `as_json` makes it a number."""

    __slots__ = ()


class DuplicateKeyDict(dict[str, Any]):
    """A JSON object that gives `key` twice. It is refused where it is read, since the parser knows no row."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        [(self.key, _)] = Counter(key for key, _ in pairs).most_common(1)


def fields_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    return fields if len(fields) == len(pairs) else DuplicateKeyDict(pairs)


_decoder = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=fields_of
)
parse_json = _decoder.decode


def decoded(value: Any) -> Any:
    """Parses a table's cell that holds JSON. Returns None if it is other text."""
    if not isinstance(value, str):
        return value
    try:
        value = parse_json(value)
    except json.JSONDecodeError:
        return None
    except RecursionError:
        raise DataError(limits.TOO_DEEP) from None
    limits.require_within_limits(value)
    return value


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:47]}..."


class JsonStream:
    """Python's JSON parser, on as much of a file as the next value needs. Streaming parsers respell numbers."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1

    def peek(self) -> str:
        """Returns the next character that is not a space, or "" at the end."""
        spaces = 0
        while True:
            end = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if (spaces := spaces + end - self._at) > limits.MAX_CHARACTERS:
                raise FileFormatError(f"line {self.line}: {limits.TOO_BLANK}")
            self._move(end)
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def takes(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos + len("\\ud83d\\ude00") > len(self._text)
                if may_go_on and len(self._text) - self._at > limits.MAX_CHARACTERS:
                    raise FileFormatError(f"line {self.line}: {limits.TOO_LARGE}") from None
                if not (may_go_on and self._read()):
                    self._move(error.pos)
                    raise FileFormatError(
                        f"line {self.line}: not valid JSON ({error.msg.removesuffix(' at')})"
                    ) from None
            except RecursionError:
                raise FileFormatError(f"line {self.line}: {limits.TOO_DEEP}") from None
            else:
                self._move(end)
                return value

    def _move(self, to: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, to), to

    def _read(self) -> bool:
        held = len(self._text) - self._at
        if more := self._file.read(max(CHUNK, min(held, limits.MAX_CHARACTERS - held))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
