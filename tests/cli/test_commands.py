"""The commands that start no worker."""

import json
import re

import pytest
import yaml

from orchestrator.benchmarks.collective.plan import CollectiveConfig
from orchestrator.benchmarks.model.config import ModelConfig
from orchestrator.benchmarks.operator.config import OperatorConfig
from orchestrator.benchmarks.registry import GROUPS
from orchestrator.cli.main import COMMANDS, main
from orchestrator.settings.parser import settings_of

from ..product import ROOT


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*words, status=0):
        assert main(words) == status
        out, err = capsys.readouterr()
        return err if status else out

    yield call
    assert not (tmp_path / "runs").exists()


def test_every_listed_name_is_described(cli):
    listing = json.loads(cli("list", "--json"))
    assert {"gpt2-xl", "file"} <= set(listing["model"]) and "fsdp_tp" in listing["strategy"]
    for group, entries in listing.items():
        for name, text in entries.items():
            entry = json.loads(cli("describe", f"{group}={name}", "--json"))
            assert (entry["group"], entry["description"]) == (group, text) and text
            assert all(argument["doc"] for argument in entry["arguments"].values())
    assert json.loads(cli("describe", "GPT2", "--json"))["parameters"] == 124_475_904
    assert "strategy.reshard_after_forward=true" in cli("describe", "fsdp_compile")


@pytest.mark.parametrize(
    "words", [("--help",), ("list",), ("describe", "fsdp"), ("describe", "file")]
)
def test_text_fits_80_columns(cli, words):
    assert 40 < max(map(len, cli(*words).splitlines())) <= 80


@pytest.mark.parametrize(
    "name", ["resume", "compare", "paired", "report", "export", "list", "describe", "doctor"]
)
def test_each_command_has_its_own_short_help(cli, name):
    text, overview = cli(name, "--help"), cli("--help")
    lines = text.splitlines()
    assert text == cli(name, "-h") and len(lines) <= 24 and max(map(len, lines)) <= 80
    assert set(re.findall(r"python -m orchestrator (\S+)", text)) == {name}
    assert f"{name} {lines[0]}" in " ".join(overview.split()) and len(overview.splitlines()) <= 60
    options = COMMANDS[name].options
    assert all(f"  {key}=" in text for key in (settings_of(options) if options else ()))


def test_help_shows_every_key_with_the_value_in_effect(cli):
    text = cli("+model=gpt2", "steps=7", "--help")
    assert all(f"  {name}=" in text for name in settings_of(ModelConfig)) and "steps=7" in text


def test_cfg_job(cli):
    config = yaml.safe_load(
        cli("+model=gpt2", "--cfg", "job", "+strategy=fsdp_compile", "--resolve")
    )
    assert (config["model"]["width"], config["executor"]["name"]) == (768, "compile")
    assert config["batch_size"] == "auto"
    assert yaml.safe_load(cli("-c", "job", "-p", "strategy")) == {"name": "single"}


def test_cfg_all_is_hydras_part_and_the_job(cli):
    words = ("+model=gpt2", "+strategy=fsdp", "hydra.run.dir=here")
    job, hydra, both = (yaml.safe_load(cli(*words, "--cfg", k)) for k in ("job", "hydra", "all"))
    assert both == hydra | job and list(hydra) == ["hydra"] and "hydra" not in job
    assert job["out"] == hydra["hydra"]["run"]["dir"] == "here"
    assert hydra["hydra"]["overrides"]["task"] == list(words)
    assert hydra["hydra"]["runtime"]["choices"]["strategy"] == "fsdp"


INFO = {
    "config": "width: 768",
    "defaults": "Defaults List",
    "defaults-tree": "Defaults Tree",
    "plugins": "Installed Hydra Plugins",
    "searchpath": "Config search path",
}


@pytest.mark.parametrize("topic", INFO)
def test_info_prints_its_topic_and_no_other(cli, topic):
    text = cli("+model=gpt2", "--info", topic)
    assert [name for name, mark in INFO.items() if mark in text] == [topic]


@pytest.mark.parametrize("words", ["--info +model=gpt2", "+model=gpt2 -i", "+model=gpt2 -i all"])
def test_info_without_a_topic_prints_all(cli, tmp_path, words):
    (tmp_path / "mine").mkdir()
    text = cli("--config-dir=mine", *words.split())
    assert all(mark in text for mark in (*INFO.values(), "model/gpt2", str(tmp_path / "mine")))


def test_config_dir_adds_to_the_list(cli, tmp_path):
    (tmp_path / "mine/strategy").mkdir(parents=True)
    text = "# ZeRO-2.\ndefaults: [fsdp]\nreshard_after_forward: false\n"
    (tmp_path / "mine/strategy/zero2.yaml").write_text(text)
    assert (
        json.loads(cli("list", "--json", "--config-dir", "mine"))["strategy"]["zero2"] == "ZeRO-2."
    )
    assert "reshard_after_forward=false" in cli("describe", "zero2", "--config-dir=mine")


def test_a_dry_run_is_one_line_and_keeps_auto(cli):
    (line,) = cli(
        "+model=gpt2", "+strategy=ddp_compile", "executor.scope=block", "dry_run=true"
    ).splitlines()
    assert {"model=gpt2", "executor=compile", "executor.scope=block", "device=auto"} <= set(
        line.split()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lsit", "Did you mean list?"),
        ("gpt2", "+model=gpt2"),
        ("describe gpt3", "Did you mean gpt2?"),
        ("+model=gpt2 --config-dri x", "Did you mean --config-dir?"),
        ("+model=gpt2 --config-dir nowhere", "not a folder"),
        ("+model=gpt2 steps", "key=value"),
        ("+strategy=fsdp", "Choose a workload"),
        ("+model=gpt2 seed=1,2", "Add -m"),
        ("+model=gpt2 strategy=ddp,fsdp", "Add -m"),
        ("+model=gpt2 seed=1,2 -m --cfg job", "Give one at a time"),
        ("describe gpt2 model.layers=1,2", "Give one at a time"),
        ("forecast . network.jitter=0,0.1", "Give one at a time"),
        ("forecast . network=h100_ib400,h100_efa", "Give one at a time"),
        ("resume nowhere", "holds no run"),
        ("resume . --retry=ooom", "Did you mean oom?"),
        ("+model=gpt2 --retry", "with resume"),
        ("+model=gpt2 +stpes=1 --cfg job", "Did you mean steps?"),
    ],
)
def test_bad_requests_exit_with_2(cli, words, message):
    assert message in cli(*words.split(), status=2)


def test_a_dry_run_of_an_operator_has_a_line_for_each_case(cli):
    words = ("shapes=[[1,2,3],[4,5,6]]", "dtypes=[bf16,fp32]", "variants=[eager,compile]")
    lines = cli("+op=mm", *words, "dry_run=true").splitlines()
    assert len(set(lines)) == 8 and "shape=[4,5,6] dtype=float32 variant=compile" in lines[-1]


def test_every_setting_is_in_the_manual():
    page = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    keys = [*settings_of(ModelConfig), *settings_of(OperatorConfig), *settings_of(CollectiveConfig)]
    # The arguments of operators are left to `describe`.
    for group, spec in ((group, spec) for group, spec in GROUPS.items() if group != "op"):
        names = {name for kind in spec.specs.values() for name in settings_of(kind)}
        keys += [f"{group}.{name}" for name in names - {"name", spec.tag}]
    assert [key for key in keys if f"`{key}`" not in page] == []
