"""Stored results open whole."""

import json

import msgspec
import pytest
from msgspec.structs import fields

import orchestrator
from orchestrator.results.case import Case
from orchestrator.results.files import to_json
from orchestrator.results.metrics import Summary
from orchestrator.results.records import RankResult, Result

from ..product import ROOT
from ..stored import RECORDS, printed

# Written by the release that introduced format 1. It must never be edited.
FORMAT_1 = RECORDS / "format1.jsonl"


def stored():
    return [json.loads(line) for line in FORMAT_1.read_text().splitlines()]


def test_format_1_opens_whole():
    frame = orchestrator.load(FORMAT_1)
    assert list(frame["status"]) == ["ok", "error"]
    for (_, row), record in zip(frame.iterrows(), stored(), strict=True):
        assert msgspec.convert(record["case"], Case).id == record["id"]
        for found, rank in zip(row["ranks"], record.pop("ranks"), strict=True):
            assert {name: found[name] for name in rank} == rank
        flat = record.pop("case") | record.pop("summary") | record
        for name, value in flat.items():
            assert row.isna()[name] if value is None else row[name] == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_that_an_editor_has_saved(tmp_path, encoding):
    text = FORMAT_1.read_text().replace("\n", "\r\n\r\n").rstrip()
    (tmp_path / "results.jsonl").write_bytes(text.encode(encoding))
    assert list(orchestrator.load(tmp_path)["id"]) == [record["id"] for record in stored()]


def test_a_torn_last_line_loses_only_itself(tmp_path):
    (tmp_path / "results.jsonl").write_text(FORMAT_1.read_text()[:-40])
    with pytest.warns(UserWarning, match="torn line"):
        assert list(orchestrator.load(tmp_path)["status"]) == ["ok"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"schema": 99}\n', "Upgrade"),
        ('{"schema": 1}\n', "line 1, .*missing required field `id`"),
        (
            json.dumps({k: v for k, v in stored()[0].items() if k != "case"}),
            "required field `case`",
        ),
        (json.dumps(stored()[0] | {"status": "OK"}), r"line 1, .*'OK'.*\.status`"),
        (
            json.dumps(stored()[0] | {"summary": {"mfu": "n/a"}}),
            r"line 1, .*damaged.*summary\.mfu`",
        ),
        ('{"schema": 1,}\n', "line 1, is not JSON"),
        ("[]\n", "not a result"),
        ('{"sch\n{}\n', "line 1, is not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(orchestrator.RequestError, match=message):
        orchestrator.load(tmp_path)


def test_json_is_strict():
    assert to_json({"a": [float("nan"), float("inf"), 0.0]}) == '{"a": [null, null, 0.0]}'


def test_the_table_fits_80_columns_and_text_stays_text():
    record = stored()[0]
    record["ranks"] = [record["ranks"][0] | {"rank": rank} for rank in range(1000, 1040)]
    record["warnings"] = ["[red]:smile:\x1b[2J " + "x" * 200]
    text = printed([record])
    assert max(map(len, text.splitlines())) <= 80 and "16 of 40 ranks" in text
    assert "[red]:smile:\\x1b[2J" in text and "…" not in text


def test_every_field_is_documented():
    page = (ROOT / "docs/results.md").read_text()
    names = [field.name for kind in (Result, Case, RankResult, Summary) for field in fields(kind)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_no_column_of_a_frame_hides_another():
    names = [field.name for kind in (Result, Case, Summary) for field in fields(kind)]
    assert len(set(names)) == len(names)
