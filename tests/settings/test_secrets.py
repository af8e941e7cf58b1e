"""A secret reaches the code that needs it, and no file of the run."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.config.conceal import Concealer
from orchestrator.config.overrides import quoted
from orchestrator.plan import saved
from orchestrator.plan.amend import Amendment
from orchestrator.plan.request import read_request
from orchestrator.runner import sbatch
from orchestrator.settings.env import exported
from orchestrator.settings.secrets import redacted, revealed

from ..stored import command

HUB = "hf_" + "Ab3" * 11
SHELL = {"MY_TOKEN": "swordfish", "PLAIN": "opensesame", "DB_PASSWORD": "hunter2", "WHO": "me"}
TRAIN = """
import json, os, sys, torch
seen = [*sys.argv[1:], os.environ.get("NCCL_LOGIN")]
print("arguments:", seen, "and from the shell", os.environ.get("DB_PASSWORD"))
with open("seen.jsonl", "a") as file:
    print(json.dumps(seen), file=file)
if os.getenv("FAIL"):
    raise ValueError(f"cannot log in with {seen}")
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def shell(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    for name, value in SHELL.items():
        monkeypatch.setenv(name, value)


def all_text(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def seen(folder):
    return list(map(json.loads, (folder / "seen.jsonl").read_text().splitlines()))


def test_a_script_gets_its_secrets_which_resume_reads_from_the_environment(product, capsys):
    words = (
        "script=train.py",
        f"script_args=[--api-key,letmein,{HUB},--user,${{oc.env:MY_TOKEN}},--eos_token,end]",
        "env.NCCL_LOGIN=https://me:${oc.env:PLAIN}@host",
        "steps=2",
    )
    first = product.run(*words, FAIL="1")
    assert first.status == 1 and "set ORCHESTRATOR_SECRET_API_KEY to its value" in first.stderr
    assert "with ['--api-key', '${secret:ORCHESTRATOR_SECRET_API_KEY}'" in first.record["reason"]
    failed = first.record
    refused = product.resume(first.out, "--retry", ORCHESTRATOR_SECRET_VALUE=HUB)
    assert refused.status == 2 and "export ORCHESTRATOR_SECRET_API_KEY=VALUE" in refused.stderr
    assert refused.record == failed

    typed = {"ORCHESTRATOR_SECRET_API_KEY": "rotated", "ORCHESTRATOR_SECRET_VALUE": HUB}
    again = product.resume(first.out, "--retry", MY_TOKEN="marlin", **typed)
    assert (again.status, again.record["id"]) == (0, failed["id"])
    rest = ["--eos_token", "end", "https://me:opensesame@host"]
    assert seen(product.folder) == [
        ["--api-key", "letmein", HUB, "--user", "swordfish", *rest],
        ["--api-key", "rotated", HUB, "--user", "marlin", *rest],
    ]
    assert command(capsys, "export", first.out, first.out / "rows.csv").status == 0
    stored = all_text(first.out) + first.stdout + again.stdout
    assert f"==== case {failed['id']}" in stored and "from the shell ${secret:DB_PASS" in stored
    values = ("letmein", "rotated", HUB, "swordfish", "marlin", "opensesame", "hunter2")
    assert [value for value in values if value in stored] == []
    # A finished run needs none of them.
    assert command(capsys, "resume", first.out).status == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("UNSET", "export UNSET=VALUE"), ("a-b", "name of an environment variable")]
)
def test_a_run_that_lacks_a_secret_leaves_no_folder(capsys, name, cause):
    said = command(capsys, "script=train.py", f"script_args=[${{secret:{name}}}]", "out=out")
    assert said.status == 2 and cause in said.err and not Path("out").exists()


def test_each_node_reads_and_hides_its_own_value(product):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"launcher.rdzv_endpoint=127.0.0.1:{free.getsockname()[1]}"
    words = ("script=train.py", "script_args=[${secret:PLAIN}]", "steps=2", "world_size=2")
    words += ("launcher=nodes", "launcher.nodes=2", endpoint)
    out = product.folder / "out"
    nodes = [
        product.start(*words, f"launcher.node_rank={number}", out=out, **variables)
        for number, variables in enumerate(({"PLAIN": "letmein"}, {"PLAIN": "sesame", "FAIL": "1"}))
    ]
    leader, _ = map(product.finish, nodes)
    assert "cannot log in with ['${secret:PLAIN}'" in leader.record["reason"]
    assert ["sesame", None] in seen(product.folder)
    assert "letmein" not in all_text(out) and "sesame" not in all_text(out)


def test_paired_saves_no_secret_and_gives_it_to_both_sides(product):
    sides = ("script_args=[--token,letmein]", "new.script_args=[--token,another]")
    run = product.run("paired", "script=train.py", *sides, "steps=2", "budget_s=0.001")
    assert [own[1] for own in seen(product.folder)] == ["letmein", "another"], run.stderr
    assert "letmein" not in all_text(run.out) and "another" not in all_text(run.out)


