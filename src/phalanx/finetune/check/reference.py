"""The other side of a check: the model as `from_pretrained` gives it, with its own forward and loss.

It sees one document at a time, so it has no packing, padding, micro-batch or chunked head in common with the engine.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from phalanx.engine import EngineInternals
from phalanx.finetune.check.measurement import Batch, State
from phalanx.finetune.check.trial import without_dropout
from phalanx.finetune.config import LoraConfig
from phalanx.finetune.data.packing import IGNORED
from phalanx.finetune.model.lora import routers, tokens_by_layer
from phalanx.finetune.preparation import Prepared
from phalanx.finetune.tasks.sft.router import RouterLoss
from phalanx.model.batch import split_batch


class ExactCrossEntropy(TorchFunctionMode):
    """In fp32 on the CPU, torch's drops the smallest terms of a large vocabulary. A split head keeps them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.cross_entropy:
            return func(args[0].double(), *args[1:], **kwargs).float()
        return func(*args, **(kwargs or {}))


class Plain:
    def __init__(self, run: Prepared, config: Any) -> None:
        self._run, self._device = run, run.engine.device
        model: Any
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        self._stored: set[Tensor] = set()  # what the files gave; the rest is random, and is taken from the engine
        if run.job.from_scratch:
            model = AutoModelForCausalLM.from_config(config, **options)
        else:  # the engine has fetched the files
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                run.inputs.source.folder, config=config, local_files_only=True, output_loading_info=True, **options
            )
            model, loading = loaded
            entries = model.state_dict(keep_vars=True)
            self._stored = {t for name, t in entries.items() if name not in loading["missing_keys"]}
        with torch.no_grad():
            output = model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
        self.couples_rows = isinstance(getattr(output, "aux_loss", None), Tensor)
        self.model = without_dropout(
            _adapted(model, run.job.lora, run.inputs.lora_tokens or []) if run.job.lora else model
        ).train()

    def misread(self, weights: State) -> str | None:
        """The first of the engine's starting weights that is not the files'."""
        for name, own in self.model.state_dict(keep_vars=True).items():
            if own in self._stored and not torch.equal(own, weights[name].to(own.dtype)):
                return f"{name} is not what from_pretrained reads from {self._run.job.model}"
        return None

    def load(self, weights: State) -> None:
        self.model.load_state_dict(weights)

    def loss(self, batch: Batch) -> float:
        with torch.no_grad():
            return self._pass(batch)

    def step(self, batch: Batch) -> tuple[float, dict[str, Tensor | None]]:
        """The loss, and the gradients in the order in which backward completes them. Those without one come last."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        order: dict[nn.Parameter, None] = {}
        with ExitStack() as hooks:
            for parameter in (parameter for parameter in names if parameter.requires_grad):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(order.setdefault))
            loss = self._pass(batch)
        gradients = {names[parameter]: parameter.grad for parameter in {**order, **names}}
        self.model.zero_grad()
        return loss, gradients

    def _pass(self, batch: Batch) -> float:
        """On the engine's card while that has room for both."""
        try:
            return self._pass_on(self._device, batch)
        except torch.OutOfMemoryError:
            if self._device.type == "cpu":
                raise
        self._device = torch.device("cpu")
        self.model.zero_grad()
        return self._pass_on(self._device, batch)

    def _pass_on(self, device: torch.device, batch: Batch) -> float:
        pieces = [(piece, int((piece["labels"][:, 1:] != IGNORED).sum())) for piece in self._pieces(batch)]
        total, loss = sum(count for _, count in pieces), 0.0
        try:
            self.model.to(device)
            for piece, count in pieces:
                if count:
                    term = self._loss_of({key: value.to(device) for key, value in piece.items()}) * (count / total)
                    if term.requires_grad:
                        term.backward()
                    loss += term.item()
        finally:
            self.model.cpu()
        return loss

    def _loss_of(self, inputs: dict[str, Tensor]) -> Tensor:
        lengths, router = inputs.pop("lengths", None), RouterLoss(self.model)
        output = self.model(**inputs, use_cache=False)
        unpadded = router(output, lengths, inputs["input_ids"].shape[1])
        return output.loss if unpadded is None else output.loss + router.weight * (unpadded - output.aux_loss)

    def _pieces(self, batch: Batch) -> Iterator[dict[str, Tensor]]:
        if not self.couples_rows:
            for example in (example for share in batch.shares for row in share for example in row):
                ids = torch.from_numpy(example.ids).long()[None]
                yield {"input_ids": ids, "labels": ids.where(torch.from_numpy(example.trained), IGNORED)}
            return
        sizes = EngineInternals(self._run.engine).micro_batch_sizes
        for share in batch.shares:
            for inputs, target, _ in split_batch(*self._run.collate(share), *sizes):
                yield {**inputs, **target, "labels": target["labels"].roll(1, dims=1)}  # the model shifts them back


def _adapted(model: Any, lora: LoraConfig, tokens: list[int]) -> Any:
    import peft  # it takes seconds, which other jobs are spared

    alpha: Any = lora.alpha
    config = peft.LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=lora.targets, task_type="CAUSAL_LM")
    config.trainable_token_indices, config.exclude_modules = tokens_by_layer(model, lora, tokens), routers(model, lora)
    return peft.get_peft_model(model, config)
