"""The fused update and the norm against plain PyTorch, on every kernel variant that this CPU runs."""

import math
import os
import random
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from phalanx.errors import PhalanxWarning
from phalanx.optim.fused import AdamSettings, AdamSlice, _cuda_kernel, adam_update
from phalanx.parallel.zero.grad_sums import accumulate
from phalanx.runtime import moments, native
from phalanx.runtime.norm import sum_of_squares
from support.ranks import run_ranks

TYPES = [torch.float32, torch.bfloat16, torch.float16]
VARIANTS = native.extension.variants() if native.extension else []
ADAMW = AdamSettings(lr=1e-2, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, decoupled=True)
CPU = torch.device("cpu")


@pytest.fixture(params=[*VARIANTS, "unbuilt", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    threads = torch.get_num_threads()
    if request.param == "unbuilt":
        monkeypatch.setattr(native, "extension", None)
        monkeypatch.setattr(native, "_reported", True)
    elif request.param in VARIANTS:
        native.extension.use_variant(request.param)
    yield torch.device("cuda") if request.param == "cuda" else CPU
    torch.set_num_threads(threads)
    if request.param in VARIANTS:
        native.extension.use_variant(VARIANTS[0])


def fresh_slice(master, grad, copy_type=None):
    copy = copy_type and torch.empty_like(master, dtype=copy_type)
    return AdamSlice(master.clone(), torch.zeros_like(master), torch.zeros_like(master), grad, copy, 1)


def test_the_extension_is_built():
    assert VARIANTS[-1:] == ["portable"]


@pytest.mark.parametrize("seed", range(6))
def test_updates_match_torch(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1 + seed % 3)
    settings = AdamSettings(
        1e-2, draw.choice([0.0, 0.9]), draw.choice([0.95, 0.999]), 1e-6, seed // 2 / 20, seed % 2 > 0
    )
    fences = []

    def fenced(numel, dtype):
        """Zeros at any alignment, between values that must survive."""
        start = draw.randint(1, 17)
        whole = torch.full((start + numel + 17,), 7.0, dtype=dtype, device=device)
        fences.extend([whole[:start], whole[start + numel :]])
        return whole[start : start + numel].zero_()

    slices = []
    for numel in [0, 1, 3, 15, 16, 17, 33, 1000, 4099, draw.choice([300_001, 1_100_003])]:
        state = [fenced(numel, torch.float32) for _ in range(3)]
        copy_type = draw.choice([*TYPES, None])
        slices.append(AdamSlice(*state, fenced(numel, draw.choice(TYPES)), copy_type and fenced(numel, copy_type), 0))
    weights = [part.master.normal_().clone() for part in slices]
    reference = (torch.optim.AdamW if settings.decoupled else torch.optim.Adam)(
        weights, settings.lr, (settings.beta1, settings.beta2), settings.eps, settings.weight_decay, foreach=False
    )
    for scale in (1.0, 0.37, 1 / 1024, 1.0):
        used = [part for part in slices if part.step == 0 or draw.random() < 0.7]  # so that their steps differ
        reference.zero_grad()
        for part, weight in zip(slices, weights, strict=True):
            if any(part is other for other in used):
                part.step += 1
                # With the weight's sign, so that Adam's L2 term cannot cancel it and magnify a rounding.
                weight.grad = part.grad.normal_().copysign_(weight).float() * scale
        before = [part.grad.clone() for part in used]
        adam_update(used, settings, scale)
        reference.step()
        assert all(torch.equal(part.grad, grad) for part, grad in zip(used, before, strict=True))
    for part, weight in zip(slices, weights, strict=True):
        torch.testing.assert_close(part.master, weight, rtol=1e-6, atol=1e-6)
        torch.testing.assert_close(part.exp_avg, reference.state[weight]["exp_avg"], rtol=1e-6, atol=1e-6)
        torch.testing.assert_close(part.exp_avg_sq, reference.state[weight]["exp_avg_sq"], rtol=1e-5, atol=1e-9)
        assert part.copy is None or torch.equal(part.copy, part.master.to(part.copy.dtype))
    assert all(fence.eq(7).all() for fence in fences)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_copies_round_as_torch_does(device, dtype):
    """Every high half of a float, with low halves on and around each format's ties: subnormals and NaNs too."""
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000])
    master = ((torch.arange(-(1 << 15), 1 << 15)[:, None] << 16) | low).int().view(torch.float32).flatten().to(device)
    part = fresh_slice(master, torch.zeros_like(master), dtype)
    adam_update([part], AdamSettings(0.0, 0.9, 0.999, 1e-8, 0.0, True), 1.0)
    torch.testing.assert_close(part.copy, master.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_gradient_value_is_read_exactly(device, dtype):
    grad = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).to(device)
    grad = grad[grad.isfinite()]
    part = fresh_slice(torch.zeros_like(grad, dtype=torch.float32), grad)
    adam_update([part], AdamSettings(0.0, 0.0, 0.999, 1e-8, 0.0, True), 1.0)
    assert torch.equal(part.exp_avg, grad.float())


