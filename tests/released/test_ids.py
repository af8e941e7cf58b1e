"""A case keeps its id, or stored runs would neither resume nor compare."""

import shlex

import pytest

from .planner import planned_cases
from .support import RESULTS, copy_files, copy_run, records_of, released

MACHINES = released("machines")
COMMANDS = [(machine, line) for machine, lines in released("ids").items() for line in lines]
# executor=triton under tensor parallelism, which b73ba7a skipped. The id of a skipped point is that
# of its unresolved settings, so the case that now runs has another.
NOW_POSSIBLE = {"3d1d8330c631a30b": "0f0cf606e7cbb8aa"}


def ids_by_status(line, machine):
    """A case that one point skips and another plans is planned."""
    pairs = planned_cases(shlex.split(line), MACHINES[machine])
    planned = {id_ for id_, status in pairs if status == "planned"}
    return {"planned": planned, "skipped": {id_ for id_, _ in pairs} - planned}


@pytest.mark.parametrize(("machine", "line"), COMMANDS)
def test_a_command_plans_the_released_ids(machine, line):
    copy_files()
    copy_run("sweep")
    old = released("ids")[machine][line]
    expected = {status: set(old.get(status, "").split()) for status in ("planned", "skipped")}
    for skipped in expected["skipped"] & NOW_POSSIBLE.keys():
        expected["skipped"].remove(skipped)
        expected["planned"].add(NOW_POSSIBLE[skipped])
    found = ids_by_status(line, machine)
    # A suite may gain tests, and keeps those that it had.
    if "suite=preflight" in line:
        found = {status: ids & expected[status] for status, ids in found.items()}
    assert found == expected


@pytest.mark.parametrize("run", ["sweep", "largest", "best", "inspected", "paired-new"])
def test_the_arguments_of_a_stored_record_plan_its_case_or_its_group(run):
    copy_files()
    records = [r for r in records_of(RESULTS[run]) if r["status"] == "ok"]
    # Only a file's own code can tell its variants.
    records = [r for r in records if not (r["group"] and r["case"]["workload"] == "file")]
    assert records
    for record in records:
        found = ids_by_status(shlex.join(record["arguments"]), "cpu")
        members = record["group"]["members"] if record["group"] else [record["id"]]
        assert record["id"] in found["planned"]
        assert found["planned"] | found["skipped"] == set(members)
