"""`phalanx run --engine` with scripts that know nothing of Phalanx."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from finetune import tiny

from phalanx.diagnose.doctor import examine

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples" / "trainer"
# Runs the example, with a rank that is killed in its sixth step if there is no checkpoint to start from.
KILLED = """
import os, runpy, signal, sys
import transformers
from transformers.trainer_utils import get_last_checkpoint

class Kill(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 5 and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)

if not os.path.isdir(sys.argv[1]):
    transformers.trainer.DEFAULT_CALLBACKS.append(Kill)
runpy.run_path(os.environ["EXAMPLE"])
"""
# Names DeepSpeed's file itself, and leaves the end to rank 0.
OWN_ENDING = """
import os, sys
os.environ["HF_HOME"] = sys.argv[2] + "/home"
import huggingface_hub.constants, torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

assert huggingface_hub.constants.HF_HOME.endswith("/home")
args = SFTConfig(sys.argv[2], deepspeed=sys.argv[3], bf16=False, max_steps=4, learning_rate=0.1, save_strategy="no")
data = Dataset.from_list([{"text": "the red stone"}] * 40)
trainer = SFTTrainer(sys.argv[1], args, train_dataset=data, peft_config=LoraConfig(r=2, target_modules="all-linear"))
trainer.train()
if trainer.is_world_process_zero():
    trainer.model.generate(input_ids=torch.tensor([[5]]), max_new_tokens=2)
    trainer.model.merge_and_unload().save_pretrained(sys.argv[2] + "/merged")
"""


def run(script, *arguments):
    command = [sys.executable, "-m", "phalanx", "run", "--nproc", "2", "--engine", EXAMPLES / "zero3_offload.json"]
    environment = os.environ | {"EXAMPLE": str(EXAMPLES / "gpt2.py"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run([*command, script, *arguments], capture_output=True, text=True, timeout=160, env=environment)


def weights_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.timeout(400)
def test_the_example_is_killed_resumes_and_saves_its_model(tmp_path):
    base, script, output = (
        tiny.save(tmp_path / "base", "gpt2", **tiny.DROPOUT),
        tmp_path / "killed.py",
        tmp_path / "run",
    )
    script.write_text(KILLED)
    killed = run(script, output, "--model", base)
    assert killed.returncode and "rank 1" in killed.stderr and "SIGKILL" in killed.stderr, killed.stderr
    assert examine([output]).findings[0].ranks == (1,)
    assert sorted(path.name for path in output.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    resumed = run(script, output, "--model", base)
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout.count("'loss':") == 4
    trained, start = weights_of(output / "model"), weights_of(base)
    torch.testing.assert_close(trained, weights_of(output / "checkpoint-8"), rtol=0, atol=0)
    assert not any(torch.equal(trained[name], start[name]) for name in start)


def test_a_trl_script_with_its_own_deepspeed_argument_and_ending(tmp_path):
    base, script = tiny.save(tmp_path / "base"), tmp_path / "script.py"
    script.write_text(OWN_ENDING)
    finished = run(script, base, tmp_path / "run", EXAMPLES / "zero3_offload.json")
    assert finished.returncode == 0, finished.stderr
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights_of(tmp_path / "run/merged")[name], weights_of(base)[name])
