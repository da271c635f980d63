"""Gets a job's tokens: from its cache, or by reading its one source or its mix."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.cache import TokenCache
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.corpus import Corpus, CorpusSummary, write_corpus
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.hub_data import load_hub_data
from phalanx.finetune.data.mixing import write_mix
from phalanx.finetune.data.sharing import share_corpus
from phalanx.finetune.data.sources import Source, open_sources
from phalanx.finetune.data.store import TokenStore
from phalanx.finetune.job_group import JobGroup


def fetch_sources(data: DataConfig, group: JobGroup) -> list[Source]:
    """Downloads hub data once on each node. No row is read yet. Collective."""
    return open_sources(data, lambda *split: group.download_once("fetching the data", partial(load_hub_data, *split)))


def load_corpus(
    job: JobConfig,
    sources: list[Source],
    build_reader: Callable[[DataConfig], ExampleReader],
    group: JobGroup,
    *,
    owns_output: bool,
) -> Corpus:
    """Returns the examples of `job.data`. Only a job that `owns_output` writes in `output_dir`. Collective."""
    data = job.data

    def write(store: TokenStore) -> CorpusSummary:
        if data.sources:
            return write_mix(store, sources, data, build_reader, job.seed)
        return write_corpus(store, sources[0].splits, data, build_reader(data), job.seed)

    def fill(store: TokenStore) -> CorpusSummary:
        if isinstance(data.cache, str):
            cache = TokenCache(Path(os.path.expanduser(data.cache)), group.log, may_write=True, is_own=False)
        else:
            folder = Path(os.path.expanduser(job.output_dir), "tokens")
            cache = TokenCache(folder, group.log, may_write=owns_output and group.is_main, is_own=True)
        return cache.fill(store, write, sources, build_reader(sources[0].data), job.seed)

    return share_corpus(group, [*data.paths, job.model], fill if data.cache else write)