def test_the_sum_of_squares_is_accurate_for_any_thread_count(device):
    torch.manual_seed(0)
    tensors = [torch.randn(n + 1, device=device).to(dtype)[1:] for dtype in TYPES for n in (0, 1, 31, 33, 700_001)]
    totals = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        totals.append(sum_of_squares(tensors, device))
    expected = sum(tensor.double().square().sum() for tensor in tensors)
    torch.testing.assert_close(totals[0], expected, rtol=1e-12 if device == CPU else 1e-6, atol=0)
    assert totals[0] == totals[1] == totals[2]
    assert sum_of_squares([], device) == 0


@pytest.mark.parametrize("dtype", TYPES)
def test_the_sum_of_squares_shows_overflow(device, dtype):
    for place in (0, 40, 66):
        values = torch.ones(67, dtype=dtype, device=device)
        values[place] = -math.inf
        assert sum_of_squares([values], device) == math.inf
        values[place] = math.nan
        assert sum_of_squares([values], device).isnan()


@pytest.mark.parametrize("dtype", TYPES)
def test_a_narrow_gradient_is_added_as_torch_adds_it(device, dtype):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    flat = [torch.randn(n + 1, device=device).to(dtype)[1:] for n in (0, 1, 33, 700_001)]
    square = torch.randn(5, 5, device=device).to(dtype)
    for term in (*flat, square.T, square[:1].expand(5, 5), square.to_sparse()):
        total = torch.randn(term.shape, device=device)
        expected = total + term.to_dense().float()
        accumulate(total, term)
        assert torch.equal(total, expected)


def test_all_variants_update_to_the_same_bits():
    master, grad, results = torch.randn(10_007), torch.randn(10_007).bfloat16(), []
    for variant in reversed(VARIANTS):
        native.extension.use_variant(variant)
        adam_update([part := fresh_slice(master, grad)], ADAMW, 0.3)
        results.append(part.master)
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_slice_that_would_corrupt_memory_is_refused():
    for grad in (torch.ones(7), torch.ones(16)[::2], torch.ones(8).double(), torch.ones(8, device="meta")):
        with pytest.raises(ValueError, match="Adam cannot use"):
            adam_update([fresh_slice(torch.ones(8), grad)], ADAMW, 1.0)


def test_a_missing_extension_warns_once(monkeypatch):
    monkeypatch.setattr(native, "extension", None)
    monkeypatch.setattr(native, "_reported", False)
    with pytest.warns(PhalanxWarning, match="pip install") as caught:
        sum_of_squares([torch.ones(3)], CPU)
        adam_update([fresh_slice(torch.ones(8), torch.ones(8))], ADAMW, 1.0)
    assert len(caught) == 1


def update_in_parent_and_child():
    part = fresh_slice(torch.ones(1 << 20), torch.ones(1 << 20))
    torch.set_num_threads(2)
    adam_update([part], ADAMW, 1.0)
    with warnings.catch_warnings(action="ignore"):  # newer Pythons advise against what this tests
        child = os.fork()
    if child == 0:
        try:
            adam_update([part], ADAMW, 1.0)
        finally:
            os._exit(int(part.master[-1] > 0.98))
    return os.waitpid(child, 0)[1]


def test_threads_work_after_a_fork():
    assert run_ranks(1, update_in_parent_and_child, limit=30) == [0]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_gpu_kernel_is_used_only_if_its_trial_comes_out_right(is_right, monkeypatch, recwarn):
    def launch(parts, settings, grad_scale):
        if not grad_scale.isnan():
            adam_update(parts, settings, grad_scale)
        parts[-1].copy.mul_(1 if is_right else 2)

    monkeypatch.setitem(sys.modules, "phalanx.optim.cuda_kernel", SimpleNamespace(launch=launch))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    assert _cuda_kernel.__wrapped__(CPU) is (launch if is_right else None)
    assert any("Triton kernel fails" in str(each.message) for each in recwarn) != is_right


# Moments in bf16 and int8

NARROW = pytest.mark.parametrize("form", ["bf16", "int8"])


def narrow_slice(form, master, grad, counter=0):
    zeros = partial(torch.zeros, master.numel(), device=master.device)
    if form == "bf16":
        stored = zeros(dtype=torch.bfloat16), zeros(dtype=torch.bfloat16), None
    else:
        stored = moments.encode(zeros(), zeros())
    return AdamSlice(master.clone(), *stored[:2], grad, torch.empty_like(master).bfloat16(), 0, stored[2], counter)


