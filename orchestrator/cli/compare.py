"""`compare` and `paired`."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

from ..compare import formats, gate, paired
from ..compare.gate import Comparison
from ..compare.paired import Side, find_python
from ..compare.policy import Policy, read_policy
from ..config.hydra_keys import without_hydra_keys
from ..display.text import printable
from ..errors import RequestError
from ..results import folder
from ..settings.parser import parse_settings, settings_of
from ..workloads.base import setting
from ..workloads.userfiles import user_path
from .command import (
    COMPOSING_FLAGS,
    PRINTING_FLAGS,
    Command,
    complain,
    emit,
    read_cases,
    read_options,
    warnings_shown,
)

FORMATS = {"text": formats.render, "markdown": formats.as_markdown, "json": formats.as_json}
_NOT_PAIRED = ("replicates", "search", "launcher")


@dataclass(frozen=True, kw_only=True)
class _GateOptions:
    policy: str | None = setting(None, "A YAML file of thresholds, and of what fails the gate.")
    format: str = setting("text", "How the comparison is printed.", choices=tuple(FORMATS))

    def read_policy(self) -> Policy | None:
        return None if self.policy is None else read_policy(user_path(self.policy))

    def show(self, result: Comparison, as_json: bool) -> int:
        print(FORMATS["json" if as_json else self.format](result))
        return int(bool(result.violations))


@dataclass(frozen=True, kw_only=True)
class CompareOptions(_GateOptions):
    along: str | None = setting(None, "Compare the cases of one run along this setting.")
    baseline: str | None = setting(None, "The value of that setting to compare with.")


@dataclass(frozen=True, kw_only=True)
class PairedOptions(_GateOptions):
    budget_s: float = setting(600.0, "No round starts that would end after this.", above=0)
    out: str | None = setting(None, "Folder for the results. null: a dated one under runs/.")
    dry_run: bool = setting(False, "Print the cases of both sides and run nothing.")


def compare(words: list[str], flags: argparse.Namespace) -> int:
    paths, options = read_options(CompareOptions, words)
    policy = options.read_policy()
    if options.baseline and not options.along:
        raise RequestError("baseline= goes with along=, for example: along=executor baseline=eager")
    with warnings_shown():
        if options.along and len(paths) == 1:
            cases = read_cases(paths[0])
            result = gate.along_an_axis(cases, options.along, options.baseline, policy)
        elif not options.along and len(paths) == 1 and (paths[0] / folder.PAIRED).exists():
            result = paired.compare_rounds(paths[0], policy)
        elif not options.along and len(paths) == 2:
            base, new = map(read_cases, paths)
            homes = {path.resolve().parent for path in paths}
            sides = {path.resolve().name for path in paths} == set(folder.SIDES)
            in_rounds = sides and len(homes) == 1 and (homes.pop() / folder.PAIRED).exists()
            result = gate.of_two_runs(base, new, policy or Policy(), in_rounds)
        else:
            raise RequestError(
                "compare takes two results, as in `compare runs/main runs/mine`, or one and an "
                "axis, as in `compare runs/sweep along=executor`."
            )
    return options.show(result, flags.json)


def run_paired(words: list[str], flags: argparse.Namespace) -> int:
    given: dict[str, str] = {}
    shared: dict[str, str] = {}
    own: dict[str, dict[str, str]] = {name: {} for name in folder.SIDES}
    for word in without_hydra_keys(words, flags.multirun):
        key, equals, value = word.lstrip("+").partition("=")
        side, _, rest = key.partition(".")
        if not equals:
            raise RequestError(f"paired takes only key=value arguments, not '{word}'.")
        name = rest if side in own else key
        if name.partition(".")[0] in _NOT_PAIRED:
            raise RequestError(f"paired runs its own rounds on this machine, and takes no {key}.")
        if side in own and (name in settings_of(PairedOptions) or not name):
            raise RequestError(f"{key} is not a setting of one side.")
        own.get(side, given if key in settings_of(PairedOptions) else shared)[name] = value
    options = parse_settings(PairedOptions, {k: v for k, v in given.items() if v or k != "out"})
    options.read_policy()
    base, new = (_side(name, shared | values, flags) for name, values in own.items())
    if options.dry_run:
        emit(map(printable, paired.dry_run(base, new)))
        return 0
    if not any(own.values()):
        complain("note: No key starts with base. or new., so both sides are the same.")
    out = options.out and str(user_path(options.out))
    file = user_path(options.policy) if options.policy else None
    with warnings_shown():
        result = paired.run_rounds(base, new, out, file, options.budget_s, complain)
    return options.show(result, flags.json)


def _side(name: str, values: dict[str, str], flags: argparse.Namespace) -> Side:
    python, home = values.pop("python", None), user_path(values.pop("dir", "."))
    if not home.is_dir():
        raise RequestError(f"{name}.dir={home} is not a folder.")
    words = [f"--config-dir={path.absolute()}" for path in flags.config_dir]
    words += [f"--config-name={flags.config_name}"] if flags.config_name else []
    words += ["--multirun"] if flags.multirun else []
    words += [f"{key}={value}" for key, value in values.items()]
    if not words:
        raise RequestError("paired needs a workload: paired +model=gpt2 new.executor=compile")
    if python is None:
        return Side(name, words, home=home)
    return Side(name, words, find_python(python, f"{name}.python"), home)


_STATUSES = """\
Exit status: 1 for a regression, 2 for a bad request, else 0. An INCONCLUSIVE
comparison returns 0, or 1 under a policy with fail_on.inconclusive."""
COMPARE = Command(
    compare,
    f"""\
Compare two runs, or the cases of one run along a setting.

Usage: python -m orchestrator compare BASE NEW [OPTION=VALUE ...] [--json]
       python -m orchestrator compare DIR along=executor [baseline=eager]

{_STATUSES}""",
    CompareOptions,
    refuses=(*COMPOSING_FLAGS, *PRINTING_FLAGS),
)
PAIRED = Command(
    run_paired,
    f"""\
Run two configurations in interleaved rounds until there is a verdict.

Usage: python -m orchestrator paired +model=gpt2 new.executor=compile

  KEY=VALUE                      A setting of both sides.
  base.KEY=VALUE, new.KEY=VALUE  A setting of one side.
  new.python=ENV, new.dir=DIR    Another environment, or another checkout.

{_STATUSES}""",
    PairedOptions,
    refuses=PRINTING_FLAGS,
)
