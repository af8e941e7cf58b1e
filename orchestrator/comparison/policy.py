"""A policy file: how large a change must be to count, and what fails the gate."""

import fnmatch
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from ..analysis.naming import WORKLOAD_KEYS, Settings, group_of
from ..errors import RequestError, suggest
from ..plan.datafile import as_yaml, cannot_read, check_limits, read_data

FAIL_ON = ("cant_tell", "missing", "changed_loss", "different_hardware")
# Floors are in the units of the summary: ms, bytes and seconds.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
_UNITS: Mapping[str, Mapping[str, float]] = {
    "time": {unit: seconds * 1e3 for unit, seconds in _SECONDS.items()},
    "memory": {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "kB": 1e3, "MB": 1e6, "GB": 1e9},
    "compile": _SECONDS,
}
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")
_AMOUNT = re.compile(r"(\d+(?:\.\d*|,\d\d?)?(?:e[-+]?\d+)?|\.\d+)\s*(\D*)", re.IGNORECASE)
_NUMBER = re.compile(r"\d+\.?\d*(e[-+]?\d+)?", re.IGNORECASE)
_MATCH_KEYS = (
    *WORKLOAD_KEYS, "workload", "id", "strategy", "executor", "variant", "phase", "device", "shape",
    "size", "dtype", "precision", "world_size", "batch_size", "global_batch_size", "seq_len",
    "grad_accum", "checkpointing", "optimizer", "optimizer_impl", "lr", "grad_clip", "warmup",
    "steps", "seed", "timer", "emulate", "env",
)  # fmt: skip


@dataclass(frozen=True)
class Limits:
    """For one case. A threshold of None keeps that figure out of the gate."""

    thresholds: Mapping[str, float | None]
    floors: Mapping[str, float]
    quarantine: str | None = None

    def threshold(self, metric: str) -> float:
        """A figure that is out of the gate still gets a verdict, by the default."""
        own = self.thresholds[metric]
        return DEFAULT_THRESHOLDS[metric] if own is None else own


DEFAULT_THRESHOLDS = {"time": 0.02, "memory": 0.02, "compile": 0.10, "loss": 0.01}
DEFAULTS = Limits(DEFAULT_THRESHOLDS, {"time": 0.0, "memory": 2**20, "compile": 1.0})


@dataclass(frozen=True)
class Rule:
    """`changes` are fields of Limits."""

    match: Mapping[str, re.Pattern[str]]
    changes: Mapping[str, Any]

    def applies(self, case_id: str, settings: Settings) -> bool:
        known = {**settings, "workload": settings[group_of(settings)], "id": case_id}
        return all(key in known and own.fullmatch(known[key]) for key, own in self.match.items())


@dataclass(frozen=True)
class Policy:
    limits: Limits = DEFAULTS
    rules: tuple[Rule, ...] = ()
    fail_on: frozenset[str] = field(default_factory=frozenset)

    def limits_of(self, case_id: str, settings: Settings) -> Limits:
        """Every rule that matches applies, a later one over an earlier."""
        limits = self.limits
        for rule in self.rules:
            if rule.applies(case_id, settings):
                limits = _changed(limits, rule.changes)
        return limits


