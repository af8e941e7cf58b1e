"""The error for a request that cannot be met, and the hint that goes with it."""

import difflib
from collections.abc import Iterable

# What people write for a name that looks nothing like it, or more like another one.
_SYNONYMS = {
    "gpu": "cuda", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16-mixed",
    "fp16": "fp16-mixed", "iters": "steps", "gpus": "world_size", "learning_rate": "lr",
    "nnodes": "nodes", "gres": "gpus_per_node",
}  # fmt: skip


class RequestError(ValueError):
    """The request was refused and nothing ran. The message names the cause."""


class Unfit(RequestError):
    """Each setting is valid, but they do not go together or on this machine. A sweep skips it."""


class Misplaced(RequestError):
    """`key` does not exist for this case, though it may for another one of a sweep."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


def nearest(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` most likely stands for, if any is close."""
    by_lower = {name.lower(): name for name in names}
    if _SYNONYMS.get(word.lower()) in by_lower:
        return by_lower[_SYNONYMS[word.lower()]]
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, names: Iterable[str]) -> str:
    """Sentences that offer the nearest of `names`, and then all of them."""
    names = list(names)
    match = nearest(word, names)
    return (f"Did you mean {match}? " if match else "") + f"Choose from: {', '.join(names)}."
