"""Notices a persistent buffer that changes in a step, which would depend on how the engine splits the batch."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from phalanx.errors import ConfigError
from phalanx.parallel.pipeline.replay.tensor_values import is_equal
from phalanx.runtime.torch_private import BatchNormBase


class BufferWrites:
    """Compares the buffers that this rank's stages write, before and after a run."""

    def __init__(self, model: nn.Module, writers: Mapping[str, int], stages: Collection[int], *, is_new: bool) -> None:
        """`writers` has the stage that writes each state tensor, and may grow during the run.

        If the run `is_new`, all buffers are saved, since tracing misses a write that leaves the values alone.
        """
        self._model, self._writers, self._stages = model, writers, stages
        buffers = self._persistent() if is_new else self._written()
        self._before = {name: buffer.detach().clone() for name, buffer in buffers.items()}

    def changed(self) -> list[str]:
        before = self._before
        return [name for name, now in self._written().items() if name not in before or not is_equal(before[name], now)]

    def _written(self) -> dict[str, Tensor]:
        names = {name for name, stage in self._writers.items() if stage in self._stages}
        return {name: buffer for name, buffer in self._persistent().items() if name in names} if names else {}

    def _persistent(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, module in self._model.named_modules()
            if not isinstance(module, BatchNormBase)  # which sync_batch_norm governs
            for name, buffer in module.named_buffers(prefix, recurse=False)
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set
        }


def buffer_write_error(name: str, micro_batches: int) -> ConfigError:
    return ConfigError(
        f"forward changes buffer {name}, and the pipeline split the batch into {micro_batches} micro-batches, so it "
        "would change once for each of them; set micro_batch_size to accept that, as under gradient accumulation, or "
        "set it to the batch size to equal one process"
    )
