"""The operations on a `CutTensor` that need no all-gather: those that select rows, and those on each row by itself.

They are what a model does between its blocks and its head, and what a loss usually does to logits. Each function
returns `NotImplemented` for a call that it does not cover.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from phalanx.model.fusion.attention.host_mirror import mirrored, to_cpu
from phalanx.parallel.context.cut import own_random_numbers
from phalanx.parallel.context.rows import RowMap
from phalanx.parallel.context.tensors import CutTensor, own_rows
from phalanx.runtime.torch_private import DisableTorchFunction, is_alias_of, tree_leaves, tree_map_only

_ELEMENTWISE = """clone neg abs exp log sqrt rsqrt square pow tanh sigmoid relu gelu silu softplus clamp add sub mul div
true_divide __neg__ __pow__ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__"""
_CASTS = "to type_as float double half bfloat16 contiguous detach"
_FACTORIES = "new_zeros new_ones new_full new_empty new_tensor"
_ALONG_ROWS = "softmax log_softmax logsumexp sum mean amax amin max min argmax argmin"
_SELECTIONS = {  # with the place of `dim` among the arguments
    **dict.fromkeys(("unbind", "select", "narrow", "index_select", "squeeze", "unsqueeze"), 1),
    **dict.fromkeys(("split", "chunk"), 2),
}
Arguments = Sequence[Any]


def apply_locally(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    cut = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, CutTensor)]
    if name not in _OPERATIONS or not args or "out" in kwargs or kwargs.get("inplace"):
        return NotImplemented
    operation = _OPERATIONS[name]
    if any(each.is_transposed for each in cut) and operation not in (_classification_loss, _cast):
        return NotImplemented
    if operation not in (_elementwise, _cast) and (len(cut) > 1 or args[0] is not cut[0]):
        return NotImplemented
    return operation(name, function, args, kwargs)


def _with_local(x: CutTensor, local: Tensor) -> CutTensor:
    return CutTensor.of(local, x.rows, x.origin, transposed=x.is_transposed)


def _argument(args: Arguments, kwargs: Any, place: int, name: str, default: Any = None) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


def _is_last(x: Tensor, dim: Any) -> bool:
    return type(dim) is int and dim in (-1, x.dim() - 1)


# Selecting rows changes only the map.


def _select(x: CutTensor, select: Callable[[Tensor], Any], take_view: Callable[[Tensor], Any]) -> Any:
    """Applies `select` to the rows' places, as a tensor with one column. `take_view` applies it to a whole tensor."""
    with DisableTorchFunction(), torch.inference_mode(False):
        places = torch.from_numpy(x.rows.places)[..., None]
        selected = select(places)
        parts = [selected] if isinstance(selected, Tensor) else selected
        found = [(part[..., 0].numpy(), is_alias_of(part, places)) for part in parts]
    results = []
    for number, (part, is_view) in enumerate(found):
        rows = x.rows if np.array_equal(part, x.rows.places) else RowMap(part, x.rows.counts)
        results.append(CutTensor.of(x.local, rows, x.origin))
        if is_view:
            results[-1].as_view_of(x, take_view if parts is not selected else lambda t, n=number: take_view(t)[n])  # type: ignore[misc]
    return results[0] if parts is not selected else tuple(results)


def _on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda index: to_cpu(mirrored(index)), value)


