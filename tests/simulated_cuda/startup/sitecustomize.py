"""Python imports this at startup when its folder is on PYTHONPATH. It installs the device once torch is imported."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder

FOLDER = os.path.dirname(os.path.abspath(__file__))


class TorchFinder:
    """Finds torch as Python would, and adds a step to the end of its import."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        import_torch = spec.loader.exec_module

        def exec_module(module):
            import_torch(module)
            install_device()

        spec.loader.exec_module = exec_module
        return spec


def install_device():
    if "simulated_cuda" not in sys.modules:  # The tests' folder need not be on the path.
        spec = PathFinder.find_spec("simulated_cuda", [os.path.dirname(os.path.dirname(FOLDER))])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("simulated_cuda.installation").install()


def run_shadowed_sitecustomize():
    if spec := PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, TorchFinder())
run_shadowed_sitecustomize()
