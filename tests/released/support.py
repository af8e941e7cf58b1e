"""The command line, the stored data, and what it takes for an output to be as released."""

import gc
import io
import json
import math
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pandas as pd

ROOT = Path(__file__).parents[2]
DATA = Path(__file__).with_name("data")
RUNS = {
    **{name: DATA / "runs" / name for name in ("sweep", "largest", "best", "inspected", "paired")},
    **{
        name: ROOT / "tests" / "records" / name
        for name in ("format1", "format1.jsonl", "format1-h100.jsonl")
    },
}
RESULTS = {name: path for name, path in RUNS.items() if name != "paired"}
RESULTS |= {f"paired-{side}": RUNS["paired"] / side for side in ("base", "new")}

# In released data, these stand for what is written for people: a text, and a list of texts that
# has at least one or may be empty.
TEXT, SOME_TEXTS, ANY_TEXTS = "<text>", "<some texts>", "<any texts>"


class Said(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.splitlines()

    @property
    def json(self):
        assert self.out, self.err
        return strict_json(self.out)


def command(line):
    """`python -m orchestrator LINE` in this process, which is left as it was."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)}
    thresholds, status = gc.get_threshold(), 0
    finders = [finder for finder in sys.meta_path if "pytest" not in type(finder).__module__]
    try:
        with (
            mock.patch.object(sys, "argv", ["orchestrator", *shlex.split(line)]),
            # Where the package is installed, pytest's importer takes it, and runpy cannot use that.
            mock.patch.object(sys, "meta_path", finders),
            redirect_stdout(streams[0]),
            redirect_stderr(streams[1]),
        ):
            runpy.run_module("orchestrator", run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    finally:
        gc.set_threshold(*thresholds)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Said(status, *(stream.buffer.getvalue().decode() for stream in streams))


def python(line, path=(), **variables):
    """`python LINE` in a process of its own, which finds this checkout and the folders `path`."""
    folders = filter(None, [ROOT, *path, os.getenv("PYTHONPATH")])
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables
    environ.pop("TRITON_INTERPRET", None)
    words = [sys.executable, *shlex.split(line)]
    done = subprocess.run(words, env=environ, capture_output=True, text=True, timeout=400)
    return Said(done.returncode, done.stdout, done.stderr)


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not strict JSON")

    return json.loads(text, parse_constant=refuse)


def read_json(path):
    return strict_json(Path(path).read_text())


@cache
def released(name):
    return read_json(DATA / f"{name}.json")


def records_of(path):
    file = Path(path, "results.jsonl") if Path(path).is_dir() else Path(path)
    return list(map(strict_json, file.read_text().splitlines()))


def save(folder, records):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "results.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))


def copy_files(folder="."):
    """The user's files that the stored runs and the released commands name."""
    shutil.copytree(DATA / "files", folder, dirs_exist_ok=True)


def copy_run(name, target=None):
    """A copy of a stored run, as if it had been started in the working directory."""
    target = Path(target or name)
    if RUNS[name].is_file():
        return shutil.copyfile(RUNS[name], target)
    shutil.copytree(RUNS[name], target)
    for file in target.rglob("request.json"):
        file.write_text(json.dumps(read_json(file) | {"home": str(Path.cwd())}))
    return target


def changed(record, time=1.0, memory=1.0, compile=1.0, loss=1.0):
    """The record, with these figures so many times as large."""
    record = deepcopy(record)
    rates = ("tokens_per_s", "tokens_per_s_per_device", "samples_per_s")
    factors = {"compile_s": compile, "final_loss": loss} | dict.fromkeys(rates, 1 / time)
    sizes = ("peak_allocated_bytes", "peak_resident_bytes", "extra_device_bytes")
    for fields in (record["summary"], *record["ranks"]):
        for key, value in fields.items():
            if key == "step_ms":
                fields[key] = [ms * time for ms in value]
            elif value and key in sizes:
                fields[key] = round(value * memory)
            elif value and (key in factors or key.startswith("step_ms_")):
                fields[key] = value * factors.get(key, time)
    return record


def launches(record, count=5, noise=0.001, time=1.0, **factors):
    """Replicates of `changed(record)`, whose times differ by about `noise`."""
    return [
        changed(record, time * (1 + noise * offset), **factors) | {"replicate": replicate}
        for replicate, offset in enumerate((0, 1, -1, 2, -2)[:count])
    ]


def departures(old, new, place=""):
    """Where `new` is not as released. A mapping may have more keys, and in any order."""
    if old == TEXT:
        same = isinstance(new, str) and bool(new)
    elif old in (SOME_TEXTS, ANY_TEXTS):
        same = isinstance(new, list) and all(isinstance(text, str) for text in new)
        same = same and (bool(new) or old == ANY_TEXTS)
    elif type(old) is not type(new):
        same = False
    elif isinstance(old, dict):
        lost = [f"{place}/{key} is gone" for key in old if key not in new]
        kept = (key for key in old if key in new)
        return lost + [d for key in kept for d in departures(old[key], new[key], f"{place}/{key}")]
    elif isinstance(old, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [d for index, pair in pairs for d in departures(*pair, f"{place}/{index}")]
    elif isinstance(old, float):
        same = math.isclose(old, new, rel_tol=1e-6)
    else:
        same = old == new
    return [] if same else [f"{place} was {old!r}, and is {new!r}"]


def assert_as_released(old, new):
    found = departures(old, new)
    assert not found, "\n".join(found)


def assert_columns(frame, columns):
    """`columns` has the names for each dtype. Texts have the dtype that this pandas gives them."""
    texts = str(pd.Series(["text"]).dtype)
    old = {
        name: texts if dtype == "str" else dtype
        for dtype, names in columns.items()
        for name in names.split()
    }
    assert frame.columns.is_unique
    assert_as_released(old, {name: str(dtype) for name, dtype in frame.dtypes.items()})


def cells(row):
    """A frame's row as plain values, with None for a gap. What is nested stays as it is."""

    def plain(value):
        if not pd.api.types.is_scalar(value):
            return value
        return None if pd.isna(value) else value.item() if hasattr(value, "item") else value

    return {name: plain(value) for name, value in row.items()}


def rows_of(frame):
    return list(map(cells, frame.to_dict("records")))


def tables_of(records):
    """The rows that the three frames must have for these records."""
    tables = {"cases": [], "ranks": [], "samples": []}
    for record in records:
        top = {key: value for key, value in record.items() if key not in ("case", "summary")}
        row = record["case"] | record["summary"] | top
        tables["cases"].append(row)
        names = ("id", "replicate", "status", "emulated", "shared_device", "workload")
        names += ("strategy", "executor", "variant", "phase", "world_size")
        keys = {name: row[name] for name in names if name in row}
        for rank in map(dict, record["ranks"]):
            series = {name: rank.pop(name) or [] for name in ("step_ms", "host_ms", "wait_ms")}
            tables["ranks"].append(keys | rank)
            for step in range(max(map(len, series.values()))):
                times = {k: own[step] if step < len(own) else None for k, own in series.items()}
                tables["samples"].append(keys | {"rank": rank["rank"], "step": step} | times)
    return tables


def assert_rows(expected, rows):
    """Nothing is rounded, and what is nested is plain dicts and lists. 3 may have become 3.0."""

    def check(old, new, place):
        if isinstance(old, dict):
            assert type(new) is dict and old.keys() <= new.keys(), place
            for key in old:
                check(old[key], new[key], f"{place}/{key}")
        elif isinstance(old, list):
            assert type(new) is list and len(new) == len(old), place
            for index, pair in enumerate(zip(old, new, strict=True)):
                check(*pair, f"{place}/{index}")
        else:
            assert new == old and isinstance(new, bool) == isinstance(old, bool), place

    check(expected, rows, "")
