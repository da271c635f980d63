"""The CPU version of TRL's fused head, against TRL's own."""

import pytest
import torch
from trl.trainer import utils

from phalanx.integrations.transformers import trl_head

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def statistics_and_gradients(seed, labels, *, is_ours):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(labels.numel(), 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    bias = torch.randn(11, requires_grad=True) if seed % 2 else None
    options = (0.7, 4, 3.0 if seed % 3 else None, 0.5, OUTPUTS, None, None, None)
    with trl_head.faster_fused_head({"fused_lm_head": is_ours, "shift_labels": labels}):
        assert isinstance(utils._ChunkedLogProbFunction, type) != is_ours
        found = utils._ChunkedLogProbFunction.apply(hidden, weight, bias, labels.clamp(min=0).flatten(), *options)
    kept = [each[labels.flatten() != -100] for each in found[:5]]
    loss = sum((each * torch.randn(len(each))).sum() for each in kept[: 1 + seed // 3 % 2])
    return kept, torch.autograd.grad(loss, [each for each in (hidden, weight, bias) if each is not None])


@pytest.mark.parametrize("seed", range(12))
def test_statistics_and_gradients_equal_trls(seed, monkeypatch):
    monkeypatch.setattr(trl_head, "_CHUNK_LOGITS", 3 * 11)
    torch.manual_seed(seed)
    labels = torch.randint(11, (2, 5)).masked_fill(torch.rand(2, 5) < seed / 11, -100)  # the last has no label
    ours, theirs = (statistics_and_gradients(seed, labels, is_ours=is_ours) for is_ours in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
