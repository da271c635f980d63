"""`phalanx train` as it is typed, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from finetune import tiny

COMMIT = "a" * 40
# torchrun itself, but sharing a store on loopback, because its own would listen on every interface.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


@contextmanager
def hub(root, is_limited=lambda request: False):
    """Serves root/models/OWNER/NAME and root/datasets/OWNER/NAME. Yields its address and the files downloaded."""
    downloads = []

    def describe(repository, name, call):
        files = [
            {"type": "file", "path": path.name, "rfilename": path.name, "size": path.stat().st_size, "oid": COMMIT}
            for path in repository.iterdir()
        ]
        if call[:1] in (["tree"], ["paths-info"]):
            return files if len(call) == 2 else None
        return {"id": name, "sha": COMMIT, "siblings": files}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if is_limited((self.command, self.path)):
                return self.answer(429, b"", "")
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            is_api = parts[0] == "api"
            kind, *parts = parts[1:] if is_api else parts if parts[0] == "datasets" else ["models", *parts]
            name, call = "/".join(parts[:2]), parts[2:]
            repository, body = root / kind / name, None
            if not (name and repository.is_dir()):
                return self.answer(404, b"", "RepoNotFound")
            if is_api and (description := describe(repository, name, call)) is not None:
                body = json.dumps(description).encode()
            elif not is_api and (file := repository.joinpath(*call[2:])).is_file():
                body = file.read_bytes()
                downloads.extend([file.name] * (self.command == "GET"))
            return self.answer(404, b"", "EntryNotFound") if body is None else self.answer(200, body, "")

        do_HEAD = do_POST = do_GET

        def answer(self, status, body, error):
            self.send_response(status)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": error}
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def train(folder, endpoint, *arguments, launcher=()):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    # datasets would report each load to a host of its own.
    env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [sys.executable, *launcher, "-m", "phalanx", "train", "job.yaml", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_each_file_is_downloaded_once_and_the_cache_serves_when_the_hub_is_down(tmp_path, closed_port):
    tiny.save(tmp_path / "hub/models/tiny/chat")
    tiny.write_job(tmp_path, model="tiny/chat", data={"path": "tiny/rows"}, batch_size=2)
    (tmp_path / "hub/datasets/tiny/rows").mkdir(parents=True)
    (tmp_path / "chats.jsonl").rename(tmp_path / "hub/datasets/tiny/rows/train.jsonl")
    with hub(tmp_path / "hub") as (endpoint, downloads):
        online = train(tmp_path, endpoint, "--nproc", "2")
    assert (online.returncode, online.stderr) == (0, "")
    assert {"model.safetensors", "tokenizer.json", "train.jsonl"} <= set(downloads)
    assert len(downloads) == len(set(downloads))
    assert online.stdout.count("tiny/rows: 12 samples of messages data") == 1
    assert "2 ranks on" in online.stdout
    assert online.stdout.startswith("starting job.yaml\n") and online.stdout.count("starting") == 1

    offline = train(tmp_path, closed_port, "output_dir=again", "--nproc", "2")
    assert (offline.returncode, offline.stderr) == (0, "")
    one, other = ([line["loss"] for line in tiny.read_metrics(tmp_path / name)] for name in ("out", "again"))
    assert one == other


def test_an_unknown_model_is_one_line_through_the_launcher(tmp_path):
    tiny.write_job(tmp_path, model="tiny/absent")
    with hub(tmp_path / "hub") as (endpoint, _):
        done = train(tmp_path, endpoint, "--nproc", "2")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "starting job.yaml\n", 1)
    assert "tiny/absent is not a folder, it is not in the cache, and the hub has no such model" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("override", ["model=tiny/absent", "data.path=tiny/absent"])
def test_an_unreachable_hub_is_named(tmp_path, closed_port, override):
    tiny.write_job(tmp_path)
    done = train(tmp_path, closed_port, override)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "tiny/absent" in done.stderr
    assert "the hub is unreachable" in done.stderr


@pytest.mark.full
def test_under_torchrun(tmp_path, closed_port):
    tiny.write_job(tmp_path)
    refused = train(tmp_path, closed_port, "epoch=2", launcher=["-c", TORCHRUN])
    assert refused.returncode != 0
    assert refused.stderr.count("epoch: unknown key") == 1
    done = train(tmp_path, closed_port, launcher=["-c", TORCHRUN])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 ranks on") == done.stdout.count("starting job.yaml") == 1
    assert (tmp_path / "out/model/model.safetensors").exists()
