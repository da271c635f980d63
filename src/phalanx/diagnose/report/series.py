"""Reads a run's metrics as columns, and thins long ones. NaN stands for any value that is absent or unusable."""

import json
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
Columns = dict[str, Column]

_REWARDS = ("chosen", "rejected", "margins", "accuracies")  # of a DPO job
NAMES = (
    *("step", "loss", "validation_loss", "grad_norm", "lr", "loss_scale"),
    *("tokens", "seconds", "tflops", "peak_memory_bytes", "skipped", "left_out"),
    *("expert_load_max", "expert_load_min"),
    *(f"{part}rewards/{name}" for part in ("", "validation_") for name in _REWARDS),
)
MOST_POINTS = 3000  # of a curve
_NUMBERS = frozenset((int, float, bool))
_LARGEST = 1e100  # so that an axis can span it


def read_columns(lines: Iterable[bytes]) -> tuple[Columns, int]:
    """Returns the columns in step order, and the number of unreadable lines. A repeated step's last line counts."""
    rows, damaged = {}, 0
    for line in lines:
        try:
            values = map(json.loads(line).get, NAMES)
            row = [each if type(each) in _NUMBERS and -_LARGEST < each < _LARGEST else math.nan for each in values]
            rows[int(row[0])] = row
        except (ValueError, AttributeError, RecursionError):
            damaged += bool(line.strip())
    table = np.array([rows[step] for step in sorted(rows)], float).reshape(-1, len(NAMES))
    return dict(zip(NAMES, table.T, strict=True)), damaged


def thinned(values: Column, most: int = MOST_POINTS) -> NDArray[np.intp]:
    """Returns the indices to draw: both ends, and the lowest and highest of each stretch, so that no spike is lost.

    A stretch without a value keeps one index, which breaks the line.
    """
    if len(values) <= most:
        return np.arange(len(values))
    stretches = _stretches(values, most // 2 - 1)
    absent, starts = np.isnan(stretches), np.arange(0, len(values), stretches.shape[1])
    lowest, highest = np.where(absent, np.inf, stretches).argmin(1), np.where(absent, -np.inf, stretches).argmax(1)
    return np.unique(np.concatenate([[0, len(values) - 1], starts + lowest, starts + highest]))


def trend(steps: Column, values: Column, points: int) -> tuple[Column, Column]:
    """Returns the median of each stretch, which a spike does not move. The values must be finite."""
    return np.nanmedian(_stretches(steps, points), 1), np.nanmedian(_stretches(values, points), 1)


def _stretches(values: Column, most: int) -> Column:
    width = math.ceil(len(values) / most)
    return np.pad(values, (0, -len(values) % width), constant_values=np.nan).reshape(-1, width)


def known(values: Column) -> Column:
    return values[np.isfinite(values)]


def plain(values: Column) -> list[float | None]:
    """Rounds values to six digits for JSON, with None for those that are not finite."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values.tolist()]
