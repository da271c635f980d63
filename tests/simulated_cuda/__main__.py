"""Runs a command, and every Python process that it starts, on the simulated CUDA device."""

import argparse
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated_cuda import GPUS, LIBRARY, REPORTS, build

STARTUP = Path(__file__).resolve().with_name("startup")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m simulated_cuda", description=__doc__)
    parser.add_argument("--gpus", type=int, default=4, choices=range(1, 17), metavar="N", help="default: %(default)s")
    parser.add_argument("--prefer-real", action="store_true", help="use a real GPU if there is one, and say which")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command to run")
    return arguments


def is_cpu_build():
    """Whether torch has no accelerator backend of its own, whose place the simulated device needs."""
    version = runpy.run_path(str(build.torch_folder() / "version.py"))
    return not any(version.get(name) for name in ("cuda", "hip", "xpu"))


def describe_real_gpus():
    import torch

    if not torch.cuda.is_available():
        return (
            "NO GPU: torch sees none, and the simulated device needs a CPU build of torch. GPU tests will be skipped."
        )
    return f"Running on a real GPU: {torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}."


def run(command, variables):
    """Returns the command's exit status. Programs of this Python's environment come first on its PATH."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    # On CUDA, transformers would swap in binary kernels from the hub, which need a network and a real GPU.
    defaults = {"USE_HUB_KERNELS": "0"}
    try:
        process = subprocess.Popen(command, env=defaults | os.environ | {"PATH": path} | variables)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
    signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    status = process.wait()
    return 128 - status if status < 0 else status


def run_simulated(command, gpus):
    with tempfile.NamedTemporaryFile("r", prefix="simulated-cuda-") as reports:
        python_path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": python_path, LIBRARY: str(build.library()), GPUS: str(gpus), REPORTS: reports.name}
        status = run(command, variables)
        if faults := reports.read():
            print(f"The simulated CUDA device found faults:\n{faults}", end="", file=sys.stderr)
    return status or int(bool(faults))


def main():
    arguments = parse_arguments()
    if is_cpu_build():
        if arguments.prefer_real:
            print("Running on the simulated CUDA device, since this is a CPU build of torch.", flush=True)
        return run_simulated(arguments.command, arguments.gpus)
    if not arguments.prefer_real:
        return "The simulated CUDA device needs a CPU build of torch."
    print(describe_real_gpus(), flush=True)
    return run(arguments.command, {})


if __name__ == "__main__":
    sys.exit(main())
