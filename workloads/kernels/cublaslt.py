"""cuBLASLt's algorithms for a matmul, of which torch always takes the first.

It calls the copy of the library that torch has loaded. The numbers are those of cublasLt.h.
"""

import ctypes
import threading
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What every address must be a multiple of.
ALIGNMENT = 16
_MOST_ALGORITHMS, _MOST_WORKSPACE_BYTES = 32, 32 * 2**20
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_IN_FLOAT32, _ADD_BIAS, _REDUCE_AS_COMPUTED = 68, 4, 2
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND, _EPILOGUE, _BIAS = 3, 4, 7, 8
_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)


class Matmul(NamedTuple):
    """a @ b + bias, written to `out` or else added to it. Only `a` and `b` may be transposed."""

    a: Tensor
    b: Tensor
    out: Tensor
    bias: Tensor | None = None
    adds: bool = False


Algorithm = Callable[[Matmul], object]


class _Proposal(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("rest", c_int32 * 5),
    )


class Library(ExitStack):
    """Its algorithms are good until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._functions = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")
        # An operation's descriptor holds the address of the bias.
        self._lock = threading.Lock()

    def algorithms(self, matmul: Matmul) -> list[Algorithm]:
        """For any matmul with these sizes, strides and dtypes, on the current device."""
        handle = self._create("")
        operation = self._create("MatmulDesc", _COMPUTE_IN_FLOAT32, _TYPES[torch.float32])
        # cuBLAS goes by columns, so it is asked for the transpose: b.T @ a.T.
        self._set("Desc", operation, _TRANSPOSE_FIRST, c_int32(matmul.b.stride(1) != 1))
        self._set("Desc", operation, _TRANSPOSE_SECOND, c_int32(matmul.a.stride(1) != 1))
        if matmul.bias is not None:
            self._set("Desc", operation, _EPILOGUE, c_int32(_ADD_BIAS))
            self._set("Desc", operation, _BIAS, _address(matmul.bias))
        layouts = [self._layout(each) for each in (matmul.b, matmul.a, matmul.out)]
        wishes = self._create("MatmulPreference")
        self._set("Preference", wishes, _WORKSPACE, c_uint64(_MOST_WORKSPACE_BYTES))
        self._set("Preference", wishes, _REDUCTIONS, c_int32(_REDUCE_AS_COMPUTED))
        for matrix in _ALIGNMENTS:
            self._set("Preference", wishes, matrix, c_int32(ALIGNMENT))
        proposals, count = (_Proposal * _MOST_ALGORITHMS)(), c_int32()
        # For a matmul that it does not support, it fails and proposes nothing.
        self._functions.cublasLtMatmulAlgoGetHeuristic(
            handle, operation, *layouts, layouts[-1], wishes, len(proposals), proposals,
            byref(count),
        )  # fmt: skip
        usable = [each for each in proposals[: count.value] if not each.status]
        return [partial(self._multiply, handle, operation, layouts, each) for each in usable]

    def _multiply(
        self, handle: c_void_p, operation: c_void_p, layouts: list[c_void_p], chosen: _Proposal,
        matmul: Matmul,
    ) -> None:  # fmt: skip
        a, b, out, bias, adds = matmul
        size = chosen.workspace_bytes
        workspace = out.new_empty(size, dtype=torch.uint8) if size else None
        with self._lock:
            if bias is not None:
                self._set("Desc", operation, _BIAS, _address(bias))
            self._call(
                "Matmul", handle, operation, byref(c_float(1)), _address(b), layouts[0],
                _address(a), layouts[1], byref(c_float(adds)), *(_address(out), layouts[2]) * 2,
                byref(chosen), _address(workspace), c_size_t(size),
                c_void_p(torch.cuda.current_stream().cuda_stream),
            )  # fmt: skip

    def _layout(self, matrix: Tensor) -> c_void_p:
        stored = matrix.T if matrix.stride(1) == 1 else matrix
        sizes = map(c_int64, (*stored.shape, stored.stride(1)))
        return self._create("MatrixLayout", _TYPES[matrix.dtype], *sizes)

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self._call(f"{kind}Create", byref(made), *arguments)
        self.callback(getattr(self._functions, f"cublasLt{kind}Destroy"), made)
        return made

    def _set(self, kind: str, owner: c_void_p, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        self._call(f"Matmul{kind}SetAttribute", owner, attribute, byref(value), size)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._functions, f"cublasLt{name}")(*arguments):
            raise RuntimeError(f"cublasLt{name} failed with status {status}.")


def _address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())
