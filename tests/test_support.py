"""The fork server that the tests' ranks come from."""

import sys

import torch

from support.ranks import run_ranks


def state_at_start():
    return "support.preload" in sys.modules, torch.cuda.is_initialized()


def test_ranks_start_preloaded_and_without_a_cuda_context():
    """multiprocessing ignores an ImportError while it preloads, which would only make every test slow."""
    assert run_ranks(1, state_at_start) == [(True, False)]
