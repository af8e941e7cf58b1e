"""Looks for faster tiles than those of workloads/kernels/tiles.py, on one GPU.

    python scripts/tune_kernels.py [--only WORD] [--rounds 3]

A round checks and times a tile beside its neighbours, and the next one starts from the fastest.
It prints what it finds and changes nothing.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

import orchestrator
from orchestrator import kernels
from orchestrator.workloads.kernels import activations, adamw, norms, tiles
from orchestrator.workloads.kernels.tiles import Tile

# A smaller gain than this may be noise.
GAIN = 0.005
# Each function of `tiles`: the phase and the kernels to time, and the fields that are free.
CHOICES = {
    "norm_forward": ("forward", "norm_forward", ("rows", "warps")),
    "norm_backward": ("backward", None, ("rows", "warps", "stages", "resident")),
    "column_sums": ("backward", "column_sums", ("rows", "columns", "warps")),
    "elementwise": ("forward_backward", None, ("rows", "columns", "warps")),
    "elementwise_with_sums": ("backward", None, Tile._fields),
    "softmax": ("forward", "entropy_forward", ("columns", "warps")),
    "softmax_and_gradient": ("forward", "entropy_and_gradient", ("columns", "warps")),
    "rope": ("forward", "rope", ("rows", "warps")),
    "quantise": ("inference", "quantise", ("rows", "warps")),
    "optimizer": ("inference", "adamw", ("columns", "warps")),
}


class Case(NamedTuple):
    name: str
    choices: tuple[str, ...]
    function: Callable[..., Any]
    args: tuple[Tensor, ...]


def cases(tokens: int, device: str) -> Iterator[Case]:
    def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, learns: bool = True) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=learns)

    wide, of_norms = partial(normal, dtype=torch.float32), ("norm_forward", "norm_backward")
    for width in (2048, 4096, 8192):
        args = normal(tokens, width), normal(width)
        yield Case(f"rms_norm {width}", (*of_norms, "column_sums"), kernels.rms_norm, args)
    x, weight = normal(tokens, 4096), normal(4096)
    yield Case("layer_norm 4096", of_norms, kernels.layer_norm, (x, weight, normal(4096)))
    yield Case("add_rms_norm 4096", of_norms, kernels.add_rms_norm, (x, normal(*x.shape), weight))
    stream = partial(norms.norm, eps=1e-5, centred=True, dtype=torch.bfloat16)
    terms = normal(2 * tokens, 768), wide(2 * tokens, 768), wide(768), wide(768), wide(768)
    yield Case("gpt2 norm", of_norms, stream, terms)

    def gelu(x: Tensor, bias: Tensor) -> Tensor:
        return activations.activation(x, None, bias, "gelu_tanh", False)

    both = ("elementwise", "elementwise_with_sums")
    yield Case("gpt2 gelu", both, gelu, (normal(2 * tokens, 3072), wide(3072)))
    gate = normal(tokens, 14336)
    yield Case("swiglu", ("elementwise",), kernels.swiglu, (gate, normal(tokens, 14336)))
    for block in (None, (128, 128)):
        quantise = partial(kernels.fp8_quantise, block=block)
        yield Case(f"fp8_quantise {block or 'by token'}", ("quantise",), quantise, (gate.detach(),))
    for classes in (32000, 50304, 128256):
        target = torch.randint(classes, (tokens // 4,), device=device)
        loss = partial(kernels.cross_entropy, target=target)
        logits = normal(len(target), classes)
        yield Case(f"cross_entropy {classes}", ("softmax_and_gradient",), loss, (logits,))
        late = partial(loss, gradient_in_forward=False)
        yield Case(f"late cross_entropy {classes}", ("softmax", "elementwise"), late, (logits,))
        fused = partial(kernels.linear_cross_entropy, target=target)
        args = normal(len(target), 16), normal(classes, 16)
        yield Case(f"linear_cross_entropy {classes}", ("softmax_and_gradient",), fused, args)
    for size in (64, 128):
        q, k = (normal(1, tokens, heads, size).transpose(1, 2) for heads in (32, 8))
        cos, sin = (normal(tokens, size, learns=False) for _ in range(2))
        yield Case(f"rope {size}", ("rope",), kernels.rope, (q, k, cos, sin))

    def update(weight: Tensor, gradient: Tensor) -> Tensor:
        weight = weight.clone()
        weight.grad = gradient
        adamw.AdamW([weight], lr=0.5, fused=True).step()
        return weight

    count = max(adamw.LARGE, 2048 * tokens)
    yield Case("adamw", ("optimizer",), update, tuple(wide(2, count, learns=False)))


def neighbours(tile: Tile, free: tuple[str, ...]) -> list[Tile]:
    """`tile`, and those that differ in one field, or in their size and their warps alike."""
    found = [tile]
    for name in free:
        now = getattr(tile, name)
        if name in ("stages", "resident"):
            found += [tile._replace(**{name: now + step}) for step in (-1, 1)]
            continue
        for factor in (0.5, 2):
            moved = tile._replace(**{name: int(now * factor)})
            found += [moved, moved._replace(warps=int(tile.warps * factor))]
    return [each for each in dict.fromkeys(found) if min(each) > 0 and each.warps <= 32]


def present_tile(case: Case, choice: str) -> Tile:
    default = getattr(tiles, choice)
    with patch.object(tiles, choice, wraps=default) as seen:
        orchestrator.bench(case.function, case.args, phase=CHOICES[choice][0], steps=1)
    return default(*seen.call_args.args)


def race(case: Case, choice: str, candidates: list[Tile]) -> dict[Tile, float]:
    """The µs of each candidate that passes the check against the first."""

    def under(tile: Tile, *args: Tensor) -> Any:
        # It stays in place for the backward that follows.
        setattr(tiles, choice, lambda *_: tile)
        return case.function(*args)

    phase, timed, _ = CHOICES[choice]
    timer = {"kernels": timed} if case.args[0].is_cuda else {}
    with patch.object(tiles, choice):
        variants = {f"tile_{n}": partial(under, tile) for n, tile in enumerate(candidates)}
        frame = orchestrator.bench(variants, case.args, phase=phase, steps=20, timer=timer)
    times = {}
    for tile, row in zip(candidates, frame.to_dict("records"), strict=True):
        if row["status"] == "ok":
            times[tile] = 1e3 * row["step_ms_median"]
        else:
            print(f"    {tile}: {row['status']}: {row['reason']}", file=sys.stderr)
    return times


def tune(case: Case, choice: str, rounds: int) -> str:
    best = start = present_tile(case, choice)
    for _ in range(rounds):
        candidates = list(dict.fromkeys([start, *neighbours(best, CHOICES[choice][2])]))
        times = race(case, choice, candidates)
        if start not in times or best not in times:
            return f"{best} or {start} failed"
        fastest = min(times, key=times.__getitem__)
        if not times[fastest] < (1 - GAIN) * times[best]:
            break
        best = fastest
    gain = f" -> {times[best]:.1f} us with {best}" if best != start else ", and none is faster"
    return f"{times[start]:.1f} us with {start}{gain}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="take the lines with this in their name")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Tuning needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; kernel time, cold cache")
    for case in cases(16384, "cuda"):
        for choice in case.choices:
            if options.only in (name := f"{case.name}, {choice}"):
                print(f"{name}: {tune(case, choice, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
