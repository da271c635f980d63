"""The fork server that the tests' ranks come from, and the choice of tests for each of make's targets."""

import re
import sys

import torch

from support.ranks import run_ranks
from support.slow import SLOW_FILES, TESTS


def state_at_start():
    return "support.preload" in sys.modules, torch.cuda.is_initialized()


def test_ranks_start_preloaded_and_without_a_cuda_context():
    """multiprocessing ignores an ImportError while it preloads, which would only make every test slow."""
    assert run_ranks(1, state_at_start) == [(True, False)]


def test_every_slow_file_exists():
    assert not [path for path in SLOW_FILES if not path.is_file()]


def test_the_core_gpu_tests_are_where_make_looks_for_them():
    marked = [
        path for path in TESTS.rglob("test_*.py") if re.search(r"mark\.gpu_core|CORE_ON_[N]CCL", path.read_text())
    ]
    assert {path.parent.name for path in marked} == {"gpu"}
