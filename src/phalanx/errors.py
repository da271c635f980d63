"""The errors that Phalanx raises, named by who must act; its warning; and the phrases that their messages share."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

_MOST_RUNS = 8  # of consecutive ranks, in one message


class Error(Exception):
    """The base of every error that Phalanx raises on purpose."""

    # For the doctor; both are private.
    culprits: tuple[int, ...] = ()  # the ranks where the trouble arose, if they are known
    is_secondary = False  # whether it arose on other ranks, or between them

    def blaming(self, ranks: Iterable[int] = (), *, here: bool = False) -> Self:
        self.culprits, self.is_secondary = tuple(ranks), not here
        return self

    def like(self, cause: BaseException) -> Self:
        """Takes over the culprits of `cause`, for an error that restates a failure to reach other ranks."""
        return self.blaming(cause.culprits if isinstance(cause, Error) else ())


class ConfigError(Error):
    """A setting is wrong: whoever wrote the config or the command must change it."""


class DataError(Error):
    """The training data is wrong: whoever owns the files must mend them."""


class UsageError(Error):
    """The script or its model does something that cannot give the right result: its author must change it."""


class ElsewhereError(UsageError):
    """A value or a parameter is on another pipeline stage. Inside a step, the engine looks at the model again."""


class ClusterError(Error):
    """A rank died, stalled or lacks a resource: whoever runs the machines must look."""


class PhalanxWarning(UserWarning):
    """The job goes on, but not quite as asked."""


def warn(message: str) -> None:
    warnings.warn(message, PhalanxWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """Returns the cause in a library's error, without the pages of advice under it."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@contextmanager
def failing_as(error_class: type[Error], what: str) -> Iterator[None]:
    """Restates the exceptions of other people's code as ours, so that they can be raised on the other ranks too."""
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as error:
        kind, cause = type(error).__name__, first_line(error)
        raise error_class(f"{what} ({kind})" if cause == kind else f"{what} ({kind}: {cause})") from error


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """Formats ranks for a message, as in "rank 3" and "ranks 0-7, 9"."""
    ranks = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    rest = sum(map(len, runs[_MOST_RUNS:]))
    listed = f"{noun}s {', '.join(names)}" if len(ranks) > 1 else f"{noun} {', '.join(names)}"
    return f"{listed} and {rest:,} more" if rest else listed


def escaped(text: str) -> str:
    """Escapes control characters, so that a terminal shows the text and does not obey it."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def escaped_lines(text: str) -> str:
    """Like `escaped`, but keeps line breaks."""
    return "\n".join(map(escaped, text.split("\n")))
