"""Keeps a copy of a token store, so that a job that starts again need not tokenize again.

A copy is named by a digest of all that its tokens depend on, so it cannot be stale. It appears by a rename and ends in
a checksum, so one that a kill or a disk has damaged is not used.
"""

import hashlib
import inspect
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from phalanx.checkpoint.safetensors_writer import sync
from phalanx.errors import DataError
from phalanx.finetune.data.corpus import CorpusSummary, open_corpus
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.sources import Source
from phalanx.finetune.data.store import TokenStore
from phalanx.record import recorder

SMALLEST = 4_000_000  # bytes; a smaller store is made again in seconds
_FREE_SHARE = 0.25  # the most of a disk's free space that a copy takes, since checkpoints need it more
_SUFFIX, _PARTIAL = ".tokens", ".tokens-partial"
_CHUNK, _LONGEST_HEADER = 1 << 20, 1 << 24
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "datasets", "pyarrow", "numpy")
_KEYS_WITHOUT_EFFECT = {"cache", "num_proc", "packed", "drop_last"}


class TokenCache:
    """The copy of one job's tokens in `folder`. With `is_own`, the folder keeps no other job's."""

    def __init__(self, folder: Path, say: Callable[[str], None], *, may_write: bool, is_own: bool) -> None:
        self._folder, self._say, self._may_write, self._is_own = folder, say, may_write, is_own

    def fill(
        self,
        store: TokenStore,
        write: Callable[[TokenStore], CorpusSummary],
        sources: list[Source],
        reader: ExampleReader,
        settings: Any,
    ) -> CorpusSummary:
        """Fills the store from the copy, or else by `write`. `settings` is a JSON value that the tokens depend on."""
        if not (self._may_write or self._folder.is_dir()) or not (stamps := _stamps(sources)):
            return write(store)
        if (digest := _digest(sources, reader, settings)) is None:
            return write(store)
        path = self._folder / f"{digest}{_SUFFIX}"
        if (contents := self._restore(path, store)) is not None:
            corpus = open_corpus(store, contents)
            if reader.is_current(chain(corpus.train.with_attachments(), corpus.validation.with_attachments())):
                return contents._replace(remarks=[f"the tokens are read from {self._folder}", *contents.remarks])
        store.load([])
        contents = write(store)
        if self._may_write and store.size >= SMALLEST and _stamps(sources) == stamps:  # no file changed meanwhile
            try:
                self._save(path, store, contents)
            except OSError as error:
                with suppress(OSError):
                    path.with_suffix(_PARTIAL).unlink()
                self._say(
                    f"warning: the tokens cannot be kept in {self._folder}: {error.strerror or error}; a resumed job "
                    "will tokenize again, unless data.cache names another folder"
                )
        return contents

    def _restore(self, path: Path, store: TokenStore) -> CorpusSummary | None:
        try:
            with path.open("rb") as file:
                header = file.readline(_LONGEST_HEADER)
                size, found = os.fstat(file.fileno()).st_size - len(header) - 4, zlib.crc32(header)

                def chunks() -> Iterator[bytes]:
                    nonlocal found
                    for at in range(0, size, _CHUNK):
                        recorder.progress()
                        found = zlib.crc32(chunk := file.read(min(_CHUNK, size - at)), found)
                        yield chunk

                store.load(chunks())
                if header and file.read() == found.to_bytes(4, "little"):
                    return CorpusSummary(*json.loads(header))
            cause = "it is damaged"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            cause = error.strerror or str(error)
        self._say(f"warning: {path} cannot be read ({cause}), so the data is tokenized again")
        return None

    def _save(self, path: Path, store: TokenStore, contents: CorpusSummary) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for other in self._folder.iterdir() if self._is_own else ():
            if other.suffix in (_SUFFIX, _PARTIAL):
                other.unlink()
        if store.size > _FREE_SHARE * shutil.disk_usage(self._folder).free:
            raise OSError(f"their {store.size / 1e6:,.0f} MB are over {_FREE_SHARE:.0%} of the free space")
        # Jobs that write it at the same time write the same bytes, so none truncates what another has written.
        partial, checksum = path.with_suffix(_PARTIAL), 0
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            for chunk in chain([json.dumps(contents).encode() + b"\n"], store.chunks()):
                recorder.progress()
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
            file.write(checksum.to_bytes(4, "little"))
            file.truncate()
        with suppress(FileNotFoundError), recorder.busy():  # another job has renamed it
            sync(partial)
            partial.replace(path)


def _stamps(sources: list[Source]) -> list[tuple[Any, ...]] | None:
    """Returns what any write to the data's files changes, or None if they are not all regular files."""
    try:
        names = [source.list_files() for source in sources]
        paths = [os.path.expanduser(name) for name in chain(*names)]
        return list(map(_stamp, paths)) if all(names) and all(map(os.path.isfile, paths)) else None
    except (DataError, OSError):  # reading the data reports it
        return None


def _stamp(path: str) -> tuple[Any, ...]:
    status = os.stat(path)
    return os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(sources: list[Source], reader: ExampleReader, settings: Any) -> str | None:
    """Returns the name of the copy, or None if there may be none."""
    tokenizer, kind = reader.tokenizer, type(reader)
    if (own := reader.cache_key()) is None:
        return None
    try:
        code = {*Path(__file__).parents[1].rglob("*.py"), Path(inspect.getfile(kind))}
        facts = {
            "code": [kind.__qualname__, sorted(map(_contents, code)), sys.version, *map(version, _LIBRARIES)],
            "tokenizer": [type(tokenizer).__name__, tokenizer.name_or_path, tokenizer.backend_tokenizer.to_str()],
            "special": [tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer.chat_template],
            "settings": [settings, own, reader.max_length],
            "data": [[source.data.model_dump(exclude=_KEYS_WITHOUT_EFFECT), source.share] for source in sources],
            "files": list(map(_files, sources)),
        }
    except (DataError, OSError):
        return None
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _files(source: Source) -> list[Any]:
    """Identifies the files by their contents, which survive a copy. A slice may read too little of them for that."""
    paths = [os.path.expanduser(name) for name in dict.fromkeys(source.list_files())]
    if "[" in source.data.split:
        return list(map(_stamp, paths))
    return [(os.path.abspath(path), _contents(Path(path))) for path in paths]


def _contents(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            recorder.progress()
            digest.update(chunk)
    return digest.hexdigest()
