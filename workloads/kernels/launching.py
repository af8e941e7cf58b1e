"""What all kernels share: how they are launched, and how they read and round their tensors."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOG2_E = tl.constexpr(math.log2(math.e))
# Triton 3.10 would no longer fuse a product and a sum by default.
OPTIONS = MappingProxyType({"enable_fp_fusion": True})
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


# How often this process has launched each kernel, by name.
LAUNCHED = Counter[str]()
# For each kind of call: its GPU, what launches the binary, and the constants in their order.
_COMPILED: dict[tuple[Any, ...], tuple[int, Callable[..., None], list[Any]]] = {}
MOST_COMPILED = 4096


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its tensors.

    Triton takes longer to find the binary than to launch it, so it is asked once for each key.
    """
    key = kernel.fn, programs, *_kinds(args), *constants.items()
    if (known := _COMPILED.get(key)) and known[0] == torch.cuda.current_device():
        LAUNCHED[kernel.fn.__name__] += 1
        return known[1](*args, *known[2])
    device = _device_of(args)
    if not programs:
        return
    LAUNCHED[kernel.fn.__name__] += 1
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        binary = kernel[(programs,)](*args, **OPTIONS, **constants)
        # On AMD's GPUs, the binary also depends on the size of each tensor's storage.
        if not INTERPRETED and torch.version.hip is None:
            if len(_COMPILED) >= MOST_COMPILED:
                _COMPILED.clear()
            rest = [constants[name] for name in kernel.arg_names[len(args) :]]
            _COMPILED[key] = device.index, binary[programs, 1, 1], rest


def _kinds(args: tuple[Any, ...]) -> list[Any]:
    """At least all that Triton specialises a kernel on. A float's value is not among that."""
    return [
        arg if (kind := type(arg)) is int or arg is None
        else kind if kind is float
        else (arg.base.dtype, arg.base.get_device(), *arg.block_shape) if kind is TensorDescriptor
        else (arg.dtype, arg.get_device(), arg.data_ptr() % 16) if isinstance(arg, Tensor)
        else (kind, arg)
        for arg in args
    ]  # fmt: skip


def _device_of(args: tuple[Any, ...]) -> torch.device:
    devices = {arg.device for arg in args if isinstance(arg, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"The tensors are on several devices: {sorted(map(str, devices))}.")
    (device,) = devices
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError(
            f"Triton's kernels need tensors on a GPU, and these are on {device}. To check them "
            "without one, set TRITON_INTERPRET=1 before torch is imported."
        )
    return device


if INTERPRETED:

    def loop_end(count: Any) -> Any:
        """With NumPy 2.4, Triton 3.6's interpreter cannot end a loop at a tensor."""
        return count.handle.data.item()

else:

    @triton.jit
    def loop_end(count: tl.tensor) -> tl.tensor:
        return count


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows are dense. It is a copy only where no view will do."""
    if tensor.ndim == 2:
        return dense_last(tensor)
    return dense_last(tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1]))


def dense_last(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def strided(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The two arguments by which a kernel takes a matrix that may be absent."""
    if tensor is None:
        return None, 0
    if tensor.is_contiguous():
        return tensor, tensor.shape[-1]
    rows = as_rows(tensor)
    return rows, rows.stride(0)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def computed_in(x: Tensor) -> torch.dtype:
    """The dtype that torch would multiply `x` in."""
    kind = x.device.type
    casts = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else x.dtype


def require_floats(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}.")
        if tensor is not None and tensor.ndim == 0:
            raise ValueError(f"{name} must have a dimension.")


def require_shape(shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}.")


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def write(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask)


@triton.jit
def note_largest(largest: tl.tensor, values: tl.tensor) -> None:
    """Raises a float32 to the largest magnitude. As bits they keep their order, and NaN wins."""
    bits = tl.max(values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.atomic_max(largest.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest value of `dtype`.

    The interpreter truncates to bfloat16 and drops FP8's carry, so it gets values that are exact.
    """
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        if dtype == tl.bfloat16:
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
            x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
        if dtype == tl.float8e4nv:
            # Adding a number 2^20 times as large leaves three bits of the fraction.
            large = (
                tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 2**-6) * 1.5 * 2**20
            )
            x = (x + large) - large
        if dtype == tl.float8e5:
            large = (
                tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 2**-14) * 1.5 * 2**21
            )
            x = (x + large) - large
    return x.to(dtype)
