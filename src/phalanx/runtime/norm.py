"""The squared norm of many tensors, as one pass and without waiting for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.runtime import native
from phalanx.runtime.torch_private import foreach_norm

_SERIAL = 1 << 15  # torch sums this many elements on one thread


@torch.no_grad()
def partial_norms(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Returns scalars whose squares add up to those of the tensors. On a GPU that takes one call."""
    if device.type != "cuda":
        return [sum_of_squares(tensors, device).sqrt()]
    tensors = [tensor for tensor in tensors if tensor.numel()]
    wide = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return list(foreach_norm(tensors, 2, dtype=wide)) if tensors else []


@torch.no_grad()
def sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns a float64 scalar on `device`, whose bits do not depend on the number of threads."""
    tensors = [tensor.contiguous() for tensor in tensors if tensor.numel()]
    total = torch.zeros((), dtype=torch.float64, device=device)
    if not tensors:
        return total
    if tensors[0].is_cuda:
        return total.add_(torch.stack(partial_norms(tensors, tensors[0].device)).double().square().sum())
    if not any(tensor.dim() for tensor in tensors):
        return total.fill_(sum(value * value for value in map(float, tensors)))
    if native.serves(tensors[0].device) and all(tensor.dtype in native.KERNEL_TYPES for tensor in tensors):
        rows = [(*native.typed_address(tensor), tensor.numel()) for tensor in tensors]
        return total.fill_(native.extension.sum_of_squares(rows, torch.get_num_threads()))
    runs = (run for tensor in tensors for run in tensor.view(-1).split(_SERIAL))
    return total.fill_(sum(run.double().square().sum().item() for run in runs))
