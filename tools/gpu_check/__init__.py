"""Runs the GPU tests and benchmarks on a machine that has no network. docs/reference/gpu.md describes the commands."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
