"""Writing to the terminal."""

import shutil
import sys

from rich.console import Console, RenderableType

from ..analysis.plaintext import printable


def display(renderable: RenderableType) -> None:
    """Prints to standard output, at most 80 columns wide and without padding at line ends."""
    console = Console(width=min(80, max(40, shutil.get_terminal_size().columns)), highlight=False)
    with console.capture() as capture:
        console.print(renderable, markup=False, emoji=False)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)
