"""Results as files for spreadsheets, notebooks, pull requests and dashboards."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..analysis import markdown
from ..analysis.entries import Entry, entries_of
from ..analysis.frame import TABLES
from ..analysis.naming import full_name, labels
from ..analysis.plaintext import one_line
from ..analysis.units import MISSING, plural
from ..records.journal import Record
from .columns import filled

SUFFIXES = {".csv": "csv", ".parquet": "parquet", ".json": "json", ".md": "markdown"}
# These have a row for each case, with its launches taken together.
OF_WHOLE_CASES = ("markdown", "github")
FORMATS = (*SUFFIXES.values(), "github")
# A spreadsheet takes a cell that starts so for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
# github-action-benchmark puts a name, as it is, between backticks in a Markdown table.
_IN_CODE = str.maketrans("`|", "'/")


def export(records: Sequence[Record], form: str, table: str) -> bytes:
    if form in OF_WHOLE_CASES:
        return (_markdown if form == "markdown" else _github)(entries_of(records)).encode()
    return {"csv": _csv, "parquet": _parquet, "json": _json}[form](TABLES[table](records))


def _csv(frame: pd.DataFrame) -> bytes:
    """Excel reads UTF-8 only after a byte order mark. Plain ASCII needs none."""
    flat = _flat(frame, _as_text).rename(columns=_as_text)
    text = flat.to_csv(index=False, lineterminator="\r\n")
    return codecs.BOM_UTF8 * (not text.isascii()) + text.encode()


def _parquet(frame: pd.DataFrame) -> bytes:
    file = io.BytesIO()
    _flat(frame, lambda text: text).to_parquet(file, index=False)
    return file.getvalue()


def _json(frame: pd.DataFrame) -> bytes:
    """Not by pandas, which rounds to ten decimals."""
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return ("[\n" + ",\n".join(json.dumps(row, default=list) for row in rows) + "\n]\n").encode()


def _as_text(text: str) -> str:
    risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return "'" * risky + text


def _flat(frame: pd.DataFrame, guard: Callable[[str], str]) -> pd.DataFrame:
    """With what is nested as JSON text. A case's ranks have tables of their own."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return guard(value)
        return json.dumps(value) if isinstance(value, list | dict) else value

    frame = frame.drop(columns="ranks", errors="ignore")
    texts = frame.select_dtypes(exclude=["number", "bool"]).columns
    return frame.assign(**{name: frame[name].astype(object).map(cell) for name in texts})


def _markdown(entries: Sequence[Entry]) -> str:
    names, columns = labels([entry.settings for entry in entries]), filled(entries)
    rows, remarks = [], []
    for index, (name, entry) in enumerate(zip(names, entries, strict=True)):
        figures = ((cells[index] or (0, MISSING))[1] for _, cells in columns)
        label = " ".join([markdown.code(name), *entry.marks])
        rows.append([label, entry.whole["status"], *map(markdown.text, figures)])
        for text in filter(None, [entry.whole["reason"], *entry.whole["warnings"]]):
            remarks.append(f"- {markdown.code(name)}: {markdown.text(text)}")
    titles = [column.title for column, _ in columns]
    devices = ", ".join(map(markdown.code, dict.fromkeys(entry.device for entry in entries)))
    table = markdown.table(["Case", "Status", *titles], rows, right=titles)
    parts = [f"{plural(len(entries), 'case')} on {devices}.", table, "\n".join(remarks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _github(entries: Sequence[Entry]) -> str:
    """For github-action-benchmark's customSmallerIsBetter. It follows a case by name and unit."""
    names = [one_line(full_name(e.settings, e.typed)).translate(_IN_CODE) for e in entries]
    counts, benches = Counter(names), list[Mapping[str, Any]]()
    for name, entry in zip(names, entries, strict=True):
        name = " ".join([name, *[entry.id] * (counts[name] > 1), *entry.marks])
        extra = "\n".join(filter(None, [entry.device, entry.command]))
        if (time := entry.figure("time")) is not None:
            what = "compute" if entry.kind == "emulation" else "time"
            share = entry.whole["interval"]
            bench = {"name": f"{name}: {what}", "unit": "ms", "value": time, "extra": extra}
            benches.append(bench | ({} if share is None else {"range": f"± {share * time:.3g}"}))
        if (memory := entry.figure("memory")) is not None:
            bench = {"name": f"{name}: memory", "unit": "MiB", "value": memory / 2**20}
            benches.append(bench | {"extra": extra})
    return json.dumps(benches, indent=2) + "\n"
