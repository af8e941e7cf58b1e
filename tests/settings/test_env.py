"""One filter keeps secrets out of the `env` setting and out of the recorded variables."""

import re

import pytest

from orchestrator import RequestError
from orchestrator.plan import saved
from orchestrator.plan.request import read_config, read_request
from orchestrator.settings.env import exported, recorded_variables
from orchestrator.settings.secrets import revealed

HARMLESS = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TORCH_MAX_TOKENS": "4096",
    "TORCH_TOKENIZERS_PARALLELISM": "false",
    "NCCL_IB_PKEY": "0x7fff",
    "TORCH_DISABLE_IMPLICIT_TOKEN": "1",
    "TORCH_PRIVATE_DIR": "/tmp/mine",
    "TORCH_HUB_TOKEN": "/mount-of-the-nodes/token",
    "TORCH_TIKTOKEN_CACHE": "cache",
    "TORCH_AUTH_USER": "alice123",
    "TORCH_PRIVATE_IP": "172.31.10.100",
    "TORCH_DISPATCH_KEY": "AutogradCUDA",
    "TORCHINDUCTOR_CACHE_KEY": "9f86d081884c7d659a2feaa0c55ad015",
    "TORCH_ENROOT": "docker://alice@registry.example#team/image",
    "TORCH_IMAGE": "docker://ubuntu:22.04@sha256:0a1b",
    "TORCH_REPO": "ssh://git@host/x",
    "NCCL_SOCKET_IFNAME": "^lo,docker0",
    "TORCHINDUCTOR_CACHE_DIR": "/home/me@lab/cache",
    "TRITON_REMOTE": "redis://cache.example:6379/0",
}


def read_env(variables):
    return read_config(["model=gpt2", *(f"env.{k}='{v}'" for k, v in variables.items())]).env


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "hunter2"),
        ("TORCH_HUB_TOKEN", "hunter2"),
        ("TORCH_API_KEY", "hunter2"),
        ("TORCH_KEY", "0a1bhunter29c8d7e6f"),
        ("PGPASSWORD", "hunter2"),
        ("PGPASSWORD", "1234"),
        ("WANDB_KEY", "hunter2"),
        ("MYSQL_PWD", "hunter2"),
        ("REPO", "https://hunter2@host/x"),
        ("NCCL_PROXY", "user:hunter2@host"),
        ("NCCL_PROXY", "user:hunter2@127.0.0.1:3128"),
        ("TORCH_HOME", "s3://id:hunter2/with+slash@bucket"),
        ("TORCH_HUB", "hf_" + "hunter2" * 5),
        ("TORCH_HEADER", "Bearer hunter2"),
        ("TORCH_AUTH_HEADER", "hunter2"),
        ("TORCHINDUCTOR_REDIS_PASSWORD", "hunter2"),
        ("NCCL_client_secret", "hunter2"),
        ("UCX_CREDENTIALS", "hunter2"),
        ("TRITON_REMOTE", "redis://me:hunter2@cache.example"),
        ("TRITON_REMOTE", "me:hunter2@cache.example"),
        ("TORCH_HOME", "https://models.example/hub?v=1&sig=hunter2"),
    ],
)
def test_a_secret_is_neither_recorded_nor_saved(name, value):
    """What the first release ran still runs."""
    kept = {"NCCL_ALGO": "Ring"}
    assert recorded_variables({name: value} | kept) == kept
    if re.search("TOKEN|API_KEY|_PASSWORD|secret|CREDENTIALS", name) or "//me:" in value:
        with pytest.raises(RequestError, match=f"env.{name} looks like a secret") as refusal:
            read_env({name: value})
        assert "hunter2" not in str(refusal.value)
        return
    request = read_request(["model=gpt2", f"env.{name}='{value}'"])
    assert value not in saved.request_text(request) and "hunter2" not in saved.request_text(request)
    with exported(request.secrets):
        assert revealed(request.shared.env) == {name: value}


def test_what_only_resembles_a_secret_is_recorded_and_accepted():
    assert recorded_variables(HARMLESS | {"EDITOR": "vi"}) == HARMLESS == read_env(HARMLESS)
