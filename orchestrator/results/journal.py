"""results.jsonl: one line for each finished case."""

import io
import json
import os
import warnings
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import RequestError
from .decode import LineDecoder, as_stored, gc_paused
from .files import save, to_json
from .records import Result

FILE_NAME = "results.jsonl"
# Jobs that run at the same time each have a file here: appends to one file are not safe on NFS.
SHARDS = "shards"
RETRIED = "retried.jsonl"
_FIRST_BYTES = '{"schema":'
# Room for 4,096 ranks of 2,000 steps each. A line is read in pieces, to find zeros early.
MAX_LINE_BYTES, _PIECE = 2**29, 2**24
# A record, and its line as it stands in the file. Rewriting a file keeps its lines.
Line = tuple[Result, str]


def append(file: Path, records: Iterable[Result]) -> None:
    """Returns once the records are on the disk. If that fails, none of them is left in the file."""
    _append(file, "".join(to_json(record) + "\n" for record in records).encode())


def _append(file: Path, data: bytes) -> None:
    descriptor = os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            size = file.read_bytes().rfind(b"\n") + 1
            os.ftruncate(descriptor, size)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        except OSError:
            with suppress(OSError):
                os.ftruncate(descriptor, size)
            raise
    finally:
        os.close(descriptor)


def read(path: Path) -> list[Result]:
    """The records in a results folder or file. A torn last line is left out, with a warning."""
    with gc_paused():
        return list(stream(path))


def stream(path: Path) -> Iterator[Result]:
    """As `read`, one at a time."""
    if path.is_dir() and not is_in(path):
        raise RequestError(f"Cannot read results from {path}: it has no {FILE_NAME}.")
    lines = _with_shards(path, _shards(path), True) if path.is_dir() else _read_file(path, True)
    return (record for record, _ in lines)


def is_in(folder: Path) -> bool:
    return (folder / FILE_NAME).exists() or (folder / SHARDS).is_dir()


def gather(folder: Path) -> list[Result]:
    """What a folder has so far, with the shards that are not merged yet."""
    return [record for record, _ in _with_shards(folder, _shards(folder), warn=False)]


def merge(folder: Path, shards: Sequence[Path] | None = None) -> None:
    """Moves `shards`, or all, into the main file, and leaves that fit for appending.

    The caller has made sure that nobody else writes to any of them.
    """
    shards = _shards(folder) if shards is None else shards
    _rewrite(folder / FILE_NAME, _with_shards(folder, shards, warn=False))
    for shard in shards:
        shard.unlink(missing_ok=True)


def mend(file: Path) -> None:
    """Removes a torn last line, and what an editor has done to encoding and line ends."""
    _rewrite(file, _read_if_there(file, warn=False))


def to_retry(records: Sequence[Result], statuses: Container[str]) -> set[tuple[str, int]]:
    """The keys of the records with these statuses, and of all that were timed beside them."""
    return {
        (member, record.replicate)
        for record in records
        if record.status in statuses
        for member in (record.group["members"] if record.group else [record.id])
    }


def set_aside(folder: Path, keys: Container[tuple[str, int]]) -> None:
    """Moves these records to their own file, so that their cases are missing."""
    lines = list(_read_if_there(folder / FILE_NAME, warn=False))
    if old := [line for line in lines if line[0].key in keys]:
        _append(folder / RETRIED, _plain_text(old).encode())
        _rewrite(folder / FILE_NAME, [line for line in lines if line[0].key not in keys])


def _plain_text(lines: Iterable[Line]) -> str:
    return "".join(to_json(json.loads(text)) + "\n" for _, text in lines)


def _rewrite(file: Path, lines: Iterable[Line]) -> None:
    text, present = _plain_text(lines), file.read_bytes() if file.exists() else b""
    if not present.startswith(text.encode()):
        save(file, text)
    elif len(present) > len(text):
        # This works on a full disk too.
        os.truncate(file, len(text))


def _shards(folder: Path) -> list[Path]:
    return sorted((folder / SHARDS).glob("*.jsonl"))


def _with_shards(folder: Path, shards: Sequence[Path], warn: bool) -> Iterator[Line]:
    """A launch that is there twice counts once, however its line is written."""
    # Shards first: one that is merged meanwhile is then found in the main file.
    late = {line[0].key: line for shard in shards for line in _read_if_there(shard, warn)}
    seen = set[tuple[object, ...]]()
    for record, text in _read_if_there(folder / FILE_NAME, warn):
        if (launch := _launch(record)) not in seen:
            seen.add(launch)
            late.pop(record.key, None)
            yield record, text
    yield from late.values()


