"""A tiny GPT-2 with dropout under Trainer, Accelerate or Lightning. Each rank saves its losses."""

import os
import sys
from pathlib import Path

import torch
import transformers

STEPS, ACCUMULATE, BATCH, LENGTH = 6, 2, 2, 8
losses = []


def build():
    transformers.set_seed(0)
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": LENGTH}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.register_forward_hook(lambda _, __, output: losses.append(output.loss.item()))
    rows = torch.randint(32, (STEPS * ACCUMULATE * BATCH * 2, LENGTH))
    mask = (torch.arange(LENGTH) < 6).long()
    return model, [{"input_ids": row, "labels": row, "attention_mask": mask} for row in rows]


def trainer(model, data):
    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATE,
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()


def accelerate(model, data):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATE)
    loader = torch.utils.data.DataLoader(data, BATCH)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def lightning(model, data):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATE,
        logger=False,
        enable_checkpointing=False,
    ).fit(Task(), torch.utils.data.DataLoader(data, BATCH))


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*build())
    finally:
        Path(f"{sys.argv[2]}{os.environ['RANK']}").write_text("\n".join(map(repr, losses)))
