"""The manual's commands work, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas
import pytest

import orchestrator
from orchestrator.cli import main
from orchestrator.errors import Infeasible
from orchestrator.launch.supervisor import Listener
from orchestrator.plan.request import Request, read_request
from orchestrator.results.files import to_plain
from orchestrator.runner import execute

from .cases import plan_config
from .product import ROOT
from .stored import CPU_RUN, command, save

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TINY_MODEL = {"seq_len": "16", "steps": "1", "warmup": "1", "check": "false"}
# A value of the manual's, and the one that stands in for it.
SMALLER = {
    "model": [
        ("gpt2.*", "gpt2-tiny"),
        ("qwen.*-a.*", "mixtral-tiny"),
        ("(llama|qwen).*", "llama-tiny"),
    ],
    "strategy.expert": [(".*", "2")],
    "duration_s": [(".*", "0.1")],
    "seq_len": [(".*", "16")],
    "global_batch_size": [(".*", "64")],
    "strategy.pipeline": [(".*", "2")],
    "strategy.tensor": [(".*", "1")],
    "sizes": [(".*", "[1KiB]")],
    "graph_executors": [("compile,max-autotune", "aot_eager")],
}
# Other tests run these for real: the smoke suite, and a download.
SMOKE, DOWNLOAD = "+suite=smoke", "+model=hf"
TRAIN = """import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
"""


def blocks(language, page=None):
    texts = (path.read_text() for path in PAGES if page in (None, path.name))
    return [own for text in texts for own in re.findall(f"(?ms)^```{language}\n(.*?)^```", text)]


def commands():
    text = "\n".join(blocks("sh")).replace("\\\n", " ")
    # Only a preflight on several nodes has the speed between them.
    speeds = "network.intra_gb_per_s=360 network.inter_gb_per_s=45"
    lines = text.replace("network.results=runs/preflight", speeds).splitlines()
    found = (re.search("(?:-m orchestrator|^scripts/run) (.*)", line) for line in lines)
    return list(dict.fromkeys(tuple(shlex.split(one[1], comments=True)) for one in found if one))


MEASURING = [words for words in commands() if words[0] not in main.COMMANDS and SMOKE not in words]
OTHERS = [words for words in commands() if words[0] in main.COMMANDS]


def prepare(folder, words):
    """Puts the files that a command names into `folder`, from the manual's own listings."""
    page = "operators.md" if "+op=file" in words else "own-model.md"
    code = blocks("python", page)[0] + "\n\ndef backend(module):\n    return module\n"
    code = code.replace("512", "8").replace("num_layers=6", "num_layers=1")
    for file in ("mine.py", "../main/mine.py"):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(code)
    (folder / "train.py").write_text(TRAIN)
    (folder / "policy.yaml").write_text(blocks("yaml", "gating.md")[0])
    (folder / "shapes.yaml").write_text(blocks("yaml", "shapes.md")[0])
    script = folder / "runs/a/graphs/gpt2_bb07f548_1.py"
    script.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(min((CPU_RUN / "graphs").glob("*.py")), script)
    (folder / "envs").mkdir(exist_ok=True)
    if not (environment := folder / "envs/torch-2.14").exists():
        environment.symlink_to(sys.prefix)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "work"))
    return tmp_path / "work"


@pytest.mark.parametrize("words", MEASURING, ids=" ".join)
def test_a_command_is_planned_as_it_stands(folder, capsys, words):
    prepare(folder, words)
    said = command(capsys, *words, "dry_run=true")
    assert said.status == 0 and said.out, said.err


def tiny(words):
    """The same on two CPU ranks of this machine. A search gives way to one of its points."""
    given = dict(word.lstrip("+").split("=", 1) for word in words if word != "-m")
    dropped = ("launcher", "search", "out", "replicates", "dry_run", "env", "shapes_file")
    given = {key: value for key, value in given.items() if not key.startswith(dropped)}
    for key in given.keys() & SMALLER.keys():
        for pattern, smaller in SMALLER[key]:
            given[key] = re.sub(pattern, smaller, given[key], count=1)
    if "op" in given:
        given |= {"steps": "1", "warmup": "1"}
        if given["op"] != "file":
            given |= {
                "variants": "[eager]",
                "shapes": "[[8,8,8]]" if given["op"] == "mm" else "[[8,8]]",
            }
    elif "script" in given or "model._target_" in given:
        given |= {"steps": "1", "warmup": "1"}
    elif "collective" in given or given.get("suite") == "preflight":
        given |= {"sizes": "[1KiB]", "steps": "1", "warmup": "1", "world_size": "2"}
    else:
        given = {"model": "gpt2-tiny", "batch_size": "2"} | given | TINY_MODEL
        given |= {"world_size": "2" if {"strategy", "suite"} & given.keys() else "1"}
        given |= (
            {"model.vocab_size": "256", "model.width": "32"} if given["model"] != "file" else {}
        )
        given |= (
            {"graph_executors": "[aot_eager]"}
            if "graphs" in given and "graph_executors" not in given
            else {}
        )
        if "compile" in given.get("executor", "") + given.get("strategy", ""):
            given |= {"executor.backend": "aot_eager"}
    return [f"{key}={value}" for key, value in given.items()]


def test_the_commands_run_at_a_tiny_size(folder, capsys):
    """All that measure go into one run, where they share workers. The others then read it."""
    points, outs = {}, {}
    for number, words in enumerate(MEASURING):
        if DOWNLOAD in words:
            continue
        prepare(folder, words)
        mine = Path("mine.py").rename(f"mine{number}.py")
        small = [word.replace("mine.py", mine.name) for word in tiny(words)]
        try:
            own = read_request([*small, "device=cpu", "out=all"], multirun="-m" in words).points
        except Infeasible as error:
            assert re.search("GPU|CUDA|cuda", str(error)), words
            continue
        points |= {point.arguments: point for point in own}
        outs |= {
            word[4:]: [point.arguments for point in own] for word in words if word[:4] == "out="
        }
    records = execute.execute(Request(tuple(points.values()), str(folder)), Listener()).records
    unfit = [(r.arguments, r.reason) for r in records if r.status != "ok"]
    assert not [one for one in unfit if not re.search("GPU|CUDA|cuda|nodes", one[1])]
    assert len(records) - len(unfit) > 25

    for out, wanted in outs.items():
        ids = {plan_config(points[arguments].config)[1].case.id for arguments in wanted}
        save(folder / out, [to_plain(record) for record in records if record.id in ids])
    for words in OTHERS:
        prepare(folder, words)
        words = ("resume", "all") if words[0] == "resume" else words
        said = command(capsys, *words, *["dry_run=true"] * (words[0] == "paired"))
        assert said.status == 0 and said.out, (words, said.err)
    assert command(capsys, "report", "all").status == 0
    names = {"orchestrator": orchestrator, "pandas": pandas}
    exec(blocks("python", "results.md")[0], names)
    assert len(names["cases"]) == 2 and len(names["samples"]) == 1


def test_links_lead_somewhere():
    def anchors(path):
        titles = re.findall("(?m)^#+ (.*)", path.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (p, link)
        for p in PAGES
        for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', p.read_text())
    ]
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {link for _, link in links}
