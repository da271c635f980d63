"""Loads the C++ half, which registers its kernels with torch. Import it only where the device is active."""

import importlib.util
import os

from simulated_cuda import LIBRARY

_spec = importlib.util.spec_from_file_location("_simulated_cuda", os.environ[LIBRARY])
device = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(device)
