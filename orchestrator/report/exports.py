"""Results as files for spreadsheets, notebooks, pull requests and dashboards."""

import io
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from ..benchmarks.cases import Cases
from ..benchmarks.columns import headline_columns, metric_columns
from ..benchmarks.labels import full_name, labels
from ..benchmarks.registry import cases_of
from ..display import markdown
from ..display.text import abridged, joined, one_line, plural
from ..results.frames import TABLES
from ..results.records import Result

# These have a row for each case, with its launches taken together.
OF_WHOLE_CASES = ("markdown", "github")
_MOST_ABSENT = 20
# A spreadsheet takes a cell that starts so for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
# github-action-benchmark puts a name, as it is, between backticks in a Markdown table.
_IN_CODE = str.maketrans("`|", "'/")


def export(records: Sequence[Result], form: str, table: str) -> bytes:
    """For all formats but Markdown, which also needs the run's plan."""
    if form == "github":
        return _github(cases_of(records)).encode()
    return {"csv": _csv, "parquet": _parquet, "json": _json}[form](TABLES[table](records))


def _csv(frame: pd.DataFrame) -> bytes:
    """Excel reads UTF-8 only after a byte order mark. Plain ASCII needs none."""
    flat = _flat(frame, _as_text).rename(columns=_as_text)
    text = flat.to_csv(index=False, lineterminator="\r\n")
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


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
    return f"'{text}" if risky else text


def _flat(frame: pd.DataFrame, guard: Callable[[str], str]) -> pd.DataFrame:
    """With what is nested as JSON text. A case's ranks have tables of their own."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return guard(value)
        return json.dumps(value) if isinstance(value, list | dict) else value

    frame = frame.drop(columns="ranks", errors="ignore")
    texts = frame.select_dtypes(exclude=["number", "bool"]).columns
    return frame.assign(**{name: frame[name].astype(object).map(cell) for name in texts})


def as_markdown(cases: Cases) -> str:
    columns, rows, remarks = [*headline_columns(cases), *metric_columns(cases)], [], []
    for index, (name, case) in enumerate(zip(labels(cases), cases, strict=True)):
        cells = (markdown.text(column.text(index)) for column in columns)
        rows.append([joined(markdown.code(name), *case.marks), case.status_text, *cells])
        for text in filter(None, [case.first.reason, *case.warnings]):
            remarks.append(f"- {markdown.code(name)}: {markdown.text(text)}")
    titles = [column.title for column in columns]
    devices = ", ".join(map(markdown.code, dict.fromkeys(case.device for case in cases)))
    grid = markdown.table(["Case", "Status", *titles], rows, right=titles)
    title = f"{plural(len(cases), 'case')} on {devices}."
    if lacking := cases[0].unfinished:
        title += f" **INCOMPLETE.** {lacking.text}"
        if lacking.absent:
            names = [*map(markdown.code, lacking.absent)]
            remarks.insert(0, f"- Without a result: {abridged(names, _MOST_ABSENT, ', ')}")
    return joined(title, grid, "\n".join(remarks), by="\n\n") + "\n"


def _github(cases: Cases) -> str:
    """For github-action-benchmark's customSmallerIsBetter. It follows a case by name and unit."""
    names = [one_line(full_name(case)).translate(_IN_CODE) for case in cases]
    counts, benches = Counter(names), list[Mapping[str, Any]]()
    for name, case in zip(names, cases, strict=True):
        name = joined(name, counts[name] > 1 and case.id, *case.marks)
        extra, share = joined(case.device, case.command, by="\n"), case.interval
        if case.times:
            bench = {"name": f"{name}: {case.kind.time_name}", "unit": "ms", "value": case.time}
            spread = {} if share is None else {"range": f"± {share * case.time:.3g}"}
            benches.append(bench | {"extra": extra} | spread)
        if case.memory is not None:
            bench = {"name": f"{name}: memory", "unit": "MiB", "value": case.memory / 2**20}
            benches.append(bench | {"extra": extra})
    return json.dumps(benches, indent=2) + "\n"
