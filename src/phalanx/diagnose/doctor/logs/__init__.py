"""Explains the plain log of a job that was run with any tool."""

from phalanx.diagnose.doctor.logs.parser import Log, read_log
from phalanx.diagnose.doctor.logs.verdict import explain_logs

__all__ = ["Log", "explain_logs", "read_log"]
