"""A simulated CUDA device for a CPU build of torch, which checks stream order (see docs/reference/testing.md).

Run any command on it with `PYTHONPATH=tests python -m simulated_cuda COMMAND...`. Importing it changes nothing.
"""

import sys

# These variables carry the device to every Python process that a command starts.
LIBRARY = "SIMULATED_CUDA_LIBRARY"
GPUS = "SIMULATED_CUDA_GPUS"
REPORTS = "SIMULATED_CUDA_REPORTS"


def is_active():
    """Whether this process's torch has the simulated device."""
    return "simulated_cuda.extension" in sys.modules
