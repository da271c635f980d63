"""The engine's other calls under context parallelism: a manual loop, predictions, dropout, checkpoints and refusals."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from cut_models import CASES, Homemade, bare_batch, causal, flat_loss, layout, masked_loss, shifted_loss, targeted_batch
from torch import nn
from torch.utils.checkpoint import checkpoint

import phalanx
from phalanx.parallel import lazy_head
from phalanx.parallel.context import CutTensor
from phalanx.parallel.context.check import ContextCheck
from support.models import gpt2, token_batch
from support.parity import (
    assert_close,
    assert_same_history,
    check_parity,
    engine_for,
    history_of,
    sgd,
    start_engine,
    train_plain,
)
from support.pretrained import PeakBytes
from support.ranks import run_ranks

LLAMA = CASES["llama"]


@contextmanager
def never_gathering():
    """It leaves out the first call's check of the model, which compares whole results."""
    with (
        mock.patch.object(CutTensor, "whole", side_effect=AssertionError("a tensor was all-gathered")),
        mock.patch.object(ContextCheck, "_require_exact"),
    ):
        yield


def manual_loop():
    batches = LLAMA.batches((3, 2))
    with engine_for(LLAMA, **layout(stage=3)) as engine, never_gathering():
        results = []
        for inputs, _ in batches:
            output = engine(**inputs)
            assert output.logits.shape == (*inputs["labels"].shape, 37)
            with torch.no_grad():
                assert output.logits.argmax(-1).shape == inputs["labels"].shape
            engine.backward(output.loss)
            results.append(engine.step())
        history = history_of(engine, results)
    assert_same_history(history, train_plain(LLAMA, batches))


def predictions():
    plain, [(inputs, _)] = LLAMA.model().eval(), CASES["padded"].batches([3])
    asked = {**inputs, "output_hidden_states": True, "use_cache": False}
    with engine_for(LLAMA, **layout(micro_batch_size=2)) as engine, torch.no_grad():
        found, wanted = engine.predict(asked), plain(**asked)
        assert type(found.logits) is torch.Tensor
        assert_close([found.logits, found.hidden_states], [wanted.logits, wanted.hidden_states])
        prompt = {"input_ids": inputs["input_ids"][:1, 2:5], "max_new_tokens": 4, "do_sample": False}
        if engine.is_main:  # alone
            assert torch.equal(engine.model.eval().generate(**prompt), plain.generate(**prompt))
        cached = engine.predict({"input_ids": inputs["input_ids"][:2], "use_cache": True})
        assert_close(cached.logits, plain(inputs["input_ids"][:2]).logits)
        assert cached.past_key_values.get_seq_length() == 11


def attention_weights():
    torch.manual_seed(0)
    model, [(inputs, _)] = causal("llama", attention="eager"), LLAMA.batches([2])
    wanted = model(**inputs, output_attentions=True).attentions
    with start_engine(model, **layout()) as engine:
        assert_close(engine.predict({**inputs, "output_attentions": True}).attentions, wanted)


def pooled_logits_are_ordinary():
    case = CASES["classifier"]
    with engine_for(case, **layout()) as engine:
        assert type(engine(**case.batches([2])[0][0]).logits) is torch.Tensor


def losses_need_no_whole_logits():
    inputs, labels = targeted_batch(4, torch.Generator().manual_seed(0))
    for loss_fn in (shifted_loss, masked_loss):
        model = LLAMA.model()
        with (
            start_engine(model, sgd(model.parameters()), loss_fn=loss_fn, **layout(micro_batch_size=2)) as engine,
            never_gathering(),
        ):
            assert_close(engine.eval_step(inputs, labels).loss, engine.train_step(inputs, labels).loss)


def a_loss_that_couples_samples_is_still_refused():
    def contrastive(output, _):
        last = output.logits[:, -1]
        return nn.functional.cross_entropy(last @ last.T / 10, torch.arange(len(last)))

    model = LLAMA.model()
    engine = start_engine(model, sgd(model.parameters()), loss_fn=contrastive, **layout(micro_batch_size=4))
    with engine, pytest.raises(phalanx.UsageError, match="cannot be put together"):
        engine.train_step(*targeted_batch(8, torch.Generator().manual_seed(0)))


def the_models_own_loss_gets_the_chunked_head():
    with (
        mock.patch.object(lazy_head, "LEAST_LOGITS", 0),
        mock.patch.object(lazy_head.LazyLogits, "_compute_whole", side_effect=AssertionError("logits were computed")),
        mock.patch.object(lazy_head, "head_inputs", side_effect=lazy_head.head_inputs) as chunked,
    ):
        check_parity(LLAMA, [layout(stage=3)], rows=(2, 2))
    assert chunked.called


def other_calls():
    manual_loop()
    predictions()
    attention_weights()
    pooled_logits_are_ordinary()
    losses_need_no_whole_logits()
    a_loss_that_couples_samples_is_still_refused()
    the_models_own_loss_gets_the_chunked_head()


def test_a_manual_loop_predictions_and_generation():
    run_ranks(2, other_calls)


def peak_bytes():
    ids, peaks = torch.randint(37, (1, 512), generator=torch.Generator().manual_seed(0)), []
    for size in (1, 2):
        model = LLAMA.model()
        with start_engine(model, sgd(model.parameters()), **layout(size, data_size=1)) as engine, PeakBytes() as meter:
            engine.train_step({"input_ids": ids, "labels": ids, "use_cache": False})
        peaks.append(meter.peak)
    return peaks


