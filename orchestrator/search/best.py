"""The best configuration, by Optuna's TPE and a last look around its favourite."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

BATCH = "batch_size"
ABSENT = "(unset)"
# After so many suggestions in a row that need no run, an untried one is put in the queue.
REPEATS = 5
TRIED = 0.9


@dataclass(frozen=True)
class Candidate:
    """`settings` are the keys and values that tell it from the others, without its batch."""

    settings: tuple[tuple[str, str], ...]
    batch_size: int

    @property
    def layout(self) -> tuple[tuple[str, str], ...]:
        return tuple(own for own in self.settings if own[0].startswith("strategy"))

    def exceeds(self, other: "Candidate") -> bool:
        return self.settings == other.settings and self.batch_size > other.batch_size


@dataclass(frozen=True)
class Score:
    """Higher is better, and None is unusable. `ran` is False if that was known without a run."""

    value: float | None
    too_large: bool = False
    ran: bool = True


def explore(
    candidates: Sequence[Candidate], score: Callable[[Candidate], Score], trials: int, seed: int
) -> dict[Candidate, float]:
    """The usable ones among those tried. The same scores lead to the same trials."""
    space = _Space(candidates)
    values: dict[Candidate, float] = {}
    untried = dict.fromkeys(candidates)
    left, repeats = trials, 0
    with _quiet():
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(3, trials // 4))
        study = optuna.create_study(direction="maximize", sampler=sampler)
        while left and untried:
            if repeats >= REPEATS or (values and 3 * left <= trials):
                best = max(values, key=values.__getitem__, default=candidates[0])
                nearest = min(untried, key=lambda other: space.distance(best, other))
                study.enqueue_trial(space.parameters[nearest])
            trial = study.ask(space.distributions)
            candidate, repeats = space.find(trial.params), repeats + 1
            if candidate is not None and candidate in untried:
                del untried[candidate]
                result = score(candidate)
                left, repeats = left - result.ran, 0 if result.ran else repeats
                if result.value is not None:
                    values[candidate] = result.value
                if result.too_large:
                    # A larger batch with the same settings will not fit either.
                    untried = {other: None for other in untried if not other.exceeds(candidate)}
            study.tell(trial, -math.inf if candidate is None else values.get(candidate, -math.inf))
    return values


def follow(
    promises: Mapping[Candidate, float], score: Callable[[Candidate], Score], trials: int
) -> dict[Candidate, float]:
    """As `explore`, by falling promise. A layout loses some of that with each result it has."""
    values, untried, tried = dict[Candidate, float](), dict(promises), Counter[object]()
    while trials and untried:
        candidate = max(untried, key=lambda own: untried[own] * TRIED ** tried[own.layout])
        result = score(candidate)
        trials -= result.ran
        del untried[candidate]
        if result.value is not None:
            values[candidate] = result.value
            tried[candidate.layout] += 1
        if result.too_large:
            untried = {own: rate for own, rate in untried.items() if not own.exceeds(candidate)}
    return values


class _Space:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        ladder = sorted({candidate.batch_size for candidate in candidates})
        keys = sorted({key for candidate in candidates for key, _ in candidate.settings})
        self.parameters: dict[Candidate, dict[str, str | int]] = {
            c: {key: dict(c.settings).get(key, ABSENT) for key in keys}
            | {BATCH: ladder.index(c.batch_size)}
            for c in candidates
        }
        self.distributions: dict[str, BaseDistribution] = {
            key: CategoricalDistribution([*dict.fromkeys(p[key] for p in self.parameters.values())])
            for key in keys
        }
        self.distributions[BATCH] = IntDistribution(0, len(ladder) - 1)
        self._by_values = {tuple(p.values()): c for c, p in self.parameters.items()}

    def find(self, parameters: Mapping[str, object]) -> Candidate | None:
        return self._by_values.get(tuple(parameters[key] for key in self.distributions))  # type: ignore[misc]

    def distance(self, one: Candidate, other: Candidate) -> int:
        """A changed setting counts as much as one step of the batch."""
        a, b = self.parameters[one], self.parameters[other]
        steps = abs(int(a[BATCH]) - int(b[BATCH]))
        return steps + sum(a[key] != b[key] for key in a if key != BATCH)


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
