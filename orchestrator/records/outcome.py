"""How a run ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .result import FAILURES


@dataclass(frozen=True, kw_only=True)
class Outcome:
    folder: str
    records: Sequence[dict[str, Any]] = ()
    # Those of `records` that are not in results.jsonl, and why.
    unwritten: Sequence[dict[str, Any]] = ()
    write_error: str | None = None
    notes: Sequence[str] = ()
    # The columns of an operator's table.
    metrics: Sequence[str] | None = None
    # What a search found, as in search.json.
    search: dict[str, Any] | None = None
    # The Slurm job that has been left to run.
    submitted: str | None = None
    # Why some cases have no record.
    unfinished: str | None = None
    # False in all but one of the processes of a run.
    leads: bool = True

    @property
    def succeeded(self) -> bool:
        """Something ran, and nothing failed. For a search, failed trials are no failure."""
        if self.write_error or self.unfinished:
            return False
        if self.submitted:
            return True
        if self.search is not None:
            return bool(self.search["winners"])
        statuses = {record["status"] for record in self.records}
        return "ok" in statuses and statuses.isdisjoint(FAILURES)
