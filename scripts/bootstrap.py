"""Makes sure that .venv holds what the product needs, and prints the path of its Python.

    python scripts/bootstrap.py [test]

A suitable torch that the calling Python already has is borrowed, and that environment is never
changed. Otherwise the pinned torch is installed. Only the standard library is needed.
"""

import fcntl
import importlib.metadata
import os
import re
import site
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PACKAGES = VENV / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
STAMP = VENV / "requirements.txt"
PINNED_TORCH = "torch==2.13.0"
# Succeeds if the environment still starts and still has a torch, borrowed or its own.
HEALTH_CHECK = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
# Distributions ship both apart: venv needs the first, and Inductor the second.
SYSTEM_CHECK = "import ensurepip, sysconfig; open(sysconfig.get_path('include') + '/Python.h')"
FOR_TESTS = "test" in sys.argv[1:]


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


def quickest_python() -> str:
    """The system's Python of this version, in place of one that is not optimised, like pyenv's."""
    if "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or ""):
        return sys.executable
    system = Path("/usr/bin/python{}.{}".format(*sys.version_info))
    if os.getenv("PYTHON") or not system.exists():
        return sys.executable
    complete = subprocess.run([system, "-c", SYSTEM_CHECK], capture_output=True).returncode == 0
    return str(system) if complete else sys.executable


def create(wanted: list[str]) -> None:
    if Path(sys.prefix).resolve() == VENV.resolve():
        sys.exit(f"{VENV} has lost its torch. Deactivate it and run the command again.")
    borrowed = torch_to_borrow(wanted)
    say(f"Setting up {VENV} with {f'the torch in {borrowed}' if borrowed else PINNED_TORCH}.")
    python = quickest_python() if FOR_TESTS and borrowed is None else sys.executable
    call(python, "-m", "venv", "--clear", VENV)
    lines = [str(ROOT)]
    if borrowed is not None:
        folders = dict.fromkeys([str(borrowed), *site.getsitepackages()])
        lines += [f"import site; site.addsitedir({folder!r})" for folder in folders]
    (PACKAGES / "orchestrator.pth").write_text("\n".join(lines) + "\n")
    if borrowed is None:
        install([PINNED_TORCH])


def install(lines: list[str]) -> None:
    # Compiling every module takes a minute, and the tests compile the few that they import.
    flags = ["--no-compile"] if FOR_TESTS else []
    call(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *flags, *lines)


def installed_by_uv(lines: list[str]) -> bool:
    """uv takes a fraction of pip's time, but sees neither a borrowed torch nor pip's own index."""
    pip = [str(PYTHON), "-m", "pip", "--disable-pip-version-check"]
    settings = subprocess.run([*pip, "config", "list"], capture_output=True, text=True).stdout
    if not (PACKAGES / "torch").exists() or re.search(r"\.(no-index|index-url)=", settings):
        return False
    uv = [str(VENV / "bin" / "uv"), "pip", "install", "--no-cache", f"--python={PYTHON}"]
    return all(
        subprocess.run(command, capture_output=True).returncode == 0
        for command in ([*pip, "install", "uv"], [*uv, *lines])
    )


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
            if not (FOR_TESTS and installed_by_uv(wanted)):
                install(wanted)
            STAMP.write_text("\n".join(wanted) + "\n")
    print(PYTHON)


if __name__ == "__main__":
    main()
