"""The optimizers and learning rate schedulers that a DeepSpeed config can name."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from phalanx.compat.deepspeed_config import OPTIMIZER_LR, TypeAndParams
from phalanx.errors import ConfigError
from phalanx.optim.lamb import Lamb
from phalanx.optim.lr_schedules import cosine_decay, deepspeed_warmup, deepspeed_warmup_steps, interpolate
from phalanx.optim.muon_adamw import MuonWithAdamW

Rates = float | Sequence[float]  # for all groups, or one for each


def make_optimizer(choice: TypeAndParams, parameters: Iterable[Any], model: nn.Module) -> Optimizer:
    name, options = choice.name.lower(), dict(choice.options)
    if isinstance(betas := options.get("betas"), list):
        options["betas"] = tuple(float(beta) if beta == 0 else beta for beta in betas)  # torch takes no integer
    if name in ("adam", "adamw"):
        name = "adamw" if options.pop("adam_w_mode", True) else name
        if not options.pop("torch_adam", False):  # DeepSpeed's own kernels have no decay unless asked
            options.setdefault("weight_decay", 0.0)
        if not options.pop("bias_correction", True):
            raise ConfigError("Phalanx does not support optimizer.params.bias_correction: false")
    known: dict[str, Any] = {key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type)}
    known |= {"lamb": Lamb, "muon": partial(_muon_with_adam, model)}
    return _construct("optimizer", choice, known.get(name), parameters, options)


def _muon_with_adam(
    model: nn.Module,
    parameters: Iterable[Any],
    lr: float | None = None,
    muon_lr: float | None = None,
    adam_lr: float | None = None,
    momentum: float = 0.95,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    ns_method: str = "gram",  # both of DeepSpeed's methods compute one polynomial
    torch_adam: bool = False,
) -> Optimizer:
    """Divides each group between Muon and AdamW by DeepSpeed's rule, and gives them its defaults."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    matrices = {p: name for name, p in named if p.dim() > 1 and not re.search("embed|lm_head", name.lower())}
    if convolutions := [name for p, name in matrices.items() if p.dim() > 3]:
        raise ValueError(f"Phalanx's Muon does not update the filters of convolutions, such as {convolutions[0]}")

    def rate(own: float | None, default: float) -> float:
        return next(value for value in (own, lr, default) if value is not None)

    halves: dict[bool, dict[str, Any]] = {
        True: {"lr": rate(muon_lr, 0.02), "momentum": momentum, "adjust_lr_fn": "original"},
        False: {"lr": rate(adam_lr, 3e-4), "betas": betas, "eps": eps},
    }
    given = list(parameters)
    groups = [
        {"weight_decay": weight_decay, **defaults, **group, "params": half, "use_muon": is_muon}
        for group in (given if given and isinstance(given[0], dict) else [{"params": given}])
        for is_muon, defaults in halves.items()
        if (half := [p for p in group["params"] if p.requires_grad and (p in matrices) == is_muon])
    ]
    return MuonWithAdamW(groups, halves[True]["lr"])


def make_scheduler(choice: TypeAndParams, optimizer: Optimizer) -> Any:
    ours = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)}
    kind = ours.get(choice.name) or getattr(torch.optim.lr_scheduler, choice.name, None)
    options = {key: None if value == OPTIMIZER_LR else value for key, value in choice.options.items()}
    return _construct("scheduler", choice, kind, optimizer, options)


def _construct(section: str, choice: TypeAndParams, kind: Any, first: Any, options: dict[str, Any]) -> Any:
    if not kind:
        raise ConfigError(f"Phalanx does not support {section}.type: {choice.name}; give initialize your own {section}")
    try:
        return kind(first, **options)
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ConfigError(f"{section}.params of {choice.name}: {error}") from None


class _Schedule:
    """Sets each parameter group's learning rate from the iteration, which DeepSpeed counts from -1."""

    def __init__(self, optimizer: Optimizer, rates: Callable[[int], Sequence[float]], iteration: int) -> None:
        self.optimizer, self._rates = optimizer, rates
        self.step(iteration)

    def step(self, iteration: int | None = None) -> None:
        self.last_batch_iteration: int = self.last_batch_iteration + 1 if iteration is None else iteration
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[float]:
        return list(self._rates(self.last_batch_iteration))

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


