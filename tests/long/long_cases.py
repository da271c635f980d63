"""Models and layouts for tiles and selective recomputation, which the CPU's tests and the GPU's share."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

from tensor.split_models import causal, gpt2, with_lora

from phalanx.model.tiles import run_in_tiles
from phalanx.parallel.tiled_mlps import tile_mlps
from support.models import Case, token_batch
from support.parity import check_parity

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
llama = partial(causal, "llama", mlp_bias=True)
mixture = partial(causal, "qwen2_moe", **EXPERTS, shared_expert_intermediate_size=12)
BUILDS = {
    "llama": llama,
    "gpt2": gpt2,
    "gemma2": partial(causal, "gemma2", head_dim=4),  # a norm after the MLP saves its output
    "phi3": partial(causal, "phi3"),
    "lora": partial(with_lora, llama),
    "mixture": mixture,
}
TILED = {"activation_checkpointing": True, "mlp_tile_size": 4}
SEQUENCE_PARALLEL = {"tensor": {"size": 2, "sequence_parallel": True}}


@contextmanager
def counting_tiles():
    """Yields a list that gets the number of inputs of each call that runs in tiles."""
    calls = []

    def counted(module, function, inputs, sizes):
        calls.append(len(inputs))
        return run_in_tiles(module, function, inputs, sizes)

    with mock.patch.dict(tile_mlps.__kwdefaults__, run=counted):
        yield calls


def check_layouts(name, layouts, device="cpu"):
    """Checks parity for pairs of a ZeRO stage and a config, and that those with a tile size did run in tiles."""
    case, transport = Case(BUILDS[name], token_batch), "strict" if device == "cpu" else "torch"
    for stage, config in layouts:
        with counting_tiles() as tiled:
            check_parity(
                case, [{"stage": stage, "config": config, "transport": transport}], rows=(5, 1, 4), device=device
            )
        assert bool(tiled) == ("mlp_tile_size" in config), (name, config)
