"""The engine: composes the parts, in order, behind the public calls. It holds no algorithm."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from phalanx.checkpoint import Saver, open_weights
from phalanx.checkpoint.hf.four_bit_layers import FourBitLayers
from phalanx.config import Config, as_config
from phalanx.data.loader import Loader, Loaders
from phalanx.data.uneven_batches import pad_uneven_batches
from phalanx.engine.assembly import (
    ModelWrappers,
    NewParameters,
    activate_shards,
    build_objective,
    connect,
    open_context_check,
    open_updater,
    plan_engine,
    shard,
)
from phalanx.engine.batch_norm import BatchNorms
from phalanx.engine.checkpointing import Checkpointer
from phalanx.engine.executor import Executor
from phalanx.engine.initialization import Weights, initialize_weights
from phalanx.engine.model_state import ModelState
from phalanx.engine.optimizer_step import OptimizerStep
from phalanx.engine.parts import Parts
from phalanx.errors import Error, UsageError, warn
from phalanx.model.batch import MicroBatch, place, place_inputs, split_batch, split_step
from phalanx.model.modes import eval_mode
from phalanx.model.patching import restore_wrappers
from phalanx.model.precision import DTYPES
from phalanx.model.results import EvalResult, StepResult
from phalanx.parallel.expert import ExpertParallelModel
from phalanx.parallel.pipeline.runtime import layout_lines, share_stage_buffers
from phalanx.parallel.tensor import TensorParallelModel
from phalanx.parallel.zero import CollectiveScheduler
from phalanx.record import recorder
from phalanx.record.exits import limit_wait_if_failing
from phalanx.runtime.rng import advance_global_rng
from phalanx.runtime.signals import StopRequest

MicroBatches = Iterable[tuple[Any, Any]]
Method = TypeVar("Method", bound=Callable[..., Any])
_BLIND_TO_NEW_PARAMETERS = ("loader", "backward", "zero_grad", "close")


def _watched(method: Method) -> Method:
    """Records the call, and lets the watchdog end the job if no rank makes progress while it lasts."""
    name = "engine(...)" if method.__name__ == "__call__" else f"engine.{method.__name__}()"

    @wraps(method)
    def call(engine: "Engine", /, *args: Any, **kwargs: Any) -> Any:
        if engine._trains:  # another engine may have counted since
            recorder.step = engine.steps + 1
        restore_wrappers()
        with recorder.call(name, engine.config.timeout):
            if engine._parts and method.__name__ not in _BLIND_TO_NEW_PARAMETERS:
                engine._parts.new_parameters.admit()
            return method(engine, *args, **kwargs)

    return cast(Method, call)


class Engine:
    """Trains `model` on all ranks of the job, with the results of one process on the whole batch.

    Every rank makes the same calls in the same order; only `engine(...)` and `backward` may be left out.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        config: Config | Mapping[str, Any] | str | PathLike[str] | None = None,
        *,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        scheduler: Any = None,
        weights: str | PathLike[str] | Weights | None = None,
        init: Callable[[nn.Module], object] | None = None,
    ) -> None:
        self.model, self.config = model, (config := as_config(config))
        with ExitStack() as undo:
            four_bit = FourBitLayers(model, undo)
            plan = plan_engine(model, config, optimizer, scheduler, weights, init)  # splits, stages, recomputation
            self._mesh = mesh = connect(plan, undo)
            self._collectives = collectives = CollectiveScheduler(mesh)
            self._norms = norms = BatchNorms(model, mesh, collectives, synchronize=config.sync_batch_norm)

            # Shards
            self._tensor = tensor = TensorParallelModel(plan.tensor, mesh)
            self._experts = experts = ExpertParallelModel(plan.expert, mesh, collectives)
            source = None if isinstance(weights, Weights) else weights
            files: Any = weights if source is None else open_weights(model, source, mesh)
            zero, stores = shard(plan, mesh, collectives, norms, tensor, experts, undo, files=files, four_bit=four_bit)
            initialize_weights(zero, mesh, files, init)

            # Nothing is refused below this line, so a refusal leaves the model as it was.
            wrappers = ModelWrappers(plan, mesh, norms, tensor, experts, undo)
            zero.scopes += [wrappers.mixed_types.scope, wrappers.context.cutting]
            context_check = open_context_check(plan, mesh, wrappers, undo)
            activate_shards(plan, mesh, zero, undo)

            # The step
            loaders = Loaders(mesh, mesh.sync.synchronize, gathers=config.shares_forward)
            saver = Saver(mesh.saves, mesh.host)
            updater = open_updater(plan, zero, stores, undo)
            optimizer_step = OptimizerStep(config, mesh, zero, updater, loaders, saver.detach)
            objective = build_objective(plan, mesh, wrappers, loss_fn)
            pipeline = wrappers.open_pipeline(zero, objective, undo)
            reduce_each = config.zero.stage >= 2 or bool(norms.joined) or config.expert.size > 1
            executor = Executor(
                config,
                mesh,
                collectives,
                zero,
                objective,
                optimizer_step,
                pipeline,
                head=wrappers.head,
                reduce_each=reduce_each,
            )
            executor.context_check = context_check
            self._statistics = executor.statistics

            self._stop = stop = undo.enter_context(closing(StopRequest()))
            mesh.sync.add_flag("stop", lambda: stop.first is not None)
            mesh.sync.add_flag("failed save", saver.has_failed)
            mesh.sync.add_flag("drew", lambda: executor.has_drawn)
            checkpointer = Checkpointer(
                mesh, collectives, zero, stores, plan.optimizers, executor, loaders, saver, pipeline, source
            )
            if files and plan.trains:
                checkpointer.base.remember(files.holds)
            self._parts: Parts | None = Parts(
                mesh=mesh,
                wrappers=wrappers,
                zero=zero,
                loaders=loaders,
                saver=saver,
                optimizer_step=optimizer_step,
                executor=executor,
                pipeline_runtime=pipeline,
                state=ModelState(mesh, zero, saver, pipeline, files.origin if files else None),
                checkpointer=checkpointer,
                new_parameters=NewParameters(mesh, zero, updater, saver),
                micro_batch_sizes=plan.micro_batches,
            )
            self._undo = undo.pop_all()
        self._trains, self._dtype = plan.trains, DTYPES[mesh.precision]
        self._last_steps, self._loss_scale = 0, optimizer_step.loss_scale
        self.rank, self.is_main, self.idle = mesh.rank, mesh.rank == 0, mesh.idle
        self.data_rank, self.data_size = mesh.data.rank, mesh.data_size
        self.device, self.precision, self.transport = mesh.device, mesh.precision, mesh.transport

    @property
    def steps(self) -> int:
        """Training steps taken, skipped ones included."""
        return self._parts.optimizer_step.steps if self._parts else self._last_steps

    @property
    def loss_scale(self) -> float:
        """The loss scale of the next step. It is 1 except in fp16."""
        return self._loss_scale.value

    @property
    def should_stop(self) -> bool:
        """Whether any rank had received SIGTERM, SIGUSR1 or SIGHUP by the last engine call. Equal on all ranks."""
        self._stop.watched = True
        return self._mesh.sync.is_raised("stop")

    def __repr__(self) -> str:
        context = self.config.context.size
        head = (
            f"Engine({type(self.model).__name__}, ZeRO-{self.config.zero.stage} on {self.data_size * context} ranks, "
            f"{self.precision} on {self.device}, transport {self.transport})"
        )
        ranks_a_stage = self.data_size * context * self.config.tensor.size
        pipeline_runtime = self._parts.pipeline_runtime if self._parts else None
        stages = layout_lines(self.model, pipeline_runtime, ranks_a_stage) if pipeline_runtime else ()
        cut = [f"sequences are cut over {context} context ranks"] if context > 1 else []
        return "\n  ".join([head, *cut, *self._tensor.plan.describe(), *self._experts.plan.describe(), *stages])

    # Data

    @_watched
    def loader(
        self, dataset: Any, batch_size: int, shuffle: bool = False, seed: int = 0, **dataloader_options: Any
    ) -> Loader:
        """Returns a loader of this rank's share of every global batch of `batch_size` samples.

        Each loop is an epoch.
        """
        return self._open_parts().loaders.make(dataset, batch_size, shuffle, seed, dataloader_options)

    def batches(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """Yields this rank's own batches, then empty ones until every rank has run out."""
        return pad_uneven_batches(iterable, self._mesh.sync.synchronize, idle=self.idle, timeout=self.config.timeout)

    # Steps

    @_watched
    def train_step(
        self, inputs: Any = None, target: Any = None, *, micro_batches: MicroBatches | None = None
    ) -> StepResult:
        """Runs forward, backward and one optimizer step on the samples of all ranks."""
        splits_unasked = micro_batches is None and self.config.micro_batch_size is None
        self._norms.check_pipeline(splits_unasked=splits_unasked)
        if pipeline_runtime := self._open_parts().pipeline_runtime:
            pipeline_runtime.refuses_buffer_writes = splits_unasked and not self.config.per_rank_buffers
        cut = partial(self._split, split_step, inputs, target, micro_batches)
        result = self._stepped(self._executor(training=True).train(cut))
        self._norms.warn_if_split(self._open_parts().optimizer_step.most_micro_batches)
        return result

    @_watched
    def eval_step(
        self, inputs: Any = None, target: Any = None, *, micro_batches: MicroBatches | None = None
    ) -> EvalResult:
        """Computes the loss over the samples of all ranks, in eval mode."""
        with self._evaluating("engine.eval_step()") as parts, parts.wrappers.validating():
            return parts.executor.evaluate(partial(self._split, split_step, inputs, target, micro_batches))

    @_watched
    def predict(self, inputs: Any) -> Any:
        """Returns the model's output for this rank's samples, in eval mode, or None if it has no samples."""
        with self._evaluating("engine.predict()") as parts:
            return parts.executor.predict(partial(self._split, split_batch, inputs, None))

    # The manual loop

    @_watched
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._executor(manual=True).require_same_inputs((args, kwargs))
        args, kwargs = place(args, self.device, self._dtype), place_inputs(kwargs, self.device, self._dtype)
        self._open_parts().wrappers.mixed_types.notice((args, kwargs))
        with self._executor().forward_pass():
            return self.model(*args, **kwargs)

    @_watched
    def backward(self, loss: Tensor, count: Tensor | float | None = None) -> None:
        """Adds the gradient of `loss`: a sum of `count` things, or else a mean that is averaged over the ranks."""
        self._executor(training=True, manual=True).backward(loss, count)

    @_watched
    def step(self) -> StepResult:
        """Applies the gradients of the `backward` calls since the last step, and discards them."""
        result = self._stepped(self._executor(training=True, manual=True).step())
        self._norms.warn_if_split(1)  # one process would run the script's own forward passes apart too
        return result

    @_watched
    def zero_grad(self) -> None:
        """Discards gradients without applying them."""
        self._executor().zero_grad()

    # State

    @_watched
    def save(
        self,
        folder: str | PathLike[str],
        extra: Any = None,
        keep: int | None = None,
        wait: bool = True,
        include_frozen: bool = False,
    ) -> None:
        """Adds a checkpoint to `folder`, with rank 0's `extra`, and then removes all but the newest `keep`."""
        path = Path(folder).expanduser()
        self._open_parts().checkpointer.save(path, extra, keep, wait=wait, include_frozen=include_frozen)

    @_watched
    def load(self, folder: str | PathLike[str], step: int | None = None, missing_ok: bool = False) -> Any:
        """Resumes from the newest whole checkpoint in `folder`, or that of `step`, and returns its `extra`."""
        parts, path = self._open_parts(), Path(folder).expanduser()
        extra = parts.checkpointer.load(path, step, missing_ok=missing_ok, watching=parts.state.watching_the_base)
        self._statistics.keep()
        return extra

    @_watched
    def full_state_dict(self) -> dict[str, Any]:
        """Returns the whole state on the CPU, with fp32 master weights, under the model's own names."""
        return self._open_parts().state.read()

    @_watched
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets the weights and buffers from a whole state dict. The optimizer state stays as it is."""
        self._open_parts().state.write(state)
        self._statistics.keep()

    @_watched
    def export(self, folder: str | PathLike[str], merge: bool = False) -> None:
        """Writes safetensors in the types that the model came in; for a PEFT model the adapter, unless `merge`."""
        self._open_parts().state.export(folder, merge=merge)

    # Closing

    @_watched
    def close(self) -> None:
        """Gives the model back whole, with its trained weights, on its own device and in its own types."""
        self._close(together=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: type[BaseException] | None, error: BaseException | None, _: Any) -> None:
        if error:
            recorder.fail(error)  # before closing makes the other ranks fail
        # After an error the other ranks may be anywhere, so waiting for them could hide it.
        self._close(together=error_class is None or self._mesh.host.size == 1, exiting=error_class is SystemExit)

    def _close(
        self, *, together: bool, exiting: bool = False, gathers: bool | None = None, discard: bool = False
    ) -> None:
        if self._parts is None:
            return
        parts, self._last_steps, self._parts, gather = self._parts, self.steps, None, False
        are_in_step = False
        with self._undo:
            try:
                if together:
                    with limit_wait_if_failing():
                        self._mesh.sync.synchronize("engine.close()")
                    if self._mesh.sync.is_raised("drew"):
                        advance_global_rng()
                    in_parts = self.config.shares_forward or self.config.splits_model
                    may_not_fit = parts.zero.registry.from_meta and in_parts
                    gather = not may_not_fit if gathers is None else gathers
                    share_stage_buffers(parts.pipeline_runtime, self._mesh, parts.zero.registry)
                    are_in_step = True
                parts.saver.finish()
            except Error as error:
                if together or exiting:  # an exit code must not vouch for a save that failed
                    raise
                warn(str(error))  # the error that ends the block comes first
            finally:
                if not (are_in_step or gather):  # copies from the GPU would wait for collectives that may never end
                    self._mesh.close()
                if discard:
                    parts.zero.discard()
                else:
                    parts.zero.close(gather=gather, widens_all=bool(gathers))
                if are_in_step:
                    self._mesh.shut_down()
                del parts  # a traceback would keep the buckets
                self._collectives.issuers.clear()
                self._mesh.sync.close()

    # Around the calls

    def _open_parts(self) -> Parts:
        if self._parts is None:
            raise UsageError("this engine is closed")
        return self._parts

    def _executor(self, *, training: bool = False, manual: bool = False) -> Executor:
        if training and self._parts and not self._trains:
            raise UsageError("this engine has no optimizer, so it only runs forward")
        if manual and self._open_parts().pipeline_runtime:
            raise UsageError("a pipeline has no manual loop; call engine.train_step(), eval_step() or predict()")
        return self._open_parts().executor

    def _split(self, cut: Callable[..., list[MicroBatch]], *batch: Any) -> list[MicroBatch]:
        parts = self._open_parts()
        batches = cut(*batch, *parts.micro_batch_sizes)
        parts.wrappers.mixed_types.notice([each.inputs for each in batches])
        return batches

    def _stepped(self, result: StepResult) -> StepResult:
        if result.skipped:
            self._statistics.mend()
        self._statistics.keep()
        if self._mesh.sync.is_raised("failed save"):
            self._open_parts().saver.finish()
        return result

    @contextmanager
    def _evaluating(self, call: str) -> Iterator[Parts]:
        parts = self._open_parts()
        self._norms.share_statistics(call)
        with eval_mode(self.model):
            yield parts
