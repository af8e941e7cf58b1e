"""What a command asks for: one config or many, checked but with `auto` still in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import Misplaced, RequestError, Unfit
from ..workloads.models.specs import TransformerSpec
from ..workloads.userfiles import user_path
from . import network, rules
from .collplan import plan_collective
from .composer import Composer
from .groups import RUN_KEYS, WORKLOADS
from .opplan import MAX_CASES, plan_operator
from .opschema import OpConfig
from .overrides import is_text, split, swept
from .parse import AnyConfig, parse
from .render import to_tree
from .runschema import Best, LargestBatch
from .schema import Config
from .sources import options
from .suite import Suite, Words, find_suite, read_suite

# What search=best tries for a key that the user leaves open.
SEARCH_AXES = {
    "strategy": ("ddp", "fsdp"),
    "checkpointing": ("none", "selective", "full"),
    "executor": ("eager", "compile"),
}
# And for the tensor and pipeline degrees of an emulated job.
LAYOUT_DEGREES = (1, 2, 4, 8)


@dataclass(frozen=True)
class Ask:
    """One point of a sweep. `arguments` are those of a command that runs it alone."""

    arguments: tuple[str, ...]
    config: AnyConfig


@dataclass(frozen=True)
class Request:
    """`home` is the working directory that relative paths start from."""

    asks: tuple[Ask, ...]
    home: str

    @property
    def shared(self) -> AnyConfig:
        """A config to read the settings of the whole run from."""
        return self.asks[0].config

    @property
    def search(self) -> LargestBatch | Best | None:
        return self.shared.search if isinstance(self.shared, Config) else None

    def to_json(self) -> dict[str, Any]:
        asks = [{"arguments": ask.arguments, "config": to_tree(ask.config)} for ask in self.asks]
        return {"home": self.home, "points": asks}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Request":
        asks = (Ask(tuple(ask["arguments"]), parse(ask["config"])) for ask in data["points"])
        return cls(tuple(asks), data["home"])


def read_request(
    words: Sequence[str],
    config_dirs: Sequence[Path] = (),
    config_name: str | None = None,
    multirun: bool = False,
) -> Request:
    """Refuses what is misspelt, and a sweep of which no point could run anywhere."""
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
    reader = _Reader(Composer(config_dirs, config_name), deletions, flags)
    asks = reader.read(points)
    if isinstance(first := asks[0].config, Config) and isinstance(first.search, Best):
        pairs = zip(points, asks, strict=True)
        asks = reader.read([wider for point, ask in pairs for wider in _widened(point, ask)])
    request = Request(tuple(asks), str(Path.cwd()))
    check_request(request)
    return request


def read_config(
    words: Sequence[str], config_dirs: Sequence[Path] = (), config_name: str | None = None
) -> AnyConfig:
    return read_request(words, config_dirs, config_name).shared


@dataclass(frozen=True)
class _Reader:
    composer: Composer
    deletions: Sequence[str]
    flags: Sequence[str]

    def read(self, points: Sequence[Words]) -> list[Ask]:
        """A key that only some points have a use for is left out of the others."""
        asks, used, refusals = [], set[str](), dict[str, Misplaced]()
        for point in map(dict, points):
            while True:
                words = [*(f"{key}={value}" for key, value in point.items()), *self.deletions]
                try:
                    config = parse(self.composer.compose(words))
                    break
                except Misplaced as error:
                    keys = [key for key in point if f"{key}.".startswith(f"{error.key}.")]
                    if not keys or len(points) == 1 or error.key in (*WORKLOADS, "search"):
                        raise
                    for key in keys:
                        refusals.setdefault(key, error)
                        del point[key]
            used |= point.keys()
            own = [word for word in words if not _of_the_run(word.partition("=")[0])]
            asks.append(Ask((*self.flags, *own), _with_home_expanded(config)))
        for key in (key for key in refusals if key not in used):
            raise refusals[key]
        return asks


def _of_the_run(key: str) -> bool:
    return key.split(".")[0] in RUN_KEYS


def _with_home_expanded(config: AnyConfig) -> AnyConfig:
    if config.out is None or not config.out.startswith("~"):
        return config
    out = str(user_path(config.out))
    if out.startswith("~"):
        raise RequestError(f"out={out} starts with the home of an unknown user. Did you mean ~/?")
    return replace(config, out=out)


def _widened(point: Words, ask: Ask) -> list[Words]:
    config = ask.config
    assert isinstance(config, Config)
    untouched = {
        "strategy": config.strategy.name == "single",
        "checkpointing": config.checkpointing == "none" and config.phase != "inference",
        "executor": config.executor.name == "eager",
    }
    axes: dict[str, tuple[str, ...]] = {
        key: values for key, values in SEARCH_AXES.items() if untouched[key] and key not in point
    }
    open_layout = "strategy" in axes or config.strategy.name == "mesh"
    if config.emulate and open_layout and isinstance(config.model, TransformerSpec):
        node = network.describe(config.network, "auto", None)["ranks_per_node"]
        axes |= {"strategy": ("mesh",)} if "strategy" in axes else {}
        for name, most in (("tensor", node), ("pipeline", max(LAYOUT_DEGREES))):
            if f"strategy.{name}" not in point and getattr(config.strategy, name, 1) == 1:
                axes[f"strategy.{name}"] = tuple(str(n) for n in LAYOUT_DEGREES if n <= most)
    return Suite(settings=point).points(axes)


def check_request(request: Request) -> None:
    count, faults = 0, []
    for ask in request.asks:
        try:
            if isinstance(ask.config, Config):
                rules.check_search(ask.config)
                rules.check(ask.config)
                count += 1
            elif isinstance(ask.config, OpConfig):
                count += plan_operator(ask.config).count
            else:
                count += len(plan_collective(ask.config).cases)
        except Unfit as fault:
            faults.append(fault)
        if count * request.shared.replicates > MAX_CASES:
            raise RequestError(
                f"That is over {MAX_CASES:,} cases, replicates included, which is the most that a "
                "plan may have."
            )
    if len(faults) == len(request.asks):
        raise faults[0]
