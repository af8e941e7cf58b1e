"""A run of today writes what the release wrote for the same request."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import yaml

import orchestrator

from .support import (
    RUNS,
    assert_as_released,
    assert_columns,
    assert_rows,
    command,
    copy_files,
    copy_run,
    read_json,
    records_of,
    released,
    rows_of,
    tables_of,
)

SWEEP = records_of(RUNS["sweep"])
# These follow from the request, wherever it runs.
SETTLED = ("schema", "id", "replicate", "status", "failed_rank", "shared_device", "emulated")
SETTLED += ("interpreted", "arguments", "group", "case")
COUNTED = ("parameters", "flops_per_step", "bytes_per_step", "collectives", "reference", "rank")
COUNTED += ("blocks", "samples_per_step", "tokens_per_step", "parameter_bytes", "gradient_bytes")
# The machine or chance decides which keys these have, or whether they have a value.
OPEN_MAPPINGS = ("variables", "ranks_per_host")
MAY_BE_NULL = ("straggler_rank", "straggler_excess_ms", "slow_ranks", "compile_cache")
MAY_BE_NULL += ("triton", "peft", "transformers", "torchao")


def missing(old, new, place=""):
    """The keys of `old` that `new` lacks, and the values whose type is another."""
    name = place.rpartition("/")[2]
    if old is None or (new is None and name in MAY_BE_NULL):
        return []
    # A figure that is cut off at zero may be written as a whole number.
    if type(old) is not type(new) and {type(old), type(new)} != {int, float}:
        return [f"{place} was like {old!r}, and is {new!r}"]
    if isinstance(old, dict) and name not in OPEN_MAPPINGS:
        lost = [f"{place}/{key} is gone" for key in old if key not in new]
        kept = (key for key in old if key in new)
        return lost + [m for key in kept for m in missing(old[key], new[key], f"{place}/{key}")]
    if isinstance(old, list):
        pairs = enumerate(zip(old, new, strict=False))
        return [m for index, pair in pairs for m in missing(*pair, f"{place}/{index}")]
    return []


def assert_same_record(old, new):
    def counted(fields):
        return {key: fields[key] for key in COUNTED if fields.get(key) is not None}

    assert missing(old, new) == []
    expected = {key: old[key] for key in SETTLED}
    expected |= {"summary": counted(old["summary"]), "ranks": list(map(counted, old["ranks"]))}
    assert_as_released(expected, new)
    for before, now in zip(old["ranks"], new["ranks"], strict=True):
        assert len(now["step_ms"]) == len(before["step_ms"])
    # The same seed gives the same weights and data, which the gate on the loss relies on.
    loss = old["summary"]["final_loss"]
    assert new["summary"]["final_loss"] == (loss and pytest.approx(loss, rel=1e-4))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The stored sweep, asked for again: its frame and its folder."""
    home = tmp_path_factory.mktemp("fresh")
    copy_files(home)
    with chdir(home):
        return orchestrator.run(["+suite=kinds.yaml", "out=sweep"]), home / "sweep"


@pytest.mark.xdist_group("released-sweep")
class TestASweepOfEveryKind:
    @pytest.mark.parametrize("old", SWEEP, ids=lambda old: f"{old['case']['workload']}-{old['id']}")
    def test_a_record_has_the_released_fields(self, sweep, old):
        (new,) = (record for record in records_of(sweep[1]) if record["id"] == old["id"])
        assert_same_record(old, new)

    def test_the_frame_has_the_released_columns_and_attrs(self, sweep):
        assert_columns(sweep[0], released("columns")["run"])
        assert_as_released({"folder": "sweep", "search": None, "job": None}, sweep[0].attrs)

    def test_the_frame_has_the_records_as_plain_dicts_and_lists(self, sweep):
        records = sorted(records_of(sweep[1]), key=lambda record: record["id"])
        assert len(records) == len(SWEEP)
        assert_rows(tables_of(records)["cases"], rows_of(sweep[0].sort_values("id")))

    def test_the_plan_lists_the_cases_with_their_ids(self, sweep):
        old, new = (read_json(folder / "plan.json") for folder in (RUNS["sweep"], sweep[1]))
        assert new["schema"] == 1 and len(new["points"]) == len(old["points"])
        assert_as_released(*({one["id"]: one for one in plan["cases"]} for plan in (old, new)))

    def test_the_request_is_kept_with_auto_in_it(self, sweep):
        old, new = (read_json(folder / "request.json") for folder in (RUNS["sweep"], sweep[1]))
        assert_as_released(old | {"home": str(sweep[1].parent.resolve())}, new)

    def test_each_rank_has_a_log_that_names_its_cases(self, sweep):
        for rank in (0, 1):
            assert SWEEP[0]["id"] in (sweep[1] / "logs" / f"rank{rank}.log").read_text()

    def test_it_compares_with_the_stored_run_by_id(self, sweep):
        shutil.copytree(sweep[1], "new")
        copy_run("sweep")
        found = command("compare sweep new --json").json
        pairs = sorted((case["base_id"], case["new_id"]) for case in found["cases"])
        assert pairs == sorted((r["id"], r["id"]) for r in SWEEP if r["status"] == "ok")
        assert found["missing"] == found["newly_failing"] == []


