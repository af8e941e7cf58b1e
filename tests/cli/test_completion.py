"""Tab completion, as a real bash asks for it."""

import subprocess
import sys

import pytest

from ..product import Product

# Calls the function that is registered for the command, with the variables that bash would set.
COMPLETE = """
eval "$("$0" -m orchestrator -sc install=bash)"
[[ $(complete -p orchestrator) =~ -F\\ ([^ ]+) ]] || exit 1
COMP_LINE=$1$2 COMP_POINT=${#1}
"${BASH_REMATCH[1]}"
printf '%s\\n' "${COMPREPLY[@]}"
"""


def bash(folder, script, *arguments):
    command = ["bash", "--norc", "-c", script, sys.executable, *arguments]
    environ = Product(folder).environ()
    return subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("res|", "resume"),
        ("--mul|", "--multirun"),
        ("+mod|", "+model="),
        ("+model=gpt2-| steps=3", "gpt2-large gpt2-medium gpt2-tiny gpt2-xl"),
        ("-m +model=gpt2 strategy=ddp,hs|", "ddp,hsdp"),
        ("+model=gpt2 strategy=ddp strategy.buck|", "strategy.bucket_cap_mb="),
        ("+model=gpt2 phase=f|", "forward forward_backward"),
        ("+op=mm shapes|", "shapes= shapes_file="),
        ("export run a.csv table=|", "cases ranks samples"),
        ("--config-dir mine strategy=z|", "zero1 zero2"),
        ("+model=nothing ste|", ""),
    ],
)
def test_what_is_offered_at_the_cursor(tmp_path, line, expected):
    (tmp_path / "mine/strategy").mkdir(parents=True)
    (tmp_path / "mine/strategy/zero2.yaml").write_text("defaults: [fsdp]\n")
    done = bash(tmp_path, COMPLETE, *f"orchestrator {line}".split("|"))
    assert (done.returncode, done.stdout.split()) == (0, expected.split()), done.stderr


def test_it_can_be_uninstalled(tmp_path):
    script = """
    for step in install uninstall; do
      eval "$("$0" -m orchestrator -sc $step=bash)"
      complete -p orchestrator >/dev/null; echo $?
    done
    """
    assert bash(tmp_path, script).stdout.split() == ["0", "1"]
