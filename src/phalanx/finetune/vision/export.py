"""Makes an export's processor treat images as the job did."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_image_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    """Adds `vision.processor` to the image processor's settings, in either of the files that may hold them."""
    for name, section in (("preprocessor_config.json", None), ("processor_config.json", "image_processor")):
        if settings and (path := folder / name).is_file():
            stored = json.loads(path.read_bytes())
            (stored.get(section, {}) if section else stored).update(settings)
            path.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")
