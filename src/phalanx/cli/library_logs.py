"""Quiets the libraries' logs, which each rank would repeat. A command reports what matters in them itself."""

import logging
import os
import sys
import warnings
from typing import Any

from phalanx.errors import PhalanxWarning, escaped_lines


def silence_libraries() -> None:
    """Turns off logs below errors and progress bars, and shortens our warnings, for the rest of the process."""
    import transformers

    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    transformers.logging.set_tqdm_hook(lambda make, args, options: make(*args, **{**options, "disable": True}))
    # peft's warnings about options that a job does not have
    warnings.filterwarnings("ignore", "fan_in_fan_out|Setting `save_embedding_layers`")
    usual = warnings.formatwarning

    def formatted(message: Warning | str, category: type[Warning], *place: Any, **named: Any) -> str:
        if category is PhalanxWarning:
            return f"warning: {escaped_lines(str(message))}\n"
        return usual(message, category, *place, **named)

    warnings.formatwarning = formatted
