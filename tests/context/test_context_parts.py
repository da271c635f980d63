"""Cut attention and cut tensors against their whole forms, values and gradients alike."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cut_models import Homemade, layout

from phalanx.model.fusion.attention import DocumentMask
from phalanx.model.fusion.attention.interface import Formula
from phalanx.model.fusion.attention.operator import plain_attention
from phalanx.parallel.context import Cut, CutTensor, make_whole, own_rows
from phalanx.parallel.context.attention import attention
from phalanx.parallel.context.rows import rows_of_sequences
from phalanx.parallel.context.tensors import CutOrigin
from support.parity import assert_close, start_engine
from support.ranks import run_ranks


@contextmanager
def context_group(device="cpu"):
    options = layout(dist.get_world_size(), transport="torch", device=device)
    with start_engine(Homemade(), **options) as engine:
        yield engine._mesh.context, engine.device


def summed_gradients(result, inputs, group):
    """Backpropagates as the engine does: an equal share on each rank, and a sum over the ranks afterwards."""
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    grads = torch.autograd.grad((result * weights).sum() / (group.size if group else 1), inputs)
    grads = [grad.cpu().float().contiguous() for grad in grads]
    for grad in grads if group else ():
        dist.all_reduce(grad)
    return grads


def random_attention(seeds, device="cpu", dtype=torch.float32, tolerance=1e-5):
    with context_group(device) as (group, device):
        for seed in seeds:
            draw = random.Random(seed)
            torch.manual_seed(seed)
            batch, length = draw.randint(1, 2), draw.randint(group.size, 40 if dtype == torch.float32 else 300)
            kv_heads, repeats, value_width = draw.randint(1, 4), draw.randint(1, 3), draw.choice([8, 8, 4])
            inner = draw.sample(range(batch * length), draw.randint(0, 3))
            bounds = sorted({*range(0, batch * length + 1, length), *inner})
            mask = DocumentMask.of(bounds, length, device, window=draw.choice([None, None, 1, 2, 3, 7]))
            shapes = (kv_heads * repeats, 8), (kv_heads, 8), (kv_heads, value_width)
            inputs = [torch.randn(batch, heads, length, width) for heads, width in shapes]
            inputs += [torch.randn(kv_heads * repeats)] * draw.randint(0, 1)
            inputs = [each.to(device, dtype).requires_grad_() for each in inputs]
            formula = Formula(0.4, draw.choice([None, None, 1.5]), inputs[3] if inputs[3:] else None)
            cut = Cut(group, batch, length, "a test")
            found = cut.gather(attention(*(cut.own(each, 2) for each in inputs[:3]), mask, formula, cut))
            wanted = plain_attention(*(each.float() for each in inputs[:3]), mask.dense(), *formula[:3]).transpose(1, 2)
            torch.testing.assert_close(
                [found.float(), *summed_gradients(found, inputs, group)],
                [wanted, *summed_gradients(wanted, inputs, None)],
                rtol=tolerance,
                atol=tolerance,
                msg=lambda text, seed=seed: f"seed {seed}: {text}",
            )


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.full), pytest.param(3, marks=pytest.mark.full), 4])
def test_attention_over_random_documents_heads_windows_caps_and_sinks(size):
    run_ranks(size, random_attention, range(60))


@pytest.mark.gpu
def test_a_ring_on_flash_attention():
    run_ranks(2, random_attention, range(20), "cuda", torch.float16, 2e-2)


LABELS = torch.tensor([[1, 4, -100, 0, 2, 2, 3], [-100, -100, 1, 1, 0, 4, 4]])
CLASS_WEIGHTS = torch.arange(1.0, 6.0)
LOCAL = [
    lambda x: F.cross_entropy(x.float().view(-1, 5), LABELS.view(-1)),
    lambda x: F.cross_entropy(x[..., :-1, :].contiguous().view(-1, 5), LABELS[:, 1:].flatten(), reduction="sum"),
    lambda x: F.cross_entropy(x.permute(0, 2, 1).contiguous(), LABELS, reduction="none", label_smoothing=0.2),
    lambda x: F.cross_entropy(x.flatten(0, 1), LABELS.flatten(), CLASS_WEIGHTS),
    lambda x: F.nll_loss(F.log_softmax(x / 0.7, dim=-1)[LABELS >= 0], LABELS[LABELS >= 0]),
    lambda x: torch.stack([row.log_softmax(-1).gather(-1, ids[:, None]) for row, ids in zip(x, LABELS.abs() % 5)]),  # noqa: B905
    lambda x: -(x.softmax(2) * x.log_softmax(2)).sum(-1) + torch.logsumexp(x, dim=-1) + x.max(-1).values,
    lambda x: (CLASS_WEIGHTS * x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt() + LABELS[..., None]).sum(-1),
    lambda x: F.linear(F.layer_norm(x[torch.arange(2), torch.tensor([6, 5])], (5,)), torch.eye(5)).amax(-1),
    lambda x: x[:, [*range(7)][-1]].sum(-1) + x[:, :, :3].reshape(14, 3).index_select(0, torch.tensor([3, 3])).sum(1),
    lambda x: sum(part.sum(-1).square().sum() for part in x.chunk(3, 1)) + x.unsqueeze(0)[0, 1, 2].sum(0),
]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def written_through_a_view(x):
    x = x * 1
    before, view = x[:, 0] + 1, x[:, 2:]
    x[:, 1:].contiguous().zero_()
    view[..., 1] = 5
    x.mul_(2)
    return x.sum(-1) + view.sum() + before.sum()


def with_a_gradient_hook(x):
    x.register_hook(lambda grad: grad * CLASS_WEIGHTS)
    return x.log_softmax(-1).sum(-1)


GATHERING = [
    lambda x: x.mean(1) + x.cumsum(1)[:, -1],
    lambda x: x.view(2, 35)[:, ::3] + x[..., 0].sum() + x.transpose(1, 2)[0, 1, 2],
    lambda x: torch.cat([x, x[:1]]).sort(1).values + (x[:, 1:] - x[:, :-1]).sum(),
    lambda x: Doubled.apply(x[:, 1:].reshape(-1, 5)) + 1,
    written_through_a_view,
    with_a_gradient_hook,
    lambda x: x.transpose(1, 2).double().float().cumsum(2),
]


def cut_tensor(whole, group):
    rows = rows_of_sequences(*whole.shape[:2], group.size)
    return CutTensor.of(Cut(group, *whole.shape[:2], "a test").own(whole) * 1, rows, CutOrigin(group, "a test"))


def operations():
    torch.manual_seed(0)
    whole = torch.randn(2, 7, 5, requires_grad=True)
    with context_group() as (group, _):
        for number, operation in enumerate([*LOCAL, *GATHERING]):
            with mock.patch.object(CutTensor, "whole", autospec=True, side_effect=CutTensor.whole) as gathers:
                found = operation(cut_tensor(whole, group))
            assert gathers.called == (operation in GATHERING), number
            found, wanted = make_whole(found), operation(whole * 1)
            assert_close(found, wanted, number)
            assert_close(summed_gradients(found, whole, group), summed_gradients(wanted, whole, None), number)
        own = own_rows(cut_tensor(whole, group)[:, 4:]).balanced()
        assert len(own.values) == 2
        assert_close(own.values, own.own(whole[:, 4:].flatten(0, 1)))
        assert_close(own.gather(own.values), whole[:, 4:].flatten(0, 1))


def test_operations_on_a_cut_tensor_gather_it_only_if_they_must():
    run_ranks(3, operations)
