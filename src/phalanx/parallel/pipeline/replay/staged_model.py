"""A model that can run a stage at a time. Outside a passage its hooks and wrappers do nothing."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from phalanx.model.huggingface import is_hugging_face
from phalanx.model.kv_cache import cache_off
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.pipeline.partition.partitioner import Partition
from phalanx.parallel.pipeline.replay.stage_forward import Call, ReplayContext, StageForward
from phalanx.parallel.pipeline.replay.tracing import TracingRun
from phalanx.parallel.pipeline.replay.variables import Variables

_SETTINGS = (int, float, str, type(None))


class _Start:
    """A hook that begins a stage. A copy of the model gets one that does nothing."""

    def __init__(self, reach: Callable[[], None]) -> None:
        self._reach = reach

    def __call__(self, *_: Any) -> None:
        self._reach()

    def __deepcopy__(self, _: Any) -> "_Start":
        return _Start(lambda: None)


class StagedModel:
    def __init__(
        self,
        variables: Variables,
        split: Partition,
        opened: Collection[str],
        recomputers: Mapping[nn.Module, Call],
        device: torch.device,
        undo: ExitStack,
    ) -> None:
        model = variables.model
        names = {module: name for name, module in model.named_modules()}
        self.setting = ReplayContext(model, split, names, variables, opened, recomputers, device)
        self._stage_forward: StageForward | None = None
        configs = [module.config for module in names if is_hugging_face(module, "PreTrainedModel")]
        self._configs: list[Any] = list({id(config): config for config in configs}.values())
        self._halved: list[Any] = [m for m in split.spanning if is_hugging_face(m, "GradientCheckpointingLayer")]
        for module in names:
            if module is not model:
                wrap_method(module, "forward", partial(self._forward, module), undo, Order.PIPELINE)
        for module, stage in split.starts.items():
            undo.callback(module.register_forward_pre_hook(_Start(partial(self._reach, stage)), prepend=True).remove)
            if hasattr(module, "_gradient_checkpointing_func"):  # transformers calls it ahead of the hooks
                wrap_method(
                    module, "_gradient_checkpointing_func", partial(self._checkpoint, stage), undo, Order.PIPELINE
                )

    @property
    def switches(self) -> int:
        """A digest of the settings that a script may flip between steps, and which may change the dataflow."""
        owners = (*self.setting.names, *self._configs)
        flags = [(k, _setting(v)) for owner in owners for k, v in vars(owner).items() if isinstance(v, _SETTINGS)]
        return hash((*flags, *(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in self.setting.names)))

    def needs_calls(self, module: nn.Module) -> bool:
        """Whether the calls inside a module are watched or replayed."""
        return isinstance(self._stage_forward, TracingRun) or self.setting.names[module] in self.setting.opened

    def buffer_versions(self) -> dict[str, tuple[int, int]]:
        """An entry changes when its buffer is assigned or written."""
        tables = ((name, module._buffers) for module, name in self.setting.names.items() if module._buffers)
        buffers = ((f"{name}.{key}".lstrip("."), b) for name, table in tables for key, b in table.items())
        return {name: (id(b), b._version) for name, b in buffers if b is not None and not b.is_inference()}

    def run(self, stage_forward: StageForward, work: Callable[[Call], Any]) -> Any:
        """Runs one stage. A block that holds a split point is not recomputed, since no rank can run all of it."""
        recomputed = [block for block in self._halved if getattr(block, "gradient_checkpointing", False)]
        self._stage_forward = stage_forward
        try:
            for block in recomputed:
                block.gradient_checkpointing = False
            with cache_off(self._configs):
                return stage_forward.run(work)
        finally:
            self._stage_forward = None
            for block in recomputed:
                block.gradient_checkpointing = True

    def _reach(self, stage: int) -> None:
        if self._stage_forward is not None and self._stage_forward.in_model:
            self._stage_forward.reach(stage)

    def _forward(self, module: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._stage_forward is None or not self._stage_forward.in_model:
            return forward(*args, **kwargs)
        return self._stage_forward.call_module(module, forward, args, kwargs)

    def _checkpoint(self, stage: int, checkpoint: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._reach(stage)
        return checkpoint(*args, **kwargs)


def _setting(value: float | str | None) -> bool | str | None:
    """A number that moves with every step, such as a temperature, counts only for being zero or not."""
    return bool(value) if isinstance(value, int | float) else value
