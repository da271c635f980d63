"""Plans in this process, of folders that hold nothing but a config.json."""

import json

import transformers

from phalanx.cli.jobs import open_job
from phalanx.finetune.planner.candidate import find_pins
from phalanx.finetune.planner.estimate import Estimator
from phalanx.finetune.planner.hardware import describe_cluster
from phalanx.finetune.planner.meta_model import MetaModel, open_config
from phalanx.finetune.planner.search import Search

SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 320}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
EIGHT_B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 128256}
EIGHT_B |= {"intermediate_size": 14336, "num_key_value_heads": 8}


def write_job(folder, kind="llama", sizes=(), **keys):
    usual = SMALL | GROUPED if kind in ("llama", "mixtral") else SMALL
    transformers.AutoConfig.for_model(kind, **usual | dict(sizes)).save_pretrained(folder / "model")
    job = {"model": str(folder / "model"), "data": {"path": "absent.jsonl", "max_length": 64}, **keys}
    (folder / "job.yaml").write_text(json.dumps({"output_dir": str(folder / "out"), **job}))
    return str(folder / "job.yaml")


class Planner:
    def __init__(self, path, *overrides, devices=1, memory="80GB", gpu=None, per_node=None, host_memory=None):
        opened, self.cluster = open_job(path, overrides), describe_cluster(devices, gpu, memory, per_node, host_memory)
        self.job, device = opened.job, self.cluster.device
        self.meta_model = MetaModel(self.job, open_config(self.job), has_bf16=device.has_bf16)
        self.estimator, self.pins = Estimator(self.meta_model, device), find_pins(self.job.engine, opened.pinned)

    def ranked(self):
        return Search(self.estimator, self.cluster, self.pins, self.meta_model.length).ranked()

    def estimate(self, layout):
        return self.estimator.estimate(layout, self.cluster, self.meta_model.length)
