"""Lets `from_pretrained` return a model whose weights are still in their files.

A script can do anything with such a model, since a parameter reads its values when they are first used. Those that
nothing has used are read by the engine, a shard on each rank.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.lazy import Slices
from phalanx.errors import Error
from phalanx.integrations.seams import require_seams
from phalanx.model.tensor_calls import METADATA, name_of
from phalanx.parallel.zero.parameters import changes_nothing, exchange, storageless_like
from phalanx.runtime.device import HOST
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass, tree_leaves

TESTED = "5.27"
_LOADER = "_load_pretrained_model"
_USUAL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


@dataclass(frozen=True)
class Stored:
    """Where a parameter's values are."""

    folder: Path
    read: Callable[[Slices], Tensor]
    shape: torch.Size
    dtype: torch.dtype


_stored: Any = WeakIdKeyDictionary()


class DeferredParameter(nn.Parameter):
    """Becomes a plain parameter, with its values, at the first call that needs them."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name in METADATA or name == "requires_grad_":
            with DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if isinstance(args[0], cls) and changes_nothing(name, function, args, kwargs):
            return args[0]
        for leaf in tree_leaves((args, kwargs)):
            load(leaf)
        return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy = nn.Parameter(torch.empty(0), self.requires_grad)
        defer(copy, _stored[self])
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol: Any) -> Any:
        load(self)
        return self.__reduce_ex__(protocol)


def defer(parameter: nn.Parameter, stored: Stored) -> None:
    """Drops a parameter's values, which can be read again from `stored`."""
    blank = storageless_like(torch.empty(stored.shape, device="meta"), stored.dtype, HOST)
    exchange(parameter, nn.Parameter(blank, parameter.requires_grad))
    parameter.__class__, _stored[parameter] = DeferredParameter, stored


def load(parameter: Any) -> None:
    if isinstance(parameter, DeferredParameter):
        with torch.inference_mode(False), torch.no_grad():
            values = _stored[parameter].read(()).clone(memory_format=torch.contiguous_format)
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            parameter.data = values
        del _stored[parameter]


class DeferredWeights:
    """The `Weights` of a model's deferred parameters. They are plain and without values from now on, for the engine."""

    name, origin = "the model's files", None

    def __init__(self, model: nn.Module) -> None:
        self.stored: dict[Any, Stored] = {p: _stored[p] for p in model.parameters() if type(p) is DeferredParameter}
        self.codecs: Mapping[nn.Parameter, Any] = {}
        for parameter in self.stored:
            parameter.__class__ = nn.Parameter

    def defer_again(self) -> None:
        for parameter, stored in self.stored.items():
            defer(parameter, stored)

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self.stored

    def read(self, tensor: Tensor, region: Slices) -> Tensor:
        return self.stored[tensor].read(region)

    def read_packed(self, parameter: Tensor) -> Tensor:
        raise AssertionError("quantized files are not deferred")

    def rebuild(self, module: nn.Module) -> None:
        """transformers has built what the files lack."""

    def finish(self) -> None:
        """transformers has read the generation config."""


def defer_from_now_on(base: type) -> Callable[[], None]:
    """Changes the `from_pretrained` of transformers' `base` class, and returns a function that undoes that."""
    require_seams(base, {_LOADER: "model state_dict checkpoint_files load_config"}, TESTED)
    usual = vars(base)[_LOADER]
    setattr(base, _LOADER, staticmethod(partial(_load_later, getattr(base, _LOADER))))
    return partial(setattr, base, _LOADER, usual)


@contextmanager
def deferring_weights(*, enabled: bool) -> Iterator[None]:
    from transformers import PreTrainedModel

    undo = defer_from_now_on(PreTrainedModel) if enabled else lambda: None
    try:
        yield
    finally:
        undo()


def _load_later(
    load_now: Callable[..., Any], model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
) -> Any:
    """Takes the place of transformers' loader. Any but plain safetensors files for the CPU are still left to that."""
    places = set(map(str, (load_config.device_map or {}).values()))
    is_plain = state_dict is None and not (options or load_config.is_quantized or places - {"cpu"})
    if is_plain and checkpoint_files and all(_USUAL_FILE.fullmatch(Path(file).name) for file in checkpoint_files):
        folder = Path(checkpoint_files[0]).parent.absolute()
        entries = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
        for name, tensor in entries.items():
            for pattern, dtype in (load_config.dtype_plan or {}).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(dtype)
        try:
            files = Pretrained(model, folder, warn=lambda _: None)
        except Error:  # such as a head of another size, which transformers may be told to replace
            return load_now(model, state_dict, checkpoint_files, load_config)
        return _defer_all(model, entries, files, folder), None
    return load_now(model, state_dict, checkpoint_files, load_config, **options)


def _defer_all(model: Any, entries: Mapping[str, Tensor], files: Pretrained, folder: Path) -> Any:
    from transformers.utils.loading_report import LoadStateDictInfo

    for name, blank in entries.items():
        if not files.holds(blank):
            continue
        if isinstance(blank, nn.Parameter):
            tensor: Any = nn.Parameter(torch.empty(0), blank.is_floating_point())
            defer(tensor, Stored(folder, partial(files.read, blank), blank.shape, blank.dtype))
        else:
            tensor = files.read(blank, ()).clone()
        tensor._is_hf_initialized = True
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, tensor)
    files.finish()
    missing = {name for name, blank in entries.items() if not files.holds(blank)}
    return LoadStateDictInfo(missing, set(), set(), [], {}, set())
