"""GPT-2 124M in a hand-written training loop that shares no code with the product.

It is the baseline of overhead.py, and prints its mean step time and peak memory as JSON.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

VOCAB, WIDTH, HEADS, LAYERS, POSITIONS = 50304, 768, 12, 12, 1024


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.ln1(x))
        return x + self.down(F.gelu(self.up(self.ln2(x)), approximate="tanh"))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.ln = nn.LayerNorm(WIDTH)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.02 / (2 * LAYERS if residual else 1) ** 0.5)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.wte(x) + self.wpe(torch.arange(x.shape[1], device=x.device))
        logits = F.linear(self.ln(self.layers(h)), self.wte.weight)
        return F.cross_entropy(logits.view(-1, VOCAB), y.view(-1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "compile", "fsdp"])
    for name in ("batch_size", "seq_len", "warmup", "steps"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Gpt()
        x, y = torch.randint(VOCAB, (2, options.batch_size, options.seq_len))
    if options.mode == "fsdp":
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        for unit in (*model.layers, model):
            fully_shard(unit)
    call: Callable[..., Tensor] = torch.compile(model) if options.mode == "compile" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def train(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = call(x, y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    train(1 + options.warmup)
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    train(options.steps)
    step_ms = (time.perf_counter() - began) * 1e3 / options.steps
    peak_bytes = torch.cuda.max_memory_allocated()
    print(json.dumps({"step_ms_mean": step_ms, "peak_allocated_bytes": peak_bytes}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
