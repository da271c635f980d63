"""`weights` as a name on the hub, against a hub of our own on the loopback interface."""

import hashlib
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import phalanx
from phalanx.checkpoint.hf import locate
from support.models import gpt2
from support.pretrained import assert_same_bits, meta_engine, scrambled
from support.ranks import run_ranks


@contextmanager
def hub(folder):
    """Serves `folder` as tiny/gpt2, and is down without it. Gives its address, and a list of the downloads."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, known = folder / self.path.rpartition("/")[2], self.path.startswith("/tiny/gpt2/resolve/")
            body = path.read_bytes() if known and path.is_file() else b""
            self.send_response(200 if body else 404 if folder.exists() else 503)
            if not body and folder.exists():
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if body := self.do_HEAD():
                downloads.append(self.path.rpartition("/")[2])
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()


def start_by_name(address, cache, refusal):
    """The client has read its variables before this rank was forked, so its constants are set instead."""
    constants.ENDPOINT, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = address, str(cache), False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = address + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    fetched, download = [], locate._download
    locate._download = lambda name, revision: (fetched.append(name), download(name, revision))
    with meta_engine(gpt2, stage=3, weights="tiny/gpt2") as engine:
        assert_same_bits(engine.full_state_dict(), scrambled(gpt2).state_dict())
    with pytest.raises(phalanx.Error, match=f"tiny/other is not a folder, {refusal}"):
        meta_engine(gpt2, stage=3, weights="tiny/other")
    return fetched.count("tiny/gpt2")


def test_one_rank_of_a_host_downloads_and_the_cache_then_needs_no_hub(tmp_path):
    scrambled(gpt2).save_pretrained(tmp_path / "served", max_shard_size="30KB")
    env = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    with hub(tmp_path / "served") as (address, downloads):
        assert run_ranks(2, start_by_name, address, tmp_path / "cache", "and the hub has no such", env=env) == [1, 0]
        assert sorted(downloads) == sorted(path.name for path in (tmp_path / "served").iterdir())
        shutil.rmtree(tmp_path / "served")
        assert run_ranks(2, start_by_name, address, tmp_path / "cache", "is not in the cache", env=env) == [0, 0]
