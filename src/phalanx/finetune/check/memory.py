"""How large a model a check has room for, counted in whole fp32 copies of it."""

from typing import NamedTuple

import torch

from phalanx.config import Config
from phalanx.distributed.world import node_identity
from phalanx.finetune.job_group import JobGroup
from phalanx.runtime.host_memory import free_memory

_ON_EACH_RANK = 2  # the weights before and after a step
_IN_PLAIN = 2  # weights and gradients
_IN_ENGINE = 3  # master weights, compute weights, and gradients
_SHARE = 0.5  # of the memory, for a whole model's copies; the rest is for activations, which grow with the depth


class MemoryBudget(NamedTuple):
    """Limits on a model's size, in bytes of fp32 weights."""

    ample: float  # a larger model is truncated
    most: float  # a larger one cannot be checked


def measure_budget(config: Config, group: JobGroup) -> MemoryBudget:
    """Returns the budget of the node or GPU that has the least memory. Collective, and equal on all ranks."""
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    gpu = torch.cuda.get_device_properties(0).total_memory if has_gpu else None
    nodes, free, gpus = zip(*group.exchange([node_identity(), free_memory(), gpu], "the free memory"), strict=True)
    is_offloaded = "cpu" in (config.zero.offload_optimizer, config.zero.offload_params)

    def copies(node: str) -> int:
        ranks = nodes.count(node)
        count = ranks * _ON_EACH_RANK
        if is_offloaded or not all(gpus):
            count += _IN_ENGINE * (1 if config.zero.stage == 3 else ranks)
        if node == nodes[0]:
            count += _IN_PLAIN
        return count

    most = min(size / copies(node) for node, size in zip(nodes, free, strict=True))
    return MemoryBudget(_SHARE * min([most, *(size / _IN_ENGINE for size in gpus if size)]), most)
