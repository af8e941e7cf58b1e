"""Reads text files as editors and shells really save them."""

import codecs
from collections.abc import Iterator
from pathlib import Path

_UTF16 = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, with plain line ends and no BOM."""
    return decoded(path.read_bytes())


def read_lines(path: Path) -> Iterator[bytes]:
    """The lines of such a file, each for `decoded`. A plain one is never in memory whole."""
    with path.open("rb", buffering=2**20) as file:
        start = file.peek()  # type: ignore[attr-defined]
        if start.startswith(_UTF16) or b"\r" in start.partition(b"\n")[0].rstrip():
            yield from decoded(file.read()).encode().split(b"\n")
        else:
            yield from file


def decoded(raw: bytes) -> str:
    if raw.startswith(_UTF16):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
