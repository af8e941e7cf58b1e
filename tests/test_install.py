"""The product works when installed, from a folder full of names that could shadow its own."""

import shutil
import subprocess
import sys

import pytest

from .product import ROOT, TINY


def call(*command):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, command)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy(product, tmp_path_factory, source, unforked):
    site = tmp_path_factory.mktemp("site")
    if source == "wheel":
        dist = tmp_path_factory.mktemp("dist")
        # An egg-info left in the checkout would make it a plugin of every later pytest run.
        skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
        copy = shutil.copytree(ROOT, dist / "source", symlinks=True, ignore=skipped)
        call("build", "--no-isolation", "--outdir", dist, copy)
        (package,) = dist.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git checkout")
    call(
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    installed = {path.name for path in site.iterdir() if "dist-info" not in path.name}
    assert installed == {"orchestrator", "bin"}
    assert [path.name for path in (site / "bin").iterdir()] == ["orchestrator"]

    for name in ("workloads/__init__.py", "conf/__init__.py", "conf/model/gpt2-tiny.yaml"):
        (product.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (product.folder / name).write_text("raise SystemExit('the wrong file was read')")
    # Only the installed copy has this edit, so the parameter count shows which one ran.
    with (site / "orchestrator/conf/model/gpt2-tiny.yaml").open("a") as file:
        file.write("max_seq_len: 77\n")
    if source == "git":
        shown = product.run(*TINY, "--cfg", "job", PYTHONPATH=str(site))
        assert "max_seq_len: 77" in shown.stdout
        return
    run = product.run(*TINY, "steps=2", PYTHONPATH=str(site))
    assert run.summary["parameters"] == (256 + 77 + 2 * 13 + 2) * 64 + 24 * 64**2
    report = [sys.executable, "-m", "orchestrator", "report", run.out]
    subprocess.run(report, cwd=product.folder, env={"PYTHONPATH": site}, check=True)
    assert "setUpTable" in (run.out / "report.html").read_text()
    script = [site / "bin/orchestrator", *TINY, "--cfg", "job"]
    options = {"cwd": product.folder, "env": {"PYTHONPATH": site}, "capture_output": True}
    assert b"max_seq_len: 77" in subprocess.run(script, check=True, **options).stdout
    assert subprocess.run([*script, "stpes=1"], **options).returncode == 2


def test_another_package_adds_a_model_and_an_executor(product, tmp_path_factory):
    site = tmp_path_factory.mktemp("with space")
    files = {
        "theirs-1.dist-info/METADATA": "Name: theirs\nVersion: 1\n",
        "theirs-1.dist-info/entry_points.txt": "[orchestrator.configs]\ntheirs = theirs.conf\n",
        "theirs/__init__.py": "raise SystemExit('planning must not import this')",
        "theirs/code.py": "def make(): ...\ndef wrap(module): ...\n",
        "theirs/conf/model/net.yaml": "# A net.\nfamily: file\npath: ${here}/../../code.py:make\n",
        "theirs/conf/executor/fast.yaml": "name: file\npath: ${here}/../../code.py:wrap\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    path = f"{site}:{product.environ()['PYTHONPATH']}"
    run = product.run("+model=net", "executor=fast", "dry_run=true", PYTHONPATH=path)
    assert run.status == 0, run.stderr
    assert (
        "model=net" in run.stdout
        and f"{site}/theirs/conf/executor/../../code.py:wrap" in run.stdout
    )