def test_a_stored_config_runs_again_with_its_profile_and_its_graphs():
    copy_files()
    stored = copy_run("inspected")
    # Beside the folders profile/ and graphs/, the release takes those keys for config groups.
    Path("saved").mkdir()
    shutil.copy(stored / "config.yaml", "saved")
    said = command("--config-dir saved --config-name config out=again")
    assert said.status == 0, said.err
    (old,), (new,) = records_of(stored), records_of("again")
    assert_same_record(old | {"arguments": new["arguments"]}, new)
    assert new["ranks"][0]["profile"]["top"] and len(new["graph_report"]["graphs"]) == 1
    for file in (file for file in stored.rglob("*") if file.is_file()):
        assert Path("again", file.relative_to(stored)).is_file()
    before, now = (
        yaml.safe_load(Path(run, "config.yaml").read_text()) for run in (stored, "again")
    )
    assert_as_released(before, now)


def test_a_stored_graph_runs_as_an_operator():
    (script,) = copy_run("inspected").glob("graphs/*.py")
    words = ["+op=file", f"op.path={script}", "phase=forward_backward", "device=cpu", "steps=2"]
    frame = orchestrator.run([*words, "out=graph"])
    assert dict(zip(frame["variant"], frame["status"], strict=True)) == {
        "eager": "ok",
        "aot_eager": "ok",
    }


def test_a_failed_case_is_a_record_and_exit_status_1_until_a_retry_mends_it():
    Path("own.py").write_text("def model():\n    raise ValueError('not yet')\n")
    said = command("+model=file model.path=own.py:model device=cpu warmup=1 steps=1 out=run")
    (failed,) = records_of("run")
    assert said.status == 1 and (failed["status"], failed["failed_rank"]) == ("error", 0)
    old = next(record for record in records_of(RUNS["format1"]) if record["status"] == "error")
    assert missing(old | {"environment": None}, failed) == [] and "not yet" in failed["reason"]

    code = "import torch\ndef model():\n    return torch.nn.Linear(2, 2), (torch.ones(2),)\n"
    Path("own.py").write_text(code)
    assert command("resume run --retry").status == 0
    assert [(r["id"], r["status"]) for r in records_of("run")] == [(failed["id"], "ok")]
    assert records_of("run/retried.jsonl") == [failed]


def test_paired_writes_two_runs_that_compare_again():
    Path("policy.yaml").write_text("thresholds: {time: off, memory: off}")
    words = "+op=neg shapes=8x8 variants=[eager] device=cpu steps=2 new.seed=1 budget_s=0.001"
    said = command(f"paired {words} policy=policy.yaml format=json out=both")
    assert said.status == 0 and said.json["passed"] is True
    (base,), (new,) = records_of("both/base"), records_of("both/new")
    assert (base["case"]["seed"], new["case"]["seed"]) == (0, 1)
    assert [(c["base_id"], c["new_id"]) for c in said.json["cases"]] == [(base["id"], new["id"])]
    assert missing(read_json(RUNS["paired"] / "paired.json"), read_json("both/paired.json")) == []
    assert Path("both/paired-policy.yaml").read_text() == Path("policy.yaml").read_text()
    assert command("compare both --json").json["cases"] == said.json["cases"]
