"""Runs Lightning's steps on the engine.

Lightning averages the losses of an accumulation's batches, and each of those is the loss of a global batch. So the
ranks exchange their counts between the forward and the backward pass, and each backpropagates its exact share.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from phalanx.engine import Engine
from phalanx.engine.loop_internals import LoopInternals
from phalanx.errors import UsageError
from phalanx.integrations import scalars
from phalanx.integrations.lightning.feeding import Feeder, emptied
from phalanx.integrations.lightning.logs import Logs
from phalanx.integrations.lightning.objective import StepObjective, TracedLoss, loss_in, mean_of
from phalanx.integrations.lightning.precision import LossesInFp32
from phalanx.integrations.lightning.ranks import Ranks
from phalanx.model.batch import MicroBatch, place
from phalanx.model.losses import share_of
from phalanx.model.patching import Order, wrap_method

_STAGES = {"training_step": "train", "validation_step": "validation", "test_step": "test", "predict_step": "predict"}


class Steps:
    def __init__(self, module: LightningModule, engine: Engine, ranks: Ranks, feeder: Feeder, undo: ExitStack) -> None:
        self._module, self._engine, self._internals = module, engine, LoopInternals(engine)
        self._ranks, self._feeder, self._logs = ranks, feeder, Logs(module)
        self._objective = StepObjective(module, engine.config, engine.device, self._internals.quiet_blocks)
        self._share: Tensor | None = None  # what `backward` will run on
        self._backward_ranks = 0  # that call it in this accumulation; none between two
        self._seen: Counter[str] = Counter()  # this rank's samples in each stage's epoch
        self.predicted: list[bool] = []  # whether this rank had samples, for each batch of a prediction
        if ranks.data_size > 1:
            self._wrap_logging(undo)

    # Training

    def train(self, args: tuple[Any, ...], *, is_first: bool, is_last: bool) -> Any:
        """Returns the step's output with the loss of the global batch. The flags place it in its accumulation."""
        if is_first:
            self._feeder.begin_window()
            if self._backward_ranks:  # an epoch has ended early, and Lightning drops those gradients
                self._engine.zero_grad()
                self._backward_ranks = 0
        with self._internals.step("training_step()"):
            if self._ranks.data_size == 1:
                output = self._run_alone("training_step", args)
                loss = loss_in(output)
                self._share, self._backward_ranks = loss if loss is None else mean_of(loss), 1
                total = self._zero() if self._share is None else self._share.detach()
            else:
                output, own, reports = self._run_split("training_step", args)
                total = self._weigh(own, reports, is_last=is_last)
        if output is None and self._ranks.world.size == 1:
            return None
        return {**output, "loss": total} if isinstance(output, Mapping) else total

    def backward(self, accumulated_batches: int) -> None:
        share, self._share = self._share, None
        if share is not None:  # the engine takes the mean over the ranks that call it
            self._engine.backward(share * (self._backward_ranks / accumulated_batches))

    def note_update(self) -> None:
        self._backward_ranks = 0
        self._feeder.note_update()

    def _weigh(self, loss: TracedLoss | None, reports: list[Any], *, is_last: bool) -> Tensor:
        """Sets this rank's share of the loss, and returns the loss of the global batch."""
        present = {rank: report for rank, report in enumerate(reports) if report and "loss" in report}
        if len(present) > 1 and (refusal := next(filter(None, (each["refusal"] for each in present.values())), None)):
            raise UsageError(refusal)
        parts, samples = ([report[key] for report in present.values()] for key in ("loss", "samples"))
        self._share = None
        if present and not self._backward_ranks:
            self._backward_ranks = len(present) if is_last else self._ranks.data_size
            self._share = None if is_last else self._zero()  # this rank may get samples later in the accumulation
        if loss:
            totals = scalars.totals_of(parts)[list(present).index(self._ranks.data_rank)]
            self._share = share_of(loss.addends, self._feeder.samples / sum(samples), totals, self._engine.device)
        return self._zero() + (scalars.combine(parts, samples) if present else 0.0)

    # Evaluation

    def evaluate(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "predict_step":
            self.predicted.append(self._feeder.samples > 0)
        with self._internals.step(f"{name}()"):
            return self._run_alone(name, args) if self._ranks.data_size == 1 else self._run_split(name, args)[0]

    # Running a step

    def _run_alone(self, name: str, args: tuple[Any, ...]) -> Any:
        if not self._feeder.samples:
            return None
        with self._forward_pass(name, args[0]):
            return getattr(self._module, name)(*args)

    def _run_split(self, name: str, args: tuple[Any, ...]) -> tuple[Any, TracedLoss | None, list[Any]]:
        """Returns the output, the loss of a training step, and each data rank's report: None if it has no samples."""
        output = loss = None
        self._seen[_STAGES[name]] += self._feeder.samples
        if self._feeder.samples:
            output, loss, report = self._run_on_samples(name, args)
            reports = self._ranks.of_data_ranks(self._ranks.exchange(f"the end of {name}()", report))
        else:
            reports = self._ranks.of_data_ranks(self._ranks.loop.stand_by(f"the end of {name}()"))
        present = [report for report in reports if report]
        self._logs.replay([report["logs"] for report in present], sum(report.get("samples", 0) for report in present))
        if None in reports and any(reports):  # the hooks of a rank without samples get an output without any
            is_lender = self._ranks.data_rank == next(rank for rank, report in enumerate(reports) if report)
            lent = self._ranks.gather(f"the output of {name}()", [emptied(output)] if is_lender else None)
            output = output if self._feeder.samples else place(lent[0][0], self._engine.device)
        return output, loss, reports

    def _run_on_samples(self, name: str, args: tuple[Any, ...]) -> tuple[Any, TracedLoss | None, dict[str, Any]]:
        batch, number, loss = MicroBatch(args[0], None, self._feeder.samples), self._engine.steps, None
        gathers = self._ranks.gathers

        def step(inputs: Any) -> Any:
            return getattr(self._module, name)(inputs, *args[1:])

        with self._forward_pass(name, batch.inputs):
            if name == "predict_step":
                return step(batch.inputs), None, {"logs": {}}
            with self._logs.holding() as calls:
                output, trace = self._objective.run(step, batch, number)
            if name == "training_step" and (returned := loss_in(output)) is not None:
                with self._logs.holding():  # a probe's calls are dropped
                    is_joint = self._ranks.gathers > gathers
                    loss = self._objective.interpret(returned, trace, batch, number, is_joint=is_joint)
        logged = [
            loss.addends if loss and call["value"] is loss.tensor else self._logs.addends(call, trace, batch.samples)
            for call in calls
        ]
        parts = scalars.describe([*logged, *([loss.addends] if loss else [])], self._engine.device)
        report = {"samples": batch.samples, "logs": self._logs.report(calls, parts[: len(calls)], batch.samples)}
        return output, loss, report | ({"loss": parts[-1], "refusal": loss.refusal} if loss else {})

    @contextmanager
    def _forward_pass(self, name: str, batch: Any) -> Iterator[None]:
        """Under mixed precision, any fp32 tensor may meet a narrow weight, as it may under autocast."""
        is_mixed = self._engine.precision != "fp32"
        inputs = (batch, torch.empty(0, dtype=torch.float32)) if is_mixed else batch
        losses = LossesInFp32() if is_mixed else nullcontext()
        with self._internals.forward_pass(inputs, validates=name in ("validation_step", "test_step")), losses:
            yield

    def _zero(self) -> Tensor:
        return torch.zeros((), device=self._engine.device)

    # Logging

    def begin_epoch(self, stage: str) -> None:
        self._seen[stage] = 0

    def _wrap_logging(self, undo: ExitStack) -> None:
        module = self._module
        wrap_method(module, "log", self._logs.intercept, undo, Order.ENTRY, role="optional")
        for stage in ("train", "validation", "test"):
            for name in (f"on_{stage}_batch_end", f"on_{stage}_epoch_end"):
                if is_overridden(name, module):
                    wrapper = partial(self._run_hook, name, stage)
                    wrap_method(module, name, wrapper, undo, Order.ENTRY, role="optional")

    def _run_hook(self, name: str, stage: str, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a hook of the module, and weights what each rank logs in it by the samples that the rank has had."""
        with self._logs.holding() as calls:
            result = hook(*args, **kwargs)
        samples = self._seen[stage] if name.endswith("epoch_end") else self._feeder.samples
        parts = scalars.describe([self._logs.addends(call, None, samples) for call in calls], self._engine.device)
        reports = self._ranks.exchange(f"the end of {name}()", self._logs.report(calls, parts, samples))
        self._logs.replay(self._ranks.of_data_ranks(reports))
        return result
