"""results.jsonl: one line for each finished case."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from ..errors import RequestError
from .result import SCHEMA, Status
from .text import read_text

FILE_NAME = "results.jsonl"


def append(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Returns once the records are on the disk."""
    with (folder / FILE_NAME).open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record, allow_nan=False) + "\n" for record in records))
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[dict[str, Any]]:
    """The records in a results folder or file. A torn last line is left out, with a warning."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        lines = read_text(file).split("\n")
    except OSError as error:
        raise RequestError(f"Cannot read results from {file}: {error.strerror}.") from None
    records = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            if number == len(lines) and line.startswith('{"'):
                warnings.warn(f"{file} ends in a torn line, which was left out.", stacklevel=3)
                break
            raise RequestError(f"{file}, line {number}, is not JSON: {error}.") from None
        _check(record, f"{file}, line {number},")
        records.append(record)
    return records


def _check(record: Any, place: str) -> None:
    if not isinstance(record, dict) or not isinstance(record.get("schema"), int):
        raise RequestError(f"{place} is not a result: it has no `schema` number.")
    if record["schema"] > SCHEMA:
        raise RequestError(
            f"{place} has format {record['schema']}, and this release reads up to {SCHEMA}. "
            "Upgrade orchestrator."
        )
    for name, kind in (("case", dict), ("summary", dict), ("ranks", list), ("status", str)):
        if not isinstance(record.get(name), kind):
            raise RequestError(f"{place} is not a whole result: `{name}` is missing or damaged.")
    if record["status"] not in get_args(Status):
        raise RequestError(f"{place} has the unknown status {record['status']!r}.")
