"""The methods of Trainer, accelerate and TRL that the integration overrides or calls."""

from accelerate import Accelerator
from transformers.trainer import Trainer

from phalanx.integrations.deferred import TESTED
from phalanx.integrations.seams import require_seams

_TRAINER = {
    "create_accelerator_and_postprocess": "",
    "_build_accelerator_args": "kwargs",
    "_move_model_to_device": "model device",
    "create_optimizer": "model",
    "create_scheduler": "num_training_steps optimizer",
    "get_resumed_dataloader": "dataloader num_batches",
    "_get_train_sampler": "",
    "_get_eval_sampler": "",
    "get_total_train_batch_size": "args",
    "get_batch_samples": "epoch_iterator num_batches",
    "_get_num_items_in_batch": "batch_samples device",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "training_step": "model inputs num_items_in_batch",
    "_prepare_inputs": "inputs",
    "compute_loss": "model inputs return_outputs num_items_in_batch",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial",
    "_finalize_training": "",
    "prediction_step": "model inputs prediction_loss_only ignore_keys",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_get_output_dir": "trial",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_best_model": "",
}
_ACCELERATOR = {
    "prepare": "args",
    "prepare_model": "model device_placement evaluation_mode",
    "backward": "loss",
    "clip_grad_norm_": "parameters max_norm norm_type",
    "gather": "tensor",
    "gather_for_metrics": "input_data use_gather_object",
    "pad_across_processes": "tensor dim pad_index pad_first",
}
_KTO = {"_prepare_dataset": "dataset processing_class args"}


def require_trainer_seams(trainer_class: type) -> None:
    require_seams(Trainer, _TRAINER, TESTED)
    require_seams(Accelerator, _ACCELERATOR, "1.16")
    for base in trainer_class.__mro__:
        if base.__name__ == "KTOTrainer" and base.__module__.startswith("trl."):
            require_seams(base, _KTO, "1.21")
