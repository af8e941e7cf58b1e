"""results.jsonl: one line for each finished case."""

import codecs
import json
import os
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from ..errors import RequestError
from .files import save
from .result import SCHEMA, Status
from .text import decoded, read_lines

FILE_NAME = "results.jsonl"
# Jobs that run at the same time each have a file here: appends to one file are not safe on NFS.
SHARDS = "shards"
RETRIED = "retried.jsonl"
_FIRST_BYTES = '{"schema":'

Record = dict[str, Any]
# Takes a line and the words for its place. Raises ValueError if the line is not JSON.
Parse = Callable[[bytes, str], Record]


def parse_line(line: bytes, place: str) -> Record:
    record = json.loads(decoded(line))
    _check(record, place)
    return record


def key_of(record: Mapping[str, Any]) -> tuple[str, int]:
    return record["id"], record["replicate"]


def append(file: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Returns once the records are on the disk. If that fails, none of them is left in the file."""
    data = _lines(records).encode()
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


def read(path: Path) -> list[Record]:
    """The records in a results folder or file. A torn last line is left out, with a warning."""
    return list(stream(path, parse_line))


def stream(path: Path, parse: Parse) -> Iterator[Record]:
    """As `read`, one at a time."""
    if not path.is_dir():
        return (record for record, _ in _read_file(path, True, parse))
    if not is_in(path):
        raise RequestError(f"Cannot read results from {path}: it has no {FILE_NAME}.")
    return _with_shards(path, _shards(path), True, parse)


def is_in(folder: Path) -> bool:
    return (folder / FILE_NAME).exists() or (folder / SHARDS).is_dir()


def gather(folder: Path) -> list[Record]:
    """What a folder has so far, with the shards that are not merged yet."""
    return list(_with_shards(folder, _shards(folder), warn=False))


def merge(folder: Path, shards: Sequence[Path] | None = None) -> None:
    """Moves `shards`, or all, into the main file, and leaves that fit for appending.

    The caller has made sure that nobody else writes to any of them.
    """
    shards = _shards(folder) if shards is None else shards
    _rewrite(folder / FILE_NAME, list(_with_shards(folder, shards, warn=False)))
    for shard in shards:
        shard.unlink(missing_ok=True)


def mend(file: Path) -> None:
    """Removes a torn last line, and what an editor has done to encoding and line ends."""
    _rewrite(file, _records(file))


def to_retry(records: Sequence[Record], statuses: Container[str]) -> set[tuple[str, int]]:
    """The keys of the records with these statuses, and of all that were timed beside them."""
    return {
        (member, record["replicate"])
        for record in records
        if record["status"] in statuses
        for member in (record.get("group") or {"members": [record["id"]]})["members"]
    }


def set_aside(folder: Path, keys: Container[tuple[str, int]]) -> None:
    """Moves these records to their own file, so that their cases are missing."""
    records = _records(folder / FILE_NAME)
    if old := [record for record in records if key_of(record) in keys]:
        append(folder / RETRIED, old)
        _rewrite(folder / FILE_NAME, [record for record in records if key_of(record) not in keys])


def _lines(records: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)


def _rewrite(file: Path, records: Sequence[Record]) -> None:
    present, text = file.read_bytes() if file.exists() else b"", _lines(records)
    if not present.startswith(text.encode()):
        save(file, text)
    elif len(present) > len(text):
        # This works on a full disk too.
        os.truncate(file, len(text))


def _shards(folder: Path) -> list[Path]:
    return sorted((folder / SHARDS).glob("*.jsonl"))


def _with_shards(
    folder: Path, shards: Sequence[Path], warn: bool, parse: Parse = parse_line
) -> Iterator[Record]:
    """A line that is there twice is one launch."""
    # Shards first: one that is merged meanwhile is then found in the main file.
    late = {key_of(r): r for shard in shards for r, _ in _read_if_there(shard, warn, parse)}
    firsts: dict[tuple[str, int], int] = {}
    for record, line in _read_if_there(folder / FILE_NAME, warn, parse):
        key, mark = key_of(record), hash(line.strip().removeprefix(codecs.BOM_UTF8))
        if firsts.get(key) != mark:
            firsts.setdefault(key, mark)
            yield record
    yield from (record for key, record in late.items() if key not in firsts)


def _records(file: Path) -> list[Record]:
    return [record for record, _ in _read_if_there(file, False, parse_line)]


def _read_if_there(file: Path, warn: bool, parse: Parse) -> Iterator[tuple[Record, bytes]]:
    try:
        yield from _read_file(file, warn, parse)
    except RequestError:
        if file.exists():
            raise


def _read_file(file: Path, warn: bool, parse: Parse) -> Iterator[tuple[Record, bytes]]:
    name = str(file)
    try:
        lines = read_lines(file)
        for number, line in enumerate(lines, start=1):
            try:
                yield parse(line, f"{name}, line {number},"), line
            except RequestError:
                raise
            except (ValueError, RecursionError) as error:
                if not (text := decoded(line).strip()):
                    continue
                # After a power cut, a file can end in zeros.
                torn = _FIRST_BYTES.startswith(text[:10].split("\0")[0])
                whole = line.endswith(b"\n") and text.endswith(("}", "},"))
                if whole or not torn or any(rest.strip() for rest in lines):
                    raise RequestError(f"{file}, line {number}, is not JSON: {error}.") from None
                if warn:
                    warnings.warn(f"{file} ends in a torn line, which was left out.", stacklevel=4)
    except OSError as error:
        raise RequestError(f"Cannot read results from {file}: {error.strerror}.") from None


def _check(record: Any, place: str) -> None:
    if not isinstance(record, dict) or not isinstance(record.get("schema"), int):
        raise RequestError(f"{place} is not a result: it has no `schema` number.")
    if record["schema"] > SCHEMA:
        raise RequestError(
            f"{place} has format {record['schema']}, and this release reads up to {SCHEMA}. "
            "Upgrade orchestrator."
        )
    kinds = {
        "case": dict,
        "summary": dict,
        "ranks": list,
        "status": str,
        "id": str,
        "replicate": int,
    }
    for name, kind in kinds.items():
        if not isinstance(record.get(name), kind):
            raise RequestError(f"{place} is not a whole result: `{name}` is missing or damaged.")
    if record["status"] not in get_args(Status):
        raise RequestError(f"{place} has the unknown status {record['status']!r}.")
