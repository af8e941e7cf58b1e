"""graphs=true and `explain`: who is to blame."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import orchestrator
from orchestrator.graphs import verdicts

from ..cases import plan
from ..models import graphed
from ..product import MODELS, TINY

FILE = MODELS / "graphed.py"
# What `pip install torch` brings. A script that imports anything else fails.
ONLY_TORCH = """
import runpy, sys
own = {"torch", "torchgen", "functorch", "filelock", "typing_extensions", "sympy", "mpmath"}
own |= {"networkx", "jinja2", "markupsafe", "fsspec", "setuptools", "_distutils_hack", "cuda"}
for path in sys.path:
    for name in __import__("pkgutil").iter_modules([path] * ("-packages" in path)):
        if name.name not in own | sys.stdlib_module_names:
            sys.modules.setdefault(name.name, None)
sys.modules["orchestrator"] = None
for sys.argv[:] in [[file, "aot_eager", "--steps", "1"] for file in sys.argv[1:]]:
    assert runpy.run_path(sys.argv[0])["main"]() == 0
"""


def flags(report, executor):
    return {graph["name"]: graph["outcomes"][executor]["flags"] for graph in report["graphs"]}


def test_two_breaks_make_three_graphs_and_each_fault_is_traced_to_its_own(product):
    executors = ",".join(f"'{FILE}:{name}'" for name in ("wrong", "slow"))
    words = ("+model=file", f"model.path={FILE}", "graphs=true", "graph_format=pytest")
    run = product.run(*words, f"graph_executors=[{executors}]")
    report, lines = run.record["graph_report"], FILE.read_text().splitlines()
    first, second = report["breaks"]
    assert "first break" in lines[first["line"] - 1] and "`print`" in first["explanation"]
    assert "second break" in lines[second["line"] - 1] and "branching" in second["reason"]
    starts = {graph["name"]: graph["place"]["line"] for graph in report["graphs"]}
    assert starts == {"1": first["line"] - 1, "2": first["line"] + 1, "3": second["line"] + 1}
    assert [name for name, own in flags(report, "wrong").items() if "wrong" in own] == ["2"]
    slow = {g["name"]: g["outcomes"]["slow"]["forward"]["wall_ms"] for g in report["graphs"]}
    assert flags(report, "slow")["3"] == ["slower"] and slow["3"] > 50e3 > max(slow["1"], slow["2"])
    shares = [graph["share"] for graph in report["graphs"]]
    assert shares == sorted(shares, reverse=True)
    assert run.status == 0 and "3 graphs, 2 breaks" in run.stdout and "WRONG" in run.stdout

    files = sorted(str(run.out / graph["file"]) for graph in report["graphs"])
    options = {"cwd": product.folder, "capture_output": True, "text": True}
    alone = subprocess.Popen([sys.executable, "-I", "-c", ONLY_TORCH, *files], stdout=-1, text=True)
    bare = product.environ(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=bare, **options)
    assert "1 failed, 5 passed" in tests.stdout and "_2.py::test_wrong" in tests.stdout
    assert alone.communicate()[0].count("agrees with eager") == 3 and alone.returncode == 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gpt2_on_two_ranks(product, device, strategy):
    layers = f"model.layers={1 if device == 'cpu' else 2}"
    words = (*TINY, layers, "precision=bf16-mixed", "warmup=1", "steps=2", "world_size=2")
    words += ("checkpointing=selective" if strategy == "ddp" else "checkpointing=full",)
    more = ["graph_executors=[aot_eager]"] * (device == "cpu")
    run = product.run(*words, f"strategy={strategy}", "graphs=true", *more, device=device)
    report = run.record["graph_report"]
    assert report, run.stdout
    for graph in report["graphs"]:
        assert graph["ranks"] == [0, 1] and (run.out / graph["file"]).exists()
        outcomes = [(own["status"], own["against"]) for own in graph["outcomes"].values()]
        assert outcomes == [("ok", "higher precision")] * 2, run.stdout
    if strategy == "ddp":
        assert [graph["step_calls"] for graph in report["graphs"]] == [1] and not report["breaks"]
    else:
        assert len(report["graphs"]) > 2 and report["breaks"]


def quick(graph):
    """Stands for a good compiler of the graph that eager is slow on."""

    def call(x):
        quick.calls += 1
        return (x + 200,) if x.ndim == 1 else 1 / 0

    return call


def two_graphs(x):
    for _ in range(200):
        x = x + 1
    torch._dynamo.graph_break()
    return x.view(2, 2)


def outer(x):
    y = two_graphs(x)
    torch._dynamo.graph_break()
    return y.cos()


def test_the_fastest_correct_executor_runs_each_graph(tmp_path):
    x, quick.calls = torch.arange(4.0), 0
    executors = {"quick": quick, "lazy": lambda graph: lambda x: (x,)}
    found = orchestrator.explain(outer, x, executors=executors, out=tmp_path, keep="flagged")
    by_size = {graph["operations"]: graph for graph in found.report["graphs"]}
    assert by_size[200]["fastest"] == "quick" and by_size[1]["fastest"] == "eager"
    assert set(found.frame.query("executor == 'lazy'")["status"]) == {"incorrect"}
    assert "ZeroDivisionError" in repr(found)
    assert sum(graph["share"] or 0 for graph in found.report["graphs"]) == pytest.approx(1)
    assert json.loads((tmp_path / "graphs.json").read_text()) == found.report
    quick.calls = 0
    torch.testing.assert_close(found.fastest(x), outer(x))
    assert quick.calls == 1
    with pytest.raises(orchestrator.RequestError, match="already holds graphs"):
        orchestrator.explain(outer, x, out=tmp_path)


def test_only_flagged_graphs_keep_their_files(tmp_path):
    model, args = graphed.make()
    found = orchestrator.explain(model, args, executors=graphed.wrong, out=tmp_path, inputs="saved")
    for graph in found.report["graphs"]:
        own = graph["outcomes"]["wrong"]
        own["flags"] = [flag for flag in own["flags"] if flag != "slower"]
    verdicts.tidy(found.report, tmp_path, "flagged")
    kept = sorted(path.name for path in (tmp_path / "graphs").iterdir())
    assert kept == ["Broken_2.pt", "Broken_2.py"]
    assert "graphed.py:wrong" in (tmp_path / "graphs/Broken_2.py").read_text()


def test_dropout_hides_no_wrong_executor():
    def dropping(x):
        return torch.nn.functional.dropout(x.exp(), 0.5) + 1

    def doubling(graph):
        return lambda x: (2 * graph(x)[0],)

    found = orchestrator.explain(dropping, torch.ones(99), executors=["aot_eager", doubling])
    assert list(found.frame["status"]) == ["ok", "ok", "incorrect"]
    assert found.report["graphs"][0]["outcomes"]["aot_eager"]["against"] == "higher precision"
    assert 10 < (found.fastest(torch.ones(99)) == 1).sum() < 90


def outcomes(function, *calls, **options):
    found = orchestrator.explain(function, *calls, **options)
    return found.report["graphs"][-1]["outcomes"]


def test_an_input_that_is_changed_does_not_spoil_the_truth():
    def doubling(x, w):
        return x.mul_(2) @ w

    def without_gradients(graph):
        return lambda *args: [y.detach() + 0 * y for y in graph(*args)]

    args = torch.randn(5, 4), torch.randn(4, 3, requires_grad=True)
    eager, wrong = outcomes(doubling, args, executors=without_gradients).values()
    assert eager["error"] < 1e-6 and wrong["flags"] == ["wrong"]


def test_a_gradient_that_is_truly_zero_may_have_rounding_errors():
    def centred(x, bias):
        return (x + bias) - (x + bias).mean(0)

    def noisy(graph):
        return lambda x, bias: [graph(x, bias)[0] + 1e-8 * (bias - bias.detach())]

    args = [torch.randn(shape, requires_grad=True) for shape in ((8, 20), (20,))]
    for own in outcomes(centred, args, executors=noisy).values():
        assert own["status"] == "ok" and own["error"] < 1e-5


def test_integers_count_as_shapes_and_the_recompile_limit_is_told():
    calls = [(torch.ones(50), n) for n in (2, 3, 40, 40)]
    found = orchestrator.explain(lambda x, n: x[:n].sin(), *calls, executors=[])
    assert any(
        graph["timed_shapes"] in ([[50], 40], [40, [50]]) for graph in found.report["graphs"]
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        found = orchestrator.explain(lambda x, n: x[:n].cos(), *calls, executors=[])
    assert "0 recompiles" in repr(found) and found.report["recompiles"][0]["refused"]


def test_thunders_parts_and_fusions_are_graphs_too(tmp_path):
    try:
        import thunder  # noqa: F401
    except (ImportError, AttributeError):
        pytest.skip("Thunder is absent, or does not import under this torch")
    from orchestrator.cli.report import report
    from orchestrator.graphs import scripts
    from orchestrator.graphs.capture import GraphRecorder

    torch.compiler.reset()
    with (recorder := GraphRecorder(False)).recording():
        torch.compile(lambda x: (x.sin() * 2).sinc().exp() + 1)(torch.rand(8).requires_grad_())
    options = {"executors": ["torchcompile"]}
    writer = scripts.Writer(tmp_path, "case", {"thunderfx": "thunderfx"}, False, options)
    found = report.write_out([report.Seen.by(recorder)], writer, 1, ["thunderfx"])
    whole, *parts = found["graphs"]
    assert not found["notes"] and "sinc" in whole["splits"][0]
    roles = [part["role"] for part in parts]
    assert roles[:3] == ["Thunder's part", "left to Inductor", "Thunder's part"]
    assert len(roles) == 7 and all(role.startswith("fusion TorchCompile") for role in roles[3:])
    for part in parts:
        script = scripts.load(tmp_path / part["file"])
        assert script.check(script.as_recorded("aot_eager")) is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("graph_keep=flagged", "no effect without graphs=true"),
        ("graphs=true graph_executors=[compil]", "Did you mean compile"),
        (f"graphs=true graph_executors=['{Path(FILE)}:wrogn']", "Did you mean wrong"),
        ("graphs=true graph_executors=[]", "empty list"),
        ("profile=true emulate=true strategy=fsdp world_size=8", "Leave out emulate"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(orchestrator.RequestError, match=message):
        plan(f"model=gpt2-tiny {words}")


def test_looking_inside_does_not_make_another_case():
    assert plan("model=gpt2 graphs=true profile=true").case.id == plan("model=gpt2").case.id
