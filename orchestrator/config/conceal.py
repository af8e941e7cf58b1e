"""Takes the secrets out of a config, and leaves references to environment variables."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

from ..errors import RequestError
from ..settings import secrets
from ..settings.parser import show
from .overrides import quoted, split, swept, value_of

# Planning does not look at these. It hands them to the user's code, or to a Slurm job.
PASSED_ON = (
    "script_args", "vars", "env", "optimizer_args", "model.module", "model.inputs",
    "launcher.setup", "launcher.container", "launcher.srun_args", "launcher.sbatch_args",
)  # fmt: skip
# Of the variable that carries a secret which was typed out.
PREFIX = "ORCHESTRATOR_SECRET_"
_FROM_THE_SHELL = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:\s*(\w+)\s*(?:,[^${}]*)?\}")
_TYPED_REFERENCE = re.compile(rf"(?<!\\)(?={secrets.REFERENCE.pattern})")
_TYPED_KEY = re.compile(r"script_args|(vars|env|model|optimizer(_args)?)(\..*)?")
_is_surely_secret = functools.lru_cache(maxsize=4096)(secrets.is_surely_secret)
# The first release refused these in `env`, and ran any other secret, which therefore still runs.
_REFUSED_NAME = re.compile(
    "(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS)_?KEY)(_|$)", re.IGNORECASE
)
_REFUSED_VALUE = re.compile("://[^/]*:[^/]*@")
Spec = TypeVar("Spec")


def unresolved_secrets(node: Any, key: str = "") -> Any:
    """A tree in which interpolating a secret gives its reference."""
    if isinstance(node, dict):
        return {name: unresolved_secrets(own, _below(key, name)) for name, own in node.items()}
    if isinstance(node, list | tuple):
        return [unresolved_secrets(own, key) for own in node]
    if not isinstance(node, str):
        return node
    if "${secret:" in secrets.REFERENCE.sub("", node):
        raise RequestError(f"In {key}, ${{secret:NAME}} takes the name of an environment variable.")

    def kept(match: re.Match[str]) -> str:
        name, before = match[1], node[: match.start()]
        nested = before.count("${") > before.count("}")
        secret = name in os.environ and secrets.is_secret(name, os.environ[name])
        return secrets.reference(name) if secret and not nested else match[0]

    passed_on = f"{key}.".startswith(tuple(f"{own}." for own in PASSED_ON))
    return _TYPED_REFERENCE.sub(r"\\", _FROM_THE_SHELL.sub(kept, node) if passed_on else node)


class Concealer:
    """For all configs of one command, so that different secrets get different variables."""

    def __init__(self) -> None:
        # The variables that the command must set itself, for the secrets that were typed out.
        self.typed: dict[str, str] = {}
        self._names = secrets.shell_secrets(os.environ)
        self._interpolated: dict[str, str] = {}

    def config(self, spec: Spec, composed: object, key: str = "") -> Spec:
        """`spec` is the dataclass for `key`, and `composed` what it was made from."""
        read = (name for name in _FROM_THE_SHELL.findall(repr(composed)) if os.getenv(name))
        self._interpolated = {os.environ[name]: name for name in read}
        # What one setting shows to be a secret may have been copied into an earlier one.
        known, concealed = len(self._names), self._spec(spec, key)
        return concealed if len(self._names) == known else self._spec(concealed, key)

    def paired_words(self, words: Sequence[str], multirun: bool) -> list[str]:
        sweep = multirun or any(re.match(r"\+*((base|new)\.)?suite=", word) for word in words)
        return [self.word(word, sweep) for word in words]

    def word(self, word: str, sweep: bool = False) -> str:
        """An override that gives the same config without naming a secret."""
        key, text = split(word) if "=" in word[1:] else ("", "")
        own = re.sub(r"^(base|new)\.", "", key)
        chooses = own in ("model", "optimizer") and not text.startswith("{")
        if chooses or not _TYPED_KEY.fullmatch(own):
            return word
        values = [value_of(own, one) for one in (swept(own, text) if sweep else [text])]
        concealed = [self._value(value, own) for value in values]
        return word if concealed == values else f"{key}={','.join(map(_as_typed, concealed))}"

    def _spec(self, spec: Any, key: str) -> Any:
        changes = {}
        for name, value in vars(spec).items():
            below = _below(key, name)
            if is_dataclass(value):
                changes[name] = self._spec(value, below)
            elif below in PASSED_ON:
                changes[name] = self._value(value, below)
            else:
                self._refuse_secrets(value, below)
        changes = {name: own for name, own in changes.items() if own != getattr(spec, name)}
        return replace(spec, **changes) if changes else spec

    def _value(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: self._value(own, _below(key, name)) for name, own in value.items()}
        if isinstance(value, list | tuple):
            if not all(isinstance(own, str) for own in value):
                return type(value)(self._value(own, key) for own in value)
            words = [secrets.with_references(own, self._names) for own in value]
            # A line of shell may go on after NAME=VALUE.
            if key == "launcher.setup":
                return tuple(secrets.without_secrets(own, self._reference) for own in words)
            return type(value)(secrets.without_secret_arguments(words, self._reference))
        if value is None:
            return None
        group, _, name = key.rpartition(".")
        text = secrets.with_references(show(value), self._names)
        if group == "env":
            text = self._variable(name, text)
        elif secrets.is_secret_option(name, text):
            text = self._reference(name, text)
        else:
            text = secrets.without_secrets(text, self._reference)
        return value if text == show(value) else text

    def _variable(self, name: str, text: str) -> str:
        def reference(_: str, value: str) -> str:
            refused = _REFUSED_NAME.search(name) or _REFUSED_VALUE.search(text)
            if refused and not self._is_in_the_shell(value):
                raise RequestError(
                    f"env.{name} looks like a secret, and `env` is saved with the results. Set it "
                    "in the shell, from which the workers inherit it, or write "
                    f"'env.{name}={secrets.reference('NAME')}' for the shell's variable NAME."
                )
            return self._reference(name, value)

        if secrets.is_named_secret(name, text):
            return reference(name, text)
        return secrets.without_secrets(text, reference)

    def _is_in_the_shell(self, value: str) -> bool:
        """If so, its variable is known from now on."""
        holders = (n for n, own in os.environ.items() if own == value and secrets.is_secret(n, own))
        if name := self._interpolated.get(value) or min(holders, default=None):
            self._names.setdefault(value, name)
        return name is not None

    def _reference(self, name: str, value: str) -> str:
        if value not in self._names and not self._is_in_the_shell(value):
            stem = PREFIX + (re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_") or "VALUE")
            numbered = (stem, *(f"{stem}_{n + 2}" for n in range(len(self.typed))))
            variable = next(own for own in numbered if own not in self.typed)
            self._names[value], self.typed[variable] = variable, value
        return secrets.reference(self._names[value])

    def _refuse_secrets(self, value: Any, key: str) -> None:
        read = [own for own in self._interpolated if own in self._names]
        for text in _texts(value):
            named = secrets.REFERENCE.search(text) or any(own in text for own in read)
            if named or _is_surely_secret(text):
                raise RequestError(
                    f"{key} holds what looks like a secret, and is saved with the results. Leave "
                    "the secret in the shell's environment, which the workers inherit."
                )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | Sequence):
        for own in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(own)


def _below(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_as_typed(own)}' for key, own in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return quoted(value) if isinstance(value, str) else show(value)
