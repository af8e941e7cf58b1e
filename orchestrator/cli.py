"""The command line: reads the flags, picks the command, and turns its end into an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from . import __version__
from .commands import benchmark, catalogue, doctor, usage
from .commands.terminal import complain
from .errors import RequestError, nearest
from .plan.amend import Amendment, statuses_to_retry
from .plan.request import read_request
from .workloads.userfiles import user_path

_ON_RESULTS = ("compare", "paired", "report", "export")
COMMANDS = ("list", "describe", "doctor", "resume", *_ON_RESULTS)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(message)


def main(argv: Sequence[str]) -> int:
    """0 if all went well, 1 if a case failed, 2 for a bad request."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        # Under nohup SIGHUP is ignored, and must stay so.
        if signal.getsignal(signum) == signal.SIG_DFL:
            signal.signal(signum, _leave)
    try:
        status = _dispatch(_parse(argv))
        sys.stdout.flush()
        return status
    except RequestError as error:
        complain(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        complain("Interrupted. The workers have been stopped.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        complain(f"error: {error}")
        return 1


def _leave(signum: int, frame: FrameType | None) -> NoReturn:
    """Unwinds the stack, so that workers are stopped and temporary files removed."""
    with suppress(OSError):
        complain(f"\nStopping on {signal.Signals(signum).name}.")
    raise SystemExit(128 + signum)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(add_help=False, allow_abbrev=False)
    flags = [
        parser.add_argument("--help", "-h", action="store_true"),
        parser.add_argument("--version", action="store_true"),
        parser.add_argument("--cfg", "-c", choices=["job"]),
        parser.add_argument("--package", "-p"),
        parser.add_argument("--resolve", action="store_true"),
        parser.add_argument(
            "--config-dir",
            "-cd",
            "--config-path",
            "-cp",
            type=user_path,
            action="append",
            default=[],
        ),
        parser.add_argument("--config-name", "-cn"),
        parser.add_argument("--multirun", "-m", action="store_true"),
        parser.add_argument("--json", action="store_true"),
        parser.add_argument("--retry"),
        parser.add_argument("--part"),
    ]
    parser.add_argument("words", nargs="*")
    # Only `--retry=` takes a value, or a bare one would swallow the folder after it.
    argv = ["--retry=failed" if word == "--retry" else word for word in argv]
    options, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        flag = unknown[0].split("=")[0]
        match = nearest(flag, (name for action in flags for name in action.option_strings))
        hint = f"Did you mean {match}? " if match else ""
        raise RequestError(
            f"Unknown flag {flag}. {hint}Settings are written key=value; see --help."
        )
    return options


def _dispatch(options: argparse.Namespace) -> int:
    words, config_dirs = options.words, options.config_dir
    if options.version:
        print(f"orchestrator {__version__}")
        return 0
    if options.help or not (words or options.cfg or options.config_name or options.multirun):
        overrides = [word for word in words if "=" in word]
        usage.show_help(overrides, config_dirs, options.config_name)
        return 0 if options.help else 2
    if (options.retry is not None or options.part is not None) and words[:1] != ["resume"]:
        raise RequestError("--retry and --part go with resume.")
    if words and "=" not in words[0] and not words[0].startswith("~"):
        return _command(words[0], words[1:], options)
    if options.json:
        raise RequestError(
            "--json goes with list, describe or compare. A run writes results.jsonl."
        )
    if options.cfg:
        usage.show_config(words, config_dirs, options.config_name, options.package)
        return 0
    if options.package or options.resolve:
        raise RequestError("--package and --resolve go with --cfg job.")
    return benchmark.run(read_request(words, config_dirs, options.config_name, options.multirun))


def _command(name: str, arguments: Sequence[str], options: argparse.Namespace) -> int:
    if name not in COMMANDS:
        match = nearest(name, COMMANDS)
        hint = f"Did you mean {match}?" if match else f"To run a model, write +model={name}."
        raise RequestError(f"'{name}' is neither a command nor of the form key=value. {hint}")
    if name == "resume":
        if not arguments:
            raise RequestError("resume takes the folder of a run, for example: resume runs/sweep")
        if bare := [word for word in arguments[1:] if "=" not in word]:
            raise RequestError(
                f"resume takes one folder. To name statuses, write --retry={bare[0]}."
            )
        amendment = Amendment(arguments[1:], options.config_dir)
        retry = statuses_to_retry(options.retry or "")
        return benchmark.resume(user_path(arguments[0]), amendment, retry, options.part)
    if name in _ON_RESULTS:
        return _on_results(name, arguments, options)
    if name == "describe":
        if not arguments or any("=" not in word for word in arguments[1:]):
            raise RequestError("describe takes one name, for example: describe gpt2")
        catalogue.describe(arguments[0], arguments[1:], options.config_dir, options.json)
        return 0
    if arguments or (name == "doctor" and options.json):
        raise RequestError(f"{name} does not take '{arguments[0] if arguments else '--json'}'.")
    if name == "doctor":
        return doctor.examine()
    catalogue.list_all(options.config_dir, options.json)
    return 0


def _on_results(name: str, arguments: Sequence[str], options: argparse.Namespace) -> int:
    """Their modules load pandas or SciPy, which no other command should wait for."""
    flags = [f"--config-dir={folder.absolute()}" for folder in options.config_dir]
    flags += [f"--config-name={options.config_name}"] * bool(options.config_name)
    flags += ["--multirun"] * options.multirun
    if options.cfg or options.package or options.resolve or (flags and name != "paired"):
        raise RequestError(f"{name} does not take Hydra's flags.")
    words = [*arguments, *["format=json"] * options.json]
    if name in ("compare", "paired"):
        from .commands import comparing

        return comparing.compare(words) if name == "compare" else comparing.run_paired(words, flags)
    from .commands import publishing

    return publishing.report(words) if name == "report" else publishing.export(words)
