"""Opens the rows of a job's data, wherever they are."""

from typing import Any

from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.hub_data import load_hub_data, names_hub_data
from phalanx.finetune.data.readers import ReadNotice
from phalanx.finetune.data.rows import read_rows


def first_row(data: DataConfig, may_download: bool = True) -> dict[str, Any]:
    """Returns the first row to train on, as the file has it, or an empty one if there is none."""
    hub_data = load_hub_data(data, data.split, may_download) if names_hub_data(data.path) else None
    split = data.split.partition("[")[0]  # a slice may need all rows to be counted
    return next((row for _, row in read_rows(data, split, hub_data) if not isinstance(row, ReadNotice)), {})
