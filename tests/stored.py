"""Results for tests that measure nothing: real records with chosen metrics, and their commands."""

import json
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import msgspec

from orchestrator.cli import main
from orchestrator.cli.run import result_lines
from orchestrator.results.case import Case
from orchestrator.results.decode import LineDecoder
from orchestrator.results.files import to_plain
from orchestrator.results.records import Outcome

from .cases import machine, plan

RECORDS = Path(__file__).with_name("records")
# Written by releases with format 1. They must never be edited.
CPU_RUN, GPU_RUN = RECORDS / "format1", RECORDS / "format1-h100.jsonl"
HOSTILE = '</script><script>alert(1)</script><img src="x" onerror="alert(2)"> `a|b` %{x} @me'


def lines_of(path):
    file = path / "results.jsonl" if path.is_dir() else path
    return list(map(json.loads, file.read_text().splitlines()))


_MODEL, _OPERATOR = (lines_of(GPU_RUN)[line] for line in (0, 4))
_MODEL["case"] |= {"executor": "eager", "executor_args": {}}
_MODEL["summary"] |= {"compile_s": None, "compile_cache": None}


def launches(times_ms, operator=False, summary=(), environment=(), record=(), **case):
    """A record for each time. A list in `summary` has a value for each of them."""
    found = []
    for replicate, ms in enumerate(times_ms):
        own = deepcopy(_OPERATOR if operator else _MODEL)
        own["case"] |= case
        own["environment"] |= environment
        own["summary"] |= {"step_ms_median" if operator else "step_ms_mean": ms}
        if operator:
            own["summary"] |= {"step_ms_median_low": ms, "step_ms_median_high": ms}
        else:
            own["summary"] |= {"tokens_per_s": own["case"]["global_batch_size"] * 1024e3 / ms}
        for key, value in dict(summary).items():
            own["summary"][key] = value[replicate] if isinstance(value, list) else value
        own |= {"id": msgspec.convert(own["case"], Case).id, "replicate": replicate, **dict(record)}
        found.append(own)
    return found


def failing(status="oom", reason="It ran out.", **case):
    return launches([1.0], record={"status": status, "reason": reason}, **case)


def planned(words, times_ms=(100,), summary=(), **more):
    """As `launches`, for the case that these arguments plan on a node with eight GPUs."""
    case = to_plain(plan(words, machine(gpus=8)).case)
    record = {"arguments": words.split(), "emulated": bool(case["emulation"])}
    record |= more.pop("record", {})
    return launches(times_ms, summary=summary, record=record, **case | more)


def emulated(words, step_ms=None, compute_ms=100.0, summary=()):
    """One launch of llama3-8b under FSDP, which has a forecast if `step_ms` is given."""
    words = f"model=llama3-8b strategy=fsdp emulate=true batch_size=1 seq_len=1024 {words}"
    parts = {"forward_ms": 0.3, "backward_ms": 0.6, "optimizer_ms": 0.1, "compute_ms": 1}
    (record,) = planned(words, summary={key: compute_ms * own for key, own in parts.items()})
    rates = ("tokens_per_s", "tokens_per_s_per_device", "samples_per_s", "mfu", "tflops_per_s")
    record["summary"] |= dict.fromkeys(("step_ms_mean", *rates))
    if step_ms:
        tokens = record["case"]["global_batch_size"] * 1024e3
        record["summary"] |= {
            "forecast_step_ms": step_ms, "forecast_step_ms_low": compute_ms,
            "forecast_step_ms_high": 2 * step_ms, "forecast_tokens_per_s": tokens / step_ms,
            "forecast_tokens_per_s_low": tokens / step_ms / 2,
            "forecast_tokens_per_s_high": tokens / compute_ms,
            "forecast_lost_ms": {"all_gather of 8 ranks on 1 node": step_ms - compute_ms},
        }  # fmt: skip
    record["summary"] |= summary
    return [record]


def around(ms):
    return [ms * factor for factor in (1.001, 0.999, 1.0, 1.002, 0.998)]


def save(folder, *cases):
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(record) + "\n" for case in cases for record in case)
    (folder / "results.jsonl").write_text("".join(lines))
    return folder


def decoded(records):
    """As they are read from a results file."""
    decoder = LineDecoder()
    return [decoder.decode(json.dumps(record), "a test's record,") for record in records]


def printed(records, columns=None):
    """The tables that a run with these records ends with."""
    return "\n".join(result_lines(Outcome(folder="run", records=decoded(records), columns=columns)))


def with_warnings(record, *notices):
    codes = [{"code": notice.code, "fields": notice.fields} for notice in notices]
    return record | {"warnings": [notice.text for notice in notices], "warning_codes": codes}


def codes_of(record):
    return [own["code"] for own in record["warning_codes"]]


class Said(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        """Whatever the line breaks."""
        return " ".join(self.out.split())


def command(capsys, *words):
    """The command line, in this process."""
    status = main.main(list(map(str, words)))
    return Said(status, *capsys.readouterr())
