"""Saves and restores a process's global random number generators: torch's, its GPU's, Python's and NumPy's."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from phalanx.runtime.device import random_state, set_random_state


def capture(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    numpy = np.random.get_state(legacy=False)
    numbers = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    return {
        "torch": torch.get_rng_state(),
        "device": random_state(device),
        "python": [version, words, spare],
        "numpy": {**numpy, "state": numbers},
    }


def restore(device: torch.device, state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    set_random_state(device, state["device"])
    random.setstate(tuple(state["python"]))
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])
