"""Splits a line that holds several, as in a log that was pasted or stored without its line ends.

Invariant: a line is split only if it shows something that no program prints on one line.
"""

import re
from bisect import bisect
from itertools import pairwise

from phalanx.diagnose.doctor.logs.lines import prefix_of

_SHORTEST = 100
_HEADER = r"Traceback \(most recent call last\):"
_FRAME = r'File "[^"]{1,300}", line \d'
_EXCEPTION = r"(?<=[\s)\]^])(?<!raise )(?<!except )(?<!, in )[A-Za-z_][\w.]{0,120}(?:Error|Exception|Interrupt)(?:: |$)"
_TIME = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d"

_ESCAPED_END = re.compile(r"(?:\\r)?\\n|#012")  # in a JSON string, and in syslog
_LABEL = re.compile(r"(?<!\S)(\d{1,7}): ")  # of srun
_SUMMARY = re.compile(r"(?:rank|exitcode) +: -?\d+ \((?:local_rank|pid): ")
_STEP = re.compile(r"\{'loss': |(?<!\d)\d{1,6}\|\d{1,12}\|Loss: |(?<![\w'\"/])(?:[Ss]tep|iter(?:ation)?):? +\d")
# What lines begin with.
_HEAD = re.compile(
    r"\[(?:rank|default)\d{1,7}\]:|\[\d+,\d{1,7}\]<std...>:|slurmstepd: |srun: |Root Cause \(first"
    r"|\[(?:INFO|WARNING|ERROR)\] \["
    rf"|\[{_TIME}|(?<![\[A-Z])[WEI]\d{{4}} \d\d:\d\d:|\[[WEI]\d{{0,4}} (?:\d\d:|\w+\.cpp:)"
    r"|(?<!\S)[\w.-]{1,64}:\d+:\d+ \[\d+\] |\{'(?:train_runtime|eval_loss)': |" + _SUMMARY.pattern
)
_IN_TRACEBACK = re.compile(f"{_HEADER}|{_FRAME}|{_EXCEPTION}")
_WHOLE_TRACEBACK = re.compile(f"(?:{_HEADER}|{_FRAME}).{{0,2000}}?(?:{_FRAME}|{_EXCEPTION})")


def lines_in(text: str) -> list[str]:
    """Returns the lines that `text` was made of."""
    if len(text) < _SHORTEST:
        return [text]
    escaped = _ESCAPED_END.split(text)
    if len(escaped) > 2 and (_WHOLE_TRACEBACK.search(text) or len(_starts(text)) > 2):
        return escaped
    starts = _starts(text)
    pieces = _cut(text, starts) if len(starts) > 1 else [text]
    return [line for piece in pieces for line in _lines_of_traceback(piece)]


def _starts(text: str) -> list[int]:
    """Returns where lines begin. A mark that directly follows a prefix or a time belongs to the same line."""
    marks = [found.start() for found in _HEAD.finditer(text)]
    labels = list(_LABEL.finditer(text))
    repeats = len(labels) - len({found[1] for found in labels})
    if len(labels) > 2 and (_LABEL.match(text.lstrip()) or (repeats > 1 and re.search(_FRAME, text))):
        marks += [found.start() for found in labels]
    if len(steps := [found.start() for found in _STEP.finditer(text)]) > 2:
        heads = sorted(marks)
        marks += [step for last, step in pairwise(steps) if bisect(heads, last) == bisect(heads, step)]
    starts = [0]
    for mark in sorted(marks):
        before = text[starts[-1] : mark]
        if re.search("[a-z]{3}|[~^]", before[len(prefix_of(before)) :]):
            starts.append(mark)
    # A logger may put one tool's head inside its own line, but neither a second rank's prefix nor many heads.
    return starts if len(starts) > 2 or _WHOLE_TRACEBACK.search(text) or text.count("[rank") > 1 else [0]


def _lines_of_traceback(text: str) -> list[str]:
    """Splits a traceback into lines that all get the first one's prefix. A frame keeps its source line."""
    if _SUMMARY.match(text):  # whose spaces a browser collapses
        text = re.sub(r"^exitcode +:", "exitcode  :", text)
    if not (whole := _WHOLE_TRACEBACK.search(text)):
        return [text]
    starts, is_open = [0], False
    for found in _IN_TRACEBACK.finditer(text, whole.start()):
        is_exception = not found[0].startswith(("Traceback (", 'File "'))
        if is_open or not is_exception:  # an exception's message may name another
            starts.append(found.start())
        is_open = not is_exception
    prefix = prefix_of(text)
    return [prefix + line for line in _cut(text[len(prefix) :], [max(start - len(prefix), 0) for start in starts])]


def _cut(text: str, starts: list[int]) -> list[str]:
    return [line for start, end in pairwise([*starts, len(text)]) if (line := text[start:end].strip())]
