"""`list` and `describe`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..benchmarks.registry import GROUPS, WORKLOADS
from ..config.compose import Composer
from ..config.parse import complete, parse, schema_for
from ..config.sources import Dirs, description, options
from ..config.suite import read_suite
from ..display.tables import labelled
from ..errors import RequestError, did_you_mean, suggest
from ..settings.parser import settings_of, show
from ..workloads.base import WorkloadError
from ..workloads.models.base import ModelSpec
from ..workloads.ops.packages import how_to_install
from ..workloads.ops.specs import OpSpec
from .command import Command, emit, setting_lines

_OWN = "Add a folder of your own configs with --config-dir."


def list_all(words: list[str], flags: argparse.Namespace) -> int:
    if words:
        raise RequestError(f"list does not take '{words[0]}'.")
    Composer(flags.config_dir, None).compose([])
    groups = {
        group: {name: description(path) for name, path in options(group, flags.config_dir).items()}
        for group in (*GROUPS, "suite")
    }
    if flags.json:
        print(json.dumps(groups, indent=2))
        return 0
    for group, entries in groups.items():
        emit([f"{group}=", *labelled(((f"  {k}", v) for k, v in entries.items()), 22), ""])
    print("`python -m orchestrator describe NAME` shows the settings of each.")
    return 0


def describe(words: list[str], flags: argparse.Namespace) -> int:
    """A name that two groups have is described for both; as JSON, for the first."""
    if not words or any("=" not in word for word in words[1:]):
        raise RequestError("describe takes one name, for example: describe gpt2")
    for number, match in enumerate(_find(words[0], flags.config_dir)[: 1 if flags.json else None]):
        print(end="\n" if number else "")
        _describe(*match, words[1:], flags.config_dir, flags.json)
    return 0


def _describe(
    group: str, name: str, path: Path, overrides: Sequence[str], config_dirs: Dirs, as_json: bool
) -> None:
    if group == "suite":
        return _describe_suite(name, path, as_json)
    # A group's settings can be completed only beside a workload that has the group.
    workload = ["op=add"] if group == "timer" else []
    composed = Composer(config_dirs, None).compose([f"{group}={name}", *workload, *overrides])
    values = complete(composed)[group]
    schema = schema_for(group, values)
    hidden = ("name", "extras", GROUPS[group].tag)
    settings = [item for item in settings_of(schema).values() if item.name not in hidden]
    facts: dict[str, Any] = {"parameters": None}
    if group in WORKLOADS and "???" not in values.values():
        spec = getattr(parse(composed), group)
        if isinstance(spec, ModelSpec):
            facts["parameters"] = _count(spec)
        elif isinstance(spec, OpSpec):
            facts |= {"dims": spec.layout.dims, "variants": spec.variants, "core": spec.layout.core}
            facts["comprehensive"] = [*spec.layout.core, *spec.layout.more]
    if as_json:
        arguments = {
            item.name: {
                "default": None if values[item.name] == "???" else values[item.name],
                "required": values[item.name] == "???",
                "accepts": item.accepts,
                "doc": item.doc,
            }
            for item in settings
        }
        entry = {"name": name, "group": group, "description": description(path)}
        print(json.dumps(entry | facts | {"arguments": arguments}, indent=2))
        return
    emit(labelled([(f"{group}={name}", description(path))]))
    if parameters := facts.pop("parameters"):
        print(f"{parameters:,} parameters")
    if facts:
        emit(labelled([(f"  {key}", _listed(value)) for key, value in facts.items()]))
    if settings:
        emit(["", *setting_lines(schema, {s.name: values[s.name] for s in settings}, f"{group}.")])


def _count(spec: ModelSpec) -> int | None:
    try:
        return spec.count_parameters()
    except ModuleNotFoundError as error:
        advice = " and ".join(map(how_to_install, spec.packages))
        raise RequestError(f"{error}. To install it, {advice}") from None
    except (WorkloadError, OSError, ValueError) as error:
        raise RequestError(f"Cannot build the model: {str(error).splitlines()[0]}") from None


def _describe_suite(name: str, path: Path, as_json: bool) -> None:
    points = read_suite(path).points({})
    if as_json:
        entry = {"name": name, "group": "suite", "description": description(path)}
        print(json.dumps(entry | {"arguments": {}, "points": points}, indent=2))
        return
    emit(labelled([(f"suite={name}", description(path))]))
    lines = (" ".join(f"{key}={value}" for key, value in point.items()) for point in points)
    emit(labelled([(f"  {number}", line) for number, line in enumerate(lines, 1)], label_width=5))


def _listed(value: Any) -> str:
    return value if isinstance(value, str) else " ".join(map(show, value))


def _find(word: str, config_dirs: Dirs) -> list[tuple[str, str, Path]]:
    """The options that `word` names, as NAME or as GROUP=NAME."""
    wanted_group, _, wanted = word.lstrip("+").replace("/", "=").rpartition("=")
    entries = [
        (group, name, path)
        for group in (*GROUPS, "suite")
        for name, path in options(group, config_dirs).items()
        if wanted_group in ("", group)
    ]
    matches = [entry for entry in entries if entry[1].lower() == wanted.lower()]
    if not entries:
        hint = suggest(wanted_group, GROUPS)
        raise RequestError(f"Unknown group '{wanted_group}'. {hint} {_OWN}")
    if not matches:
        hint = did_you_mean(wanted, (name for _, name, _ in entries))
        raise RequestError(f"Nothing is called '{wanted}'.{hint} `list` shows all. {_OWN}")
    return matches


LIST = Command(
    list_all,
    """\
List every model, operator, strategy and other option.

Usage: python -m orchestrator list [--json] [--config-dir DIR]""",
)
DESCRIBE = Command(
    describe,
    """\
Show the settings of one option, such as gpt2 or fsdp.

Usage: python -m orchestrator describe [GROUP=]NAME [KEY=VALUE ...] [--json]""",
)
