"""Each kind's call, and the values that it must give."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# Whole numbers below twice this are exact in every dtype. It is prime, so no shift hides in it.
VALUES = 61
CHECKED_ROWS = 64
MATMUL_TOLERANCE = 0.02


@dataclass(frozen=True)
class Exchange:
    """`fill` takes a number that changes all values. `wrong` counts elements after one `run`."""

    fill: Callable[[int], None]
    run: Callable[[], object]
    wrong: Callable[[], int]


@dataclass(frozen=True)
class Buffers:
    """`elements` are those of the whole buffer, as nccl-tests counts them."""

    elements: int
    dtype: torch.dtype
    device: torch.device

    def empty(self, parts: int = 1) -> Tensor:
        return torch.zeros(self.elements // parts, dtype=self.dtype, device=self.device)

    def tiled(self, period: Tensor, start: int, count: int) -> Tensor:
        rolled = period.roll(-(start % len(period))).to(self.device, self.dtype)
        return rolled.repeat(-(-count // len(period)))[:count]


def make_exchange(kind: str, buffers: Buffers, group: dist.ProcessGroup | None) -> Exchange:
    if group is None:
        return _matmul(buffers) if kind == "matmul" else _copy(buffers)
    if kind in ("all_reduce", "reduce_scatter"):
        return _reduction(kind, buffers, group)
    return _movement(kind, buffers, group)


def _values(rank: int, salt: int, length: int = VALUES) -> Tensor:
    return (torch.arange(length) + 7 * rank + salt) % VALUES + 1


def _exchange(
    source: Tensor,
    target: Tensor,
    run: Callable[[], object],
    sent: Callable[[int], Tensor],
    expected: Callable[[int], Tensor],
) -> Exchange:
    salts: list[int] = []

    def fill(salt: int) -> None:
        salts.append(salt)
        target.zero_()
        source.copy_(sent(salt))

    return Exchange(fill, run, lambda: int((target != expected(salts[-1])).sum()))


def _reduction(kind: str, buffers: Buffers, group: dist.ProcessGroup) -> Exchange:
    """Two ranks add to each element and the others give zero, so any number of ranks is exact."""
    rank, ranks, source = group.rank(), group.size(), buffers.empty()
    target = source if kind == "all_reduce" else buffers.empty(ranks)
    places = torch.arange(VALUES * ranks)
    firsts, seconds = places % ranks, (places + 1) % ranks

    def share(owners: Tensor | int, salt: int) -> Tensor:
        return (places + 7 * owners + salt) % VALUES + 1

    def sent(salt: int) -> Tensor:
        own = share(rank, salt) * ((firsts == rank) | (seconds == rank))
        return buffers.tiled(own, 0, len(source))

    def expected(salt: int) -> Tensor:
        start = 0 if kind == "all_reduce" else rank * len(target)
        return buffers.tiled(share(firsts, salt) + share(seconds, salt), start, len(target))

    def run() -> object:
        if kind == "all_reduce":
            return dist.all_reduce(source, group=group)
        return dist.reduce_scatter_tensor(target, source, group=group)

    return _exchange(source, target, run, sent, expected)


def _movement(kind: str, buffers: Buffers, group: dist.ProcessGroup) -> Exchange:
    rank, ranks, target = group.rank(), group.size(), buffers.empty()
    source = target if kind == "broadcast" else buffers.empty(ranks if kind == "all_gather" else 1)
    before, after = (rank - 1) % ranks, (rank + 1) % ranks
    senders = {"broadcast": [0], "send_recv": [before]}.get(kind, list(range(ranks)))
    piece = len(target) // len(senders)

    def expected(salt: int) -> Tensor:
        start = rank * piece if kind == "all_to_all" else 0
        return torch.cat([buffers.tiled(_values(other, salt), start, piece) for other in senders])

    def send_recv() -> None:
        both = ((dist.isend, source, after), (dist.irecv, target, before))
        ring = [dist.P2POp(call, tensor, group=group, group_peer=to) for call, tensor, to in both]
        for work in dist.batch_isend_irecv(ring):
            work.wait()

    calls: dict[str, Callable[[], object]] = {
        "all_gather": lambda: dist.all_gather_into_tensor(target, source, group=group),
        "all_to_all": lambda: dist.all_to_all_single(target, source, group=group),
        "broadcast": lambda: dist.broadcast(target, group=group, group_src=0),
        "send_recv": send_recv,
    }

    def sent(salt: int) -> Tensor:
        return buffers.tiled(_values(rank, salt), 0, len(source))

    return _exchange(source, target, calls[kind], sent, expected)


def _copy(buffers: Buffers) -> Exchange:
    source, target = buffers.empty(), buffers.empty()

    def values(salt: int) -> Tensor:
        return buffers.tiled(_values(0, salt), 0, len(source))

    return _exchange(source, target, lambda: target.copy_(source), values, values)


def _matmul(buffers: Buffers) -> Exchange:
    """Of random values, since a GPU multiplies regular ones with less power and so faster."""
    side = math.isqrt(buffers.elements)
    left, right, product = (buffers.empty().view(side, side) for _ in range(3))

    def fill(salt: int) -> None:
        generator = torch.Generator(buffers.device).manual_seed(salt)
        left.normal_(generator=generator)
        right.normal_(std=side**-0.5, generator=generator)
        product.zero_()

    def wrong() -> int:
        rows = slice(None, None, max(1, side // CHECKED_ROWS))
        reference = left[rows].double() @ right.double()
        close = product[rows].double().isclose(reference, MATMUL_TOLERANCE, MATMUL_TOLERANCE)
        return int((~close).sum())

    return Exchange(fill, lambda: torch.mm(left, right, out=product), wrong)
