"""What an emulated rank computes, sends and waits for in a step, in the order of its program."""

from typing import Literal, NamedTuple

from .case import Record

# A zero-bubble schedule has an "input_backward", and later a "backward" for the weights.
PiecePart = Literal["forward", "input_backward", "backward", "optimizer", "other"]


class Message(NamedTuple):
    """A collective, or a send to a neighbour. Its group has `ranks` members, `stride` apart."""

    kind: str
    ranks: int
    stride: int
    first: int
    bytes: int

    def nodes(self, per_node: int) -> int:
        return len({(self.first + at * self.stride) // per_node for at in range(self.ranks)})


class Moment(NamedTuple):
    """After `ms` of computing, the rank starts the message of this number, or waits.

    `after` has the ids of what the message, or the rank, has to wait for.
    """

    ms: float
    id: int
    message: int | None
    after: tuple[int, ...]


class StepPiece(Record, frozen=True):
    """A pass of one micro-batch through the rank's stage number `chunk`, or what lies between."""

    part: PiecePart
    chunk: int
    moments: tuple[Moment, ...]

    @property
    def ms(self) -> float:
        return sum(moment.ms for moment in self.moments)


class StepTimeline(Record, frozen=True):
    """`orders` has the pieces of a whole step, for each pipeline rank that this one stands for."""

    messages: tuple[Message, ...]
    pieces: tuple[StepPiece, ...]
    orders: dict[str, tuple[int, ...]]
    # What one stage hands the next, and for each pass how many passes earlier it is asked for.
    handed_bytes: int = 0
    leads: dict[str, tuple[int, ...]] = {}
    # Of every stage.
    blocks: tuple[int, ...] = ()
    # What the emulator's stand-ins for collectives added to the measured step. It is in no piece.
    stand_in_ms: float = 0.0