@pytest.mark.parametrize(
    ("line", "multirun"),
    [
        ("model=glob(gpt2*) new.model.layers=1,2 env.NCCL_ALGO=Ring,Tree", True),
        ("+suite=memory model.layers=1,2 ~env base.optimizer=sgd", False),
    ],
)
def test_paired_leaves_sweeps_without_secrets_as_they_are(line, multirun):
    assert Concealer().paired_words(line.split(), multirun) == line.split()


def test_a_model_gets_the_secret_among_its_arguments(product):
    (product.folder / "mine.py").write_text(
        "import torch\ndef load(token):\n    assert token[::-1] == 'hsifdrows'\n"
        "    return torch.nn.Linear(2, 2), (torch.ones(2, 2),)\n"
    )
    run = product.run("model._target_=mine.load", "model.token=${oc.env:MY_TOKEN}", "steps=2")
    assert run.record["status"] == "ok" and "swordfish" not in all_text(run.out)


def concealed(*words, multirun=False):
    """The request, which a saved copy and each point's own command must give again."""
    request = read_request(["script=train.py", *words], multirun=multirun)
    Path("request.json").write_text(saved.request_text(request))
    assert saved.load_request(Path()) == request
    for point in request.points if "launcher=slurm" not in words else ():
        assert read_request(point.arguments).shared.script_args == point.config.script_args
    return request


@pytest.mark.parametrize(
    ("line", "secret", "arguments"),
    [
        ("script_args=[--hf_token,letmein]", "letmein", "--hf_token letmein"),
        ("script_args=[--wandb-key=letmein]", "letmein", "--wandb-key=letmein"),
        ("script_args=[+db.password=1234]", "1234", "+db.password=1234"),
        ("script_args=[--my-key,0a1b2c3d4e5f6a7b]", "0a1b2c3d", "--my-key 0a1b2c3d4e5f6a7b"),
        ("script_args=[logger.token=letmein]", "letmein", "logger.token=letmein"),
        ("script_args=[--authToken,letmein]", "letmein", "--authToken letmein"),
        ("\"script_args=--a 1 --password 'let me in'\"", "let me", "--a 1 --password 'let me in'"),
        (f"script_args=[{HUB}]", HUB, HUB),
        ("script_args=[--db,pg://me:letmein@h/x]", "letmein", "--db pg://me:letmein@h/x"),
        ("script_args=[pg://me:l@tmein@h]", "tmein", "pg://me:l@tmein@h"),
        ("script_args=[https://letmein:@h]", "letmein", "https://letmein:@h"),
        ("script_args=[https://h/x?a=1&sig=letmein]", "letmein", "https://h/x?a=1&sig=letmein"),
        ("""'script_args=[{"api_key": "letmein"}]'""", "letmein", """'{"api_key": "letmein"}'"""),
        ("script_args=[--env=HF_TOKEN=letmein]", "letmein", "--env=HF_TOKEN=letmein"),
        # The shell has filled in $DB_PASSWORD.
        ("script_args=[-p,hunter2]", "hunter2", "-p hunter2"),
        ("script_args=[-p,${oc.env:MY_TOKEN}]", "swordfish", "-p swordfish"),
        ("script_args=[-p,${secret:PLAIN}]", "opensesame", "-p opensesame"),
        ("script_args=[--token,${oc.env:PLAIN}]", "opensesame", "--token opensesame"),
        ("script_args=[pg://${oc.env:WHO}:letmein@h]", "letmein", "pg://me:letmein@h"),
        ("script_args=[--token,${vars.a}] vars.a=letmein", "letmein", "--token letmein"),
        ("script_args=[-p=${vars.password}] vars.password=letmein", "letmein", "-p=letmein"),
        ("script_args=[${vars.a}] vars.a=${oc.env:MY_TOKEN}", "swordfish", "swordfish"),
    ],
)
def test_a_secret_in_a_scripts_arguments_is_passed_on_and_not_saved(line, secret, arguments):
    request = concealed(*shlex.split(line))
    assert secret not in saved.request_text(request).replace(request.home, "") + repr(request)
    with exported(request.secrets):
        assert list(revealed(request.shared.script_args)) == shlex.split(arguments)
    assert not [name for name in os.environ if name.startswith("ORCHESTRATOR_SECRET")]


@given(st.text(st.sampled_from("aZ9 '\"\\,:=[]{}$#@é"), max_size=8).map("qq{}zz".format))
def test_any_password_comes_back_as_it_was_typed(password):
    if "${" not in password:
        request = concealed(f"script_args=[--password,{quoted(password)},--lr,1]")
        assert "qq" not in repr(request.points) and list(request.secrets.values()) == [password]


