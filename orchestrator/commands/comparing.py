"""`compare` and `paired`."""

import math
from collections.abc import Mapping, Sequence

from ..analysis.plaintext import printable
from ..comparison import documents, gate, paired, terminal
from ..comparison.gate import Comparison
from ..comparison.policy import Policy, read_policy
from ..comparison.sides import Side, find_python
from ..errors import RequestError
from ..records import folder
from ..workloads.userfiles import user_path
from .keys import choice, read_words
from .reading import read_entries, warnings_shown
from .terminal import complain

FORMATS = {"text": terminal.render, "markdown": documents.as_markdown, "json": documents.as_json}
DEFAULT_BUDGET_S = 600.0
_OF_PAIRED = ("policy", "format", "budget_s", "out", "dry_run")
_NOT_PAIRED = ("replicates", "search", "launcher")


def compare(words: Sequence[str]) -> int:
    names, given = read_words("compare", words, ("policy", "along", "baseline", "format"))
    form, policy = _form_and_policy(given)
    paths = list(map(user_path, names))
    if "baseline" in given and "along" not in given:
        raise RequestError("baseline= goes with along=, for example: along=executor baseline=eager")
    with warnings_shown():
        if "along" in given and len(paths) == 1:
            entries = read_entries(paths[0])
            result = gate.along_an_axis(entries, given["along"], given.get("baseline"), policy)
        elif "along" not in given and len(paths) == 1 and (paths[0] / folder.PAIRED).exists():
            result = paired.compare_rounds(paths[0], policy)
        elif "along" not in given and len(paths) == 2:
            base, new = map(read_entries, paths)
            homes = {path.resolve().parent for path in paths}
            sides = {path.resolve().name for path in paths} == set(folder.SIDES)
            in_rounds = sides and len(homes) == 1 and (homes.pop() / folder.PAIRED).exists()
            result = gate.of_two_runs(base, new, policy or Policy(), in_rounds)
        else:
            raise RequestError(
                "compare takes two results, as in `compare runs/main runs/mine`, or one and an "
                "axis, as in `compare runs/sweep along=executor`."
            )
    return _show(result, form)


def run_paired(words: Sequence[str], flags: Sequence[str]) -> int:
    """`flags` go to both sides."""
    given: dict[str, str] = {}
    shared: dict[str, str] = {}
    own: dict[str, dict[str, str]] = {name: {} for name in folder.SIDES}
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        side, _, rest = key.partition(".")
        if not equals:
            raise RequestError(f"paired takes only key=value words, and '{word}' is none.")
        name = rest if side in own else key
        if name.partition(".")[0] in _NOT_PAIRED:
            raise RequestError(
                f"paired launches its own rounds on this machine, and takes no {key}."
            )
        if side in own and (name in _OF_PAIRED or not name):
            raise RequestError(f"{key} is no setting of one side.")
        own.get(side, given if key in _OF_PAIRED else shared)[name] = value
    form, _ = _form_and_policy(given)
    base, new = (_side(name, shared | values, flags) for name, values in own.items())
    if choice("dry_run", given.get("dry_run", "false"), ("true", "false")) == "true":
        print(*map(printable, paired.dry_run(base, new)), sep="\n")
        return 0
    if not any(own.values()):
        complain("note: No key starts with base. or new., so both sides are the same.")
    out = str(user_path(given["out"])) if given.get("out") else None
    file = user_path(given["policy"]) if "policy" in given else None
    with warnings_shown():
        return _show(paired.run_in_turns(base, new, out, file, _budget(given), complain), form)


def _side(name: str, values: dict[str, str], flags: Sequence[str]) -> Side:
    python, home = values.pop("python", None), user_path(values.pop("dir", "."))
    if not home.is_dir():
        raise RequestError(f"{name}.dir={home} is not a folder.")
    words = [*flags, *(f"{key}={value}" for key, value in values.items())]
    if not words:
        raise RequestError(
            "paired needs a workload, as in: paired +model=gpt2 new.executor=compile"
        )
    if python is None:
        return Side(name, words, home=home)
    return Side(name, words, find_python(python, f"{name}.python"), home)


def _budget(given: Mapping[str, str]) -> float:
    try:
        seconds = float(given.get("budget_s", DEFAULT_BUDGET_S))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise RequestError(f"budget_s={given['budget_s']} must be a number of seconds above 0.")
    return seconds


def _form_and_policy(given: Mapping[str, str]) -> tuple[str, Policy | None]:
    form = choice("format", given.get("format", "text"), FORMATS)
    return form, read_policy(user_path(given["policy"])) if "policy" in given else None


def _show(result: Comparison, form: str) -> int:
    print(FORMATS[form](result))
    return int(bool(result.faults))
