"""Strict JSON, text as editors save it, atomic writes and file locks."""

import errno
import fcntl
import io
import json
import math
import os
import time
import uuid
from collections import UserList
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

T = TypeVar("T")


def to_json(value: Any, indent: int | None = None) -> str:
    """`value` as strict JSON: records become objects, NaN and infinity become null."""
    return json.dumps(to_plain(value), allow_nan=False, indent=indent)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Replaces `path` in one step."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(to_json(value, indent) + "\n", encoding="utf-8")
    partial.replace(path)


def save(path: Path, text: str | bytes, exclusive: bool = False) -> None:
    """Puts a whole file on the disk, or none. With `exclusive` it may raise FileExistsError."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(text.encode(errors="surrogateescape") if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            try:
                return os.link(partial, path)
            except OSError:
                # Unless the name is taken, this is a file system without hard links.
                if path.exists():
                    raise FileExistsError(errno.EEXIST, "File exists", str(path)) from None
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path, shape: type[T]) -> T | None:
    """What `write_json` put at `path`, or None if it has not done so yet."""
    try:
        return from_json(path.read_bytes(), shape)
    except FileNotFoundError:
        return None


def from_json(text: str | bytes, shape: type[T]) -> T:
    # msgspec's own decoder refuses the escapes of a file name that is not UTF-8.
    return msgspec.convert(json.loads(text), shape)


def to_plain(value: Any) -> Any:
    """What `value` would be after a trip through `to_json`."""
    if value is None or type(value) in (str, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # Samples come by the million from a large job.
        if set(map(type, value)) == {float} and math.isfinite(sum(value)):
            return list(value)
        return [to_plain(item) for item in value]
    if isinstance(value, Struct):
        tag = value.__struct_config__.tag
        return to_plain(({"type": tag} if tag else {}) | structs.asdict(value))
    if is_dataclass(value) and not isinstance(value, type):
        return to_plain(vars(value))
    return to_plain(list(value)) if isinstance(value, UserList) else value


def read_text(path: Path) -> str:
    """A UTF-8, UTF-16 or Windows-1252 file, with plain line ends and without a byte order mark."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    return io.StringIO(text, newline=None).read()


# Lustre without `flock`, and NFS without a lock manager.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: Path, *, shared: bool = False, wait_s: float = 0.0) -> Iterator[bool]:
    """Gives False on a file system without locks. Raises BlockingIOError if another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield _take(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, wait_s)
    finally:
        os.close(descriptor)


def _take(descriptor: int, kind: int, wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return False
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            if time.monotonic() >= deadline:
                raise BlockingIOError(errno.EAGAIN, "another process holds its lock") from None
        time.sleep(0.05)