class WarmupLR(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._steps, warmup = _warmup(warmup_num_steps, warmup_type)
        ends = list(zip(_per_group(optimizer, warmup_min_lr), _per_group(optimizer, warmup_max_lr), strict=True))

        def rates(iteration: int) -> list[float]:
            share = warmup(iteration) if iteration < self._steps else self._afterwards(iteration)
            return [interpolate(low, high, share) for low, high in ends]

        super().__init__(optimizer, rates, last_batch_iteration)

    def _afterwards(self, iteration: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = 0.001,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self._total = _checked_steps("total_num_steps", total_num_steps, 1)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, *arguments, **options)

    def _afterwards(self, iteration: int) -> float:
        return max(self._total - iteration, 0) / max(self._total - self._steps, 1)


class WarmupCosineLR(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        steps, warmup = _warmup(warmup_num_steps, warmup_type)
        peaks = _per_group(optimizer, None)
        span = max(_checked_steps("total_num_steps", total_num_steps, 1) - steps, 1)

        def rates(iteration: int) -> list[float]:
            if iteration < 0:
                factor = 0.0
            elif iteration < steps:
                factor = interpolate(warmup_min_ratio, 1, warmup(iteration))
            else:
                factor = interpolate(cos_min_ratio, 1, cosine_decay((iteration - steps + 1) / span))
            return [peak * factor for peak in peaks]

        super().__init__(optimizer, rates, last_batch_iteration)


class LRRangeTest(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: Rates = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        lows = _per_group(optimizer, lr_range_test_min_lr)
        size = _checked_steps("lr_range_test_step_size", lr_range_test_step_size, 1)

        def rates(iteration: int) -> list[float]:
            rises = (iteration + 1) // size if lr_range_test_staircase else (iteration + 1) / size
            return [low * (1 + lr_range_test_step_rate * rises) for low in lows]

        super().__init__(optimizer, rates, last_batch_iteration)


class OneCycle(_Schedule):
    """The learning rate rises and falls once, and then decays. Adam's first beta moves the other way."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: Rates,
        cycle_max_lr: Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: float = 0.8,
        cycle_max_mom: float = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        up = _checked_steps("cycle_first_step_size", cycle_first_step_size, 1)
        down = _checked_steps(
            "cycle_second_step_size", up if cycle_second_step_size is None else cycle_second_step_size, 0
        )
        later_stairs = cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
        ends = list(zip(_per_group(optimizer, cycle_min_lr), _per_group(optimizer, cycle_max_lr), strict=True))

        def rates(iteration: int) -> list[float]:
            beyond, at = max(iteration + 1 - up - down, 0), min(iteration + 1, up + down) % (up + down)
            if at <= up:
                way, length, stairs = at, up, cycle_first_stair_count
            else:
                way, length, stairs = up + down - at, down, later_stairs
            share = way * stairs // length / stairs if stairs > 0 else way / length
            decays = beyond / decay_step_size if decay_step_size else 0
            beta = (cycle_max_mom - (cycle_max_mom - cycle_min_mom) * share) * (1 + decay_mom_rate * decays)
            if cycle_momentum and "betas" in optimizer.defaults:
                for group in optimizer.param_groups:
                    group["betas"] = (cycle_min_mom if iteration < 0 else beta, 0.99)
            return [interpolate(low, high, share) / (1 + decay_lr_rate * decays) for low, high in ends]

        super().__init__(optimizer, rates, last_batch_iteration)


def _warmup(steps: int, kind: str) -> tuple[int, Callable[[int], float]]:
    """Returns a warm-up's length, and the function that says how far it has come at an iteration."""
    steps = deepspeed_warmup_steps(_checked_steps("warmup_num_steps", steps, 0))
    if kind not in ("log", "linear"):
        raise ValueError(f"warmup_type should be log or linear, not {kind!r}")
    return steps, partial(deepspeed_warmup, steps=steps, logarithmic=kind == "log")


def _checked_steps(name: str, steps: int, least: int) -> int:
    if type(steps) is not int or steps < least:
        raise ValueError(f"{name} should be a whole number from {least}, not {steps!r}")
    return steps


def _per_group(optimizer: Optimizer, rates: Rates | None) -> list[float]:
    """Returns a learning rate for each parameter group. None stands for the groups' own."""
    groups = optimizer.param_groups
    listed: Any = (
        rates if isinstance(rates, list | tuple) else [group["lr"] if rates is None else rates for group in groups]
    )
    if len(listed) != len(groups):
        raise ValueError(f"there are {len(listed)} learning rates for {len(groups)} parameter groups")
    return list(map(float, listed))
