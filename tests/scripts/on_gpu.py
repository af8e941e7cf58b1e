"""A GPU training loop. Its forward and backward hold a kernel that spins for a known time."""

import argparse
import os
import time

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
for name in ("load", "kernel", "host"):
    parser.add_argument(f"--{name}", type=float, default=0.0, help="ms, on the last rank")
parser.add_argument("--wrap", choices=["ddp", "fsdp", "graphs"])
options = parser.parse_args()
LAST = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def cycles_per_ms():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
    return 10**8 / start.elapsed_time(end)


CYCLES = int(LAST * options.kernel * cycles_per_ms())


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(LAST * options.load / 1e3)
            yield torch.ones(4, 64, dtype=torch.long), (torch.arange(64) < 48).repeat(4, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 64), nn.Linear(64, 64, bias=False)

    def forward(self, input_ids, attention_mask):
        hidden = self.table(input_ids)
        if CYCLES:
            torch.cuda._sleep(CYCLES)
            hidden.register_hook(lambda _: torch.cuda._sleep(2 * CYCLES))
        return self.head(hidden).float().square().mean()


model = Net().cuda()
if options.wrap == "graphs":
    model = torch.compile(model, mode="reduce-overhead")
elif options.wrap:
    torch.distributed.init_process_group("nccl")
    model = (
        fully_shard(model) if options.wrap == "fsdp" else nn.parallel.DistributedDataParallel(model)
    )
optimizer, scaler = (
    torch.optim.AdamW(model.parameters(), fused=True),
    torch.amp.GradScaler(init_scale=2),
)
for ids, mask in torch.utils.data.DataLoader(Batches(), None, pin_memory=True):
    ids, mask = ids.cuda(non_blocking=True), mask.cuda(non_blocking=True)
    with torch.autocast("cuda", torch.float16):
        loss = model(ids, attention_mask=mask)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    time.sleep(LAST * options.host / 1e3)
