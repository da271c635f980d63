"""Adam's update as one pass over memory: scale the gradient, move the moments and the master, write the copy.

The native kernel serves the CPU, and one in Triton serves CUDA. Where either cannot be built, torch's update runs.
Invariant: gradients are only read, and on CUDA nothing here waits for the device.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from phalanx.errors import warn
from phalanx.runtime import native
from phalanx.runtime.torch_private import foreach_copy_, foreach_mul_, fused_adam_, fused_adamw_

_BATCH = {"cpu": 1 << 20, "cuda": 1 << 25}  # elements in one call of torch's update, which needs fp32 gradients


@dataclass(frozen=True)
class AdamSettings:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # AdamW's decay; False is Adam's L2 term


@dataclass
class AdamSlice:
    """Contiguous tensors of one length. The master and the moments are fp32."""

    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    grad: Tensor
    copy: Tensor | None
    step: int  # this update's, from 1


def adam_update(slices: Sequence[AdamSlice], settings: AdamSettings, grad_scale: float) -> None:
    """Updates each slice from `grad * grad_scale`, and writes the new master to its `copy`."""
    for part in slices:
        _check(part)
    slices = [part for part in slices if part.master.numel()]
    if not slices:
        return
    if native.serves(device := slices[0].master.device):
        rows = [
            (
                *(tensor.data_ptr() for tensor in (part.master, part.exp_avg, part.exp_avg_sq)),
                *native.typed_address(part.grad),
                *native.typed_address(part.copy),
                part.master.numel(),
                part.step,
            )
            for part in slices
        ]
        numbers = (settings.lr, settings.beta1, settings.beta2, settings.eps, settings.weight_decay, grad_scale)
        native.extension.adam(rows, *map(float, numbers), bool(settings.decoupled), torch.get_num_threads())
    elif device.type == "cuda" and (launch := _cuda_kernel(device)):
        with torch.cuda.device(device):
            for part in slices:
                launch(part, settings, grad_scale)
    else:
        for batch in _batches(slices):
            _torch_update(batch, settings, grad_scale)


@cache
def _cuda_kernel(device: torch.device) -> Callable[[AdamSlice, AdamSettings, float], None] | None:
    """Returns the Triton kernel if it works on scratch values, so that a failure leaves no update half done."""
    ours, torchs = _trial_slice(device), _trial_slice(device)
    settings = AdamSettings(0.25, 0.5, 0.75, 1e-3, 0.125, True)
    try:
        from phalanx.optim.cuda_kernel import launch

        with torch.cuda.device(device):
            launch(ours, settings, 0.5)
        _torch_update([torchs], settings, 0.5)
        for name in ("master", "exp_avg", "exp_avg_sq", "copy"):
            torch.testing.assert_close(getattr(ours, name), getattr(torchs, name))
    except Exception as error:
        warn(f"Adam's Triton kernel fails here ({' '.join(str(error).split())[:200]}); using torch's slower update")
        return None
    return launch


def _trial_slice(device: torch.device) -> AdamSlice:
    master, exp_avg, exp_avg_sq, grad = torch.arange(1, 65, dtype=torch.float32, device=device).div(64).view(4, 16)
    return AdamSlice(master, exp_avg, exp_avg_sq, grad.bfloat16(), torch.zeros_like(master, dtype=torch.bfloat16), 2)


def _check(part: AdamSlice) -> None:
    """Validates a slice. The kernel sees only addresses, so a wrong tensor would corrupt memory."""
    numel, device = part.master.numel(), part.master.device
    for index, tensor in enumerate((part.master, part.exp_avg, part.exp_avg_sq, part.grad, part.copy)):
        if tensor is None:
            continue
        fits = tensor.dtype == torch.float32 if index < 3 else tensor.dtype in native.KERNEL_TYPES
        if not (fits and tensor.numel() == numel and tensor.device == device and tensor.is_contiguous()):
            raise ValueError(
                f"Adam cannot use {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on "
                f"{tensor.device} in a slice of {numel} elements on {device}"
            )
    if part.step < 1:
        raise ValueError(f"Adam's steps count from 1, not {part.step}")


def _batches(slices: Sequence[AdamSlice]) -> Iterator[list[AdamSlice]]:
    """Groups flat runs of the slices so that their fp32 gradients take bounded memory."""
    limit = _BATCH["cpu" if slices[0].master.is_cpu else "cuda"]
    batch: list[AdamSlice] = []
    held = 0
    for part in slices:
        flat = [tensor.data.view(-1) for tensor in (part.master, part.exp_avg, part.exp_avg_sq, part.grad)]
        for start in range(0, part.master.numel(), limit):
            master, exp_avg, exp_avg_sq, grad = (tensor[start : start + limit] for tensor in flat)
            copy = None if part.copy is None else part.copy.data.view(-1)[start : start + limit]
            if held + master.numel() > limit:
                yield batch
                batch, held = [], 0
            batch.append(AdamSlice(master, exp_avg, exp_avg_sq, grad, copy, part.step))
            held += master.numel()
    yield batch


def _torch_update(batch: list[AdamSlice], settings: AdamSettings, grad_scale: float) -> None:
    device = batch[0].master.device
    # torch's own `grad_scale` argument would write the scaled values back into the gradient.
    grads = [part.grad.to(torch.float32, copy=grad_scale != 1) for part in batch]
    if grad_scale != 1:
        foreach_mul_(grads, grad_scale)
    steps = {step: torch.full((), step, dtype=torch.float32, device=device) for step in {part.step for part in batch}}
    (fused_adamw_ if settings.decoupled else fused_adam_)(
        [part.master for part in batch],
        grads,
        [part.exp_avg for part in batch],
        [part.exp_avg_sq for part in batch],
        [],
        [steps[part.step] for part in batch],
        lr=float(settings.lr),
        beta1=float(settings.beta1),
        beta2=float(settings.beta2),
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        amsgrad=False,
        maximize=False,
    )
    for dtype in native.KERNEL_TYPES:  # one kernel serves a list only if its targets are of one type
        if pairs := [(part.copy, part.master) for part in batch if part.copy is not None and part.copy.dtype == dtype]:
            foreach_copy_([copy for copy, _ in pairs], [master for _, master in pairs])
