import argparse
import math

import pytest
import torch
import torch.distributed as dist
from compat import script
from torch.nn.functional import mse_loss

import phalanx
from phalanx.compat import deepspeed
from phalanx.errors import PhalanxWarning
from support.parity import STAGES, assert_close
from support.ranks import run_ranks


def at_stage(stage, **more):
    return script.CONFIG | {"zero_optimization": {"stage": stage}} | more


def plain():
    """DeepSpeed's rules, written out: each rank's history, and the weights."""
    model, histories = script.model(), ([], [])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, eps=1e-4)
    order = torch.randperm(48, generator=torch.Generator().manual_seed(0))
    factors = [0, 0, math.log(2, 4), math.log(3, 4), 1, 1, 4 / 5, 3 / 5]
    for samples, factor in zip(order.repeat(2).split(12), factors, strict=True):
        optimizer.param_groups[0]["lr"] = 0.02 * factor
        for micro_batch in samples.split(4):
            for rank, history in enumerate(histories):
                x, y = script.dataset()[micro_batch[rank::2]]
                ((loss := mse_loss(model(x), y)) / 6).backward()
                history.append((loss.item(), 0.02 * factor))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return histories, model.state_dict()


def _train_at_each_stage():
    return [script.train(deepspeed, at_stage(stage)) for stage in STAGES]


def test_accumulation_clipping_and_warm_up_follow_deepspeeds_rules():
    assert_close(run_ranks(2, _train_at_each_stage), [[history] * len(STAGES) for history in plain()[0]])


def _train_under_both(stage):
    import deepspeed as real

    config = at_stage(
        stage, optimizer={"type": "Adam", "params": {**script.CONFIG["optimizer"]["params"], "torch_adam": True}}
    )
    return script.train(deepspeed, config), script.train(real, config)


@pytest.mark.deepspeed
@pytest.mark.timeout(900)
@pytest.mark.parametrize("stage", STAGES)
def test_one_script_gives_the_losses_of_real_deepspeed(stage):
    for ours, theirs in run_ranks(2, _train_under_both, stage, env={"DS_ACCELERATOR": "cpu"}, limit=800):
        assert_close(ours, theirs)


def _save(folder):
    engine, loader = script.start(deepspeed, at_stage(3))
    with pytest.warns(PhalanxWarning, match="no checkpoint is loaded"):
        assert engine.load_checkpoint(folder) == (None, None)
    script.epoch(engine, loader)
    engine.save_checkpoint(folder, client_state={"epoch": 1})
    engine.save_checkpoint(folder, "other", save_latest=False)


def _resume(folder):
    never = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": False}
    engine, loader = script.start(deepspeed, script.CONFIG | {"zero_optimization": never})
    assert engine.load_checkpoint(folder) == (str(folder / "global_step4"), {"epoch": 1})
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (4, 12, 48)
    history = script.epoch(engine, loader)
    assert engine.save_16bit_model(folder / "model")
    with pytest.raises(phalanx.ClusterError, match="save_16bit_model"):
        engine.save_16bit_model(folder / "latest")
    return history


def test_a_checkpoint_resumes_and_the_model_is_always_saved(tmp_path):
    run_ranks(2, _save, tmp_path)
    histories, weights = plain()
    assert_close(run_ranks(2, _resume, tmp_path), [history[12:] for history in histories])
    assert_close(torch.load(tmp_path / "model" / "pytorch_model.bin"), weights)


def _save_between_updates(folder, stage):
    """With the history of a run that is resumed from there, and repeats the micro-batch."""
    engine, loader = script.start(deepspeed, at_stage(stage))
    batches = [*loader, *loader]
    history = script.epoch(engine, batches[:10])
    engine.save_checkpoint(folder)
    history += script.epoch(engine, batches[10:])
    engine.destroy()
    engine, _ = script.start(deepspeed, at_stage(stage))
    engine.load_checkpoint(folder)
    return history, script.epoch(engine, batches[engine.micro_steps :])


def _save_at_each_stage(folder):
    return [_save_between_updates(folder / str(stage), stage) for stage in STAGES]


def test_a_checkpoint_between_updates_is_that_of_the_last_and_disturbs_nothing(tmp_path):
    expected = [[(history, history[9:])] * len(STAGES) for history in plain()[0]]
    assert_close(run_ranks(2, _save_at_each_stage, tmp_path), expected)


def _load_in_parts(folder):
    engine, loader = script.start(deepspeed, at_stage(3))
    script.epoch(engine, loader)
    engine.save_checkpoint(folder, client_state={"epoch": 1})
    weights, found = engine.engine.full_state_dict(), []
    for options in ({"load_module_only": True}, {"load_optimizer_states": False}, {"load_lr_scheduler_states": False}):
        engine, _ = script.start(deepspeed, at_stage(3))
        script.epoch(engine, [*loader][:1])
        assert engine.load_checkpoint(folder, **options)[1] == {"epoch": 1}
        assert_close(engine.engine.full_state_dict(), weights)
        has_optimizer_state = any(shard.state for shard in engine.engine._open_parts().zero.shards)
        found.append((engine.global_steps, engine.micro_steps, *engine.get_lr(), has_optimizer_state))
    return found


