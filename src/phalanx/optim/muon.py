"""Muon on shards. Only the orthogonalisation needs a whole matrix, so only its input and output travel, in bf16."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.layout import Shard
from phalanx.optim.muon_adamw import apply_muon, muon_direction, orthogonalise
from phalanx.optim.owners import Owners
from phalanx.record import recorder
from phalanx.runtime.storage import Stores


def muon_update(groups: Mapping[Shard, dict[str, Any]], owners: Owners, stores: Stores, grad_scale: float) -> None:
    """Updates the master weights of these shards, each with its parameter group's settings. Collective."""
    shapes = {shard: shard.placement.whole_shape for shard in groups}
    assigned = owners.assign({shard: math.prod(shape) * min(shape[-2:]) for shard, shape in shapes.items()}, Counter())
    all_routes = (owners.route(shard, owner, is_stack=len(shapes[shard]) > 2) for shard, owner in assigned.items())
    for routes in owners.rounds(all_routes):
        pieces = {}
        for route in routes:
            pieces[route] = _direction(route.shard, groups[route.shard], stores, grad_scale)
            if not route.sends:
                del pieces[route]
        wholes = owners.gather(pieces)
        for route in wholes:
            wholes[route] = orthogonalise(wholes[route].to(owners.device), groups[route.shard])
            recorder.progress()
        for shard, update in owners.scatter(routes, wholes, torch.bfloat16):
            if shard.master.numel:
                master = shard.master.read(stores.update_device).view(shard.shape)
                apply_muon(master, update.to(master.device), shapes[shard], groups[shard])
                shard.master.put(master)


def _direction(shard: Shard, group: dict[str, Any], stores: Stores, grad_scale: float) -> Tensor:
    device = stores.update_device
    if not shard.master.numel:
        return torch.empty(shard.shape, dtype=torch.bfloat16, device=device)
    if not shard.state:
        shard.state["momentum_buffer"] = stores.optimizer.allocate(shard.master.numel, torch.float32)
    assert shard.grad is not None
    momentum = shard.state["momentum_buffer"].read(device)
    direction = muon_direction(momentum, shard.grad.read(device).float().mul_(grad_scale), group)
    shard.state["momentum_buffer"].put(momentum)
    return direction.view(shard.shape)
