"""The reference side of a check: the model as `from_pretrained` gives it, with its own forward and loss.

It sees one sample at a time, so it has no packing, padding, micro-batch or chunked head in common with the engine.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from phalanx.checkpoint.hf.new_tokens import vocabulary_tables
from phalanx.finetune.check.measurement import CheckBatch, State
from phalanx.finetune.check.quantized_weights import is_nf4_of, load_widened
from phalanx.finetune.check.router_reference import RouterReference
from phalanx.finetune.check.trial import without_dropout
from phalanx.finetune.model.lora import with_plain_adapter
from phalanx.finetune.preparation import PreparedJob
from phalanx.finetune.vision.parts import freeze


class ExactCrossEntropy(TorchFunctionMode):
    """Computes cross-entropy in fp64. In fp32 on the CPU, torch drops the smallest terms of a large vocabulary."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.cross_entropy:
            return func(args[0].double(), *args[1:], **kwargs).float()
        return func(*args, **(kwargs or {}))


class ReferenceModel:
    """The job's model in one process, in fp32, without the engine."""

    def __init__(self, run: PreparedJob, config: Any) -> None:
        self._run, self._device = run, run.engine.device
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        self._stored: set[Tensor] = set()  # what the files gave; the rest is random, and is taken from the engine
        if run.job.from_scratch:
            model = run.inputs.source.model_class.from_config(config, **options)
        else:  # the engine has fetched the files
            source = run.inputs.source
            options["ignore_mismatched_sizes"] = bool(source.new_tokens)
            model, loading = load_widened(source.model_class, source.folder, config, local_files_only=True, **options)
            entries = model.state_dict(keep_vars=True)
            self._stored = {tensor for name, tensor in entries.items() if name not in loading["missing_keys"]}
            if run.inputs.source.new_tokens:
                self._stored -= set(vocabulary_tables(model).values())
        freeze(model, run.inputs.source.frozen)
        if run.job.lora:
            model = with_plain_adapter(model, run.job.lora, run.task, run.inputs.lora_tokens or [])
        self.loss_fn = run.task.build_reference_loss(model)
        self.model = without_dropout(model).train()

    def find_misread(self, weights: State) -> str | None:
        """Describes the first of the engine's starting weights that differs from the files."""
        for name, own in self.model.state_dict(keep_vars=True).items():
            if own in self._stored and not torch.equal(own, weights[name].to(own.dtype)):
                if self._run.job.engine.quantize == "nf4" and not own.requires_grad and is_nf4_of(weights[name], own):
                    continue
                return f"{name} is not what from_pretrained reads from {self._run.job.model}"
        return None

    def load(self, weights: State) -> None:
        self.model.load_state_dict(weights)

    def loss(self, batch: CheckBatch) -> float:
        with torch.no_grad():
            return self._run_batch(batch)

    def step(self, batch: CheckBatch) -> tuple[float, dict[str, Tensor | None]]:
        """Returns the loss, and the gradients in the order in which backward completes them. Absent ones come last."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        order: dict[nn.Parameter, None] = {}
        with ExitStack() as hooks:
            for parameter in (parameter for parameter in names if parameter.requires_grad):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(order.setdefault))
            loss = self._run_batch(batch)
        gradients = {names[parameter]: parameter.grad for parameter in {**order, **names}}
        self.model.zero_grad()
        return loss, gradients

    def _run_batch(self, batch: CheckBatch) -> float:
        """Runs forward and backward on the engine's GPU, or on the CPU once the GPU has no room for both models."""
        try:
            return self._run_batch_on(self._device, batch)
        except torch.OutOfMemoryError:
            if self._device.type == "cpu":
                raise
        self._device = torch.device("cpu")
        self.model.zero_grad()
        return self._run_batch_on(self._device, batch)

    def _run_batch_on(self, device: torch.device, batch: CheckBatch) -> float:
        samples = (sample for share in batch.shares for sequence in share for sample in sequence)
        terms, loss = [self.loss_fn.term_of_sample(sample) for sample in samples], 0.0
        try:
            self.model.to(device)
            inputs = [{key: value.to(device) for key, value in term.inputs.items()} for term in terms]
            for share in RouterReference(self.model, self.loss_fn).shares(inputs, [term.weight for term in terms]):
                if share.requires_grad:
                    share.backward()
                loss += share.item()
        finally:
            self.model.cpu()
        return loss
