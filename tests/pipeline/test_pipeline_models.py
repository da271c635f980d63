"""Unmodified Hugging Face models in a pipeline, against one plain process."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from phalanx.parallel.pipeline.partition.partitioner import Partitioner
from phalanx.parallel.pipeline.schedule import SCHEDULES
from support.models import VOCABULARY, Case, bert, gpt2, llama, token_batch
from support.parity import (
    TRANSPORTS,
    History,
    assert_close,
    assert_same_history,
    engine_for,
    history_of,
    plain_update,
    sgd,
    train_plain,
)
from support.pretrained import SIZES, vit
from support.ranks import run_ranks

BATCH_SIZES, MICRO_BATCH = (7, 5), 2
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_hidden_layers": 3, "num_key_value_heads": 1}


def qwen3():
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(head_dim=4, **DECODER))


def mixtral(router_weight=0.5):
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": router_weight}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER, **routing))


def t5():
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def llava():
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **{**SIZES, "num_hidden_layers": 3})
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**DECODER), image_token_index=0
    )
    return transformers.LlavaForConditionalGeneration(config)


def padded_batch(samples, generator):
    """Only the second and fourth micro-batches are padded. For the others, transformers builds no mask at all."""
    inputs, _ = token_batch(samples, generator)
    mask = torch.ones_like(inputs["input_ids"])
    mask[2:3, 7:], mask[3:4, 9:], mask[6:, 4:] = 0, 0, 0
    labels = inputs["labels"].masked_fill(mask == 0, -100)
    labels[:, 1] = inputs["input_ids"][:, 1]
    return {**inputs, "attention_mask": mask, "labels": labels}, None


def translation_batch(samples, generator):
    inputs, _ = padded_batch(samples, generator)
    return {**inputs, "labels": inputs["labels"][:, :6].contiguous()}, None


def picture_batch(samples, generator):
    pixels = torch.randn(samples, 3, 8, 8, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (samples,), generator=generator)}, None


CASES = {
    "llama": Case(partial(llama, num_hidden_layers=5), padded_batch),
    "gpt2": Case(gpt2, padded_batch),
    "qwen3": Case(qwen3, padded_batch),
    "bert": Case(bert, padded_batch),
    "t5": Case(t5, translation_batch),
    "vit": Case(vit, picture_batch),
    "mixtral": Case(mixtral, padded_batch),
}


def checkpointed(case, **options):
    def build():
        model = case.build()
        model.gradient_checkpointing_enable(options or None)
        return model

    return replace(case, build=build)


def micro_batches(inputs):
    starts = range(0, len(inputs["labels"]), MICRO_BATCH)
    return [{key: value[start : start + MICRO_BATCH] for key, value in inputs.items()} for start in starts]


def weighted_loss(model, pieces):
    """Of a causal language model, which does not predict its first token."""
    counts = [(inputs["labels"][:, 1:] != -100).sum() for inputs in pieces]
    return sum(model(**inputs).loss * count for inputs, count in zip(pieces, counts, strict=True)) / sum(counts)


def train_in_pieces(case, steps):
    model, history = case.model(), History()
    optimizer = sgd(model.parameters())
    for pieces in steps:
        (loss := weighted_loss(model, pieces)).backward()
        plain_update(model, optimizer, history, loss)
    return history


def reference(case):
    return train_plain(case, case.batches(BATCH_SIZES))


def pipeline(case, schedule="1f1b", split="auto", *, transport="strict", shared_params="replicate", **config):
    stages = {"schedule": schedule, "split": split, "shared_params": shared_params}
    config["pipeline"] = {"size": torch.distributed.get_world_size(), **stages}
    return engine_for(case, transport=transport, config={"micro_batch_size": MICRO_BATCH, **config})


def check_training(case, *layout, **options):
    """Returns what the engine prints."""
    with pipeline(case, *layout, **options) as engine:
        history = history_of(engine, [engine.train_step(*batch) for batch in case.batches(BATCH_SIZES)])
        printed = str(engine)
    if engine.is_main:
        assert_same_history(history, reference(case), f"{printed}\n{options}")
    return printed


def check_forward(case, *layout):
    model, ((inputs, _),) = case.model().eval(), case.batches(BATCH_SIZES[:1])
    with pipeline(case, *layout) as engine, torch.no_grad():
        assert_close(engine.eval_step(inputs).loss, float(model(**inputs).loss))
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"][:, :4]
        del inputs["labels"]
        for flags in ({}, {"output_hidden_states": True}):
            output, expected = engine.predict(inputs | flags), model(**inputs, **flags, use_cache=False)
            assert type(output) is type(expected)
            assert_close(dict(output), dict(expected), f"{engine}\n{flags}")


def _two_ranks():
    for name, schedule in zip(
        CASES, ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "auto", "zero_bubble"), strict=True
    ):
        check_training(CASES[name], schedule)
    check_training(CASES["gpt2"], "zbv", transport="shm", shared_params="transmit")
    assert "from decoder " in check_training(CASES["t5"], "1f1b", ["decoder"], transport="torch")
    check_training(CASES["llama"], "zero_bubble", ["model.layers.1.mlp"], activation_checkpointing=True)
    check_training(CASES["mixtral"], activation_checkpointing=True)
    check_training(checkpointed(CASES["mixtral"]))
    check_training(checkpointed(CASES["gpt2"]), "interleaved")
    check_training(checkpointed(CASES["llama"]), "1f1b", ["model.layers.1.mlp"])
    check_training(checkpointed(CASES["t5"]), "zbv")  # a leaf that needs a gradient goes to a stage on the same rank
    for name in ("llama", "t5", "vit"):
        check_forward(CASES[name])


def test_families_train_and_predict_on_two_ranks():
    run_ranks(2, _two_ranks)


def _three_ranks():
    check_training(CASES["llama"], "zbv")
    check_training(CASES["mixtral"], "gpipe")
    check_training(CASES["t5"], "zero_bubble", ["encoder.block.1", "decoder.block.1.layer.1"])
    check_training(CASES["bert"], "1f1b", ["bert.encoder.layer.0.attention.output", "cls"])
    check_forward(CASES["gpt2"])


def test_families_train_and_predict_on_three_ranks():
    run_ranks(3, _three_ranks)


def test_the_router_loss_moves_the_weights_far_beyond_the_tolerance():
    balanced = reference(CASES["mixtral"]).state
    unbalanced = reference(Case(partial(mixtral, router_weight=0.0), padded_batch)).state
    for layer in range(3):
        name = f"model.layers.{layer}.mlp.gate.weight"
        assert (balanced[name] - unbalanced[name]).abs().max() > 1e-3


def _stage_of(model, stages):
    split = Partitioner(model, None).split(range(stages))
    readers = [set(stage.parameters) for stage in split.stages]
    return {name: [n for n, read in enumerate(readers) if p in read] for name, p in model.named_parameters()}


def test_parts_are_placed_in_the_order_of_use_and_not_of_definition():
    sizes = {"hidden_size": 12, "ffn_dim": 20, "num_hidden_layers": 4, "num_attention_heads": 2}
    opt = transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=VOCABULARY, word_embed_proj_dim=8, **sizes))
    stage_of = _stage_of(opt, 2)
    assert stage_of["model.decoder.project_in.weight"] == [0]
    assert stage_of["model.decoder.project_out.weight"] == stage_of["model.decoder.final_layer_norm.weight"] == [1]

    text, vision = {**SIZES, "vocab_size": VOCABULARY}, {**SIZES, "image_size": 8, "patch_size": 4}
    stage_of = _stage_of(transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)), 2)
    assert stage_of["vision_model.embeddings.class_embedding"] == [0]
    assert stage_of["text_model.final_layer_norm.weight"] == stage_of["logit_scale"] == [1]

    assert _stage_of(llava(), 3)["model.language_model.embed_tokens.weight"] == [0]


def test_a_model_whose_source_cannot_be_read_is_placed_in_the_order_of_definition():
    scope = {}
    exec("def forward(self, x): raise TypeError", scope)
    model = type("Sourceless", (torch.nn.Module,), {"forward": scope["forward"]})()
    model.first, model.second = torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 3, bias=False)
    assert _stage_of(model, 2) == {"first.weight": [0], "second.weight": [1]}


def _text_and_pictures():
    case, generator = Case(llava, None), torch.Generator().manual_seed(0)
    steps = [[token_batch(2, generator)[0] for _ in range(3)] for _ in range(2)]
    for inputs in (steps[0][0], steps[1][2]):
        inputs["input_ids"][:, :4], inputs["pixel_values"] = 0, picture_batch(2, generator)[0]["pixel_values"]
    with pipeline(case, "1f1b", ["model.vision_tower.encoder.layers.1", "model.language_model.layers.2"]) as engine:
        results = [engine.train_step(micro_batches=[(inputs, None) for inputs in pieces]) for pieces in steps]
        assert "transmitted" not in str(engine), engine
        assert_same_history(history_of(engine, results), train_in_pieces(case, steps))


def test_a_stage_begins_at_its_next_block_when_a_forward_leaves_a_tower_out():
    run_ranks(3, _text_and_pictures)


def _growing_positions():
    """The rotary module keeps the longest length so far. The late mask makes the first run be thrown away."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    case = Case(partial(llama, max_position_embeddings=6, rope_parameters=rope), None)
    inputs, _ = padded_batch(4, torch.Generator().manual_seed(0))
    whole, padded = micro_batches(inputs)
    pieces = [{key: value[:, :length] for key, value in whole.items()} for length in (7, 8, 10, 11)]
    steps = [[pieces[0], {key: value[:, :8] for key, value in padded.items()}, *pieces[2:]], pieces]
    with pipeline(case, "gpipe") as engine:
        results = [engine.train_step(micro_batches=[(inputs, None) for inputs in pieces]) for pieces in steps]
        assert_same_history(history_of(engine, results), train_in_pieces(case, steps))


