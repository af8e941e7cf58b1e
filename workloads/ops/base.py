"""What an operator hands to the harness. Importable without torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from ..base import Batch, Flops

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]


class Unsupported(Exception):
    """This variant or operator cannot take these inputs. The message is the reason for the skip."""


@dataclass(frozen=True)
class Variant:
    """One way to compute an operator, with what it declares about itself.

    With `consumes_inputs` it may overwrite its inputs, which are restored, untimed, before each
    call. With `gradients_in_forward` it is ranked only on the phase forward_backward.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    consumes_inputs: bool = False
    gradients_in_forward: bool = False


@dataclass(frozen=True, kw_only=True)
class Managed(Variant):
    """A built-in variant that needs more of the harness."""

    # Surrounds each call, untimed.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Drops the state that calls build up. It precedes each checked call.
    reset: Callable[[], None] | None = None
    compiled: bool = False
    differentiable: bool = True


@dataclass(frozen=True)
class Operator:
    """An operator at one shape and dtype. The first variant is the reference.

    Variants are made on demand, as making one may import a package or raise `Unsupported`.
    """

    variants: Mapping[str, Callable[[], Variant]]
    inputs: Batch
    # Positions among the input tensors. None: those that require grad, or else all floating ones.
    differentiable: tuple[int, ...] | None = None
    # Positions of input tensors whose values mean something, and which the second check keeps.
    fixed: tuple[int, ...] = ()
    flops: Flops | None = None
    # The dtype in which the FLOPs run on matrix units, or None if they are vector work.
    matrix_dtype: str | None = None
    # Bytes that forward must move. None: every input once and every output once.
    forward_bytes: int | None = None
    # False where nobody has said how much of its inputs the operator reads.
    bytes_known: bool = True
    # The reference for inputs in higher precision, where the reference itself will not do.
    exact: Callable[..., Any] | None = None
    # What it casts to inside, if that is coarser than its inputs, as under autocast.
    compute_dtype: torch.dtype | None = None
    # A user's inputs require grad in forward only if the user said so.
    from_user: bool = False
    # Variants that run only when they are asked for by name.
    on_request: Mapping[str, Callable[[], Variant]] = field(default_factory=dict)


@dataclass(frozen=True)
class OpRequest:
    device: torch.device
    # None only for a user's file, whose inputs then stay as they are.
    dtype: torch.dtype | None
    shape: Shape | None
    seed: int
