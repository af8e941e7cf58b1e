"""What planning needs from the config of a Transformers model, read without importing torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ..userfiles import user_path

LIMITS = ("max_position_embeddings", "max_target_positions", "n_positions")
# RoBERTa counts two positions that no token can have.
MULTIPLE = 64


def text_sizes(name: str, revision: str | None) -> dict[str, int]:
    """Empty if the config cannot be read, which the worker that builds the model reports."""
    path = user_path(name)
    file = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads((file if path.exists() else _downloaded(name, revision)).read_bytes())
        values: dict[str, Any] = config.get("text_config") or config
        # T5 has one, though its positions are relative.
        if values.get("is_encoder_decoder"):
            values.pop("n_positions", None)
        return {key: own for key, own in values.items() if type(own) is int and own > 0}
    except Exception:
        return {}


def usable_positions(sizes: dict[str, int]) -> int | None:
    limit = next(filter(None, map(sizes.get, LIMITS)), None)
    return limit and (limit // MULTIPLE * MULTIPLE or limit)


@cache
def _downloaded(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=revision))
