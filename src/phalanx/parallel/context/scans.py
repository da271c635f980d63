"""Runs DeltaNet, Mamba and short convolutions on a rank's tokens.

The layer's own code runs, and so do transformers' kernels. Only the calls that mix tokens communicate. A convolution
gets the few tokens before the rank's first, its halo. A scan is independent for each head, so the ranks trade their
tokens of all heads for all tokens of some heads, and back. Either way a rank keeps its share of the activations.
"""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phalanx.distributed.layout import even_run
from phalanx.model.packing import Documents, documents_of, run_by_document
from phalanx.model.packing.state_functions import (
    CONVOLUTION,
    DELTA_RULES,
    MAMBA_2_SCAN,
    convolve_by_document,
    with_wrapped_functions,
)
from phalanx.parallel.context.collectives import all_to_all
from phalanx.parallel.context.cut import Cut

Function = Callable[..., Any]


class _Call(NamedTuple):
    cut: Cut
    documents: Documents | None  # of the whole batch, if the layer keeps them apart


_CALL: ContextVar[_Call] = ContextVar("the layer's call")


def has_known_scans(layer: nn.Module) -> bool:
    return _copy_of(type(layer).forward) is not None


def run_scans(cut: Cut, layer: nn.Module, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a copy of the `forward` of the layer's class, in which its convolution and its scan are ours."""

    def own(value: Any) -> Any:
        is_padding_mask = isinstance(value, Tensor) and value.shape == (cut.batch, cut.length)
        return cut.own_argument(value, 1) if is_padding_mask else value

    forward = _copy_of(type(layer).forward)
    assert forward is not None
    token = _CALL.set(_Call(cut, documents_of(layer)))
    try:
        return forward(layer, *map(own, args), **{name: own(value) for name, value in kwargs.items()})
    finally:
        _CALL.reset(token)


@cache
def _copy_of(forward: Function) -> Function | None:
    wrappers: dict[str, Function] = {
        CONVOLUTION: _convolve,
        **dict.fromkeys(DELTA_RULES, _delta_rule),
        MAMBA_2_SCAN: _mamba_2_scan,
        "mamba_scan_forward": _mamba_scan,
        "mamba_selective_scan": _selective_scan,
        # These kernels fuse the whole layer. None tells it that they are not installed.
        **dict.fromkeys(("mamba_inner_fn", "mamba2_split_conv1d_scan_combined"), lambda *_, **__: None),
    }
    return with_wrapped_functions(forward, wrappers)


def _convolve(convolve: Function, conv: nn.Conv1d, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Convolves `hidden` [batch, channels, tokens] together with its halo."""
    cut, documents = _CALL.get()
    extended = _with_halo(cut, hidden, (conv.kernel_size[0] - 1) * conv.dilation[0])
    halo = extended.shape[2] - hidden.shape[2]
    start, stop = cut.span.start - halo, cut.span.stop
    if kwargs.get("seq_idx") is not None:
        kwargs["seq_idx"] = cut.whole_argument(kwargs["seq_idx"])[:, start:stop].contiguous()
    if documents:
        convolve = partial(convolve_by_document, convolve, documents=documents.between(start, stop))
    return convolve(conv, extended, *args, **kwargs)[:, :, halo:]


def _with_halo(cut: Cut, hidden: Tensor, width: int) -> Tensor:
    """Prepends up to `width` earlier tokens to `hidden` [batch, channels, tokens]. They may come from several ranks."""
    starts, rank = [0, *accumulate(cut.lengths)], cut.group.rank

    def count(source: int, target: int) -> int:
        """How many of its last tokens one rank gives to another."""
        wanted = starts[source + 1] - max(starts[target] - width, starts[source])
        return max(wanted, 0) if source < target else 0

    sent = [count(rank, other) for other in range(cut.group.size)]
    received = [count(other, rank) for other in range(cut.group.size)]
    tokens = hidden.permute(2, 0, 1)
    halo = all_to_all(torch.cat([tokens[len(tokens) - n :] for n in sent]), cut.group, sent, received, cut.label)
    return torch.cat([halo.transpose(0, 1), hidden.mT], 1).mT  # channels last, as the layers' projections leave it


class _Heads:
    """Shares the heads of a scan among the ranks. A rank that would have none repeats the last, in vain."""

    def __init__(self, count: int) -> None:
        self._cut, self._documents = _CALL.get()
        size = self._cut.group.size
        runs = [even_run(count, size, rank) for rank in range(size)]
        self._count, self._kept = count, [length for _, length in runs]
        self._heads = [range(start, start + length) or range(count - 1, count) for start, length in runs]

    def own(self, weight: Tensor | None) -> Any:
        """Returns this rank's heads of a weight [heads, ...]."""
        heads = self._heads[self._cut.group.rank]
        return None if weight is None else weight[heads.start : heads.stop]

    def run(self, scan: Function, *tensors: Tensor, **options: Any) -> Tensor:
        """Calls `scan` on whole sequences of this rank's heads. All tensors are [batch, tokens, heads, ...].

        An input may have fewer heads, each of which serves a group of the scan's.
        """
        wholes = [self._to_heads(tensor) for tensor in tensors]
        options = {name: self._cut.whole_argument(value) for name, value in options.items()}
        if self._documents:
            return self._to_tokens(run_by_document(self._documents, scan, wholes, options))
        return self._to_tokens(scan(*wholes, **options))

    def _to_heads(self, part: Tensor) -> Tensor:
        cut, heads_per_group = self._cut, self._count // part.shape[2]
        shares = [_groups_of(part, heads, heads_per_group).transpose(0, 1) for heads in self._heads]
        own = shares[cut.group.rank].shape[1:]
        sent, received = [share.numel() for share in shares], [length * own.numel() for length in cut.lengths]
        flat = all_to_all(torch.cat([share.flatten() for share in shares]), cut.group, sent, received, cut.label)
        return flat.view(cut.length, *own).transpose(0, 1).contiguous()

    def _to_tokens(self, whole: Tensor) -> Tensor:
        cut, rank = self._cut, self._cut.group.rank
        rows = whole[:, :, : self._kept[rank]].transpose(0, 1).flatten(0, 2)
        sent = [length * cut.batch * self._kept[rank] for length in cut.lengths]
        received = [cut.lengths[rank] * cut.batch * kept for kept in self._kept]
        parts = all_to_all(rows, cut.group, sent, received, cut.label).split(received)
        shaped = [part.unflatten(0, (cut.lengths[rank], cut.batch, -1)) for part in parts if len(part)]
        return torch.cat([part.transpose(0, 1) for part in shaped], 2)


def _groups_of(tensor: Tensor, heads: range, heads_per_group: int) -> Tensor:
    """Returns the groups, along dimension 2, that serve these heads. If they do so unevenly, one for each head."""
    groups = Counter(head // heads_per_group for head in heads) if heads_per_group > 1 else None
    if groups is None or len(set(groups.values())) == 1:
        return tensor[:, :, heads[0] // heads_per_group : heads[-1] // heads_per_group + 1]
    return torch.cat([tensor[:, :, group : group + 1] for group in groups.elements()], 2)


def _delta_rule(
    rule: Function, query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def scan(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Tensor:
        return rule(query, key, value, g=g, beta=beta, **options)[0]

    return _Heads(value.shape[2]).run(scan, query, key, value, g, beta, **options), None


class _Narrowed:
    """Stands for a module in a scan, which reads its weights and sizes from it."""

    def __init__(self, module: nn.Module, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _mamba_2_scan(
    original: Function, module: Any, hidden: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **options: Any
) -> Tensor:
    heads = _Heads(dt.shape[2])
    weights = {name: heads.own(getattr(module, name)) for name in ("A_log", "D", "dt_bias")}

    def scan(hidden: Tensor, b: Tensor, c: Tensor, dt: Tensor, **options: Any) -> Tensor:
        sizes = {"num_heads": dt.shape[2], "n_groups": b.shape[2], "intermediate_size": hidden.shape[2:].numel()}
        inputs = hidden.flatten(2), b.flatten(2), c.flatten(2), dt
        return original(_Narrowed(module, **weights, **sizes), *inputs, cache, **options).reshape(hidden.shape)

    b, c = (each.unflatten(2, (-1, module.ssm_state_size)) for each in (b, c))
    return heads.run(scan, hidden.unflatten(2, (dt.shape[2], -1)), b, c, dt, **options).flatten(2)


def _mamba_scan(
    original: Function,
    module: Any,
    hidden: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    *rest: Any,
    **_: Any,
) -> Tensor:
    """Each of Mamba-1's channels is a head. `hidden`, `dt` and `gate` are [batch, channels, tokens]."""
    heads = _Heads(hidden.shape[1])
    dt_proj = _Narrowed(module.dt_proj, bias=heads.own(module.dt_proj.bias))
    narrowed = _Narrowed(module, A_log=heads.own(module.A_log), D=heads.own(module.D), dt_proj=dt_proj)

    def scan(hidden: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor) -> Tensor:
        return original(narrowed, hidden.mT, dt.mT, b[:, :, 0], c[:, :, 0], gate.mT, *rest).mT

    return heads.run(scan, hidden.mT, dt.mT, b[:, :, None], c[:, :, None], gate.mT).mT


def _selective_scan(
    original: Function, hidden: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, *, z: Tensor, **options: Any
) -> Tensor:
    """Mamba-1's kernel, which Zamba calls by itself. All inputs but `a` have the tokens last."""
    heads = _Heads(hidden.shape[1])
    a, options = heads.own(a), options | {name: heads.own(options.get(name)) for name in ("D", "delta_bias")}

    def scan(hidden: Tensor, dt: Tensor, b: Tensor, c: Tensor, z: Tensor) -> Tensor:
        return original(hidden.mT, dt.mT, a, b[:, :, 0].mT, c[:, :, 0].mT, z=z.mT, **options).mT

    return heads.run(scan, hidden.mT, dt.mT, b.mT[:, :, None], c.mT[:, :, None], z.mT).mT
