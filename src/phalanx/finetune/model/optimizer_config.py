"""The `optimizer` section of a job's file. It imports no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from phalanx.config.engine import Fraction, PositiveFloat
from phalanx.config.sections import Section

_ONLY_FOR = {
    **dict.fromkeys(("betas", "eps"), ("adamw", "adam", "muon", "lamb")),
    "momentum": ("sgd", "muon"),
    **dict.fromkeys(("muon_lr", "adjust_lr_fn"), ("muon",)),
    **dict.fromkeys(("bias_correction", "min_coeff", "max_coeff"), ("lamb",)),
}


class OptimizerConfig(Section):
    """A key left out takes the default of torch's class."""

    name: Literal["adamw", "adam", "sgd", "muon", "lamb", "adafactor"] = "adamw"
    lr: PositiveFloat = 2e-5
    weight_decay: Annotated[float, Field(strict=True, ge=0)] | None = None
    betas: tuple[Fraction, ...] | None = None
    eps: PositiveFloat | None = None
    momentum: Fraction | None = None
    muon_lr: PositiveFloat | None = None
    adjust_lr_fn: Literal["match_rms_adamw", "original"] | None = None
    bias_correction: bool | None = None
    min_coeff: Annotated[float, Field(strict=True, ge=0)] | None = None
    max_coeff: PositiveFloat | None = None
    decay_norms_and_biases: bool = True

    @field_validator("betas")
    @classmethod
    def _check_betas(cls, betas: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if betas is not None and len(betas) != 2:
            raise ValueError(f"should be two numbers, as in [0.9, 0.999], not {list(betas)}")
        return betas

    @property
    def moments(self) -> int:
        """The number of values in the optimizer state of each trained weight. Muon's hidden matrices have only one."""
        return {"sgd": int(bool(self.momentum)), "adafactor": 0}.get(self.name, 2)

    @model_validator(mode="after")
    def _refuse_other_optimizers_keys(self) -> Self:
        for key, names in _ONLY_FOR.items():
            if getattr(self, key) is not None and self.name not in names:
                raise ValueError(f"{self.name} has no {key}; remove the key")
        if (0.01 if self.min_coeff is None else self.min_coeff) > (self.max_coeff or 10):
            raise ValueError("min_coeff should not be above max_coeff; their defaults are 0.01 and 10")
        return self
