"""The settings that `resume` may change: those that enter no case's id."""

from collections.abc import Sequence
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.compose import Composer, put
from ..config.conceal import Concealer
from ..config.overrides import split, value_of
from ..config.parse import complete, parse_group, to_tree
from ..config.sources import Dirs
from ..errors import RequestError, did_you_mean, suggest
from ..results.records import FAILURES
from ..settings.common import CommonConfig, Launcher
from ..settings.parser import settings_of
from .request import Request, check_request

AMENDABLE = ("timeout_s", "compile_timeout_s", "replicates", "dry_run", "launcher")


def statuses_to_retry(text: str) -> tuple[str, ...]:
    """The statuses in a list with commas. `failed` stands for every failure."""
    words = [word.strip().lower() for word in text.split(",") if word.strip()]
    if odd := [word for word in words if word not in ("failed", *FAILURES)]:
        raise RequestError(f"Cannot retry '{odd[0]}'. {suggest(odd[0], ('failed', *FAILURES))}")
    return FAILURES if "failed" in words else tuple(words)


@dataclass(frozen=True)
class Amendment:
    words: Sequence[str] = ()
    config_dirs: Dirs = ()

    def __post_init__(self) -> None:
        for key in self._given:
            if key not in AMENDABLE and not key.startswith("launcher."):
                takes = f"It takes {', '.join(AMENDABLE)}.{did_you_mean(key, AMENDABLE)}"
                raise RequestError(f"resume cannot change {key}. {takes}")

    @property
    def launcher(self) -> Launcher | None:
        """The launcher that the words choose, for a node that does not have the run's folder."""
        return self._launcher(None) if "launcher" in self._given else None

    @property
    def dry_run(self) -> bool:
        return self._values.get("dry_run", False)

    def apply(self, request: Request) -> Request:
        values, concealer = self._values, Concealer()
        launcher = values["launcher"] = self._launcher(to_tree(request.shared)["launcher"])
        if launcher != request.shared.launcher:
            values["launcher"] = concealer.config(launcher, self.words, "launcher")
        points = (replace(one, config=replace(one.config, **values)) for one in request.points)
        amended = replace(request, points=tuple(points), secrets=concealer.typed)
        if amended.shared.replicates > request.shared.replicates:
            with chdir(request.home) if Path(request.home).is_dir() else nullcontext():
                check_request(amended)
        return amended

    @property
    def _given(self) -> dict[str, str]:
        return dict(map(split, self.words))

    @property
    def _values(self) -> dict[str, Any]:
        return {
            key: settings_of(CommonConfig)[key].convert(value_of(key, text), key)
            for key, text in self._given.items()
            if not key.startswith("launcher")
        }

    def _launcher(self, saved: dict[str, Any] | None) -> Launcher:
        given, tree = self._given, {"launcher": dict(saved or {})}
        if "launcher" in given:
            composer = Composer(self.config_dirs, None)
            chosen = composer.compose([f"launcher={given['launcher']}"])["launcher"]
            same = chosen.get("name") == tree["launcher"].get("name")
            tree["launcher"] = tree["launcher"] | chosen if same else chosen
        for key in (key for key in given if key.startswith("launcher.")):
            put(tree, key, value_of(key, given[key]))
        return parse_group("launcher", complete(tree)["launcher"])
