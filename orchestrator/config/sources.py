"""Where configs come from: the built-in conf/ folder, the user's own, and other packages'."""

import functools
import importlib.util
import inspect
import io
import re
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..benchmarks.registry import GROUPS, KINDS
from ..errors import RequestError
from ..results.files import read_text

# The user's own config folders.
Dirs = Sequence[Path]
BUILT_IN = Path(__file__).parents[1] / "conf"
ENTRY_POINTS = "orchestrator.configs"
HERE = "${here}"
SUFFIXES = (".yaml", ".yml")
HYDRA_KEYS_UNUSED = (
    "would have no effect. Of Hydra's own keys only hydra.run.dir and hydra.sweep.dir apply here, "
    "and on the command line hydra/launcher=submitit_slurm with its keys. "
    "Use --config-dir for your own configs, launcher= for Slurm and env.NAME= for variables."
)
# YAML reads 1:30:00 as the number 5400, which Slurm would take for minutes.
_CLOCK_TIME = re.compile(r"(\btime:[ \t]+)(\d+(?::\d\d)+)(?=[\s,}]|\Z)")


class TextConfigSource(FileConfigSource):
    """Hydra's file source, but it reads any common encoding and `.yml`, and names a bad file."""

    @staticmethod
    def scheme() -> str:
        return "orchestrator-text"

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path is not None
        try:
            text = read_text(path)
            config = OmegaConf.load(io.StringIO(_CLOCK_TIME.sub(r'\1"\2"', text)))
            if HERE in text:
                config = OmegaConf.create(placed(OmegaConf.to_container(config), path))
            header = self._get_header_dict(text.lstrip().removeprefix("---").lstrip())
        except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            cause = " ".join(str(error).replace('in "<file>", ', "at ").split())
            raise RequestError(f"Cannot read {path}: {cause}") from None
        if not isinstance(config, DictConfig):
            raise RequestError(f"{path} holds a list, where `key: value` lines are needed.")
        if "hydra" in config and not _only_folders(OmegaConf.to_container(config)):
            raise RequestError(f"The `hydra` section of {path} {HYDRA_KEYS_UNUSED}")
        where = f"{self.scheme()}://{self.path}"
        return ConfigResult(config=config, path=where, provider=self.provider, header=header)

    def _find(self, config_path: str) -> Path | None:
        endings = ("",) if config_path.endswith(SUFFIXES) else SUFFIXES
        paths = (Path(self.path, config_path + ending) for ending in endings)
        return next((path for path in paths if path.is_file()), None)


def placed(node: Any, file: Path) -> Any:
    """With `${here}` as the folder of `file`, so that it can name the files that come with it."""
    if isinstance(node, dict):
        return {key: placed(value, file) for key, value in node.items()}
    if isinstance(node, list):
        return [placed(item, file) for item in node]
    return node.replace(HERE, str(file.absolute().parent)) if isinstance(node, str) else node


@functools.cache
def installed_dirs() -> tuple[Path, ...]:
    """The config folders of kinds, and of other packages. No package is imported for this."""
    homes_of_kinds = (Path(inspect.getfile(type(kind))).parent for kind in KINDS.values())
    folders = [home / "conf" for home in homes_of_kinds if (home / "conf").is_dir()]
    for point in sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name):
        package, *rest = point.module.split(".")
        spec = importlib.util.find_spec(package)
        homes = (spec.submodule_search_locations or ()) if spec else ()
        found = [folder for home in homes if (folder := Path(home, *rest)).is_dir()]
        if not found:
            raise RequestError(
                f"The entry point {point.name} in {ENTRY_POINTS} names {point.value}, which is not "
                "a folder of an installed package."
            )
        folders += found
    return tuple(folders)


def config_loader(config_dirs: Dirs) -> ConfigLoaderImpl:
    """A Hydra loader of its own, so that a caller's Hydra application is left alone."""
    config_dirs = [*config_dirs, *installed_dirs()]
    for folder in config_dirs:
        if not folder.is_dir():
            raise RequestError(f"--config-dir {folder} is not a folder.")
        _refuse_hidden(folder)
    if version.getbase() is None:
        version.setbase("1.3")
    setup_globals()
    search_path = create_config_search_path(str(BUILT_IN))
    SourcesRegistry.instance().register(TextConfigSource)
    for folder in config_dirs:
        where = f"{TextConfigSource.scheme()}://{folder.absolute()}"
        search_path.prepend("user", where, anchor=SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def options(group: str, config_dirs: Dirs) -> dict[str, Path]:
    """The file of each option of `group`, the built-in ones first."""
    found: dict[str, Path] = {}
    for folder in (BUILT_IN, *config_dirs, *installed_dirs()):
        for name, path in _files(folder / group).items():
            found.setdefault(name, path)
    return found


def group_names(config_dirs: Dirs) -> set[str]:
    folders = (BUILT_IN, *config_dirs, *installed_dirs())
    return {path.name for folder in folders for path in folder.glob("*") if path.is_dir()}


def description(path: Path) -> str:
    """The comment at the top of a config file."""
    comments = []
    for line in read_text(path).lstrip().splitlines():
        if not line.startswith("#"):
            break
        if "@package" not in line:
            comments.append(line.lstrip("# ").rstrip())
    return " ".join(comments)


def _files(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.glob("*"), key=lambda path: path.stem)
    return {p.stem: p for p in paths if p.suffix in SUFFIXES and not p.name.startswith(".")}


def _refuse_hidden(folder: Path) -> None:
    # Hydra takes the first match on its search path, and would run the built-in one in silence.
    for group in (*GROUPS, "suite"):
        built_in = _files(BUILT_IN / group)
        for name, path in _files(folder / group).items():
            if name in built_in and read_text(path) != read_text(built_in[name]):
                raise RequestError(f"{path} would be hidden by a built-in {group}. Rename it.")


def _only_folders(tree: Any) -> bool:
    own = tree["hydra"]
    return isinstance(own, dict) and all(
        key in ("run", "sweep") and isinstance(node, dict) and node.keys() == {"dir"}
        for key, node in own.items()
    )


def print_info(loader: ConfigLoaderImpl, topic: str, primary: str, words: list[str]) -> None:
    """One of the topics of Hydra's --info."""
    from hydra._internal.hydra import Hydra

    # Hydra writes through logging, which would print a traceback for each line to a closed pipe.
    with redirect_stdout(io.StringIO()) as text:
        Hydra("orchestrator", loader).show_info(topic, primary, words)
    print(text.getvalue(), end="")
