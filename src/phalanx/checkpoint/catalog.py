"""A folder of numbered checkpoints.

Invariant: a checkpoint gets its name by one rename, after all its bytes are on the disk, and loses it by
another before any is deleted. So whatever has such a name was whole, and its index tells whether it still is.
"""

import json
import re
import shutil
import uuid
import zlib
from collections.abc import Collection, Generator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from phalanx.checkpoint.safetensors_writer import sync, write_file
from phalanx.errors import UsageError

FORMAT = 2
INDEX = "index.json"

_NAME = re.compile(r"(\d+)-step-(\d+)")
_SCRAP = re.compile(r"\.(draft|pruned)-[0-9a-f]{32}")


class DamageError(Exception):
    """What is wrong with a checkpoint's files."""


def rank_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def is_checkpoint_name(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def checkpoints_in(folder: Path) -> list[tuple[Path, int]]:
    """Lists the checkpoints with their steps, the last saved first."""
    found = [(match, path) for path in _children(folder) if (match := _NAME.fullmatch(path.name))]
    return [(path, int(match[2])) for match, path in sorted(found, key=lambda pair: -int(pair[0][1]))]


def open_draft(folder: Path) -> Path:
    """Makes a new hidden folder, after clearing what killed saves have left."""
    if (folder / INDEX).exists() and (folder / rank_file(0)).exists():
        raise UsageError(f"{folder} is a checkpoint itself; save to the folder that holds it")
    for path in _children(folder):
        if _SCRAP.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
    (draft := folder / f".draft-{uuid.uuid4().hex}").mkdir(parents=True)
    return draft


def publish(draft: Path, index: Mapping[str, Any]) -> Generator[None, None, None]:
    index = {"format": FORMAT, **index}
    yield from write_file(draft / INDEX, [json.dumps({**index, "crc32": _checksum(index)}).encode()])
    sync(draft)
    draft.rename(draft.with_name(f"{_next_number(draft.parent):06}-step-{index['step']}"))
    sync(draft.parent)


def move_into(folder: Path, checkpoint: Path) -> None:
    """Moves a checkpoint. It keeps its name, unless `folder` has a checkpoint with that number or a later one."""
    folder.mkdir(exist_ok=True)
    number, _, rest = checkpoint.name.partition("-")
    checkpoint.rename(folder / f"{max(int(number), _next_number(folder)):06}-{rest}")


def rename_for_deletion(checkpoint: Path) -> Path:
    """Renames a checkpoint that is to be deleted. If a kill cuts the deletion short, the next save finishes it."""
    return checkpoint.rename(checkpoint.with_name(f".pruned-{uuid.uuid4().hex}"))


def _next_number(folder: Path) -> int:
    return max((int(path.name.split("-")[0]) for path, _ in checkpoints_in(folder)), default=0) + 1


def prune(
    folder: Path, keep: int, damaged: Collection[Path], rollback_steps: Collection[int] = ()
) -> Generator[None, None, list[int]]:
    """Leaves `keep` whole checkpoints, and returns their steps. It removes none of a format that it cannot judge.

    The newest stays, and the newest up to each step in `rollback_steps`, even if they are more than `keep`. The next
    newest make up the number. A damaged one stays until all of these are newer.
    """
    judged: list[Path] = []
    whole: dict[Path, int] = {}
    for path, step in checkpoints_in(folder):
        with suppress(UsageError):
            with suppress(DamageError):
                if read_index(path) and path.resolve() not in damaged:
                    whole[path] = step
            judged.append(path)
    needed = [path for limit in rollback_steps for path in [path for path in whole if whole[path] <= limit][:1]]
    kept = {*list(whole)[:1], *needed}
    kept.update([path for path in whole if path not in kept][: max(keep - len(kept), 0)])
    older = judged[max(map(judged.index, kept)) :] if len(kept) >= keep else []
    for path in judged:
        if path not in kept and (path in whole or path in older) and not path.is_symlink():
            for file in _children(scrap := rename_for_deletion(path)):
                with suppress(OSError):
                    file.unlink()
                yield
            shutil.rmtree(scrap, ignore_errors=True)
    return sorted(whole[path] for path in kept)


def read_index(checkpoint: Path) -> dict[str, Any]:
    """Checks the index and the files' sizes, but not their bytes. Every format keeps `format` and `crc32`."""
    try:
        index = json.loads((checkpoint / INDEX).read_bytes())
        if index.pop("crc32") != _checksum(index):
            raise DamageError(f"{INDEX} does not match its checksum")
        if (version := index["format"]) > FORMAT:
            raise UsageError(f"{checkpoint} has format {version}, and this Phalanx reads up to {FORMAT}; upgrade it")
        for name, seal in index["files"].items():
            if (size := (checkpoint / name).stat().st_size) != seal["bytes"]:
                raise DamageError(f"{name} has {size:,} bytes of {seal['bytes']:,}")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamageError(f"{Path(error.filename).name} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamageError(f"{INDEX} cannot be read ({error})") from None
    return index


def _checksum(index: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []
