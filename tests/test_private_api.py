"""Names each private part of torch or transformers that Phalanx uses and a new release has moved.

It reads the source and imports none of Phalanx, so it still runs when such a move breaks the import.
"""

import ast
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers.models.mixtral.modeling_mixtral

SOURCE = Path(__file__).parents[1] / "src" / "phalanx"
HOME = SOURCE / "runtime" / "torch_private.py"
ELASTIC = "torch.distributed.elastic"
# Private attributes that the source reads on objects of these kinds.
ATTRIBUTES = {
    "tensor": "_version _backward_hooks _post_accumulate_grad_hooks _is_zerotensor _is_view",
    "storage": "_cdata",
    "module": """_parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_pre_hooks _compiled_call_impl
        _state_dict_pre_hooks _non_persistent_buffers_set _load_from_state_dict""",
    "optimizer": "_optimizer_step_pre_hooks _optimizer_step_post_hooks",
    "operator": "_schema",
    "model": """_init_weights _from_config _auto_class _keep_in_fp32_modules _keep_in_fp32_modules_strict
        _keys_to_ignore_on_save _keys_to_ignore_on_load_missing _keys_to_ignore_on_load_unexpected _weight_conversions
        _is_hf_initialized""",
    "checkpointed block": "_gradient_checkpointing_func",
    "experts": "_apply_gate",
    "config": "_attn_implementation _attn_implementation_internal _experts_implementation",
    "generation config": "_from_model_config",
    "torch.ops:aten": """_flash_attention_forward _flash_attention_backward _local_scalar_dense _unsafe_view
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward""",
    "torch.autograd:Variable": "_execution_engine",
    "torch.distributed.distributed_c10d": "_world _abort_process_group _get_default_store _get_default_group",
    "torch.distributed:ProcessGroup": "_get_backend",
    "torch.distributed:ProcessGroupGloo": "_set_default_timeout",
    f"{ELASTIC}.agent.server.local_elastic_agent:LocalElasticAgent": """_start_workers _monitor_workers
        _record_worker_events _exit_barrier""",
    f"{ELASTIC}.rendezvous.dynamic_rendezvous": "_NodeDesc _RendezvousState",
    f"{ELASTIC}.rendezvous.dynamic_rendezvous:DynamicRendezvousHandler": "_create_tcp_store_server",
}
OF_A_RUNNING_AGENT = {"_pcontext"}  # which every test of the launcher reads
OF_SOME_EXPERTS = {"_apply_post_expert_norm"}  # which the sweep over the families calls
SET_BY_KEYWORD = {"_module"}
PYTHONS_OWN = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_current_frames", "_exit"}


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None


@cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def private_names(path):
    """The dotted names with a private part that a file imports from the libraries, or spells out from `torch`."""
    found = set()
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("torch", "transformers", "peft"):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch(\.\w+)+", dotted := ast.unparse(node)):
            found.add(dotted)
    return {name for name in found if any(map(is_private, name.split(".")))}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.gradient_checkpointing_enable()
    return {
        "tensor": torch.zeros(1),
        "storage": torch.zeros(1).untyped_storage(),
        "module": torch.nn.Linear(1, 1),
        "optimizer": torch.optim.SGD(model.parameters()),
        "operator": torch.ops.aten.add.Tensor,
        "model": model,
        "checkpointed block": model.model.layers[0],
        "experts": transformers.models.mixtral.modeling_mixtral.MixtralExperts,
        "config": model.config,
        "generation config": model.generation_config,
    }


@pytest.mark.parametrize("name", sorted(private_names(HOME)))
def test_torch_still_has(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in ATTRIBUTES for name in ATTRIBUTES[kind].split()])
def test_an_object_still_has(samples, kind, name):
    owner = samples[kind] if kind in samples else pkgutil.resolve_name(kind)
    assert hasattr(owner, name), f"torch {torch.__version__} with transformers {transformers.__version__}"


def test_every_private_use_is_in_its_home_or_on_the_list():
    integrations = set((SOURCE / "integrations").rglob("*.py"))  # they check their libraries whenever they are used
    files = sorted(set(SOURCE.rglob("*.py")) - {HOME} - integrations)
    listed = {name for names in ATTRIBUTES.values() for name in names.split()}
    ours = set()
    for node in (node for path in files for node in nodes_of(path)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.id if isinstance(node, ast.Name) else node.attr)
    strays = {}
    for path in files:
        read = {node.attr for node in nodes_of(path) if isinstance(node, ast.Attribute) and is_private(node.attr)}
        named = {name for name in private_names(path) if name.rpartition(".")[2] not in listed}
        if found := named | (
            read - ours - listed - PYTHONS_OWN - OF_A_RUNNING_AGENT - OF_SOME_EXPERTS - SET_BY_KEYWORD
        ):
            strays[str(path.relative_to(SOURCE))] = sorted(found)
    assert strays == {}
