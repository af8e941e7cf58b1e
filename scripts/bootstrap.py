"""Makes sure that .venv holds what the product needs, and prints the path of its Python.

    python scripts/bootstrap.py [test]

A suitable torch that the calling Python already has is borrowed, and that environment is never
changed. Otherwise the pinned torch is installed. Only the standard library is needed.
"""

import fcntl
import importlib.metadata
import re
import site
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "requirements.txt"
PINNED_TORCH = "torch==2.13.0"
# Succeeds if the environment still starts and still has a torch, borrowed or its own.
HEALTH_CHECK = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [*project["dependencies"], *optional]


def torch_to_borrow(wanted: list[str]) -> Path | None:
    """The folder that holds this Python's torch, if the product supports its version."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    bounds = next(line for line in wanted if line.startswith("torch>="))
    lowest, beyond, found = (
        tuple(map(int, pair))
        for pair in re.findall(r"(\d+)\.(\d+)", f"{bounds} {torch.version}")[:3]
    )
    return Path(str(torch.locate_file(""))) if lowest <= found < beyond else None


def create(wanted: list[str]) -> None:
    if Path(sys.prefix).resolve() == VENV.resolve():
        sys.exit(f"{VENV} has lost its torch. Deactivate it and run the command again.")
    borrowed = torch_to_borrow(wanted)
    say(f"Setting up {VENV} with {f'the torch in {borrowed}' if borrowed else PINNED_TORCH}.")
    call(sys.executable, "-m", "venv", "--clear", VENV)
    lines = [str(ROOT)]
    if borrowed is not None:
        folders = dict.fromkeys([str(borrowed), *site.getsitepackages()])
        lines += [f"import site; site.addsitedir({folder!r})" for folder in folders]
    packages = VENV / "lib" / f"python{sys.version_info[0]}.{sys.version_info[1]}" / "site-packages"
    (packages / "orchestrator.pth").write_text("\n".join(lines) + "\n")
    if borrowed is None:
        install([PINNED_TORCH])


def install(lines: list[str]) -> None:
    # Compiling every module takes a minute, and the tests compile the few that they import.
    flags = ["--no-compile"] if "test" in sys.argv[1:] else []
    call(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *flags, *lines)


def call(*command: object) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\nSet-up failed at: {' '.join(words)}")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def healthy() -> bool:
    return PYTHON.exists() and subprocess.run([PYTHON, "-c", HEALTH_CHECK]).returncode == 0


def main() -> None:
    wanted = requirements(sys.argv[1:])
    # Several commands may start at once on a fresh checkout.
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not healthy():
            create(wanted)
        installed = STAMP.read_text().splitlines() if STAMP.exists() else []
        if not set(wanted) <= set(installed):
            say("Installing dependencies. This happens once.")
            install(wanted)
            STAMP.write_text("\n".join(wanted) + "\n")
    print(PYTHON)


if __name__ == "__main__":
    main()
