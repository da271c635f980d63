"""Lets the model answer `eval.prompts` by greedy decoding.

Each token comes from `engine.predict`, which every layout has, and a stop need not wait for a whole answer.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.data.formats import as_document
from phalanx.finetune.data.tokens import Encoder, Example
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.preparation import JobInputs, PreparedJob

Sample = dict[str, str]  # a prompt as the model saw it, and its completion
_OPENING = 32  # the most tokens that a prompt takes of a document which is trained from its start


def encode_prompts(inputs: JobInputs) -> list[Example]:
    """Returns the tokens of `eval.prompts`, each up to where an answer would begin in the training data."""
    prompts, validation = inputs.job.eval.prompts, inputs.corpus.validation
    if isinstance(prompts, int):
        examples = [validation[index] for index in range(min(prompts, len(validation)))]
        return [_before_the_answer(example.documents[0]) for example in examples]
    encoded = [_encode(prompt, inputs) for prompt in prompts]
    for number, tokens in enumerate(encoded, 1):
        if not 0 < len(tokens) < (limit := inputs.source.max_length("longest")):
            raise ConfigError(f"eval.prompts: prompt {number} has {len(tokens):,} tokens, and needs 1 to {limit - 1:,}")
    return encoded


def _encode(prompt: str, inputs: JobInputs) -> Example:
    format, tokenizer = inputs.corpus.contents.format, inputs.source.tokenizer
    if format in ("text", "input_ids"):
        tokens: list[int] = tokenizer(prompt)["input_ids"]
        return _untrained(tokens[:-1] if tokens[-1:] == [tokenizer.eos_token_id] else tokens)
    data = inputs.job.data.model_copy(update={"train_on_prompt": False})
    format = "alpaca" if format == "alpaca" else "prompt_completion"
    row = {"instruction": prompt, "output": "a"} if format == "alpaca" else {"prompt": prompt, "completion": "a"}
    if inputs.corpus.contents.has_reasoning:  # which turns the template's thinking mode on
        row["reasoning"] = "a"
    encoder = Encoder.of_data(tokenizer, format, data)
    try:
        [example] = encoder.tokenize([encoder.draft(as_document(row, format, data), [])])
    except DataError as error:
        raise ConfigError(f"eval.prompts: {error}") from None
    return _before_the_answer(example)


def _before_the_answer(example: Example) -> Example:
    first = int(example.trained.argmax())
    if first <= 1:  # it is trained from its start, and its images, if any, must stay whole
        untrained = np.flatnonzero(~example.trained)
        first = max(min(len(example) // 2, _OPENING), int(untrained[-1]) + 1)
    return example.piece(0, first)


def _untrained(tokens: list[int], attachment: bytes = b"") -> Example:
    return Example(np.array(tokens, np.int32), np.zeros(len(tokens), bool), attachment=attachment)


class Sampler:
    def __init__(self, run: PreparedJob, prompts: list[Example], group: JobGroup, installed: ExitStack) -> None:
        """`installed` holds the loss's changes to the model, which give no logits."""
        self._run, self._prompts, self._group, self._installed = run, prompts, group, installed
        source, model = run.inputs.source, run.engine.model
        self._stops = {*source.stop_tokens, *run.inputs.tokens.ends}
        if source.has_images:  # the next forward pass would look for one more image
            self._stops.add(getattr(source.config, "image_token_id", -1))
        self._limit = source.max_length("longest")
        accepted = inspect.signature((model.get_base_model() if run.job.lora else model).forward).parameters  # type: ignore[operator]
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._caches = "past_key_values" in accepted and run.job.engine.pipeline.size == 1 and not source.has_images

    def generate(self, should_stop: Callable[[], object]) -> list[Sample] | None:
        """Returns the samples on every rank, or None after a stop. Each data rank answers one prompt at a time."""
        size, answers = self._run.engine.data_size, []
        with self._plain_model():
            for start in range(0, len(self._prompts), size):
                if (some := self._answer(self._prompts[start : start + size], should_stop)) is None:
                    return None
                answers += some
        decode = self._run.inputs.source.tokenizer.decode
        return [{"prompt": decode(p.ids), "completion": decode(a)} for p, a in zip(self._prompts, answers, strict=True)]

    def _answer(self, prompts: list[Example], should_stop: Callable[[], object]) -> list[list[int]] | None:
        engine, cache = self._run.engine, None
        answers: list[list[int]] = [[] for _ in prompts]
        while unfinished := [n for n, answer in enumerate(answers) if not self._is_finished(prompts[n], answer)]:
            if should_stop():
                return None
            own = engine.data_rank if engine.data_rank in unfinished and not engine.idle else None
            if own is None:
                token = engine.predict({"input_ids": torch.zeros(0, 1, dtype=torch.long)})  # it serves the others
            else:
                token, cache = self._next_token(prompts[own], answers[own], cache)
            tokens = dict(self._group.exchange([own, token], "the samples' next tokens"))
            for number in unfinished:
                answers[number].append(tokens[number])
        return answers

    def _is_finished(self, prompt: Example, answer: list[int]) -> bool:
        most = min(self._run.job.eval.max_new_tokens, self._limit - len(prompt))
        return len(answer) >= most or not self._stops.isdisjoint(answer[-1:])

    def _next_token(self, prompt: Example, answer: list[int], cache: Any) -> tuple[int, Any]:
        """Returns the likeliest next token, and the key-value cache if there is one."""
        run, tokens = self._run, [*prompt.ids.tolist(), *answer]
        inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens])}
        if cache is not None:
            inputs = {"input_ids": torch.tensor([tokens[-1:]]), "past_key_values": cache}
        elif run.inputs.source.has_images:
            sequences = [[_untrained(tokens, prompt.attachment)]]
            inputs, _ = run.task.collate(sequences, packed=False, with_positions=False, round_within=None)
        output = run.engine.predict({**inputs, "use_cache": self._caches, **self._options})
        return int(output.logits[0, -1].argmax()), output.get("past_key_values") if self._caches else None

    @contextmanager
    def _plain_model(self) -> Iterator[None]:
        self._installed.close()
        yield
        self._installed.enter_context(self._run.loss_fn.installed())
