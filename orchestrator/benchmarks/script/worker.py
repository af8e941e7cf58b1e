"""A worker's part in a script benchmark: it runs the script as Python would, and then stops it.

torch is left for the script to import, since a script may first set variables that torch reads.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...launch.protocol import Channel
from ...measure.heartbeat import Stage
from ...workloads.base import WorkloadError
from ...workloads.userfiles import user_path

if TYPE_CHECKING:
    from .session import ScriptSession


class EnoughSteps(BaseException):
    """Raised inside the script, whose `finally` blocks then run as they would on Ctrl-C."""


class _AfterTorch:
    """An import hook that calls `action` as soon as torch is there."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._searching = action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        spec: Any = importlib.util.find_spec(name)
        self._searching, execute = False, spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec


def serve(channel: Channel) -> None:
    for (group,) in channel.assignments():
        case, sessions = group.case, list["ScriptSession"]()
        print(f"==== case {case.id}, replicate {channel.job.spec.replicate}")
        channel.heartbeat.enter(Stage.CONSTRUCTION)
        with ExitStack() as stack:

            def attach() -> None:
                from .session import ScriptSession

                sessions.append(ScriptSession(channel, case, EnoughSteps))  # noqa: B023
                stack.enter_context(sessions[0].attached())  # noqa: B023

            if "torch" in sys.modules:
                attach()
            else:
                sys.meta_path.insert(0, _AfterTorch(attach))
            with suppress(EnoughSteps):
                _run(case.workload, case.workload_args["args"], channel)
        if not sessions:
            raise WorkloadError(f"{case.workload} ended without importing torch.")
        sessions[0].finish()


def _run(script: str, arguments: Sequence[str], channel: Channel) -> None:
    from .config import is_file

    path = user_path(script)
    sys.argv[:] = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent if is_file(script) else Path.cwd()))
    try:
        _run_as_main(path if is_file(script) else script)
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            raise
        if error.code:
            # argparse has printed the cause.
            log = channel.scratch.of_rank(channel.rank, "log").read_text(errors="replace")
            last = log.strip().rpartition("\n")[2]
            raise WorkloadError(f"{script} exited with status {error.code}: {last}") from None


def _run_as_main(script: Path | str) -> None:
    """Unlike under runpy it stays `__main__`, so that its exit handlers can pickle its classes."""
    main: Any = ModuleType("__main__")
    if isinstance(script, Path):
        main.__file__ = str(script.absolute())
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        code = main.__loader__.source_to_code(script.read_bytes(), main.__file__)
    else:
        spec: Any = importlib.util.find_spec(script)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{script}.__main__")
        if spec is None:
            raise WorkloadError(f"There is no module {script} to run. A file's name ends in .py.")
        main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
        main.__file__ = sys.argv[0] = spec.origin
        code = spec.loader.get_code(spec.name)
    sys.modules["__main__"] = main
    exec(code, vars(main))
