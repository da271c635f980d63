"""The `dpo` section of a job."""

from phalanx.config.engine import PositiveFloat
from phalanx.config.sections import Section


class DPOConfig(Section):
    beta: PositiveFloat = 0.1
