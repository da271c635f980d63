"""Follows the torch calls that compute a loss, and knows each scalar among their results as a sum of addends.

It sees what autograd's graph lacks: counts that need no gradient, and evaluation. It never reads a tensor's values, so
the host does not wait for the GPU.
"""

import math
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial, reduce
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, has_torch_function

from phalanx.model.losses import addends as algebra
from phalanx.model.losses.addends import RATIOS, Addend, Addends, Kind, as_count, needs_gradient, nonzero, of_batch
from phalanx.model.losses.branches import Branches
from phalanx.model.losses.reductions import CLASS_LOSSES, LOSSES, reduction_of
from phalanx.model.tensor_calls import METADATA, is_called_by_engine, name_of, tensors_among
from phalanx.runtime.attributes import overriding

# Bit flags for what a tensor's values come from.
_BATCH = 1  # the samples
_SELECTED = 2  # those of their elements that a mask chose
_PAIRED = 4  # pairs of samples
_SINGLE = 8  # single samples, or scalars that were reduced before
_POOLED = 16  # sums over the samples, such as one for each class
_RATIOS = 32  # such sums, divided by others
_ORDERED = 64  # the order of the samples' values

_UNCHANGED = "float double half bfloat16 long int to type type_as cpu cuda clone contiguous view reshape squeeze"
_UNCHANGED += " unsqueeze flatten nan_to_num as_tensor sum mean __getitem__"
_OPERATIONS = {
    **dict.fromkeys(["add", "radd", "iadd"], "add"),
    **dict.fromkeys(["sub", "subtract", "isub"], "sub"),
    **dict.fromkeys(["mul", "multiply", "rmul", "imul"], "mul"),
    **dict.fromkeys(["div", "divide", "true_divide", "truediv", "itruediv", "idiv"], "div"),
    **dict.fromkeys(["rdiv", "rtruediv"], "rdiv"),
    **dict.fromkeys(["clamp", "clamp_min", "clip", "maximum", "max"], "floor"),
    **dict.fromkeys([name.strip("_") for name in _UNCHANGED.split()], "same"),
    **{name: name for name in ("rsub", "neg", "reciprocal", "detach", "where")},
}
_MATMULS = frozenset(["matmul", "__matmul__", "mm", "cdist", "einsum", "linear"])
_FUNCTIONS = frozenset(["exp", "exp2", "sqrt", "log", "log2", "log10"])  # as in a perplexity, an RMSE or a PSNR
_ORDERINGS = frozenset(["sort", "argsort", "topk"])
_LENGTHS = frozenset(["__len__", "shape", "size", "numel", "nelement"])
_READS = frozenset(["item", "__int__", "__float__"])
WAITS = _READS | {"__bool__", "tolist", "numpy", "unique", "bincount"}  # on a GPU, the host waits for these
# The calls by which the value of a scalar can reach Python code.
_DECISIONS = frozenset("item __float__ tolist lt le gt ge __lt__ __le__ __gt__ __ge__".split())  # noqa: SIM905


