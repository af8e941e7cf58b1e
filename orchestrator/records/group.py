"""Cases of an operator that share their inputs and are timed in turns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .case import Case, digest
from .result import RankResult, Status

RANDOM = "The reference draws random numbers, so only shapes and NaN were checked."
ALIKE = "Fresh inputs hardly change the result, so a stale one would pass."


@dataclass(frozen=True)
class Group:
    """`case` has no variant. `variants` is None for a model, or if only a user's file can tell."""

    case: Case
    variants: tuple[str, ...] | None
    skip_variants: tuple[str, ...] = ()
    # Variants that were asked for and cannot run here, with the reason.
    skipped: Mapping[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return digest([self.case.id, self.members, self.skip_variants])

    @property
    def members(self) -> list[str | None]:
        return [None] if self.variants is None else [*self.variants, *self.skipped]

    def cases(self) -> list[Case]:
        return list(map(self.case_of, self.members))

    def case_of(self, variant: str | None) -> Case:
        if variant is None:
            return self.case
        executor = "compile" if variant == "compile" else "eager"
        return replace(self.case, variant=variant, executor=executor)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Group":
        variants = None if data["variants"] is None else tuple(data["variants"])
        case = Case.from_json(data["case"])
        return cls(case, variants, tuple(data["skip_variants"]), data["skipped"])


@dataclass(frozen=True)
class Measured:
    """What a worker found for one variant."""

    variant: str | None
    status: Status
    reason: str | None
    rank: RankResult
    check: Mapping[str, Any] | None = None
    # The variant that its speed-up is over; None if it gets none.
    reference: str | None = None
    matrix_dtype: str | None = None
    cache_bytes: int = 0
    # What the inputs turned out to be, where the plan left that open.
    dtype: str | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Measured":
        return cls(**{**data, "rank": RankResult(**data["rank"])})
