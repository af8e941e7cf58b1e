"""One side of a paired run: its Python, its folder, and the commands that launch it."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..errors import RequestError
from ..launch.lifetime import die_with_parent, stop_process
from ..results import journal
from ..workloads.userfiles import user_path

# What a run imports, and the packages that bring it.
_NEEDED = {
    "torch": "torch", "hydra": "hydra-core", "pandas": "pandas", "scipy": "scipy", "rich": "rich",
    "psutil": "psutil", "pynvml": "nvidia-ml-py", "msgspec": "msgspec",
    "charset_normalizer": "charset-normalizer",
}  # fmt: skip
_PROBE = (
    "import json, sys, importlib.util as u; print(json.dumps([sys.version_info >= (3, 11), "
    "[name for name in sys.argv[1:] if u.find_spec(name) is None], sys.path[1:]]))"
)


@dataclass(frozen=True)
class Side:
    """`words` are those of a command that runs it alone, in the folder `home`."""

    name: str
    words: Sequence[str]
    python: str = sys.executable
    home: Path = Path()
    # What goes in front of its module path.
    path: Sequence[str] = ()

    def launch(self, out: Path, replicate: int) -> None:
        # A suite may ask for replicates of its own, which would not be interleaved.
        words = ["resume", str(out)] if replicate else [*self.words, f"out={out}"]

        def recorded() -> bool:
            return any(record.replicate == replicate for record in journal.gather(out))

        # A case that fails is in the records, and no error here.
        self.call([*words, f"replicates={replicate + 1}"], failure_is_fine=recorded)

    def call(self, words: Sequence[str], failure_is_fine: Callable[[], bool] = bool) -> str:
        """What the command printed."""
        paths = {"PYTHONPATH": self.path, "PATH": [str(Path(self.python).parent)]}
        environ = os.environ | {
            name: os.pathsep.join(filter(None, [*first, os.getenv(name)]))
            for name, first in paths.items()
        }
        with subprocess.Popen(
            [self.python, "-P", "-m", "orchestrator", *words],
            cwd=self.home,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C comes to this process alone, which then ends that one in order.
            start_new_session=True,
            preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
        ) as process:
            try:
                printed, complaint = (b.decode(errors="replace") for b in process.communicate())
            finally:
                if process.poll() is None:
                    stop_process(process)
        if process.returncode and not (process.returncode == 1 and failure_is_fine()):
            last = complaint.strip().rpartition("error: ")[2] or f"status {process.returncode}"
            raise RequestError(f"On the {self.name} side: {last}")
        return printed


@contextmanager
def readied(base: Side, new: Side) -> Iterator[list[Side]]:
    """Both run this very package, so they measure in the same way, and each its own checkout."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-paired-") as root:
        Path(root, "orchestrator").symlink_to(Path(__file__).parents[1].absolute())
        yield [
            replace(side, path=[root, *_own_copies(_module_path(side), side, other)])
            for side, other in ((base, new), (new, base))
        ]


def find_python(text: str, key: str) -> str:
    """An interpreter, or the one of an environment's folder. A link is not followed."""
    path = user_path(text)
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise RequestError(f"{key}={text} is neither a Python nor the folder of an environment.")
    return str(Path(found).absolute())


def _module_path(side: Side) -> list[str]:
    """Refuses a Python that could not run a case."""
    key, command = f"{side.name}.python={side.python}", [side.python, "-c", _PROBE, *_NEEDED]
    try:
        done = subprocess.run(command, cwd=side.home, capture_output=True, timeout=60)
        recent, lacking, path = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RequestError(f"{key} does not start: {error}.") from None
    except (ValueError, IndexError, TypeError):
        recent = False
    if not recent:
        raise RequestError(f"{key} is not Python 3.11 or later.")
    if lacking:
        install = shlex.join(
            [side.python, "-m", "pip", "install", *map(_NEEDED.__getitem__, lacking)]
        )
        raise RequestError(f"{key} lacks packages that a run needs. Run: {install}")
    return path


def _own_copies(path: Sequence[str], side: Side, other: Side) -> Iterator[str]:
    """PYTHONPATH or `pip install -e` may lead into the other checkout. Both would run that."""
    mine, theirs = side.home.resolve(), other.home.resolve()
    for entry in (Path(entry).resolve() for entry in path if not entry.endswith("-packages")):
        already = entry.is_relative_to(mine) and mine.is_relative_to(theirs)
        if entry.is_relative_to(theirs) and not already:
            yield from [str(copy)] if (copy := mine / entry.relative_to(theirs)).is_dir() else ()
