"""The import rules of docs/architecture.md."""

import ast
import subprocess
import sys

import pytest

from .product import ROOT

PACKAGE = ROOT / "orchestrator"


def imports(folder):
    """(file, absolute module name) for every import below `folder`, also inside functions."""
    for path in (PACKAGE / folder).rglob("*.py"):
        parents = path.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = parents[: len(parents) - node.level + 1] if node.level else ()
                yield path, ".".join([*base, *filter(None, [node.module])])


def test_planning_launching_and_reporting_never_load_torch():
    folders = ("records", "plan", "launch", "analysis", "commands", "slurm", "search")
    folders += ("comparison", "reporting")
    modules = [
        f"orchestrator.{f}.{p.stem}" for f in folders for p in (PACKAGE / f).glob("[a-z]*.py")
    ]
    code = f"import sys, orchestrator.api, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert len(modules) > 30
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
    heavy = (
        "torch",
        "orchestrator.runtime",
        "orchestrator.measure",
        "orchestrator.operators",
        "orchestrator.cluster",
        "orchestrator.graphs",
    )
    assert not [(p, name) for f in folders for p, name in imports(f) if name.startswith(heavy)]


def test_a_refusal_loads_neither_torch_nor_pandas():
    code = (
        "import sys; from orchestrator.cli import main; status = main(['+model=gpt2', 'stpes=1']);"
        "print(status, {'torch', 'pandas'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "2 set()\n"


def test_records_use_the_standard_library_alone():
    names = {name for _, name in imports("records")}
    foreign = {name for name in names if name.split(".")[0] not in sys.stdlib_module_names}
    assert {name for name in foreign if not name.startswith("orchestrator.records")} == {
        "orchestrator.errors"
    }


def test_workloads_import_nothing_from_the_rest():
    own = {name for _, name in imports("workloads") if name.startswith("orchestrator")}
    assert own and all(name.startswith("orchestrator.workloads") for name in own)


@pytest.mark.parametrize("folder", ["runtime", "measure", "operators", "graphs", "workloads"])
def test_private_modules_of_torch_are_imported_in_one_file(folder):
    private = {p.name for p, name in imports(folder) if name.startswith("torch") and "._" in name}
    assert private <= {"internals.py", "harness.py"}
