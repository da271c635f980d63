"""Writes and reads Lightning's checkpoints.

`NAME.ckpt` is Lightning's own file, with the whole weights, so `load_from_checkpoint` needs no Phalanx. The optimizer
state is an engine's checkpoint in the folder `NAME.ckpt.shards`, which the file names.

Invariant: the file is replaced by one rename, after the shards that it names are on the disk and before older ones go.
"""

import os
import shutil
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from phalanx.checkpoint.atomic_file import write_atomically
from phalanx.checkpoint.catalog import checkpoints_in
from phalanx.distributed import raise_on_all_ranks
from phalanx.engine import Engine, EngineInternals
from phalanx.errors import ClusterError, UsageError
from phalanx.integrations.lightning.ranks import Ranks

KEY = "phalanx"  # in the file
_CALL = "trainer.save_checkpoint()"


def local_path(path: Any) -> Path:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise UsageError(
            f"{text} is not a local path; every rank writes its own shards, so use a folder that all share"
        )
    return Path(text).expanduser()


def shards_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.shards")


def save_whole(checkpoint: dict[str, Any], path: Path, ranks: Ranks, engine: Engine, loop_state: Any) -> None:
    """Saves a checkpoint from which training can resume. Collective."""
    folder, internals = shards_of(path), EngineInternals(engine)
    token = ranks.exchange(_CALL, uuid.uuid4().hex)[0]
    with internals.gradients_aside():
        engine.save(folder, {"token": token})
    if engine.is_main:
        name = checkpoints_in(folder)[0][0].name
        checkpoint[KEY] = {"folder": folder.name, "name": name, "token": token, "loop": loop_state}
    save_file(checkpoint, path, ranks)
    internals.prune(folder, 1, ())


def save_file(checkpoint: Mapping[str, Any], path: Path, ranks: Ranks) -> None:
    """Writes the file on rank 0. If that fails, all ranks raise."""
    failure = None
    if ranks.world.rank == 0:
        try:
            write_atomically(path, partial(torch.save, checkpoint))
            if KEY not in checkpoint:
                shutil.rmtree(shards_of(path), ignore_errors=True)  # those of the file that it replaced
        except (OSError, RuntimeError) as error:  # the second is torch's word for a full disk
            failure = ClusterError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}")
    raise_on_all_ranks(partial(ranks.exchange, _CALL), failure)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    shutil.rmtree(shards_of(path), ignore_errors=True)


def load_shards(engine: Engine, path: Path, entry: Mapping[str, Any], ranks: Ranks) -> None:
    """Loads the master weights and the optimizer state that a file names. The file may have been renamed or linked."""
    real = path.resolve()
    places = [folder / Path(entry["name"]).name for folder in (shards_of(real), real.with_name(entry["folder"]))]
    if (found := ranks.exchange("the shards of a checkpoint", [place.is_dir() for place in places])[0]) == [False] * 2:
        raise UsageError(
            f"{path} has its optimizer state in {places[1]}, which is missing; copy that folder along with the file, "
            "or start from its weights with load_from_checkpoint"
        )
    place = places[found.index(True)]
    if (engine.load(place) or {}).get("token") != entry["token"]:
        raise UsageError(f"{place} belongs to another checkpoint than {path}; copy the file and its folder together")
