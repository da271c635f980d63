"""Explains a run afterwards: the doctor and the report. Nothing here imports torch."""
