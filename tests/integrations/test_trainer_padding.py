"""Results that depend on how far a batch is padded."""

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


def test_samples_are_found_where_a_collator_has_sorted_them():
    def collate(rows):
        return pad_sequence([torch.tensor(row) for row in sorted(rows, key=len, reverse=True)], batch_first=True)

    rows = [[1], [2, 3], [4, 5, 6]]
    assert padded_like(collate(rows[:2]), collate(rows), range(2), 3).tolist() == [[2, 3, 0], [1, 0, 0]]


def test_a_packed_share_is_kept():
    own = torch.tensor([[1, 2]])
    assert padded_like(own, torch.tensor([[1, 2, 3, 4, 5]]), range(1), 2) is own


def test_a_sample_may_have_several_rows():
    def collate(samples):
        return pad_sequence([torch.tensor(pair[side]) for side in (0, 1) for pair in samples], batch_first=True)

    samples = [([1], [2, 3]), ([4, 5, 6], [7])]
    assert padded_like(collate(samples[:1]), collate(samples), range(1), 2).tolist() == [[1, 0, 0], [2, 3, 0]]
    assert padded_like(collate(samples[:1]), collate(samples[::-1]), range(1, 2), 2).tolist() == [[1, 0, 0], [2, 3, 0]]


def test_a_time_major_share_is_kept():
    own = torch.tensor([[1], [2]])
    assert padded_like(own, torch.tensor([[1, 3], [2, 4], [0, 5], [0, 6]]), range(1), 2) is own
