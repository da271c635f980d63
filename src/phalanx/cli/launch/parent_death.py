"""`parent_death.py LAUNCHER_PID ARGUMENT...` becomes `python ARGUMENT...`, which Linux kills if the launcher dies.

The agent gives each rank a session of its own, so a launcher that gets SIGKILL would leave them running.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[1]):  # it died before the request
        sys.exit(1)
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
