"""Two ranks that train in less usual ways. Rank 1 is slow in each forward."""

import atexit
import contextlib
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.1 * dist.get_rank())
        return super().forward(x)


def train(way):
    model, uneven = Slow(4, 4, bias=False), contextlib.nullcontext()
    if way == "tensor":
        parallelize_module(model, dist.init_device_mesh("cpu", (2,)), ColwiseParallel())
    elif way != "async":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join() if way == "join" else uneven:
        for _ in range(10):
            model(torch.ones(2, 4)).mean().backward()
            if way == "async":
                dist.all_reduce(model.weight.grad, async_op=True).wait()
            optimizer.step()


def spawned(rank):
    import orchestrator

    with orchestrator.track("out", warmup=1):
        store = f"file://{Path.cwd()}/store"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        train("ddp")


def manual():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = Slow(4, 4, bias=False), False

        def training_step(self, batch):
            self.manual_backward(self.model(batch).mean())
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(64, 4), 2))


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, nprocs=2)
    elif sys.argv[1] == "manual":
        manual()
    else:
        dist.init_process_group("gloo")
        atexit.register(lambda: print("saved at exit:", len(__import__("pickle").dumps(Slow))))
        train(sys.argv[1])
