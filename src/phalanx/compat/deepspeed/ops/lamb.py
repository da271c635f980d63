"""DeepSpeed's LAMB."""

from phalanx.optim.lamb import Lamb as FusedLamb

__all__ = ["FusedLamb"]
