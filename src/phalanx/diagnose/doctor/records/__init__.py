"""Explains a job from the records of its ranks."""

from phalanx.diagnose.doctor.records.verdict import explain_records

__all__ = ["explain_records"]
