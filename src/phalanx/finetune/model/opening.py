"""Opens the model that a job names, with the job's changes to its tokenizer."""

import copy
from dataclasses import replace
from typing import Any

from phalanx.errors import ConfigError, failing_as
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.template import use_own_template
from phalanx.finetune.model.adapter_files import AdapterFiles, open_adapter
from phalanx.finetune.model.adapter_tokenizer import add_adapters_tokens, use_adapters_template
from phalanx.finetune.model.pretrained import ModelSource, open_source
from phalanx.finetune.tasks.interface import Task


def open_model(job: JobConfig, may_download: bool, task: Task) -> ModelSource:
    source = open_source(job.model, may_download, task, revision=job.model_revision)
    if job.model_revision and not source.revision:
        raise ConfigError(f"model_revision: {job.model} is a folder, which has no revisions; remove the key")
    adapter = open_adapter(job.lora.adapter, may_download) if job.lora and job.lora.adapter else None
    if adapter:
        use_adapters_template(source.tokenizer, adapter)
    use_own_template(source.tokenizer, job.data.chat_template)
    return _with_special_tokens(source, adapter, job.special_tokens) if job.special_tokens or adapter else source


def _with_special_tokens(source: ModelSource, adapter: AdapterFiles | None, own: list[str]) -> ModelSource:
    """Adds the adapter's tokens and the job's, and grows the config's vocabulary if it has no spare rows for them."""
    tokenizer, before, model = source.tokenizer, copy.deepcopy(source.tokenizer), source.empty_model()
    if not (tokens := [*(add_adapters_tokens(tokenizer, adapter) if adapter else ()), *own]):
        return source
    tokenizer.add_special_tokens({"extra_special_tokens": own}, replace_extra_special_tokens=False)
    rows = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
    known = {token for token in before.get_vocab().values() if token < rows}
    highest = max(tokenizer.convert_tokens_to_ids(tokens))
    new = {text: token for text, token in tokenizer.get_vocab().items() if token not in known and token <= highest}
    if highest >= rows:
        with failing_as(ConfigError, f"special_tokens: the embeddings of {source.name} cannot grow"):
            model.resize_token_embeddings(highest + 1, mean_resizing=False)
        # The model may be only the text part of the config, and may have more than one table.
        sizes = {key: size for key, size in vars(model.config.get_text_config()).items() if "vocab_size" in key}
        for config in (source.config, source.config.get_text_config()):
            config.update({key: size for key, size in sizes.items() if key in vars(config)})
    return replace(source, new_tokens={token: _pieces(before, text, rows) for text, token in new.items()})


def _pieces(tokenizer: Any, text: str, rows: int) -> list[int]:
    """Returns the tokens of a text. One that the tokenizer has and the embeddings lack is spelled out."""
    for parts in ([text], list(text)):
        encoded = tokenizer(parts, add_special_tokens=False)["input_ids"]
        if pieces := [token for part in encoded for token in part if token < rows]:
            return pieces
    return list(range(min(rows, 256)))  # the tokenizer drops every one of its characters
