"""A user's words, made fit for a terminal or a table."""

from collections.abc import Iterable


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def shortened(names: Iterable[str], width: int) -> list[str]:
    """Cut in the middle to `width`, or to as much more as keeps different names different."""
    whole = list(map(one_line, names))
    while len(set(cut := [_cut(name, width) for name in whole])) < len(set(whole)):
        width += 1
    return cut


def _cut(name: str, width: int) -> str:
    start = (width - 3) // 2
    return name if len(name) <= width else f"{name[:start]}...{name[start + 3 - width :]}"


def joined(*parts: object, by: str = " ") -> str:
    """Joins the parts that are not empty, None or False."""
    return by.join(str(part) for part in parts if part)
