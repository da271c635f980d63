"""Adam's kernel updates many slices in one launch, with a factor that only the device knows."""

import copy
import importlib
import importlib.util
import math

import pytest
import torch
from cuda_kernels import without_a_gpu
from torch.testing import assert_close

from phalanx.optim.fused import AdamSettings, AdamSlice, adam_update
from phalanx.runtime import moments

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton, which is for Linux")


def launch(*arguments):
    importlib.import_module("phalanx.optim.cuda_kernel").launch(*arguments)


def new_slice(form, numel, step):
    zeros = torch.zeros(numel)
    stored = moments.encode(zeros, zeros) if form == torch.int8 else (*(zeros.to(form, copy=True) for _ in "12"), None)
    grad, blank = torch.randn(numel).bfloat16(), zeros.bfloat16()
    return AdamSlice(torch.randn(numel), *stored[:2], grad, blank, step, stored[2], counter=2**32 - step)


def compare(form, lengths):
    """Betas of one half and short gradients leave the moments no room to round otherwise than in the native kernel."""
    torch.manual_seed(0)
    ours = [new_slice(form, numel, 1 + index % 3) for index, numel in enumerate(lengths)]
    settings = [AdamSettings(0.01 * (1 + index), 0.5, 0.5, 1e-8, 0.1 * (index % 2), True) for index in range(len(ours))]
    expected = copy.deepcopy(ours)
    for scale in (math.nan, 0.5):
        launch(ours, settings, torch.tensor(scale))
        if not math.isnan(scale):
            adam_update(expected, settings, scale)
        for found, wanted in zip(ours, expected, strict=True):
            assert_close(found.master, wanted.master, rtol=1e-6, atol=1e-6)
            assert torch.equal(found.copy, found.master.bfloat16())
            for name in ("exp_avg", "exp_avg_sq", "scales"):
                assert_close(getattr(found, name), getattr(wanted, name), rtol=0, atol=0)


def launch_round_slices():
    settings = [AdamSettings(0.01, 0.9, 0.99, 1e-8, 0.1, True)] * 2
    launch([new_slice(torch.float32, numel, 1) for numel in (64, 4096)], settings, torch.tensor(0.5))


def test_slices_with_their_own_settings_and_steps_are_updated_or_skipped_together():
    with without_a_gpu.worker(without_a_gpu.use_the_interpreter) as call:
        for form in (torch.float32, torch.bfloat16, torch.int8):
            call(compare, form, [4099, 1, 2048, 300])
        call(compare, torch.float32, [16 * (1 + index % 4) for index in range(33)])


@pytest.mark.slow
def test_round_slices_are_moved_with_wide_loads_and_stores(tmp_path):
    with without_a_gpu.worker(without_a_gpu.use_the_compiler, tmp_path) as call:
        [kernel] = call(without_a_gpu.compile_launches, 90, launch_round_slices)
    stores = [line for line in kernel.ptx.splitlines() if "st.global" in line]
    assert stores and all(".v" in line for line in stores)
