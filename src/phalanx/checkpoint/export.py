"""Writes a whole state as safetensors. Files are finished in a scratch folder, so none is ever seen half written."""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from phalanx.checkpoint.state import whole_state
from phalanx.comm import Job, together
from phalanx.errors import UsageError
from phalanx.huggingface import is_hugging_face
from phalanx.mesh import Mesh

Gather = Callable[[nn.Parameter, torch.dtype], Tensor]  # a whole master on the CPU; collective on the data ranks


def export_model(
    model: nn.Module,
    entries: Mapping[str, Any],
    dtypes: Mapping[nn.Parameter, torch.dtype],
    gather: Gather,
    mesh: Mesh,
    folder: Path,
) -> None:
    """`entries` is the model's state dict with `keep_vars`. Collective."""
    values = {} if mesh.idle else {parameter: gather(parameter, dtype) for parameter, dtype in dtypes.items()}
    state = whole_state(entries, values, mesh)

    def write() -> Job:
        write_model(model, state, folder)
        yield

    together(mesh.host, "engine.export()", write() if mesh.rank == 0 else None)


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
