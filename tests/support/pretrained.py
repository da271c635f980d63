"""Tiny Hugging Face models whose files differ from their parameters in each known way, and starts from them."""

import copy
from functools import partial

import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.models import VOCABULARY, bert, gpt2, llama
from support.parity import sgd, start_engine

SIZES = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES))


def mixtral(experts=6):
    sizes = {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "num_local_experts": experts, **SIZES}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))


def dinov2():
    config = transformers.Dinov2Config(image_size=8, patch_size=4, use_swiglu_ffn=True, **SIZES)
    return transformers.Dinov2Model(config)


def t5():
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=12, d_kv=4, d_ff=10, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    return transformers.ResNetForImageClassification(config)


MODELS = {
    "gpt2": gpt2,  # tied
    "llama": llama,  # rotary buffers
    "vit": vit,  # renamed
    "mixtral": mixtral,  # fused experts
    "bert": bert,  # a tied bias, and integer buffers
    "few experts": partial(mixtral, experts=1),  # sharded within an expert
    "dinov2": dinov2,  # one key is two parameters
    "t5": t5,  # four names for one weight
    "resnet": resnet,  # stored buffers
}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def scrambled(build, seed=0):
    """Builds a model with random values in every tensor, since norms and biases all start alike."""
    torch.manual_seed(seed)
    model = build()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.01, 0.3)
    return model


def on_meta(build):
    with torch.device("meta"):
        return build()


def meta_engine(build, **arguments):
    model = on_meta(build)
    return start_engine(model, sgd(p for p in model.parameters() if p.requires_grad), **arguments)


def reopened(like, folder):
    model, report = type(like).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 2, "target_modules": "all-linear", **copy.deepcopy(options)}
    return get_peft_model(model, LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **options))


class PeakBytes(TorchDispatchMode):
    """Measures the peak memory of the tensors made within it. It counts storages, so it is exact and repeatable."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function._schema.is_mutable and not function.is_view:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                    self._live[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
            self.peak = max(self.peak, sum(self._live.values()))
        return result
