"""The `env` setting: variables that are part of a case."""

import re
from typing import Any

from ..errors import RequestError

_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_SECRET = re.compile(
    "(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS)_?KEY)(_|$)", re.I
)
_PASSWORD_IN_URL = re.compile(r"://[^/]*:[^/]*@")
_OF_THE_LAUNCH = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR",
    "MASTER_PORT",
)  # fmt: skip
_IN_THE_SHELL = {
    "CUDA_VISIBLE_DEVICES": "would hide GPUs that the plan counts on. Set it in the shell.",
    "PYTHONPATH": "could give the workers another torch than is recorded. Set it in the shell.",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "would falsify the precision. Use precision=tf32.",
}


def as_variables(node: Any) -> dict[str, str] | None:
    """Names with their values as text. A null leaves the variable as the shell has it."""
    if not isinstance(node, dict):
        raise RequestError("env takes variables one by one, for example env.NCCL_ALGO=Ring.")
    found = {}
    for name, value in sorted((str(name), value) for name, value in node.items()):
        if not _NAME.fullmatch(name):
            raise RequestError(f"env.{name} is not the name of a variable.")
        if isinstance(value, dict | list) or "\0" in str(value):
            raise RequestError(f"env.{name} takes text. Put its value in quotes.")
        if name in _OF_THE_LAUNCH or name.startswith(("PET_", "TORCHELASTIC_")):
            raise RequestError(f"env.{name} is set by the launch. Use world_size and launcher.")
        if name in _IN_THE_SHELL:
            raise RequestError(f"env.{name} {_IN_THE_SHELL[name]}")
        if _SECRET.search(name) or _PASSWORD_IN_URL.search(str(value)):
            raise RequestError(
                f"env.{name} looks like a secret, and `env` is saved with the results. Set it in "
                "the shell, from which the workers inherit it."
            )
        if value is not None:
            found[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return found or None
