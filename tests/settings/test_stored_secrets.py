"""What the first release stored of a secret is neither shown nor exported."""

import json
import re

import pandas as pd

import orchestrator

from ..stored import around, command, failing, launches, printed, save

SECRETS = ("pgpw1", "pgpw2", "pgpw3", "ghtok123", "shellpw9", "nodepw77")


def old_run(folder):
    def stored(password):
        env = {"PGPASSWORD": password, "REPO": "https://ghtok123@h/x", "NCCL_ALGO": "Ring"}
        return env, ["model=gpt2", *(f"env.{name}={own}" for name, own in env.items())]

    place = {
        "variables": {"NCCL_PROXY": "bob:shellpw9@proxy"},
        "nodes": [{"host": "a", "variables": {"NCCL_PROXY": "bob:nodepw77@proxy"}}],
    }
    cases = [
        launches(around(ms), env=env, environment=place, record={"arguments": words})
        for ms, (env, words) in ((10, stored("pgpw1")), (20, stored("pgpw2")))
    ]
    failed = failing("error", "Cannot log in with pgpw3.", env=stored("pgpw3")[0])
    return save(folder, *cases, failed), [own for case in (*cases, failed) for own in case]


def test_no_output_has_them_and_the_ids_and_the_file_stay(tmp_path, capsys):
    run, records = old_run(tmp_path / "run")
    before, texts = (run / "results.jsonl").read_bytes(), [printed(records)]
    for words in (("a.csv",), ("a.md",), ("a.json",), ("b.json", "format=github")):
        assert command(capsys, "export", run, tmp_path / words[0], *words[1:]).status == 0
        texts.append((tmp_path / words[0]).read_text())
    assert command(capsys, "report", run).status == 0
    frame = orchestrator.load(run)
    texts += [(run / "report.html").read_text(), frame.to_csv()]
    assert [own for own in SECRETS if own in "".join(texts)] == []
    assert list(pd.read_csv(tmp_path / "a.csv", dtype=str)["id"]) == [r["id"] for r in records]
    shown = r"model=gpt2 env.PGPASSWORD=(\(hidden \w{4}\)) env.REPO=https://\(hidden \w{4}\)@h/x"
    found = [re.match(shown, " ".join(own))[1] for own in frame["arguments"][:10]]
    assert len(set(found)) == 2 and frame["env"][0]["NCCL_ALGO"] == "Ring"
    assert frame["reason"].iloc[-1] == "Cannot log in with (hidden)."
    assert (run / "results.jsonl").read_bytes() == before


def test_cases_that_differ_in_a_secret_are_compared_with_their_like(tmp_path, capsys):
    run, records = old_run(tmp_path / "base")
    said = command(capsys, "compare", run, save(tmp_path / "new", records[::-1]), "--json")
    assert said.status == 0 and json.loads(said.out)["outcome"] == "passed"
    assert [own for own in SECRETS if own in said.out + said.err] == []
