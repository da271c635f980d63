"""Jobs on a mixture of experts: the balance loss of the whole batch, and the load of the experts."""

import pytest
import torch
from finetune import plain, tiny
from finetune.jobs import finish
from torch.nn.utils.rnn import pad_sequence

ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4}
ONE_EACH, PIPED, STAGE_3 = "engine.micro_batch_size=1", "engine.pipeline.size=2", "engine.zero.stage=3"


def loss_of_padded_batch(model, documents):
    def padded(key, value):
        return pad_sequence([each[key][0] for each in documents], batch_first=True, padding_value=value)

    ids = padded("input_ids", -1)
    return model(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), labels=padded("labels", -100)).loss


@pytest.mark.parametrize(
    "layouts",
    [
        [[STAGE_3], [ONE_EACH, "data.packed=false"], [PIPED]],
        pytest.param(
            [[STAGE_3, ONE_EACH, "engine.activation_checkpointing=true"], ["engine.tensor.size=2", ONE_EACH]],
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_job_equals_transformers_on_the_whole_batch(tmp_path, monkeypatch, layouts):
    model = tiny.save(tmp_path / "base", "mixtral", **ROUTED)
    job = tiny.write_job(tmp_path, rows=21, model=model, batch_size=4, **plain.KEYS)
    finish(2, *([job, *layout, f"output_dir={tmp_path}/{number}/out"] for number, layout in enumerate(layouts)))
    monkeypatch.setattr(plain, "mean_loss", loss_of_padded_batch)
    for number, layout in enumerate(layouts):
        rows = plain.rows_of([plain.document(*pair) for pair in tiny.exchanges(21)], "data.packed=false" not in layout)
        trained = plain.train(plain.load(model), tmp_path / str(number), rows, batch_size=4, epochs=1)
        exported = plain.load(tmp_path / str(number) / "out/model")
        torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=1e-5, atol=1e-5)


def test_the_load_is_that_of_all_ranks_and_stages(tmp_path):
    model = tiny.save(tmp_path / "base", "mixtral", num_local_experts=4)
    job = tiny.write_job(tmp_path, rows=2, model=model, batch_size=2, max_steps=1, **plain.KEYS)
    row = {"messages": tiny.conversation(*tiny.exchanges(1)[0])}  # equal samples need no padding
    tiny.write_lines(next(tmp_path.glob("*.jsonl")), [row, row])
    layouts = [[STAGE_3, "engine.activation_checkpointing=true"], [PIPED], ["engine.context.size=2"]]
    outs = finish(
        2, *([job, "data.packed=false", *each, f"output_dir={tmp_path}/{n}"] for n, each in enumerate(layouts))
    )

    logits = plain.load(model)(**plain.document(*tiny.exchanges(1)[0]), output_router_logits=True).router_logits
    counts = torch.stack([layer.topk(2).indices.flatten().bincount(minlength=4) for layer in logits]).double()
    shares = counts / counts.mean(1, keepdim=True)
    for number, out in enumerate(outs):
        [line] = tiny.read_metrics(tmp_path / str(number))
        assert [line["expert_load_max"], line["expert_load_min"]] == pytest.approx(
            [float(shares.max()), float(shares.min())]
        )
        assert f"busiest expert {shares.max():.1f}x" in out
