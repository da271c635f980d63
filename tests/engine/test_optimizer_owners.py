"""Muon, and other optimizers that need whole tensors, on every layout and across checkpoints."""

import contextlib
import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from tensor.split_models import causal, gpt2, with_lora
from torch import optim

import phalanx
from phalanx.finetune.model.optimizer_config import OptimizerConfig
from phalanx.finetune.model.optimizers import build_optimizer
from phalanx.optim import muon_adamw, owners
from phalanx.optim.updater import Updater
from support.gpus import on_gpus
from support.models import CASES, Case, token_batch
from support.parity import assert_close, check_parity, engine_for, share, start_engine, train_plain
from support.ranks import run_ranks

MLP = CASES["mlp"]
TIED = Case(partial(causal, "llama", tie_word_embeddings=True), token_batch)
MIXTRAL = Case(partial(causal, "mixtral", num_local_experts=4, intermediate_size=24), token_batch)
TENSOR, PIPELINE = {"tensor": {"size": 2}}, {"pipeline": {"size": 2, "shared_params": "replicate"}}


class Lamb(optim.Optimizer):
    """Like apex's, it counts steps in the group. Its list of tensors stands for Shampoo's factors."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})
        self.updates = 0

    @torch.no_grad()
    def step(self):
        self.updates += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[parameter]
                mean = state.setdefault("mean", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.1)
                state["norms"] = [*state.get("norms", [])[-1:], mean.norm()[None]]
                update = mean / (1 - 0.9 ** group["step"]) / (sum(state["norms"]).item() + 1e-3)
                parameter.sub_(update * group["lr"] * parameter.norm().clamp(min=0.1))


class ClipsGlobally(optim.SGD):
    """Like timm's LAMB. The limit is an attribute, which a copy made from `defaults` would lack."""

    def __init__(self, parameters, lr=0.1, limit=None):
        super().__init__(parameters, lr)
        self.limit = limit

    def step(self):
        if self.limit:
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.limit)
        super().step()


WHOLE = {
    "torch's Adafactor": partial(optim.Adafactor, eps=(1e-4, 1e-3), weight_decay=0.1),
    "transformers' Adafactor": partial(transformers.Adafactor, eps=(1e-6, 1e-3), beta1=0.9),
    "LAMB": Lamb,
}


def zero(stage, **more):
    return {"zero": {"stage": stage, **more}}


def layouts(*configs, transport="strict"):
    return [{"transport": transport, "unit": 100, "config": {"precision": "fp32", **config}} for config in configs]


def small_rounds(function, *arguments, **keywords):
    with mock.patch.object(owners, "ROUND_ELEMENTS", 500):
        return function(*arguments, **keywords)


def torch_muon(parameters, **settings):
    parameters = list(parameters)
    matrices = optim.Muon([p for p in parameters if p.dim() == 2], **{"lr": 0.02, **settings})
    return [matrices, optim.SGD([p for p in parameters if p.dim() != 2], lr=0.1)]


@contextlib.contextmanager
def recording_gradients(model):
    """Yields a list that gets the whole gradients of every update, by name."""
    steps, update = [], Updater.update
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def record(updater, rounds, scale):
        own, everyone = [], [None] * dist.get_world_size()
        for shard in (shard for shard in updater._shards.values() if shard.grad and shard.master.numel):
            places = torch.arange(shapes[name := shard.placement.names[0]].numel()).view(shapes[name])
            grad = shard.grad.read(updater._stores.update_device).float() * scale
            own.append((name, shard.placement.cut_whole(places, shard.part).flatten(), grad.cpu()))
        dist.all_gather_object(everyone, own)
        steps.append(grads := {name: torch.zeros(shape) for name, shape in shapes.items()})
        for name, places, values in (entry for theirs in everyone for entry in theirs):
            grads[name].view(-1)[places] = values
        update(updater, rounds, scale)

    with mock.patch.object(Updater, "update", record):
        yield steps


def check_muon(case, layouts, make, make_plain=None, device="cpu"):
    """Gives torch's optimizers the engine's gradients, since bf16 would magnify a difference in their last bits."""
    for layout in layouts:
        model = case.model()
        layout = {**layout, "config": {"device": device, "clip_grad_norm": 0.5, **layout["config"]}}
        with (
            recording_gradients(model) as steps,
            mock.patch.object(muon_adamw, "newton_schulz", wraps=muon_adamw.newton_schulz) as orthogonalised,
            start_engine(model, make(model), loss_fn=case.loss_fn, **layout) as engine,
        ):
            for batch in case.batches([5, 1, 4]):
                engine.train_step(*share(batch, engine))
            weights = engine.full_state_dict()
        plain = case.model().to(engine.device)
        optimizers, matrices = (make_plain or make)(plain), 0
        for grads in steps:
            for name, parameter in plain.named_parameters():
                parameter.grad = grads[name].to(engine.device)
                for number, piece in enumerate(getattr(parameter, "pieces", ())):
                    piece.grad = parameter.grad[number]
            for optimizer in optimizers:
                optimizer.step()
            matrices += len(optimizers[0].param_groups[0]["params"])
        torch.testing.assert_close(weights, plain.state_dict(), rtol=0, atol=2e-7, check_device=False)
        dist.all_reduce(calls := torch.tensor(orthogonalised.call_count))
        assert calls == matrices, f"each matrix is orthogonalised once, in {layout}"


def script_muon(model, **settings):
    return torch_muon(model.parameters(), **settings)


def job_muon(model):
    return build_optimizer(OptimizerConfig(name="muon", lr=0.01, eps=1e-4, momentum=0.9), model)


def job_muon_by_torch(model):
    """Makes a parameter of each expert's matrix."""
    matrices, rest = [], []
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.pieces = list(parameter.detach())
            matrices += parameter.pieces
        else:
            (matrices if "_proj" in name else rest).append(parameter)
    muon = optim.Muon(matrices, lr=0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    return [muon, optim.AdamW(rest, lr=0.01, eps=1e-4)]


def muon_on_three(folder):
    disk = zero(3, offload_optimizer="disk", offload_params="disk", offload_dir=folder)
    check_muon(MLP, layouts(*map(zero, range(4)), disk, {**zero(3), "data_size": 2}), script_muon)
    bf16 = layouts({**zero(1), "precision": "bf16"}, transport="shm")
    check_muon(MLP, bf16, partial(script_muon, nesterov=False, adjust_lr_fn="match_rms_adamw"))


def test_muon_equals_torchs_at_every_stage_and_orthogonalises_each_matrix_once(tmp_path):
    run_ranks(3, small_rounds, muon_on_three, str(tmp_path))


def muon_on_four():
    check_muon(MLP, layouts(zero(2, replicas=2), transport="torch"), script_muon)
    check_muon(TIED, layouts(TENSOR, TENSOR | zero(3), PIPELINE | zero(1), PIPELINE | TENSOR), script_muon)
    check_muon(Case(gpt2, token_batch), layouts(TENSOR | zero(1)), script_muon)  # whose query, key and value are fused
    check_muon(MIXTRAL, layouts(zero(3), TENSOR | zero(2)), job_muon, job_muon_by_torch)


@pytest.mark.slow
def test_muon_equals_torchs_with_replicas_tensor_parallelism_pipelines_and_experts():
    run_ranks(4, small_rounds, muon_on_four)


@pytest.mark.full
def test_muon_on_experts_that_three_ranks_cannot_share_evenly():
    run_ranks(3, check_muon, MIXTRAL, layouts(zero(0), zero(3)), job_muon, job_muon_by_torch)


def alone_with_muon(device):
    plain = MLP.model().to(device)
    optimizers = torch_muon(plain.parameters())
    config = {"device": device, "precision": "fp32"}
    with engine_for(MLP, torch_muon, stage=3, config=config) as engine:
        for inputs, target in MLP.batches([8] * 4):
            inputs, target = inputs.to(device), target.to(device)
            engine.backward(MLP.loss_fn(engine(inputs), target))
            engine.step()
            MLP.loss(plain, inputs, target).backward()
            for optimizer in optimizers:
                optimizer.step()
            plain.zero_grad()
        torch.testing.assert_close(engine.full_state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)


def test_muon_in_one_process_gives_the_bits_of_torchs():
    alone_with_muon("cpu")


def on_cuda(folder):
    offloaded = zero(3, offload_optimizer="cpu", offload_params="cpu")
    disk = zero(1, offload_optimizer="disk", offload_dir=folder)
    check_muon(MLP, layouts(zero(0), zero(3), offloaded, disk, transport="torch"), script_muon, device="cuda")
    check_muon(TIED, layouts(TENSOR, PIPELINE, transport="torch"), script_muon, device="cuda")
    for make in (WHOLE["torch's Adafactor"], Lamb):
        check_parity(MLP, layouts(zero(3), offloaded, disk, transport="torch"), make_optimizer=make, device="cuda")


@pytest.mark.gpu
def test_muon_and_whole_tensors_on_cuda(tmp_path):
    on_gpus("alone", alone_with_muon, "cuda")
    on_gpus("nccl", small_rounds, on_cuda, str(tmp_path))


def whole_on_three(folder):
    disk = zero(0, offload_optimizer="disk", offload_dir=folder)
    for make in WHOLE.values():
        check_parity(MLP, layouts(zero(1), zero(3), disk, {**zero(2), "data_size": 2}), make_optimizer=make)


def test_optimizers_that_need_whole_tensors_equal_one_process(tmp_path):
    run_ranks(3, small_rounds, whole_on_three, str(tmp_path))


@pytest.mark.slow
def test_whole_tensors_under_replicas_tensor_parallelism_and_pipelines():
    configs = zero(3, replicas=2), TENSOR | zero(3), PIPELINE | zero(1), PIPELINE | TENSOR
    run_ranks(4, small_rounds, check_parity, TIED, layouts(*configs), make_optimizer=WHOLE["transformers' Adafactor"])


def resume(case, make, configs, folder):
    """Each layout takes one step, from the last one's checkpoint."""
    batches = case.batches([5] * len(configs))
    for number, (layout, batch) in enumerate(zip(layouts(*configs), batches, strict=True)):
        with engine_for(case, make, **layout) as engine:
            engine.load(folder, missing_ok=number == 0)
            engine.train_step(*share(batch, engine))
            engine.save(folder, wait=number % 2 == 0)
            weights = engine.full_state_dict()
    assert_close(weights, train_plain(case, batches, make).state)


def resume_each(folder):
    disk = zero(2, offload_optimizer="disk", offload_dir=str(folder))
    for number, make in enumerate(WHOLE.values()):
        resume(MLP, make, [zero(3), zero(0), {**zero(1), "data_size": 2}, disk, zero(3)], folder / str(number))


def test_whole_state_resumes_on_any_layout(tmp_path):
    run_ranks(3, resume_each, tmp_path)


@pytest.mark.slow
def test_whole_state_resumes_across_tensor_parallelism_and_pipelines(tmp_path):
    run_ranks(2, resume, TIED, Lamb, [TENSOR, PIPELINE, zero(0), zero(3)], tmp_path)


def change_in_mid_run(folder):
    """The optimizer has stepped before the engine, a frozen layer thaws, and a group is added."""

    def prepare():
        model = MLP.model()
        optimizer = Lamb(model.layers.parameters())
        MLP.loss(model, *batches[0]).backward()
        optimizer.step()
        model.zero_grad()
        model.layers[2].requires_grad_(False)
        return model, optimizer

    def change(model, optimizer):
        model.layers[2].requires_grad_(True)
        optimizer.add_param_group({"params": [model.gain]})

    batches = MLP.batches([5] * 4)
    plain, optimizer = prepare()
    for number, batch in enumerate(batches[1:]):
        if number == 1:
            change(plain, optimizer)
        MLP.loss(plain, *batch).backward()
        optimizer.step()
        plain.zero_grad()
    with start_engine(*(made := prepare()), stage=2, loss_fn=MLP.loss_fn) as engine:
        engine.train_step(*share(batches[1], engine))
        change(*made)
        engine.train_step(*share(batches[2], engine))
        engine.save(folder)
        assert made[1].updates == 3, "several calls of step count as one update"
    with start_engine(*(made := prepare()), stage=3, loss_fn=MLP.loss_fn) as engine:
        change(*made)
        engine.load(folder)
        engine.train_step(*share(batches[3], engine))
        assert_close(engine.full_state_dict(), plain.state_dict())


def test_whole_state_follows_a_script_that_changes_what_trains(tmp_path):
    run_ranks(2, small_rounds, change_in_mid_run, tmp_path)


@pytest.mark.parametrize("limit", [0.1, 1e5])
def test_an_optimizer_that_couples_tensors_is_right_unsharded_and_else_refused(limit):
    class ClipsItsOwnNorms(ClipsGlobally):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(1 - 0.01 * parameter.data.norm().tanh())

    check_parity(MLP, layouts(zero(0)), make_optimizer=(make := partial(ClipsItsOwnNorms, limit=limit)))
    for config in (zero(1), PIPELINE, TENSOR):
        with pytest.raises(phalanx.UsageError, match="could not be shown to update each tensor on its own"):
            phalanx.Engine(model := TIED.model(), make(model.parameters()), config)


def test_a_constructor_with_other_arguments_does_not_stop_the_probe():
    class Picky(Lamb):
        def __init__(self, first, others):
            super().__init__([first, *others])

    check_parity(MLP, layouts(zero(3)), make_optimizer=lambda parameters: Picky(next(parameters), parameters))


def hidden_names(model):
    hidden = muon_adamw.hidden_matrices(model)
    return {name.split(".0.", 1)[-1] for name, p in model.named_parameters() if p in hidden and ".1." not in name}


def test_a_job_gives_muon_the_hidden_matrices_only():
    attention = {f"self_attn.{letter}_proj.weight" for letter in "qkvo"}
    assert hidden_names(MIXTRAL.model()) == attention | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert hidden_names(gpt2()) == {f"{n}.weight" for n in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")}
    adapted = with_lora(
        MIXTRAL.build, target_modules=["q_proj", "lm_head", "embed_tokens"], target_parameters=["experts.down_proj"]
    )
    assert hidden_names(adapted) == {f"self_attn.q_proj.lora_{factor}.default.weight" for factor in "AB"}
    with pytest.raises(phalanx.ConfigError, match="no hidden matrix"):
        job_muon(with_lora(MIXTRAL.build, target_modules=["lm_head"]))


def test_the_jobs_muon_also_steps_without_an_engine():
    ours = TIED.model()
    plain = copy.deepcopy(ours)
    optimizers = [job_muon(ours), *job_muon_by_torch(plain)]
    for batch in TIED.batches([3, 3]):
        for model in (ours, plain):
            model.zero_grad()
            TIED.loss(model, *batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
