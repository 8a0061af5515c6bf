"""One of two ranks, which uses loaders under Lightning and then under Accelerate.

RANK and the other variables of torchrun say where the other rank is.
It writes what it saw to seen-RANK.json.
"""

import json
import os
import warnings
from pathlib import Path

import accelerate
import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import arraystore as ars

seen = {}


def loader(rows, size, **options):
    return ars.Loader({"row": np.arange(rows)}, size, to="torch", **options)


class Recorder(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = seen[name] = {}

    def step(self, stage, batch):
        self.seen.setdefault(f"{stage} {self.current_epoch}", []).append(batch["row"].tolist())
        return self.layer(batch["row"][:, None].float()).mean()

    def training_step(self, batch, _):
        return self.step("train", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Validating(Recorder):
    def validation_step(self, batch, _):
        self.log("loss", self.step("val", batch), sync_dist=True, batch_size=len(batch["row"]))

    def val_dataloader(self):
        return loader(41, 10)


def fit(model, train, callbacks=(), **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        max_epochs=3,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, train, **options)


def under_lightning(train):
    for kind in (Validating, Recorder):
        name = kind.__name__
        saving = [
            ModelCheckpoint(name, "{epoch}", save_top_k=-1),
            ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=1),
        ]
        fit(kind(name), train, saving)
        for saved in ("epoch=0", "step=5", "step=7"):
            train = loader(200, 20, shuffle=True)
            fit(kind(f"{name} {saved}"), train, ckpt_path=f"{name}/{saved}.ckpt")
        train = loader(200, 20, shuffle=True)


def under_accelerate(train):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = torch.nn.Linear(1, 1)
    model, train = accelerator.prepare(model, train)
    accelerator.register_for_checkpointing(train)
    seen["accelerate"], seen["syncs"] = [], []
    for step, batch in enumerate(train):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["row"][:, None].float()).mean())
            seen["syncs"].append(accelerator.sync_gradients)
        seen["accelerate"].append(batch["row"].tolist())
        if step == 1:
            accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    accelerator.load_state("saved")
    seen["accelerate resumed"] = [batch["row"].tolist() for batch in train]
    rest = accelerator.skip_first_batches(loader(200, 20, shuffle=True), 2)
    seen["accelerate skipped"] = [len(rest), *(batch["row"].tolist() for batch in rest)]
    for size, shuffle in ((100, False), (64, False), (64, True)):
        batches = accelerator.prepare(loader(1001, size, shuffle=shuffle))
        gathered = [accelerator.gather_for_metrics(batch["row"]) for batch in batches]
        seen.setdefault("gathered", []).append(sorted(torch.cat(gathered).tolist()))


if __name__ == "__main__":
    # These are made before there are any ranks.
    early = [loader(200, 20, shuffle=True), loader(200, 20, shuffle=True), loader(7, 20)]
    seen["length before"] = len(early[0])
    under_lightning(early[0])
    under_accelerate(early[1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen["early, in order"] = [batch["row"].tolist() for batch in early[2]]
    seen["warnings"] = [str(each.message) for each in caught]
    Path(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
