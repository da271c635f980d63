"""Adam's update as one pass over memory: scale the gradient, move the moments and the master, write the copy.

The native kernel serves the CPU, and one in Triton serves CUDA, with one launch for all slices. Where either
cannot be built, torch's update runs.

Invariant: gradients are only read, and on CUDA nothing here waits for the device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from phalanx.errors import warn
from phalanx.runtime import moments, native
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


@dataclass(slots=True)
class AdamSlice:
    """Contiguous tensors of one length. The master is fp32, and the moments are fp32, bf16 or int8 with `scales`."""

    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    grad: Tensor
    copy: Tensor | None
    step: int  # this update's, from 1
    scales: Tensor | None = None  # one for each block
    counter: int = 0  # the first element's, for the random bits that round narrow moments

    def narrow(self, start: int, numel: int) -> "AdamSlice":
        """Returns a flat part, which starts a block."""

        def cut(tensor: Tensor, start: int = start, numel: int = numel) -> Tensor:
            return tensor.data.view(-1)[start : start + numel]

        blocks = start // moments.BLOCK, moments.count_blocks(numel)
        return AdamSlice(
            cut(self.master),
            cut(self.exp_avg),
            cut(self.exp_avg_sq),
            cut(self.grad),
            None if self.copy is None else cut(self.copy),
            self.step,
            None if self.scales is None else cut(self.scales, *blocks),
            self.counter + start,
        )


Launch = Callable[[Sequence[AdamSlice], Sequence[AdamSettings], float | Tensor], None]


def adam_update(
    slices: Sequence[AdamSlice], settings: AdamSettings | Sequence[AdamSettings], grad_scale: float | Tensor
) -> None:
    """Updates each slice from `grad * grad_scale`, and writes the new master to its `copy`.

    The settings are for all slices, or for each. Where the update `takes_scale_on_device`, `grad_scale` may be an fp32
    scalar there. If that is NaN, only the copies are written.
    """
    for part in slices:
        _check(part)
    pairs = zip(slices, [settings] * len(slices) if isinstance(settings, AdamSettings) else settings, strict=True)
    if not (filled := [(part, each) for part, each in pairs if part.master.numel()]):
        return
    device = filled[0][0].master.device
    if device.type == "cuda" and (launch := _cuda_kernel(device, filled[0][0].exp_avg.dtype)):
        with torch.cuda.device(device):
            for _, alike in groupby(filled, lambda pair: _types_of(pair[0])):
                parts, their_settings = zip(*alike, strict=True)
                launch(parts, their_settings, grad_scale)
        return
    by_settings: dict[AdamSettings, list[AdamSlice]] = {}
    for part, each in filled:
        by_settings.setdefault(each, []).append(part)
    for shared, members in by_settings.items():
        if native.serves(device):
            native_update(members, shared, float(grad_scale), torch.get_num_threads())
        else:
            for batch in _batches(members):
                _torch_update_any(batch, shared, float(grad_scale))


def takes_scale_on_device(device: torch.device, form: str) -> bool:
    """`form` is that of the moments, as in `optimizer_state`."""
    return device.type == "cuda" and _cuda_kernel(device, moments.FLOAT_FORMS.get(form, torch.int8)) is not None


def _types_of(part: AdamSlice) -> tuple[torch.dtype | None, ...]:
    return part.exp_avg.dtype, part.grad.dtype, None if part.copy is None else part.copy.dtype


def native_update(slices: Sequence[AdamSlice], settings: AdamSettings, grad_scale: float, threads: int) -> None:
    rows = [
        (
            part.master.data_ptr(),
            part.exp_avg.data_ptr(),
            part.exp_avg_sq.data_ptr(),
            *native.typed_address(part.grad),
            *native.typed_address(part.copy),
            part.master.numel(),
            part.step,
            part.exp_avg.itemsize,
            0 if part.scales is None else part.scales.data_ptr(),
            part.counter % 2**32,
        )
        for part in slices
    ]
    numbers = (settings.lr, settings.beta1, settings.beta2, settings.eps, settings.weight_decay, grad_scale)
    native.extension.adam(rows, *map(float, numbers), bool(settings.decoupled), threads)


@cache
def _cuda_kernel(device: torch.device, form: torch.dtype = torch.float32) -> Launch | None:
    """Returns the Triton kernel if it works on scratch values, so that a failure leaves no update half done."""
    ours, torchs = ([_trial_slice(device, form) for _ in range(2)] for _ in range(2))
    settings = [AdamSettings(lr, 0.5, 0.75, 1e-3, 0.125, True) for lr in (0.25, 0.5)]  # the moments come out exact
    try:
        from phalanx.optim.cuda_kernel import launch

        with torch.cuda.device(device):
            for scale in (math.nan, 0.5):
                launch(ours, settings, torch.full((), scale, dtype=torch.float32, device=device))
        for found, expected, each in zip(ours, torchs, settings, strict=True):
            _torch_update_any([expected], each, 0.5)
            for name in ("master", "exp_avg", "exp_avg_sq", "copy", "scales"):
                torch.testing.assert_close(getattr(found, name), getattr(expected, name))
    except Exception as error:
        warn(f"Adam's Triton kernel fails here ({' '.join(str(error).split())[:200]}); using torch's slower update")
        return None
    return launch


def _trial_slice(device: torch.device, form: torch.dtype) -> AdamSlice:
    master, exp_avg, exp_avg_sq, grad = torch.arange(1, 65, dtype=torch.float32, device=device).div(64).view(4, 16)
    part = AdamSlice(master, exp_avg, exp_avg_sq, grad.bfloat16(), torch.zeros_like(master, dtype=torch.bfloat16), 2)
    if form == torch.int8:
        part.exp_avg, part.exp_avg_sq, part.scales = moments.encode(exp_avg, exp_avg_sq)
        return part
    return replace(part, exp_avg=exp_avg.to(form), exp_avg_sq=exp_avg_sq.to(form))


def _check(part: AdamSlice) -> None:
    """Validates a slice. The kernel sees only addresses, so a wrong tensor would corrupt memory."""
    numel, device = part.master.numel(), part.master.device
    if part.scales is None:
        mean_type = square_type = torch.bfloat16 if part.exp_avg.dtype == torch.bfloat16 else torch.float32
    else:
        mean_type, square_type = torch.int8, torch.uint8
    for tensor, dtypes, length in (
        (part.master, (torch.float32,), numel),
        (part.exp_avg, (mean_type,), numel),
        (part.exp_avg_sq, (square_type,), numel),
        (part.grad, native.KERNEL_TYPES, numel),
        (part.copy, native.KERNEL_TYPES, numel),
        (part.scales, (torch.int32,), moments.count_blocks(numel)),
    ):
        if tensor is None:
            continue
        fits = tensor.dtype in dtypes and tensor.numel() == length
        if not (fits and tensor.device == device and tensor.is_contiguous()):
            raise ValueError(
                f"Adam cannot use {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on "
                f"{tensor.device} in a slice of {numel} elements on {device}"
            )
    if part.step < 1:
        raise ValueError(f"Adam's steps count from 1, not {part.step}")


def _batches(slices: Sequence[AdamSlice]) -> Iterator[list[AdamSlice]]:
    """Groups flat runs of the slices so that their fp32 gradients take bounded memory."""
    limit = _BATCH["cpu" if slices[0].master.is_cpu else "cuda"]
    if slices[0].exp_avg.dtype != torch.float32:  # rounding takes many more temporaries
        limit //= 8
    batch: list[AdamSlice] = []
    held = 0
    for part in slices:
        for start in range(0, part.master.numel(), limit):
            run = part.narrow(start, limit)
            if held + run.master.numel() > limit:
                yield batch
                batch, held = [], 0
            batch.append(run)
            held += run.master.numel()
    yield batch


def _torch_update_any(batch: list[AdamSlice], settings: AdamSettings, grad_scale: float) -> None:
    """Widens narrow moments for torch's update, and then rounds them as the kernels do."""
    widened = []
    for part in batch:
        if part.scales is None:
            mean, square = part.exp_avg.float(), part.exp_avg_sq.float()
        else:
            mean, square = moments.decode(part.exp_avg, part.exp_avg_sq, part.scales)
        widened.append(replace(part, exp_avg=mean, exp_avg_sq=square))
    _torch_update(widened, settings, grad_scale)
    for part, wide in zip(batch, widened, strict=True):
        if part.exp_avg.dtype == torch.float32:
            continue
        noise = moments.rounding_noise(part.counter, part.master.numel(), part.master.device)
        if part.scales is None:
            part.exp_avg.copy_(moments.round_to_bf16(wide.exp_avg, noise[0]))
            part.exp_avg_sq.copy_(moments.round_to_bf16(wide.exp_avg_sq, noise[1]))
        else:
            encoded = moments.encode(wide.exp_avg, wide.exp_avg_sq, noise)
            for stored, values in zip((part.exp_avg, part.exp_avg_sq, part.scales), encoded, strict=True):
                stored.copy_(values)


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
