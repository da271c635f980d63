"""Maps a Hugging Face model's own names to the keys in its files, by transformers' conversion mapping.

Most keys are only renamed, and are read in place. The rest go through a converter in groups, such as all the
experts of a layer. A group is first converted on the meta device, which tells its results' names and shapes.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from phalanx.checkpoint.lazy import Latest, LazyTensor, Slices
from phalanx.errors import UsageError, failing_as, some
from phalanx.model.huggingface import is_hugging_face


@dataclass
class Match:
    """A file's tensors under the model's names."""

    found: dict[str, LazyTensor] = field(default_factory=dict)
    unmatched: dict[str, str] = field(default_factory=dict)  # each key, and the name that it would have
    transforms: list[Any] = field(default_factory=list)  # those that were needed
    conversions: dict[str, "Conversion"] = field(default_factory=dict)  # of the names that were not only renamed


@dataclass
class Conversion:
    """One run of a converter. `sources` are the keys that match each of its patterns, in order."""

    model: Any
    converter: Any
    name: str
    sources: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)

    @property
    def tensors(self) -> list[LazyTensor]:
        return [tensor for sources in self.sources.values() for tensor in sources.values()]

    def applied_to(self, other: Callable[[LazyTensor], LazyTensor]) -> dict[str, LazyTensor]:
        """Returns the results for other sources, such as the scales of quantized ones."""
        sources = {pattern: {key: other(t) for key, t in found.items()} for pattern, found in self.sources.items()}
        return replace(self, sources=sources).results(Latest())

    def results(self, latest: Latest) -> dict[str, LazyTensor]:
        whole = partial(self._convert, lambda source: source.read(()))
        results = {}
        for name, like in self._convert(LazyTensor.on_meta).items():
            read = self._read_stacked if self._stacks() else partial(latest.read, whole, name)
            results[name] = LazyTensor(like.dtype, tuple(like.shape), read)
        return results

    def _stacks(self) -> bool:
        """Whether row i of the result comes from source i of each pattern alone, as with experts."""
        first, *rest = self.converter.operations
        joins = all(is_hugging_face(step, "Concatenate") and step.dim > 0 for step in rest)
        return is_hugging_face(first, "MergeModulelist") and first.dim == 0 and joins

    def _read_stacked(self, region: Slices) -> Tensor:
        [values] = self._convert(lambda source: source.read(()), *region[:1]).values()
        return values[(slice(None), *region[1:])]

    def _convert(self, value: Callable[[LazyTensor], Tensor], among: slice = slice(None)) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for key in list(sources)[among]:
                converter.add_tensor(self.name, key, pattern, value(sources[key]))
        keys = [key for sources in self.sources.values() for key in sources]
        with failing_as(UsageError, f"{some(keys)} cannot be converted to {self.name}"):
            results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def match_keys(model: Any, names: Iterable[str], stored: Mapping[str, LazyTensor]) -> Match:
    """What `from_pretrained` would load from `stored` into each of `names`. Other models' keys are their names."""
    known, match = dict.fromkeys(names, True), Match()
    if not is_hugging_face(model, "PreTrainedModel"):
        match.found = {key: tensor for key, tensor in stored.items() if key in known}
        match.unmatched = {key: key for key in stored if key not in known}
        return match
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(transforms)
    groups: dict[str, Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:  # the file has the model's own names
            name, pattern = key, None
        if name not in known:
            match.unmatched[key] = name
        elif pattern is None:
            match.found.setdefault(name, stored[key])
        else:
            _group(groups, model, converters, name, pattern)[key] = stored[key]
    latest = Latest()
    for group in groups.values():
        for name, result in group.results(latest).items():
            if name in known:
                match.found[name], match.conversions[name] = result, group
            else:
                match.unmatched[name] = name
    match.transforms = [transform for transform in transforms if transform.was_used()]
    return match


def to_file_keys(model: Any, state: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """What `save_pretrained` would write: the form that the model was loaded from, or else the usual one."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key

    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:  # whether a prefix was dropped on loading cannot be known
        usual = get_model_conversion_mapping(model, add_legacy=False)
        transforms = [transform for transform in usual if not is_hugging_face(transform, "PrefixChange")]
    renamings, converters = _by_kind([transform.reverse_transform() for transform in reversed(transforms)])

    def renamed(name: str) -> str:
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    stored, latest = {}, Latest()
    groups: dict[str, Conversion] = {}
    for name in sorted(state, key=dot_natural_key):
        attempts = (converter.rename_source_key(name) for converter in converters)
        key, pattern = next((attempt for attempt in attempts if attempt[1] is not None), (name, None))
        if pattern is None:
            stored[renamed(name)] = state[name]
        else:
            _group(groups, model, converters, key, pattern)[name] = state[name]
    for group in groups.values():
        stored |= {renamed(key): result for key, result in group.results(latest).items()}
    return stored


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [transform for transform in transforms if is_hugging_face(transform, "WeightRenaming")]
    return renamings, [transform for transform in transforms if is_hugging_face(transform, "WeightConverter")]


def _group(
    groups: dict[str, Conversion], model: Any, converters: list[Any], name: str, pattern: str
) -> dict[str, LazyTensor]:
    """Where the sources of `name` that match `pattern` are collected."""
    if name not in groups:
        converter = next(converter for converter in reversed(converters) if pattern in converter.source_patterns)
        groups[name] = Conversion(model, converter, name)
    return groups[name].sources.setdefault(pattern, {})
