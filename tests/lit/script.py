"""A Lightning script: `script.py FOLDER DEVICES [hang]`. It saves the trained weights in FOLDER."""

import sys
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

from phalanx.integrations.lightning import PhalanxStrategy

sys.path.insert(0, str(Path(__file__).parents[1]))
from lit.modules import GLOBAL_BATCH, Classifier, samples


class Hang(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_rank, trainer.global_step) == (1, 2):
            time.sleep(120)


folder, devices, *hangs = sys.argv[1:]
module = Classifier()
module.example_input_array = torch.zeros(1, 5)
strategy = PhalanxStrategy({"zero": {"stage": 3}, "timeout": 15 if hangs else 120})
options = {"default_root_dir": folder, "max_epochs": 2, "callbacks": [Hang()] if hangs else []}
trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", devices=int(devices), **options)
size = GLOBAL_BATCH // trainer.world_size
trainer.fit(module, DataLoader(samples(19), size, num_workers=1), DataLoader(samples(13, 1), size))
trainer.test(module, DataLoader(samples(13, 1), size))
if trainer.is_global_zero:
    torch.save(module.state_dict(), Path(folder, "weights.pt"))
