"""Llama 3.1 8B in a hand-written decoding loop that shares no code with the product.

It is the baseline of generation.py. It prints its time per output token, the bytes that a token
reads and the bandwidth of a copy as JSON. There is no prefill: the cache starts as zeros.
"""

import argparse
import json
import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCAB, WIDTH, HIDDEN, LAYERS, KV_HEADS, HEAD = 128256, 4096, 14336, 32, 8, 128


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.q, self.o = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
        self.k, self.v = linear(WIDTH, KV_HEADS * HEAD), linear(WIDTH, KV_HEADS * HEAD)
        self.gate, self.up = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down = linear(HIDDEN, WIDTH)
        self.keys, self.values = (nn.Buffer(torch.zeros(1, KV_HEADS, length, HEAD)) for _ in "kv")

    def forward(self, x: Tensor, at: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.ln1(x)
        q, k, v = (own(h).view(1, KV_HEADS, -1, HEAD) for own in (self.q, self.k, self.v))
        self.keys.index_copy_(2, at, turned(k, cos, sin))
        self.values.index_copy_(2, at, v)
        scores = (turned(q, cos, sin) @ self.keys.mT).float() / math.sqrt(HEAD)
        later = torch.arange(scores.shape[-1], device=x.device) > at
        shares = scores.masked_fill(later, -math.inf).softmax(-1).to(x.dtype)
        x = x + self.o((shares @ self.values).view(1, 1, WIDTH))
        h = self.ln2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), linear(WIDTH, VOCAB)
        self.layers = nn.ModuleList(Layer(length) for _ in range(LAYERS))
        self.ln = nn.RMSNorm(WIDTH, 1e-5)
        self.frequencies = nn.Buffer(500_000 ** -(torch.arange(0, HEAD, 2).float() / HEAD))

    def forward(self, token: Tensor, at: Tensor) -> None:
        angles = at * self.frequencies
        x, cos, sin = self.embed(token), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, at, cos, sin)
        token.copy_(self.head(self.ln(x)).argmax(-1))
        at += 1


def ms_of(call: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e3 / count


def copy_gb_per_s() -> float:
    """Bytes read and written, in the fastest of five rounds."""
    source, target = torch.ones(2, 2**29, device="cuda")
    ms = min(ms_of(lambda: target.copy_(source), 20) for _ in range(5))
    return 2 * source.nbytes / ms / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["cudagraphs", "compile"])
    for name in ("seq_len", "new_tokens", "warmup", "steps"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = Llama(options.seq_len + options.new_tokens)
        token, at = torch.zeros(1, 1, dtype=torch.long), torch.tensor([options.seq_len])
    for layer in model.layers if options.mode == "compile" else ():
        layer.compile()
    model(token, at)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(token, at)
    times = []
    for _ in range(options.warmup + options.steps):
        at.fill_(options.seq_len)
        times.append(ms_of(graph.replay, options.new_tokens - 1))
    weights = sum(own.nbytes for own in model.parameters()) - model.embed.weight.nbytes
    figures = {"tpot_ms": sum(times[options.warmup :]) / options.steps, "weight_bytes": weights}
    print(json.dumps(figures | {"copy_gb_per_s": copy_gb_per_s()}))


if __name__ == "__main__":
    main()
