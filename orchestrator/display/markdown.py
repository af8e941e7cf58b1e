"""Markdown in which a user's words stay words: no markup, link, mention or broken table."""

import re
from collections.abc import Iterable, Sequence

from .text import printable


def code(words: str) -> str:
    plain = printable(words).replace("\n", " ")
    fence = "`" * (1 + max(map(len, re.findall("`+", plain)), default=0))
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{plain}{pad}{fence}" if plain.strip() else ""


def text(words: str) -> str:
    plain = re.sub(r"[\\`*_\[\]<>~&$#]", r"\\\g<0>", printable(words).replace("\n", " "))
    # GitHub finds mentions, issues, emoji and addresses after it has read the escapes.
    return re.sub(r"[@#:](?=[\w/\\])|www(?=\.)", r"\g<0>&#8203;", plain)


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str] = ()) -> str:
    """The cells are Markdown already. The columns named in `right` are aligned so."""
    rule = ["--:" if title in right else "---" for title in titles]
    cells = ([cell.replace("|", "\\|") for cell in row] for row in (titles, rule, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
