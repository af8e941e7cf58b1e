"""`list` and `describe`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..analysis.table import labelled
from ..errors import RequestError, suggest
from ..plan.composer import Composer
from ..plan.groups import GROUPS, WORKLOADS
from ..plan.parse import complete, parse, schema_for
from ..plan.settings import Setting, settings_of, show
from ..plan.sources import description, options
from ..plan.suite import read_suite
from ..workloads.base import WorkloadError
from ..workloads.models.sizes import ModelSpec
from ..workloads.ops.packages import how_to_install
from ..workloads.ops.specs import OpSpec
from .terminal import display


def list_all(config_dirs: Sequence[Path], as_json: bool) -> None:
    Composer(config_dirs, None).compose([])
    groups = {
        group: {name: description(path) for name, path in options(group, config_dirs).items()}
        for group in (*GROUPS, "suite")
    }
    if as_json:
        print(json.dumps(groups, indent=2))
        return
    for group, entries in groups.items():
        print(f"{group}=")
        display(labelled([(f"  {name}", text) for name, text in entries.items()], label_width=22))
        print()
    print("`python -m orchestrator describe NAME` shows the arguments of each.")


def describe(
    word: str, overrides: Sequence[str], config_dirs: Sequence[Path], as_json: bool
) -> None:
    """A name that two groups have is described for both; as JSON, for the first."""
    for number, match in enumerate(_find(word, config_dirs)[: 1 if as_json else None]):
        print(end="\n" * bool(number))
        _describe(*match, overrides, config_dirs, as_json)


def _describe(
    group: str,
    name: str,
    path: Path,
    overrides: Sequence[str],
    config_dirs: Sequence[Path],
    as_json: bool,
) -> None:
    if group == "suite":
        return _describe_suite(name, path, as_json)
    composed = Composer(config_dirs, None).compose(
        [f"{group}={name}", *["op=add"] * (group == "timer"), *overrides]
    )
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
            facts |= {"dims": spec.layout.dims, "variants": spec.variants}
            facts |= {
                "core": spec.layout.core,
                "comprehensive": [*spec.layout.core, *spec.layout.more],
            }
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
    display(labelled([(f"{group}={name}", description(path))]))
    if parameters := facts.pop("parameters"):
        print(f"{parameters:,} parameters")
    if facts:
        display(labelled([(f"  {key}", _listed(value)) for key, value in facts.items()]))
    if settings:
        print()
        show_settings(settings, values, f"{group}.")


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
    display(labelled([(f"suite={name}", description(path))]))
    lines = (" ".join(f"{key}={value}" for key, value in point.items()) for point in points)
    display(
        labelled([(f"  {number}", line) for number, line in enumerate(lines, 1)], label_width=5)
    )


def _listed(value: Any) -> str:
    return value if isinstance(value, str) else " ".join(map(show, value))


def show_settings(settings: Iterable[Setting], values: Mapping[str, Any], prefix: str = "") -> None:
    for item in settings:
        value = "(required)" if values[item.name] == "???" else show(values[item.name])
        display(f"  {prefix}{item.name}={value}")
        display(labelled([("", f"{item.doc} Takes {item.accepts}.")], label_width=5))


def _find(word: str, config_dirs: Sequence[Path]) -> list[tuple[str, str, Path]]:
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
        raise RequestError(f"Unknown group '{wanted_group}'. {suggest(wanted_group, GROUPS)}")
    if not matches:
        names = [name for _, name, _ in entries]
        raise RequestError(f"Nothing is called '{wanted}'. {suggest(wanted, names)}")
    return matches
