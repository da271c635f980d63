"""Lets a script import BytePS's `CrossBarrier`, and refuses to run it."""

from typing import Any, NoReturn

from phalanx.errors import UsageError


def CrossBarrier(*arguments: Any, **options: Any) -> NoReturn:
    raise UsageError("CrossBarrier is not supported; DistributedOptimizer gives the same numbers")


init = CrossBarrier  # such a script imports this module in the package's place
