"""A policy file: how large a change must be to count, and what fails the gate."""

import fnmatch
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..benchmarks.changes import DEFAULT_LIMITS, DEFAULT_THRESHOLDS, Limits
from ..benchmarks.labels import Settings
from ..benchmarks.registry import WORKLOADS
from ..errors import RequestError, suggest
from ..results.metrics import METRICS
from ..settings.parser import keyed, parse_settings
from ..settings.yaml_files import as_yaml, cannot_read, check_limits, read_data
from ..workloads.base import setting

FAIL_ON = ("inconclusive", "cant_tell", "missing", "changed_loss", "different_hardware")
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")
_AMOUNT = re.compile(r"(\d+(?:\.\d*|,\d\d?)?(?:e[-+]?\d+)?|\.\d+)\s*(\D*)", re.IGNORECASE)
_NUMBER = re.compile(r"\d+\.?\d*(e[-+]?\d+)?", re.IGNORECASE)
_MATCH_KEYS = (
    *WORKLOADS, "workload", "id", "strategy", "executor", "variant", "phase", "device", "shape",
    "size", "dtype", "precision", "world_size", "batch_size", "global_batch_size", "seq_len",
    "grad_accum", "checkpointing", "optimizer", "optimizer_impl", "lr", "grad_clip", "warmup",
    "steps", "seed", "timer", "emulate", "env", "checkpoint_every", "new_tokens", "duration_s",
    "script_args",
)  # fmt: skip
_GATES = {gate.name: (gate, metric.unit) for metric in METRICS.values() if (gate := metric.gate)}


