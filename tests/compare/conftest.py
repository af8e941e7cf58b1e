import json

import pytest

from ..stored import command, save


@pytest.fixture
def compare(tmp_path, capsys):
    """Saves lists of cases as runs, and compares them. `found` is the JSON of that."""

    class Compared:
        def __init__(self, *runs, policy=None, words=()):
            folders = [save(tmp_path / f"run{at}", *cases) for at, cases in enumerate(runs)]
            self._words = ["compare", *folders, *words]
            if policy is not None:
                (tmp_path / "policy.yaml").write_text(policy)
                self._words.append(f"policy={tmp_path / 'policy.yaml'}")
            self.said = command(capsys, *self._words)
            self.status, self.text = self.said.status, self.said.words
            if self.status != 2:
                assert max(map(len, self.said.out.splitlines())) <= 80
                self.found = json.loads(self.as_format("json"))
                self.cases = self.found["cases"]
                self.markdown = self.as_format("markdown")

        def as_format(self, name):
            said = command(capsys, *self._words, f"format={name}")
            assert said.status == self.status
            return said.out

        def verdicts(self, metric="time"):
            return [case[metric]["verdict"] for case in self.cases]

    return Compared
