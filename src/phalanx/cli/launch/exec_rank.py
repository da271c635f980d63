"""`exec_rank.py LAUNCHER_PID ROLES COMMAND...` execs a rank's command, which Linux then kills if the launcher dies.

The elastic agent gives each rank a session of its own, so a launcher that gets SIGKILL would leave the ranks running.
It also starts all ranks with one command. ROLES is JSON that gives each local rank's differences: the environment
variables to set (or to remove, where null), and a command to run in place of COMMAND.
"""

import ctypes
import json
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    launcher_pid, roles, *common_command = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(launcher_pid):  # the launcher died before the request
        sys.exit(1)
    variables, own_command = json.loads(roles)[int(os.environ["LOCAL_RANK"])]
    command = own_command or common_command
    for name, value in variables.items():
        if value is None:
            os.unsetenv(name)
        else:
            os.putenv(name, value)
    os.execv(command[0], command)
