"""Whatever happens to the results folder or the temporary one, no record is lost or invented."""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pandas as pd
import pytest

import orchestrator
from orchestrator.results import folder, journal
from orchestrator.results.journal import Recorder
from orchestrator.runner.restore import RestorableFolder

from ..product import PROBES, records_in, wait_until
from ..stored import CPU_RUN, command, launches, lines_of, save
from .test_durability import names, record

SWEEP = ("-m", *PROBES, "steps=2", "seed=range(4)")
THIRD_WAITS = {"seeds": {"2": {"rank": 0, "action": "wait", "file": "go"}}}


def in_the_third_case(product, *words, **options):
    process = product.start(*SWEEP, *words, probe=THIRD_WAITS, **options)
    log = process.out / "logs/rank0.log"
    wait_until(lambda: log.exists() and "waiting" in log.read_text())
    return process


def after_mounting(line):
    """What goes before a command, which then has a mount of its own."""
    wrapper = ["unshare", "--mount", "--map-root-user", "sh", "-c", f'{line} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("this user may not mount a file system")
    return wrapper


def test_a_folder_that_is_removed_in_mid_sweep_is_written_again(product):
    process = in_the_third_case(product)
    before = {name: (process.out / name).read_text() for name in ("request.json", "plan.json")}
    done = records_in(process.out)
    shutil.rmtree(process.out)
    (product.folder / "go").touch()
    run = product.finish(process)
    assert run.status == 1 and "Files were removed from" in run.stderr
    assert run.records[:2] == done and list(run.by_seed) == [0, 1, 2, 3]
    assert before == {name: (run.out / name).read_text() for name in before}
    assert list(orchestrator.resume(run.out)["status"]) == ["ok"] * 4


def test_a_folder_that_another_run_has_taken_is_left_to_it_and_the_records_are_printed(product):
    process = in_the_third_case(product)
    shutil.rmtree(process.out)
    shutil.copytree(CPU_RUN, process.out)
    (product.folder / "go").touch()
    run = product.finish(process)
    assert run.status == 1 and "another run has taken the folder" in run.stderr
    printed = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    assert [own["case"]["seed"] for own in printed] == [0, 1, 2, 3]
    assert lines_of(run.out) == lines_of(CPU_RUN)


@pytest.fixture(params=["results.jsonl", "shards/0.jsonl"])
def recording(tmp_path, request):
    """A recorder that has written `a` and `b`, and its file."""
    with ExitStack() as stack, folder.claim(str(tmp_path / "run"), folder.REQUEST, "ours") as path:
        file = path / request.param
        recorder = Recorder(file, (), RestorableFolder(path, file, stack).restore)
        recorder.add([record("a"), record("b")])
        recorder.flush()
        yield recorder, file


@pytest.mark.parametrize(
    "harm",
    [
        lambda file, run: file.unlink(),
        lambda file, run: file.write_text(""),
        lambda file, run: file.write_text(file.read_text()[:-50]),
        lambda file, run: run.rename(run.with_name("moved")),
        lambda file, run: shutil.rmtree(run),
    ],
    ids=["deleted", "emptied", "cut", "moved", "removed"],
)
def test_records_that_vanish_after_the_last_case_are_written_again(tmp_path, recording, harm):
    recorder, file = recording
    harm(file, tmp_path / "run")
    recorder.flush()
    assert names(file) == ["a", "b"] and recorder.rewritten and not recorder.write_error
    assert (tmp_path / "run/request.json").read_text() == "ours"


def test_a_journal_that_an_editor_has_replaced_is_no_loss(recording):
    recorder, file = recording
    file.write_text(file.read_text().replace("\n", "\n\n"))
    recorder.add([record("c")])
    recorder.flush()
    assert [own.id for own in journal.read(file)] == ["a", "b", "c"] and not recorder.rewritten


def test_records_stay_in_hand_while_the_journal_holds_something_else(recording):
    recorder, file = recording
    file.write_text("a table\nof results\n")
    recorder.flush()
    assert [own.id for own in recorder.unwritten] == ["a", "b"] and "line 1" in recorder.write_error


def test_the_same_command_run_again_in_the_folder_is_another_run(tmp_path):
    run = tmp_path / "run"
    with ExitStack() as stack, folder.claim(str(run), folder.REQUEST, "ours"):
        file = run / "results.jsonl"
        recorder = Recorder(file, (), RestorableFolder(run, file, stack).restore)
        shutil.rmtree(run)
        with folder.claim(str(run), folder.REQUEST, "ours"):
            journal.append(file, [record("a", started_at="2030-01-01T00:00:00+00:00")])
        recorder.add([record("a"), record("b")])
        recorder.flush()
    assert names(run) == ["a"] and len(recorder.unwritten) == 2


FILLS = """
import os, torch
def make():
    if torch.initial_seed() == 1 and os.getenv("FILL"):
        os.system("cat /dev/zero > $TMPDIR/ballast")
    return torch.nn.Linear(2, 2), (torch.ones(2, 2),)
"""


@pytest.mark.parametrize("axis", ["seed=0,1,2", "seed=1 env.A=1,2,3"], ids=["reused", "new"])
def test_a_full_temporary_folder_ends_the_run_and_fails_no_case(product, axis):
    (small := product.folder / "small").mkdir()
    (product.folder / "mine.py").write_text(FILLS)
    wrapper = after_mounting(f"mount -t tmpfs -o size=4m none {small}")
    words = ("-m", "+model=file", "model.path=mine.py", "steps=2", *axis.split())
    run = product.run(*words, wrapper=wrapper, TMPDIR=str(small), FILL="1")
    assert run.status == 1 and f"temporary folder {small}: No space left" in run.stderr
    kept = journal.gather(run.out)
    assert len(kept) < 3 and {own.status for own in kept} <= {"ok"}
    if "env" not in axis:
        assert [own["status"] for own in product.resume(run.out).records] == ["ok"] * 3


@pytest.mark.parametrize(
    ("damage", "field"),
    [({"summary": {"step_ms_mean": "12,5"}}, "summary.step_ms_mean"), ({"case": {}}, "case")],
)
def test_resume_names_the_line_and_field_of_a_damaged_value(tmp_path, capsys, damage, field):
    run = shutil.copytree(CPU_RUN, tmp_path / "run")
    first, second, *rest = lines_of(run)
    save(run, [first, second | damage, *rest])
    resumed, reported = command(capsys, "resume", run), command(capsys, "report", run)
    assert resumed == reported and resumed.status == 2
    assert "line 2," in resumed.err and f"`$.{field}`" in resumed.err


def test_a_record_that_is_appended_again_in_another_spelling_is_one_launch(tmp_path):
    (own,) = launches([100 / 3])
    again = own | {"summary": own["summary"] | {"step_ms_mean": 34.0}}
    lines = [
        json.dumps(own),
        json.dumps(own, separators=(",", ":")),
        json.dumps(own, sort_keys=True),
        pd.Series(own).to_json(),
        json.dumps(again),
        json.dumps(again, sort_keys=True),
    ]
    (tmp_path / "results.jsonl").write_text("\n".join(lines) + "\n")
    assert list(orchestrator.load(tmp_path)["step_ms_mean"]) == [100 / 3, 34.0]


def test_a_finished_run_is_printed_from_a_read_only_disk(product, capsys):
    run = shutil.copytree(CPU_RUN, product.folder / "run")
    wrapper = after_mounting(f"mount --bind {run} {run} && mount -o remount,bind,ro {run}")
    said = product.resume(run, wrapper=wrapper)
    assert (said.status, said.stdout) == command(capsys, "resume", run)[:2]
    more = product.resume(run, "--retry", wrapper=wrapper)
    assert more.status == 2 and "Read-only file system" in more.stderr


PEAK = """
import re, sys
from orchestrator.cli.main import main
status = main(sys.argv[1:])
print(status, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize(
    ("name", "verb", "message"),
    [
        ("results.jsonl", "report", "line 1, is not a result: it holds zero bytes"),
        ("results.jsonl", "resume", "line 1, is not a result: it holds zero bytes"),
        ("plan.json", "resume", "larger than the limit of 512 MiB"),
    ],
)
def test_gigabytes_of_zeros_are_refused_at_once(product, name, verb, message):
    run = shutil.copytree(CPU_RUN, product.folder / "run")
    with (run / name).open("wb") as file:
        file.truncate(3 * 2**30)
    began, words = time.monotonic(), [sys.executable, "-c", PEAK, verb, run]
    done = subprocess.run(words, env=product.environ(), capture_output=True, text=True)
    status, peak_kib = map(int, done.stdout.split())
    assert status == 2 and message in done.stderr
    assert peak_kib < 400 * 2**10 and time.monotonic() - began < 20


def test_a_line_is_read_whole_up_to_the_limit_and_refused_past_it(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_PIECE", 2**18)
    monkeypatch.setattr(journal, "MAX_LINE_BYTES", 2**20)
    (own,) = launches([1.0])
    room = 2**20 - len(json.dumps(own | {"reason": ""}) + "\n")
    save(tmp_path, [own | {"reason": "x" * room}], launches([2.0], seed=1))
    assert [len(one.reason or "") for one in journal.read(tmp_path)] == [room, 0]
    save(tmp_path, launches([2.0], seed=1), [own | {"reason": "x" * (room + 1)}])
    with pytest.raises(orchestrator.RequestError, match="line 2, is longer than the limit of 1 M"):
        journal.read(tmp_path)


FLOOD = """
import torch
def make():
    print("".join(f"{n:099}\\n" for n in range(300_000)), end="")
    return torch.nn.Linear(2, 2), (torch.ones(2, 2),)
"""


def test_a_flooded_log_keeps_its_start_and_its_end_and_counts_the_rest(product):
    (product.folder / "mine.py").write_text(FLOOD)
    run = product.run("+model=file", "model.path=mine.py", "steps=2")
    log = (run.out / "logs/rank0.log").read_text()
    start, left_out, end = re.split(r"\n\[(\d+) bytes left out\]\n", log[log.index("0" * 99) :])
    assert run.status == 0 and f"{299_999:099}\n" in end and 2**18 - 100 <= len(end) <= 2**18
    assert len(start) + int(left_out) + end.index(f"{299_999:099}") + 100 == 30_000_000
