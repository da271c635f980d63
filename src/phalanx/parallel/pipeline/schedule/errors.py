"""The one error of this package."""

from phalanx.errors import Error


class ProgramError(Error):
    """A program cannot be built, would hang or would compute the wrong thing. The schedule's author must fix it."""
