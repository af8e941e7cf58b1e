"""The journal under a full disk, torn lines and writers at the same time."""

import errno
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.results import files, journal
from orchestrator.results.files import to_json
from orchestrator.results.journal import Recorder

from ..product import ROOT
from ..stored import RECORDS, decoded, lines_of

FAILED = lines_of(RECORDS / "format1.jsonl")[1]


def record(name, status="ok", **fields):
    (result,) = decoded([FAILED | {"id": name, "status": status, **fields}])
    return result


def line(name):
    return to_json(record(name)) + "\n"


LINE_BYTES = len(line("a"))


def names(folder):
    return [own["id"] for own in lines_of(folder)]


@contextmanager
def room_for(size):
    """The kernel then writes up to that size and refuses the rest, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_tears_nothing_and_the_records_follow_when_there_is_room(tmp_path):
    recorder = Recorder(tmp_path / "results.jsonl")
    with room_for(LINE_BYTES * 3 // 2):
        for name in "abcb":
            recorder.add([record(name)])
            recorder.flush()
    assert names(tmp_path) == ["a"] and "Cannot write" in recorder.write_error
    recorder.flush()
    assert names(tmp_path) == ["a", "b", "c"] and not (recorder.write_error or recorder.unwritten)


# The ends of a line are where a cut is hard to tell.
NEAR_AN_END = st.sampled_from([max(0, n * LINE_BYTES + d) for n in range(4) for d in range(-3, 12)])


@given(st.integers(0, 3 * LINE_BYTES) | NEAR_AN_END, st.sampled_from([b"", b"\0" * 9]))
def test_a_file_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, size, padding):
    folder = tmp_path_factory.mktemp("run")
    lines = [line(name).encode() for name in "abc"]
    kept = b"".join(lines)[:size]
    (folder / "results.jsonl").write_bytes(kept + padding)
    journal.merge(folder)
    journal.append(folder / "results.jsonl", [record("z")])
    whole = (size + (not padding)) // len(lines[0])
    assert names(folder) == [*"abc"[:whole], "z"]


def test_a_journal_that_an_editor_saved_can_be_appended_to(tmp_path):
    (tmp_path / "results.jsonl").write_text(to_json(record("a")) + "\r\n\r\n", "utf-16")
    journal.merge(tmp_path)
    journal.append(tmp_path / "results.jsonl", [record("b")])
    assert names(tmp_path) == ["a", "b"]


def test_a_retry_takes_the_whole_group_and_a_doubled_line_counts_once(tmp_path):
    group = {"group": {"id": "g", "members": ["a", "b"]}}
    records = [record("a", "crashed", **group), record("b", "skipped", **group), record("c")]
    journal.append(tmp_path / "results.jsonl", [*records, record("c")])
    assert journal.read(tmp_path) == records
    journal.merge(tmp_path)
    journal.set_aside(tmp_path, journal.to_retry(records, ["crashed"]))
    assert names(tmp_path) == ["c"] and journal.read(tmp_path / "retried.jsonl") == records[:2]


def test_a_merge_that_was_cut_short_doubles_nothing(tmp_path):
    (tmp_path / "shards").mkdir()
    journal.append(tmp_path / "results.jsonl", [record("a")])
    journal.append(tmp_path / "shards/0.jsonl", [record("a"), record("b")])
    assert [each.id for each in journal.read(tmp_path)] == ["a", "b"]
    journal.merge(tmp_path)
    assert names(tmp_path) == ["a", "b"] and not list(tmp_path.glob("shards/*"))


JOB = """
import sys
from pathlib import Path
from orchestrator.results import journal
from orchestrator.results.decode import LineDecoder
from orchestrator.runner.run import RunPart, held
path, number, record = Path(sys.argv[1]), int(sys.argv[2]), LineDecoder().decode(sys.argv[3], "")
for turn in range(10):
    with held(path, RunPart(number, 4), 60, print):
        journal.append(RunPart(number, 4).journal(path), [record.replace(id=f"{number}.{turn}")])
"""


def test_jobs_that_end_together_lose_nothing(tmp_path):
    command = [sys.executable, "-c", JOB, str(tmp_path)]
    jobs = [subprocess.Popen([*command, str(n), line("")], cwd=ROOT) for n in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    assert sorted(names(tmp_path)) == [f"{n}.{turn}" for n in range(4) for turn in range(10)]


def test_a_lock_keeps_others_out_and_a_file_system_without_locks_says_so(tmp_path, monkeypatch):
    with files.locked(tmp_path / "lock", shared=True), pytest.raises(BlockingIOError):
        files.locked(tmp_path / "lock").__enter__()

    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with files.locked(tmp_path / "lock") as safe:
        assert safe is False
