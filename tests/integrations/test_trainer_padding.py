"""Results that depend on how far a batch is padded."""

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from trainer_cases import (
    assert_same_outcome,
    both_splits,
    in_one_process,
    language_model,
    outcome,
    save_models,
    start,
    tokenizer,
    tokens,
)

from phalanx.integrations.padding import padded_like, wider_shares
from support.ranks import run_ranks


def answering(build):
    """Its softmax is over all positions, the padded ones too."""
    data = both_splits(lambda n, q, a: {"input_ids": tokens(q + a), "start_positions": n % 2, "end_positions": 2})
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(build.models / "bert")
    return build.trainer(transformers.Trainer, model=model, processing_class=tokenizer(), **data)


def unmasked_loss_on_a_stream(build):
    class Unmasked(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = outputs.loss + outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    trainer = language_model(build, kind=Unmasked)
    trainer.data_collator.tokenizer.padding_side = "left"
    trainer.train_dataset, trainer.args.max_steps = trainer.train_dataset.to_iterable_dataset(), 2
    return trainer


def train_both(models, output, config):
    outcomes = []
    for case in (answering, unmasked_loss_on_a_stream):
        trainer = case(start(models, output, config, num_train_epochs=1))
        trainer.train()
        outcomes.append(outcome(trainer))
    return outcomes


def test_shares_have_the_padding_of_the_global_batch(tmp_path):
    models = save_models(tmp_path / "models")
    stock = in_one_process(train_both, models, tmp_path, None)
    for ours, theirs in zip(run_ranks(3, train_both, models, tmp_path, {})[0], stock, strict=True):
        assert_same_outcome(ours, theirs)


def test_each_dimension_has_its_own_widest_share():
    widths = [[[3], [4]], None, [[5], [2]], [[2], [6]]]
    assert [wider_shares(widths, share) for share in (0, 2, 3)] == [[2, 3], [3], [2]]


@pytest.mark.parametrize(
    "collate",
    [lambda rows: pad_sequence(sorted(rows, key=len, reverse=True), True), lambda rows: torch.cat(rows)[None]],
    ids=["sorts", "packs"],
)
def test_a_collator_that_moves_samples_keeps_its_own_batch(collate):
    rows = [torch.tensor([1, 2]), torch.tensor([3, 4, 5])]
    own = collate(rows[:1])
    assert padded_like(own, collate(rows), range(1), 2) is own
