"""The Python interface, the pytest fixture and the entry point for configs."""

import dataclasses
import importlib
import inspect
import tomllib
from pathlib import Path

import pytest
import torch

import orchestrator

from .support import (
    ROOT,
    RUNS,
    assert_as_released,
    assert_columns,
    assert_rows,
    copy_run,
    python,
    read_json,
    records_of,
    released,
    rows_of,
    tables_of,
)

INTERFACE = released("interface")
FUNCTIONS = [(module, name) for module, names in INTERFACE["signatures"].items() for name in names]


def parameters_of(function):
    """The kind of each parameter, and its default if it has one."""
    return {
        name: [one.kind.name, *([] if one.default is one.empty else [repr(one.default)])]
        for name, one in inspect.signature(function).parameters.items()
    }


@pytest.mark.parametrize(("module", "name"), FUNCTIONS)
def test_every_released_call_still_fits(module, name):
    if module == "orchestrator.kernels":
        pytest.importorskip("triton")
    home = importlib.import_module(module)
    assert name in home.__all__
    old, new = INTERFACE["signatures"][module][name], parameters_of(getattr(home, name))
    assert_as_released(old, new)
    by_position = [key for key, (kind, *_) in old.items() if "POSITIONAL" in kind]
    assert list(new)[: len(by_position)] == by_position
    added = (new[key] for key in new.keys() - old.keys())
    assert all(default or kind.startswith("VAR_") for kind, *default in added)


def test_a_variant_is_a_frozen_dataclass():
    variant = orchestrator.Variant(abs, consumes_inputs=True)
    fields = {"function": abs, "consumes_inputs": True, "gradients_in_forward": False}
    assert fields.items() <= dataclasses.asdict(variant).items()
    with pytest.raises(dataclasses.FrozenInstanceError):
        variant.consumes_inputs = False


@pytest.mark.parametrize(
    "call",
    [
        lambda: orchestrator.run(["+model=gpt2", "stpes=1"]),
        lambda: orchestrator.run(["+model=gpt2", "strategy=ddp,fsdp"]),
        lambda: orchestrator.run(["+model=gpt2"], config_dir="nowhere"),
        lambda: orchestrator.resume("nowhere"),
        lambda: orchestrator.resume(copy_run("sweep"), ["batch_size=1"]),
        lambda: orchestrator.resume(copy_run("sweep"), retry=["ok"]),
        lambda: orchestrator.load("nowhere"),
        lambda: orchestrator.load(RUNS["sweep"], "steps"),
        lambda: orchestrator.bench(torch.neg, (torch.ones(2),), phase="train"),
        lambda: orchestrator.bench(torch.neg, (torch.ones(2),), timer={"cahce": "hot"}),
        lambda: orchestrator.explain(torch.neg, (torch.ones(2),), executors=["unknown"]),
    ],
)
def test_a_refusal_is_a_request_error_and_so_a_value_error(call):
    assert "RequestError" in orchestrator.__all__
    with pytest.raises(ValueError) as caught:
        call()
    assert isinstance(caught.value, orchestrator.RequestError)


@pytest.mark.parametrize(
    "overrides",
    [
        ["-m", "+model=deep", "strategy=ddp,fsdp", "dry_run=true"],
        ("+model=deep", "strategy=ddp,fsdp", "dry_run=true", "--multirun"),
        "-m +model=deep 'strategy=ddp,fsdp' dry_run=true",
    ],
)
def test_a_dry_run_prints_its_cases_and_returns_no_row(overrides, capsys):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/deep.yaml").write_text("defaults: [gpt2]\nlayers: 36\n")
    frame = orchestrator.run(overrides, config_dir=Path("conf"))
    assert frame.empty and {"id", "status", "workload", "step_ms_mean"} <= set(frame.columns)
    assert len(capsys.readouterr().out.splitlines()) == 2


def benched():
    def broken(x, w):
        raise RuntimeError("it broke")

    variants = {
        "torch": torch.mul,
        "in_place": orchestrator.Variant(lambda x, w: x.mul_(w), consumes_inputs=True),
        "wrong": torch.add,
        "broken": broken,
    }
    args = (torch.linspace(-1, 1, 64).view(8, 8), torch.linspace(1, 2, 8))
    timer = {"name": "wall", "cache": "hot"}
    return orchestrator.bench(
        variants, args, name="scale", timer=timer, warmup=1, steps=3, flops=64, bytes=544, out="out"
    )


