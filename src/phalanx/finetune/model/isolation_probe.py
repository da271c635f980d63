"""Finds out by experiment which layers must see one document at a time, so that packing changes no result.

Some layers go by the sequence's length, or by a token's index in it, and do so only from thousands of tokens on. So the
experiment has the job's real length, up to twice the longest at which a model is known to change. It stays cheap by
running one sequence forward, and only until it has been through a block of each kind.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import Error
from phalanx.finetune.tasks.interface import ReadFp32
from phalanx.finetune.tasks.sft.probes import close, is_read_in_slices, probing
from phalanx.model.huggingface import inside_token_wrapper
from phalanx.model.packing import (
    Documents,
    Isolation,
    TokenMixers,
    calls_state_functions,
    find_mixers,
    isolate_documents,
    may_be_padded,
    may_take_boundaries,
    run_by_document,
    run_varlen,
    run_with_packed_projections,
    takes_position_ids,
)
from phalanx.model.patching import Order, wrap_method
from phalanx.record import recorder
from phalanx.runtime.device import upload
from phalanx.runtime.torch_private import tree_leaves, tree_map_only

_SHORT = 7  # the tokens that are compared at a document's end; odd, since layers pool keys in groups of 4 or more
_FILLER = 509  # the length of the documents that only take up room
_THRESHOLD = 16384  # tokens
_THRESHOLD_NAMES = ("original_max_position_embeddings", "floor_scale", "attention_chunk_size", "keep_window_size")
_WORDS = 61  # different tokens, from the middle of the vocabulary. As in real text, they repeat.
_SLICE = 4096  # the most tokens that a feed-forward layer gets at once, since its activations in fp32 are wide
_FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe", "mixer")  # their usual names, where they take no cache
Outputs = list[Tensor]  # for each watched layer, [tokens, features]


def choose_isolation(
    model: Any, read_fp32: ReadFp32, length: int, longest: int, *, in_blocks: bool
) -> Isolation | None:
    """Returns the cheapest isolation with which packed documents get their own results, or None if there is none.

    Without `in_blocks`, only layers outside the blocks can be isolated.
    """
    if not takes_position_ids(model):
        return None
    mixers = find_mixers(model)
    if not mixers.blocks:
        return Isolation([], [], [], [])
    if mixers.stateful and not in_blocks:
        return None
    with probing(model, read_fp32):
        experiment = _Experiment(model, mixers, length, longest)
        for isolation in _candidates(model, mixers, experiment.fastest_ways(), in_blocks):
            with ExitStack() as undo:
                isolate_documents(model, isolation, undo)
                if experiment.is_isolated():
                    return isolation
    return None


def _candidates(model: Any, mixers: TokenMixers, ways: dict[type, Any], in_blocks: bool) -> Iterator[Isolation]:
    """Stateful layers are always isolated, since one whose weights hide the leak today may show it after training."""
    names = {module: name for name, module in model.named_modules()}
    varlen, inside, padded = (
        [names[layer] for layer in mixers.stateful if ways[type(layer)] is way]
        for way in (run_varlen, run_with_packed_projections, run_by_document)
    )
    rotary = [names[layer] for layer in mixers.rotary]
    yield Isolation(varlen, padded, [], inside)
    if rotary:
        yield Isolation(varlen, padded, rotary, inside)
    if mixers.attention and in_blocks:
        paddable = [names[layer] for layer in mixers.attention if may_be_padded(layer)]
        others = [names[layer] for layer in mixers.attention if not may_be_padded(layer)]
        yield Isolation(varlen, padded + paddable, rotary + others, inside)


def _longest_threshold(config: Any) -> int:
    """Returns the greatest length at which the config has a layer change its behaviour, and at least `_THRESHOLD`."""
    rope = getattr(config, "rope_parameters", None) or {}
    tables = [vars(config), rope, *(each for each in rope.values() if isinstance(each, dict))]
    return max(_THRESHOLD, *(int(table.get(name) or 0) for table in tables for name in _THRESHOLD_NAMES))


class _SeenEnough(BaseException):
    """Unwinds `forward` after the last block of interest."""


class _Experiment:
    """Compares two documents of a full sequence with themselves alone: the longest, and a short one at the end."""

    def __init__(self, model: Any, mixers: TokenMixers, length: int, longest: int) -> None:
        self._model, self._stateful = model, mixers.stateful
        kinds = [_kind_of(block) for block in mixers.blocks]
        blocks = mixers.blocks[: max(map(kinds.index, kinds)) + 1]
        layers = {*mixers.attention, *mixers.stateful}
        self._last = blocks[-1]
        self._watched = [*dict.fromkeys(part for block in blocks for part in block.modules() if part in layers)]
        children = (pair for block in blocks for pair in block.named_children())
        self._feed_forward = [child for name, child in children if name in _FEED_FORWARD and child not in layers]
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        enough = 2 * _longest_threshold(model.config.get_text_config())  # one rank runs it, uncut and in fp32
        length, longest = min(length, enough), min(longest, enough)
        self._short = max(min(_SHORT, length // 3), 1)
        # A document may fill its sequence and still share a batch, so the short ones come on top if the model allows.
        total = length + 2 * self._short
        if limit > 0:
            total, longest = min(total, max(limit, length)), min(longest, limit)
        self._lengths = _fill(total, longest, self._short)
        embedding = inside_token_wrapper(model.get_input_embeddings())
        # Reading `weight` would make a large table whole in fp32.
        table = next(embedding.parameters()) if is_read_in_slices(embedding) else embedding.weight
        self._vocabulary, self._device = table.shape[0], table.device
        self._alone = [self._run([size], [size])[0] for size in (self._lengths[1], self._short)]

    def is_isolated(self) -> bool:
        try:
            packed = self._run(self._lengths, [sum(self._lengths[:2]), sum(self._lengths)])
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception:  # a layer has an argument that cannot be split by documents
            return False
        pairs = zip(tree_leaves(packed), tree_leaves(self._alone), strict=True)
        return all(close(alone, found) for found, alone in pairs)

    def fastest_ways(self) -> dict[type, Any]:
        """Returns, for each class of stateful layer, the fastest way to run it that keeps documents apart."""
        firsts = {type(layer): layer for layer in reversed(self._stateful)}
        calls: dict[nn.Module, Any] = {}

        def keep(layer: nn.Module, *call: Any) -> None:
            calls[layer] = call

        with ExitStack() as hooks:
            for layer in firsts.values():
                hooks.enter_context(layer.register_forward_pre_hook(keep, with_kwargs=True))
            if firsts:
                self._run([2 * self._short], [])
        documents = Documents(1, 2 * self._short, (0, self._short, 2 * self._short))
        ways: dict[type, Any] = dict.fromkeys(firsts, run_by_document)
        for layer, call in calls.items():
            faster: list[Any] = [run_varlen] if may_take_boundaries(layer) else []
            faster += [run_with_packed_projections] if calls_state_functions(layer) else []
            working = (way for way in faster if _stops_the_leak(way, layer, documents, *call))
            ways[type(layer)] = next(working, run_by_document)
        return ways

    def _run(self, lengths: Sequence[int], ends: Sequence[int]) -> list[Outputs]:
        """Runs one sequence of these documents. Returns the outputs for the last few tokens before each of `ends`."""
        positions = torch.cat([torch.arange(size) for size in lengths])
        seeds = torch.tensor(lengths).repeat_interleave(torch.tensor(lengths))  # so the length decides the text
        ids = (positions * 7 + seeds * 3) % min(_WORDS, self._vocabulary // 2) + self._vocabulary // 4
        inputs = {"input_ids": ids[None], **({"position_ids": positions[None]} if len(lengths) > 1 else {})}
        outputs: list[Outputs] = [[] for _ in ends]

        def keep(layer: nn.Module, _: Any, output: Any) -> None:
            recorder.progress()
            hidden = output[0] if isinstance(output, tuple | list) else output
            if hidden.shape[:2] == (1, len(ids)):
                for kept, end in zip(outputs, ends, strict=True):
                    kept.append(hidden[0, end - self._short : end].flatten(1).clone())
            if layer is self._last:
                raise _SeenEnough

        with ExitStack() as undo, suppress(_SeenEnough):
            for layer in (*self._watched, self._last):
                undo.enter_context(layer.register_forward_hook(keep))
            for layer in self._feed_forward if len(ids) > _SLICE else ():
                wrap_method(layer, "forward", _in_slices, undo, Order.ENTRY)
            # The engine then chooses the attention that it trains with, which needs no mask of length x length.
            undo.callback(setattr, self._model, "training", self._model.training)
            self._model.training = True
            self._model(**{key: upload(value, self._device) for key, value in inputs.items()}, use_cache=False)
        return outputs


def _in_slices(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer that treats each token by itself. Of further results, such as a router's, it returns the last."""
    if kwargs or len(args) != 1 or not isinstance(args[0], Tensor) or args[0].dim() != 3:
        return forward(*args, **kwargs)
    results = [forward(part) for part in args[0].split(_SLICE, dim=1)]
    if isinstance(results[0], Tensor):
        return torch.cat(results, dim=-2)
    return torch.cat([result[0] for result in results], dim=-2), *results[-1][1:]


