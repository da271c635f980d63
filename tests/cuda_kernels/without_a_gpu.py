"""Runs Triton without a GPU, in a process of its own: either its compiler alone, or its interpreter.

Triton chooses between the two as it is imported, so this module imports it only inside functions.
"""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import phalanx


@dataclass
class Compiled:
    name: str
    ptx: str
    cubin_bytes: int


@contextmanager
def worker(setup, *arguments):
    """Yields a function that calls its first argument in that process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), setup, arguments) as pool:
        yield lambda function, *given: pool.submit(function, *given).result()


def use_the_compiler(cache):
    os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache))


def use_the_interpreter():
    """The interpreter truncates to bf16 where a GPU rounds to nearest even, so torch does those casts for it."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return torch.tensor(values).view(torch.bfloat16).float().numpy()
        return usual(values, source, target, rounding)

    usual, interpreter._convert_float = interpreter._convert_float, convert
    np.seterr(all="ignore")  # a GPU overflows in silence


def compile_launches(capability, launch, *arguments):
    """Calls `launch`, and returns the kernels that it would have run on a GPU of that compute capability."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    def compile_only(function, *given, warmup, **options):
        kernel = usual(function, *given, warmup=True, **options)
        compiled.append(Compiled(function.__name__, kernel.asm["ptx"], len(kernel.asm["cubin"])))

    usual, compiled = JITFunction.run, []
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # a function keeps one target for each device
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    with mock.patch.object(JITFunction, "run", compile_only):
        launch(*arguments)
    return compiled


def kernels_launched_by(call, *arguments):
    """Their names. It needs the interpreter."""
    from triton.runtime.interpreter import GridExecutor

    with mock.patch.object(GridExecutor, "__call__", autospec=True, side_effect=GridExecutor.__call__) as launches:
        call(*arguments)
    return {launch.args[0].fn.__name__ for launch in launches.call_args_list}


def kernels_of_the_package():
    """The names of all Triton functions that no other one calls."""
    from triton.runtime import JITFunction

    functions, root = [], Path(phalanx.__file__).parent
    for path in root.rglob("*.py"):
        if "import triton" in path.read_text() or "from triton" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            for value in vars(module).values():
                while type(value).__module__.startswith("triton.") and hasattr(value, "fn"):  # through an autotuner
                    functions += [value.fn] if isinstance(value, JITFunction) else []
                    value = value.fn
    called = {name for function in functions for name in function.__code__.co_names}
    return {function.__name__ for function in functions} - called
