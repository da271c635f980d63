"""Attention, the norm and the gate against torch in float64, on every kernel variant that this machine runs."""

import random
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from phalanx import native
from phalanx.errors import PhalanxWarning
from phalanx.fusion import causal_attention, cross_entropy_, rms_norm, rotate, swiglu
from phalanx.fusion.calls import _cuda_kernels, has_kernels, misses_amx

VARIANTS = native.extension.variants() if has_kernels() else []
# Of a whole result's norm. A narrow type allows for three roundings, of half a unit in the last place each.
ERRORS = {torch.float32: 3e-6, torch.bfloat16: 3 * 2**-9, torch.float16: 3 * 2**-12}
each_type = pytest.mark.parametrize("dtype", ERRORS, ids=str)


@pytest.fixture(params=[*VARIANTS, "unbuilt", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    if request.param == "unbuilt":
        monkeypatch.setattr(native, "extension", None)
    elif request.param in VARIANTS:
        native.extension.use_variant(request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    torch.set_num_threads(threads)
    if request.param in VARIANTS:
        native.extension.use_variant(VARIANTS[0])


def with_gradients(function, inputs, grad):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def assert_computes(function, reference, *inputs, or_as_well_as_torch=False):
    grad = torch.randn_like(inputs[0])
    expected = with_gradients(reference, [each.double() for each in inputs], grad)
    torchs = with_gradients(reference, inputs, grad) if or_as_well_as_torch else expected
    for actual, exact, theirs in zip(with_gradients(function, inputs, grad), expected, torchs, strict=True):
        assert actual.dtype == inputs[0].dtype
        assert (actual - exact).norm() <= max(ERRORS[actual.dtype] * exact.norm(), (theirs - exact).norm())


def packed_mask(draw, rows, length, device):
    numbers = torch.tensor([[draw.random() < 0.02 for _ in range(length)] for _ in range(rows)], device=device).cumsum(
        1
    )
    return (numbers[:, None, :, None] == numbers[:, None, None]).tril()


def attention_inputs(draw, length, dtype, device):
    rows, shared, group, width = (
        draw.randint(1, 2),
        draw.randint(1, 2),
        draw.randint(1, 3),
        draw.choice([6, 24, 64, 80]),
    )
    made = (torch.randn(rows, length, heads, width, device=device) for heads in (shared * group, shared, shared))
    return [each.to(dtype).transpose(1, 2) for each in made]


def exact_attention(*tensors, mask, scale):
    return scaled_dot_product_attention(*tensors, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


@each_type
@pytest.mark.parametrize("packed", [False, True])
def test_attention_equals_torchs(device, dtype, packed):
    draw = random.Random(packed)
    for length in (5, 31, 32, 33, 256, 257, 600):  # around a tile, and a block of keys
        inputs = attention_inputs(draw, length, dtype, device)
        options = {"mask": packed_mask(draw, len(inputs[0]), length, device) if packed else None, "scale": 0.15}
        functions = partial(causal_attention, **options), partial(exact_attention, **options)
        is_torchs_kernel = device == "cuda" or not has_kernels() or misses_amx()
        assert_computes(*functions, *inputs, or_as_well_as_torch=is_torchs_kernel)


@pytest.mark.parametrize("change", ["a window", "a hole", "a later token"])
def test_a_mask_that_says_more_than_documents_is_obeyed_even_if_changed_in_place(device, change):
    inputs = attention_inputs(random.Random(0), 40, torch.bfloat16, device)
    mask = torch.ones(len(inputs[0]), 1, 40, 40, dtype=torch.bool, device=device).tril()
    causal_attention(*inputs, mask, 0.2)
    if change == "a window":
        mask.triu_(-7)
    else:
        mask[..., 2, 0 if change == "a hole" else 30].logical_not_()
    assert torch.equal(causal_attention(*inputs, mask, 0.2), exact_attention(*inputs, mask=mask, scale=0.2))


def test_a_mask_that_is_refilled_through_numpy_is_read_again():
    inputs, mask = torch.randn(3, 1, 2, 40, 8), torch.ones(1, 1, 40, 40, dtype=torch.bool).tril()
    causal_attention(*inputs, mask, 0.2)
    mask.numpy()[..., 9:, :9] = False
    torch.testing.assert_close(causal_attention(*inputs, mask, 0.2), exact_attention(*inputs, mask=mask, scale=0.2))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("packed", [False, True])
def test_attention_lays_out_its_result_as_torch_does(device, order, packed):
    """A model may call `view` on it."""
    if device == "cuda":
        pytest.skip("torch's own kernels for cards disagree")
    inputs = [torch.empty_permuted((2, 3, 40, 8), order).normal_() for _ in range(3)]
    mask = packed_mask(random.Random(0), 2, 40, device) if packed else None
    functions = (partial(function, mask=mask, scale=0.2) for function in (causal_attention, exact_attention))
    ours, torchs = (with_gradients(function, inputs, inputs[0]) for function in functions)
    torch.testing.assert_close(ours, torchs)
    assert ours[0].stride() == torchs[0].stride()


def test_a_script_that_asks_for_the_formula_can_differentiate_attention_twice(device):
    def penalty(function, *inputs):
        out = function(*inputs, mask=None, scale=0.2)
        return torch.autograd.grad(out.square().sum(), inputs[0], create_graph=True)[0]

    inputs = torch.randn(3, 1, 2, 9, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        assert_computes(partial(penalty, causal_attention), partial(penalty, exact_attention), *inputs)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients(device, fault):
    """The loss scale depends on it."""
    attend = partial(causal_attention, mask=None, scale=0.3), [(1, 2, 40, 8)] * 3
    for function, shapes in (attend, (swiglu, [(3, 40)] * 2), (partial(rms_norm, eps=1e-5), [(3, 40), (40,)])):
        for place in range(len(shapes) + 1):
            *inputs, grad = tensors = [torch.rand(shape, device=device) for shape in (*shapes, shapes[0])]
            tensors[place].view(-1)[-1] = fault
            assert not all(each.isfinite().all() for each in with_gradients(function, inputs, grad)[1:])


def test_huge_scores_do_not_overflow(device):
    query, key, value = (torch.randn(1, 1, 300, 16, device=device) for _ in range(3))
    out = causal_attention(1e6 * query, 1e6 * key, value, None, 1.0)
    scores = (query @ key.mT).masked_fill(torch.ones(300, 300, device=device).triu(1) > 0, -torch.inf)
    torch.testing.assert_close(out[0, 0], value[0, 0, scores[0, 0].argmax(1)])


def exact_norm(hidden, weight):
    return hidden * weight / (hidden.square().mean(-1, keepdim=True) + 0.01).sqrt()


def exact_gate(gate, up):
    return silu(gate) * up


@each_type
@pytest.mark.parametrize("shape", [(7,), (3, 16), (2, 70, 333)])
def test_the_norm_and_the_gate_equal_their_formulas(device, dtype, shape):
    hidden, other = ((size * torch.randn(*shape, 2, device=device)).to(dtype)[..., 0] for size in (30, 1))
    assert_computes(partial(rms_norm, eps=0.01), exact_norm, hidden, torch.randn(shape[-1], device=device).to(dtype))
    assert_computes(swiglu, exact_gate, hidden, other)


@pytest.mark.gpu
def test_a_card_runs_the_kernels_and_not_their_formulas():
    heads = torch.randn(1, 2, 3, 8, device="cuda", requires_grad=True)
    results = swiglu(heads, heads), rotate(heads, *heads.detach()[0, :, None])
    assert [type(each.grad_fn).__name__ for each in results] == ["_GateBackward", "_RotationBackward"]


def without_a_compiler(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(("kernel", "words"), [(without_a_compiler, "no C compiler"), (lambda *_: None, "not close")])
def test_triton_kernels_that_fail_or_miscompute_give_way_with_a_warning(kernel, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "phalanx.fusion.cuda_kernels", SimpleNamespace(swiglu=kernel))
    monkeypatch.delattr("phalanx.fusion.cuda_kernels", raising=False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with pytest.warns(PhalanxWarning, match=words):
        assert _cuda_kernels.__wrapped__(torch.device("cpu")) is None


@each_type
@pytest.mark.parametrize("classes", [2, 37, 50_000])
def test_cross_entropy_turns_the_logits_into_their_gradient(device, dtype, classes):
    if device == "cpu" and not has_kernels():
        pytest.skip("the head widens its logits and calls torch")
    logits = (5 * torch.randn(9, classes) - 300).to(device, dtype)
    labels = torch.randint(classes // 2, classes, (9,), device=device)
    logits[0, : classes // 2] = -torch.inf
    summed = partial(cross_entropy, target=labels, reduction="sum")
    loss, grad = with_gradients(summed, [logits.double()], torch.ones((), device=device))
    kept = logits.clone()
    assert cross_entropy_(logits, labels, trains=False).item() == pytest.approx(loss.item(), rel=1e-6)
    assert torch.equal(logits, kept)
    assert cross_entropy_(logits, labels, trains=True).item() == pytest.approx(loss.item(), rel=1e-6)
    assert (logits - grad).norm() <= ERRORS[dtype] * grad.norm()
    for fault in (torch.nan, torch.inf):
        logits = kept.clone()
        logits[3, -1] = fault
        assert cross_entropy_(logits, labels, trains=True).isnan() and logits[3].isnan().any()
    if device == "cpu":  # a card's assertion would end the process's use of it
        with pytest.raises(IndexError, match=f"{classes} classes"):
            cross_entropy_(kept, torch.full((9,), classes), trains=True)


@each_type
@pytest.mark.parametrize(("rows_of_angles", "width"), [(1, 2), (3, 64), (1, 80)])
def test_the_rotation_equals_transformers(device, dtype, rows_of_angles, width):
    heads = torch.randn(3, 2, 45, width, device=device).to(dtype)
    cos, sin = torch.randn(2, rows_of_angles, 45, width, device=device).to(dtype)

    def exact(given):
        return apply_rotary_pos_emb(given, given, cos.double(), sin.double())[0]

    for laid_out in (heads, heads.transpose(1, 2).contiguous().transpose(1, 2)):
        assert_computes(partial(rotate, cos=cos, sin=sin), exact, laid_out)


def test_the_norm_and_the_gate_can_be_differentiated_twice(device):
    def penalty(function, *inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)[0]

    hidden, other = torch.randn(2, 5, 24, device=device)
    assert_computes(partial(penalty, partial(rms_norm, eps=0.01)), partial(penalty, exact_norm), hidden, other[0])
    assert_computes(partial(penalty, swiglu), partial(penalty, exact_gate), hidden, other)


@pytest.mark.skipif(not VARIANTS, reason="this CPU uses torch's kernels")
def test_no_bit_depends_on_the_number_of_threads():
    hidden, other = torch.randn(2, 3, 2, 300, 64)
    attend = partial(causal_attention, mask=None, scale=0.1), (hidden, other, other)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        calls = (attend, (swiglu, (hidden, other)), (partial(rms_norm, eps=0.01), (hidden, other[0, 0, 0])))
        results.append([with_gradients(*call, other) for call in calls])
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
