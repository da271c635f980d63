"""Makes room for a job's sockets. Without it, torch's store retries a connection until the timeout."""

import resource
from contextlib import suppress

from phalanx.errors import ConfigError

_OF_A_PROCESS, _FOR_EACH_RANK = 64, 16
_USUAL_LIMIT = 1024  # a large job may need less than the estimate, so this much is never refused


def require_open_files(ranks: int) -> None:
    """Raises the soft limit on open files as far as the job may need, and refuses a hard limit that is too low."""
    wanted = _OF_A_PROCESS + _FOR_EACH_RANK * ranks
    soft, hard = (wanted if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    if ranks < 2 or soft >= wanted:
        return
    if hard < (least := min(wanted, _USUAL_LIMIT)):
        raise ConfigError(
            f"a process may have only {hard} open files, and a job of {ranks} ranks needs {least}; "
            "raise the limit with `ulimit -n`, or in the settings of the container or the scheduler"
        )
    with suppress(ValueError):  # macOS has a lower ceiling of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
