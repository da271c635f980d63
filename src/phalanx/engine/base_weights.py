"""The frozen weights that a checkpoint leaves out, since the base model has them. It holds their fingerprints.

Invariant: a weight is left out only if it has the very values that it started with, and their files are untouched.
A load accepts only those values, whether the engine has them already or reads them from the files.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint import fingerprints
from phalanx.checkpoint.hf.locate import Source, entry_file
from phalanx.checkpoint.hf.new_tokens import WithNewTokens
from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.hf.shadow_copies import shadow_copy
from phalanx.checkpoint.hf.weight_files import files_of
from phalanx.checkpoint.lazy import Slices
from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shared_errors import BUILDING
from phalanx.errors import Error, UsageError, some
from phalanx.parallel.zero import ShardedModel

Read = Callable[[Slices], Tensor]


class BaseWeights:
    """Its methods are collective. Parameters go by their first names, as in a checkpoint."""

    def __init__(self, mesh: Mesh, zero: ShardedModel, source: Source | None) -> None:
        """`source` is the engine's `weights`."""
        self._mesh, self._zero = mesh, zero
        self._entry = None if source is None else entry_file(source).absolute()
        self._source = source if isinstance(source, WithNewTokens) else self._entry
        self._stamp = _stamp(self._entry)
        self._has_warned = False
        self.at_start: dict[str, int] = {}  # the fingerprints of the base model's frozen weights

    def remember(self, is_of_base: Callable[[nn.Parameter], bool]) -> None:
        """Notes the values that these parameters have now as the base model's, unless they train."""
        registry, trained = self._zero.registry, self._zero.registry.ever_trained
        names = [
            name
            for name, parameter in self.parameters().items()
            if parameter not in trained
            and is_of_base(parameter)
            and registry.origins[parameter][1] in fingerprints.TYPES
        ]
        self.at_start = self._fingerprints(names, BUILDING)

    def unchanged(self, call: str, *, include_frozen: bool) -> dict[str, Any]:
        """Returns what a checkpoint says in place of the weights that it can leave out."""
        parameters, trained = self.parameters(), self._zero.registry.ever_trained
        names = [name for name in self.at_start if name in parameters and parameters[name] not in trained]
        names = [] if include_frozen else names
        if names and any(self._mesh.host.exchange(_stamp(self._entry) != self._stamp, what=call)):
            if self._entry and not self._has_warned:
                self._mesh.warn(f"the files in {self._entry.parent} have changed, so checkpoints now hold all weights")
            self._has_warned, names = True, []
        same = {name: value for name, value in self._fingerprints(names, call).items() if value == self.at_start[name]}
        return {
            "fingerprints": same,
            "quantized": self._zero.quantized.checksums,
            "source": self._entry and str(self._entry),
        }

    def to_read(self, saved: Mapping[str, Any], call: str) -> dict[str, Read]:
        """Returns how to read those left-out weights that the engine does not have. Raises if no files have them."""
        wanted, quantized = saved["fingerprints"], self._zero.quantized.checksums
        if unlike := [
            name for name in quantized | saved["quantized"] if quantized.get(name) != saved["quantized"].get(name)
        ]:
            cause = "another base model" if quantized and saved["quantized"] else "another setting of `quantize`"
            raise UsageError(f"it was made with {cause}: the quantized weights differ in {some(unlike)}")
        ours = self._fingerprints(wanted, call)
        if not (names := [name for name in wanted if ours.get(name) != wanted[name]]):
            return {}
        readers: dict[str, Read] = {}
        if fault := next(filter(None, run_or_raise(self._mesh.host, call, self._open(names, saved, readers))), None):
            origin = f"the model that was in {Path(saved['source']).parent}" if saved["source"] else "the same model"
            raise UsageError(f"it leaves out its base model's frozen weights, and {fault}; start from {origin}")
        return readers

    def _open(self, names: list[str], saved: Mapping[str, Any], readers: dict[str, Read]) -> LocalWork:
        """Fills `readers`, or returns why the files do not have the weights. Each rank checks some of them."""
        registry, host = self._zero.registry, self._mesh.host
        if not (source := self._source or (saved["source"] and Path(saved["source"]))):
            return f"this model has other values in {some(names)}"

        def empty(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                return torch.empty(registry.shapes[tensor], dtype=registry.origins[tensor][1], device="meta")
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        model = shadow_copy(registry.model, empty)
        try:
            files = Pretrained(model, source)
        except (Error, OSError) as error:
            return f"they cannot be read: {error}"
        for number, name in enumerate(names):
            parameter = model.get_parameter(name)
            readers[name] = partial(files.read, parameter)
            if number % host.size == host.rank and not (
                files.holds(parameter)
                and fingerprints.whole_fingerprint(parameter.shape, readers[name]) == saved["fingerprints"][name]
            ):
                return f"{source} has other values for {name}"
            yield
        return None

    def parameters(self) -> dict[str, nn.Parameter]:
        """Returns those that a checkpoint describes. Quantized ones have no shards, and are never in one."""
        quantized = self._zero.registry.codecs
        return {names[0]: parameter for parameter, names in self._zero.names.items() if parameter not in quantized}

    def _fingerprints(self, names: Collection[str], call: str) -> dict[str, int]:
        """Leaves out a parameter that the script has pointed at other memory."""
        if not names:
            return {}
        by_rank = run_or_raise(self._mesh.host, call, self._own_fingerprints(set(names)))
        parts = {name: [own[name] for own in by_rank if name in own] for name in names}
        return {name: fingerprints.total(each) for name, each in parts.items() if None not in each}

    def _own_fingerprints(self, names: set[str]) -> LocalWork:
        displaced = set(self._zero.registry.displaced())
        own: dict[str, int | None] = {}
        for shard in self._zero.shards:
            if (name := shard.placement.names[0]) in names and shard.owned and shard.master.numel:
                is_displaced = shard.parameter in displaced
                own[name] = None if is_displaced else fingerprints.shard_fingerprint(shard, self._mesh.device)
                yield
        return own


def _stamp(entry: Path | None) -> list[tuple[int, int]] | None:
    """Returns a value that changes when the files do."""
    try:
        statuses = [path.stat() for path in (entry, *files_of(entry))] if entry else []
    except (Error, OSError):
        return None
    return [(status.st_size, status.st_mtime_ns) for status in statuses]
