"""Compiles the simulated device's C++ for the installed torch, once for each version of the two."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
CACHE = SOURCES.parents[2] / "build" / "simulated_cuda"


def torch_folder():
    """Finds torch without importing it, which takes seconds."""
    return Path(importlib.util.find_spec("torch").origin).parent


def library():
    """Returns the path of the extension module, and builds it first if need be."""
    command = _compiler_command()
    digest = hashlib.sha256(" ".join(command).encode() + (torch_folder() / "version.py").read_bytes())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    target = CACHE / f"{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _compile(command, target)
    return target


def _compiler_command():
    """Returns a command that compiles one translation unit from stdin, since torch's headers take most of the time."""
    torch = torch_folder()
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread"]
    command += ["-fvisibility=hidden", "-isystem", f"{torch}/include", "-isystem", sysconfig.get_path("include")]
    command += ["-x", "c++", "-", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]
    return command


def _compile(command, target):
    print("Building the simulated CUDA device, which takes about a minute.", file=sys.stderr, flush=True)
    unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    unfinished = target.with_suffix(".tmp")
    try:
        subprocess.run([*command, "-o", unfinished], input=unit, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The simulated CUDA device did not build. It needs a C++20 compiler and Python's headers: {error}")
    unfinished.rename(target)
