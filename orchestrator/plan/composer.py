"""Composes many configs quickly. Hydra needs tenths of a second for one."""

import copy
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .compose import compose
from .groups import GROUPS
from .overrides import split, value_of
from .sources import group_names

# `name` and `family` decide what a group is, and numbers index lists.
_PLAIN_KEY = re.compile(r"(?!hydra\b)([A-Za-z_]\w*\.)*(?!(name|family)$)[A-Za-z_]\w*")


class Composer:
    """Hydra composes each choice of groups once. Plain values are then set on a copy."""

    def __init__(self, config_dirs: Sequence[Path], config_name: str | None) -> None:
        self._config_dirs, self._config_name = config_dirs, config_name
        self._groups = {*GROUPS, *group_names(config_dirs)}
        self._trees: dict[tuple[str, ...], dict[Any, Any]] = {}

    def compose(self, words: Sequence[str]) -> dict[Any, Any]:
        choices, values = [], []
        for word in words:
            key, text = ("", "") if word.startswith("~") else split(word)
            if key in self._groups:
                choices.append(word)
            elif _PLAIN_KEY.fullmatch(key) and not text.startswith("{"):
                values.append((key, value_of(key, text)))
            else:
                return self._by_hydra(words)
        tree = self._by_hydra(choices)
        return tree if all(put(tree, *item) for item in values) else self._by_hydra(words)

    def _by_hydra(self, words: Sequence[str]) -> dict[Any, Any]:
        key = tuple(words)
        if not self._config_dirs and self._config_name is None:
            return copy.deepcopy(_from_built_in(key))
        if key not in self._trees:
            self._trees[key] = compose(words, self._config_dirs, self._config_name)
        return copy.deepcopy(self._trees[key])


@functools.lru_cache(maxsize=1024)
def _from_built_in(words: tuple[str, ...]) -> dict[Any, Any]:
    """The package's own files do not change between the runs of a script, as a user's may."""
    return compose(words)


def put(tree: dict[Any, Any], key: str, value: Any) -> bool:
    """Sets a dotted key, unless something other than a mapping is in the way."""
    *parents, last = key.split(".")
    for name in parents:
        if tree.get(name) is None:
            tree[name] = {}
        tree = tree[name]
        if not isinstance(tree, dict):
            return False
    tree[last] = value
    return True
