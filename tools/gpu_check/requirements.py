"""What the GPU tests, the benchmarks and the extension's build require, according to pyproject.toml."""

import re
import tomllib

from gpu_check import ROOT

_SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = _SETTINGS["project"]
NEVER_REPLACED = ("torch", "triton")  # the machine's builds match its driver
BUILD_PROGRAMS = ("cmake", "ninja")  # scikit-build-core takes them from PATH, or else from these wheels
_TEST_TOOLS = ("pytest", "hypothesis")  # the rest of the dev extra serves the linters and tests that need no GPU


def name_of(requirement: str) -> str:
    """The normalized name of the package, as in "huggingface-hub" for "Huggingface_Hub>=1"."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def project_requirements() -> list[str]:
    for_tests = [line for line in PROJECT["optional-dependencies"]["dev"] if name_of(line).startswith(_TEST_TOOLS)]
    lines = [*PROJECT["dependencies"], *for_tests, *_SETTINGS["build-system"]["requires"]]
    return [line for line in lines if name_of(line) not in NEVER_REPLACED]
