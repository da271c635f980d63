"""Trainer on the engine with quantized weights, against stock Trainer with bitsandbytes."""

import pytest
import transformers
from finetune import tiny
from integrations.trainer_cases import assert_same_outcome, in_one_process, language_model, outcome, start
from quantization.qlora import adapter_of, in_four_bits, loaded, with_adapter

from support.parity import assert_close
from support.ranks import run_ranks

pytest.importorskip("bitsandbytes")


def train(models, output, config, is_in_four_bits):
    from phalanx.integrations.deferred import deferring_weights

    build = start(models, output, config, num_train_epochs=1)
    with deferring_weights(enabled=not is_in_four_bits):  # as under `phalanx run --engine`
        base = (in_four_bits if is_in_four_bits else loaded)(models / "llama")
    trainer = language_model(build, kind=transformers.Trainer, model=with_adapter(base))
    trainer.train()
    trainer.save_model()
    found = outcome(trainer)
    found.weights = adapter_of(found.weights)
    return found, None if is_in_four_bits else trainer.model.merge_and_unload().state_dict()


def train_both(models, output):
    return train(models, output / "a", {}, True), train(models, output / "b", {"quantize": "nf4"}, False)


@pytest.mark.slow
def test_a_four_bit_model_and_nf4_train_as_in_stock_trainer(tmp_path):
    tiny.save(tmp_path / "llama", hidden_size=64)
    stock, _ = in_one_process(train, tmp_path, tmp_path / "stock", None, True)
    (four_bits, _), (nf4, merged) = run_ranks(2, train_both, tmp_path, tmp_path)[0]
    assert_same_outcome(four_bits, stock)
    assert_same_outcome(nf4, stock)
    (plain := with_adapter(loaded(tmp_path / "llama"))).load_state_dict(stock.weights, strict=False)
    assert_close(merged, plain.merge_and_unload().state_dict())
