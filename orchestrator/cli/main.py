"""The command line: reads the flags, picks the command, and turns its end into an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from .. import __version__
from ..benchmarks.registry import GROUPS
from ..config.compose import compose
from ..config.conceal import Concealer
from ..config.hydra_keys import without_hydra_keys
from ..config.parse import complete, kind_in
from ..display.tables import labelled, paragraphs, wrapped
from ..display.text import joined
from ..errors import RequestError, did_you_mean
from ..plan.request import read_request
from ..settings.env import exported
from ..settings.parser import settings_of
from ..workloads.userfiles import user_path
from . import compare, completion, describe, doctor, forecast, hydra_flags, report, run
from .command import Command, complain, emit, setting_lines
from .hydra_flags import INFO_TOPICS

COMMANDS = {
    "resume": run.RESUME,
    "compare": compare.COMPARE,
    "paired": compare.PAIRED,
    "report": report.REPORT,
    "export": report.EXPORT,
    "forecast": forecast.FORECAST,
    "list": describe.LIST,
    "describe": describe.DESCRIBE,
    "doctor": doctor.DOCTOR,
}
USAGE = """\
Benchmarks PyTorch models, training scripts, operators and collectives.

Usage: python -m orchestrator [FLAGS] KEY=VALUE ...
       python -m orchestrator COMMAND ...

  python -m orchestrator +model=gpt2 +strategy=fsdp
  python -m orchestrator script=train.py 'script_args=[--lr,3e-4]' world_size=8
  python -m orchestrator +op=rms_norm shapes=4096x4096
  python -m orchestrator +collective=all_reduce
  python -m orchestrator -m +model=gpt2 strategy=ddp,fsdp batch_size=8,16

Exit status: 0 if something ran and nothing failed, 2 for a bad request, else 1.
"""
_SWITCH = {"action": "store_true"}
# Other spellings, and then the help. Those without help belong to a command.
FLAGS: Mapping[str, tuple[tuple[str, ...], str, dict[str, Any]]] = {
    "--multirun": (("-m",), "Run every combination of the comma-separated values.", _SWITCH),
    "--config-dir": (
        ("-cd", "--config-path", "-cp"),
        "Also look for configs in this folder.",
        {"type": user_path, "action": "append", "default": []},
    ),
    "--config-name": (("-cn",), "Start from this config in such a folder.", {}),
    "--cfg": (("-c",), "Print the config: job, hydra, all.", {"choices": ["job", "hydra", "all"]}),
    "--package": (("-p",), "With --cfg, print only this part.", {}),
    "--resolve": ((), "", _SWITCH),
    "--info": (("-i",), f"Print Hydra's view: {', '.join(INFO_TOPICS)}.", {"choices": INFO_TOPICS}),
    "--shell-completion": (("-sc",), 'Set up: eval "$(orchestrator -sc install=bash)"', _SWITCH),
    "--hydra-help": ((), "How Hydra is used here.", _SWITCH),
    "--version": ((), "Print the version.", _SWITCH),
    "--help": (("-h",), "With a command or a workload, its own options.", _SWITCH),
    "--json": ((), "", _SWITCH),
    "--retry": ((), "", {}),
    "--part": ((), "", {}),
}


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
    for name, (others, _, options) in FLAGS.items():
        parser.add_argument(name, *others, **options)
    parser.add_argument("words", nargs="*")
    # A bare --retry or --info must not swallow the folder or the override after it.
    words = ["--retry=failed" if word == "--retry" else word for word in argv]
    for at, (word, following) in enumerate(zip(words, [*words[1:], "="], strict=False)):
        if word in ("--info", "-i") and ("=" in following or following.startswith("-")):
            words[at] = "--info=all"
    flags, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        flag = unknown[0].split("=")[0]
        hint = did_you_mean(flag, FLAGS)
        raise RequestError(f"Unknown flag {flag}.{hint} Settings are key=value; see --help.")
    return flags


def _dispatch(flags: argparse.Namespace) -> int:
    words = flags.words
    name = words[0] if words and "=" not in words[0] and not words[0].startswith("~") else None
    if flags.version:
        print(f"orchestrator {__version__}")
    elif flags.hydra_help:
        print(hydra_flags.HYDRA_HELP)
    elif flags.shell_completion:
        completion.complete_shell(words, COMMANDS, FLAGS)
    elif flags.help and name in COMMANDS:
        _command_help(COMMANDS[name])
    elif flags.help or not any([words, flags.cfg, flags.info, flags.config_name, flags.multirun]):
        _help(flags)
        return 0 if flags.help else 2
    elif (flags.retry is not None or flags.part is not None) and name != "resume":
        raise RequestError("--retry and --part go with resume.")
    elif name is not None:
        return _run_command(name, flags)
    elif flags.json:
        raise RequestError("--json goes with list, describe or compare. Runs write results.jsonl.")
    elif flags.cfg or flags.info:
        hydra_flags.print_config_or_info(flags)
    elif flags.package or flags.resolve:
        raise RequestError("--package and --resolve go with --cfg.")
    else:
        return run.run(read_request(words, flags.config_dir, flags.config_name, flags.multirun))
    return 0


def _run_command(name: str, flags: argparse.Namespace) -> int:
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or f" To run a model, write +model={name}."
        raise RequestError(f"'{name}' is neither a command nor of the form key=value.{hint}")
    if refused := [flag for flag in (*COMMANDS[name].refuses, "info") if getattr(flags, flag)]:
        raise RequestError(f"{name} does not take --{refused[0].replace('_', '-')}.")
    words, concealer = flags.words[1:], Concealer()
    # It saves its arguments, and resumes both sides in processes of their own.
    if name == "paired":
        words = concealer.paired_words(words, flags.multirun)
    with exported(concealer.typed):
        return COMMANDS[name].run(words, flags)


def _command_help(command: Command) -> None:
    print(command.help)
    if command.options is not None:
        defaults = {name: item.default for name, item in settings_of(command.options).items()}
        emit(["", "Options:", *setting_lines(command.options, defaults)])


def _help(flags: argparse.Namespace) -> None:
    """With a workload, the settings of its kind. Without one, an overview."""
    words = [w for w in flags.words if "=" in w and not w.lstrip("+").startswith("suite=")]
    composed = compose(without_hydra_keys(words, False), flags.config_dir, flags.config_name)
    kind, values = kind_in(composed), complete(composed)
    if kind.group in composed:
        title = f"Settings of {kind.noun}. `describe NAME` has those of {', '.join(kind.groups)}."
        return emit([*wrapped("", title), "", *setting_lines(kind.config, values)])
    commands = [(f"  {name}", own.help.partition("\n")[0]) for name, own in COMMANDS.items()]
    shown = [(joined(f"  {n}", *o[:1], by=", "), text) for n, (o, text, _) in FLAGS.items() if text]
    groups = wrapped("  ", ", ".join([*GROUPS, "suite"]))
    keys = wrapped("  ", ", ".join(settings_of(kind.config)))
    sections = (
        USAGE.splitlines(),
        ["Commands:", *labelled(commands)],
        ["Flags:", *labelled(shown)],
        ["Config groups, as in +GROUP=OPTION (`list` shows their options):", *groups],
        ["Settings of a model (`+model=gpt2 --help` explains them):", *keys],
    )
    emit(paragraphs(sections))
