"""Attention over documents against its formula in float64, on every kernel that this machine runs."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from fusion.exact import assert_computes, each_dtype, kernel_device, with_gradients  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from phalanx.model.fusion import DocumentMask, causal_attention
from phalanx.model.fusion.attention import kernels, tiled
from phalanx.model.fusion.dispatch import has_kernels, lacks_amx_build

each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu])])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "TILES", {"cpu": (24, 40), "cuda": (24, 40)})
    torch.manual_seed(0)


def draw_bounds(rng, batch, length, rate=0.02):
    return [at for at in range(batch * length + 1) if at % length == 0 or rng.random() < rate]


def visible(bounds, length, window=None):
    tokens = torch.arange(bounds[-1])
    documents = torch.cat([torch.full((end - start,), start) for start, end in pairwise(bounds)])
    distance, documents = (each.view(-1, 1, length, 1) - each.view(-1, 1, 1, length) for each in (tokens, documents))
    return (documents == 0) & (distance >= 0) & (distance < (window or length))


def exact(query, key, value, sinks=None, *, mask, scale, soft_cap=None):
    mask = mask.to(query.device)
    if sinks is None and soft_cap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * scale
    scores = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]] @ value


def ours(query, key, value, sinks=None, **options):
    return causal_attention(query, key, value, sinks=sinks, **options)


def draw_inputs(rng, length, dtype, device, widths=(6, 24, 64, 80)):
    batch, shared, group, width = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 3), rng.choice(widths)
    made = (torch.randn(batch, length, heads, width, device=device) for heads in (shared * group, shared, shared))
    return [each.to(dtype).transpose(1, 2) for each in made]


def assert_attends(inputs, bounds, *, window=None, or_as_well_as_torch=False, **options):
    length, device = inputs[0].shape[2], inputs[0].device
    function = partial(ours, mask=DocumentMask.of(bounds, length, device, window=window), **options)
    reference = partial(exact, mask=visible(bounds, length, window), **options)
    assert_computes(function, reference, *inputs, or_as_well_as_torch=or_as_well_as_torch)


@each_dtype
@pytest.mark.parametrize("packed", [False, True])
def test_attention_equals_torchs(device, dtype, packed):
    rng = random.Random(packed)
    for length in (5, 31, 32, 33, 256, 257, 600):  # around a tile, and a block of keys
        inputs = draw_inputs(rng, length, dtype, device)
        bounds = draw_bounds(rng, len(inputs[0]), length, 0.02 * packed)
        is_torchs_kernel = device == "cuda" or not has_kernels() or lacks_amx_build()
        assert_attends(inputs, bounds, scale=0.15, or_as_well_as_torch=is_torchs_kernel)


@each_device
@each_dtype
@pytest.mark.parametrize("seed", range(12))
def test_windows_soft_caps_sinks_and_wide_heads_in_any_mixture(place, dtype, seed):
    rng = random.Random(seed)
    length = rng.choice([7, 64, 130])
    inputs = draw_inputs(rng, length, dtype, place, widths=(8, 20, 64, 208, 256, 512))
    if seed % 2:
        inputs.append(torch.randn(inputs[0].shape[1], device=place).add(2).to(dtype))
    bounds = draw_bounds(rng, len(inputs[0]), length, rng.choice([0, 0.02, 0.3]))
    options = {"window": rng.choice([None, 2, 17, 50]), "soft_cap": rng.choice([None, None, 1.5])}
    assert_attends(inputs, bounds, scale=inputs[0].shape[-1] ** -0.5, or_as_well_as_torch=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype", "options", "kernel"),
    [
        (64, torch.bfloat16, {}, "_FlashKernel"),
        (256, torch.float16, {"sinks": True, "window": 9}, "_FlashKernel"),
        (512, torch.bfloat16, {}, "TiledKernel"),
        (64, torch.bfloat16, {"soft_cap": 2.0}, "TiledKernel"),
        (64, torch.float32, {}, "TiledKernel"),
    ],
)
def test_a_gpu_takes_flash_attention_where_it_can(width, dtype, options, kernel, monkeypatch):
    chosen, options = [], dict(options)
    monkeypatch.setattr(
        "phalanx.model.fusion.attention.operator.choose_kernel",
        lambda problem: chosen.append(kernels.choose_kernel(problem)) or chosen[-1],
    )
    inputs = [torch.randn(2, 70, heads, width, device="cuda").to(dtype).transpose(1, 2) for heads in (4, 2, 2)]
    inputs += [torch.randn(4, device="cuda").to(dtype)] * options.pop("sinks", False)
    assert_attends(inputs, [0, 30, 70, 140], scale=width**-0.5, or_as_well_as_torch=True, **options)
    assert [type(each).__name__ for each in chosen] == [kernel] * 2


@each_device
def test_values_may_be_narrower_than_keys(place):
    query, key, value = torch.randn(3, 1, 2, 50, 24, device=place)
    mask, grad = DocumentMask.of([0, 20, 50], 50, place), torch.randn(1, 2, 50, 16, device=place)
    functions = partial(ours, mask=mask, scale=0.2), partial(exact, mask=visible([0, 20, 50], 50), scale=0.2)
    torch.testing.assert_close(*(with_gradients(each, (query, key, value[..., :16]), grad) for each in functions))


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_drops_what_forward_dropped(place, dtype):
    """With one-hot values, the result is the attention weights themselves."""
    query, key = torch.randn(2, 1, 2, 64, 64, device=place).to(dtype)
    value, grad = torch.eye(64, device=place).to(dtype).repeat(1, 2, 1, 1), torch.randn_like(query)
    dropping = partial(ours, mask=DocumentMask.of([0, 44, 64], 64, place), scale=0.1, dropout=0.25)
    found = with_gradients(dropping, (query, key, value), grad)
    kept, mask = found[0] != 0, visible([0, 44, 64], 64).to(place)
    assert 0.7 < kept.sum() / (2 * mask.sum()) < 0.8
    assert not torch.equal(dropping(query, key, value) != 0, kept)

    def dropping_the_same(query, key, value):
        return (query @ key.mT * 0.1).masked_fill(~mask, -torch.inf).softmax(-1) * kept / 0.75 @ value

    expected = with_gradients(dropping_the_same, [each.double() for each in (query, key, value)], grad)
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual - wanted).norm() <= (1e-5 if dtype == torch.float32 else 0.01) * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_other_code_sees_the_dense_mask(dtype):
    mask, expected = DocumentMask.of([0, 3, 9, 18], 9, "cpu", window=4, dtype=dtype), visible([0, 3, 9, 18], 9, 4)
    if dtype != torch.bool:
        expected = torch.where(expected, 0, torch.finfo(dtype).min).to(dtype)
    torch.testing.assert_close(mask[:, :, 2:], expected[:, :, 2:])
    torch.testing.assert_close(torch.ones(9) * mask.detach(), torch.ones(9) * expected)


def test_a_mask_that_was_changed_in_place_is_obeyed():
    inputs, mask = torch.randn(3, 1, 2, 40, 8), DocumentMask.of([0, 10, 40], 40, "cpu")
    expected = visible([0, 10, 40], 40)
    for each in (mask, expected):
        each[..., 30, 2] = True
    torch.testing.assert_close(ours(*inputs, mask=mask, scale=0.2), exact(*inputs, mask=expected, scale=0.2))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("bounds", [[0, 40, 80], [0, 11, 40, 80]])
def test_attention_lays_out_its_result_as_torch_does(device, order, bounds):
    """A model may call `view` on it."""
    if device == "cuda":
        pytest.skip("torch's own kernels for GPUs disagree")
    inputs = [torch.empty_permuted((2, 3, 40, 8), order).normal_() for _ in range(3)]
    functions = partial(ours, mask=DocumentMask.of(bounds, 40, device)), partial(exact, mask=visible(bounds, 40))
    found, torchs = (with_gradients(partial(function, scale=0.2), inputs, inputs[0]) for function in functions)
    torch.testing.assert_close(found, torchs)
    assert found[0].stride() == torchs[0].stride()


@pytest.mark.parametrize("bounds", [[0, 9], [0, 4, 9]])
def test_a_script_that_asks_for_the_formula_can_differentiate_attention_twice(device, bounds):
    def penalty(function, mask, *inputs):
        out = function(*inputs, mask=mask, scale=0.2)
        return torch.autograd.grad(out.square().sum(), inputs[0], create_graph=True)[0]

    functions = partial(penalty, ours, DocumentMask.of(bounds, 9, device)), partial(penalty, exact, visible(bounds, 9))
    with sdpa_kernel(SDPBackend.MATH):
        assert_computes(*functions, *torch.randn(3, 1, 2, 9, 8, device=device))


@pytest.mark.parametrize("window", [None, 100])
def test_huge_scores_do_not_overflow(device, window):
    query, key, value = (torch.randn(1, 1, 300, 16, device=device) for _ in range(3))
    attend = partial(ours, mask=DocumentMask.of([0, 300], 300, device, window=window), scale=1.0)
    out, *_ = with_gradients(attend, (1e6 * query, 1e6 * key, value), value)
    scores = (query @ key.mT).masked_fill(~visible([0, 300], 300, window).to(device), -torch.inf)
    torch.testing.assert_close(out[0, 0], value[0, 0, scores[0, 0].argmax(1)])


@each_device
def test_the_operator_keeps_its_promises_to_the_compiler(place):
    inputs = [torch.randn(2, 40, heads, 8, device=place).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    mask, sinks = DocumentMask.of([0, 20, 40, 80], 40, place), torch.randn(4, device=place, requires_grad=True)
    for window in (None, 7):
        arguments = (*inputs, sinks, mask.bounds, mask.cu_seqlens, None, 0.3, window, None, 0.0)
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        assert set(torch.library.opcheck(torch.ops.phalanx.attend, arguments, test_utils=checks).values()) == {
            "SUCCESS"
        }