def test_what_only_resembles_a_secret_stays_in_the_case():
    line = (
        "--eos_token end --pad_token_id 0 --mask-token [MASK] --tokenizer gpt2 --max_tokens 4096 "
        "--label_key text --token_dropout 0.1 --use_auth_token true --token --password_file pw.txt "
        "--private_key /tmp/id --metric ndcg:top@10 --repo git@host:a/b --run sk-learn-baseline-"
        "with-a-long-name --url http://host:80/a@b?author=me --first_pass greedy "
        "--checkpoint_key teacher --cond_stage_key txt --n_token 267735 --blank_token _ --key jpg "
        "--weights_key model.layers.0.self_attn --cache_key 9f86d081884c7d659a2feaa0c55ad015"
    )
    request = concealed(f"script_args={line}")
    assert list(request.shared.script_args) == line.split() and not request.secrets


def test_different_secrets_stay_different_cases():
    request = concealed("script_args=[--token,one],[--token,two],[--token,one]", multirun=True)
    assert [point.config.script_args[1] for point in request.points] == [
        f"${{secret:ORCHESTRATOR_SECRET_TOKEN{number}}}" for number in ("", "_2", "")
    ]


@pytest.mark.parametrize("value", ["${oc.env:PLAIN}", "${secret:PLAIN}"])
def test_env_takes_a_secret_from_the_shell(value):
    assert concealed(f"env.HF_TOKEN={value}").shared.env == {"HF_TOKEN": "${secret:PLAIN}"}


@pytest.mark.parametrize(
    "word", [f"model.id={HUB}", "model.revision=${oc.env:DB_PASSWORD}", "model.id=${secret:PLAIN}"]
)
def test_a_setting_that_planning_needs_cannot_be_a_secret(word):
    with pytest.raises(RequestError, match=r"model\.\w+ holds what looks like a secret") as refusal:
        read_request(["model=hf", "model.id=gpt2", word])
    assert HUB not in str(refusal.value) and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "name", "value"),
    [
        ("model.id", "PRIVATE_MODEL", "acme/llama3-8b-sft"),
        ("model.revision", "MODEL_KEY", "607a30d783dfa663caf39e06633721c8d4cfcd7e"),
        ("out", "JIRA_KEY", "PERF-1234"),
        ("launcher.account", "AUTH_USER", "alice123"),
        ("launcher.job_name", "NAME", "sweep:fsdp@h100"),
    ],
)
def test_planning_takes_what_only_resembles_a_secret(monkeypatch, key, name, value):
    monkeypatch.setenv(name, value)
    words = ["model=hf", "model.id=gpt2", "launcher=slurm", f"{key}=${{oc.env:{name}}}"]
    assert attrgetter(key)(read_request(words).shared) == value


def test_a_stored_run_with_a_secret_in_env_still_opens():
    text = saved.request_text(read_request(["model=gpt2", "env.A=x"]))
    Path("request.json").write_text(text.replace('"A"', '"PGPASSWORD"'))
    assert Amendment().apply(saved.load_request(Path())).shared.env == {"PGPASSWORD": "x"}


def test_a_job_script_takes_its_secrets_from_the_jobs_environment(tmp_path):
    (tmp_path / "srun").write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "print(json.dumps([sys.argv[4], *map(os.getenv, ['A', 'HF_TOKEN', 'API_KEY'])]))"
    )
    (tmp_path / "srun").chmod(0o755)
    lines = ["export A='${oc.env:MY_TOKEN}'", "HF_TOKEN=letmein; export HF_TOKEN"]
    lines.append("export API_KEY=$(echo computed)")
    setup = f"launcher.setup=[{','.join(map(quoted, lines))}]"
    asked = concealed("launcher=slurm", setup)
    request = Amendment(["launcher.srun_args=--container-env=PASSWORD=sesame"]).apply(asked)
    script = sbatch.script(request, tmp_path, [0], 1)
    stored = script + saved.request_text(request)
    assert not [value for value in ("swordfish", "letmein", "sesame") if value in stored]
    environ = SHELL | asked.secrets | request.secrets | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    done = subprocess.run(["/bin/bash", "-c", script], env=environ, capture_output=True)
    passed = ["--container-env=PASSWORD=sesame", "swordfish", "letmein", "computed"]
    assert json.loads(done.stdout) == passed


@pytest.mark.parametrize("piece", ["a:b,", "://a:", "?a-", "eyJ-", "a", "'a:"])
def test_no_output_makes_the_search_for_secrets_slow(piece):
    text, began = piece * (2**18 // len(piece)), time.process_time()
    assert redacted(f"{text} {HUB}", {}) == f"{text} (hidden)" and time.process_time() - began < 2