def _fill(total: int, longest: int, short: int) -> list[int]:
    """Returns the lengths of a full sequence's documents: a short one, the longest, fillers, and a short one."""
    room = max(total - 2 * short, short)
    first = max(min(longest, room), short)
    ends = [0, *range(first, room, min(_FILLER, first)), room]
    return [short, *(end - start for start, end in pairwise(ends)), short]


def _kind_of(block: nn.Module) -> frozenset[Any]:
    """Returns a key that is equal for blocks with the same parts and switches, such as a layer's type."""
    parts = list(block.named_modules())
    switches = {
        (name, key, value)
        for name, part in parts
        for key, value in vars(part).items()
        if isinstance(value, str | None) or (isinstance(value, int) and value in (0, 1) and "layer_" not in key)
    }
    return frozenset({(name, type(part)) for name, part in parts} | switches)


def _stops_the_leak(way: Callable[..., Any], layer: nn.Module, documents: Documents, args: Any, kwargs: Any) -> bool:
    """Tries a way to run a layer in training and in evaluation, for which the layer may have other kernels."""
    parameters = inspect.signature(layer.forward).parameters.values()
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    has_mask = any(tensor.shape[:2] != (documents.batch, documents.length) for tensor in tensors)
    if has_mask or not any(each.kind is each.VAR_KEYWORD for each in parameters):
        return False

    # NaN shows a leak however small the weights are. Kernels may mask by multiplying, so they get large values.
    second, factor = documents.bounds[1], 10.0 if way is run_varlen else torch.nan

    def disturbed(tensor: Tensor) -> Tensor:
        first = tensor[:, :second]
        return torch.cat([first * factor, tensor[:, second:]], dim=1) if tensor.is_floating_point() else tensor

    def hidden(output: Any) -> Tensor:
        return (output[0] if isinstance(output, tuple) else output)[:, second:].flatten(2)

    args, kwargs = tree_map_only(Tensor, disturbed, (args, kwargs))
    try:
        for layer.training in (True, False):
            expected = hidden(run_by_document(documents, layer, args, kwargs))
            found = hidden(way(documents, MethodType(type(layer).forward, layer), args, kwargs))
            if not close(expected, found) or close(expected, hidden(layer(*args, **kwargs))):
                return False
    except Error:
        raise
    except Exception:  # transformers refuses boundaries where it has only its own fallback
        return False
    finally:
        layer.training = False
    return True
