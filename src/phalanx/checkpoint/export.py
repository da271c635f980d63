"""Streams a model into safetensors. Rank 0 writes, and calls on the others for one parameter at a time.

Invariant: files are finished and read back in a scratch folder, so none is ever seen half written.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.checkpoint.hf.adapters import ADAPTER_FILE
from phalanx.checkpoint.hf.export_plan import ExportPlan, ExportRequest, plan_export
from phalanx.checkpoint.hf.weight_files import ENTRY_FILES, stored_tensors
from phalanx.checkpoint.lazy import LazyTensor, Slices
from phalanx.checkpoint.safetensors_writer import RUN_BYTES, file_bytes, header, size_and_checksum, sync, write_file
from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.mesh import Mesh
from phalanx.errors import ClusterError, Error, UsageError, failing_as
from phalanx.record import recorder

Gather = Callable[[nn.Parameter, torch.dtype], Tensor]  # a whole master on the CPU; collective on the data ranks

CALL = "engine.export()"
_SCRATCH = ".export-"
_WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ENTRIES = (*ENTRY_FILES[:2], ADAPTER_FILE)


def export_model(
    request: ExportRequest,
    dtypes: Mapping[nn.Parameter, torch.dtype],
    shapes: Mapping[Any, torch.Size],
    gather: Gather,
    mesh: Mesh,
    folder: Path,
    original: Callable[[Tensor], Tensor | None] = lambda _: None,
) -> None:
    """Writes the model to a folder. `shapes` are the parameters' whole ones. Collective.

    On rank 0, `original` returns what a quantized parameter was before, if that is known.
    """
    relay = _Relay(dtypes, shapes, gather, mesh)

    def lazy(tensor: Tensor) -> LazyTensor:
        held = relay.lazy(tensor)

        def read(region: Slices) -> Tensor:
            values = original(tensor)
            return held.read(region) if values is None else values[region].to(held.dtype, copy=True)

        return replace(held, read=read)

    if mesh.rank == 0:
        relay.lead(write_export(partial(plan_export, request, lazy), folder))
    else:
        relay.follow()


class _Relay:
    """Rank 0's requests to the others: a parameter's number, to all-gather it, and last "done" or an error."""

    def __init__(
        self, dtypes: Mapping[nn.Parameter, torch.dtype], shapes: Mapping[Any, torch.Size], gather: Gather, mesh: Mesh
    ) -> None:
        self._shapes = shapes
        self._parameters, self._gather, self._mesh = list(dtypes.items()), gather, mesh
        self._numbers: dict[Tensor, int] = {parameter: number for number, parameter in enumerate(dtypes)}
        self._in_step = True

    def lazy(self, tensor: Tensor) -> LazyTensor:
        """Each read is a new copy. Buffers are rank 0's."""
        if (number := self._numbers.get(tensor)) is None:
            return LazyTensor(
                tensor.dtype, tuple(tensor.shape), lambda region: tensor.detach()[region].to("cpu", copy=True)
            )
        return LazyTensor(self._parameters[number][1], tuple(self._shapes[tensor]), partial(self._fetch, number))

    def lead(self, job: LocalWork) -> None:
        try:
            with failing_as(UsageError, "the model cannot be exported"):
                for _ in job:
                    recorder.progress()
        except (Error, OSError) as error:
            if self._in_step:  # otherwise the others are not listening
                self._send(error)
            raise
        finally:
            job.close()
        self._send("done")

    def follow(self) -> None:
        while (message := run_or_raise(self._mesh.host, CALL, None)[0]) != "done":
            if not self._mesh.idle:
                self._gather(*self._parameters[message])

    def _fetch(self, number: int, region: Slices) -> Tensor:
        self._send(number)
        self._in_step = False
        whole = self._gather(*self._parameters[number])
        self._in_step = True
        return whole[region]

    def _send(self, message: int | str | Exception) -> None:
        def job() -> LocalWork:
            yield
            if isinstance(message, Exception):
                raise message
            return message

        self._in_step = False
        run_or_raise(self._mesh.host, CALL, job())
        self._in_step = True


def write_export(make_plan: Callable[[], ExportPlan], folder: Path) -> LocalWork:
    """Writes the plan's files, in this process."""
    plan = make_plan()
    if plan.is_whole_model and (folder / "adapter_config.json").exists():
        raise UsageError(f"{folder} holds an adapter, which from_pretrained would add to this model; choose another")
    if not plan.is_whole_model and any((folder / name).exists() for name in ENTRY_FILES):
        raise UsageError(f"{folder} holds a model, to which from_pretrained would add this adapter; choose another")
    folder.mkdir(parents=True, exist_ok=True)
    for left_by_a_kill in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=_SCRATCH) as name:
        scratch = Path(name)
        plan.write_settings(scratch)
        for file, tensors in plan.files.items():
            yield from _write_checked(scratch / file, tensors)
        yield from _publish(scratch, folder)


def _write_checked(path: Path, tensors: Mapping[str, LazyTensor]) -> LocalWork:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # so that each one is aligned
    contents = {key: (tensor.dtype, tensor.shape) for key, tensor in ordered}

    def pieces() -> Iterator[bytes]:
        yield header(contents, {})
        for key, tensor in ordered:
            yield from _runs(key, tensor)

    seal = yield from write_file(path, pieces())
    if hasattr(os, "posix_fadvise"):  # so that it is read from the disk, and not from the page cache
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    same_bytes = (yield from size_and_checksum(path)) == seal
    if not same_bytes or {key: (t.dtype, t.shape) for key, t in stored_tensors(path).items()} != contents:
        raise ClusterError(f"{path.name} does not read back from {path.parent.parent} as it was written")


def _runs(key: str, tensor: LazyTensor) -> Iterator[bytes]:
    """Yields copies of a tensor's parts, so that the writer's hold on the last one does not keep the whole."""
    values = tensor.read(())
    if (values.dtype, values.shape) != (tensor.dtype, tensor.shape):
        raise UsageError(f"{key} should be {tensor.dtype} {tensor.shape}, but is {values.dtype} {tuple(values.shape)}")
    data = file_bytes(values)
    for start in range(0, len(data), RUN_BYTES):
        yield bytes(data[start : start + RUN_BYTES])


def _publish(scratch: Path, folder: Path) -> LocalWork:
    """Moves the files into place. Those that a loader opens first are removed first and arrive last."""
    written = sorted(path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file())
    for path in written:
        sync(scratch / path)
    entries = [path for path in written if path.name in _ENTRIES]
    changed = [path for path in written if path not in entries and not _is_same_text(scratch / path, folder / path)]
    earlier = [path.relative_to(folder) for path in folder.iterdir() if _WEIGHTS_FILE.fullmatch(path.name)]
    for path in [*earlier, *entries]:
        if path.name in _ENTRIES and (changed or path not in entries):  # otherwise one rename replaces the export
            (folder / path).unlink(missing_ok=True)
    for batch in (changed, entries):
        for path in batch:
            (folder / path).parent.mkdir(exist_ok=True)
            yield (scratch / path).replace(folder / path)
        for parent in {(folder / path).parent for path in batch}:
            sync(parent)
    for path in set(earlier) - set(written):
        (folder / path).unlink(missing_ok=True)
        yield


def _is_same_text(new: Path, old: Path) -> bool:
    return new.suffix != ".safetensors" and old.is_file() and old.read_bytes() == new.read_bytes()
