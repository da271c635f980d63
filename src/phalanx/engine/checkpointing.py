"""Saves and loads an engine's state: what a checkpoint holds, and in which order it comes back."""

import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint import rng_state, shards
from phalanx.checkpoint.catalog import open_draft, prune
from phalanx.checkpoint.hf.locate import Source
from phalanx.checkpoint.loading import Checkpoint, newest_whole
from phalanx.checkpoint.safetensors_writer import file_bytes
from phalanx.checkpoint.saving import RankFile, Saver
from phalanx.checkpoint.tree import encode
from phalanx.data.loader import Loaders
from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.consistency import first_different
from phalanx.distributed.layout import Shard
from phalanx.distributed.mesh import Mesh
from phalanx.engine.base_weights import BaseWeights
from phalanx.engine.executor import Executor
from phalanx.errors import UsageError
from phalanx.optim.groups import Optimizers
from phalanx.parallel.pipeline.runtime import PipelineRuntime, merge_across_stages, share_stage_buffers
from phalanx.parallel.zero import CollectiveScheduler, ShardedModel
from phalanx.runtime.device import synchronize
from phalanx.runtime.storage import Stores
from phalanx.runtime.torch_private import NormBase


class Checkpointer:
    def __init__(
        self,
        mesh: Mesh,
        collectives: CollectiveScheduler,
        zero: ShardedModel,
        stores: Stores,
        optimizers: Optimizers,
        executor: Executor,
        loaders: Loaders,
        saver: Saver,
        pipeline_runtime: PipelineRuntime | None,
        weights: Source | None = None,
    ) -> None:
        self.base = BaseWeights(mesh, zero, weights)
        self._pipeline_runtime = pipeline_runtime
        self._mesh, self._collectives, self._zero, self._stores = mesh, collectives, zero, stores
        self._optimizers, self._executor, self._loaders, self._saver = optimizers, executor, loaders, saver

    def save(self, folder: Path, extra: Any, keep: int | None, *, wait: bool, include_frozen: bool = False) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(f"keep should be None or a number of checkpoints from 1, not {keep!r}")
        mesh, zero, call = self._mesh, self._zero, "engine.save()"
        index: dict[str, Any] = {"step": self._executor.steps}
        tensors: dict[str, Tensor] = {}
        files: list[RankFile] = []

        def report() -> list[Any]:
            """Encodes the state. Any rank's `extra` may be refused, or hold a parameter that must be all-gathered."""
            kept = tensors if mesh.rank == 0 else {}
            with torch.no_grad():
                index["state"] = {
                    "extra": encode(extra, "extra", kept),
                    "engine": encode(self._executor.state(), "", kept),
                }
            return [_digest(self._buffers()), index["step"], bool(wait), bool(include_frozen)]

        if self._pipeline_runtime:
            self._mesh.sync.synchronize(call)
            share_stage_buffers(self._pipeline_runtime, mesh, zero.registry)
        digests, steps, waits, includes = zip(*self._mesh.sync.synchronize_after(call, report), strict=True)
        self._saver.finish()
        zero.require_no_partial_write()
        if odd := first_different(steps):
            raise UsageError(f"an error left rank 0 after step {steps[0]} and rank {odd} after step {steps[odd]}")
        zero.prepare_read()
        index["base"] = self.base.unchanged(call, include_frozen=any(includes))
        held = [shard for shard in zero.shards if shard.placement.names[0] not in index["base"]["fingerprints"]]
        self._stores.settle()
        described = merge_across_stages(
            self._pipeline_runtime, mesh, shards.describe(zero.shards), "description of the parameters"
        )
        described |= shards.describe_whole(zero.shards, mesh.host)

        def prepare() -> LocalWork:
            own: dict[str, Any] = {"random": rng_state.capture(mesh.device), "expected": zero.reducer.expected}
            own |= {"share": mesh.share} if mesh.share != mesh.rank else {}
            if mesh.rank == 0:
                shared = {"parameters": described, **self._shared_state()}
                index["state"] |= {name: encode(value, name, tensors) for name, value in shared.items()}
            if mesh.rank == 0 or (
                digests[mesh.rank] != digests[0] and mesh.leader_of(mesh.rank) == mesh.rank and not mesh.idle
            ):
                own["buffers"] = self._buffers()
            own = {name: encode(value, name, tensors) for name, value in own.items()}
            regions = shards.owned_shards(held, zero.exposed_shards(), zero.swapped_shards())
            files.append(RankFile(list(regions), tensors, own))
            yield

        def make_draft() -> LocalWork:
            yield (draft := open_draft(folder))
            return draft.name

        run_or_raise(mesh.host, call, prepare())
        synchronize(mesh.device)  # a writer's thread is on another stream
        name = run_or_raise(mesh.host, call, make_draft() if mesh.rank == 0 else None)[0]
        self._saver.save(folder.absolute() / name, files[0], index, keep, wait=any(waits))

    def prune(self, folder: Path, keep: int, rollback_steps: Sequence[int]) -> list[int]:
        """Keeps the newest `keep` checkpoints, and the newest up to each of `rollback_steps`. Returns their steps."""
        mesh, call = self._mesh, "pruning checkpoints"
        self._mesh.sync.synchronize(call)
        self._saver.finish()
        job = prune(folder, keep, self._saver.damaged, rollback_steps) if mesh.rank == 0 else None
        return run_or_raise(mesh.host, call, job)[0]

    def load(
        self,
        folder: Path,
        step: int | None,
        *,
        missing_ok: bool,
        watching: Callable[[Sequence[Shard]], AbstractContextManager[object]] = nullcontext,
    ) -> Any:
        """`watching` surrounds the writing of the shards whose values the checkpoint holds."""
        mesh, call = self._mesh, "engine.load()"
        streams = self._mesh.sync.synchronize(call, _digest(torch.get_rng_state()))
        self._saver.finish()
        if (path := newest_whole(folder, step, mesh, self._saver.damaged)) is None:
            if missing_ok:
                return None
            raise UsageError(f"there is no checkpoint in {folder}; pass missing_ok=True to start anew then")
        checkpoint = Checkpoint(path, mesh.rank)
        parameters, first = checkpoint.shared("parameters"), checkpoint.own(0)
        optimizers = checkpoint.shared("optimizers") if self._optimizers.all else None
        self._zero.prepare_read()
        try:
            from_base = self.base.to_read(checkpoint.base, call)
            self._check(parameters, first["buffers"], optimizers)
        except UsageError as error:
            raise UsageError(f"{path} is of another run: {error}") from None
        checkpoint.from_base = {f"weights/{name}": read for name, read in from_base.items()}
        as_they_are, written = checkpoint.base["fingerprints"].keys() - from_base.keys(), []
        for shard in self._zero.shards:
            if shard.placement.names[0] in as_they_are:
                shard.state = {}  # it had not trained by then
            else:
                written.append(shard)
        with watching(written):
            self._zero.prepare_write()
            members = self._optimizers.members
            run_or_raise(mesh.host, call, shards.restore(written, checkpoint, parameters, self._stores, members))
            self._zero.finish_write()
        if optimizers:
            self._optimizers.restore(optimizers)
        self._executor.restore(checkpoint.shared("engine"))
        self._loaders.restore(checkpoint.shared("loaders"))
        self._collectives.restore(checkpoint.shared("tapes"))
        own = checkpoint.own(mesh.rank) if 0 < mesh.rank < checkpoint.ranks else first
        same_ranks = checkpoint.shared("data_size") == mesh.data_size
        alike = checkpoint.own(mesh.data.rank * _ranks_per_share(checkpoint)) if same_ranks else first
        self._zero.registry.model.load_state_dict({**first, **alike}["buffers"], strict=False)
        if same_ranks and len(own["expected"]) == len(self._zero.reducer.expected):
            self._zero.reducer.expected = own["expected"]
        self._restore_randomness(checkpoint, streams, same_ranks=same_ranks)
        return checkpoint.shared("extra")

    def _restore_randomness(self, checkpoint: Checkpoint, streams: Sequence[int], *, same_ranks: bool) -> None:
        """Restores the generators. A rank that the saved job lacked follows another only if both were seeded alike."""
        mesh, rank = self._mesh, self._mesh.rank
        kept_place = same_ranks and rank < checkpoint.ranks and checkpoint.own(rank).get("share", rank) == mesh.share
        if not (kept_place or mesh.idle) and streams[rank] == streams[mesh.leader_of(rank)]:  # they draw the same data
            rank = mesh.share * _ranks_per_share(checkpoint)
        if rank < checkpoint.ranks or streams[mesh.rank] == streams[0]:
            rng_state.restore(self._mesh.device, checkpoint.own(rank if rank < checkpoint.ranks else 0)["random"])

    def _shared_state(self) -> dict[str, Any]:
        return {
            "optimizers": self._optimizers.state(self._zero.names),
            "loaders": self._loaders.state(),
            "tapes": self._collectives.state(),  # the collective schedules, under format 1's key
            "data_size": self._mesh.data_size,
            "tensor_size": self._mesh.tensor_size,
            "context_size": self._mesh.context_size,
        }

    def _check(self, parameters: Mapping[str, Any], buffers: Mapping[str, Any], optimizers: Any) -> None:
        saved = {name: entry["shape"] for name, entry in parameters.items()}
        ours = {
            name: tuple(self._zero.registry.shapes[parameter]) for name, parameter in self.base.parameters().items()
        }
        model = self._zero.registry.model
        shards.require_same_shapes(saved | _shapes(buffers, model), ours | _shapes(self._buffers(), model))
        if optimizers:
            self._optimizers.check_state(optimizers, self._zero.names)

    def _buffers(self) -> dict[str, Any]:
        """Returns the model's buffers and its modules' extra state."""
        entries = self._zero.registry.state_entries()
        return {name: entry for name, entry in entries.items() if not isinstance(entry, nn.Parameter)}


def _ranks_per_share(checkpoint: Checkpoint) -> int:
    """Returns how many neighbouring ranks of the saved job had the same samples."""
    keys = (key for key in ("tensor_size", "context_size") if key in checkpoint.index["state"])
    return math.prod(map(checkpoint.shared, keys))


def _shapes(buffers: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Returns each buffer's required shape. It is None in a module that loads its own way, and may resize it."""
    free = {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        and not isinstance(module, NormBase)
    }
    fixed = {name for name in buffers if not name.endswith("_extra_state") and name.rpartition(".")[0] not in free}
    return {name: tuple(v.shape) if name in fixed and isinstance(v, Tensor) else None for name, v in buffers.items()}


def _digest(value: Any) -> int:
    tensors: dict[str, Tensor] = {}
    checksum = zlib.crc32(json.dumps(encode(value, "the model's state", tensors)).encode())
    for tensor in tensors.values():
        checksum = zlib.crc32(file_bytes(tensor), checksum)
    return checksum
