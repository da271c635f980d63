"""Finds a model's files: on the disk, in the hub's cache, or else on the hub, with one download for each node.

Invariant: weights that are in the cache are used without a word to the hub. Reading the model's config has
just moved the cache to the newest revision, if the hub can be reached.
"""

import os
import threading
from concurrent.futures import Future, wait
from os import PathLike
from pathlib import Path

from phalanx.checkpoint.hf.rate_limit import retrying_rate_limits
from phalanx.checkpoint.hf.weight_files import ENTRY_FILES, files_of
from phalanx.distributed import Group, LocalWork, run_or_raise
from phalanx.distributed.world import node_identity
from phalanx.errors import ClusterError, ConfigError, first_line

Source = str | PathLike[str]

_SMALL_FILES = ("config.json", "generation_config.json")


def download_once(source: Source, host: Group, call: str, revision: str | None = None) -> None:
    """Downloads a model's files on the first of the ranks that share a cache. Collective."""
    place = None
    if is_hub_name(source):
        from huggingface_hub import constants

        place = [node_identity(), constants.HF_HUB_CACHE, source]
    first = host.exchange(place, what=call).index(place) == host.rank
    run_or_raise(host, call, _download_if_absent(str(source), revision) if place and first else None)


def entry_file(source: Source, revision: str | None = None) -> Path:
    """The file of weights, or the index of its shards."""
    if is_hub_name(source):
        if entry := _cached(str(source), revision):
            return entry
        raise ConfigError(f"{source} is not a folder, and is not in the hub's cache")
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return path
    if not path.is_dir():
        raise ConfigError(f"there is no folder {source}")
    if entry := next((path / name for name in ENTRY_FILES if (path / name).is_file()), None):
        return entry
    advice = "; it holds an adapter, so name its base model" if (path / "adapter_config.json").exists() else ""
    raise ConfigError(f"the folder {source} has no {ENTRY_FILES[0]} and no index of shards{advice}")


def is_hub_name(source: Source) -> bool:
    if not isinstance(source, str) or os.path.exists(os.path.expanduser(source)) or source.endswith(".safetensors"):
        return False
    return is_repo_id(source)


def is_repo_id(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def cached_file(name: str, file: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _cached(name: str, revision: str | None) -> Path | None:
    entries = (cached_file(name, file, revision) for file in ENTRY_FILES)
    return next((entry for entry in entries if entry and all(path.is_file() for path in files_of(entry))), None)


def _download_if_absent(name: str, revision: str | None) -> LocalWork:
    """Downloads on a thread, so that the wait counts as progress. The hub's client has timeouts of its own."""
    if _cached(name, revision):
        return
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            with retrying_rate_limits():
                _download(name, revision)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # an executor's thread would hold up the exit after Ctrl-C
    while not wait([outcome], timeout=0.1).done:
        yield
    outcome.result()


def _download(name: str, wanted: str | None) -> None:
    from huggingface_hub import errors, hf_hub_download

    try:
        commits = ((file, commit) for file in ENTRY_FILES if (commit := _revision(name, file, wanted)))
        entry, revision = next(commits, (None, None))
        if entry is None:
            raise ConfigError(f"{name} has no {ENTRY_FILES[0]} and no index of shards on the hub")
        for file in _SMALL_FILES:
            if _revision(name, file, wanted):
                hf_hub_download(name, file, revision=wanted)
        index = Path(hf_hub_download(name, entry, revision=wanted))
        for path in files_of(index):
            hf_hub_download(name, str(path.relative_to(index.parent)), revision=revision)
    except ConfigError:
        raise
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated; ask for access on the hub, and run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(f"{name} is not a folder, and the hub has no such model (or it is private)") from None
    except Exception as error:  # the HTTP library, and so the class of a network fault, depends on the client's version
        cause = first_line(error)
        raise ClusterError(f"{name} is not a folder, is not in the cache, and cannot be downloaded: {cause}") from error


def _revision(name: str, file: str, wanted: str | None) -> str | None:
    """Asks the hub for the revision. Unlike a download, this fails at once when the hub is down."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(name, file, revision=wanted), timeout=10).commit_hash or wanted or "main"
    except errors.EntryNotFoundError:
        return None