def test_a_rank_holds_about_half_of_the_activations():
    whole, cut = run_ranks(2, peak_bytes)[0]
    assert cut < 0.6 * whole


def dropout():
    inputs, _ = token_batch(2, torch.Generator().manual_seed(0))
    inputs = {key: value[:, :10] for key, value in inputs.items()}
    histories, masks = [], []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model = gpt2(dropout=0.5)
        model.transformer.h[0].mlp.dropout.register_forward_hook(lambda _, __, out: masks.append((out == 0).tolist()))
        with mock.patch("phalanx.distributed.mesh.unused_seed", return_value=7):
            engine = start_engine(model, sgd(model.parameters()), **layout(activation_checkpointing=recomputes))
        with engine:
            histories.append(history_of(engine, [engine.train_step(inputs) for _ in range(2)]))
    assert_same_history(*histories)
    assert masks[0] != masks[1]
    return masks[0]


def test_dropout_differs_between_the_runs_of_a_sequence_and_repeats_in_a_recomputation():
    first, second = run_ranks(2, dropout)
    assert first != second


def moving_checkpoints(folder):
    batches, results = LLAMA.batches((2, 2, 2)), []
    for batch, options in zip(
        batches, [layout(stage=3), layout(1, stage=1, data_size=1), layout(stage=2)], strict=True
    ):
        with engine_for(LLAMA, **options) as engine:
            engine.load(folder, missing_ok=True)
            results.append(engine.train_step(*batch))
            engine.save(folder)
            history = history_of(engine, results)
    assert_same_history(history, train_plain(LLAMA, batches))


@pytest.mark.slow
def test_a_checkpoint_moves_to_and_from_other_layouts(tmp_path):
    run_ranks(2, moving_checkpoints, tmp_path)


def refusals():
    own = LLAMA.batch(2, torch.Generator().manual_seed(dist.get_rank()))[0]
    same = LLAMA.batches([2])[0][0]
    with engine_for(LLAMA, **layout()) as engine:
        with pytest.raises(phalanx.UsageError, match="ranks 0 and 1 share each sequence, but have different data"):
            engine.train_step(own)
        with pytest.raises(phalanx.UsageError, match="ranks of a context group have different data"):
            engine(**own)
        with pytest.raises(phalanx.UsageError, match="pass use_cache=False"):
            engine(**same, use_cache=True)

    class Normed(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.mT).mT

    def with_batch_norm(block):
        block.norm = Normed(12)

    def recomputing_attention(block):
        block.forward = lambda x: x + checkpoint(block.attention, x, use_reentrant=True)

    for change, cause in ((with_batch_norm, "only a part of each sequence"), (recomputing_attention, "apart from its")):
        torch.manual_seed(0)
        model = Homemade()
        change(model.blocks[0])
        engine = start_engine(model, sgd(model.parameters()), loss_fn=flat_loss, **layout())
        with pytest.raises(phalanx.UsageError, match=cause), engine:
            engine.train_step(*bare_batch(2, torch.Generator().manual_seed(0)))

    kept, model = [], Homemade()
    model.blocks[0].mlp.register_forward_hook(lambda _, __, output: kept.append(output.square().sum()))
    penalized = {"loss_fn": lambda logits, labels: flat_loss(logits, labels) + 1e-3 * kept[-1]}
    engine = start_engine(model, sgd(model.parameters()), **penalized, **layout())
    with pytest.raises(phalanx.UsageError, match="covers only its rank's tokens"), engine:
        engine.train_step(*bare_batch(2, torch.Generator().manual_seed(0)))
    with pytest.raises(phalanx.ConfigError, match="has no blocks"):
        start_engine(nn.Linear(2, 2), **layout())


def test_what_cannot_be_cut_is_refused():
    run_ranks(2, refusals)


def another_implementation():
    """A kernel from elsewhere gets whole sequences: of a rank's heads if it is a FlashAttention, and else of all."""
    calls = []

    def kernel(layer, query, key, value, attention_mask, scaling, position_ids, **_):
        calls.append((query.shape[1], query.shape[2], position_ids.shape[1]))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None

    [(inputs, _)] = LLAMA.batches([2])
    wanted = LLAMA.model()(**inputs).logits
    for name, heads in (("flash_of_a_test", 2), ("of_a_test", 4)):
        transformers.AttentionInterface.register(name, kernel)
        model = LLAMA.model()
        model.config._attn_implementation = name
        with start_engine(model, **layout()) as engine:
            assert_close(engine.predict(inputs).logits, wanted)
        assert calls[-1] == (heads, 11, 11)


@pytest.mark.full
def test_an_attention_implementation_that_is_not_ours():
    run_ranks(2, another_implementation)


def penalize_inside_a_block():
    model, seen = gpt2(), []
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, out: seen.append(out.square().mean()))
    inputs, _ = token_batch(2, torch.Generator().manual_seed(0))

    def loss_fn(output, _):
        return output.loss + 1e3 * seen[-1]

    with start_engine(model, sgd(model.parameters()), loss_fn=loss_fn, **layout()) as engine:
        for step in (engine.eval_step, engine.train_step):
            with pytest.raises(phalanx.UsageError, match="covers only its rank's tokens"):
                step(inputs)


def test_a_term_from_inside_a_block_is_refused_in_evaluation_and_in_training():
    run_ranks(2, penalize_inside_a_block)
