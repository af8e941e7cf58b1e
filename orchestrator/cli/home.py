"""Tells the cases that can only be run again in the directory where their run was started."""

import os
from dataclasses import replace
from pathlib import Path

from ..benchmarks.cases import CaseResults
from ..errors import RequestError
from ..plan.saved import read_saved
from ..results import folder

# Their code is found from the working directory, and may read files from there.
_OWN_CODE = ("file", "target", "script")


def with_home(cases: list[CaseResults]) -> list[CaseResults]:
    try:
        home = str(read_saved(cases[0].folder / folder.REQUEST)["home"])
    except (RequestError, KeyError):
        return cases
    return [replace(case, home=home) if _needs(case, home) else case for case in cases]


def _needs(results: CaseResults, home: str) -> bool:
    case = results.case
    if case.workload_args["family"] in _OWN_CODE or "path" in case.executor_args:
        return True
    # A model's id may be a folder, and a hub's id looks the same.
    local = str(case.workload_args.get("id") or "")
    if local and not Path(local).is_absolute() and os.path.exists(Path(home, local)):  # noqa: PTH110
        return True
    if "." in (optimizer := case.optimizer or "") and not optimizer.startswith("torch."):
        return True
    paths = results.typed.get("network.results", "null").strip("[]").split(",")
    return any(not own.lstrip("'\" ").startswith(("/", "~", "null")) for own in paths)