def read_policy(path: Path) -> Policy:
    text = as_yaml(read_data(path, "policy"))
    try:
        check_limits(text, numbers=False)
        # Every value stays text, so that an id such as 1234e567 is no number.
        if (tree := yaml.load(text, yaml.BaseLoader)) is None:
            raise RequestError("there is nothing. For the defaults, write {}.")
        return _policy(tree)
    except RequestError as error:
        raise RequestError(f"In {path}, {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise cannot_read(path, error) from None


def _policy(tree: Any) -> Policy:
    top = _section(tree, "the top level", ("thresholds", "floors", "fail_on", "cases"))
    chosen = top.get("fail_on")
    listed = dict.fromkeys(map(str, chosen), "true") if isinstance(chosen, list) else chosen
    fail_on = _section(listed, "fail_on", FAIL_ON)
    if not isinstance(cases := top.get("cases") or [], list):
        raise RequestError("`cases` must be a list, with a `- match:` for each rule.")
    return Policy(
        _changed(DEFAULTS, _changes(top, "")),
        tuple(_rule(rule, f"rule {number}") for number, rule in enumerate(cases, start=1)),
        frozenset(key for key, value in fail_on.items() if _flag(value, f"fail_on.{key}")),
    )


def _rule(tree: Any, place: str) -> Rule:
    rule = _section(tree, place, ("match", "thresholds", "floors", "quarantine"))
    if not isinstance(rule.get("match"), dict) or not rule["match"]:
        raise RequestError(f"{place} needs a `match`, for example `match: {{model: gpt2}}`.")
    patterns = {}
    for key, wanted in rule["match"].items():
        if key.partition(".")[0] not in _MATCH_KEYS:
            raise RequestError(f"{place} cannot match on `{key}`. {suggest(key, _MATCH_KEYS)}")
        patterns[key] = _pattern(key, wanted, place)
    if not (changes := _changes(rule, f"{place}'s ")):
        raise RequestError(f"{place} has no `thresholds`, `floors` or `quarantine`.")
    return Rule(patterns, changes)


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
        raise RequestError(f"{place} must match `{key}` on a value, or on a list of values.")
    texts = [one.replace(" ", "") if key == "size" else one for one in options]
    # 1e-4 is stored as 0.0001.
    texts += [str(float(text)) for text in texts if key != "id" and _NUMBER.fullmatch(text)]
    spelled = (fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", text)) for text in texts)
    return re.compile("|".join(spelled), re.IGNORECASE)


def _changes(tree: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if own := _section(tree.get("thresholds"), f"{prefix}thresholds", DEFAULT_THRESHOLDS):
        changes["thresholds"] = {k: _share(v, f"{prefix}thresholds.{k}") for k, v in own.items()}
    if own := _section(tree.get("floors"), f"{prefix}floors", _UNITS):
        changes["floors"] = {k: _floor(v, _UNITS[k], f"{prefix}floors.{k}") for k, v in own.items()}
    if "quarantine" in tree:
        if not isinstance(why := tree["quarantine"], str) or not why:
            raise RequestError(f"{prefix}quarantine must be true, false, or the reason.")
        changes["quarantine"] = (
            None
            if why.lower() in (*_NO, "null", "~", "none", "0")
            else ""
            if why.lower() in _YES
            else why
        )
    return changes


def _changed(limits: Limits, changes: Mapping[str, Any]) -> Limits:
    both = {
        key: {**getattr(limits, key), **changes.get(key, {})} for key in ("thresholds", "floors")
    }
    return replace(limits, **{**changes, **both})


def _section(tree: Any, place: str, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(tree := tree or {}, dict):
        raise RequestError(f"{place} must have keys with values. Its keys are {', '.join(keys)}.")
    for key in (key for key in tree if key not in keys):
        raise RequestError(f"{place} has the unknown key `{key}`. {suggest(key, keys)}")
    return tree


def _flag(value: Any, place: str) -> bool:
    if str(value).lower() not in (*_YES, *_NO):
        raise RequestError(f"{place} must be true or false, and is '{value}'.")
    return value.lower() in _YES


def _amount(value: Any) -> tuple[float, str] | None:
    match = _AMOUNT.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is None or not math.isfinite(amount := float(match[1].replace(",", "."))):
        return None
    return amount, match[2].casefold().replace("\N{GREEK SMALL LETTER MU}", "u")


def _share(value: Any, place: str) -> float | None:
    if str(value).lower() in _NO:
        return None
    amount, unit = _amount(value) or (0.0, "?")
    # A bare 5 could be 5% or 500%.
    if unit != "%" and (unit or amount >= 1):
        raise RequestError(f"{place} is '{value}'. Write a share such as 5% or 0.05, or off.")
    return amount / 100 if unit else amount


def _floor(value: Any, units: Mapping[str, float], place: str) -> float:
    amount, unit = _amount(value) or (1.0, "?")
    scales = {name.lower(): scale for name, scale in units.items()}
    if unit not in scales and (amount or unit):
        raise RequestError(f"{place} is '{value}'. Write a number with one of {', '.join(units)}.")
    return amount * scales.get(unit, 0)
