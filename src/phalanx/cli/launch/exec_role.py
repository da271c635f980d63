"""`exec_role.py ROLES` becomes this process's command, where a host's processes do not all run the same one.

ROLES is JSON: for each local rank, a command and the variables to set or, where null, to remove.
"""

import json
import os
import sys

if __name__ == "__main__":
    command, variables = json.loads(sys.argv[1])[int(os.environ["LOCAL_RANK"])]
    kept = {name: value for name, value in (os.environ | variables).items() if value is not None}
    os.execve(command[0], command, kept)
