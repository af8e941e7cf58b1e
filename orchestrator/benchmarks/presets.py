"""The values of the built-in presets, so that a name can show what was changed from them."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..settings.parser import settings_of, show
from ..settings.yaml_files import LOADER

_CONF = Path(__file__).parents[1] / "conf"
# These do not change what is measured, so no case has them.
_NOT_STORED = ("name", "extras")


@cache
def _built_in(group: str) -> dict[str, Path]:
    return {path.stem: path for path in (_CONF / group).glob("*.yaml")}


@cache
def _written(group: str, name: str) -> dict[str, Any]:
    file = _built_in(group).get(name)
    return (file and yaml.load(file.read_text(encoding="utf-8"), LOADER)) or {}


class Preset(NamedTuple):
    """Under the keys that users type. `defaults` hold for the options that a case leaves out."""

    values: Mapping[str, str] = {}
    defaults: Mapping[str, str] = {}


@cache
def _preset(group: str, name: str, schema: Any) -> Preset:
    settings = {key: own for key, own in settings_of(schema).items() if key not in _NOT_STORED}

    def typed(values: Mapping[str, Any]) -> dict[str, str]:
        # YAML has 500000 and 1e-6 where a case has 500000.0 and 1e-06.
        floats = {
            k: float(v) for k, v in values.items() if v is not None and settings[k].scalar is float
        }
        return {f"{group}.{key}": show(value) for key, value in {**values, **floats}.items()}

    defaults = typed({key: own.default for key, own in settings.items() if not own.required})
    written = typed({key: own for key, own in _written(group, name).items() if key in settings})
    return Preset(defaults | written, defaults)


def preset_of(group: str, name: str, tag: str, specs: Mapping[str, Any]) -> Preset:
    """It is empty for a preset of the user's own."""
    schema = specs.get(_written(group, name).get(tag, ""))
    return Preset() if schema is None else _preset(group, name, schema)
