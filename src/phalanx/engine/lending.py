"""The internal interface for a script that works on whole parameters under ZeRO-3. It is not public."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from phalanx.checkpoint.safetensors_writer import file_bytes
from phalanx.engine.internals import EngineInternals
from phalanx.errors import UsageError, some
from phalanx.record import recorder


class Lender(EngineInternals):
    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._parts.zero.names

    def master(self, parameter: nn.Parameter, call: str) -> Tensor:
        """Returns a whole copy of the master weights on the CPU. Collective."""
        with recorder.call(call, self._timeout):
            self._parts.state.begin_reading(call)
            return self._parts.zero.whole(parameter)

    def set_masters(self, values: dict[nn.Parameter, Tensor], call: str) -> None:
        """Sets these parameters to rank 0's whole values. Collective."""
        zero = self._parts.zero
        with recorder.call(call, self._timeout):
            self._parts.state.begin_reading(call)
            zero.prepare_write()
            for parameter, value in values.items():
                zero.put(parameter, value)
            zero.finish_write()

    @contextmanager
    def lending(self, parameters: Sequence[nn.Parameter], writer: int | None, call: str) -> Iterator[None]:
        """Makes the parameters plain and whole inside the block, and then keeps what `writer` changed. Collective.

        Without a writer, a change is kept if all ranks have made it alike, and is an error otherwise.
        """
        parts, device = self._parts, self._engine.device
        with recorder.call(call, self._timeout):
            parts.state.begin_reading(call)
            values = [self.gather(parameter).to(device) for parameter in parameters]
        names, before = [parts.zero.names[parameter][0] for parameter in parameters], list(map(_checksum, values))
        with ExitStack() as undo:
            undo.enter_context(parts.zero.registry.allowing_state_dicts())
            nodes = []  # a node lives only while someone holds it
            for name, parameter, value in zip(names, parameters, values, strict=True):
                undo.enter_context(parts.zero.registry.lending(parameter, value))
                if parameter.requires_grad:
                    nodes.append(get_gradient_edge(parameter).node)
                    nodes[-1].register_prehook(partial(_refuse_gradient, name, call))
            yield
            values = [parameter.data for parameter in parameters]  # the script may have assigned to it
        with recorder.call(call, self._timeout):
            by_rank = parts.mesh.sync.synchronize(f"the end of {call}", list(map(_checksum, values)))
        if writer is None and (
            odd := [name for name, *sums in zip(names, *by_rank, strict=True) if len(set(sums)) > 1]
        ):
            raise UsageError(f"the ranks have changed {some(odd)} differently in {call}; name one as modifier_rank")
        changes = zip(parameters, values, before, by_rank[writer or 0], strict=True)
        for parameter, value in [(parameter, value) for parameter, value, old, new in changes if old != new]:
            self._write(parameter, value, writer or 0, call)

    def _write(self, parameter: nn.Parameter, value: Tensor, writer: int, call: str) -> None:
        """Elements that the script has left alone keep the bits of their master weights."""
        master, value = self.master(parameter, call), value.cpu().contiguous()
        self._parts.mesh.host.broadcast(value, writer, what=call).wait()
        self.set_masters({parameter: torch.where(master.to(value.dtype) == value, master, value)}, call)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(file_bytes(tensor.cpu()))


def _refuse_gradient(name: str, call: str, _: Any) -> NoReturn:
    raise UsageError(
        f"the loss used {name} inside {call}, so its gradient would be lost; use the parameter outside that block, "
        "where the engine gathers it by itself"
    )
