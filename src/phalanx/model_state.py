"""A model's state as its user knows it: whole, and under its own names. Every method is collective."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from phalanx.checkpoint import Saver, export_model, share_buffers, split_state, whole_state
from phalanx.checkpoint.contents import Request
from phalanx.checkpoint.origin import Origin
from phalanx.conveyor import Conveyor, share_stage_buffers
from phalanx.mesh import Mesh
from phalanx.zero import Player, ShardedModel


class ModelState:
    def __init__(
        self,
        mesh: Mesh,
        player: Player,
        zero: ShardedModel,
        saver: Saver,
        conveyor: Conveyor | None,
        origin: Origin | None,
    ) -> None:
        self.origin = origin  # of the model's first weights
        self._mesh, self._player, self._zero, self._saver, self._conveyor = mesh, player, zero, saver, conveyor

    def read(self) -> dict[str, Any]:
        entries = self.begin_reading("engine.full_state_dict()")
        return whole_state(entries, {p: self._zero.whole(p) for p in self._zero.names}, self._mesh)

    def read_on_main(self, call: str, *, frozen: bool) -> dict[str, Any]:
        """In the compute type, with the parameters on rank 0 only, and frozen ones only if `frozen`."""
        entries = self.begin_reading(call)
        weights: dict[nn.Parameter, Tensor] = {}
        for parameter in self._zero.names:
            if parameter.requires_grad or frozen:
                whole = self.whole(parameter)
                weights |= {parameter: whole.cpu()} if self._mesh.rank == 0 else {}
        return {name: value for name, value in whole_state(entries, weights, self._mesh).items() if value is not None}

    def write(self, state: Mapping[str, Any]) -> None:
        zero, custody = self._zero, self._zero.custody
        entries = custody.state_entries()
        self._player.meet_after("engine.load_state_dict()", lambda: bool(split_state(entries, custody.shapes, state)))
        values, rest = split_state(entries, custody.shapes, state)
        self._saver.finish()
        zero.prepare_write()
        for parameter in zero.names:
            if parameter in values:
                zero.put(parameter, values[parameter])
        zero.finish_write()
        custody.model.load_state_dict(rest, strict=False)
        share_buffers(custody.model, self._mesh)

    def export(self, folder: str | PathLike[str], *, merge: bool) -> None:
        entries, custody = self.begin_reading("engine.export()"), self._zero.custody
        dtypes = {parameter: dtype for parameter, (_, dtype) in custody.origins.items()}
        path = Path(folder).expanduser()
        request = Request(custody.model, entries, merge, custody.ever_trained, self.origin)
        export_model(request, dtypes, custody.shapes, self._zero.gather, self._mesh, path)

    def begin_reading(self, call: str) -> dict[str, Any]:
        """The model's state dict with its own parameters in it, once every value is settled."""
        self._player.meet(call)
        self._saver.finish()
        self._zero.require_whole()
        self._zero.prepare_read()
        share_stage_buffers(self._conveyor, self._mesh, self._zero.custody)
        return self._zero.custody.state_entries()

    def whole(self, parameter: nn.Parameter) -> Tensor:
        """A copy on every rank, in the compute type."""
        return self._zero.whole(parameter, self._zero.custody.dtypes[parameter])
