"""The one error of this package."""

from phalanx.errors import Error


class ProgramError(Error):
    """A program cannot be written, would hang or would compute the wrong thing: its schedule's author must mend it."""
