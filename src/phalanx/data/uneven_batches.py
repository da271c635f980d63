"""Keeps a script's own loaders in step: a rank that has run out gets empty batches, and runs the same loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from phalanx.distributed.journal import type_name
from phalanx.model.batch import count_samples, without_samples
from phalanx.record import recorder
from phalanx.runtime.signals import shield_worker


def pad_uneven_batches(
    batches: Iterable[Any], synchronize: Callable[[str, Any], list[Any]], *, idle: bool, timeout: float
) -> Iterator[Any]:
    """Yields this rank's batches, then empty ones for as long as any rank has more."""
    iterator, end = _with_shielded_workers(() if idle else batches), object()
    outline = last = None
    while True:
        with recorder.loading(timeout):
            batch = next(iterator, end)
        if batch is not end:
            outline, last = outline or _outline(batch), batch
        reports = synchronize("engine.batches()", [batch is not end, outline is not None])
        if not any(has_batch for has_batch, _ in reports):
            return
        if not all(has_outline for _, has_outline in reports):  # a rank with no data at all borrows the structure
            outlines = synchronize("engine.batches()", outline)
            outline = outline or next(filter(None, outlines))
        if batch is not end:
            yield batch
        else:
            yield _empty_batch(outline) if last is None else without_samples(last, count_samples(last))


def _with_shielded_workers(batches: Iterable[Any]) -> Iterator[Any]:
    if not isinstance(batches, DataLoader):
        return iter(batches)
    own, batches.worker_init_fn = batches.worker_init_fn, partial(shield_worker, batches.worker_init_fn)
    try:
        return iter(batches)
    finally:
        batches.worker_init_fn = own


def _outline(batch: Any) -> list[Any]:
    """A batch's structure, as JSON."""
    if isinstance(batch, Tensor):
        return ["tensor", [type_name(batch.dtype), [0, *batch.shape[1:]] if batch.dim() else []]]
    if isinstance(batch, Mapping):
        return ["dict", [[key, _outline(value)] for key, value in batch.items()]]
    if isinstance(batch, list | tuple):
        kind = "list" if isinstance(batch, list) else "tuple"
        return [kind, [_outline(item) for item in batch if not isinstance(item, str) or not isinstance(batch[0], str)]]
    return ["value", batch if isinstance(batch, int | float | str) else None]


def _empty_batch(outline: Any) -> Any:
    kind, content = outline
    if kind == "tensor":
        return torch.zeros(content[1], dtype=getattr(torch, content[0]))
    if kind == "dict":
        return {key: _empty_batch(value) for key, value in content}
    if kind == "value":
        return content
    return (list if kind == "list" else tuple)(map(_empty_batch, content))
