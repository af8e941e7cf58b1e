"""A plan: the points of a run, with nothing left on `auto`. `resume` runs it as it was saved."""

from .case import Case, Record, digest
from .warnings import Warned, WarningCode


class CaseGroup(Record, frozen=True):
    """Cases that share their inputs and are timed in interleaved rounds.

    `case` has no variant. `variants` is None for a lone case, or if only a user's file can tell.
    """

    case: Case
    variants: tuple[str, ...] | None = None
    skip_variants: tuple[str, ...] = ()
    # Variants that were asked for and cannot run here, with the reason.
    skipped: dict[str, str] = {}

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
        return self.case.replace(variant=variant, executor=executor)


class Point(Warned, frozen=True, kw_only=True):
    """One config of a sweep, resolved. Its groups differ only in shape and dtype."""

    arguments: tuple[str, ...] = ()
    groups: tuple[CaseGroup, ...]
    timeout_s: float | None = None
    compile_timeout_s: float = 0.0
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None
    # For a preflight: the GB/s of `intra` and `inter` links, and whether a fault fails the run.
    expected: dict[str, float] = {}
    gate: bool = False
    train_tokens: float | None = None
    gpu_hour_price: float | None = None
    # Warnings go into its records, and notes only to the terminal.
    warnings: list[str] = []
    warning_codes: list[WarningCode] = []
    notes: tuple[str, ...] = ()
    shared_device: bool = False
    # Why it cannot run.
    skip: str | None = None

    @property
    def case(self) -> Case:
        return self.groups[0].case
