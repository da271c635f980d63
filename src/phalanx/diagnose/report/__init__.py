"""Draws a run as one page and one trace, from its metrics and its records. It imports no torch."""

from phalanx.diagnose.report.writing import write_report

__all__ = ["write_report"]
