"""Runs the GPU tests and benchmarks on this Python without a network, and leaves its environment unchanged."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_check import ROOT
from gpu_check.install import using, with_first
from gpu_check.processes import run_limited

TESTS = {"core": "gpu_core", "tests": "gpu and not gpu_core"}  # each stage's markers
BENCHMARKS = ("packed", "accumulation", "widths", "lora", "zero0", "offload")
OPTIONAL = ("llama3-8b-lora",)
_MARKED = re.compile(rb"mark\.(simulated_)?gpu")
_DESCRIBE = """
import platform, torch, transformers
gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "no GPU"
print(f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}, {gpus}")
"""


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    output: str = "log.txt"  # the result file that receives its standard output


class Results:
    """A folder of text files. Runs append to them, so that stages run one at a time give one report."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def say(self, line: str) -> None:
        print(f"gpu-check: {line}", flush=True)
        with (self.folder / "summary.txt").open("a", encoding="utf-8") as file:
            print(line, file=file)

    def run(self, stage: Stage, environment: Mapping[str, str], limit: float) -> bool:
        """Returns whether the stage passed."""
        self.say(f"{stage.name}: started")
        started, earlier = time.monotonic(), len(self._outcomes())
        files = {"output": self.folder / stage.output, "errors": self.folder / "log.txt"}
        status = run_limited(stage.command, environment, limit, **files)
        verdict = {0: "passed", None: "STOPPED at its time limit"}.get(status, f"FAILED with status {status}")
        outcomes = self._outcomes()[earlier:]
        counts = "".join(f", {outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes)))
        self.say(f"{stage.name}: {verdict} after {time.monotonic() - started:.0f} s{counts}")
        return status == 0

    def _outcomes(self) -> list[str]:
        path = self.folder / "tests.txt"
        return [line.partition(" ")[0] for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def plan_stage(name: str, options: argparse.Namespace, *, simulated: bool) -> Stage:
    python = [sys.executable, "-m", "simulated_cuda", sys.executable] if simulated else [sys.executable]
    if name == "lengths":
        return Stage(name, [*python, "benchmarks/lengths.py", "--device=cuda"], "benchmarks.txt")
    if name not in TESTS:
        return Stage(name, [*python, "benchmarks/gpu.py", name, *shlex.split(options.bench_args)], "benchmarks.txt")
    # Other test files may import packages that were not brought along.
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if _MARKED.search(path.read_bytes())]
    workers = min(len(os.sched_getaffinity(0)) // 2, 8)  # most tests start two ranks
    command = [*python, "-m", "pytest", "-q", "-m", TESTS[name], f"-n{workers if workers > 1 else 0}"]
    command += ["-p", "gpu_check.pytest_lines", f"--lines-in={options.results}", "--continue-on-collection-errors"]
    return Stage(name, [*command, *shlex.split(options.test_args), *files])


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"by default {', '.join([*TESTS, *BENCHMARKS])}")
    private = ROOT / "build" / "gpu-check" / sys.implementation.cache_tag
    folders = {"wheels": ROOT / "gpu-wheels", "results": ROOT / "gpu-results", "private": private}
    for name, default in folders.items():
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), default=default, metavar="FOLDER")
    parser.add_argument("--limit", type=float, default=480, help="the seconds that each stage may take")
    parser.add_argument("--test-args", default="", help="more arguments for pytest")
    parser.add_argument("--bench-args", default="", help="more arguments for benchmarks/gpu.py")
    options, known = parser.parse_args(arguments), ["setup", *TESTS, *BENCHMARKS, *OPTIONAL, "lengths"]
    if unknown := [name for name in options.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {', '.join(known)}")
    options.stages = [name for name in options.stages or [*TESTS, *BENCHMARKS] if name != "setup"]
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the running stage is stopped too
        signal.signal(number, signal.default_int_handler)
    results = Results(options.results)
    results.say(f"--- {time.strftime('%Y-%m-%d %H:%M:%S %Z')}")
    found = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True, timeout=options.limit)
    if found.returncode:
        results.say(f"{sys.executable} needs torch and transformers: {found.stderr.strip().splitlines()[-1]}")
        return 1
    results.say(found.stdout.strip())
    if simulated := "no GPU" in found.stdout:
        results.say("The stages run on the simulated CUDA device, where times mean nothing.")

    setup = Stage("setup", [sys.executable, "-um", "gpu_check.install", str(options.wheels), str(options.private)])
    passed = {"setup": results.run(setup, with_first(os.environ, "PYTHONPATH", ROOT / "tools"), options.limit)}
    environment = using(options.private) | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "PYTHONUNBUFFERED": "1"}
    # src comes last, for when the build has failed.
    environment["PYTHONPATH"] += "".join(f"{os.pathsep}{ROOT / name}" for name in ("tools", "tests", "src"))
    for name in options.stages:
        passed[name] = results.run(plan_stage(name, options, simulated=simulated), environment, options.limit)
    failed = [name for name in passed if not passed[name]]
    results.say(f"Not passed: {', '.join(failed)}." if failed else "Every stage passed.")
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("gpu-check: interrupted")
