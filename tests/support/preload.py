"""Imported by the fork server of `support.ranks`, so that no rank repeats these imports and first-use costs."""

import contextlib
import gc
import importlib
import pkgutil

LIBRARIES = (
    "pytest",
    "torch._dynamo",  # building any optimizer imports it
    "torch.distributed.checkpoint",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "peft",
)
# Modules of Phalanx that run a command when they are imported, or that need Triton.
LEFT_OUT = ("__main__", "cuda_kernel", "cuda_kernels")


def import_everything():
    for name in LIBRARIES:
        importlib.import_module(name)
    with contextlib.suppress(ImportError):
        importlib.import_module("bitsandbytes")
    for module in pkgutil.walk_packages(importlib.import_module("phalanx").__path__, "phalanx."):
        if module.name.rpartition(".")[2] not in LEFT_OUT:
            importlib.import_module(module.name)


def fill_caches():
    """Nothing here may start a thread or initialize CUDA, since the process is about to fork."""
    with contextlib.suppress(ImportError):
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")  # compiles a thousand regular expressions


gc.disable()
try:
    import_everything()
    fill_caches()
finally:
    gc.freeze()  # or a rank's first full collection would copy every page that it shares with the server
    gc.set_threshold(10_000)
    gc.enable()
