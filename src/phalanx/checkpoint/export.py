"""Writes a whole state as safetensors. Files are finished in a scratch folder, so none is ever seen half written."""

import re
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from phalanx.errors import UsageError
from phalanx.huggingface import is_hugging_face


def write_model(model: nn.Module, state: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
        try:
            if is_hugging_face(model, "PreTrainedModel"):
                _write_pretrained(model, state, scratch)
            elif is_hugging_face(model, "PeftModel"):
                model.save_pretrained(scratch, state_dict=state)  # type: ignore[operator]
            else:
                _write_plain(state, Path(scratch, "model.safetensors"))
        except SafetensorError as error:
            raise OSError(f"cannot write {folder}: {error}") from error
        written = sorted(path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file())
        # An earlier export with another number of files must not be read in place of this one.
        earlier = [path for path in folder.glob("model*.safetensors*") if _is_weights_file(path.name)]
        for path in written:
            (folder / path).parent.mkdir(exist_ok=True)
            Path(scratch, path).replace(folder / path)
        if any(_is_weights_file(str(path)) for path in written):
            for path in earlier:
                if Path(path.name) not in written:
                    path.unlink()


def _is_weights_file(name: str) -> bool:
    return re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", name) is not None


def _write_pretrained(model: Any, state: dict[str, Any], folder: str) -> None:
    dtype = next(state[name].dtype for name, p in model.named_parameters() if p.is_floating_point())
    model.save_pretrained(folder, state_dict=state)
    # It has just noted the compute type, in which from_pretrained would load, and so round, the weights.
    model.config.dtype = dtype
    if Path(folder, "config.json").exists():
        model.config.save_pretrained(folder)


def _write_plain(state: dict[str, Any], path: Path) -> None:
    """A tied weight is stored under each of its names, so that `load_state_dict` takes the file as it is."""
    tensors, seen = {}, set()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"{name} is no tensor, so safetensors cannot hold it; use engine.full_state_dict()")
        tensors[name] = value.clone() if value in seen else value
        seen.add(value)
    save_file(tensors, path, metadata={"format": "pt"})
