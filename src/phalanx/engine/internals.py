"""The internal interface of an open engine, for the layers above it. It is not public."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from phalanx.checkpoint import whole_state
from phalanx.checkpoint.hf.export_types import ExportType
from phalanx.checkpoint.hf.origin import Origin
from phalanx.checkpoint.loading import Checkpoint, newest_whole
from phalanx.distributed import all_or_none
from phalanx.distributed.synchronizer import Synchronizer
from phalanx.engine.engine import Engine
from phalanx.model.batch import place, place_inputs
from phalanx.model.losses.quiet_blocks import QuietBlocks
from phalanx.model.patching import restore_wrappers
from phalanx.model.precision import DTYPES
from phalanx.parallel.tensor import VocabShard
from phalanx.record import recorder


class EngineInternals:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._parts, self._timeout = engine, engine._open_parts(), engine.config.timeout

    # The model

    @property
    def origin(self) -> Origin | None:
        """The files that the first weights came from."""
        return self._parts.state.origin

    @property
    def micro_batch_sizes(self) -> tuple[int | None, int]:
        """The samples in a micro-batch, and how many micro-batches to make where that is None."""
        return self._parts.micro_batch_sizes

    @property
    def quiet_blocks(self) -> QuietBlocks:
        """The blocks that a loss's trace need not enter."""
        return self._parts.wrappers.quiet_blocks

    def global_numel(self, parameter: nn.Parameter) -> int:
        """Counts the whole parameter's elements, of which tensor parallelism leaves this rank a part."""
        return self._parts.zero.registry.shapes[parameter].numel()

    def vocab_shard(self, head: nn.Module) -> VocabShard | None:
        """Returns this rank's part of the head's outputs, if tensor parallelism has split them."""
        return self._parts.wrappers.tensor.vocabulary(head)

    def unwrapped(self) -> AbstractContextManager[None]:
        """Runs the layers as they were written, for a caller that gives them whole weights."""
        return self._parts.wrappers.as_plain_code()

    def gather(self, parameter: nn.Parameter) -> Tensor:
        """Returns a whole copy in the compute type, on every rank. Collective."""
        return self._parts.state.whole(parameter)

    def state_on_main(self, call: str, *, frozen: bool) -> dict[str, Any]:
        """Returns the state dict in the compute type, with its parameters on rank 0 alone. Collective."""
        with recorder.call(call, self._timeout):
            self._parts.new_parameters.admit()
            return self._parts.state.read_on_main(call, frozen=frozen)

    def state_of(self, module: nn.Module) -> dict[str, Any]:
        """Like `engine.full_state_dict`, for a submodule. It gathers only that one's weights. Collective."""
        parts, call = self._parts, "state_dict()"
        with recorder.call(call, self._timeout):
            parts.state.begin_reading(call)
            with parts.zero.registry.allowing_state_dicts():
                entries = module.state_dict(keep_vars=True)
            own = set(module.parameters())
            return whole_state(entries, {p: parts.zero.whole(p) for p in parts.zero.names if p in own}, parts.mesh)

    def export(self, folder: Path, *, merge: bool, dtype: ExportType) -> None:
        """Like `engine.export`, in another type or in those of the files that the weights came from. Collective."""
        with recorder.call("engine.export()", self._timeout):
            self._parts.state.export(folder, merge=merge, dtype=dtype)

    def discard(self, error: BaseException | None = None) -> None:
        """Closes the engine and leaves the model without weights. Collective, unless there is an `error`."""
        del self._parts  # it would keep the buckets
        if error:
            recorder.fail(error)  # before closing makes the other ranks fail
            self._engine._close(together=False, discard=True)
        else:
            with recorder.call("engine.close()", self._timeout):
                self._engine._close(together=True, gathers=False, discard=True)

    @property
    def holds_whole_weights(self) -> bool:
        """Whether each rank's parameters have their values, so that `state_dict` works."""
        config, is_quantized = self._engine.config, bool(self._parts.zero.registry.codecs)
        return config.zero.stage < 3 and not config.splits_model and not is_quantized

    def close(self, restored: Collection[nn.Parameter] | None = None) -> dict[nn.Parameter, Tensor]:
        """Closes the engine. Collective.

        The model gets its weights back, even if it came on the meta device. With `restored`, it gets none, and the
        values of these parameters are returned.
        """
        values = {}
        if restored is not None:
            self._parts.state.begin_reading("engine.close()")
            zero = self._parts.zero
            values = {p: zero.whole(p, dtype) for p, (_, dtype) in zero.registry.origins.items() if p in restored}
        with recorder.call("engine.close()", self._timeout):
            self._engine._close(together=True, gathers=restored is None)
        return values

    # Another library's loop

    def share_barrier(self, sync: Synchronizer) -> None:
        """Lets a rank that waits in `sync`, or in another engine that shares it, serve this one. Collective."""
        self._parts.mesh.sync.join(sync)

    def begin_step(self) -> None:
        """Follows what callbacks have done to the model since the last step. Collective."""
        restore_wrappers()
        self._parts.new_parameters.admit()

    def run_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model's `forward` as `engine(...)` would. The ranks may synchronize before `engine.backward`."""
        parts, device = self._parts, self._engine.device
        with recorder.call("the model's forward pass", self._timeout):
            parts.executor.require_same_inputs((args, kwargs))
            dtype = DTYPES[self._engine.precision]
            args, kwargs = place(args, device, dtype), place_inputs(kwargs, device, dtype)
            parts.wrappers.mixed_types.notice((args, kwargs))
            with parts.executor.separate_forward_pass():
                return forward(*args, **kwargs)

    def deferring_logits(self) -> AbstractContextManager[None]:
        """Surrounds a model and its loss, which then need no whole logits."""
        return self._parts.wrappers.head.deferring()

    def stop_watching_signals(self) -> None:
        """Lets a stop signal end the process again, once nothing reads `engine.should_stop` any more."""
        self._engine._stop.watched = False

    # Steps

    def allow_extra_scheduler_steps(self) -> None:
        """Only warns if the script steps the engine's scheduler too, since DeepSpeed's results include those steps."""
        self._parts.optimizer_step.optimizers.allows_extra_scheduler_steps = True

    def skip_step(self) -> None:
        """Counts a step that was left out, since the count numbers checkpoints and warnings."""
        self._parts.optimizer_step.steps += 1

    @contextmanager
    def all_or_none(self, call: str) -> Iterator[None]:
        """A block with no collective in it, which succeeds on all ranks or raises on all."""
        with recorder.call(call, self._timeout), all_or_none(self._parts.mesh.host, call):
            yield

    # Checkpoints

    @property
    def frozen_itemsize(self) -> float:
        """The mean bytes that a checkpoint takes for a frozen weight, judged by this rank's shards."""
        saved = [s.master for s in self._parts.zero.shards if s.owned and not s.parameter.requires_grad]
        return sum(each.numel * each.dtype.itemsize for each in saved) / max(sum(each.numel for each in saved), 1)

    def vouch_for_base(self, is_of_base: Callable[[nn.Parameter], bool] = lambda _: True) -> None:
        """Promises that whoever resumes will start from the values that these frozen weights have now. Collective.

        Checkpoints then leave out those that stay unchanged, and a load refuses a model with other values.
        """
        with recorder.call("Engine()", self._timeout):
            self._parts.zero.prepare_read()
            self._parts.checkpointer.base.remember(is_of_base)

    @property
    def base_parameters(self) -> set[nn.Parameter]:
        """The frozen parameters that a checkpoint leaves out while they are unchanged."""
        zero, known = self._parts.zero, self._parts.checkpointer.base.at_start
        return {p for p, names in zero.names.items() if names[0] in known or p in zero.registry.codecs}

    @property
    def is_saving(self) -> bool:
        """Whether this rank's part of a background save is still under way."""
        return self._parts.saver.is_writing()

    def finish_save(self) -> None:
        """Waits for a background save, and raises its error on all ranks. Collective."""
        with recorder.call("engine.save()", self._timeout):
            self._parts.saver.finish()

    @property
    def aliases(self) -> dict[str, tuple[str, ...]]:
        """All names of each parameter, under the one that checkpoints use."""
        return {names[0]: names for names in self._parts.zero.names.values()}

    def gradients_aside(self) -> AbstractContextManager[None]:
        """Lets a save hold the last update, while the gradients that have accumulated since stay for the next."""
        return self._parts.executor.gradients_aside()

    def prune(self, folder: Path, keep: int, spared_steps: Sequence[int]) -> list[int]:
        """Keeps the newest `keep` checkpoints, and the newest up to each spared step. Returns the steps left."""
        return self._parts.checkpointer.prune(folder, keep, spared_steps)

    def open_checkpoint(self, folder: Path, call: str) -> Checkpoint | None:
        """Opens the newest whole checkpoint, and loads nothing from it. Collective."""
        with recorder.call(call, self._timeout):
            self._parts.state.begin_reading(call)
            path = newest_whole(folder, None, self._parts.mesh, set())
        return Checkpoint(path, self._parts.mesh.rank) if path else None