def widened(part):
    if part.scales is None:
        return part.exp_avg.float(), part.exp_avg_sq.float()
    return moments.decode(part.exp_avg, part.exp_avg_sq, part.scales)


def advance(part, settings=ADAMW):
    part.step += 1
    part.counter += 0x9E3779B9
    adam_update([part], settings, 1.0)


def spread_values(numel, decades):
    """Values of very different sizes within a block, with zeros among them."""
    return torch.randn(numel) * 10 ** (torch.rand(numel) * -decades) * (torch.rand(numel) > 0.1)


@NARROW
@pytest.mark.parametrize("numel", [1, 63, 64, 1000, 600_001])
def test_narrow_moments_are_the_exact_ones_rounded_as_defined(device, form, numel):
    """Betas of one half and short gradients make the arithmetic the same with or without fused multiply-adds."""
    torch.manual_seed(numel)
    torch.set_num_threads(2)
    settings = AdamSettings(1e-2, 0.5, 0.5, 1e-8, 0.1, True)
    part = narrow_slice(form, torch.randn(numel).to(device), torch.zeros(numel).bfloat16().to(device), 2**32 - 9)
    for decades in (1, 4, 12) if numel < 10_000 else (3,):
        part.grad.copy_(spread_values(numel, decades))
        exact = AdamSlice(part.master.clone(), *widened(part), part.grad, None, part.step)
        advance(part, settings)
        advance(exact, settings)
        assert torch.equal(part.master, exact.master) and torch.equal(part.copy, part.master.bfloat16())
        noise = moments.rounding_noise(part.counter, numel, device)
        if form == "bf16":
            expected = *map(moments.round_to_bf16, widened(exact), noise), None
        else:
            expected = moments.encode(*widened(exact), noise)
        torch.testing.assert_close((part.exp_avg, part.exp_avg_sq, part.scales), expected, rtol=0, atol=0)


@NARROW
def test_changes_far_below_the_spacing_of_narrow_moments_are_not_lost(form):
    """Rounding to nearest would leave both moments where they began."""
    torch.manual_seed(0)
    slow = AdamSettings(0.0, 0.999, 0.999, 1e-8, 0.0, True)
    part = narrow_slice(form, torch.zeros(8192), grad := torch.rand(8192) + 0.5)
    advance(part, replace(slow, beta1=0.0, beta2=0.0))
    begun = widened(part)
    grad.mul_(0.75)
    for _ in range(500):
        advance(part, slow)
    for now, first, goal in zip(widened(part), begun, (grad, grad**2), strict=True):
        assert (now / goal.lerp(first, 0.999**500)).mean().item() == pytest.approx(1, abs=0.005)


@NARROW
def test_small_gradients_beside_large_ones_keep_the_size_of_their_steps(form):
    torch.manual_seed(0)
    sizes = 10 ** -torch.arange(4.0).repeat(1024)
    part = narrow_slice(form, torch.zeros(4096), grad := torch.zeros(4096))
    exact = fresh_slice(torch.zeros(4096), grad)
    exact.step = 0
    for _ in range(30):
        grad.normal_(0.3).mul_(sizes)
        advance(part)
        advance(exact)
    errors = (part.master - exact.master).view(-1, 4).norm(dim=0) / exact.master.view(-1, 4).norm(dim=0)
    assert errors.max() < (0.005 if form == "bf16" else 0.06), errors


@pytest.mark.parametrize("seed", range(8))
def test_int8_moments_survive_a_checkpoints_bf16_and_another_encoding(seed):
    torch.manual_seed(seed)
    numel, size = 20_000 + seed, 10.0 ** (15 - 5 * seed)
    root = spread_values(numel, [0.1, 1, 3, 20][seed % 4]) * size
    mean, square = root * spread_values(numel, 2 * seed), root**2
    first = moments.decode(*moments.encode(mean, square, moments.rounding_noise(seed, numel, CPU)))
    assert torch.equal(first[1] == 0, square == 0) and (first[1] >= square * 0.85)[square > 1e-36].all()
    again = moments.decode(*moments.encode(*(moment.bfloat16().float() for moment in first)))
    torch.testing.assert_close(again, first, rtol=0, atol=0)


def test_scales_that_would_corrupt_memory_are_refused():
    part = narrow_slice("int8", torch.ones(65), torch.ones(65))
    for wrong in (replace(part, scales=None), replace(part, scales=part.scales[:1])):
        with pytest.raises(ValueError, match="Adam cannot use"):
            advance(wrong)
