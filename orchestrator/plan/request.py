"""What a command asked for: one config or many, checked but with `auto` still in them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from ..benchmarks.model.config import Best, ModelConfig, Search
from ..benchmarks.registry import RUN_KEYS, WORKLOADS, kind_for
from ..config.compose import Composer
from ..config.conceal import Concealer
from ..config.hydra_keys import without_hydra_keys
from ..config.overrides import is_text, split, swept
from ..config.parse import parse
from ..config.sources import Dirs, options
from ..config.suite import Suite, Words, find_suite, read_suite
from ..display.text import joined
from ..errors import Infeasible, RequestError, SeveralValues, UnknownKey
from ..settings.common import MAX_CASES, CommonConfig, Slurm
from ..settings.parser import show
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
    # Secrets that were typed out, under the variables that the configs name instead. Never saved.
    secrets: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def shared(self) -> CommonConfig:
        """A config to read the settings of the whole run from."""
        return self.points[0].config

    @property
    def search(self) -> Search | None:
        return self.shared.search if isinstance(self.shared, ModelConfig) else None

    @property
    def settings(self) -> dict[str, str]:
        """The values that each key takes, but for those that may differ from node to node."""
        values = defaultdict[str, dict[str, None]](dict)
        for point in self.points:
            for key, node in asdict(point.config).items():
                own = node.items() if isinstance(node, dict) else [("", node)]
                for option, value in own if key not in ("out", "launcher") else ():
                    values[joined(key, option, by=".")][show(value)] = None
        return {key: ",".join(own) for key, own in values.items()}


def read_request(
    words: Sequence[str], config_dirs: Dirs = (), name: str | None = None, multirun: bool = False
) -> Request:
    """Refuses typos, and a sweep that could run nowhere. `name` is that of the primary config."""
    words = without_hydra_keys(words, multirun or any(re.match(r"\+*suite=", w) for w in words))
    deletions = [word for word in words if word.startswith("~")]
    given = dict(split(word) for word in words if not word.startswith("~"))
    chosen = given.pop("suite", None)
    suite = Suite() if chosen is None else read_suite(find_suite(chosen.strip("'\""), config_dirs))
    sweep = multirun or chosen is not None or "search" in given
    for key, value in given.items():
        if "," in value and _of_the_run(key) and not is_text(key):
            raise RequestError(f"{key} holds for the whole run, and takes one value.")
    axes = {key: [value] for key, value in given.items()}
    for key in (key for key in given if sweep and not _of_the_run(key)):
        axes[key] = swept(key, given[key], list(options(key, config_dirs)))
    points = suite.points(axes)
    for key in {key for point in points for key in point if _of_the_run(key)}:
        if len({point.get(key) for point in points}) > 1:
            raise RequestError(f"{key} holds for the whole run. Put it under `settings`.")
    flags = [f"--config-dir={Path(folder).absolute()}" for folder in config_dirs]
    flags += [f"--config-name={name}"] if name else []
    composer, concealer = Composer(config_dirs, name, sweep), Concealer()
    read = partial(_read_points, composer, concealer, deletions, flags)
    try:
        requested = read(points)
    except SeveralValues as error:
        if sweep:
            raise
        raise RequestError(f"{error.cause} Add -m for a sweep.") from None
    if isinstance(first := requested[0].config, ModelConfig) and isinstance(first.search, Best):
        pairs = zip(points, requested, strict=True)
        requested = read([more for point, one in pairs for more in search_space(point, one.config)])
    if suite.one_allocation and "launcher.jobs" not in given:
        requested = list(map(_in_one_job, requested))
    request = Request(tuple(requested), str(Path.cwd()), concealer.typed)
    check_request(request)
    return request


def read_config(words: Sequence[str], dirs: Dirs = (), name: str | None = None) -> CommonConfig:
    return read_request(words, dirs, name).shared


def _in_one_job(point: RequestedPoint) -> RequestedPoint:
    if not isinstance(launcher := point.config.launcher, Slurm):
        return point
    return replace(point, config=replace(point.config, launcher=replace(launcher, jobs=1)))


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
            raise RequestError(f"A plan may have at most {MAX_CASES:,} cases, replicates included.")
    if len(refusals) == len(request.points):
        raise refusals[0]


def _read_points(
    composer: Composer,
    concealer: Concealer,
    deletions: Sequence[str],
    flags: Sequence[str],
    points: Sequence[Words],
) -> list[RequestedPoint]:
    """A key that only some points have a use for is left out of the others."""
    requested, used, refusals = [], set[str](), dict[str, UnknownKey]()
    for point in map(dict, points):
        while True:
            words = [*(f"{key}={value}" for key, value in point.items()), *deletions]
            try:
                config = parse(composed := composer.compose(words))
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
        if (concealed := concealer.config(config, composed)) is not config:
            own = list(map(concealer.word, own))
        requested.append(RequestedPoint((*flags, *own), _with_home_expanded(concealed)))
    if unused := [key for key in refusals if key not in used]:
        raise refusals[unused[0]]
    return requested
