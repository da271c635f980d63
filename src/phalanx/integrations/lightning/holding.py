"""Opens an engine on a LightningModule for each run of the Trainer, and gives the module back afterwards.

A model that fits one rank comes back whole, as after a run in one process. One that does not keeps its engine, so that
the next run, a checkpoint or an export finds its shards.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from phalanx.checkpoint.hf.new_weights import Init, NewWeights
from phalanx.config import Config
from phalanx.engine import Engine
from phalanx.engine.loop_internals import LoopInternals, TrainingState
from phalanx.errors import UsageError
from phalanx.integrations.lightning.ranks import Ranks
from phalanx.model.huggingface import is_hugging_face
from phalanx.model.spilling import Spill, is_spilled


class EngineHolder:
    """The engine of one module under one strategy."""

    _sharded: ClassVar[dict[int, "EngineHolder"]] = {}  # those that keep their engine between runs, by module

    def __init__(self, module: LightningModule, config: Config, ranks: Ranks, init: Init | None) -> None:
        self.module, self._config, self._ranks, self._init = module, config, ranks, init
        self.engine: Engine | None = None
        self.optimizer: Optimizer | None = None  # of the latest `fit`
        self._is_large = False
        self._weights: Mapping[str, Any] | None = None  # for parameters that are on the meta device
        self._trained: TrainingState | None = None  # of the latest `fit`, if its engine has closed

    def prepare(self, *, trains: bool) -> None:
        """Frees the module from an engine that this run cannot use. Its weights wait on rank 0. Collective."""
        earlier = self._sharded.get(id(self.module))
        if earlier is None or (earlier is self and not trains):
            return
        assert earlier.engine
        self._weights = earlier.state_dict()
        LoopInternals(earlier.engine).close(restored=())
        earlier._forget_engine()
        blank: dict[nn.Parameter, nn.Parameter] = {}
        shapes = self._weights
        for name, parameter in list(self.module.named_parameters(remove_duplicate=False)):
            if name not in shapes:
                raise UsageError(f"{name} is not in the module's state_dict, so it cannot move to another engine")
            blank.setdefault(parameter, nn.Parameter(shapes[name].to("meta"), parameter.requires_grad))
            owner, _, key = name.rpartition(".")
            self.module.get_submodule(owner).register_parameter(key, blank[parameter])

    def open(self, optimizer: Optimizer | None) -> Engine:
        if self.engine is None:
            module, config = self.module, self._config
            is_meta = any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
            in_parts = config.zero.stage == 3 or config.splits_model
            is_large = is_meta or any(map(is_spilled, module.parameters()))
            self._is_large = in_parts and any(self._ranks.exchange("the size of the model", is_large))
            self.engine = Engine(module, optimizer, config, init=self._initializer() if is_meta else None)
            LoopInternals(self.engine).share_barrier(self._ranks.loop.sync)
            if optimizer:
                self.optimizer, self._trained = optimizer, None
            if self._weights is not None:
                weights, self._weights = self._weights, None
                self.engine.load_state_dict(weights)
        return self.engine

    def release(self, error: BaseException | None) -> None:
        """Ends a run. Collective, unless it ends with an error."""
        if self.engine is None:
            return
        engine = self.engine
        if error is not None:
            self._forget_engine()
            engine.__exit__(type(error), error, None)
        elif self._is_large:
            self._ranks.loop.serve_in_barriers()
            self._sharded[id(self.module)] = self
            LoopInternals(engine).stop_watching_signals()
        else:
            if self.optimizer and self._trained is None:
                self._trained = LoopInternals(engine).set_aside(self._spill().copy)
            self._forget_engine()
            engine.close()

    @contextmanager
    def with_training_state(self) -> Iterator[Engine]:
        """Yields an engine that can save the optimizer state, also once `fit` has returned. Collective."""
        if self._trained is None:
            if self.engine is None:
                raise UsageError("an error has ended the engine, and its optimizer state; save with weights_only=True")
            yield self.engine
            return
        if self.engine is not None:
            raise UsageError("a checkpoint with the optimizer state cannot be saved inside validate, test or predict")
        with Engine(self.module, self.optimizer, self._config) as engine:
            LoopInternals(engine).take_up(self._trained)
            yield engine

    def state_dict(self) -> dict[str, Any]:
        """Returns the whole state dict, whose weights have values at least on rank 0. Collective."""
        if self.engine is None:
            return self.module.state_dict()
        return LoopInternals(self.engine).masters_on_main("the module's state dict", self._spill().copy)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool) -> None:
        if self.engine is not None:
            self.engine.load_state_dict(state)
        elif any(parameter.is_meta for parameter in self.module.parameters()):
            self._weights = state if strict or self._weights is None else {**self._weights, **state}
        else:
            self.module.load_state_dict(state, strict=strict)

    def _spill(self) -> Spill:
        return Spill(self._config.zero.offload_dir, self._ranks.world.local_size)

    def _forget_engine(self) -> None:
        self.engine = None
        self._sharded.pop(id(self.module), None)

    def _initializer(self) -> Init:
        """Returns the `init` for what is on the meta device. What a checkpoint will set needs no random numbers."""
        init = self._init or _usual_init(self.module)
        if self._weights is None:
            return init

        def placeholder(module: nn.Module) -> None:
            buffers = dict(module.named_buffers(recurse=False))
            for tensor in (*module.parameters(recurse=False), *buffers.values()):
                if not any(tensor is buffers.get(name) for name in module._non_persistent_buffers_set):
                    tensor.zero_()
            if buffers.keys() & module._non_persistent_buffers_set:
                init(module)

        return placeholder


def _usual_init(model: nn.Module) -> Init:
    """Initializes a transformers model in its own way, and any other module with its `reset_parameters`."""
    fresh = NewWeights(model)
    owners = (module for module in model.modules() if is_hugging_face(module, "PreTrainedModel"))
    theirs = {module for owner in owners for module in owner.modules()}

    @torch.no_grad()
    def init(module: nn.Module) -> None:
        if module in theirs:
            fresh.initialise(module)
        elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()

    return init
