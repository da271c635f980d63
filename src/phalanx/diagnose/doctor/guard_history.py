"""Reads up to which step a job's guard found the weights sound. It tests them on earlier samples, which no log shows.

The job's history is read as plain JSON, since the code that writes it needs torch.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from phalanx.record.decoding import MALFORMED


def sound_before(output_dir: Path) -> int:
    """Returns the step before which the guard has cleared every rise in loss, or 0 if no history can be read."""
    with suppress(OSError, *MALFORMED):
        history = json.loads((output_dir / "model" / "phalanx.json").read_bytes())["history"]
        return _first_doubt(history["guard"], is_finished=True)
    with suppress(OSError, *MALFORMED):
        newest = max(output_dir.glob("checkpoints/[0-9]*-step-*"), key=lambda path: int(path.name.partition("-")[0]))
        history = _plain(json.loads((newest / "index.json").read_bytes())["state"]["extra"])
        return _first_doubt(history["guard"], is_finished=False)
    return 0


def _first_doubt(guard: dict[str, Any], *, is_finished: bool) -> int:
    """Returns the first step that the guard has not cleared. A finished job's last check clears what was pending."""
    doubts = [guard["judged"] + 1, *([guard["ailing"]["since"]] if guard["ailing"] else [])]
    if not is_finished:
        doubts += [*guard["watch"]["steps"][:1], *(guard["watch"]["left"] or [])[:1]]
    return int(min(doubts))


def _plain(node: Any) -> Any:
    """Decodes the mappings in a checkpoint's index, which are stored as lists of pairs."""
    return {key: _plain(value) for key, value in node["dict"]} if isinstance(node, dict) and "dict" in node else node
