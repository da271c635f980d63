"""`compile: true` keeps the numbers under every layout, and all blocks share their graphs."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from split_models import HOMEMADE, HOMEMADE_PLAN, llama
from torch._dynamo.utils import counters

from phalanx.model import compilation
from support.models import Case, token_batch
from support.parity import check_parity
from support.ranks import run_ranks

DEEP = Case(partial(llama, num_hidden_layers=10), token_batch)  # more blocks than torch would compile one by one
RECOMPUTED = {"activation_checkpointing": True}


def compiled(name, stage, config, rows):
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    layout = {"transport": "shm", "stage": stage, "config": {"compile": True, **config}}
    check_parity({"llama": DEEP, "homemade": HOMEMADE}[name], [layout], rows=rows, validates=False)
    return counters["stats"]["unique_graphs"]


@pytest.mark.inductor
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "stage", "config", "rows", "most_graphs"),
    [
        ("homemade", 3, RECOMPUTED, (4, 4), 2),
        ("llama", 0, {}, (4, 6, 8), 4),
        ("llama", 3, {"pipeline": {"size": 2}, "micro_batch_size": 3, **RECOMPUTED}, (5, 8), 4),
        ("llama", 3, {"tensor": {"size": 2, "sequence_parallel": True}, **RECOMPUTED}, (4, 4), 9),
        ("homemade", 1, {"tensor": {"size": 2, "plan": HOMEMADE_PLAN}}, (4, 4), 12),
    ],
)
def test_compiled_blocks_equal_plain_pytorch(name, stage, config, rows, most_graphs):
    for graphs in run_ranks(2, compiled, name, stage, config, rows, limit=500):
        assert 0 < graphs <= most_graphs


def traced():
    torch.compile = partial(torch.compile, backend="aot_eager")  # the same graphs, without a minute of C++
    return [
        compiled("homemade", 3, RECOMPUTED, (4, 4)),
        compiled("homemade", 0, {"pipeline": {"size": 2}, "micro_batch_size": 2}, (4, 4)),
        compiled("homemade", 1, {"tensor": {"size": 2, "plan": HOMEMADE_PLAN}}, (2, 2)),
    ]


def test_blocks_are_traced_under_each_kind_of_parallelism():
    sharded, piped, split = run_ranks(2, traced)[0]
    assert 0 < sharded <= piped < split


def hooked():
    def build():
        model = HOMEMADE.build()
        model.blocks[1].mlp.register_forward_hook(lambda module, args, output: output * 3)
        return model

    torch.compile = partial(torch.compile, backend="aot_eager")
    check_parity(replace(HOMEMADE, build=build), [{"config": {"compile": True}}], rows=(2,))


def test_a_hook_inside_one_block_is_not_lost_to_the_graph_of_another():
    run_ranks(1, hooked)


def test_the_cache_leaves_a_network_file_system_unless_it_was_chosen(tmp_path, monkeypatch):
    home = tmp_path / "my home"
    (scratch := home / "scratch").mkdir(parents=True)
    (tmp_path / "self").mkdir()
    table = b"/dev/sda / ext4 rw 0 0\n/dev/sdb /caf\xe9 ext4 rw 0 0\nfiler:/home %s nfs4 rw 0 0\n"
    (tmp_path / "self/mounts").write_bytes(table % bytes(home).replace(b" ", rb"\040"))
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(home / "mine"))
    compilation.keep_cache_on_node()
    assert os.environ.pop("TORCHINDUCTOR_CACHE_DIR") == str(home / "mine")
    compilation.keep_cache_on_node()
    assert Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent == Path("/tmp")