def test_bench_gives_the_released_cases_as_a_frame_and_as_results():
    frame = benched()
    records = records_of("out")
    assert_as_released(INTERFACE["bench"], records)
    assert_columns(frame, released("columns")["bench"])
    assert_rows(tables_of(records)["cases"], rows_of(frame))
    assert_rows(tables_of(records)["cases"], rows_of(orchestrator.load("out")))
    assert set(frame["folder"]) == {"out"}


def test_bench_raises_what_the_reference_raises():
    with pytest.raises(ZeroDivisionError):
        orchestrator.bench(lambda x: 1 / 0, (torch.ones(2),))


def with_a_break(x):
    y = x.sin() * 2
    torch._dynamo.graph_break()
    return y.cos() + 1


def explained():
    x, longer = (torch.linspace(0, 1, size, requires_grad=True) for size in (4, 6))
    return orchestrator.explain(
        with_a_break, (x,), (longer,), executors=["aot_eager"], dynamic=False, out="why"
    )


def key_paths(tree, place=""):
    """The place of every key, with * for any item of a list."""
    if isinstance(tree, list):
        return {path for item in tree for path in key_paths(item, f"{place}/*")}
    items = tree.items() if isinstance(tree, dict) else ()
    return {p for key, one in items for p in {f"{place}/{key}", *key_paths(one, f"{place}/{key}")}}


def test_explain_gives_a_report_a_frame_and_the_fastest_function():
    found = explained()
    assert set(INTERFACE["explain"]["report"]) <= key_paths(found.report)
    assert set(INTERFACE["explain"]["frame"]) <= set(found.frame.columns)
    assert set(found.frame["executor"]) == {"eager", "aot_eager"}
    assert set(found.frame["phase"]) == {"forward", "forward_backward"}
    assert read_json("why/graphs.json") == found.report
    assert all(Path("why", graph["file"]).is_file() for graph in found.report["graphs"])
    assert "aot_eager" in str(found)
    x = torch.linspace(0, 1, 4, requires_grad=True)
    torch.testing.assert_close(found.fastest(x), with_a_break(x))
    torch.compiler.reset()


TESTS = """
import torch

def test_good(torch_bench):
    frame = torch_bench({"a": torch.neg, "b": lambda x: 0 - x}, args=(torch.ones(4),), steps=2)
    assert list(frame["variant"]) == ["a", "b"] and frame["step_ms_median"].gt(0).all()
    torch_bench(torch.neg, (torch.ones(4),), steps=2, phase="forward_backward")
    torch_bench(torch.neg, (torch.ones(4),), steps=2, name="named", timer="wall", bytes=32)

def test_bad(torch_bench):
    torch_bench({"a": torch.neg, "b": torch.abs}, (torch.ones(4),), steps=2)
"""


def under_pytest():
    """With the plugin that the package declares, whether or not the package is installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    Path("pytest.ini").write_text("[pytest]\n")
    Path("test_mine.py").write_text(TESTS)
    plugin = project["entry-points"]["pytest11"]["torch_bench"]
    return python(f"-m pytest -p {plugin} --bench-out out", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_the_fixture_fails_a_wrong_variant_and_saves_the_released_cases():
    said = under_pytest()
    assert said.status == 1 and "1 failed, 1 passed" in said.out, said.out + said.err
    assert_as_released(INTERFACE["fixture"], records_of("out"))
    assert len(orchestrator.load("out")) == len(INTERFACE["fixture"])


def test_an_installed_package_adds_configs_without_being_imported():
    files = {
        "theirs-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: theirs\nVersion: 1\n",
        "theirs-1.dist-info/entry_points.txt": "[orchestrator.configs]\ntheirs = theirs.conf\n",
        "theirs/__init__.py": "raise SystemExit('it was imported')\n",
        "theirs/conf/code.py": "def make(): ...\n",
        "theirs/conf/model/net.yaml": "# Ours.\ndefaults: [file]\npath: ${here}/../code.py:make\n",
    }
    site = Path("site").absolute()
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    assert python("-m orchestrator list --json", [site]).json["model"]["net"] == "Ours."
    (line,) = python("-m orchestrator +model=net dry_run=true", [site]).lines
    assert f"{site}/theirs/conf/model/../code.py:make" in line
