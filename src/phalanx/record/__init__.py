"""Records on disk what each rank is doing, and ends a job in which nothing makes progress. It needs no torch."""

from phalanx.record.folders import find_records
from phalanx.record.recorder import recorder

__all__ = ["find_records", "recorder"]
