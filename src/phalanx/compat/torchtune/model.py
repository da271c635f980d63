"""Translates torchtune's `model` and `checkpointer`. The architecture is the one in the folder's config.json."""

import re
from collections.abc import Collection
from typing import Any

from phalanx.compat.keys import KeyReader

COMPONENT = "_component_"
_BUILDER = re.compile(r"torchtune\.models\.(?P<family>\w+)\.(?P<adapter>q?lora_)?(?P<size>\w+)")
_CHECKPOINTERS = {f"torchtune.{at}.FullModelHFCheckpointer": None for at in ("training", "utils")}
_PUBLISHED = re.compile(r"(pytorch_)?model(-[\d{}]+-of-[\d{}]+)?\.(safetensors|bin)")
_ATTENTION = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj"}
_MLP = ["gate_proj", "up_proj", "down_proj"]
_FUSED = {  # layers that transformers holds as part of a larger one, so that an adapter would have another shape
    **dict.fromkeys(["phi3", "phi4"], ("q_proj", "k_proj", "v_proj", "gate_proj")),
    **dict.fromkeys(["llama4", "qwen3_moe"], ("gate_proj",)),
}


def model_keys(keys: KeyReader, overridden: Collection[str]) -> dict[str, Any]:
    path = f"model.{COMPONENT}"
    builder = _BUILDER.fullmatch(keys.take(path, str, ""))
    if not builder or re.search("vision|reward|classifier", builder[0]):
        keys.refuse(path, "a job trains a causal language model of transformers, on text")
        keys.take_section("model")
    lora = _lora(keys, builder["family"], overridden) if builder and builder["adapter"] else {}
    if builder and lora and keys.take("model.quantize_base", bool, builder["adapter"] == "qlora_"):
        lora["engine.quantize"] = "nf4"
        keys.remarks.append("the base is in bitsandbytes' NF4, which rounds a little otherwise than torchao's")
    keys.ignore("save_adapter_weights_only")
    return _checkpointer(keys, overridden) | lora


def _checkpointer(keys: KeyReader, overridden: Collection[str]) -> dict[str, Any]:
    folder, files = keys.take("checkpointer.checkpoint_dir", str), "checkpointer.checkpoint_files"
    if "model" in overridden:
        keys.ignore(f"checkpointer.{COMPONENT}")
    else:
        advice = "only Hugging Face's format is read; give such a folder or hub name as model=NAME"
        keys.choose(f"checkpointer.{COMPONENT}", _CHECKPOINTERS, advice=advice)
        for path in (files, f"{files}.filename_format"):
            listed = keys.given.get(path) or []
            names = listed if isinstance(listed, list) else [listed]
            if not all(_PUBLISHED.fullmatch(str(name)) for name in names):
                keys.refuse(path, "the folder's own weights are read, as from_pretrained would")
        if not folder:
            keys.complain("checkpointer.checkpoint_dir is needed")
    if keys.take("resume_from_checkpoint", bool):
        keys.refuse(
            "resume_from_checkpoint", "torchtune's checkpoints do not load; a job resumes from its own by itself"
        )
    output, saved_in = keys.take("output_dir", str), keys.take("checkpointer.output_dir", str)
    if output and saved_in not in (None, output):
        keys.remarks.append(f"the model goes to output_dir, not to checkpointer.output_dir {saved_in}")
    keys.ignore(files, *(f"checkpointer.{key}" for key in ("model_type", "recipe_checkpoint", "safe_serialization")))
    return {
        "model": folder,
        "output_dir": output or saved_in,
        "checkpoint.keep": keys.take("checkpointer.keep_last_n_checkpoints", int),
    }


def _lora(keys: KeyReader, family: str, overridden: Collection[str]) -> dict[str, Any]:
    names = keys.take("model.lora_attn_modules", list, [])
    if any(str(name) not in _ATTENTION for name in names):
        keys.refuse("model.lora_attn_modules", f"the choices are {', '.join(_ATTENTION)}")
    targets = [_ATTENTION[name] for name in map(str, names) if name in _ATTENTION]
    if keys.take("model.apply_lora_to_mlp", bool):
        targets += _MLP
    if keys.take("model.apply_lora_to_output", bool):
        targets.append("lm_head")
    if {*targets} & {*_FUSED.get(family, ())} and "lora.targets" not in overridden:
        keys.complain(
            f"model.lora_attn_modules and model.apply_lora_to_mlp name layers that transformers' {family} has fused; "
            "lora.targets=all-linear adapts the fused ones"
        )
    if keys.take("model.use_dora", bool):
        keys.refuse("model.use_dora")
    return {
        "lora.rank": keys.take("model.lora_rank", int, 8),
        "lora.alpha": keys.take("model.lora_alpha", float, 16),
        "lora.dropout": keys.take("model.lora_dropout", float),
        "lora.targets": None if "lora.targets" in overridden else targets,
        "lora.merge": not keys.take("save_adapter_weights_only", bool),
    }
