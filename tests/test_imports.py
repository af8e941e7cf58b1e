"""The rules of docs/architecture.md: layers, torch-free planning, private APIs and class names."""

import ast
import re
import subprocess
import sys
from collections import defaultdict

from .product import ROOT
from .stored import CPU_RUN

FILES = [*(ROOT / "orchestrator").rglob("*.py"), *(ROOT / "workloads").rglob("*.py")]


def parts_of(path):
    """Below the package, where `workloads` is linked."""
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts[1:] if parts[0] == "orchestrator" else parts


def imports():
    """(file, absolute name) for every import, also inside functions."""
    for path in FILES:
        parents = ("orchestrator", *parts_of(path)[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = parents[: len(parents) - node.level + 1] if node.level else ()
                module = [*base, *filter(None, [node.module])]
                yield from ((path, ".".join([*module, alias.name])) for alias in node.names)


def test_no_import_runs_against_the_layers():
    rows = re.findall(r"(?m)^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text())
    layers = {path: int(number) for number, cell in rows for path in re.findall("`(.*?)`", cell)}
    layers |= {"__version__": 0, "__init__": 99, "__main__": 99}

    def unit(parts):
        return "/".join(parts[:2]) if "/".join(parts[:2]) in layers else parts[0]

    assert {unit(parts_of(path)) for path in FILES} == layers.keys() - {"__version__"}
    edges = {
        (unit(parts_of(path)), unit(name.split(".")[1:]), path.name)
        for path, name in imports()
        # A graph's script is a user's program.
        if name.startswith("orchestrator.") and path.name != "harness.py"
    }
    assert len(edges) > 300
    assert not [(a, b, file) for a, b, file in edges if a != b and layers[a] <= layers[b]]


def loaded_by(*commands, cwd=ROOT):
    code = (
        f"import sys; from orchestrator.cli.main import main; done = list(map(main, {commands}));"
        "print(done, sorted({'torch', 'pandas'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    return done.stdout.splitlines()[-1] if done.stdout else done.stderr


def test_planning_launching_and_reporting_never_load_torch(tmp_path):
    tiny = ["+model=gpt2-tiny", "device=cpu", "warmup=0", "steps=1", "seq_len=8"]
    commands = (
        [*tiny, f"out={tmp_path / 'run'}"],
        ["-m", "+suite=smoke", "dry_run=true"],
        ["report", str(CPU_RUN), f"out={tmp_path / 'report.html'}"],
        ["export", str(CPU_RUN), str(tmp_path / "run.csv")],
        ["compare", str(tmp_path / "run"), str(tmp_path / "run")],
    )
    assert loaded_by(*commands) == "[0, 0, 0, 0, 0] ['pandas']"


def test_a_refusal_loads_neither_torch_nor_pandas():
    assert loaded_by(["+model=gpt2", "stpes=1"]) == "[2] []"


def test_private_modules_are_imported_in_few_files():
    def users(package):
        private = re.compile(rf"{package}(\.\w+)*\._(?!_)")
        return {"/".join(parts_of(path)) for path, name in imports() if private.match(name)}

    assert users("torch") == {
        "torch_internals",
        "parallel/coalesced_fsdp",
        "graphs/internals",
        "graphs/harness",
    }
    assert users("hydra") == {"config/sources"}


def test_no_two_unrelated_classes_share_a_name():
    homes = defaultdict(set)
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].add("/".join(parts_of(path)))
    # Each transformer has its own, and they are the same part of it.
    models = {"workloads/models/gpt2", "workloads/models/decoder"}
    assert {name: own for name, own in homes.items() if len(own) > 1} == {
        "Attention": models,
        "Block": models,
    }
