"""The files that a job adds to the engine's export: the tokenizer, those of the base model, and when to stop."""

import json
import shutil
from pathlib import Path

from phalanx.finetune.model.building import ModelInputs
from phalanx.finetune.vision.export import write_image_settings

GENERATION = "generation_config.json"


def add_companions(folder: Path, inputs: ModelInputs) -> None:
    source = inputs.source
    try:
        source.tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library raises this very class for a full disk
        raise OSError(error) from error
    for path in inputs.base.companions:
        if path.name == GENERATION or not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    write_image_settings(folder, inputs.job.vision.processor)
    if added := new_stop_tokens(inputs):
        path = folder / GENERATION
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        settings["eos_token_id"] = [*source.stop_tokens, *added]
        settings.pop("_from_model_config", None)  # which would let config.json overrule it
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def new_stop_tokens(inputs: ModelInputs) -> list[int]:
    """Returns the trained end tokens at which the base model does not stop generating."""
    return [token for token in inputs.tokens.ends if token not in inputs.source.stop_tokens]