def _launch(record: Result) -> tuple[object, ...]:
    """Two launches can start within a second. A copy through pandas has its times rounded."""
    summary = record.summary
    times = (f"{ms or 0:.6g}" for ms in (summary.step_ms_mean, summary.compute_ms))
    return *record.key, record.started_at, record.status, record.environment["host"], *times


def _read_if_there(file: Path, warn: bool) -> Iterator[Line]:
    try:
        yield from _read_file(file, warn)
    except RequestError:
        if file.exists():
            raise


def _read_file(file: Path, warn: bool) -> Iterator[Line]:
    name, decoder = str(file), LineDecoder()
    try:
        with file.open("rb") as raw:
            reader = io.TextIOWrapper(raw, json.detect_encoding(raw.peek()), errors="replace")
            # By default each record would be a system call or two.
            reader._CHUNK_SIZE = 2**17  # type: ignore[attr-defined]
            lines = _numbered_lines(reader, name)
            for number, line in lines:
                # Files that were joined with `cat` each bring their byte order mark.
                if (text := line.removeprefix("\ufeff")).isspace() or not text:
                    continue
                try:
                    yield decoder.decode(text, place := f"{name}, line {number},"), text
                except RequestError:
                    raise
                except (ValueError, RecursionError) as error:
                    if not _is_torn(line) or any(rest.strip() for _, rest in lines):
                        raise RequestError(f"{place} is not JSON: {error}.") from None
                    if warn:
                        warnings.warn(f"{name} ends in a torn line, left out here.", stacklevel=4)
    except OSError as error:
        raise RequestError(f"Cannot read results from {file}: {error.strerror}.") from None


def _numbered_lines(reader: io.TextIOWrapper, name: str) -> Iterator[tuple[int, str]]:
    for number, first in enumerate(iter(lambda: reader.readline(_PIECE), ""), start=1):
        pieces = [first]
        while len(pieces[-1]) == _PIECE and not pieces[-1].endswith("\n"):
            if "\0" in pieces[-1]:
                raise RequestError(f"{name}, line {number}, is not a result: it holds zero bytes.")
            if len(pieces) * _PIECE >= MAX_LINE_BYTES:
                limit = f"the limit of {MAX_LINE_BYTES >> 20} MiB"
                raise RequestError(f"{name}, line {number}, is longer than {limit} for a record.")
            pieces.append(reader.readline(_PIECE))
        yield number, "".join(pieces)


def _is_torn(line: str) -> bool:
    """Whether it is the start of a record. After a power cut, a file can also end in zeros."""
    whole = line.endswith("\n") and line.rstrip().endswith(("}", "},"))
    return not whole and _FIRST_BYTES.startswith(line.strip()[:10].split("\0")[0])


class Recorder:
    """Appends each case once. What cannot be written is kept, and tried again with the next.

    So are records that vanish from the folder. `restore` is given all records before each write,
    and raises OSError if the folder must not be written to.
    """

    def __init__(
        self,
        file: Path,
        earlier: Sequence[Result] = (),
        restore: Callable[[Collection[Result]], object] = len,
    ) -> None:
        self.write_error: str | None = None
        self.unwritten: list[Result] = []
        # Whether records that were on the disk had to be written again.
        self.rewritten = False
        self._file, self._restore = file, restore
        self._stamp: object = _stamp(file)
        self._records = {record.key: record for record in earlier}

    @property
    def records(self) -> list[Result]:
        return list(self._records.values())

    def find(self, case_id: str, replicate: int) -> Result | None:
        return self._records.get((case_id, replicate))

    def add(self, results: Iterable[Result]) -> None:
        for result in results:
            if result.key not in self._records:
                self.unwritten.append(result)
                self._records[result.key] = as_stored(result)

    def flush(self) -> None:
        try:
            self._restore(self._records.values())
            if _stamp(self._file) != self._stamp:
                self._find_lost()
        except (OSError, RequestError) as error:
            self._stamp = ()
            self._fail(self.records, error)
            return
        # Taken off the list first: an interrupt may lose a record, but must not double one.
        records, self.unwritten = self.unwritten, []
        try:
            if records:
                append(self._file, records)
            self.write_error, self._stamp = None, _stamp(self._file)
        except OSError as error:
            self._fail(records, error)

    def _find_lost(self) -> None:
        """Something else has changed the file."""
        folder = self._file.parent
        there = {own.key for own in gather(folder.parent if folder.name == SHARDS else folder)}
        lost = [record for record in self.records if record.key not in there]
        self.rewritten |= len(lost) > len(self.unwritten)
        self.unwritten = lost

    def _fail(self, records: list[Result], error: Exception) -> None:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        self.unwritten = records
        self.write_error = f"Cannot write {self._file}: {cause}."


def _stamp(file: Path) -> tuple[int, ...] | None:
    """Changes when the file is removed, replaced or cut."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size
