"""What the guard keeps between steps. A job's history holds it, and the doctor reads it from there."""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from phalanx.record.divergence import LossWatch

Kind = Literal["nan_loss", "loss_scale_collapse", "divergence"]


class Rollback(BaseModel):
    """The steps that a rollback leaves out, and why."""

    first: int
    last: int
    kind: Kind
    finding: str

    def __str__(self) -> str:
        return f"step {self.first}" if self.first == self.last else f"steps {self.first} to {self.last}"


class WarnedAnomaly(BaseModel):
    """An anomaly that was only warned of. It is over when the loss is back under `level`."""

    since: int
    level: float


class GuardState(BaseModel):
    judged: int = 0  # the last step that the guard has seen
    watch: LossWatch = Field(default_factory=LossWatch)
    skipping_since: int | None = None
    skips: int = 0  # since then, apart from those that could lower the loss scale
    ailing: WarnedAnomaly | None = None
    rollbacks: list[Rollback] = []

    def leaves_out(self, step: int) -> bool:
        return any(rollback.first <= step <= rollback.last for rollback in self.rollbacks)

    def note_ailing(self, since: int, level: float) -> None:
        self.ailing = WarnedAnomaly(since=since, level=min(level, sys.float_info.max))  # JSON has no infinity
