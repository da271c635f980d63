"""Holds one of a trainer's models in an engine, while scripts and callbacks go on using it as a plain model.

A rank may save, read or move the model on its own: the others serve it wherever they next wait.
"""

import gc
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet, ref

import torch
from torch import nn
from torch.optim import Optimizer

from phalanx.checkpoint.hf.checksums import require_same_weights
from phalanx.config import Config
from phalanx.engine import Engine, EngineInternals
from phalanx.errors import UsageError
from phalanx.integrations.deferred import DeferredParameter, DeferredWeights, load
from phalanx.integrations.ranks import LoopRanks
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.zero.parameters import exchange

Method = Callable[..., Any]
_OPENING = "putting a model on the engine"
# Methods that need the model back whole, as a script uses them after training.
_TAKE_BACK = ("merge_and_unload", "unload", "resize_token_embeddings")
_WRITE_WEIGHTS = (
    "load_state_dict",
    "merge_adapter",
    "unmerge_adapter",
    "load_adapter",
)  # so do these, if it is sharded
_CONVERSIONS = ("to", "cpu", "cuda", "float", "half", "bfloat16")


class HostedModel:
    """Opening and closing are collective. `export` may be called on any of the ranks."""

    _open: ClassVar[list["HostedModel"]] = []
    _numbers = count()
    _emptied: ClassVar[WeakSet[Optimizer]] = WeakSet()  # their state was dropped with an engine

    def __init__(self, model: nn.Module, ranks: LoopRanks, owner: object, around_forward: Method) -> None:
        """`around_forward(host, forward, *args, **kwargs)` runs each call. It may close once `owner` has died."""
        self.model, self._ranks, self._owner, self._around_forward = model, ranks, ref(owner), around_forward
        self.engine: Engine | None = None
        self.optimizer: Optimizer | None = None
        self.is_training = False
        self._wrappers = ExitStack()

    @property
    def internals(self) -> EngineInternals:
        assert self.engine
        return EngineInternals(self.engine)

    def open(self, config: Config, optimizer: Optimizer | None = None, *, resumes: bool = False) -> None:
        """Builds an engine, unless one with this config and optimizer is open."""
        if self.engine and self.engine.config == config and self.optimizer is optimizer:
            return
        self._close_earlier()
        if optimizer in self._emptied and not resumes:
            raise UsageError(
                "the optimizer's state was dropped when the model left the engine, as it does for a merge, a move, "
                "another trainer or other settings; resume from a checkpoint, or set trainer.optimizer = None"
            )
        tables = _vocabulary_tables(self.model)
        self._files = files = self._agree_on_files()
        try:
            self.engine = Engine(self.model, optimizer, config, weights=files if files.stored else None)
        except BaseException:
            files.defer_again()
            raise
        self.optimizer, self._name = optimizer, f"model {next(self._numbers)}"
        self.internals.share_barrier(self._ranks.sync)
        if optimizer and is_hugging_face(self.model, "PeftModel"):
            self.internals.vouch_for_base(lambda parameter: files.holds(parameter) or parameter not in tables)
        self._ranks.sync.register(self._name, self)
        self._open.append(self)
        self._ranks.serve_in_barriers()
        self._wrap()

    def close(self) -> None:
        """Gives the model back as a plain one. What only ran forward, and was never read, stays in its files."""
        if not self.engine:
            return
        self._wrappers.close()
        internals, engine = self.internals, self.engine
        device = engine.device if internals.holds_whole_weights and not self._files.stored else None
        if self.optimizer is None and self._files.stored:
            for parameter, values in internals.close(set(self.model.parameters()) - set(self._files.stored)).items():
                exchange(parameter, nn.Parameter(values, parameter.requires_grad))
            self._files.defer_again()
        else:
            internals.close()
        if self.optimizer is not None and engine.steps:
            self._emptied.add(self.optimizer)
        self.engine = self.optimizer = None
        self._ranks.sync.unregister(self._name)
        self._open.remove(self)
        if device and device.type != "cpu":
            self.model.to(device)

    def export(self, folder: str | PathLike[str]) -> None:
        self._ask("export", str(Path(folder).absolute()))

    def _close_earlier(self) -> None:
        """Closes the engines that hold any of this model's parameters, and those whose trainer is gone."""
        if self._open:
            gc.collect()
        own = set(self.model.parameters())
        is_done = [each._owner() is None or not own.isdisjoint(each.model.parameters()) for each in self._open]
        by_rank = self._ranks.sync.synchronize(_OPENING, is_done)
        for earlier, votes in list(zip(self._open, zip(*by_rank, strict=True), strict=True)):
            if all(votes):
                earlier.close()

    def _agree_on_files(self) -> DeferredWeights:
        """Reads the parameters that another rank has read, since the script may have changed them there."""
        parameters = list(self.model.parameters())
        unread = "".join(str(int(type(parameter) is DeferredParameter)) for parameter in parameters)
        for other in set(self._ranks.sync.synchronize(_OPENING, unread)):
            for parameter, flag in zip(parameters, other, strict=False):  # the engine refuses models that differ
                if flag == "0":
                    load(parameter)
        files = DeferredWeights(self.model)
        for folder in dict.fromkeys(stored.folder for stored in files.stored.values()):
            require_same_weights(folder, self._ranks.group, _OPENING)
        return files

    # The model's methods

    def _wrap(self) -> None:
        assert self.engine
        wrappers: dict[str, Method] = dict.fromkeys(_TAKE_BACK, self._take_back)
        wrappers |= {name: partial(self._convert, name) for name in _CONVERSIONS}
        wrappers["save_pretrained"] = self._save_pretrained
        for path, part in () if self.internals.holds_whole_weights else _outside_layers(self.model):
            self._wrap_methods(
                part, {"state_dict": partial(self._state_dict, path), **dict.fromkeys(_WRITE_WEIGHTS, self._take_back)}
            )
        if self.engine.config.pipeline.size == 1:
            wrappers["forward"] = self._forward
        self._wrap_methods(self.model, wrappers)

    def _wrap_methods(self, module: nn.Module, wrappers: dict[str, Method]) -> None:
        for name, wrapper in wrappers.items():
            if hasattr(module, name):
                wrap_method(module, name, wrapper, self._wrappers, Order.ENTRY, role="optional")

    @contextmanager
    def unwrapped(self) -> Iterator[Engine]:
        """Surrounds an engine call that reads or writes the whole state, and so calls the model's own methods."""
        assert self.engine
        self._wrappers.close()
        try:
            yield self.engine
        finally:
            self._wrap()

    def _forward(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        return self.internals.run_forward(partial(self._around_forward, self, forward), *args, **kwargs)

    def _state_dict(self, path: str, state_dict: Method, /, *args: Any, **kwargs: Any) -> Any:
        return state_dict(*args, **kwargs) if args or kwargs else self._ask("read", path)

    def _save_pretrained(self, save: Method, /, save_directory: str | PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is not None:
            return save(save_directory, *args, **kwargs)
        if args or any(kwargs.get(name) for name in ("push_to_hub", "variant", "selected_adapters")):
            return self._take_back(save, save_directory, *args, **kwargs)
        return self.export(save_directory)

    def _convert(self, name: str, convert: Method, /, *args: Any, **kwargs: Any) -> Any:
        like = next(parameter for parameter in self.model.parameters() if parameter.is_floating_point())
        probe = torch.empty(0, dtype=like.dtype, device=like.device)
        if getattr(probe, name)(*args, **kwargs) is probe:
            return self.model
        return self._take_back(convert, *args, **kwargs)

    def _take_back(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_training:
            raise UsageError(f"model.{method.__name__}() takes the model off the engine; call it after training")
        self._ask("close")
        return method(*args, **kwargs)

    # What the synchronizer calls

    def _ask(self, *request: str) -> Any:
        self._ranks.sync.request(self._name, text := json.dumps(request))
        return self._do(text)

    def _do(self, request: str) -> Any:
        action, *arguments = json.loads(request)
        if action == "close":
            return self.close()
        with self.unwrapped() as engine:
            if action == "export":
                return engine.export(*arguments)
            part = self.model.get_submodule(*arguments)
            return engine.full_state_dict() if part is self.model else self.internals.state_of(part)

    def serve(self, request: str) -> None:
        self._do(request)

    def drain(self) -> None:
        """It owes no collectives."""

    def report(self) -> None:
        """It has nothing to agree on."""

    def agree(self, reports: Sequence[Any]) -> None:
        """It has nothing to agree on."""


def _outside_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the parts that scripts save or load, such as a backbone or a head. Each wrapper costs time in a step."""
    yield path, module
    for name, child in () if isinstance(module, nn.ModuleList) else module.named_children():
        yield from _outside_layers(child, f"{path}.{name}".removeprefix("."))


def _vocabulary_tables(model: nn.Module) -> set[nn.Parameter]:
    """Returns the weights to which a script may have added random rows, which no base model's files have."""
    lengths = {len(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return {parameter for parameter in model.parameters() if parameter.dim() and len(parameter) in lengths}
