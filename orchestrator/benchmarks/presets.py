"""The values of the built-in presets, so that a name can show what was changed from them."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ..settings.parser import settings_of, show
from ..settings.yaml_files import LOADER

_CONF = Path(__file__).parents[1] / "conf"


@cache
def _built_in(group: str) -> dict[str, Path]:
    return {path.stem: path for path in (_CONF / group).glob("*.yaml")}


@cache
def _written(group: str, name: str) -> dict[str, Any]:
    file = _built_in(group).get(name)
    return (file and yaml.load(file.read_text(encoding="utf-8"), LOADER)) or {}


@cache
def _values(group: str, name: str, schema: Any) -> dict[str, str]:
    values = {key: own.default for key, own in settings_of(schema).items() if not own.required}
    values |= _written(group, name)
    return {f"{group}.{key}": show(value) for key, value in values.items()}


def preset_values(group: str, name: str, tag: str, specs: Mapping[str, Any]) -> dict[str, str]:
    """Under the keys that users type. It is empty for a preset of the user's own."""
    schema = specs.get(_written(group, name).get(tag, ""))
    return {} if schema is None else _values(group, name, schema)
