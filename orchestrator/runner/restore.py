"""Makes a run's folder again if it is removed while the run works in it."""

import errno
import os
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from ..results import folder, journal
from ..results.files import locked, save
from ..results.records import Result

_TAKEN = "another run has taken the folder"


class RestorableFolder:
    """Keeps a copy of what `resume` needs. The caller holds the lock, and `stack` a new one.

    `journal_file` is a shard if other jobs of the same run work in the folder too.
    """

    def __init__(self, path: Path, journal_file: Path, stack: ExitStack) -> None:
        self.restored = False
        self._path, self._journal, self._stack = path, journal_file, stack
        self._copies: dict[Path, bytes] = {}
        self._lock = self._lock_status()
        self.copy_files()

    def copy_files(self) -> None:
        """For after they have changed."""
        for name in (folder.REQUEST, folder.PLAN, folder.CONFIG):
            with suppress(FileNotFoundError):
                self._copies[self._path / name] = (self._path / name).read_bytes()

    def restore(self, records: Collection[Result]) -> None:
        """Raises OSError if the folder cannot be made, or now belongs to another run."""
        found = self._lock_status()
        if found is None or self._lock is None or not os.path.samestat(found, self._lock):
            self._lock_again(records)
        for file, content in self._copies.items():
            if not file.exists():
                save(file, content)
                self.restored = True
        self._journal.parent.mkdir(exist_ok=True)

    def _lock_again(self, records: Collection[Result]) -> None:
        shared = self._journal.parent != self._path
        self._path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as attempt:
            try:
                attempt.enter_context(locked(self._path / folder.LOCK, shared=shared))
            except BlockingIOError:
                raise OSError(errno.EBUSY, _TAKEN) from None
            if self._has_another_run(records, shared):
                raise OSError(errno.EBUSY, _TAKEN)
            self._stack.enter_context(attempt.pop_all())
        self._lock = self._lock_status()

    def _has_another_run(self, records: Collection[Result], shared: bool) -> bool:
        request = self._path / folder.REQUEST
        if request.exists() and request.read_bytes() != self._copies.get(request):
            return True
        # The same command may have run there again. Only its records tell.
        ours = {(own.key, own.started_at) for own in records}
        found = {(own.key, own.started_at) for own in journal.gather(self._path)}
        return not shared and not found <= ours

    def _lock_status(self) -> os.stat_result | None:
        try:
            return (self._path / folder.LOCK).stat()
        except FileNotFoundError:
            return None