class TensorInfo(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    origin: int
    addends: Addends | None = None  # of a scalar
    stacked: Sequence[Addends] = ()  # of a vector of scalars
    denominator: Tensor | None = None  # the count that its elements were divided by, as in `mask / mask.sum()`
    divisor: float | None = None  # the Python number that the last call divided them by


def is_torch_loss(function: Any) -> bool:
    """Whether it is one of torch's own, whose trace is always complete."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__module__", None) in (functional.__name__, nn.modules.loss.__name__)


class LossTrace(TorchFunctionMode):
    def __init__(self, samples: int, cross_entropy: Callable[..., Tensor] | None = None) -> None:
        """`cross_entropy` is called in the place of torch's."""
        super().__init__()
        self._samples, self._cross_entropy = samples, cross_entropy
        self._infos: dict[int, TensorInfo] = {}
        self._call_counts: Counter[int] = Counter()
        self._branches = Branches()
        self._floats: dict[int, tuple[float, Addends]] = {}  # that Python has read, by their identity
        self._follows_length = self._saw_length = False  # just before the call under way, and since it
        self._compiled: list[tuple[Tensor, Any]] = []  # class losses inside compiled code, with their reductions
        self.follows_tensors = True  # else only scalars are followed, and all other tensors count as the batch's
        self.is_part = True  # of a batch; then a count is not clamped, since the whole batch's would not be
        self.class_counts: list[Tensor | float] = []  # of the mean cross-entropies
        self.numbers_read: set[float] = set()  # from tensors, as by `.item()`
        self.has_read_values = False  # of the batch, so that Python code may branch on them
        self.scalars_read: Counter[str] = Counter()  # how often each call site read or compared a reduced scalar
        self.statistics_read: set[str] = set()  # the call sites at which that was a statistic, such as a loss
        self.distortions: Mapping[str, float] = {}  # a probe's factors for the statistics that these call sites see
        self.is_incomplete = False  # whether it saw activations that it was not given, or a collective
        self.has_read_batch_size = False  # or any size that may be that
        self.saw_compiled_code = False
        self.has_16_bit_results = False
        self.largest_tensor = 0  # the elements of the largest input or output
        self.reduces_single_samples = False  # or scalars that were reduced before
        self.transforms_pooled = False  # whether it computes with a sum over the samples, such as one for each class
        self.may_use_statistic = False  # or perhaps with another statistic, as in `x - x.mean()`
        self.communicates = self.is_paused = False

    def paused(self) -> AbstractContextManager[None]:
        return overriding(self, "is_paused", True)

    def run(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Calls `function`. The keys of its addends do not depend on who calls this."""
        return function(*args)

    def mark_as_samples(self, tensors: Iterable[Tensor]) -> None:
        """Records that these tensors hold the batch's samples."""
        had_read = self.has_read_batch_size
        for tensor in tensors:
            if tensor.dim() and not isinstance(tensor, nn.Parameter) and self._find(tensor) is None:
                self._infos[id(tensor)] = TensorInfo(weakref.ref(tensor), _BATCH)
            self.largest_tensor = max(self.largest_tensor, math.prod(tensor.shape))
        self.has_read_batch_size = had_read

    def declare(self, tensor: Tensor, addends: Addends) -> None:
        self._infos[id(tensor)] = TensorInfo(weakref.ref(tensor), _BATCH if of_batch(addends) else 0, addends)

    def addends(self, value: Tensor | float) -> Addends:
        """Returns the addends of a scalar."""
        if not isinstance(value, Tensor):
            return [Addend(Kind.FIXED, value)]
        info = self._find(value)
        found = info.addends if info else None
        if found is None:
            for result, reduced in self._compiled:
                if result is value and reduced:
                    return [Addend(reduced[0], _copy(value), "compiled", reduced[1], follows_data=True)]
        elif not value.requires_grad or needs_gradient(found):
            return found
        elif len(found) == 1:  # the result of a custom autograd function, which gets its history afterwards
            return [replace(found[0], value=_copy(value))]
        if value.dtype != torch.bool and (info.origin if info else _has_history(value)):
            return [Addend(Kind.UNKNOWN, _copy(value), "unknown")]
        return [Addend(Kind.FIXED, _copy(value))]

    def as_traced(self, value: Any) -> Any:
        """Returns a tensor with the addends of a float that `.item()` gave, and any other value as it is."""
        if id(value) not in self._floats:
            return value
        self.declare(tensor := torch.tensor(value), self._floats[id(value)][1])
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiler can follow none of the rest
            result, self.saw_compiled_code = function(*args, **kwargs), True
            if function is functional.cross_entropy or function is functional.nll_loss:
                self._compiled.append((result, reduction_of("nll_loss", args, kwargs)))
            return result
        name = name_of(function)
        if name in METADATA:
            if name in _LENGTHS and (name != "size" or kwargs.get("dim", (*args, 0)[1]) == 0):
                self._note_length(args[0])
            return function(*args, **kwargs)
        self._follows_length, self._saw_length = self._saw_length, False
        if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
            self.communicates |= not is_called_by_engine()
            self.is_incomplete |= self.follows_tensors
        if name in WAITS:
            self._note_read(name, args)
        if name in _DECISIONS:
            args = self._note_statistic(args)
        if name in CLASS_LOSSES and getattr(function, "__module__", None) == functional.__name__:
            return self._class_loss(name, function, args, kwargs)
        operation = _OPERATIONS.get(name.strip("_"))
        if operation and _are_scalars(args[:1] if operation == "same" else args, kwargs):
            return self._arithmetic(operation, name, function, args, kwargs)
        args, divided = self._division_by_count(operation, args)
        result = function(*args, **kwargs)
        if _is_scalar(result) and (name.startswith("new_") or name.endswith("_like")):
            return result
        if _is_scalar(result) and (result.dim() == 0 or _are_scalars(args, kwargs, reduced=self._is_reduced)):
            return self._reduced(name, result, args, kwargs)
        if name in _READS:
            self.numbers_read.add(result)
            if isinstance(result, float) and self._is_reduced(args[0]):
                self._floats[id(result)] = result, self.addends(args[0])
        elif self.follows_tensors:
            self._follow(name, args[0] if name == "__setitem__" else result, args, kwargs, divided)
        return result

    # Values that Python code sees

    def _note_length(self, tensor: Tensor) -> None:
        self.has_read_batch_size = True
        info = self._find(tensor)
        if info and info.origin & _SELECTED and tensor.dim():  # as in `len(mask.nonzero())`
            self.numbers_read.update((len(tensor), tensor.numel()))
            self._note_decision()
        else:
            self._saw_length = True

    def _note_read(self, name: str, args: Sequence[Any]) -> None:
        self.has_read_values = True
        if name == "__bool__" or (name in _READS and not args[0].is_floating_point()):
            self._note_decision()
        if name in ("numpy", "tolist") and args[0].is_cpu and args[0].dtype == torch.bool:  # a mask, to be counted
            self.numbers_read.add(int(args[0].sum()))

    def _note_decision(self) -> None:
        if not is_called_by_engine():
            self._branches.decisions[self._key().partition("#")[0]] += 1

    def _note_statistic(self, args: Sequence[Any]) -> Sequence[Any]:
        """Records a read or a comparison of a mean, or of a sum that is not a count. Returns the call's arguments."""
        for index, value in enumerate(args):
            if not (_is_scalar(value) and value.is_floating_point() and self._is_reduced(value)):
                continue
            addends = of_batch(self.addends(value))
            kinds, site = {addend.kind for addend in addends}, self._key().partition("#")[0]
            if site in self.distortions:
                return (*args[:index], value.float() * self.distortions[site], *args[index + 1 :])
            if Kind.UNKNOWN not in kinds and (Kind.MEAN in kinds or needs_gradient(addends)):
                self.statistics_read.add(site)
            self.scalars_read[site] += 1
        return args

    # Tensors

    def _find(self, tensor: Tensor) -> TensorInfo | None:
        info = self._infos.get(id(tensor))
        return info if info is not None and info.tensor() is tensor else None

    def _is_reduced(self, tensor: Tensor) -> bool:
        info = self._find(tensor)
        return info is not None and info.addends is not None

    def _is_statistic(self, value: Any) -> bool:
        info = self._find(value) if isinstance(value, Tensor) and value.is_floating_point() else None
        return info is not None and bool(of_batch(info.addends or ()))

    def _origin(self, args: Sequence[Any], kwargs: Any) -> tuple[int, Tensor | None]:
        """Returns the origin flags of a call's arguments, and the count that one of them was divided by."""
        origin, count = 0, None
        for tensor in tensors_among((*args, *kwargs.values())):
            if info := self._find(tensor):
                origin |= info.origin
                count = count if info.denominator is None else info.denominator
                if info.origin and (info.addends or info.stacked):
                    origin |= _SINGLE
            elif _has_history(tensor):
                origin |= _BATCH
                self.is_incomplete |= self.follows_tensors and tensor.dim() > 0
            elif not self.follows_tensors and tensor.dim():
                origin |= _BATCH
        return origin, count

    def _follow(self, name: str, result: Any, args: Sequence[Any], kwargs: Any, divided: Tensor | None) -> None:
        origin, count = self._origin(args, kwargs)
        if origin:
            self.transforms_pooled |= bool(origin & _POOLED)
            if not origin & _SINGLE:
                origin |= self._pooling(name, args, kwargs)
            elif divided is None:
                self.may_use_statistic |= any(map(self._is_statistic, args))
            origin |= self._selection(name, result, args)
            if name in ("diag", "diagonal"):
                origin &= ~_PAIRED
        stacked: Sequence[Addends] = ()
        if name in ("stack", "cat") and args and all(_is_scalar(t) and self._is_reduced(t) for t in args[0]):
            stacked = [self.addends(each) for each in args[0]]
        elif origin & _SINGLE and isinstance(result, Tensor) and result.dim() == 1:
            stacked = self._calculate_stacked(name, result, args, kwargs)
        is_division = _OPERATIONS.get(name.strip("_")) == "div" and len(args) == 2 and isinstance(args[1], int | float)
        count = count if divided is None else divided
        divisor = args[1] if is_division else None
        for tensor in tensors_among([result]):
            self.has_16_bit_results |= tensor.dtype in (torch.bfloat16, torch.float16)
            self._infos[id(tensor)] = TensorInfo(weakref.ref(tensor), origin, None, stacked, count, divisor)

    def _calculate_stacked(self, name: str, result: Tensor, args: Sequence[Any], kwargs: Any) -> Sequence[Addends]:
        """Returns the addends of each element, where a stack of losses is scaled or shifted, as by tasks' weights."""
        operation, size = _OPERATIONS.get(name.strip("_")), len(result)
        infos = [self._find(each) if isinstance(each, Tensor) else None for each in args]
        if operation not in ("add", "sub", "rsub", "mul", "div", "neg") or not any(i and i.stacked for i in infos):
            return ()
        columns: list[Sequence[Addends]] = []
        for value, info in zip(args, infos, strict=True):
            if info and len(info.stacked) == size:
                columns.append(info.stacked)
            elif not isinstance(value, Tensor):
                columns.append([self.addends(value)] * size)
            elif value is result or self._origin([value], {})[0]:
                return ()
            else:
                columns.append([[Addend(Kind.FIXED, each)] for each in value.float().clone().expand(size)])
        rows = [_calculate(operation, operands, args, kwargs) for operands in zip(*columns, strict=True)]
        return [row for row in rows if row] if all(rows) else ()

    def _division_by_count(self, operation: str | None, args: Sequence[Any]) -> tuple[Sequence[Any], Tensor | None]:
        """Returns a call's arguments, and the count if it divides a tensor by one, as in `mask / mask.sum()`."""
        if operation != "div" or not self.follows_tensors or len(args) != 2 or not _is_scalar(args[1]):
            return args, None
        count = as_count(self.addends(args[1]))
        return (args, None) if count is None else ((args[0], self._denominator(args[1])), count)

    def _denominator(self, count: Tensor) -> Tensor:
        """Returns what to divide by in the place of a count. A few small weights may add up to less than its floor."""
        if self.is_part and count.is_floating_point():
            count = torch.as_tensor(algebra.total(self.addends(count))).to(count.dtype).reshape(count.shape)
        return nonzero(count)

    def _selection(self, name: str, result: Any, args: Sequence[Any]) -> int:
        """Returns the flags that indexing or a matmul of the batch's tensors adds to the origin of its result."""
        if name == "__getitem__":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(each.dtype == torch.bool for each in tensors_among(index)):
                return _SELECTED
            return _SINGLE if index and isinstance(index[0], int) else 0
        if name in ("masked_select", "nonzero", "argwhere") or (name == "where" and len(args) == 1):
            return _SELECTED
        if name in _MATMULS and isinstance(result, Tensor) and result.dim() == 2:
            origins = [self._origin([each], {})[0] for each in tensors_among(args) if each.dim() == 2]
            is_square = result.shape[0] == result.shape[1] and len(result) in (self._samples, 2 * self._samples)
            return _PAIRED if is_square and len(origins) == 2 and all(origins) else 0
        return _SINGLE if name in ("unbind", "__iter__") else 0

    def _pooling(self, name: str, args: Sequence[Any], kwargs: Any) -> int:
        if _OPERATIONS.get(name.strip("_")) == "div" and len(args) == 2:
            return _RATIOS if all(self._origin([each], {})[0] & _POOLED for each in args) else 0
        if name in _ORDERINGS and args and args[0].dim() == 1 and args[0].is_floating_point():
            return _ORDERED
        if name not in ("sum", "mean") or not args or args[0].shape[:1] != (self._samples,):
            return 0
        dims = args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis"))
        may_be_time = args[0].shape[1:2] == (self._samples,)  # with the samples along the second dimension
        pools = 0 in (dims if isinstance(dims, Sequence) else [dims])
        self.may_use_statistic |= pools and may_be_time
        return _POOLED if pools and not may_be_time else 0

    # Scalars

    def _class_loss(self, name: str, function: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
        if self._cross_entropy and name == "cross_entropy" and not has_torch_function(args):
            function = self._cross_entropy
        reduced = reduction_of(name, args, kwargs)
        if reduced and reduced[0] is Kind.MEAN:
            count = reduced[1]
            self.class_counts.append(count)
            if kwargs.get("weight") is not None and isinstance(count, Tensor):
                total = function(*args, **{**kwargs, "reduction": "sum"})  # its mean may have a gradient of NaN
                return self._reduced(name, total / nonzero(count).to(total.dtype), args, kwargs, reduced)
        result = function(*args, **kwargs)
        if result.dim() == 0:
            return self._reduced(name, result, args, kwargs, reduced)
        self._follow(name, result, args, kwargs, None)
        return result

    def _reduced(self, name: str, result: Tensor, args: Sequence[Any], kwargs: Any, reduced: Any = None) -> Tensor:
        origin, divided = self._origin(args, kwargs)
        source = self._find(args[0]) if args and isinstance(args[0], Tensor) else None
        if name in ("lt", "__lt__") and origin and isinstance(args[1], int) and args[1] == 1:
            self.numbers_read.add(0)  # Python's `max(count, 1)` gives a plain 1 only for a count of zero
        if not origin or result.dtype == torch.bool or result.is_complex():
            self._infos[id(result)] = TensorInfo(weakref.ref(result), 0)
            return result
        if source and source.stacked and name in ("sum", "mean"):
            joined = reduce(algebra.add, source.stacked)
            self.reduces_single_samples |= self._samples > 1 and len(source.stacked) == self._samples
            self.declare(result, joined if name == "sum" else algebra.times(joined, 1 / len(source.stacked)))
            return result
        self.reduces_single_samples |= bool(origin & _SINGLE)
        reduced = reduced or reduction_of(name, args, kwargs)
        if origin & _RATIOS:
            self.declare(result, [Addend(Kind.UNKNOWN, _copy(result), self._key(), problem=RATIOS)])
            return result
        if reduced is None or origin & (_PAIRED | _ORDERED):
            problem = "compares samples in pairs" if origin & _PAIRED else "ranks the samples of a batch"
            if reduced is None:
                problem = f"applies {name.strip('_')} to all samples"
            addend = Addend(Kind.UNKNOWN, _copy(result), self._key(), problem=problem)
            if name in _FUNCTIONS and source and source.addends:
                addend = replace(addend, function_of=(name, source.addends))
            self.declare(result, [addend])
            return result
        kind, count = reduced
        if kind is Kind.MEAN and (isinstance(count, Tensor) or not count):  # the mean of nothing is NaN
            result = result.masked_fill(torch.as_tensor(count == 0), 0)
        if divided is not None and name not in LOSSES:
            kind, count = Kind.MEAN, divided
        follows_data = isinstance(count, Tensor) or bool(origin & _SELECTED)
        divisors = () if source is None or source.divisor is None else (source.divisor,)
        place = self._branches.place_of_reduction((key := self._key()).partition("#")[0])
        self.declare(result, [Addend(kind, _copy(result), key, count, follows_data, divisors=divisors, place=place)])
        return result

    def _arithmetic(self, operation: str, name: str, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Runs and records a call on tensors with one element each."""
        tensors = list(tensors_among(args[:1] if operation == "same" else (*args, *kwargs.values())))
        # A micro-batch of one sample has such tensors too, and for these a sum or a mean is a reduction.
        if any(tensor.dim() and not self._is_reduced(tensor) and self._origin([tensor], {})[0] for tensor in tensors):
            args, divided = self._division_by_count(operation, args)
            result = function(*args, **kwargs)
            if _is_scalar(result) and result.dim() == 0 and name in ("sum", "mean"):
                return self._reduced(name, result, args, kwargs)
            self._follow(name, result, args, kwargs, divided)
            return result
        if not any(self._origin([tensor], {})[0] or self._is_reduced(tensor) for tensor in tensors):
            result = function(*args, **kwargs)
            self._follow(name, result, args, kwargs, None)
            return result
        values = args[:1] if operation in ("same", "detach") else args[1:] if operation == "where" else args
        is_by_one = operation == "div" and len(args) == 2 and type(args[1]) is int and args[1] == 1
        if is_by_one and (self._follows_length or 0 not in self.numbers_read):  # as in `errors.sum() / len(errors)`
            values = args[0], algebra.NotAFloor(1)
        operands = [self.addends(value) for value in values if isinstance(value, Tensor | int | float)]
        addends = _calculate(operation, operands, args, kwargs)
        if operation == "div" and addends is not None and of_batch(operands[0]):
            if of_batch(operands[1]):
                args = args[0], self._denominator(args[1])
            elif not isinstance(args[1], Tensor) and args[1] == 0:
                args = args[0], 1
        result = function(*args, **kwargs)
        if not _is_scalar(result):
            self._follow(name, result, args, kwargs, None)
            return result
        if addends is None and any(map(of_batch, operands)):
            problem = f"applies {name.strip('_')} to a sum or a mean over samples"
            addends = [Addend(Kind.UNKNOWN, _copy(result), self._key(), problem=problem)]
            if operation == "reciprocal" or (operation == "rdiv" and not isinstance(args[1], Tensor)):
                addends = [replace(addends[0], inverse_of=operands[0], factor=args[1] if args[1:] else 1.0)]
        self.declare(result, addends or [Addend(Kind.FIXED, _copy(result))])
        return result

    def _key(self) -> str:
        """Names the script's call that is under way, by its place in the code."""
        frame: Any = sys._getframe(1)
        calls = []
        while frame and (module := frame.f_globals.get("__name__", "")) != "phalanx.model.objective":
            if frame.f_code is LossTrace.run.__code__:
                break
            if not module.startswith(("torch.", "phalanx.")):
                calls.append((frame.f_code.co_name, _position(frame.f_code, frame.f_lasti)))
            frame = frame.f_back
        site = zlib.crc32(repr(calls).encode())
        self._call_counts[site] += 1
        return f"{site:x}#{self._call_counts[site]}"


def _calculate(operation: str, operands: Sequence[Addends], args: Sequence[Any], kwargs: Any) -> Addends | None:
    match operation, operands:
        case "same", [only]:
            return only
        case "detach", [only]:
            return [replace(each, value=torch.as_tensor(each.value).detach()) for each in only]
        case "neg", [only]:
            return algebra.times(only, -1)
        case "add", [left, right]:
            return algebra.add(left, algebra.times(right, kwargs["alpha"]) if "alpha" in kwargs else right)
        case "sub", [left, right]:
            return algebra.add(left, algebra.times(right, -kwargs.get("alpha", 1)))
        case "rsub", [left, right]:
            return algebra.add(algebra.times(left, -1), right)
        case "mul", [left, right]:
            return algebra.multiply(left, right)
        case "div", [left, right] if not kwargs.get("rounding_mode"):
            return algebra.divide(left, right)
        case "floor", [count, *bounds] if as_count(count) is not None and not any(map(of_batch, bounds)):
            bound = kwargs.get("min", args[1] if args[1:] else None)  # one that only guards a division
            has_ceiling = kwargs.get("max") is not None or len(bounds) > 1
            return count if not has_ceiling and (not isinstance(bound, int | float) or bound <= 1) else None
        case "where", [left, right] if not (of_batch(left) and of_batch(right)):
            return next(filter(of_batch, operands), None)
    return None


@lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> object:
    """Returns a call's position in the source, which unlike its offset survives the specialization of bytecode."""
    return next(islice(code.co_positions(), offset // 2, None), None)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _are_scalars(args: Sequence[Any], kwargs: Any, reduced: Callable[[Tensor], bool] | None = None) -> bool:
    """Whether a call has only tensors of one element; with `reduced`, one of them must also satisfy that."""
    if not args or (isinstance(args[0], Tensor) and args[0].numel() != 1):
        return False
    tensors = list(tensors_among((*args, *kwargs.values())))
    if not tensors or isinstance(args[0], list | tuple) or not all(tensor.numel() == 1 for tensor in tensors):
        return False
    return reduced is None or any(map(reduced, tensors))


def _has_history(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.grad_fn is not None


def _copy(value: Tensor) -> Tensor:
    """Copies a scalar, since the script may change the original in place, as in `loss += penalty`."""
    return value.reshape(()).to(torch.float32 if value.is_floating_point() else torch.float64, copy=True)
