"""The types of an export's tensors, where they are not to be the model's own. A merge is rounded once, at its end."""

from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.model.precision import compute_dtypes

ExportType = torch.dtype | Literal["source"] | None  # None leaves the model's own


def whole_model_types(model: Any, wanted: ExportType, source: Mapping[str, torch.dtype]) -> dict[str, torch.dtype]:
    """Returns the type of each parameter, by name. `source` has those of the files that the model started from."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if wanted == "source":
        stored = {parameters[name]: dtype for name, dtype in source.items() if name in parameters and _is_wide(dtype)}
        return {name: stored[parameter] for name, parameter in parameters.items() if parameter in stored}
    if wanted is None:
        return {}
    dtypes = compute_dtypes(model, wanted)  # which leaves in fp32 what `from_pretrained` does
    return {name: dtypes[parameter] for name, parameter in parameters.items()}


def with_types(state: Mapping[str, LazyTensor], types: Mapping[str, torch.dtype]) -> dict[str, LazyTensor]:
    """Casts the named tensors. Names that shared a value still do."""

    @cache
    def cast(tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
        if dtype == tensor.dtype or not _is_wide(tensor.dtype):
            return tensor
        return LazyTensor(dtype, tensor.shape, partial(_read_as, tensor, dtype))

    return {name: cast(tensor, types.get(name, tensor.dtype)) for name, tensor in state.items()}


def main_type(state: Mapping[str, LazyTensor]) -> torch.dtype:
    """Returns the floating type of most of the values, which config.json is to name."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in state.values():
        if _is_wide(tensor.dtype):
            counts[tensor.dtype] += tensor.nbytes // tensor.dtype.itemsize
    return counts.most_common(1)[0][0]


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _read_as(tensor: LazyTensor, dtype: torch.dtype, region: Slices) -> Tensor:
    return tensor.read(region).to(dtype)
