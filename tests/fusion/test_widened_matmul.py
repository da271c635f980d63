"""The bf16 matmul of CPUs without bf16 instructions."""

import pytest
import torch

from phalanx.model.fusion import matmul


@pytest.mark.parametrize("seed", range(4))
def test_a_linear_layer_accumulates_in_fp32_and_rounds_once(seed, monkeypatch):
    replaced = {"has_bf16_matmul": bool, "has_fast_bf16": lambda _: False, "_TILE": 7, "_MIN_WIDENED_WORK": 0}
    for name, value in {**replaced, "_MIN_ELEMENTS": 0, "_torch_matmul": None}.items():
        monkeypatch.setattr(matmul, name, value)
    torch.manual_seed(seed)
    rows, inner, columns = torch.randint(1, 30, (3,)).tolist()
    shapes = (2, rows, inner), (columns, inner), (columns,), (2, rows, columns)
    *operands, grad = (torch.randint(-9, 10, shape).float() for shape in shapes)  # whose sums are exact in fp32
    narrow = [each.bfloat16().requires_grad_() for each in operands]
    wide = [each.requires_grad_() for each in operands]
    ours, exact = matmul.linear(*narrow), torch.nn.functional.linear(*wide)
    found = ours, *torch.autograd.grad(ours, narrow, grad.bfloat16())
    for actual, expected in zip(found, (exact, *torch.autograd.grad(exact, wide, grad)), strict=True):
        assert torch.equal(actual, expected.bfloat16())
