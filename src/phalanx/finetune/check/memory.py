"""How large a model a check has room for, counted in whole fp32 copies of it."""

from typing import NamedTuple

import torch

from phalanx.config import Config
from phalanx.distributed.world import node_identity
from phalanx.finetune.host_memory import free_memory
from phalanx.finetune.job_group import JobGroup

_ON_EACH_RANK = 2  # the weights before and after a step
_IN_PLAIN = 2  # weights and gradients
_IN_ENGINE = 3  # masters, the copy that computes, and gradients
_SHARE = 0.5  # of the memory, for a whole model's copies; the rest is for activations, which grow with the depth


class Room(NamedTuple):
    """Bytes of fp32 weights."""

    ample: float  # a larger model is cut
    most: float  # a larger one cannot be checked


def measure_room(config: Config, group: JobGroup) -> Room:
    """On the host or card that has the least. Collective, and equal on all ranks."""
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    card = torch.cuda.get_device_properties(0).total_memory if has_gpu else None
    hosts, free, cards = zip(*group.exchange([node_identity(), free_memory(), card], "the free memory"), strict=True)
    is_offloaded = "cpu" in (config.zero.offload_optimizer, config.zero.offload_params)

    def copies(host: str) -> int:
        ranks = hosts.count(host)
        engines = 0 if all(cards) and not is_offloaded else 1 if config.zero.stage == 3 else ranks
        return ranks * _ON_EACH_RANK + engines * _IN_ENGINE + (host == hosts[0]) * _IN_PLAIN

    most = min(size / copies(host) for host, size in zip(hosts, free, strict=True))
    return Room(_SHARE * min([most, *(size / _IN_ENGINE for size in cards if size)]), most)
