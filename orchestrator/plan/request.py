"""What a command asked for: one config or many, checked but with `auto` still in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..benchmarks.model.config import Best, ModelConfig, Search
from ..benchmarks.registry import WORKLOADS, kind_for
from ..config.compose import Composer
from ..config.groups import RUN_KEYS
from ..config.overrides import is_text, split, swept, with_output_folder
from ..config.parse import parse
from ..config.sources import options
from ..config.suite import Suite, Words, find_suite, read_suite
from ..errors import Infeasible, RequestError, UnknownKey
from ..settings.common import MAX_CASES, CommonConfig
from ..workloads.userfiles import user_path
from .search_space import search_space


@dataclass(frozen=True)
class RequestedPoint:
    """One point of a sweep. `arguments` are those of a command that runs it alone."""

    arguments: tuple[str, ...]
    config: CommonConfig


@dataclass(frozen=True)
class Request:
    """`home` is the working directory that relative paths start from."""

    points: tuple[RequestedPoint, ...]
    home: str

    @property
    def shared(self) -> CommonConfig:
        """A config to read the settings of the whole run from."""
        return self.points[0].config

    @property
    def search(self) -> Search | None:
        return self.shared.search if isinstance(self.shared, ModelConfig) else None


def read_request(
    words: Sequence[str],
    config_dirs: Sequence[Path] = (),
    config_name: str | None = None,
    multirun: bool = False,
) -> Request:
    """Refuses what is misspelt, and a sweep of which no point could run anywhere."""
    words = with_output_folder(words, multirun or any(re.match(r"\+*suite=", w) for w in words))
    deletions = [word for word in words if word.startswith("~")]
    given = dict(split(word) for word in words if not word.startswith("~"))
    name = given.pop("suite", None)
    suite = Suite() if name is None else read_suite(find_suite(name.strip("'\""), config_dirs))
    sweep = multirun or name is not None or "search" in given
    for key, value in given.items():
        if "," in value and _of_the_run(key) and not is_text(key):
            raise RequestError(f"{key} holds for the whole run, and takes one value.")
    points = suite.points(
        {
            key: swept(key, value, list(options(key, config_dirs)))
            if sweep and not _of_the_run(key)
            else [value]
            for key, value in given.items()
        }
    )
    for key in {key for point in points for key in point if _of_the_run(key)}:
        if len({point.get(key) for point in points}) > 1:
            raise RequestError(f"{key} holds for the whole run. Put it under `settings`.")
    flags = [f"--config-dir={folder}" for folder in config_dirs]
    flags += [f"--config-name={config_name}"] if config_name else []
    reader = _Reader(Composer(config_dirs, config_name, sweep), deletions, flags)
    requested = reader.read(points)
    if isinstance(first := requested[0].config, ModelConfig) and isinstance(first.search, Best):
        pairs = zip(points, requested, strict=True)
        requested = reader.read(
            [wider for point, one in pairs for wider in search_space(point, one.config)]
        )
    request = Request(tuple(requested), str(Path.cwd()))
    check_request(request)
    return request


def read_config(
    words: Sequence[str], config_dirs: Sequence[Path] = (), config_name: str | None = None
) -> CommonConfig:
    return read_request(words, config_dirs, config_name).shared


@dataclass(frozen=True)
class _Reader:
    composer: Composer
    deletions: Sequence[str]
    flags: Sequence[str]

    def read(self, points: Sequence[Words]) -> list[RequestedPoint]:
        """A key that only some points have a use for is left out of the others."""
        requested, used, refusals = [], set[str](), dict[str, UnknownKey]()
        for point in map(dict, points):
            while True:
                words = [*(f"{key}={value}" for key, value in point.items()), *self.deletions]
                try:
                    config = parse(self.composer.compose(words))
                    break
                except UnknownKey as error:
                    keys = [key for key in point if f"{key}.".startswith(f"{error.key}.")]
                    if not keys or len(points) == 1 or error.key in (*WORKLOADS, "search"):
                        raise
                    for key in keys:
                        refusals.setdefault(key, error)
                        del point[key]
            used |= point.keys()
            own = [word for word in words if not _of_the_run(word.partition("=")[0])]
            requested.append(RequestedPoint((*self.flags, *own), _with_home_expanded(config)))
        if unused := [key for key in refusals if key not in used]:
            raise refusals[unused[0]]
        return requested


def _of_the_run(key: str) -> bool:
    return key.split(".")[0] in RUN_KEYS


def _with_home_expanded(config: CommonConfig) -> CommonConfig:
    if config.out is None or not config.out.startswith("~"):
        return config
    out = str(user_path(config.out))
    if out.startswith("~"):
        raise RequestError(f"out={out} starts with the home of an unknown user. Did you mean ~/?")
    return replace(config, out=out)


def check_request(request: Request) -> None:
    count, refusals = 0, []
    for point in request.points:
        try:
            count += kind_for(point.config).count(point.config)
        except Infeasible as refusal:
            refusals.append(refusal)
        if count * request.shared.replicates > MAX_CASES:
            raise RequestError(
                f"That is over {MAX_CASES:,} cases, replicates included, which is the most that a "
                "plan may have."
            )
    if len(refusals) == len(request.points):
        raise refusals[0]
