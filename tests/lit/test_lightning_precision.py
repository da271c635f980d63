"""Losses under Lightning's mixed precision."""

import pytest
import torch
from torch.nn.functional import cross_entropy

pytest.importorskip("lightning")


def test_class_weights_are_widened_with_the_logits():
    from phalanx.integrations.lightning.precision import LossesInFp32

    logits, labels = torch.linspace(-1, 2, 12).view(4, 3).bfloat16(), torch.tensor([0, 2, 1, 2])
    weight = torch.tensor([1, 2, 5], dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        expected = cross_entropy(logits, labels, weight=weight)
    with LossesInFp32():
        found = cross_entropy(logits, labels, weight=weight)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
