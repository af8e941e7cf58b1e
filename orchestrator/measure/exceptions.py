"""Puts a worker's exception into one line. The traceback goes to the log."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..workloads.base import WorkloadError

MAX_CHARACTERS = 400
_OUT_OF_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|STATUS_ALLOC_FAILED|std::bad_alloc|Cuda failure (2 )?'out of memory'"
    r"|Failed to CUDA (host )?(calloc|malloc|alloc)"
)
_COMMUNICATION = re.compile(
    r"gloo/transport|NCCL (error|communicator)|Connection (closed|reset) by"
)


def describe_exception(error: BaseException) -> "Raised":
    chain = list(_chain(error))
    exhausted = next((link for link in chain if is_out_of_memory(link)), None)
    # A pipeline's stage puts an error of its own around the cause, and lists its inputs in it.
    wrapped = len(chain) > 1 and re.search(
        "failed to run (forward|backward|stage backward)", str(error), re.I
    )
    shown = exhausted or (chain[1] if wrapped else error)
    # What follows the numbers in torch's message is the same advice every time.
    message = " ".join(str(shown).split("\n\n")[0].split(" Including non-PyTorch")[0].split())
    if "find_unused_parameters=True" in message:
        message = "DDP met weights without a gradient. Add strategy.find_unused_parameters=true."
    if "tensors_saved_with_vc_check" in message and "DeviceMesh" in message:
        message = (
            "This torch cannot compile fully recomputed blocks under tensor parallelism. Use "
            "checkpointing=selective."
        )
    if len(message) > MAX_CHARACTERS:
        message = message[:MAX_CHARACTERS].rsplit(" ", 1)[0] + " ..."
    own = isinstance(shown, WorkloadError)
    names = {kind.__name__ for kind in type(error).__mro__}
    return Raised(
        text=message if own else f"{type(shown).__name__}: {message}".removesuffix(": "),
        place=None if own else _place(shown),
        out_of_memory=exhausted is not None,
        communication=exhausted is None
        and ("DistError" in names or bool(_COMMUNICATION.search(str(error)))),
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or getattr(link, "inner_exception", None)


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or bool(_OUT_OF_MEMORY.search(str(error)))
    )


def _place(error: BaseException) -> str | None:
    """The innermost frame in the user's own code."""
    libraries = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + "/", "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries) and "-packages/" not in frame.filename:
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return None


@dataclass(frozen=True)
class Raised:
    """An exception in a worker. `communication` means that another rank may be the cause."""

    text: str
    place: str | None
    out_of_memory: bool
    communication: bool