def test_a_checkpoint_loads_without_the_optimizer_or_the_scheduler(tmp_path):
    expected = [(0, 0, 0.0, False), (4, 12, 0.02, False), (4, 12, 0.0, True)]
    assert_close(run_ranks(2, _load_in_parts, tmp_path), [expected] * 2)


def _calls(folder):
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    (path := folder / "config.json").write_text(
        '{"train_batch_size": 4, "gradient_accumulation_steps": 2, // a note\n"bf16": {"enabled": true},}'
    )
    args = parser.parse_args(["--deepspeed", f"--deepspeed_config={path}"], argparse.Namespace(local_rank=-1))
    model, decay = script.model(), lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model[0].bias.requires_grad_(False)
    with pytest.warns(PhalanxWarning, match="gradient_clipping is 1.0"):
        engine, optimizer, loader, scheduler = deepspeed.initialize(
            args, model, lambda ps: torch.optim.SGD(ps, lr=0.2), lr_scheduler=decay
        )
    assert (args.local_rank, loader, engine.module, engine.optimizer) == (0, None, model, optimizer)
    assert engine.get_batch_info() == (4, 2, 2) and engine.bfloat16_enabled() and engine.gradient_clipping() == 1
    assert engine.eval() is engine and not model.training and engine.append.__self__ is model
    seen = []
    for is_forced in (False, False, True):
        engine.set_gradient_accumulation_boundary(is_forced or None)
        loss = engine(torch.ones(2, 6)).float().sum()
        assert engine.backward(loss) == loss / 2
        engine.step()
        seen.append((engine.was_step_applied(), engine.global_steps, *engine.get_lr()))
        if len(seen) == 1:
            with pytest.raises(phalanx.UsageError, match="earlier micro-batches"):
                engine.zero_grad()
    assert seen == [(False, 0, 0.2), (True, 1, 0.1), (True, 2, 0.05)] and scheduler.last_epoch == 2
    assert engine.get_global_grad_norm() > 1
    engine.save_16bit_model(folder, exclude_frozen_parameters=True)
    saved = torch.load(folder / "pytorch_model.bin")
    assert {name: value.dtype for name, value in saved.items()} == dict.fromkeys(
        ["0.weight", "2.weight", "2.bias"], torch.bfloat16
    )
    (folder / "mp_rank_00_model_states.pt").touch()
    refusals = {
        "zero_to_fp32": lambda: engine.load_checkpoint(folder.parent, folder.name),
        "no checkpoint in .*nowhere$": lambda: engine.load_checkpoint(folder, "nowhere"),
        "no checkpoint in .*elsewhere$": lambda: engine.load_checkpoint(folder, "elsewhere", load_module_only=True),
        "needs a length": lambda: engine.deepspeed_io(iter([])),
        "retain_graph": lambda: engine.backward(loss, retain_graph=True),
        "mpu": lambda: deepspeed.initialize(model=model, mpu=object()),
        "one of config": lambda: deepspeed.initialize(args, model, config={}),
    }
    for message, call in refusals.items():
        with pytest.raises(phalanx.Error, match=message):
            call()
    return engine.global_steps


def test_the_calls_that_scripts_use(tmp_path):
    assert run_ranks(1, _calls, tmp_path) == [2]


def _learning_rates_for_a_ratio():
    params = {"warmup_num_steps": "auto", "warmup_type": "linear"}
    config = script.CONFIG | {"gradient_accumulation_steps": 1, "scheduler": {"type": "WarmupLR", "params": params}}
    rates = []
    for own in ({"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup_steps": 0.1}, {"warmup_steps": 4}):
        scheduler = deepspeed.initialize(argparse.Namespace(max_steps=35, **own), script.model(), config=config)[3]
        scheduler.step(1)
        rates += scheduler.get_lr()
    return rates


def test_an_auto_warm_up_may_be_a_ratio_of_the_steps():
    assert run_ranks(1, _learning_rates_for_a_ratio) == [[0.5 / 4] * 3]


def _alone():
    dist.destroy_process_group()
    deepspeed.init_distributed("nccl")
    engine, optimizer, _, _ = deepspeed.initialize(model=script.model(), config={"train_batch_size": 1})
    return dist.get_world_size(), optimizer, engine(torch.ones(1, 6))


def test_a_script_that_is_alone_has_a_process_group_and_needs_no_optimizer():
    assert_close(run_ranks(1, _alone), [(1, None, script.model()(torch.ones(1, 6)))])
