"""Opens an exported folder as its user will, a tensor at a time. The engine has already compared the weights' bytes."""

from collections.abc import Collection
from pathlib import Path

from torch import nn
from transformers import AutoConfig, AutoTokenizer

from phalanx.checkpoint.hf.weight_files import stored_tensors
from phalanx.errors import ConfigError, first_line
from phalanx.finetune.model.building import ModelInputs


def read_back(folder: Path, inputs: ModelInputs, model: nn.Module, copied: Collection[str] = ()) -> str | None:
    """Returns the name of a weight that is not finite, if there is one. Those that were `copied` are not judged."""
    source = inputs.source
    try:
        if inputs.job.lora and not inputs.job.lora.merge:
            from peft import PeftConfig

            PeftConfig.from_pretrained(str(folder))
        else:
            AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, config=source.config, trust_remote_code=False)
    except Exception as error:  # each file format under from_pretrained has errors of its own
        raise ConfigError(f"output_dir: the model in {folder} cannot be read back: {first_line(error)}") from None
    written = source.tokenizer
    if tokenizer.get_vocab() != written.get_vocab() or tokenizer.chat_template != written.chat_template:
        raise ConfigError(f"output_dir: the tokenizer in {folder} does not read back as it was written")
    # No loss shows a weight that no sample has used. A buffer, such as a mask, may hold infinities.
    for file in sorted(folder.glob("*.safetensors")):
        for key, tensor in stored_tensors(file).items():
            if not (key in copied or tensor.read(()).isfinite().all() or _is_buffer(key, model)):
                return key
    return None


def _is_buffer(key: str, model: nn.Module) -> bool:
    """Matches by suffix, since an export may rename modules. A last name counts only if no parameter has it."""
    buffers = [f".{name}" for name, _ in model.named_buffers(remove_duplicate=False)]
    last = f".{key.rpartition('.')[2]}"
    is_shared = any(f".{name}".endswith(last) for name, _ in model.named_parameters())
    return any(name.endswith(f".{key}" if is_shared else last) for name in buffers)
