"""Strict JSON, and files that a reader never sees half written."""

import errno
import json
import math
import os
import uuid
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """`value` as strict JSON: dataclasses become objects, NaN and infinity become null."""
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


def read_json(path: Path) -> Any:
    """What `write_json` put at `path`, or None if it has not done so yet."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None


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
    if is_dataclass(value) and not isinstance(value, type):
        return to_plain(vars(value))
    return value
