"""What callbacks and a `training_step` of the script's own do with a sharded model."""

import torch
import transformers
from trainer_cases import in_one_process, language_model, save_models, sft, start

from support.ranks import run_ranks


def sample_save_and_restore(models, output, config):
    found = {}

    class KeepsTheFirstStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                self.kept = {name: value.clone() for name, value in model.state_dict().items()}
            if state.is_world_process_zero:
                prompt = torch.tensor([[5, 6, 7]])
                found[f"sample {state.global_step}"] = model.generate(prompt, max_new_tokens=2, do_sample=False)
                found["head"] = model.lm_head.state_dict()["weight"].clone()
                model.model.save_pretrained(output / "backbone")

        def on_train_end(self, args, state, control, model, **_):
            model.load_state_dict(self.kept)

    class Adversarial(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            first = super().training_step(model, inputs, num_items_in_batch)
            super().training_step(model, inputs, num_items_in_batch)
            return first

    build = start(models, output, config, num_train_epochs=1)
    adapted = sft(build, lora=True)
    adapted.train()
    adapted.model.merge_adapter()
    found["merged"] = adapted.model.get_base_model().model.layers[0].mlp.up_proj.weight.detach()
    trainer = language_model(build, kind=Adversarial, callbacks=[KeepsTheFirstStep])
    found["logged"] = torch.tensor(trainer.train().training_loss)
    found["loss"] = torch.tensor(trainer.evaluate()["eval_loss"])
    return found, dict(transformers.AutoModel.from_pretrained(output / "backbone").state_dict())


def test_callbacks_generate_save_parts_and_restore_weights(tmp_path):
    models = save_models(tmp_path / "models")
    stock = in_one_process(sample_save_and_restore, models, tmp_path / "stock", None)
    ours = run_ranks(2, sample_save_and_restore, models, tmp_path / "ours", {"zero": {"stage": 3}})[0]
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-5)