def test_a_run_that_is_thrown_away_leaves_no_trace_in_attributes():
    run_ranks(2, _growing_positions)


def _changing_shapes():
    def piece(*shape):
        tokens = torch.randint(VOCABULARY, shape, generator=generator)
        return {"input_ids": tokens, "labels": tokens}

    case, generator = CASES["llama"], torch.Generator().manual_seed(0)
    steps = [[piece(2, length) for length in (8, 13, 5, 21)], [piece(2, 6)] * 4, [piece(3, 4)] * 4]
    with pipeline(case) as engine:
        results = [engine.train_step(micro_batches=[(inputs, None) for inputs in pieces]) for pieces in steps]
        assert "4 stages" in str(engine)
        assert_same_history(history_of(engine, results), train_in_pieces(case, steps))


def test_hazard_10_shapes_change_between_micro_batches_and_steps():
    run_ranks(4, _changing_shapes)


def _matrix(name):
    case = CASES[name]
    small = torch.distributed.get_world_size() == 3 and name not in ("llama", "t5")  # too few blocks for six stages
    for schedule, entry in SCHEDULES.items():
        if entry.stages_per_rank == 1 or not small:
            check_training(case, schedule)
    for transport in TRANSPORTS:
        check_training(case, "auto", transport=transport, shared_params="transmit")
    check_training(case, "zero_bubble", activation_checkpointing=True)
    check_training(checkpointed(case), "zero_bubble")
    check_forward(case)


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_every_family_under_every_schedule(name, size):
    run_ranks(size, _matrix, name)


def rotations_that_follow_the_length():
    long = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [3.0] * 2, "factor": 2.0}
    for rope in ({"rope_type": "dynamic", "factor": 4.0}, {**long, "original_max_position_embeddings": 6}):
        sizes = {"num_hidden_layers": 4, "head_dim": 4, "max_position_embeddings": 6}
        case = Case(partial(llama, rope_parameters={**rope, "rope_theta": 100.0}, **sizes), token_batch)
        steps = []
        for lengths in ((4, 5), (9, 9, 11, 3), (11, 4, 8)):
            sequences = [torch.arange(length)[None] for length in lengths]
            steps.append([{"input_ids": tokens, "labels": tokens} for tokens in sequences])
        expected = train_in_pieces(case, steps)
        for schedule in ("1f1b", "zbv"):
            with engine_for(case, transport="shm", config={"pipeline": {"size": 2, "schedule": schedule}}) as engine:
                results = [engine.train_step(micro_batches=[(each, None) for each in step]) for step in steps]
                assert_same_history(history_of(engine, results), expected, f"{rope['rope_type']}, {schedule}")


def test_rotary_tables_that_change_with_the_length_change_as_in_one_process():
    run_ranks(2, rotations_that_follow_the_length)
