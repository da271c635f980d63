"""Ranks that have the same files and the same temporary folder tokenize them once, and read one store."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

from phalanx.distributed.world import node_identity
from phalanx.finetune.data.corpus import Corpus, CorpusSummary, open_corpus
from phalanx.finetune.data.store import TokenStore, on_disk
from phalanx.finetune.job_group import JobGroup


def share_corpus(group: JobGroup, paths: list[str], write: Callable[[TokenStore], CorpusSummary]) -> Corpus:
    """Has one rank of each node tokenize the data. Collective.

    The store has a name only while it is empty, so a kill leaves no tokens behind.
    """
    with ExitStack() as named:

        def offer() -> tuple[str, str]:
            with on_disk():
                file = named.enter_context(tempfile.NamedTemporaryFile(prefix="phalanx-tokens-"))
            return repr([node_identity(), *map(_identity, [tempfile.gettempdir(), *paths])]), file.name

        def take() -> TokenStore:
            with on_disk():
                return TokenStore(os.open(names[writer], os.O_RDWR), group.log)

        offers = group.exchange(group.run_on_all("making room for the tokens", offer), "the tokens' files")
        places, names = zip(*offers, strict=True)
        writer = places.index(places[group.rank])
        store = group.run_on_all("opening the tokens' file", take)
    contents = group.run_on_all("reading the data", lambda: write(store) if writer == group.rank else None)
    return open_corpus(store, CorpusSummary(*group.exchange(contents, "the data's contents")[writer]))


def _identity(path: str) -> object:
    """Identifies a file by its inode, since in another container the same path may lead to another file."""
    path = os.path.expanduser(path)
    return (os.stat(path).st_dev, os.stat(path).st_ino) if os.path.exists(path) else os.path.abspath(path)
