import compileall
import gc
import importlib.util
import os
import sys

import pytest

import simulated_cuda
from simulated_cuda.reports import Reports, collecting_reports
from support.slow import is_slow

# Read when torch is imported. Tests of threaded kernels ask for more threads, which must not spin on a busy machine.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
gc.set_threshold(10_000)  # at the default of 700, the collector slows the libraries' imports

REPORTS = pytest.StashKey[Reports]()


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile what it imports anew.
        for folder in ("src", "tests"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)
    if simulated_cuda.LIBRARY in os.environ:
        # The fork server outlives a test, so all tests of this process share one file.
        collecting = collecting_reports()
        config.stash[REPORTS] = collecting.__enter__()
        config.add_cleanup(lambda: collecting.__exit__(None, None, None))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    import torch

    # Started late, the fine-tune of a real model would keep one worker busy long after the others have finished.
    items.sort(key=lambda item: item.path.name != "test_cuda_real_model.py")
    for item in items:
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("deepspeed") and not importlib.util.find_spec("deepspeed"):
            item.add_marker(pytest.mark.skip(reason="needs DeepSpeed, which `make test-external` installs"))
        if item.get_closest_marker("gpu_core") or item.get_closest_marker("simulated_gpu"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("simulated_gpu") and not simulated_cuda.is_active():
            item.add_marker(pytest.mark.skip(reason="needs the simulated CUDA device"))
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or the simulated one of `make test-gpu`"))


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Starts the ranks' server under pytest's capture, and before a test can change the environment."""
    if "support.ranks" in sys.modules:
        sys.modules["support.ranks"].start_fork_server()
    gc.freeze()  # later collections need not visit the libraries' objects


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test if the simulated device found a fault in it, or in any process that it started."""
    try:
        return (yield)
    finally:
        if REPORTS in item.config.stash and (faults := item.config.stash[REPORTS].take()):
            pytest.fail("\n".join([f"The simulated CUDA device found {len(faults)} faults:", *faults[:10]]))


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call
