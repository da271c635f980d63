"""Loads a data set from the hub, or the same subset from the cache."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import DatasetCard, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

from phalanx.checkpoint.hf.locate import is_repo_id
from phalanx.checkpoint.hf.rate_limit import retrying_rate_limits
from phalanx.errors import DataError, first_line
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.readers import SUFFIXES, type_of
from phalanx.finetune.hub import hub_answers
from phalanx.record import recorder

_CARD = "README.md"


def names_hub_data(source: str) -> bool:
    path = Path(source)
    is_local = os.path.exists(path) or type_of(path) in SUFFIXES or ("/" in source and os.path.isdir(path.parent))
    return not is_local and is_repo_id(source)


def load_hub_data(data: DataConfig, split: str, may_download: bool) -> Any:
    """Opens a split, from the cache if the hub is down or not to be asked. The data stays on disk."""
    import datasets

    reachable = may_download and hub_answers(data.name, _CARD, "dataset")
    offline, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, not reachable
    # Offline, `datasets` takes whichever revision it has built last, so each gets a cache of its own.
    folder = data.revision and os.path.join(datasets.config.HF_DATASETS_CACHE, f"@{quote(data.revision, safe='')}")
    try:
        with recorder.busy(), retrying_rate_limits():
            subset = data.subset or _default_subset(data.name, data.revision, reachable)
            loaded = datasets.load_dataset(data.name, subset, split=split, revision=data.revision, cache_dir=folder)
        _leave_images_encoded(loaded.info.features)
        return loaded
    except DataError:
        raise
    except Exception as error:  # each builder and file system under load_dataset has errors of its own
        if reachable:
            cause = first_line(error)
        elif isinstance(error, ValueError):  # it lists the subsets or splits that the cache has
            cause = f"the hub is unreachable: {'. '.join(str(error).splitlines())}; check data.subset and data.split"
        else:
            cause = f"the hub is unreachable, and {'that revision' if data.revision else 'it'} is not in the cache"
        raise DataError(f"{data.name}: no such file, and it cannot be loaded as a hub data set: {cause}") from None
    finally:
        datasets.config.HF_HUB_OFFLINE = offline


def _leave_images_encoded(feature: Any) -> None:
    """Makes each image arrive as its bytes or its path, as it does from a file. A cast would copy the data set."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _default_subset(name: str, revision: str | None, reachable: bool) -> str | None:
    """Returns the subset that the data set's card names as its default, or None if it has only one.

    Left to itself, `datasets` takes whichever subset is cached when it cannot reach the hub.
    """
    from datasets.utils.metadata import MetadataConfigs

    if reachable:
        with suppress(EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError):  # as loading explains
            hf_hub_download(name, _CARD, repo_type="dataset", revision=revision)
    card = try_to_load_from_cache(name, _CARD, repo_type="dataset", revision=revision)
    if not isinstance(card, str):
        return None if reachable else "default"
    subsets = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card, ignore_metadata_errors=True).data)
    if (default := subsets.get_default_config_name()) is None and subsets:
        raise DataError(
            f"{name}: it has several subsets and no default; set data.subset to one of {', '.join(subsets)}"
        )
    return default
