"""Compiles the Triton kernels for Hopper, which needs no GPU, and prints what each one uses.

    python scripts/kernel_resources.py [--only WORD]

Nothing runs, so this says nothing of speed. It shows spills, narrow loads, and a kernel that has
more programs on a multiprocessor than fit there.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from orchestrator import kernels
from orchestrator.workloads.kernels import (
    activations,
    adamw,
    attention,
    fp8_linear,
    heads,
    launching,
    normed_heads,
    norms,
)

REGISTERS, SHARED_BYTES, THREADS = 65536, 228 * 1024, 2048
# Few multiprocessors, so that programs loop as at real sizes. Triton drops a loop of one turn.
TOKENS, MULTIPROCESSORS = 64, 3
_ACCESS = re.compile(r"\b(?:LDG|STG|LDGSTS)\.E(\S*)")


@dataclass(frozen=True)
class Compiled:
    case: str
    kernel: str
    warps: int
    registers: int
    stack_bytes: int
    shared_bytes: int
    instructions: int
    # Of the instructions that read or write device memory.
    wide: int
    narrow: int

    @property
    def resident(self) -> int:
        """The programs that fit on a multiprocessor."""
        threads = 32 * self.warps
        by_registers = REGISTERS // (threads * (self.registers + -self.registers % 8))
        return min(by_registers, SHARED_BYTES // (self.shared_bytes + 1024), THREADS // threads, 32)


def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def cases() -> dict[str, Callable[[], Any]]:
    wide, target = partial(leaf, dtype=torch.float32), torch.zeros(TOKENS, dtype=torch.long)

    def stream(width: int, centred: bool) -> Any:
        shift, weight, bias = (wide(width) if centred or n == 1 else None for n in range(3))
        terms = leaf(TOKENS, width), wide(TOKENS, width)
        return norms.norm(*terms, shift, weight, bias, 1e-5, centred, torch.bfloat16)

    def update() -> None:
        weight = wide(adamw.LARGE)
        weight.grad = torch.zeros_like(weight)
        optimizer = adamw.AdamW([weight], fused=True)
        optimizer.scale_gradients(torch.ones(()))
        optimizer.step()

    def fused_loss(classes: int) -> Tensor:
        return kernels.linear_cross_entropy(leaf(TOKENS, 16), leaf(classes, 16), target)

    q, k = (leaf(2, TOKENS, count, 128).transpose(1, 2) for count in (32, 8))
    angles, halves = (
        torch.zeros(TOKENS, 128).bfloat16(),
        torch.zeros(TOKENS, 1, 32).expand(-1, 2, -1),
    )
    turns = torch.zeros(4096, 2, 64)
    return {
        "rms_norm 4096": lambda: kernels.rms_norm(leaf(TOKENS, 4096), leaf(4096)),
        "rms_norm 8192": lambda: kernels.rms_norm(leaf(TOKENS, 8192), leaf(8192)),
        "layer_norm 4096": lambda: kernels.layer_norm(leaf(TOKENS, 4096), leaf(4096), leaf(4096)),
        "add_rms_norm 4096": lambda: kernels.add_rms_norm(
            leaf(TOKENS, 4096), leaf(TOKENS, 4096), leaf(4096)
        ),
        "swiglu": lambda: kernels.swiglu(leaf(TOKENS, 14336), leaf(TOKENS, 14336)),
        "geglu": lambda: kernels.geglu(leaf(TOKENS, 14336), leaf(TOKENS, 14336)),
        "cross_entropy 128256": lambda: kernels.cross_entropy(leaf(TOKENS, 128256), target),
        "linear_cross_entropy 128256": lambda: fused_loss(128256),
        "rope 128": lambda: kernels.rope(q, k, angles, angles),
        "fp8 by token": lambda: kernels.fp8_quantise(leaf(TOKENS, 7168)),
        "fp8 1 x 128": lambda: kernels.fp8_quantise(leaf(TOKENS, 7168), (1, 128)),
        "fp8 128 x 128": lambda: kernels.fp8_quantise(leaf(256, 7168), (128, 128)),
        "fp8 linear": lambda: fp8_linear.fp8_linear(leaf(256, 512), [leaf(256, 512)], None),
        "fp8 swiglu": lambda: fp8_linear.fp8_gated(
            leaf(TOKENS, 16), leaf(14336, 16), leaf(14336, 16), "silu"
        ),
        "gpt2 norm": lambda: stream(768, True),
        "gpt2 gelu": lambda: activations.activation(
            leaf(TOKENS, 3072), None, wide(3072), "gelu_tanh", False
        ),
        "gpt2 heads": lambda: heads.split_heads(leaf(2, TOKENS, 2304), wide(2304), 12, 64),
        "gpt2 attention": lambda: attention.attend(leaf(2, 1024, 2304), wide(2304), 12),
        "gpt2 loss": lambda: fused_loss(50304),
        "llama3-1b norm": lambda: stream(2048, False),
        "llama3-1b swiglu": lambda: kernels.swiglu(leaf(TOKENS, 16384)),
        "llama3-1b heads": lambda: heads.split_and_rope(
            leaf(2, TOKENS, 3072), halves, halves, 32, 64
        ),
        "llama3-1b attention": lambda: attention.rope_and_attend(
            leaf(2, 2048, 3072), torch.zeros(2048, 32), torch.zeros(2048, 32), 32
        ),
        "qwen3 heads": lambda: normed_heads.split_norm_and_rope(
            leaf(2, 4096, 4096), wide(128), wide(128), turns, turns, 16, 1e-6
        ),
        "qwen3-235b heads": lambda: normed_heads.split_norm_and_rope(
            leaf(1, 4096, 9216), wide(128), wide(128), turns, turns, 64, 1e-6
        ),
        "adamw": update,
    }


def compile_for_hopper(name: str, call: Callable[[], Any]) -> list[Compiled]:
    """Every kernel that `call` and its backward would launch."""
    hopper = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(hopper)
    binaries: dict[str, Any] = {}

    def compile_only(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        binary = kernel.warmup(*args, grid=(programs,), **launching.OPTIONS, **constants)
        binaries[binary.hash] = binary

    users = [m for m in list(sys.modules.values()) if vars(m).get("launch") is launching.launch]
    with ExitStack() as stack:
        for module in users:
            stack.enter_context(patch.object(module, "launch", compile_only))
        for module in (activations, norms):
            stack.enter_context(patch.object(module, "multiprocessors", lambda _: MULTIPROCESSORS))
        result = call()
        outputs = result if isinstance(result, tuple) else (result,)
        if learning := [y for y in outputs if y is not None and y.requires_grad]:
            torch.autograd.backward(learning, [torch.ones_like(y) for y in learning])
    return [_describe(name, binary) for binary in binaries.values()]


def _describe(case: str, binary: Any) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", text))
    wide = [bool(re.search(r"\.(64|128)", suffix)) for suffix in _ACCESS.findall(text)]
    return Compiled(
        case=case,
        kernel=binary.name.removesuffix("_kernel"),
        warps=binary.metadata.num_warps,
        registers=int(usage["REG"]),
        stack_bytes=int(usage["STACK"]),
        shared_bytes=binary.metadata.shared,
        instructions=len(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S", text)),
        wide=sum(wide),
        narrow=wide.count(False),
    )


def report(only: str = "") -> Iterator[Compiled]:
    for name, call in cases().items():
        yield from compile_for_hopper(name, call) if only in name else ()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="take the cases with this in their name")
    only = parser.parse_args().only
    if launching.INTERPRETED:
        sys.exit("The interpreter compiles nothing. Unset TRITON_INTERPRET.")
    print("| Case | Kernel | Warps | Registers | Stack | Shared | Fit | Length | Wide | Narrow |")
    print("|---" * 10 + "|")
    for row in report(only):
        figures = (
            row.case, row.kernel, row.warps, row.registers, row.stack_bytes, row.shared_bytes,
            row.resident, row.instructions, row.wide, row.narrow,
        )  # fmt: skip
        print("| " + " | ".join(map(str, figures)) + " |", flush=True)


if __name__ == "__main__":
    main()