def _pattern(key: str, wanted: Any, place: str) -> re.Pattern[str]:
    """Any of a list. Only * is special, as names of tests and shapes are full of brackets."""
    options = wanted if isinstance(wanted, list) else [wanted]
    if key == "shape":
        sides = isinstance(wanted, list) and all(re.fullmatch(r"[\d.]+|\*", str(n)) for n in wanted)
        options = [
            "x".join(re.findall(r"(?<![.\d])\d+|\*|scalar", str(one)))
            for one in ([wanted] if sides else options)
        ]
    if not options or not all(isinstance(one, str) and one for one in options):
        raise RequestError(f"{place} needs a value for `{key}`, or a list of values.")
    texts = [one.replace(" ", "") if key == "size" else one for one in options]
    # 1e-4 is stored as 0.0001.
    texts += [str(float(text)) for text in texts if key != "id" and _NUMBER.fullmatch(text)]
    spelled = (fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", text)) for text in texts)
    return re.compile("|".join(spelled), re.IGNORECASE)


def _amount(value: Any) -> tuple[float, str] | None:
    match = _AMOUNT.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is None or not math.isfinite(amount := float(match[1].replace(",", "."))):
        return None
    return amount, match[2].casefold().replace("\N{GREEK SMALL LETTER MU}", "u")


def _thresholds(node: Any, key: str) -> dict[str, float | None]:
    shares: dict[str, float | None] = {}
    for name, value in keyed(node or {}, DEFAULT_THRESHOLDS, f"{key}.").items():
        amount, unit = _amount(value) or (0.0, "?")
        if str(value).lower() in _NO:
            shares[name] = None
        # A bare 5 could be 5% or 500%.
        elif unit != "%" and (unit or amount >= 1):
            raise RequestError(f"{key}.{name} is '{value}'. Write a share, as 5% or 0.05, or off.")
        else:
            shares[name] = amount / 100 if unit else amount
    return shares


def _floors(node: Any, key: str) -> dict[str, float]:
    floors = {}
    for name, value in keyed(node or {}, _GATES, f"{key}.").items():
        units = _GATES[name][1].multiples or {_GATES[name][1].symbol: 1}
        (amount, unit), scales = _amount(value) or (1.0, "?"), {k.lower(): units[k] for k in units}
        if unit not in scales and (amount or unit):
            raise RequestError(f"{key}.{name} is '{value}'. Give it in one of {', '.join(units)}.")
        floors[name] = amount * scales.get(unit, 0)
    return floors


def _fail_on(node: Any, key: str) -> frozenset[str]:
    flags = dict.fromkeys(map(str, node), "true") if isinstance(node, list) else node or {}
    for name, value in keyed(flags, FAIL_ON, f"{key}.").items():
        if str(value).lower() not in (*_YES, *_NO):
            raise RequestError(f"{key}.{name} must be true or false, and is '{value}'.")
    return frozenset(name for name, value in flags.items() if value.lower() in _YES)


def _match(node: Any, key: str) -> dict[str, re.Pattern[str]]:
    for name in node if isinstance(node, dict) else ():
        if name.partition(".")[0] not in _MATCH_KEYS:
            raise RequestError(f"{key} cannot take `{name}`. {suggest(name, _MATCH_KEYS)}")
    return {k: _pattern(k, v, key) for k, v in node.items()} if isinstance(node, dict) else {}


def _quarantine(why: Any, key: str) -> str | bool:
    if not isinstance(why, str) or not why:
        raise RequestError(f"{key} must be true, false, or the reason.")
    return why.lower() not in (*_NO, "null", "~", "none", "0") and (why.lower() in _YES or why)


def _rules(node: Any, key: str) -> tuple["Rule", ...]:
    if not isinstance(node or [], list):
        raise RequestError(f"`{key}` must be a list, with a `- match:` for each rule.")
    rules = [parse_settings(Rule, own or {}, f"rule {n}'s ") for n, own in enumerate(node or [], 1)]
    for at, rule in enumerate(rules, start=1):
        if not rule.match:
            raise RequestError(f"rule {at} needs a `match`, for example `match: {{model: gpt2}}`.")
        if not (rule.thresholds or rule.floors) and rule.quarantine is None:
            raise RequestError(f"rule {at} has no `thresholds`, `floors` or `quarantine`.")
    return tuple(rules)


@dataclass(frozen=True, kw_only=True)
class _Section:
    thresholds: Mapping[str, float | None] | None = setting(
        None, "The relative change that counts.", parse=_thresholds
    )
    floors: Mapping[str, float] | None = setting(None, "The least absolute change.", parse=_floors)


@dataclass(frozen=True, kw_only=True)
class Rule(_Section):
    match: Mapping[str, re.Pattern[str]] | None = setting(None, "Which cases.", parse=_match)
    quarantine: str | bool | None = setting(None, "Keeps them out of the gate.", parse=_quarantine)

    def applies(self, case_id: str, settings: Settings) -> bool:
        known = {**settings, "workload": next(iter(settings.values())), "id": case_id}
        return all(k in known and own.fullmatch(known[k]) for k, own in (self.match or {}).items())


@dataclass(frozen=True, kw_only=True)
class Policy(_Section):
    fail_on: frozenset[str] = setting(frozenset(), "What else fails the gate.", parse=_fail_on)
    cases: tuple[Rule, ...] = setting((), "Rules for some of the cases.", parse=_rules)

    def limits_of(self, case_id: str, settings: Settings) -> Limits:
        """Every rule that matches applies, a later one over an earlier."""
        rules = [rule for rule in self.cases if rule.applies(case_id, settings)]
        thresholds, floors = dict(DEFAULT_LIMITS.thresholds), dict(DEFAULT_LIMITS.floors)
        for section in (self, *rules):
            thresholds |= section.thresholds or {}
            floors |= section.floors or {}
        why = next((r.quarantine for r in reversed(rules) if r.quarantine is not None), False)
        return Limits(thresholds, floors, why if isinstance(why, str) else "" if why else None)


def read_policy(path: Path) -> Policy:
    text = as_yaml(read_data(path, "policy"))
    try:
        check_limits(text, numbers=False)
        # Every value stays text, so that an id such as 1234e567 is no number.
        if (tree := yaml.load(text, yaml.BaseLoader)) is None:
            raise RequestError("There is nothing in it. For the defaults, write {}.")
        return parse_settings(Policy, tree or {})
    except RequestError as error:
        raise RequestError(f"Cannot use {path}: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise cannot_read(path, error) from None
