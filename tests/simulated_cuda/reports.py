"""Reads the faults that the simulated device has found, in this process and in those that it started."""

import os
import tempfile
from contextlib import contextmanager

from simulated_cuda import REPORTS


class Reports:
    def __init__(self, file):
        self._file = file

    def take(self):
        """Returns the reports that were written since the last call."""
        return self._file.read().splitlines()


@contextmanager
def collecting_reports():
    """Keeps the reports from whoever else would read them. Processes that start inside it report here for life."""
    before = os.environ[REPORTS]
    with tempfile.NamedTemporaryFile("r", prefix="simulated-cuda-") as file:
        os.environ[REPORTS] = file.name
        try:
            yield Reports(file)
        finally:
            os.environ[REPORTS] = before
