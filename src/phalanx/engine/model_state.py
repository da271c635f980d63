"""A model's state as its user knows it: whole, and under its own names. Every method is collective."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from phalanx.checkpoint import Saver, export_model, share_buffers, split_state, whole_state
from phalanx.checkpoint.hf.export_plan import ExportRequest
from phalanx.checkpoint.hf.export_types import ExportType
from phalanx.checkpoint.hf.origin import Origin
from phalanx.checkpoint.hf.shadow_copies import Unwrapped, has_adapters
from phalanx.checkpoint.safetensors_writer import RUN_BYTES, file_bytes
from phalanx.distributed.layout import Shard
from phalanx.distributed.mesh import Mesh
from phalanx.engine.originals import Originals
from phalanx.errors import some
from phalanx.parallel.pipeline.runtime import PipelineRuntime, share_stage_buffers
from phalanx.parallel.zero import ShardedModel
from phalanx.record import recorder
from phalanx.runtime.device import HOST


class ModelState:
    def __init__(
        self,
        mesh: Mesh,
        zero: ShardedModel,
        saver: Saver,
        pipeline_runtime: PipelineRuntime | None,
        origin: Origin | None,
    ) -> None:
        self.origin = origin  # of the model's first weights
        self._replaced: set[nn.Parameter] = set()  # frozen ones, to which a checkpoint gave other values
        self._mesh, self._zero, self._saver, self._pipeline_runtime = (
            mesh,
            zero,
            saver,
            pipeline_runtime,
        )

    def read(self) -> dict[str, Any]:
        entries = self.begin_reading("engine.full_state_dict()")
        return whole_state(entries, {p: self._zero.whole(p) for p in self._zero.names}, self._mesh)

    def read_on_main(self, call: str, *, frozen: bool) -> dict[str, Any]:
        """Returns the state in the compute type, with parameters on rank 0 only, and frozen ones only if `frozen`."""
        entries = self.begin_reading(call)
        weights: dict[nn.Parameter, Tensor] = {}
        for parameter in self._zero.names:
            if parameter.requires_grad or frozen:
                whole = self.whole(parameter)
                weights |= {parameter: whole.cpu()} if self._mesh.rank == 0 else {}
        return {name: value for name, value in whole_state(entries, weights, self._mesh).items() if value is not None}

    def write(self, state: Mapping[str, Any]) -> None:
        zero, registry = self._zero, self._zero.registry
        entries = registry.state_entries()
        self._mesh.sync.synchronize_after(
            "engine.load_state_dict()", lambda: bool(split_state(entries, registry.shapes, state))
        )
        values, rest = split_state(entries, registry.shapes, state)
        self._saver.finish()
        zero.prepare_write()
        for parameter in zero.names:
            if parameter in values:
                zero.put(parameter, values[parameter])
        zero.finish_write()
        registry.model.load_state_dict(rest, strict=False)
        share_buffers(registry.model, self._mesh)

    def export(self, folder: str | PathLike[str], *, merge: bool, dtype: ExportType = None) -> None:
        entries, registry = self.begin_reading("engine.export()"), self._zero.registry
        dtypes = {parameter: own for parameter, (_, own) in registry.origins.items()}
        path = Path(folder).expanduser()
        trained = registry.ever_trained | self._replaced
        request = ExportRequest(registry.model, entries, merge, trained, self.origin, dtype)
        originals = Originals(self._zero)
        export_model(request, dtypes, registry.shapes, self._zero.gather, self._mesh, path, originals.read)
        if originals.lacking:
            self._mesh.warn(
                f"{some(list(originals.lacking))} came quantized, and no unquantized files of this model were found; "
                "the export holds the widened values"
            )

    @contextmanager
    def watching_the_base(self, shards: Sequence[Shard] | None = None) -> Iterator[None]:
        """Notes the frozen weights that a load changes, since an adapter's export must then hold them too."""
        zero, registry = self._zero, self._zero.registry
        if not has_adapters(registry.model):
            yield
            return
        shards = zero.shards if shards is None else shards
        before = self._frozen_checksums(shards)
        yield
        own = [zero.names[p][0] for p, checksum in self._frozen_checksums(shards).items() if checksum != before[p]]
        has_base = self.origin is not None or not registry.from_meta
        by_rank = self._mesh.host.exchange([has_base, own], what="engine.load()")
        if by_rank[0][0] and (names := {name for _, found in by_rank for name in found}):
            self._replaced |= {parameter for parameter, known in zero.names.items() if known[0] in names}
            self._mesh.warn(
                f"the checkpoint's frozen {some(sorted(names))} differ from the base model's; training goes on with "
                "the checkpoint's, and an exported adapter will hold them too"
            )

    def _frozen_checksums(self, shards: Sequence[Shard]) -> dict[nn.Parameter, int]:
        """Returns checksums of this rank's frozen shards, rounded to the compute type as a checkpoint may be."""
        registry, checksums = self._zero.registry, {}
        frozen = set(Unwrapped(registry.model).model.parameters()) - registry.ever_trained
        for shard in (shard for shard in shards if shard.parameter in frozen and shard.master.numel):
            checksum = 0
            for _, run in shard.master.runs(RUN_BYTES):
                checksum = zlib.crc32(file_bytes(run.read(HOST).to(registry.dtypes[shard.parameter])), checksum)
                recorder.progress()
            checksums[shard.parameter] = checksum
        return checksums

    def begin_reading(self, call: str) -> dict[str, Any]:
        """Completes pending writes, and returns the model's state dict with its own parameters in it."""
        self._mesh.sync.synchronize(call)
        self._saver.finish()
        self._zero.require_no_partial_write()
        self._zero.prepare_read()
        share_stage_buffers(self._pipeline_runtime, self._mesh, self._zero.registry)
        return self._zero.registry.state_entries()

    def whole(self, parameter: nn.Parameter) -> Tensor:
        """All-gathers a parameter in the compute type, on every rank."""
        return self._zero.whole(parameter, self._zero.registry.dtypes[parameter])
