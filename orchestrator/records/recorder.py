"""The records of a run while it runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from . import journal
from .files import to_plain
from .journal import Record, key_of
from .result import Result


class Recorder:
    """Appends each case once. What cannot be written is kept, and tried again with the next."""

    def __init__(self, file: Path, earlier: Sequence[Record] = ()) -> None:
        self.write_error: str | None = None
        self.unwritten: list[Record] = []
        self._file = file
        self._records = {key_of(record): record for record in earlier}

    @property
    def records(self) -> list[Record]:
        return list(self._records.values())

    def find(self, case_id: str, replicate: int) -> Record | None:
        return self._records.get((case_id, replicate))

    def add(self, results: Iterable[Result]) -> None:
        for result in results:
            if (result.id, result.replicate) not in self._records:
                record = self._records[result.id, result.replicate] = to_plain(result)
                self.unwritten.append(record)

    def flush(self) -> None:
        # Taken off the list first: an interrupt may lose a record, but must not double one.
        records, self.unwritten = self.unwritten, []
        if records:
            try:
                journal.append(self._file, records)
                self.write_error = None
            except OSError as error:
                self.unwritten = records
                self.write_error = f"Cannot write {self._file}: {error.strerror}."
