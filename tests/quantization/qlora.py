"""QLoRA under a layout, against transformers with bitsandbytes and peft in one process."""

from dataclasses import replace

import torch
import transformers
from peft import LoraConfig, get_peft_model

from support.models import VOCABULARY, Case, token_batch
from support.parity import History, assert_close, assert_same_history, history_of, sgd, share, start_engine, train_plain

# Tensor parallelism cuts 192 columns in the middle of a block of 64, and 192 x 128 weights have two groups of scales.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ("llama", SIZES),
    "ragged": ("qwen2", SIZES | {"hidden_size": 24, "intermediate_size": 50}),  # blocks run on across rows; biases
    "gpt2": ("gpt2", {"n_embd": 64, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "mixtral": ("mixtral", SIZES | {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4}),
    "gpt_oss": (
        "gpt_oss",
        SIZES | {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "num_local_experts": 4},
    ),
}
TARGETS = {"gpt2": ["c_attn", "c_proj"], "mixtral": ["q_proj", "o_proj"], "gpt_oss": ["q_proj", "o_proj"]}
BATCHES = Case(None, token_batch).batches((5, 4, 2))
NF4 = {"quantize": "nf4"}


def new_model(family, seed=0, **changes):
    kind, sizes = FAMILIES[family]
    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **settings | sizes | {"initializer_range": 0.1} | changes)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def saved(folder, family="llama", **changes):
    new_model(family, **changes).save_pretrained(folder)
    return folder


def loaded(folder, **options):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32, **options})


def in_four_bits(folder, device="cpu", dtype=torch.float32, **changes):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings | changes)
    return loaded(folder, quantization_config=config, device_map={"": device}, dtype=dtype)


def on_meta(folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def with_adapter(model, **options):
    """Adds LoRA. Off the meta device it has the same values every time, none of them zero."""
    kind = model.config.model_type
    is_transposed = kind == "gpt2" and not getattr(model, "is_loaded_in_4bit", False)
    config = LoraConfig(r=4, target_modules=TARGETS.get(kind, "all-linear"), fan_in_fan_out=is_transposed, **options)
    model = get_peft_model(model, config).train()
    with torch.no_grad():
        for name, values in first_adapter(model).items():
            model.get_parameter(name).copy_(values)
    return model


def first_adapter(model):
    generator = torch.Generator().manual_seed(0)
    shapes = sorted((name, parameter.shape) for name, parameter in adapter_of(dict(model.named_parameters())).items())
    return {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes}


def adapter_of(state):
    return {name: value for name, value in state.items() if ".lora_" in name}


def round_trip(weight):
    from bitsandbytes import functional

    return functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True))


def peer(folder, device="cpu", **options):
    """Returns transformers' 4-bit model with an adapter. It skips fused experts, which are rounded here instead."""
    model = in_four_bits(folder, device)
    for parameter in model.parameters():
        if parameter.dim() == 3:
            parameter.data = round_trip(parameter.data)
    return with_adapter(model, **options)


def history_of_plain(model, device="cpu"):
    history = train_plain(Case(lambda: model, token_batch), BATCHES, device=device)
    return History(history.losses, history.norms, {name: t.cpu() for name, t in adapter_of(history.state).items()})


def open_engine(model, config=None, transport="shm", **arguments):
    """Returns an engine whose adapter has the values of `first_adapter`, even if it came on the meta device."""
    adapter, is_empty = first_adapter(model), next(model.parameters()).is_meta
    optimizer = sgd([parameter for parameter in model.parameters() if parameter.requires_grad])
    engine = start_engine(model, optimizer, config=config, transport=transport, unit=20_000, **arguments)
    if is_empty and adapter:
        engine.load_state_dict(engine.full_state_dict() | adapter)
    return engine


def from_files(folder, config=None, **arguments):
    return open_engine(with_adapter(on_meta(folder)), config, weights=folder, **arguments)


def assert_trains_like(engine, expected, label=""):
    """Takes three steps, and validates before the last. The adapter after SGD shows every gradient."""
    results = [engine.train_step(*share(batch, engine)) for batch in BATCHES[:-1]]
    validation = engine.eval_step(*share(BATCHES[-1], engine)).loss
    history = history_of(engine, [*results, engine.train_step(*share(BATCHES[-1], engine))])
    assert_same_history(replace(history, state=adapter_of(history.state)), expected, label)
    assert_close(validation, expected.losses[-1], f"validation of {label}")
    return history.state


def check_layouts(folder, expected, layouts, common=NF4, **arguments):
    """Asserts that every layout trains like `expected`, on the very same quantized values. Every rank calls it."""
    first = None
    for layout in layouts:
        with from_files(folder, common | layout, **arguments) as engine:
            state = assert_trains_like(engine, expected, str(layout))
            checksums = engine._parts.zero.quantized.checksums
        base = {name: value for name, value in state.items() if ".lora_" not in name}
        first = first or (base, checksums)
        torch.testing.assert_close(base, first[0], rtol=0, atol=0)
        assert checksums == first[1] != {}
