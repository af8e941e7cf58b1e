"""A plain training loop with known sleeps in each part. Times are in ms."""

import argparse
import os
import sys
import time

parser = argparse.ArgumentParser()
for name in ("load", "forward", "backward", "optimizer", "other", "leak"):
    parser.add_argument(f"--{name}", type=float, default=0.0)
for name in ("workers", "evaluate", "save", "fail", "hang", "slow-rank"):
    parser.add_argument(f"--{name}", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--wrap", choices=["ddp", "fsdp", "compile"])
parser.add_argument("--scaler", action="store_true")
parser.add_argument("--track")
options = parser.parse_args()
print("torch was imported before the script:", "torch" in sys.modules)

import contextlib  # noqa: E402

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

RANK = int(os.getenv("RANK", 0))


def sleep(part):
    if (ms := getattr(options, part)) and options.slow_rank in (0, RANK):
        time.sleep(ms / 1e3)


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        sleep("load")
        mask = (torch.arange(8) < torch.tensor([[8], [4]])).long()
        return {"input_ids": torch.full((2, 8), index % 16), "attention_mask": mask}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 8), nn.Linear(8, 4, bias=False)

    def forward(self, input_ids, attention_mask):
        hidden = self.table(input_ids)
        if options.wrap != "compile":
            sleep("forward")
            if hidden.requires_grad:
                hidden.register_hook(lambda _: sleep("backward"))
        return (self.head(hidden) * attention_mask[..., None]).square().mean()


class Sgd(torch.optim.Optimizer):
    def step(self):
        sleep("optimizer")


def train():
    torch.manual_seed(0)
    model = net = Net()
    if options.wrap in ("ddp", "fsdp"):
        torch.distributed.init_process_group("gloo")
        model = (
            nn.parallel.DistributedDataParallel(net) if options.wrap == "ddp" else fully_shard(net)
        )
    elif options.wrap == "compile":
        model = torch.compile(net, backend="aot_eager")
    optimizers = [torch.optim.SGD(net.table.parameters(), 0.1), Sgd(net.head.parameters(), {})]
    scaler = torch.amp.GradScaler("cpu", enabled=options.scaler)
    batches = iter(torch.utils.data.DataLoader(Batches(), None, num_workers=options.workers))
    kept = []
    for step in range(1, options.steps + 1):
        for _ in range(options.accumulate):
            loss = model(**next(batches))
            scaler.scale(loss * (torch.inf if options.scaler and step == 6 else 1)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        sleep("other")
        kept.append(torch.ones(int(options.leak * 2**18)))
        print(f"step {step}: loss {loss.item():.6f}", flush=True)
        if step == options.evaluate:
            with torch.no_grad():
                net.eval()(**next(batches))
            net.train()
            time.sleep(0.5)
        if step == options.save and RANK == 0:
            torch.save(net.state_dict(), "checkpoint.pt")
            time.sleep(1.0)
        if step == options.fail:
            raise ValueError("out of data")
        if step == options.hang and RANK == 1:
            time.sleep(600)


if __name__ == "__main__":
    if options.track:
        import orchestrator
    with orchestrator.track(options.track, warmup=2) if options.track else contextlib.nullcontext():
        try:
            train()
        finally:
            print("cleaned up")
