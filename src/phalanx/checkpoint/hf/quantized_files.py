"""The weights in quantized files: bitsandbytes' 4-bit formats, block-FP8 and MXFP4.

The several keys of a weight become one tensor under the weight's own key, which is widened when it is read. The rest of
the package can therefore treat such files like any others. A frozen weight is read in its packed form instead.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.checkpoint.hf.key_mapping import Conversion
from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.errors import ConfigError, failing_as
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.quantization import BlockCodec
from phalanx.model.quantization.formats import BITSANDBYTES_KINDS, SCALES_IN_A_GROUP

METHODS = ("bitsandbytes", "fp8", "mxfp4")  # as `quantization_config.quant_method` names them
_STATE = ".quant_state.bitsandbytes__"
_FP8_BLOCK = 128  # for a weight that has one scale, or one for each row


def why_unreadable(quantization: Mapping[str, Any]) -> str | None:
    """Returns why files with this `quantization_config` cannot be read, in words that follow the model's name."""
    method = _method(quantization)
    if method == "bitsandbytes" and not quantization.get("load_in_4bit"):
        method = "bitsandbytes in 8 bits"
    if method in METHODS:
        return None
    return (
        f"is quantized with {method}, and only bitsandbytes' 4-bit formats, block-FP8 and MXFP4 can be read; start "
        "from the unquantized model, with `quantize: nf4` to save memory"
    )


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A quantized weight in files. `codes` and `scales` have its stored shape, except in the last dimension.

    If its rows do not begin with blocks, both are flat.
    """

    codec: BlockCodec
    codes: LazyTensor
    scales: LazyTensor  # with double quantization undone
    nested: Callable[[], dict[str, Tensor]] | None = None  # the fields of double quantization

    def packed(self) -> Tensor:
        scales = self.nested() if self.nested else {"scales": self.scales.read(())}
        return self.codec.pack({"codes": self.codes.read(()), **scales})

    def widened(self) -> LazyTensor:
        return LazyTensor(torch.float32, self.codec.shape, self._widen)

    def transposed(self) -> "StoredWeight":
        codec = replace(self.codec, transposed=not self.codec.transposed)
        shape = self.codec.shape
        return replace(self, codec=replace(codec, shape=(*shape[:-2], shape[-1], shape[-2])))

    def _widen(self, region: Slices) -> Tensor:
        codec = replace(self.codec, nested=False)
        rows = region[:1] if codec.has_rows and not (codec.transposed and len(codec.shape) == 2) else ()
        if rows:
            codec = replace(codec, shape=(len(range(codec.shape[0])[rows[0]]), *codec.shape[1:]))
            region = (slice(None), *region[1:])
        if not math.prod(codec.shape):
            return torch.empty(codec.shape)[region]
        packed = codec.pack({"codes": self.codes.read(rows), "scales": self.scales.read(rows)})
        return codec.decode(packed, torch.float32)[region].contiguous()


class QuantizedFiles:
    def __init__(self, name: str, settings: Mapping[str, Any], read: Callable[[], Mapping[str, LazyTensor]]) -> None:
        """`settings` are those of config.json. Files that are not quantized pass through."""
        self._weights: dict[LazyTensor, StoredWeight] = {}
        text = settings.get("text_config") or {}
        own = next(filter(None, (each.get(key) for each in (settings, text) for key in ("dtype", "torch_dtype"))), None)
        self.dtype: torch.dtype = getattr(torch, str(own), torch.bfloat16)  # of the weights before quantization
        quantization = settings.get("quantization_config") or text.get("quantization_config")
        if quantization and (obstacle := why_unreadable(quantization)):
            raise ConfigError(f"{name} {obstacle}")
        self.tensors = dict(stored := read())  # with the quantized ones widened to fp32, which holds them exactly
        if not quantization:
            return
        take = {"bitsandbytes": _take_bitsandbytes, "fp8": _take_fp8, "mxfp4": _take_mxfp4}[_method(quantization)]
        for key in stored:
            with failing_as(ConfigError, f"{name} is damaged, since {key} is no part of a whole quantized weight"):
                found = take(key, self.tensors, quantization) if key in self.tensors else None
            if found:
                self.tensors[found[0]] = widened = found[1].widened()
                self._weights[widened] = found[1]

    def in_own_types(self) -> dict[str, LazyTensor]:
        """Returns the tensors with the quantized ones in the type that they had before."""
        narrowed = {t: LazyTensor(self.dtype, t.shape, partial(_read_as, t, self.dtype)) for t in self._weights}
        return {key: narrowed.get(tensor, tensor) for key, tensor in self.tensors.items()}

    def is_quantized(self, found: LazyTensor, conversion: Conversion | None) -> bool:
        return any(each in self._weights for each in (conversion.tensors if conversion else [found]))

    def weight_of(self, name: str, found: LazyTensor, conversion: Conversion | None) -> StoredWeight | None:
        """Returns the quantized weight behind a model's tensor, unless a conversion has taken its blocks apart."""
        if conversion is None:
            return self._weights.get(found)
        if not all(tensor in self._weights for tensor in conversion.tensors):
            return None
        weights, steps = [self._weights[tensor] for tensor in conversion.tensors], conversion.converter.operations
        if len(weights) == len(steps) == 1 and is_hugging_face(steps[0], "Transpose"):
            return _transposed(weights[0], steps[0], found.shape)
        first = weights[0].codec
        forms = {
            (w.codec.kind, w.codec.block, w.codec.shape[-1], w.codec.has_rows, w.codec.transposed) for w in weights
        }
        moves_rows = all(is_hugging_face(step, "MergeModulelist", "Concatenate", "Chunk") for step in steps)
        if not (moves_rows and forms == {(first.kind, first.block, found.shape[-1], True, False)}):
            return None
        codes = conversion.applied_to(lambda tensor: self._weights[tensor].codes)[name]
        scales = conversion.applied_to(lambda tensor: self._weights[tensor].scales)[name]
        return StoredWeight(BlockCodec(first.kind, found.shape, first.block), codes, scales)


