"""Runs a trainer's steps on a pipeline, which takes all micro-batches of a step at once and the model's own loss."""

from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.integrations.transformers.run import TrainerRun
from phalanx.integrations.transformers.steps import Prediction, finish_prediction
from phalanx.model.batch import split_batch, without_samples
from phalanx.model.huggingface import base_of, is_hugging_face
from phalanx.model.results import StepResult
from phalanx.model.router_loss import SWITCH, RouterFunctions

# The trainers whose methods add nothing to the loss that the model returns.
_KNOWN = ("transformers.trainer", "transformers.trainer_seq2seq", "trl.trainer.sft_trainer")
_STEPS = ("training_step", "compute_loss", "prediction_step", "_prepare_inputs")


def require_models_own_loss(trainer: Any) -> None:
    args, model = trainer.args, base_of(trainer.model)
    overridden = [name for name in _STEPS if getattr(type(trainer), name).__module__ not in _KNOWN]
    obstacles = {
        f"{type(trainer).__name__} has its own {' and '.join(overridden)}": overridden,
        "compute_loss_func is given": trainer.compute_loss_func,
        "label_smoothing_factor is set": args.label_smoothing_factor,
        "loss_type is not nll": getattr(args, "loss_type", "nll") != "nll",
        "router_aux_loss_coef differs from the model's": _adds_router_loss(trainer)
        and trainer.router_aux_loss_coef != getattr(model.config.get_text_config(), "router_aux_loss_coef", None),
        "predict_with_generate is set": getattr(args, "predict_with_generate", False),
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise ConfigError(
            f"pipeline.size: a pipeline runs only the model's own loss, but {obstacle}; use zero.stage 3 or tensor.size"
        )
    is_decoder = is_hugging_face(model, "GenerationMixin") and not model.config.is_encoder_decoder
    has_router_loss = _adds_router_loss(trainer) or RouterFunctions(model).are_switched_on  # one for each batch
    is_plain_sum = is_decoder and trainer.model_accepts_loss_kwargs and not has_router_loss
    if args.gradient_accumulation_steps > 1 and not is_plain_sum:
        raise ConfigError(
            "pipeline.size: with gradient_accumulation_steps, Trainer averages this model's micro-batches in a way "
            "that a pipeline cannot; set it to 1, multiply per_device_train_batch_size by it, and set micro_batch_size"
        )


class PipelineSteps:
    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self._batches: list[Any] = []
        self.result: StepResult | None = None

    def training_step(self, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Collects a step's batches, and trains on them with the last. Only that one returns a loss."""
        run, trainer, engine = self._run, self._run.trainer, self._run.policy.engine
        assert engine and run.share
        if run.share.own:
            self._batches.append(self._model_inputs(inputs, num_items_in_batch))
        if not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=engine.device)
        size, pieces = run.policy.internals.micro_batch_sizes
        pieces = -(-pieces // trainer.current_gradient_accumulation_steps)
        batches, self._batches = self._batches, []
        engine.model.train()
        parts = (part for batch in batches for part in split_batch(batch, None, size, pieces))
        self.result = engine.train_step(micro_batches=[(part.inputs, None) for part in parts])
        return torch.tensor(self.result.loss, device=engine.device)

    def prediction_step(self, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Prediction:
        run, trainer, engine = self._run, self._run.trainer, self._run.policy.engine
        assert engine and run.share
        is_stock = trainer.__class__.prediction_step.__module__ != _KNOWN[-1]
        inputs = self._model_inputs(
            inputs, trainer._get_num_items_in_batch([inputs], engine.device) if is_stock else None
        )
        if not run.share.own:
            inputs = without_samples(inputs, 0)
        labels = tuple(inputs[name] for name in trainer.label_names if inputs.get(name) is not None)
        has_loss = len(labels) == len(trainer.label_names) and bool(labels or trainer.can_return_loss)
        loss = torch.tensor(engine.eval_step(inputs).loss * run.share.own / run.share.total) if has_loss else None
        if prediction_loss_only:
            return finish_prediction(run, (loss, None, None) if run.share.own else None)
        if (output := engine.predict(inputs)) is None:
            return finish_prediction(run, None)
        if ignore_keys is None:
            ignore_keys = getattr(getattr(engine.model, "config", None), "keys_to_ignore_at_inference", [])
        logits = tuple(
            value for key, value in output.items() if key not in (*ignore_keys, "loss") and value is not None
        )
        return finish_prediction(run, (loss, _only(logits), _only(labels) if has_loss and labels else None))

    def _model_inputs(self, inputs: Any, num_items_in_batch: Any) -> dict[str, Any]:
        inputs = dict(inputs)
        if num_items_in_batch is not None:
            inputs["num_items_in_batch"] = num_items_in_batch
        if _adds_router_loss(self._run.trainer):
            inputs[SWITCH] = True
        if "position_ids" in inputs and "attention_mask" not in inputs:  # packed documents must not share a cache
            inputs["use_cache"] = False
        return inputs


def _adds_router_loss(trainer: Any) -> bool:
    """Whether a trainer of TRL asks the model for one."""
    return getattr(trainer, "aux_loss_enabled", False)


def _only(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values
