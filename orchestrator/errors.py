"""Errors for a request that cannot be met, and the hints that go with them."""

import difflib
import itertools
from collections.abc import Iterable

# What people write for a name that looks nothing like it, or more like another one.
_SYNONYMS = {
    "gpu": "cuda", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16-mixed",
    "fp16": "fp16-mixed", "iters": "steps", "gpus": "world_size", "learning_rate": "lr",
    "nnodes": "nodes", "gres": "gpus_per_node",
}  # fmt: skip


class RequestError(ValueError):
    """The request was refused and nothing ran. The message names the cause."""


class Infeasible(RequestError):
    """Valid settings that do not go together, or not on this machine. A sweep skips the case."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".rstrip())
        self.cause = cause


class UnknownKey(RequestError):
    """`key` does not exist for this case, though it may for another one of a sweep."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class SeveralValues(RequestError):
    """A key has the values of a sweep. A command that can sweep advises -m instead."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Give one at a time.")
        self.cause = cause


def nearest(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` is a misspelling, a synonym or the first part of, if any."""
    word, by_lower = word.lower(), {name.lower(): name for name in names}
    if _SYNONYMS.get(word) in by_lower:
        return by_lower[_SYNONYMS[word]]
    for name in difflib.get_close_matches(word, by_lower, n=5, cutoff=0.5):
        similarity = difflib.SequenceMatcher(None, word, name).ratio()
        one_slip = len(word) == len(name) > 2 and sum(map(str.__ne__, word, name)) == 1
        swapped = sorted(word) == sorted(name)
        if similarity >= 0.8 or one_slip or swapped or name.startswith((f"{word}_", f"{word}-")):
            return by_lower[name]
    return None


def did_you_mean(word: str, names: Iterable[str]) -> str:
    """A sentence with a leading space, or nothing if no name is close."""
    match = nearest(word, names)
    return f" Did you mean {match}?" if match else ""


def suggest(word: str, names: Iterable[str]) -> str:
    """Sentences that offer the nearest of `names`, and then all of them."""
    names = list(names)
    return f"{did_you_mean(word, names)} Choose from: {', '.join(names)}.".lstrip()


def refuse(*conflicts: Iterable[str]) -> None:
    """Raises the first reason that any of these rules gives."""
    if (reason := next(itertools.chain(*conflicts), None)) is not None:
        raise Infeasible(reason)
