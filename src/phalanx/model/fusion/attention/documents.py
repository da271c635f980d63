"""An attention mask that is stored as the lengths of its documents."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from phalanx.runtime.device import upload
from phalanx.runtime.torch_private import (
    DisableTorchFunction,
    disabled_torch_function,
    make_wrapper_subclass,
    maybe_mark_dynamic,
    tree_map_only,
)


class DocumentMask(Tensor):
    """A causal mask [batch, 1, length, length] in which a token sees at most `window` tokens of its own document.

    Our kernels read the boundaries. Any other operation gets the dense mask, so code that we do not know stays right.
    That mask is boolean, or of a floating dtype to be added to the scores.
    """

    bounds: Tensor  # int32, on the CPU: 0, and where each document ends when the sequences are concatenated
    cu_seqlens: Tensor  # the same, on the mask's device
    window: int | None
    is_packed: bool  # whether any sequence holds several documents
    _dense: list[Tensor]  # the dense mask once it is needed, shared with this mask's aliases

    __torch_function__ = disabled_torch_function

    @classmethod
    def of(
        cls,
        bounds: Sequence[int],
        length: int,
        device: torch.device | str,
        *,
        window: int | None = None,
        dtype: torch.dtype = torch.bool,
    ) -> Self:
        """Builds a mask. Every multiple of `length` must be among the `bounds`: no document spans two sequences."""
        batch = bounds[-1] // length
        # Each pipeline stage makes its own, so there is nothing to replay.
        with DisableTorchFunction(), torch.inference_mode(False):
            on_cpu = torch.tensor(bounds, dtype=torch.int32, device="cpu")
            parts = {"bounds": on_cpu, "cu_seqlens": upload(on_cpu.clone(), torch.device(device))}
            for part in parts.values():  # the compiler must not specialize on the number of documents
                maybe_mark_dynamic(part, 0)
            settings = dtype, None if window is None or window >= length else window, len(bounds) > batch + 1
            return cls.__tensor_unflatten__(parts, settings, (batch, 1, length, length), None)

    @property
    def is_only_causal(self) -> bool:
        return not self.is_packed and self.window is None

    @property
    def is_intact(self) -> bool:
        """False once the model has written to the dense mask, after which the boundaries say too little."""
        return torch.compiler.is_compiling() or self._version == 0

    def dense(self) -> Tensor:
        return self.view(self.shape)

    def _materialize(self) -> Tensor:
        if self._dense:
            return self._dense[0]
        batch, _, length, _ = self.shape
        queries = torch.arange(batch * length, dtype=torch.int32, device=self.device).view(batch, 1, length, 1)
        mask = (queries.mT <= queries) & (queries.mT >= first_visible(self.cu_seqlens, queries, self.window))
        if self.dtype != torch.bool:
            mask = torch.full_like(mask, torch.finfo(self.dtype).min, dtype=self.dtype).masked_fill(mask, 0)
        if type(mask) is Tensor:  # the compiler's fake tensors must not outlive their graph
            self._dense.append(mask)
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DocumentMask(shape={tuple(self.shape)}, window={self.window})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # as recomputation does to inputs
            mask = args[0]
            parts = {"bounds": mask.bounds, "cu_seqlens": mask.cu_seqlens}
            alias = cls.__tensor_unflatten__(parts, mask.__tensor_flatten__()[1], mask.shape, mask.stride())
            alias._dense = mask._dense
            return alias
        args, kwargs = tree_map_only(cls, cls._materialize, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """With its inverse, this lets the compiler take the mask as an input."""
        return ["bounds", "cu_seqlens"], (self.dtype, self.window, self.is_packed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], settings: Any, shape: Any, strides: Any) -> Any:
        dtype, window, is_packed = settings
        device = parts["cu_seqlens"].device
        mask = make_wrapper_subclass(DocumentMask, shape, strides, dtype=dtype, device=device)
        vars(mask).update(parts, window=window, is_packed=is_packed, _dense=[])
        return mask


def first_visible(cu_seqlens: Tensor, tokens: Tensor, window: int | None) -> Tensor:
    """Returns the earliest token that each of `tokens` attends to, numbered through the concatenated sequences."""
    starts = cu_seqlens[torch.bucketize(tokens, cu_seqlens, right=True) - 1]
    return starts if window is None else torch.maximum(starts, tokens - (window - 1))