def _along_dim(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x, *rest = args
    dim = _argument(args, kwargs, _SELECTIONS[name], "dim", 0 if name in ("unbind", "split", "chunk") else None)
    if type(dim) is not int or dim in (-1, x.dim() - (name != "unsqueeze")):
        return NotImplemented
    host_rest, host_kwargs = _on_host((rest, kwargs))
    return _select(x, lambda t: function(t, *host_rest, **host_kwargs), lambda t: function(t, *rest, **kwargs))


def _reshape(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x, *rest = args
    if any(isinstance(each, torch.dtype) for each in rest) or "dtype" in kwargs:
        return NotImplemented
    with DisableTorchFunction():
        shape = function(torch.empty(x.shape, device="meta"), *rest, **kwargs).shape
    if shape[-1:] != x.shape[-1:]:
        return NotImplemented
    return _select(x, lambda t: t.reshape(*shape[:-1], 1), lambda t: t.reshape(shape))


def _getitem(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x, given = args
    index = given if isinstance(given, tuple) else (given,)
    if not all(each is None or each is ... or type(each) in (int, slice) or isinstance(each, Tensor) for each in index):
        return NotImplemented
    used = sum(i.dim() if isinstance(i, Tensor) and i.dtype == torch.bool else i is not None for i in index)
    viewed = x
    if used >= x.dim() or any(each is ... for each in index):  # it reaches the last dimension
        *leading, columns = index
        if type(columns) is not slice:
            return NotImplemented
        index = (*leading, slice(None))
        if columns != slice(None):
            viewed = _with_local(x, x.local[..., columns]).as_view_of(x, lambda t: t[..., columns])
    on_host = _on_host(index)
    return _select(viewed, lambda t: t[on_host], lambda t: t[index])


def _transpose(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x, *rest = args
    with DisableTorchFunction():
        swaps_last_two = x.dim() == 3 and function(torch.empty(2, 3, 4, device="meta"), *rest, **kwargs).shape == (
            2,
            4,
            3,
        )
    if not swaps_last_two:
        return NotImplemented
    return CutTensor.of(x.local, x.rows, x.origin, transposed=True).as_view_of(x, lambda t: t.mT)


# Computing on each row by itself


def _cast(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    """Any other tensor among the arguments lends only its dtype and device."""
    x = args[0]
    local_args, local_kwargs = tree_map_only(CutTensor, lambda each: each.local, (tuple(args), kwargs))
    local = function(*local_args, **local_kwargs)
    if not isinstance(x, CutTensor) or name.startswith("new_"):
        return local
    if local is x.local and (name != "contiguous" or (x.rows.places.flags.c_contiguous and not x.is_transposed)):
        return x
    if local.device != x.device:
        return NotImplemented
    result = _with_local(x, local)
    return result.as_view_of(x, Tensor.detach) if name == "detach" else result


def _requires_grad(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x = args[0]
    function(x.local, *args[1:], **kwargs)
    with DisableTorchFunction():
        return function(*args, **kwargs)


def _elementwise(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    cut = {id(each): each.compact() for each in tensors if isinstance(each, CutTensor)}
    first = next(iter(cut.values()))
    leading = first.shape[:-1]
    if torch.broadcast_shapes(*(each.shape for each in tensors))[:-1] != leading:
        return NotImplemented
    if not all(each.rows.matches(first.rows) for each in cut.values()):
        return NotImplemented

    def local_of(tensor: Tensor) -> Tensor:
        if id(tensor) in cut and cut[id(tensor)].local.shape[:-1] == first.local.shape[:-1]:
            return cut[id(tensor)].local
        if id(tensor) in cut:
            rows = cut[id(tensor)].local
        elif tensor.shape[:-1].numel() == 1:
            return tensor.flatten() if tensor.dim() > 1 else tensor
        else:
            rows = own_rows(first).own(tensor.expand(*leading, -1).flatten(0, -2))
        return rows.reshape(*first.local.shape[:-1], tensor.shape[-1])

    local_args, local_kwargs = tree_map_only(Tensor, local_of, (tuple(args), kwargs))
    return _with_local(first, function(*local_args, **local_kwargs))


def _layer(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x, *rest = args
    if name in ("layer_norm", "rms_norm") and np.size(_argument(args, kwargs, 1, "normalized_shape")) != 1:
        return NotImplemented
    if name in ("linear", "matmul", "__matmul__") and not (rest and rest[0].dim() == 2):
        return NotImplemented
    compact = x.compact()
    with own_random_numbers(x.origin.group, x.device, when=name == "dropout"):
        local = function(compact.local, *rest, **kwargs)
    return x if local is compact.local else _with_local(compact, local)


def _along_rows(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    """A result with one number for each row is all-gathered, since it is small."""
    x, *rest = args
    if not _is_last(x, _argument(args, kwargs, 1, "dim")):
        return NotImplemented
    x = x.compact()
    own = own_rows(x)
    result = function(own.values, -1, *rest[1:], **{key: value for key, value in kwargs.items() if key != "dim"})

    def finish(local: Tensor) -> Tensor:
        return _with_local(x, local) if local.dim() == 2 else own.gather(local).view(x.shape[:-1])

    return finish(result) if isinstance(result, Tensor) else type(result)([finish(each) for each in result])


def _gather(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    x, index = args[0], _argument(args, kwargs, 2, "index")
    if not _is_last(x, _argument(args, kwargs, 1, "dim")) or index.shape[:-1] != x.shape[:-1]:
        return NotImplemented
    own = own_rows(x)
    return own.gather(own.values.gather(1, own.own(index.reshape(-1, index.shape[-1])))).view(index.shape)


def _classification_loss(name: str, function: Any, args: Arguments, kwargs: Any) -> Any:
    if function not in (functional.cross_entropy, functional.nll_loss) or len(args) != 2:
        return NotImplemented
    (x, target), reduction, weight = args, kwargs["reduction"], kwargs["weight"]
    is_legacy = kwargs["size_average"] is not None or kwargs["reduce"] is not None
    has_classes_last = x.dim() == 2 or x.is_transposed
    if is_legacy or not has_classes_last or target.is_floating_point() or target.shape != x.rows.places.shape:
        return NotImplemented
    own = own_rows(x)
    options = {**kwargs, "reduction": "sum" if reduction == "mean" else reduction}
    losses = function(own.values, own.own(target.flatten()), **options)
    if reduction == "none":
        return own.gather(losses).view(target.shape)
    total, counted = own.sum(losses.to(torch.promote_types(x.dtype, torch.float32))), target != kwargs["ignore_index"]
    if reduction == "mean":
        total = total / (counted if weight is None else weight[target * counted] * counted).sum()
    return total.to(losses.dtype)


_OPERATIONS: dict[str, Callable[[str, Any, Arguments, Any], Any]] = {
    **dict.fromkeys(_SELECTIONS, _along_dim),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten"), _reshape),
    "__getitem__": _getitem,
    **dict.fromkeys(("transpose", "permute"), _transpose),
    **dict.fromkeys((*_CASTS.split(), *_FACTORIES.split()), _cast),
    "requires_grad_": _requires_grad,
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("linear", "matmul", "__matmul__", "layer_norm", "rms_norm", "dropout"), _layer),
    **dict.fromkeys(_ALONG_ROWS.split(), _along_rows),
    "gather": _gather,
    **dict.fromkeys(("cross_entropy", "nll_loss"), _classification_loss),
}
