"""Hydra's own keys that have a meaning here: its output folders, and the submitit launcher."""

import re
from collections.abc import Iterator, Sequence

from ..errors import RequestError, suggest
from .overrides import quoted

_LAUNCHERS = ("basic", "submitit_local", "submitit_slurm")
# For each key of submitit's launcher, ours and how its value is written.
_SLURM_KEYS = {
    "timeout_min": "time={}", "mem_gb": "mem={}G", "name": "job_name={}",
    "array_parallelism": "concurrency={}",
    **{key: f"{key}={{}}" for key in (
        "nodes", "gpus_per_node", "partition", "account", "qos", "constraint", "setup", "srun_args",
    )},
}  # fmt: skip
_SBATCH_KEYS = ("gres", "comment", "exclude", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")
_OTHER_KEYS = ("tasks_per_node", "cpus_per_task", "gpus_per_task", "max_num_timeout")
# Slurm's output goes to the results folder.
_IGNORED = ("submitit_folder", "stderr_to_stdout")
_ADDITIONAL = "additional_parameters."


def without_hydra_keys(words: Sequence[str], multirun: bool) -> list[str]:
    """The overrides, with ours in place of Hydra's."""
    return _with_launcher(_with_output_folder(words, multirun))


def with_job_name(folder: str) -> str:
    return re.sub(r"\$\{hydra[.:]job\.name\}", "orchestrator", folder)


def _take(words: Sequence[str], pattern: str) -> tuple[dict[str, str], list[str]]:
    """The values of the keys that match, and the other words."""
    matches = [(word, re.fullmatch(rf"(?s)\+*({pattern})=(.*)", word)) for word in words]
    taken = {match[1]: match.groups()[-1] for _, match in matches if match}
    return taken, [word for word, match in matches if not match]


def _with_output_folder(words: Sequence[str], multirun: bool) -> list[str]:
    """If hydra.run.dir and hydra.sweep.dir are both given, the mode decides."""
    folders, rest = _take(words, r"hydra\.(run|sweep)\.dir")
    if not folders:
        return rest
    key = sorted(folders)[-1 if multirun else 0]
    if _take(rest, "out")[0]:
        raise RequestError(f"out and {key} both name the results folder. Give one of them.")
    return [*rest, f"out={with_job_name(folders[key])}"]


def _with_launcher(words: Sequence[str]) -> list[str]:
    given, rest = _take(words, r"hydra/launcher|hydra\.launcher\.[\w.-]+")
    name = given.pop("hydra/launcher", None)
    values = {key.split(".", 2)[2]: value for key, value in given.items() if value != "null"}
    if name is not None and name not in _LAUNCHERS:
        raise RequestError(f"hydra/launcher={name} is not supported. {suggest(name, _LAUNCHERS)}")
    if name != "submitit_slurm":
        if values:
            raise RequestError(f"hydra.launcher.{min(values)} needs hydra/launcher=submitit_slurm.")
        return rest if name is None else ["launcher=local", *rest]
    # As submitit does, the command waits for its jobs. The user's own launcher keys come later.
    more, rest = _take(rest, r"launcher\.sbatch_args")
    typed = [own[1:-1] if own.startswith("[") else own for own in more.values()]
    options = ",".join(filter(None, [*map(quoted, _sbatch_options(values)), *typed]))
    rest = [f"launcher.sbatch_args=[{options}]", *rest] if options else rest
    return ["launcher=slurm", "launcher.wait=true", *_slurm_settings(values), *rest]


def _sbatch_options(values: dict[str, str]) -> Iterator[str]:
    for key, value in values.items():
        if (key in _SBATCH_KEYS or key.startswith(_ADDITIONAL)) and value.lower() != "false":
            name = f"--{key.removeprefix(_ADDITIONAL).replace('_', '-')}"
            yield name if value.lower() == "true" else f"{name}=" + value.strip("'\"")


def _slurm_settings(values: dict[str, str]) -> list[str]:
    known = (*_SLURM_KEYS, *_SBATCH_KEYS, *_OTHER_KEYS, *_IGNORED)
    for key, value in values.items():
        if key not in known and not key.startswith(_ADDITIONAL):
            hint = f"{suggest(key, known)} launcher.sbatch_args takes any option of sbatch."
            raise RequestError(f"hydra.launcher.{key} is not supported. {hint}")
        if key in _OTHER_KEYS and not value.isdecimal():
            raise RequestError(f"hydra.launcher.{key}={value} is not a whole number.")
    own = [form.format(values[key]) for key, form in _SLURM_KEYS.items() if key in values]
    # One task starts all ranks of a node, so it needs what all of submitit's tasks would get.
    tasks = int(values.get("tasks_per_node", 1))
    for unit in ("cpus", "gpus"):
        if count := values.get(f"{unit}_per_task"):
            own.append(f"{unit}_per_node={tasks * int(count)}")
    if "max_num_timeout" in values:
        own.append(f"requeue={int(values['max_num_timeout']) > 0}")
    return [f"launcher.{word}" for word in own]
