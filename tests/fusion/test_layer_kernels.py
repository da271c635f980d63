"""The norm, SwiGLU, rotary embeddings and the loss against torch in float64, on every kernel variant."""

import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fusion.exact import ERRORS, VARIANTS, assert_computes, each_dtype, kernel_device, with_gradients  # noqa: F401
from torch.nn.functional import cross_entropy, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from phalanx.errors import PhalanxWarning
from phalanx.model.fusion import DocumentMask, causal_attention, cross_entropy_, rms_norm, rotate, swiglu
from phalanx.model.fusion.dispatch import _cuda_kernels, has_kernels
from phalanx.model.fusion.rowwise import packed_swiglu, residual_rms_norm


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients(device, fault):
    """The loss scale depends on it."""
    attend = partial(causal_attention, mask=DocumentMask.of([0, 40], 40, device), scale=0.3), [(1, 2, 40, 8)] * 3
    for function, shapes in (attend, (swiglu, [(3, 40)] * 2), (partial(rms_norm, eps=1e-5), [(3, 40), (40,)])):
        for index in range(len(shapes) + 1):
            *inputs, grad = tensors = [torch.rand(shape, device=device) for shape in (*shapes, shapes[0])]
            tensors[index].view(-1)[-1] = fault
            assert not all(each.isfinite().all() for each in with_gradients(function, inputs, grad)[1:])


def exact_norm(hidden, weight):
    return hidden * weight / (hidden.square().mean(-1, keepdim=True) + 0.01).sqrt()


def exact_swiglu(gate, up):
    return silu(gate) * up


@each_dtype
@pytest.mark.parametrize("shape", [(7,), (3, 16), (2, 70, 333)])
def test_rms_norm_and_swiglu_equal_their_formulas(device, dtype, shape):
    hidden, other = ((size * torch.randn(*shape, 2, device=device)).to(dtype)[..., 0] for size in (30, 1))
    assert_computes(partial(rms_norm, eps=0.01), exact_norm, hidden, torch.randn(shape[-1], device=device).to(dtype))
    assert_computes(swiglu, exact_swiglu, hidden, other)


def after_residual(residual, addend, weight):
    return torch.sub(*residual_rms_norm(residual, addend, weight, 0.01))


def exact_residual(residual, addend, weight):
    total = residual if addend is None else residual + addend
    return exact_norm(total, weight) - total


def packed(both):
    return torch.cat([packed_swiglu(both)] * 2, -1)


def exact_packed(both):
    return torch.cat([exact_swiglu(*both.chunk(2, -1))] * 2, -1)


@each_dtype
@pytest.mark.parametrize("shape", [(7,), (2, 70, 333)])
def test_the_residual_norm_and_the_packed_swiglu_equal_their_formulas(device, dtype, shape):
    """The residual and its addend are small integers, whose sum no type rounds."""
    residual, addend = torch.randint(-2, 3, (*shape, 2), device=device).to(dtype).unbind(-1)
    weight = torch.randn(shape[-1], device=device).to(dtype)
    assert_computes(after_residual, exact_residual, residual, addend, weight)
    assert_computes(lambda x, w: after_residual(x, None, w), lambda x, w: exact_residual(x, None, w), residual, weight)
    assert_computes(partial(after_residual, weight=weight), partial(exact_residual, weight=weight), residual, addend)
    assert_computes(packed, exact_packed, torch.randn(*shape[:-1], 2 * shape[-1], device=device).to(dtype))


@pytest.mark.gpu
def test_a_gpu_runs_the_kernels_and_not_their_formulas():
    heads = torch.randn(1, 2, 3, 8, device="cuda", requires_grad=True)
    results = swiglu(heads, heads), rotate(heads, *heads.detach()[0, :, None])
    assert [type(each.grad_fn).__name__ for each in results] == ["_SwiGLUBackward", "_RotationBackward"]


def without_a_compiler(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(("kernel", "words"), [(without_a_compiler, "no C compiler"), (lambda *_: None, "not close")])
def test_triton_kernels_that_fail_or_miscompute_give_way_with_a_warning(kernel, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "phalanx.model.fusion.cuda_kernels", SimpleNamespace(swiglu=kernel))
    monkeypatch.delattr("phalanx.model.fusion.cuda_kernels", raising=False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with pytest.warns(PhalanxWarning, match=words):
        assert _cuda_kernels.__wrapped__(torch.device("cpu")) is None


@each_dtype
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
    assert cross_entropy_(logits, labels, trains=False).sum().item() == pytest.approx(loss.item(), rel=1e-6)
    assert torch.equal(logits, kept)
    assert cross_entropy_(logits, labels, trains=True).sum().item() == pytest.approx(loss.item(), rel=1e-6)
    assert (logits - grad).norm() <= ERRORS[dtype] * grad.norm()
    for fault in (torch.nan, torch.inf):
        logits = kept.clone()
        logits[3, -1] = fault
        assert cross_entropy_(logits, labels, trains=True)[3].isnan() and logits[3].isnan().any()
    if device == "cpu":  # a GPU's assertion would end the process's use of it
        with pytest.raises(IndexError, match=f"{classes} classes"):
            cross_entropy_(kept, torch.full((9,), classes), trains=True)


@each_dtype
@pytest.mark.parametrize(("angle_batch", "width"), [(1, 2), (3, 64), (1, 80)])
def test_the_rotation_equals_transformers(device, dtype, angle_batch, width):
    heads = torch.randn(3, 2, 45, width, device=device).to(dtype)
    cos, sin = torch.randn(2, angle_batch, 45, width, device=device).to(dtype)

    def exact(given):
        return apply_rotary_pos_emb(given, given, cos.double(), sin.double())[0]

    for laid_out in (heads, heads.transpose(1, 2).contiguous().transpose(1, 2)):
        assert_computes(partial(rotate, cos=cos, sin=sin), exact, laid_out)


def test_rms_norm_and_swiglu_can_be_differentiated_twice(device):
    def penalty(function, *inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)[0]

    hidden, other = torch.randn(2, 5, 24, device=device)
    assert_computes(partial(penalty, partial(rms_norm, eps=0.01)), partial(penalty, exact_norm), hidden, other[0])
    assert_computes(partial(penalty, swiglu), partial(penalty, exact_swiglu), hidden, other)
    assert_computes(partial(penalty, after_residual), partial(penalty, exact_residual), hidden, other, other[0])
    assert_computes(partial(penalty, packed), partial(penalty, exact_packed), hidden)


@pytest.mark.skipif(not VARIANTS, reason="this CPU uses torch's kernels")
def test_no_bit_depends_on_the_number_of_threads():
    hidden, other = torch.randn(2, 3, 2, 300, 64)
    attend = (
        partial(causal_attention, mask=DocumentMask.of([0, 300, 600, 900], 300, "cpu"), scale=0.1),
        (hidden, other, other),
    )
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        calls = (attend, (swiglu, (hidden, other)), (partial(rms_norm, eps=0.01), (hidden, other[0, 0, 0])))
        results.append([with_gradients(*call, other) for call in calls])
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
