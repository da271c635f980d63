"""Checks that a library still has the methods that an integration overrides or calls, many of which are private."""

import inspect
import sys
from collections.abc import Mapping

from phalanx.errors import UsageError


def require_seams(owner: type, seams: Mapping[str, str], tested: str) -> None:
    """`seams` maps each method of `owner` to its first parameters. `tested` names the release that is known to work."""
    for name, listed in seams.items():
        wanted, method = listed.split(), getattr(owner, name, None)
        if not callable(method):
            raise moved_seam(owner, f"has no {owner.__name__}.{name}", tested)
        found = [each for each in inspect.signature(method).parameters if each != "self"]
        if found[: len(wanted)] != wanted:
            raise moved_seam(owner, f"has changed {owner.__name__}.{name} to take ({', '.join(found)})", tested)


def moved_seam(owner: type, change: str, tested: str) -> UsageError:
    package = owner.__module__.partition(".")[0]
    release = getattr(sys.modules[package], "__version__", "of this version")
    return UsageError(
        f"{package} {release} {change}, so Phalanx cannot vouch for the results; install {package} {tested}, or a "
        "later Phalanx"
    )
