"""Builds a job's model on the meta device, with its adapter."""

from dataclasses import dataclass
from typing import Any

from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.model.adapter_files import AdapterFiles
from phalanx.finetune.model.base_files import BaseFiles, open_files, require_all_weights
from phalanx.finetune.model.lora import with_adapter
from phalanx.finetune.model.lora_config import LoraConfig
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.finetune.model.special_tokens import SpecialTokens, untrained_tokens
from phalanx.finetune.vision.sources import image_tokens


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """What it takes to build a job's model, and to export it."""

    job: JobConfig  # as it was given
    source: ModelSource
    base: BaseFiles
    tokens: SpecialTokens
    lora_tokens: list[int] | None = None  # whose embeddings the adapter trains; None until they are chosen
    is_resumed: bool = False  # so a checkpoint has every weight that the files lack
    adapter: AdapterFiles | None = None  # that the job goes on from
    kept_lora: dict[str, Any] | None = None  # keys of `lora` that an earlier run has resolved

    @property
    def lora(self) -> LoraConfig | None:
        """The job's `lora` section, with what an earlier run or its adapter decides."""
        lora = self.job.lora and self.job.lora.model_copy(update=self.kept_lora)
        return self.adapter.resolve(lora) if lora and self.adapter else lora


def build_model(inputs: ModelInputs) -> tuple[Any, Any]:
    """Returns the base model, and the model to train: the same one, or peft's wrapper around it."""
    job, source = inputs.job, inputs.source
    base = source.empty_model()
    if not (job.from_scratch or inputs.is_resumed):
        require_all_weights(base, source)
    if not (lora := inputs.lora):
        return base, base
    model = with_adapter(base, lora, source.task, inputs.lora_tokens or (), source.revision)
    if inputs.adapter:
        inputs.adapter.load_into(model, open_files(model, source))
    return base, model


def choose_lora_tokens(inputs: ModelInputs) -> list[int]:
    """Returns the tokens whose embeddings the adapter is to train, which include the job's special tokens."""
    job, source = inputs.job, inputs.source
    model: Any = source.empty_model()
    vocabulary, embeddings = source.tokenizer.get_vocab(), len(model.get_input_embeddings().weight)
    own = {*source.new_tokens, *(vocabulary[token] for token in job.special_tokens)}
    if not (job.lora and isinstance(named := job.lora.tokens, list)):
        return sorted(own | set(untrained_tokens(model, source, inputs.tokens)) - image_tokens(source))
    if unknown := [token for token in named if vocabulary.get(token, embeddings) >= embeddings]:
        raise ConfigError(f"lora.tokens: {source.name} has no token {unknown[0]!r}")
    return sorted(own.union(vocabulary[token] for token in named))
