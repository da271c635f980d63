"""Whatever goes into or comes out of a split model is whole, and fits any other layout."""

import pytest
import torch
import torch.distributed as dist
import transformers
from split_models import CASES

from support.parity import adamw, assert_close, engine_for, share, start_engine, train_plain
from support.ranks import run_ranks

GPT2 = CASES["gpt2"]  # its fused projection is split along its second dimension, into several sections
BATCHES = GPT2.batches([4, 5, 3])
TWO = {"tensor": {"size": 2}}


def resume(folder, step, **layout):
    """Takes one step, from the checkpoint of the last."""
    with engine_for(GPT2, adamw, **layout) as engine:
        engine.load(folder, missing_ok=not step)
        assert engine.steps == step
        engine.train_step(*share(BATCHES[step], engine))
        engine.save(folder)
        assert_close(engine.full_state_dict(), train_plain(GPT2, BATCHES[: step + 1], adamw).state, str(layout))


def through_layouts(folder, configs):
    resume(folder, 0, stage=3, config=configs[0])
    resume(folder, 1, stage=1, config=configs[1])


def test_a_checkpoint_moves_between_tensor_sizes_and_to_one_process(tmp_path):
    run_ranks(4, through_layouts, tmp_path, [TWO, {"tensor": {"size": 4}}])
    resume(tmp_path, 2)


@pytest.mark.full
@pytest.mark.parametrize("config", [{**TWO, "pipeline": {"size": 2}}, {"tensor": {"size": 4}}])
def test_a_checkpoint_of_eight_ranks_loads_on_one_process_and_on_zero_3(tmp_path, config):
    run_ranks(8, resume, tmp_path, 0, stage=3, config=config)
    with engine_for(GPT2, adamw) as engine:
        engine.load(tmp_path)
        assert_close(engine.full_state_dict(), train_plain(GPT2, BATCHES[:1], adamw).state)
    run_ranks(3, resume, tmp_path, 1, stage=3)
    run_ranks(8, resume, tmp_path, 2, stage=1, config=config)


def in_and_out(folder):
    expected = train_plain(GPT2, BATCHES[:1])
    with engine_for(GPT2, stage=1, config=TWO) as engine:
        assert engine.model.transformer.h[0].attn.c_attn.weight.shape == (16, 24)
        assert "weights are split over 2 tensor ranks" in str(engine)
        engine.train_step(*share(BATCHES[0], engine))
        engine.export(folder)
    assert_close(engine.model.state_dict(), expected.state)
    GPT2.loss(engine.model, *BATCHES[1]).backward()
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(plain.state_dict(), expected.state)
    GPT2.loss(plain, *BATCHES[1]).backward()
    assert_close([p.grad for p in engine.model.parameters()], [p.grad for p in plain.parameters()])

    def empty():
        with torch.device("meta"):
            return type(plain)(plain.config)

    with start_engine(empty(), stage=3, config=TWO, weights=folder) as engine:
        assert_close(engine.full_state_dict(), expected.state)
        engine.load_state_dict(other := GPT2.model(seed=5).state_dict())
        assert_close(engine.full_state_dict(), other)
    drawn = []
    for config in (TWO, {}):
        torch.manual_seed(0)
        with start_engine(model := empty(), stage=3, config=config, init=model._init_weights) as engine:
            drawn.append(engine.full_state_dict())
    assert_close(*drawn)


def test_weights_come_from_files_or_init_and_go_back_whole(tmp_path):
    run_ranks(4, in_and_out, tmp_path)


def merged(folder):
    case = CASES["lora"]
    with engine_for(case, config=TWO) as engine:
        engine.train_step(*case.batches([3])[0])
        engine.export(folder, merge=True)
    expected = engine.model.merge_and_unload().state_dict()
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)


@pytest.mark.full
def test_a_split_adapter_is_merged_on_export(tmp_path):
    run_ranks(2, merged, tmp_path)


def other_calls():
    case = CASES["tied"]
    plain, ((inputs, _),) = case.model().eval(), case.batches([3])
    tokens = inputs["input_ids"]
    for stage, sequence in ((0, True), (3, False)):
        with engine_for(case, stage=stage, config={"tensor": {"size": 2, "sequence_parallel": sequence}}) as engine:
            assert_close(engine.eval_step(inputs).loss, plain(**inputs).loss.item())
            flags = {"input_ids": tokens, "output_hidden_states": True, "use_cache": False}
            assert_close(dict(engine.predict(flags)), dict(plain(**flags)))
            options = {"max_new_tokens": 3, "attention_mask": torch.ones_like(tokens)}
            assert torch.equal(engine.model.generate(tokens, **options), plain.generate(tokens, **options))
            torch.manual_seed(dist.get_rank())
            sampled = engine.model.generate(tokens, do_sample=True, **options)
            engine.backward(engine(**inputs).loss)
            engine.step()
            assert_close(engine.full_state_dict(), train_plain(case, [(inputs, None)]).state)
    return sampled.tolist()


def test_evaluation_prediction_generation_and_a_manual_loop():
    first, second = run_ranks(2, other_calls)
    assert first == second
