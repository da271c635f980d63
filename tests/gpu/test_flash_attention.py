"""FlashAttention's varlen operators against dense attention. On a real GPU it checks the simulation's premises."""

import pytest
import torch

pytestmark = pytest.mark.gpu_core
forward, backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward
LENGTHS = [1, 150, 0, 37]
TOTAL, LONGEST = sum(LENGTHS), max(LENGTHS)


def inputs(width=16, dtype=torch.float16):
    torch.manual_seed(0)
    return [torch.randn(TOTAL, heads, width, device="cuda").to(dtype).requires_grad_() for heads in (4, 2, 2)]


def ends():
    return torch.tensor([0, *LENGTHS], device="cuda").cumsum(0, dtype=torch.int32)


def flash(query, key, value, *, dropout=0.0, causal=True, **options):
    return forward(query, key, value, ends(), ends(), LONGEST, LONGEST, dropout, causal, False, **options)


def dense(query, key, value, left, right):
    """Returns the output, and the log-sum-exp as [heads, total]."""
    query, key, value = (each.float().transpose(0, 1) for each in (query, key, value))
    documents = torch.repeat_interleave(torch.tensor(LENGTHS)).cuda()
    seen = (documents[:, None] == documents).tril(right).triu(-left)
    scores = (query @ key.repeat_interleave(2, 0).mT / query.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ value.repeat_interleave(2, 0)).transpose(0, 1), scores.logsumexp(-1)


def assert_near(actual, expected):
    """To a few of fp16's roundings, since the real kernel also rounds the attention weights."""
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("options", "left", "right"),
    [
        ({}, TOTAL, 0),
        ({"causal": False}, TOTAL, TOTAL),
        ({"window_size_left": 7}, 7, 0),
        ({"causal": False, "window_size_left": 3, "window_size_right": 5}, 3, 5),
        ({"window_size_left": -1, "window_size_right": 9}, TOTAL, 0),
    ],
)
def test_it_equals_dense_attention(options, left, right):
    tensors = inputs()
    (out, logsumexp, *_), expected = flash(*tensors, **options), dense(*tensors, left, right)
    assert_near((out, logsumexp), expected)
    grad = torch.randn_like(out)
    assert_near(torch.autograd.grad(out, tensors, grad), torch.autograd.grad(expected[0], tensors, grad.float()))


@torch.no_grad()
def test_backward_trusts_the_output_and_the_logsumexp():
    tensors = inputs()
    out, logsumexp, *state, _ = flash(*tensors)
    grad = torch.randn_like(out)

    def grads(out, logsumexp):
        return backward(grad, *tensors, out, logsumexp, ends(), ends(), LONGEST, LONGEST, 0.0, True, *state)

    usual = grads(out, logsumexp)
    assert_near(grads(out, logsumexp + torch.tensor(2.0).log()), [each / 2 for each in usual])
    query_grad, _, value_grad = grads(torch.zeros_like(out), logsumexp)
    assert_near(value_grad, usual[2])
    assert (query_grad - usual[0]).abs().max() > 0.1


def test_dropout_follows_the_seed_and_backward_draws_the_same():
    query, key, value = inputs()
    state = torch.cuda.get_rng_state()
    out, other = (flash(query, key, value, dropout=0.5)[0] for _ in range(2))
    torch.cuda.set_rng_state(state)
    assert torch.equal(flash(query, key, value, dropout=0.5)[0], out) and not torch.equal(out, other)
    # The output is linear in the values, so these sums are equal only if both passes dropped the same weights.
    [grad] = torch.autograd.grad(out, value, out.detach())
    assert_near((grad.float() * value).sum(), out.float().square().sum())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arguments: inputs(dtype=torch.float32) + arguments[3:], "fp16 and bf16"),
        (lambda arguments: inputs(width=12) + arguments[3:], "multiple of 8"),
        (lambda arguments: inputs(width=264) + arguments[3:], "at most 256"),
        (lambda arguments: [inputs(width=32)[0][..., ::2], *arguments[1:]], "contiguous last dimension"),
        (lambda arguments: [arguments[0][:, :3], *arguments[1:]], "must divide"),
        (lambda arguments: [*arguments[:3], ends().long(), ends()], "int32"),
        (lambda arguments: [*arguments[:3], ends().cpu(), ends()], "CUDA|same device"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        forward(*change([*inputs(), ends(), ends()]), LONGEST, LONGEST, 0.0, True, False)


@pytest.mark.simulated_gpu
def test_a_wrong_longest_length_is_refused():
    with pytest.raises(RuntimeError, match="longer than max_seqlen"):
        forward(*inputs(), ends(), ends(), LONGEST - 1, LONGEST, 0.0, True, False)
