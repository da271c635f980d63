"""Words that messages in all parts share."""

import itertools
from collections.abc import Iterable

_MOST_RUNS = 8


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """As in "rank 3" and "ranks 0-7, 9"."""
    ranks = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    rest = sum(map(len, runs[_MOST_RUNS:]))
    return f"{noun}{'s' * (len(ranks) > 1)} {', '.join(names)}" + f" and {rest:,} more" * bool(rest)


def escaped(text: str) -> str:
    """With nothing in it that a terminal would obey."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def escaped_lines(text: str) -> str:
    """The same for a message of several lines."""
    return "\n".join(map(escaped, text.split("\n")))
