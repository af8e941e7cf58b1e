"""The key=value words of the commands that have no config."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import RequestError, suggest


def read_words(
    command: str, words: Sequence[str], keys: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """The paths, and the values. A path may have an = in it, as Hydra's folders do."""
    paths, values = [], {}
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if equals and key in keys:
            if not value:
                raise RequestError(f"{key}= has no value.")
            values[key] = value
        elif equals and "/" not in key and "." not in key and not Path(word).exists():
            raise RequestError(f"{command} has no setting {key}. {suggest(key, keys)}")
        else:
            paths.append(word)
    return paths, values


def choice(key: str, value: str, options: Collection[str]) -> str:
    if value.lower() not in options:
        raise RequestError(f"{key}={value} is not known. {suggest(value, options)}")
    return value.lower()
