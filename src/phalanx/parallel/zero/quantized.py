"""Fills and reads the buckets of quantized weights.

Such a bucket holds bytes: the packed form of each weight, or of this rank's window on it if it is split.
ZeRO-3 shards, offloads and all-gathers those bytes like any other frozen values. They are in no checkpoint, which names
them by their checksums.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.grid import COPIES
from phalanx.distributed.layout import Holders, Placement, parameter_names
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shared_errors import BUILDING
from phalanx.errors import UsageError
from phalanx.model.quantization.codec import Reader
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.gatherer import Gatherer
from phalanx.parallel.zero.registry import ParamRegistry
from phalanx.parallel.zero.widener import Widener
from phalanx.runtime.device import HOST
from phalanx.runtime.storage import Stores

Places = Mapping[nn.Parameter, tuple[Bucket, int]]


class QuantizedWeights:
    def __init__(self, registry: ParamRegistry, mesh: Mesh) -> None:
        self._registry, self._mesh, self._codecs = registry, mesh, registry.codecs
        self._names = {p: names[0] for p, names in parameter_names(registry.model).items() if p in registry.codecs}
        self.places: Places = {}  # of those that this rank holds
        self.checksums: dict[str, str] = {}  # by name; equal on all ranks and for every layout
        self._new_checksums: dict[str, str] = {}
        # On rank 0: each weight as it was before the engine quantized it.
        self.originals: dict[Tensor, Callable[[], Tensor]] = {}
        # Of the weights that the model came with in 4 bits: the packed form on the CPU, except while the engine has it.
        self.lent: dict[nn.Parameter, Tensor | None] = {}

    def add_buckets(
        self, units: Sequence[list[Bucket]], members: Sequence[Sequence[nn.Parameter]], stores: Stores, stage: int
    ) -> None:
        """Adds a bucket to each unit that has quantized members. Below stage 3, frozen weights are not sharded."""
        places: dict[nn.Parameter, tuple[Bucket, int]] = {}
        for unit, parameters in zip(units, members, strict=True):
            sizes = {p: self._registry.local_codec(p).nbytes for p in parameters if p in self._codecs}
            experts = any(map(self._registry.is_of_experts, sizes))
            groups = self._mesh.bucket_groups(sharded=stage == 3, experts=experts)
            if placed := [(p, Placement((self._names[p],), (size,), groups.shards.size)) for p, size in sizes.items()]:
                unit.append(bucket := Bucket(placed, torch.uint8, groups, stores, stage=3 if stage == 3 else 0))
                places |= {parameter: (bucket, index) for index, parameter in enumerate(sizes)}
        self.places = places

    def take_over(self, before: Places) -> None:
        """Moves the weights from the buckets that they were in."""
        for parameter, (old, index) in before.items():
            new, place = self.places[parameter]
            new.shards[place].master.put(old.shards[index].master.read(self._mesh.device))

    def open_widener(self, gatherer: Gatherer | None) -> Widener | None:
        if not self._codecs or self._mesh.idle:
            return None
        codecs = {parameter: self._registry.local_codec(parameter) for parameter in self.places}
        if gatherer:
            return Widener(codecs, self._registry.dtypes, self._names, lambda p: codecs[p].fields(gatherer.stored(p)))
        fields = {p: codecs[p].fields(bucket.layout.whole(bucket.full, i)) for p, (bucket, i) in self.places.items()}
        return Widener(codecs, self._registry.dtypes, self._names, fields.__getitem__)

    # Writing

    def load(self, sources: Mapping[nn.Parameter, Callable[[], Tensor]]) -> None:
        """Fills weights from what returns their packed forms. The ranks take turns to make them. Collective."""
        mesh, size = self._mesh, self._mesh.grid.size(*COPIES)  # which an idle rank knows too
        ours = [parameter for parameter in sources if parameter in self.places]
        made: list[Tensor] = []

        def make(parameter: nn.Parameter) -> LocalWork:
            made.append(sources[parameter]().to(mesh.device))
            self._note(parameter, made[0])
            yield

        for start in range(0, max(mesh.host.exchange(len(ours), what=BUILDING)), size):
            turns = ours[start : start + size]
            run_or_raise(mesh.host, BUILDING, make(turns[mesh.copies.rank]) if mesh.copies.rank < len(turns) else None)
            for maker, parameter in enumerate(turns):
                packed = made.pop() if maker == mesh.copies.rank else self._codecs[parameter].blank(mesh.device)
                mesh.copies.broadcast(packed, maker, what=f"broadcast of {self._names[parameter]}").wait()
                self.keep(parameter, packed)

    def encode(self, parameter: nn.Parameter, read: Reader) -> Tensor:
        return self._codecs[parameter].encode(read, self._mesh.device)

    def _note(self, parameter: nn.Parameter, packed: Tensor) -> None:
        """Takes the checksum of a weight's new packed form. One rank of those that have it is enough."""
        self._new_checksums[self._names[parameter]] = self._codecs[parameter].checksum(packed)

    def finish_write(self) -> None:
        """Shares the new checksums. Collective."""
        if self._codecs:
            for found in self._mesh.host.exchange(self._new_checksums, what="checksums of quantized weights"):
                self.checksums |= found
        self._new_checksums = {}
        self.lent |= dict.fromkeys(self.lent)

    def keep_values(self, parameter: nn.Parameter, whole: Tensor) -> None:
        packed = self.encode(parameter, whole.__getitem__)
        if self._mesh.copies.rank == self._mesh.tensor.rank == 0:
            self._note(parameter, packed)
        self.keep(parameter, packed)

    def keep(self, parameter: nn.Parameter, packed: Tensor) -> None:
        """Stores this rank's shard of a whole weight's packed form."""
        bucket, index = self.places[parameter]
        shard = bucket.shards[index]
        part = shard.placement.cut(self._registry.local_codec(parameter).cut(packed), shard.part)
        shard.master.put(part if len(part) == len(packed) else part.clone())

    # Reading

    def gather(self, parameter: nn.Parameter, owner: int) -> Tensor:
        """Returns a whole weight's packed form on the device. `owner` is its pipeline rank. Collective."""
        mesh, codec, what = self._mesh, self._codecs[parameter], f"gather of {self._names[parameter]}"
        whole = self._joined(parameter, what) if mesh.pipeline.rank == owner else codec.blank(mesh.device)
        mesh.pipeline.broadcast(whole, owner, what=what).wait()
        return whole

    def packed_from(self, parameter: nn.Parameter, values: Tensor, before: Tensor | None) -> Tensor:
        """On rank 0: returns the packed form of a weight's new values, and keeps them as its original.

        The widened values of `before` change nothing, since quantizing them again would move them.
        """
        codec, dtype = self._codecs[parameter], self._registry.dtypes[parameter]
        if (packed := self.lent.get(parameter)) is not None:
            self._note(parameter, packed)
            return packed.to(self._mesh.device)
        if before is not None:
            widened = codec.decode(before, self._registry.master_dtype(parameter))
            if torch.equal(widened.to(dtype), values.to(widened.device, dtype)):
                return before
        kept = values.detach().to(HOST, self._registry.origins[parameter][1], copy=before is not None)
        self.originals[parameter] = lambda: kept
        packed = self.encode(parameter, kept.__getitem__)
        self._note(parameter, packed)
        return packed

    def give_back(self, holders: Holders, *, widens_all: bool) -> dict[nn.Parameter, Tensor]:
        """Returns each weight's original, or else its widened values, and packs the `lent` ones again. Collective.

        Without `widens_all`, a weight that came on the meta device gets nothing, since the widened model may not fit.
        """
        mesh, registry, values = self._mesh, self._registry, {}
        for parameter, codec in self._codecs.items():
            if parameter in registry.came_on_meta and not widens_all:
                continue
            packed = codec.blank(HOST) if mesh.idle else self.gather(parameter, holders[parameter][0])
            if parameter in self.lent:
                whole = self.lent[parameter] = packed.to(HOST)
            else:
                dtype = registry.origins[parameter][1]
                if mesh.rank:
                    whole = torch.empty(codec.shape, dtype=dtype, device=HOST)
                else:
                    original = self.originals.get(parameter)
                    whole = (original() if original else codec.decode(packed, dtype)).to(HOST).contiguous()
                values[parameter] = whole
            mesh.host.broadcast(whole, 0, what=f"broadcast of {self._names[parameter]}").wait()
        return values

    def give_back_own(self) -> None:
        """After an error: packs those `lent` weights again that this rank holds whole."""
        for parameter, (bucket, index) in self.places.items():
            if parameter in self.lent and bucket.stage < 3 and parameter not in self._registry.splits:
                self.lent[parameter] = bucket.layout.whole(bucket.full, index).to(HOST)

    def read_originals_from(self, parameter: nn.Parameter, read: Reader, source: str) -> None:
        self.originals[parameter] = partial(self._verified, parameter, read, source)

    def is_quantized_from(self, parameter: nn.Parameter, values: Tensor) -> bool:
        checksum = self._codecs[parameter].checksum(self.encode(parameter, values.__getitem__))
        return checksum == self.checksums[self._names[parameter]]

    def _verified(self, parameter: nn.Parameter, read: Reader, source: str) -> Tensor:
        if not self.is_quantized_from(parameter, values := read(())):
            raise UsageError(
                f"the export takes {self._names[parameter]} from {source}, whose files have changed since the start; "
                "restore them and export again"
            )
        return values

    def _joined(self, parameter: nn.Parameter, what: str) -> Tensor:
        bucket, index = self.places[parameter]
        mesh, codec, ours = self._mesh, self._codecs[parameter], bucket.whole(index, torch.uint8)
        if (split := self._registry.splits.get(parameter)) is None:
            return ours
        whole = codec.blank(mesh.device)
        for part in range(split.parts):
            window = codec.window(split.dim, split.runs(part))
            packed = ours if part == split.part else window.blank(mesh.device)
            split.group(mesh).broadcast(packed, part, what=what).wait()
            window.paste(packed, whole)
        return whole
