"""The `optimizer` section of a job's file. It imports no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from phalanx.config.engine import Fraction, PositiveFloat
from phalanx.config.sections import Section


class OptimizerConfig(Section):
    """A key left out takes the default of torch's class."""

    name: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    lr: PositiveFloat = 2e-5
    weight_decay: Annotated[float, Field(strict=True, ge=0)] | None = None
    betas: tuple[Fraction, ...] | None = None
    eps: PositiveFloat | None = None
    momentum: Fraction | None = None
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
        return int(bool(self.momentum)) if self.name == "sgd" else 2

    @model_validator(mode="after")
    def _refuse_other_optimizers_keys(self) -> Self:
        for key in {"sgd": ("betas", "eps"), "muon": ()}.get(self.name, ("momentum",)):
            if getattr(self, key) is not None:
                raise ValueError(f"{self.name} has no {key}; remove the key")
        return self
