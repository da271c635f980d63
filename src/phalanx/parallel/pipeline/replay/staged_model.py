"""Hooks into a model so that it can run one stage at a time. Outside a stage's forward the hooks do nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from phalanx.model.huggingface import is_hugging_face
from phalanx.model.kv_cache import cache_off
from phalanx.model.patching import Order, wrap_method
from phalanx.parallel.pipeline.replay.stage_forward import Call, ReplayContext, StageForward
from phalanx.parallel.pipeline.replay.tracing import TracingRun

_SETTINGS = (int, float, str, type(None))


class _SplitPointHook:
    """Begins a stage before a module runs. A copy of the model gets a hook that does nothing."""

    def __init__(self, reach: Callable[[], None]) -> None:
        self._reach = reach

    def __call__(self, *_: Any) -> None:
        self._reach()

    def __deepcopy__(self, _: Any) -> "_SplitPointHook":
        return _SplitPointHook(lambda: None)


class StagedModel:
    """Routes the calls of a model's modules through the `StageForward` that is running."""

    def __init__(self, context: ReplayContext, undo: ExitStack) -> None:
        self.context, self.variables = context, context.variables
        self._stage_forward: StageForward | None = None
        configs = [module.config for module in context.names if is_hugging_face(module, "PreTrainedModel")]
        self._configs: list[Any] = list({id(config): config for config in configs}.values())
        self._split_blocks: list[Any] = [
            module for module in context.partition.spanning if is_hugging_face(module, "GradientCheckpointingLayer")
        ]
        for module in context.names:
            if module is not context.model:
                wrap_method(module, "forward", partial(self._forward, module), undo, Order.PIPELINE)
        for module, stage in context.partition.starts.items():
            hook = _SplitPointHook(partial(self._reach, stage))
            undo.callback(module.register_forward_pre_hook(hook, prepend=True).remove)
            if hasattr(module, "_gradient_checkpointing_func"):  # transformers calls it ahead of the hooks
                checkpoint = partial(self._checkpoint, stage)
                wrap_method(module, "_gradient_checkpointing_func", checkpoint, undo, Order.PIPELINE)

    def settings_digest(self) -> int:
        """Returns a hash of the settings that a script may change between steps, and which may change the dataflow."""
        modules = self.context.names
        attributes = (item for owner in (*modules, *self._configs) for item in vars(owner).items())
        flags = [(key, _setting(value)) for key, value in attributes if isinstance(value, _SETTINGS)]
        return hash((*flags, *(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)))

    def needs_calls(self, module: nn.Module) -> bool:
        """Returns whether the calls inside a module are observed or replayed."""
        return isinstance(self._stage_forward, TracingRun) or self.context.names[module] in self.context.inlined

    def buffer_versions(self) -> dict[str, tuple[int, int]]:
        """Returns for each buffer a version that changes when it is assigned or written."""
        tables = ((name, module._buffers) for module, name in self.context.names.items() if module._buffers)
        buffers = ((f"{name}.{key}".lstrip("."), b) for name, table in tables for key, b in table.items())
        return {name: (id(b), b._version) for name, b in buffers if b is not None and not b.is_inference()}

    def run(self, stage_forward: StageForward, work: Callable[[Call], Any]) -> Any:
        """Runs one stage. A block that holds a split point is not recomputed, since no rank can run all of it."""
        recomputed = [block for block in self._split_blocks if getattr(block, "gradient_checkpointing", False)]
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
    """Reduces a number to whether it is zero, since one such as a temperature may change at every step."""
    return bool(value) if isinstance(value, int | float) else value
