"""What a job should give: a plain loop that shows the model one document at a time."""

import pytest
import torch
import transformers
from finetune import tiny

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.5}
KEYS = {  # of a job that `train` follows
    "data": {"shuffle": False},
    "optimizer": SGD,
    "schedule": {"name": "linear", "warmup_steps": 2},
    "engine": {"precision": "fp32", "clip_grad_norm": 100.0},
}


def document(question, answer):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(tiny.conversation(question), add_generation_prompt=True)["input_ids"]
    reply = tokenizer(f"{answer}<|close|>")["input_ids"]
    return {"input_ids": torch.tensor([prompt + reply]), "labels": torch.tensor([[-100] * len(prompt) + reply])}


def size(documents):
    return sum(each["input_ids"].numel() for each in documents)


def rows_of(documents, packed):
    rows = []
    for each in documents:
        if not (packed and rows and size([*rows[-1], each]) <= 64):
            rows.append([])
        rows[-1].append(each)
    return rows


def packed_rows(count):
    return rows_of([document(*pair) for pair in tiny.exchanges(count)], packed=True)


def mean_loss(model, documents):
    counts = [int((each["labels"] != -100).sum()) for each in documents]
    return sum(model(**each).loss * count for each, count in zip(documents, counts, strict=True)) / sum(counts)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def warm_then_linear(step, steps):
    return 0.1 * ((step + 1) / 2 if step < 2 else 1 - (step - 2) / (steps - 2))


def train(model, folder, rows, batch_size, epochs, rate=warm_then_linear):
    """Checks each of the job's steps on the way."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    batches = [rows[at : at + batch_size] for at in range(0, len(rows), batch_size)] * epochs
    for step, (batch, found) in enumerate(zip(batches, tiny.read_metrics(folder / "out"), strict=True)):
        documents = [each for row in batch for each in row]
        lr = optimizer.param_groups[0]["lr"] = rate(step, len(batches))
        loss = mean_loss(model, documents)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
        optimizer.zero_grad()
        expected = {
            "step": step + 1,
            "loss": loss.item(),
            "grad_norm": norm.item(),
            "lr": lr,
            "tokens": size(documents),
        }
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        assert min(found["seconds"], found["tflops"], found["peak_memory_bytes"]) > 0
    return model


def assert_plain_loop_agrees(folder, *arguments, **keywords):
    model = train(load(folder / "base"), folder, *arguments, **keywords)
    torch.testing.assert_close(load(folder / "out/model").state_dict(), model.state_dict(), rtol=1e-5, atol=1e-5)
