"""Gives the base model's tokenizer the tokens and the chat template that an adapter was trained with."""

import json
from typing import Any

from transformers import AddedToken

from phalanx.errors import ConfigError, failing_as
from phalanx.finetune.data.template import OwnTemplate
from phalanx.finetune.model.adapter_files import TOKENIZER_FILES, AdapterFiles


def use_adapters_template(tokenizer: Any, adapter: AdapterFiles) -> None:
    _, settings, file = (adapter.folder / name for name in TOKENIZER_FILES)
    with failing_as(ConfigError, f"lora.adapter: the chat template of {adapter.name} cannot be read"):
        template = json.loads(settings.read_bytes()).get("chat_template") if settings.is_file() else None
        template = file.read_text("utf-8") if file.is_file() else template
    usual = tokenizer.chat_template
    if isinstance(template, str) and template != (usual.get("default") if isinstance(usual, dict) else usual):
        tokenizer.chat_template = OwnTemplate(template)
        tokenizer.chat_template.name = f"the chat template of {adapter.name}"


def add_adapters_tokens(tokenizer: Any, adapter: AdapterFiles) -> list[str]:
    """Adds the tokens under the ids that the adapter knows them by, and returns those that it may have trained."""
    if not (file := adapter.folder / TOKENIZER_FILES[0]).is_file():
        return []
    with failing_as(ConfigError, f"lora.adapter: {file} cannot be read"):
        theirs = {each.pop("id"): AddedToken(**each) for each in json.loads(file.read_bytes())["added_tokens"]}
    ours = tokenizer.added_tokens_decoder
    missing = {n: token for n, token in sorted(theirs.items()) if n not in ours or ours[n].content != token.content}
    for number, token in missing.items():
        if token.special:
            tokenizer.add_special_tokens({"extra_special_tokens": [token]}, replace_extra_special_tokens=False)
        else:
            tokenizer.add_tokens([token])
        if tokenizer.convert_tokens_to_ids(token.content) != number:
            raise ConfigError(
                f"lora.adapter: {adapter.name} has {token.content!r} as token {number}, which it cannot be in the "
                f"tokenizer of {tokenizer.name_or_path}; give the base model that it was trained on"
            )
    has_embeddings = adapter.settings.get("trainable_token_indices") or adapter.settings.get("modules_to_save")
    return [token.content for token in missing.values()] if has_embeddings else []
