"""Tells which file system a folder is on."""

from pathlib import Path

import psutil


def file_system_of(folder: str | Path) -> str:
    """Returns the file system's type, such as `tmpfs` or `nfs4`, or an empty string if that cannot be told."""
    try:
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except (OSError, UnicodeError):  # psutil reads a mount's options as UTF-8
        return ""
    folder = Path(folder).resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")
