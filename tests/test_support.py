"""The fork server that the tests' ranks come from, and the choice of tests for each of make's targets."""

import re
import sys

import torch

from support.ranks import run_ranks
from support.slow import SLOW, TESTS


def state_at_start():
    return "support.preload" in sys.modules, torch.cuda.is_initialized()


def test_ranks_start_preloaded_and_without_a_cuda_context():
    """multiprocessing ignores an ImportError while it preloads, which would only make every test slow."""
    assert run_ranks(1, state_at_start) == [(True, False)]


def is_defined(name):
    file, _, function = name.partition("[")[0].partition("::")
    return (TESTS / file).is_file() and (not function or f"def {function}(" in (TESTS / file).read_text("utf-8"))


def test_the_list_of_slow_tests_names_none_that_was_renamed_or_removed():
    assert [name for name in SLOW if not is_defined(name)] == []


def test_the_core_gpu_tests_are_where_make_looks_for_them():
    marked = [
        path
        for path in TESTS.rglob("test_*.py")
        if re.search(r"mark\.gpu_core|CORE_ON_[N]CCL", path.read_text("utf-8"))
    ]
    assert {path.parent.name for path in marked} == {"gpu"}
