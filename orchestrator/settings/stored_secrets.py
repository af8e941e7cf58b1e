"""Hides the secrets that the first release stored, in records that are shown or exported."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from ..results.case import Case, digest
from ..results.records import Environment, Result
from .secrets import HIDDEN, REFERENCE, is_named_secret, redacted, with_references, without_secrets


def with_secrets_hidden(records: Iterable[Result]) -> Iterator[Result]:
    """Each keeps its `id`, which its case may no longer give. They must not be written back."""
    # Records share their environment. Keeping each one alive keeps its `id` unique.
    environments: dict[int, tuple[Environment, Environment, set[str]]] = {}
    for record in records:
        if (key := id(stored := record.environment)) not in environments:
            found = set[str]()
            environments[key] = stored, _environment(stored, found), found
        _, environment, of_the_shell = environments[key]
        values = set(of_the_shell)
        case = hidden_case(record.case, values)
        reason = record.reason and redacted(_without(record.reason, values), {})
        if not values:
            yield record if reason == record.reason else record.replace(reason=reason)
            continue
        yield record.replace(
            case=case,
            environment=environment,
            reason=reason,
            arguments=record.arguments and [_argument(w, case, values) for w in record.arguments],
            warnings=_without(record.warnings, values),
            warning_codes=_without(record.warning_codes, values),
        )


def hidden_case(case: Case, values: set[str]) -> Case:
    """Adds the secrets that it finds to `values`."""
    if case.env and (env := _variables(case.env, values)) != case.env:
        # Cases must still differ. The id is a longer hash of the same value.
        marks = {name: f"(hidden {digest(own)[:4]})" for name, own in case.env.items()}
        case = case.replace(env={n: own.replace(HIDDEN, marks[n]) for n, own in env.items()})
    if isinstance(name := case.workload_args.get("id"), str) and (found := _split("", name)[1]):
        values.update(found)
        arguments = _without(case.workload_args, values)
        case = case.replace(workload=_without(case.workload, values), workload_args=arguments)
    return case


def _environment(environment: Any, values: set[str]) -> Any:
    """Also takes one of its `nodes`."""
    hidden = dict(environment)
    if isinstance(variables := environment.get("variables"), dict):
        hidden["variables"] = _variables(variables, values)
    if "nodes" in environment:
        hidden["nodes"] = [_environment(node, values) for node in environment["nodes"]]
    return hidden


def _variables(variables: dict[str, str], values: set[str]) -> dict[str, str]:
    hidden = {}
    for name, value in variables.items():
        hidden[name], found = _split(name, str(value))
        values.update(found)
    return hidden


@functools.lru_cache(maxsize=4096)
def _split(name: str, value: str) -> tuple[str, tuple[str, ...]]:
    """A variable's value as it is shown, and the secrets in it."""
    if is_named_secret(name, value):
        return HIDDEN, (value,)
    found = []

    def hidden(_: str, secret: str) -> str:
        found.append(secret)
        return HIDDEN

    return without_secrets(value, hidden), tuple(found)


def _argument(word: str, case: Case, values: set[str]) -> str:
    key = word.partition("=")[0]
    shown = (case.env or {}).get(key.removeprefix("env."), "")
    return f"{key}={shown}" if "(hidden " in shown else _without(word, values)


def _without(node: Any, values: set[str]) -> Any:
    """A very short value may be any other word too."""
    if isinstance(node, dict):
        return {key: _without(own, values) for key, own in node.items()}
    if isinstance(node, list):
        return [_without(own, values) for own in node]
    if not isinstance(node, str):
        return node
    text = with_references(node, {value: "_" for value in values if len(value) >= 4})
    return node if text == node else REFERENCE.sub(HIDDEN, text)
