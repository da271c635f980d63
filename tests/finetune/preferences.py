"""Pairs to train on, and what a DPO job should give: a plain loop over one document at a time, and TRL's trainer."""

import copy

import pytest
import torch
from finetune import plain, tiny

BETA, LR = 0.3, 0.05
# TRL also trains on what a template writes after the answer's end token, so this one writes nothing there.
TEMPLATE = tiny.CHATML.replace("<|close|>\n", "<|close|>{% if m.role != 'assistant' %}\n{% endif %}").replace(
    "%}\n", "%}{{ '\\n' }}"
)
METRICS = ("loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen")


def triples(count):
    """Questions, each with a better and a worse answer, of many lengths."""
    others = tiny.exchanges(2 * count)[::-1]
    return [(*exchange, f"{others[row][1]} red") for row, exchange in enumerate(tiny.exchanges(count))]


def rows(count):
    def answer(text):
        return [{"role": "assistant", "content": text}]

    return [
        {"prompt": tiny.conversation(question), "chosen": answer(chosen), "rejected": answer(rejected)}
        for question, chosen, rejected in triples(count)
    ]


def write_job(folder, count=12, kind="llama", changes=(), data=(), **keys):
    keys = {
        "model": tiny.save(folder / "base", kind, TEMPLATE, **dict(changes)),
        "dpo": {"beta": BETA},
        "batch_size": 3,
        "optimizer": {"name": "sgd", "lr": LR},
        "schedule": {"warmup_steps": 0},
        **keys,
        "engine": {"precision": "fp32", "clip_grad_norm": None, **keys.get("engine", {})},
    }
    data = {
        "path": tiny.write_lines(folder / "pairs.jsonl", rows(count)),
        "max_length": 48,
        "shuffle": False,
        **dict(data),
    }
    return tiny.write_job(folder, data=data, **keys)


def log_prob(model, document):
    log_probs = model(input_ids=document["input_ids"]).logits[0, :-1].log_softmax(-1)
    labels = document["labels"][0, 1:]
    return log_probs[labels >= 0].gather(1, labels[labels >= 0, None]).double().sum()


def plain_metrics(model, reference, pairs):
    log_probs = torch.stack([torch.stack([log_prob(model, each) for each in pair]) for pair in pairs])
    with torch.no_grad():
        before = torch.stack([torch.stack([log_prob(reference, each) for each in pair]) for pair in pairs])
    chosen, rejected = (BETA * (log_probs - before)).T
    return {
        "loss": torch.log1p(torch.exp(rejected - chosen)).mean(),
        "rewards/chosen": chosen.mean(),
        "rewards/rejected": rejected.mean(),
        "rewards/margins": (chosen - rejected).mean(),
        "rewards/accuracies": (chosen > rejected).double().mean(),
        "logps/chosen": log_probs[:, 0].mean(),
        "logps/rejected": log_probs[:, 1].mean(),
        "logps/chosen_change_per_token": chosen.sum() / BETA / sum((pair[0]["labels"] >= 0).sum() for pair in pairs),
    }


def documents(count):
    return [[plain.document(question, answer) for answer in answers] for question, *answers in triples(count)]


def plain_run(model, pairs, packed, batch_size=3, epochs=2):
    """Trains `model` as a job of `write_job` does. Returns each step's metrics, and the untrained model."""
    sequences = []
    for pair in pairs:
        if not (packed and sequences and plain.size([each for some in (*sequences[-1], pair) for each in some]) <= 96):
            sequences.append([])
        sequences[-1].append(pair)
    reference, optimizer, steps = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=LR), []
    for start in list(range(0, len(sequences), batch_size)) * epochs:
        metrics = plain_metrics(model, reference, [pair for some in sequences[start:][:batch_size] for pair in some])
        metrics["loss"].backward()
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({name: value.item() for name, value in metrics.items()})
    return steps, reference


def assert_same_steps(found, expected, names=METRICS):
    """A reward is a difference of log-probabilities of about -50, so its rounding is absolute."""
    assert len(found) == len(expected) > 1
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        wanted = (*names, "rewards/accuracies") if step > 1 else names  # at first, each margin is zero but for rounding
        for name in wanted:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5, abs=1e-5), (step, name, ours[name], theirs[name])


def trl_run(folder, model, count, steps):
    """Trains `model` with TRL on the whole data in each step, in this process on the CPU. Returns each step's log."""
    import datasets
    import trl

    arguments = trl.DPOConfig(
        output_dir=str(folder / "trl"),
        beta=BETA,
        per_device_train_batch_size=count,
        max_steps=steps,
        optim="sgd",
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data, tokenizer = datasets.Dataset.from_list(rows(count)), tiny.tokenizer(TEMPLATE, pad_token="</s>")
    trainer = trl.DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:steps]


def assert_equals_trl(folder, run_jobs, *, lora, count=5, steps=3, **keys):
    """Under SGD the change of a weight is its gradients' sum, so comparing the changes compares the gradients."""
    import peft

    pytest.importorskip("trl")
    job = write_job(folder, count, batch_size=count, max_steps=steps, lora={"rank": 4} if lora else None, **keys)
    model, trained = plain.load(folder / "base"), folder / "out/model"
    if lora:  # the first step leaves the A matrices as they began
        run_jobs([job], [job, "max_steps=1", f"output_dir={folder}/first"])
        model = peft.PeftModel.from_pretrained(model, folder / "first/model", is_trainable=True)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.detach().zero_()
        ours = peft.PeftModel.from_pretrained(plain.load(folder / "base"), trained)
    else:
        run_jobs([job])
        ours = plain.load(trained)
    before = {name: value.detach().clone() for name, value in model.named_parameters() if value.requires_grad}
    assert_same_steps(tiny.read_metrics(folder / "out"), trl_run(folder, model, count, steps))
    for name, start in before.items():
        change, expected = (each.get_parameter(name).detach() - start for each in (ours, model))
        assert expected.norm() > 0 and (change - expected).norm() < 1e-4 * expected.norm(), name
