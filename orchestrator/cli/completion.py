"""Tab completion for the console script, with Hydra's -sc install=SHELL and -sc query=SHELL."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..benchmarks.registry import GROUPS
from ..config.compose import compose
from ..config.parse import kind_in, schema_for
from ..config.sources import group_names, options
from ..errors import RequestError, suggest
from ..settings.parser import settings_of
from ..workloads.userfiles import user_path
from .command import Command

_BASH = """\
_orchestrator() {{
  local typed=${{COMP_LINE:0:COMP_POINT}}
  mapfile -t COMPREPLY < <(COMP_LINE=$typed {python} -sc query=bash 2>/dev/null)
  [[ ${{#COMPREPLY[@]}} == 1 && $COMPREPLY == *[=.] ]] && compopt -o nospace
  return 0
}}
complete -o default -F _orchestrator orchestrator"""
_SCRIPTS = {
    "install=bash": _BASH,
    "install=zsh": "autoload -U +X compinit bashcompinit && compinit && bashcompinit\n"
    "complete -o nospace -o default -C {zsh_query} orchestrator",
    "install=fish": "complete -c orchestrator -a {fish_query}",
    "uninstall=bash": "complete -r orchestrator",
    "uninstall=zsh": "compdef -d orchestrator",
    "uninstall=fish": "complete -e -c orchestrator",
}
_QUERIES = ("query=bash", "query=zsh", "query=fish")


def complete_shell(
    words: Sequence[str], commands: Mapping[str, Command], flags: Iterable[str]
) -> None:
    asked, python = words[0] if words else "", shlex.join([sys.executable, "-m", "orchestrator"])
    if asked in _SCRIPTS:
        zsh = shlex.quote(f"{python} -sc query=zsh --")
        fish = shlex.quote(f"(env COMP_LINE=(commandline -cp) {python} -sc query=fish)")
        return print(_SCRIPTS[asked].format(python=python, zsh_query=zsh, fish_query=fish))
    if asked not in _QUERIES:
        raise RequestError(f"--shell-completion takes one argument. {suggest(asked, _SCRIPTS)}")
    *before, word = re.split(r"\s+", os.getenv("COMP_LINE", "").lstrip())[1:] or [""]
    candidates = set(_candidates(before, word, commands, flags))
    for match in sorted(own for own in candidates if own.startswith(word)):
        # Bash replaces only what follows the =.
        print(match.partition("=")[2] if "=" in word and asked == "query=bash" else match)


def _candidates(
    before: Sequence[str], word: str, commands: Mapping[str, Command], flags: Iterable[str]
) -> Iterable[str]:
    if word.startswith("-"):
        return flags
    pairs = itertools.pairwise(part for own in before for part in own.split("=", 1))
    folders = [user_path(value) for flag, value in pairs if flag in ("--config-dir", "-cd")]
    keys = {group: list(options(group, folders)) for group in (*group_names(folders), *GROUPS)}
    command = commands.get(before[0]) if before else None
    if command is not None and before[0] == "describe":
        return itertools.chain(*keys.values())
    if command is None or before[0] == "paired":
        keys |= _config_keys([own for own in before if "=" in own and own[0] != "-"], folders)
    else:
        keys = {}
    keys |= _keys_of(command.options) if command and command.options else {}
    (plus,), key = re.findall(r"^\+*", word), word.lstrip("+").partition("=")[0]
    if "=" in word:
        done = word[: max(word.rfind(","), word.find("=")) + 1]
        return (done + value for value in keys.get(key, ()))
    return [*(() if before else commands), *(f"{plus}{name}=" for name in keys)]


def _config_keys(words: Sequence[str], folders: Sequence[Path]) -> dict[str, list[str]]:
    """Those of the workload and the options that are chosen so far. In a sweep, of the first."""
    chosen = [word.split(",")[0] for word in words if word.lstrip("+").split("=")[0] in GROUPS]
    tree = compose(chosen, folders)
    keys = _keys_of(kind_in(tree).config)
    for group in GROUPS.keys() & tree.keys():
        keys |= _keys_of(schema_for(group, tree[group]), f"{group}.")
    return keys


def _keys_of(schema: Any, prefix: str = "") -> dict[str, list[str]]:
    return {
        prefix + name: ["true", "false"] if item.scalar is bool else list(item.choices)
        for name, item in settings_of(schema).items()
    }
