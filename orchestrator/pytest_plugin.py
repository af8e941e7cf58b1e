"""The `torch_bench` fixture. pytest loads this module everywhere, so it imports little."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import pandas as pd

    from .results.records import Result

_PROPERTY = "torch_bench"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench-out", metavar="DIR", help="save the results of torch_bench in DIR")


def pytest_configure(config: pytest.Config) -> None:
    # Under xdist, records travel in the reports, and only the controller writes.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Collector(config.getoption("--bench-out")))


@pytest.fixture
def torch_bench(request: pytest.FixtureRequest) -> Callable[..., pd.DataFrame]:
    """`orchestrator.bench`, named after the test. A variant that is not `ok` fails the test."""
    numbers = itertools.count(1)

    def run(
        variants: Any, args: Any = (), *, name: str | None = None, **options: Any
    ) -> pd.DataFrame:
        from .benchmarks.operator.bench import measure_callables
        from .results.files import to_json
        from .results.frames import to_frame

        __tracebackhide__ = True
        number = next(numbers)
        name = name or request.node.nodeid + (f"#{number}" if number > 1 else "")
        results = measure_callables(variants, args, name=name, **options)
        request.node.user_properties.append((_PROPERTY, to_json(results)))
        for result in results:
            if result.status not in ("ok", "skipped"):
                pytest.fail(f"{result.case.variant} is {result.status}: {result.reason}")
        return to_frame(results)

    return run


class _Collector:
    def __init__(self, out: str | None) -> None:
        from .errors import RequestError
        from .results import folder

        self._out = out
        self._folder: Path | None = None
        self._benches: list[list[Result]] = []
        try:
            folder.check_free(out)
        except RequestError as error:
            raise pytest.UsageError(f"--bench-{error}") from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from .results import folder, journal
        from .results.files import from_json
        from .results.records import Result

        for key, text in report.user_properties if report.when == "teardown" else ():
            if key == _PROPERTY:
                self._benches.append(from_json(str(text), list[Result]))
                if self._out is not None:
                    self._folder = self._folder or folder.claim_for_callables(self._out)
                    journal.append(self._folder / journal.FILE_NAME, self._benches[-1])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._benches:
            return
        from .benchmarks.registry import cases_of

        terminalreporter.section("torch_bench")
        for cases in map(cases_of, self._benches):
            terminalreporter.write_line("\n".join([*cases[0].kind.table(cases, None), ""]))
        if self._folder is not None:
            terminalreporter.write_line(f"Results: {self._folder}")
