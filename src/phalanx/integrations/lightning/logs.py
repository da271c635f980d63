"""Makes `self.log` give every rank the value that one process would log for the global batch.

A step's calls are held back until the step ends. The ranks then put each value together, and all log the result, so
Lightning's means over an epoch and its callbacks see the same numbers everywhere.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from phalanx.errors import warn
from phalanx.integrations.scalars import Part, combine, is_constant
from phalanx.model.losses import Addend, Kind, LossTrace, guess
from phalanx.model.losses.addends import total
from phalanx.model.losses.interpretation import first_problem

ALREADY_REDUCED = "phalanx"  # as `sync_dist_group`, for a value that the strategy must not reduce again

_SIGNATURE = inspect.signature(LightningModule.log)
_SHARED_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class Logs:
    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self.held: list[dict[str, Any]] | None = None  # the arguments of each call, while calls are held back
        self._inexact: set[str] = set()

    def intercept(self, log: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Wraps `LightningModule.log`. What Lightning would refuse, or the script keeps to one rank, goes through."""
        call = _SIGNATURE.bind(self._module, *args, **kwargs).arguments
        value, reduction = call["value"], call.get("reduce_fx", "mean")
        call["reduce_fx"] = _REDUCTIONS.get(str(getattr(reduction, "__name__", reduction)).lower())
        if isinstance(value, Metric):
            owners = (name for name, module in self._module.named_modules() if module is value)
            call["metric"] = next(owners, None)
        is_scalar = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        is_own = call.get("rank_zero_only") or call.get("sync_dist_group") is not None
        if self.held is None or is_own or not call["reduce_fx"] or not (is_scalar or call.get("metric")):
            return log(*args, **kwargs)
        self.held.append(call)
        return None

    @contextmanager
    def holding(self) -> Iterator[list[dict[str, Any]]]:
        outer, self.held = self.held, []
        try:
            yield self.held
        finally:
            self.held = outer

    def addends(self, call: dict[str, Any], trace: LossTrace | None, samples: int) -> Sequence[Addend]:
        """Returns the addends of a logged value. One that is no sum or mean over samples counts as a constant."""
        value = call["value"]
        if isinstance(value, Metric):
            step_value: Any = value._forward_cache
            return [Addend(Kind.FIXED, step_value)] if _is_scalar_tensor(step_value) else []
        if trace is not None and isinstance(value := trace.as_traced(value), Tensor):
            call["value"] = value
            value = _argument_of(call, trace)
            call["problem"] = first_problem(trace.addends(value))
            if not call["problem"]:
                return guess(value, trace, samples).apply(value, trace, samples)
        return [Addend(Kind.FIXED, call["value"])]

    def report(self, calls: Sequence[dict[str, Any]], parts: Sequence[Part], samples: int) -> dict[str, Any]:
        """Describes this rank's calls as JSON, by name and by the number of earlier calls with that name."""
        report, seen = {}, Counter[str]()
        for call, part in zip(calls, parts, strict=True):
            seen[call["name"]] += 1
            report[f"{seen[call['name']]} {call['name']}"] = {
                "options": {key: call[key] for key in ("name", "reduce_fx", *_SHARED_OPTIONS) if key in call},
                "size": samples if call.get("batch_size") is None else int(call["batch_size"]),
                "has_own_size": call.get("batch_size") is not None,
                "metric": call.get("metric"),
                "problem": call.get("problem"),
                "function": call.get("function"),
                "part": part,
            }
        return report

    def replay(self, reports: Sequence[dict[str, Any]], samples: int = 0) -> None:
        """Logs each value that any rank has reported. `samples` counts a step's batch, on the other ranks too."""
        for key in dict.fromkeys(key for report in reports for key in report):
            calls = [report[key] for report in reports if key in report]
            first, sizes = calls[0], [call["size"] for call in calls]
            value: Any = _reduced([call["part"] for call in calls], sizes, first["options"]["reduce_fx"])
            if first["function"]:
                name, factor = first["function"]
                value = factor * float(getattr(torch, name)(torch.tensor(value, dtype=torch.float64)))
            if first["metric"]:
                step_value, value = value, self._module.get_submodule(first["metric"])
                if first["part"]:
                    value._forward_cache = torch.tensor(step_value, device=self._module.device)
            elif len(calls) > 1 and first["problem"] and first["options"]["reduce_fx"] == "mean":
                self._warn_of_average(first["options"]["name"], first["problem"])
            options: dict[str, Any] = {
                "sync_dist": True,
                "sync_dist_group": ALREADY_REDUCED,
                "batch_size": max(sum(sizes), 0 if first["has_own_size"] else samples, 1),
            }
            self._module.log(value=value, **first["options"], **options)

    def _warn_of_average(self, name: str, problem: str) -> None:
        if name not in self._inexact and self._module.global_rank == 0:
            warn(
                f"the logged {name!r} is a mean over the ranks, and not its value on the global batch, since it "
                f"{problem}; log a torchmetrics.Metric for an exact value"
            )
        self._inexact.add(name)


def _argument_of(call: dict[str, Any], trace: LossTrace) -> Tensor:
    """Returns the logged value; or for one such as `loss.exp()`, the loss, and notes the function in `call`."""
    addend, *others = trace.addends(call["value"])
    if others or addend.function_of is None or first_problem(addends := addend.function_of[1]):
        return call["value"]
    name, argument = addend.function_of[0], torch.as_tensor(total(addends)).detach()
    if not (result := float(getattr(torch, name)(argument))) or not math.isfinite(result):
        return call["value"]
    call["function"] = name, float(torch.as_tensor(addend.value).detach()) / result
    trace.declare(argument, addends)
    return argument


def _reduced(parts: Sequence[Part], sizes: Sequence[int], reduction: str) -> float:
    """A traced value is that of the global batch. Of any other, the ranks' values are reduced as an epoch's are."""
    if reduction == "mean" or not is_constant(parts):
        return combine(parts, sizes)
    reduce: Any = {"sum": sum, "max": max, "min": min}[reduction]
    return reduce(sum(value for _, _, value, *_ in part) for part in parts)


def _is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