def _method(quantization: Mapping[str, Any]) -> str:
    is_early = "load_in_4bit" in quantization or "load_in_8bit" in quantization  # before the method was named
    return quantization.get("quant_method") or ("bitsandbytes" if is_early else "an unnamed method")


def _transposed(weight: StoredWeight, step: Any, shape: tuple[int, ...]) -> StoredWeight | None:
    if step.check_dims and weight.codec.shape == shape:
        return weight
    dims = len(shape)
    return weight.transposed() if {step.dim0 % dims, step.dim1 % dims} == {dims - 2, dims - 1} else None


def _take_bitsandbytes(
    key: str, tensors: dict[str, LazyTensor], _: Mapping[str, Any]
) -> tuple[str, StoredWeight] | None:
    name, is_state, kind = key.partition(_STATE)
    if not is_state:
        return None
    state = json.loads(tensors.pop(key).read(()).numpy().tobytes())
    data, absmax = tensors.pop(name), tensors.pop(f"{name}.absmax")
    tensors.pop(f"{name}.quant_map", None)  # bitsandbytes goes by the kind alone
    is_nested = "nested_offset" in state
    if kind not in BITSANDBYTES_KINDS or (is_nested and state["nested_blocksize"] != SCALES_IN_A_GROUP):
        raise ValueError(f"its settings are {state}")
    codec = BlockCodec(state["quant_type"], tuple(state["shape"]), state["blocksize"], nested=is_nested)
    numel = math.prod(codec.shape)
    blocks = -(-numel // codec.block)
    if data.shape[1:] != (1,) or not 0 <= data.nbytes - (numel + 1) // 2 < 8 or absmax.shape != (blocks,):
        raise ValueError(f"{data.nbytes} bytes and {absmax.shape} scales do not fit its shape {codec.shape}")
    nested = None
    if is_nested:
        parts = {"scales": absmax, "group_scales": tensors.pop(f"{name}.nested_absmax")}
        parts["table"] = tensors.pop(f"{name}.nested_quant_map")
        nested = partial(_read_nested, parts, state["nested_offset"])

    def read_scales() -> Tensor:
        return codec.scales(nested()) if nested else absmax.read(()).float()

    lead = codec.shape[:-1] if codec.has_rows else ()
    codes_shape = (*lead, (numel + 1) // 2 // math.prod(lead))
    scales_shape = (*lead, blocks // math.prod(lead))
    codes = LazyTensor(torch.uint8, codes_shape, partial(_read_bytes, data, codes_shape))
    scales = LazyTensor(torch.float32, scales_shape, lambda region: read_scales().view(scales_shape)[region])
    return name, StoredWeight(codec, codes, scales, nested)


def _take_fp8(
    key: str, tensors: dict[str, LazyTensor], quantization: Mapping[str, Any]
) -> tuple[str, StoredWeight] | None:
    if key.endswith("activation_scale"):  # only the weights are quantized here
        del tensors[key]
    if (name := key.removesuffix("_scale_inv")) == key:
        return None
    grid, data = tensors.pop(key), tensors.pop(name)
    if data.dtype != torch.float8_e4m3fn:
        raise ValueError(f"{name} is {data.dtype}, and not float8_e4m3fn")
    *lead, rows, columns = data.shape
    counts = grid.shape[-2:] if math.prod(grid.shape) > math.prod(lead) and len(grid.shape) > 1 else (1, 1)
    height, width = quantization.get("weight_block_size") or (rows, columns)
    if (-(-rows // height), -(-columns // width)) != counts:
        height, width = rows // counts[0], columns // counts[1]
        if (height * counts[0], width * counts[1]) != (rows, columns):
            raise ValueError(f"its {grid.shape} scales do not fit the shape {data.shape}")
    if math.prod(grid.shape) != math.prod(lead) * math.prod(counts):
        raise ValueError(f"its {grid.shape} scales do not fit the shape {data.shape}")
    block = width if counts[1] > 1 else min(_FP8_BLOCK, columns)
    blocks = -(-columns // block)

    def read_codes(region: Slices) -> Tensor:
        return functional.pad(data.read(region[:1]).view(torch.uint8), (0, -columns % block))[_after_rows(region)]

    def read_scales(region: Slices) -> Tensor:
        """Gives each row its own scales, so that rows can be split and joined anywhere."""
        values = grid.read(()).reshape(*lead, *counts)
        values = (values.float() - 127).exp2() if values.dtype == torch.uint8 else values.float()
        return values.repeat_interleave(height, -2)[..., :rows, :].expand(*lead, rows, blocks)[region]

    codes = LazyTensor(torch.uint8, (*lead, rows, blocks * block), read_codes)
    scales = LazyTensor(torch.float32, (*lead, rows, blocks), read_scales)
    return name, StoredWeight(BlockCodec("fp8", data.shape, block), codes, scales)


def _take_mxfp4(key: str, tensors: dict[str, LazyTensor], _: Mapping[str, Any]) -> tuple[str, StoredWeight] | None:
    if (name := key.removesuffix("_blocks")) == key:
        return None
    data, scales = tensors.pop(key), tensors.pop(f"{name}_scales")
    experts, rows, blocks, width = data.shape
    if (data.dtype, scales.dtype, scales.shape) != (torch.uint8, torch.uint8, data.shape[:-1]):
        raise ValueError(f"its {scales.dtype} scales {scales.shape} do not fit its {data.dtype} blocks {data.shape}")
    codes = LazyTensor(
        torch.uint8,
        (experts, rows, blocks * width),
        lambda region: data.read(region[:1]).flatten(2)[_after_rows(region)],
    )
    codec = BlockCodec("mxfp4", (experts, 2 * width * blocks, rows), 2 * width, transposed=True)
    return name, StoredWeight(codec, codes, scales)


def _after_rows(region: Slices) -> Slices:
    return slice(None), *region[1:]


def _read_as(tensor: LazyTensor, dtype: torch.dtype, region: Slices) -> Tensor:
    return tensor.read(region).to(dtype)


def _read_nested(parts: Mapping[str, LazyTensor], offset: float) -> dict[str, Tensor]:
    return {name: part.read(()) for name, part in parts.items()} | {"offset": torch.tensor([offset], device="cpu")}


def _read_bytes(data: LazyTensor, shape: tuple[int, ...], region: Slices) -> Tensor:
    """Reads rows of codes from a column of any type, in which bitsandbytes stores its bytes."""
    rows, row, size = range(shape[0])[region[0] if region else slice(None)], math.prod(shape[1:]), data.dtype.itemsize
    first, count = rows.start * row, len(rows) * row
    values = data.read((slice(first // size, -(-(first + count) // size)),)).view(-1).view(torch.uint8)
    return values[first % size :][:count].view(len(rows), *shape[1:])[_after_rows(region)]
