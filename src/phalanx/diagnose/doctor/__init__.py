"""Explains why a job failed, from its records, its dumps or its log. It imports no torch."""

from phalanx.diagnose.doctor.examine_paths import examine

__all__ = ["examine"]
