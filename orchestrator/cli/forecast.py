"""`forecast`: stored emulations on another network. It needs no torch and no GPU."""

import argparse
from dataclasses import dataclass

from ..config.compose import compose
from ..config.parse import complete, parse_group
from ..display.text import printable
from ..errors import RequestError
from ..results import folder, journal
from ..results.records import Outcome
from ..settings.parser import settings_of
from ..settings.stored_secrets import with_secrets_hidden
from ..workloads.base import setting
from .command import PRINTING_FLAGS, Command, emit, read_options, stored_records
from .run import result_lines


@dataclass(frozen=True, kw_only=True)
class ForecastOptions:
    train_tokens: float | None = setting(None, "Forecast the days that so many take.", above=0)
    gpu_hour_price: float | None = setting(None, "And their cost, at this price.", above=0)
    out: str | None = setting(None, "A new folder for the results. null: only print them.")


def forecast(words: list[str], flags: argparse.Namespace) -> int:
    from ..benchmarks.emulation.again import forecast_again, keys_of

    own = [word for word in words if word.lstrip("+").startswith(("network=", "network."))]
    own = [word for word in own if "=" in word]
    nulls = [f"{key}=null" for key in settings_of(ForecastOptions)]
    rest = [word for word in words if word not in own and word.lstrip("+") not in nulls]
    paths, options = read_options(ForecastOptions, rest)
    if len(paths) != 1:
        raise RequestError("forecast takes one run, as in: forecast runs/big network=h100_ib400")
    folder.check_free(options.out)
    composed = complete(compose(own, flags.config_dir, None))
    network, stored = parse_group("network", composed["network"]), stored_records(paths[0])
    emulated = [record for record in stored if record.emulated and record.status == "ok"]
    if not (emulated := [record for record in emulated if not record.interpreted]):
        raise RequestError(f"{paths[0]} has no emulation that ran. Make one with emulate=true.")
    keys = set(keys_of([word for word in words if "=" in word]))
    training = {key: getattr(options, key) for key in keys & {"train_tokens", "gpu_hour_price"}}
    again = (forecast_again(record, network, own, training) for record in emulated)
    # Cases that differed only in their network are now the same.
    records = list(with_secrets_hidden({record.key: record for record in again}.values()))
    lines = result_lines(Outcome(folder=options.out or str(paths[0]), records=records))
    if options.out is not None:
        with folder.claim(options.out, folder.CONFIG, "# Forecast from stored results.\n") as path:
            journal.append(path / journal.FILE_NAME, records)
        lines += ["", printable(f"Results: {path / journal.FILE_NAME}")]
    emit(lines)
    return 0


FORECAST = Command(
    forecast,
    """\
Forecast stored emulations again, for another network.

Usage: python -m orchestrator forecast DIR [network=PRESET] [network.KEY=VALUE ...]
                                       [OPTION=VALUE ...]

`describe custom` lists the network's keys. Those that are not given stay as
they were, unless network= or network.results replaces them. KEY=null removes a
stored value.""",
    ForecastOptions,
    refuses=("config_name", "multirun", *PRINTING_FLAGS, "json"),
)
