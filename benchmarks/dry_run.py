"""Builds one rank of examples/llama_70b/job.yaml on the meta device, with torch's fake process group for the rest."""

from contextlib import closing
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from phalanx.distributed.mesh import Mesh
from phalanx.finetune.config import read_job
from phalanx.parallel.tensor import TensorParallelModel, plan_tensor
from phalanx.parallel.zero import CollectiveScheduler, ParamRegistry, ShardedModel
from phalanx.runtime.storage import Stores

JOB = Path(__file__).parents[1] / "examples" / "llama_70b" / "job.yaml"
RANKS = 16
SEVENTY = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def model_state(rank: int = 0) -> dict[str, int]:
    """Returns the bytes by kind, from the engine's own buckets. One micro-batch a step keeps the gradients in bf16."""
    job, meta = read_job(str(JOB), ["engine.device=cpu"]), torch.device("meta")
    with meta:
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=80, vocab_size=128256, **SEVENTY))
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    try:
        with closing(Mesh(job.engine, {})) as mesh:
            splits = TensorParallelModel(plan_tensor(model, job.engine.tensor), mesh).splits
            registry = ParamRegistry(model, meta, dict.fromkeys(model.parameters(), torch.bfloat16), splits)
            stores = Stores(meta, "none", "none", None)
            buckets = ShardedModel(
                registry, mesh, CollectiveScheduler(mesh), stores, job.engine.zero.stage, {}
            )._buckets
    finally:
        dist.destroy_process_group()
    shard = sum(bucket.master.numel for bucket in buckets)
    parameters = sum(bucket.values.numel * bucket.dtype.itemsize for bucket in buckets)
    return {"bf16 parameters": parameters, "bf16 gradients": 2 * shard, "fp32 masters": 4 * shard, "moments": 8 * shard}
