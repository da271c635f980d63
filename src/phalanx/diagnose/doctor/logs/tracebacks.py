"""Follows the interleaved Python tracebacks of several ranks to the exceptions that they end in."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.diagnose.doctor.logs.lines import LogLine

_HEADER = "Traceback (most recent call last)"
_CAUGHT = ("Exception ignored", "--- Logging error ---", "Exception in thread", "Error in atexit.")
HANDLING = "During handling of the above exception"
CHAINED = (HANDLING, "was the direct cause of the following", "Original Traceback")
CUES = (_HEADER, '", line ', "Error:", *_CAUGHT)

_FRAME = re.compile(r'File "([^"]+)", line (\d+)(?:, in (\S+))?')
_EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w<>]*\.)*(?:\w*(?:Error|Exception|Interrupt|Exit|Warning)(?=:|$)|(?:[A-Z][a-z]+){2,}(?=: |$))"
    r"|(?:[a-z_]\w*\.)+(?:[A-Z]\w+|error|timeout|gaierror)(?=:|$)"
)
_NOTICE = re.compile(r"\bWARNING\b|\bINFO\b|\bDEBUG\b|Warning: |(?:^|\[)[WIV]\d{3,4} |\[W ")
_LIBRARY = re.compile(r"-packages/|/lib/python|^<")
_GROUP_MARGIN = re.compile(r"^ +\| ")
_AT_EXIT = "_run_finalizers"  # multiprocessing prints what it catches there
_LOST_PARENT = ("BrokenPipeError", "ConnectionResetError", "EOFError")
_REACH = 300  # lines after its last frame in which an exception may come
_PATIENCE = 12  # lines of the same rank that are no part of a traceback
_MOST_FOLLOWED = 300_000


class LoggedException(NamedTuple):
    text: str
    frame: LogLine | None  # the innermost outside libraries
    is_caught: bool  # the process went on, or may have
    rank: int | None = None  # if it is another rank's, reprinted
    innermost: str = ""  # file


@dataclass
class _OpenTraceback:
    margin: str  # what a logger put before the header
    is_caught: bool
    last: int
    count: int = 1  # ranks without a prefix cannot be told apart
    rank: int | None = None
    unrelated_lines: int = 0
    frame: LogLine | None = None
    innermost: str = ""
    is_own_frame: bool = False
    expects_source: bool = False


def is_notice(text: str) -> bool:
    return _NOTICE.search(text) is not None


def is_uncaught(line: LogLine) -> bool:
    """Returns whether a line has the prefix, with its space, that torch puts before a process's final traceback."""
    return "[rank" in line.prefix and line.prefix.endswith("]: ")


def place_of(frame: LogLine) -> str:
    match = _FRAME.search(frame.text)
    assert match
    return f"{match[1].rpartition('/')[2]}:{match[2]}" + (f" in {match[3]}" if match[3] else "")


class TracebackParser:
    def __init__(self) -> None:
        self._open: dict[object, _OpenTraceback] = {}
        self._caught_at: dict[object, int] = {}
        self._until = self._followed = 0

    def wants(self, number: int) -> bool:
        """Returns whether this line may continue an open traceback."""
        return bool(self._open) and number <= self._until and self._followed < _MOST_FOLLOWED

    def read(self, line: LogLine) -> LoggedException | bool:
        """Returns the exception on this line, or else whether it is a frame or its source, which reports nothing."""
        key, body = line.process_key, line.body
        if any(cue in body for cue in _CAUGHT):
            self._caught_at[key] = line.number
        if (state := self._open.get(key)) and line.number > state.last + _REACH:
            del self._open[key]
            state = None
        self._followed += bool(self._open)
        if (at := body.find(_HEADER)) >= 0:
            is_caught = is_notice(body[:at]) or line.number - self._caught_at.pop(key, -_REACH) < 10
            count, reprinted = 1 + (state.count if state else 0), re.search(r"\(RANK (\d{1,7})\)", body)
            self._open[key] = _OpenTraceback(
                body[:at], is_caught, line.number, count, int(reprinted[1]) if reprinted else None
            )
            self._until = line.number + _REACH
            return False
        if frame := _FRAME.search(body):
            state = self._open.setdefault(key, _OpenTraceback(body[: frame.start()][:-2], False, line.number))
            state.is_caught |= frame[3] == _AT_EXIT
            state.innermost = frame[1]
            is_own = not _LIBRARY.search(frame[1])
            if is_own or not state.is_own_frame:
                state.frame, state.is_own_frame = line, is_own
            state.last, state.unrelated_lines, state.expects_source = line.number, 0, True
            self._until = line.number + _REACH
            return True
        if state is None:
            is_bare = re.match(r"[\w.]+Error: ", body) and not body.startswith("nccl")
            return LoggedException(body, None, not is_uncaught(line)) if is_bare else False
        return self._within(key, state, line)

    def _within(self, key: object, state: _OpenTraceback, line: LogLine) -> LoggedException | bool:
        body, margin = line.body, state.margin
        if margin and re.sub(r"\d", "", body[: len(margin)]) == re.sub(r"\d", "", margin):
            body = body[len(margin) :]
        body = _GROUP_MARGIN.sub("", body)
        if not body.strip():  # terminals and collectors add empty lines
            return False
        is_source, state.expects_source = state.expects_source, False
        # The launcher's summary indents a traceback by two, and source lines are indented by four.
        if _EXCEPTION.match(body.removeprefix("  ")):
            state.count -= 1
            if not state.count:
                del self._open[key]
            is_helper = "/multiprocessing/" in state.innermost and not state.is_own_frame
            is_caught = state.is_caught or (is_helper and body.startswith(_LOST_PARENT))
            return LoggedException(body.strip(), state.frame, is_caught, state.rank, state.innermost)
        if body.startswith("│"):  # rich draws a box around its frames
            state.last, self._until = line.number, line.number + _REACH
            return True
        if body.startswith("  "):
            return is_source or body.startswith("    ")
        state.unrelated_lines += 1
        if state.unrelated_lines > _PATIENCE:
            del self._open[key]
        return is_source and body.startswith("raise ")
