"""A headless Chromium, for the tests and the benchmark of the report."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

UNPACKED = Path(__file__).resolve().parents[2] / ".chromium"
_QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking")
_FONTS = "<fontconfig><dir>{0}/usr/share/fonts</dir><cachedir>{0}/cache</cachedir></fontconfig>"


def find_chromium() -> tuple[str, dict[str, str]] | None:
    """The system's, or else the one that scripts/test has unpacked, with the variables it needs."""
    if found := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None):
        return found, {}
    root = UNPACKED / "root"
    if not (program := root / "usr/lib/chromium/chromium").exists():
        return None
    (fonts := root / "fonts.conf").write_text(_FONTS.format(root))
    folders = dict.fromkeys(str(library.parent) for library in root.rglob("lib*.so*"))
    return str(program), {"LD_LIBRARY_PATH": ":".join(folders), "FONTCONFIG_FILE": str(fonts)}


def _needed() -> tuple[str, dict[str, str]]:
    if (found := find_chromium()) is None:
        raise SystemExit("There is no Chromium. Install it, or let scripts/test unpack one.")
    return found[0], {**os.environ, **found[1]}


@contextmanager
def chromium() -> Iterator[Any]:
    """Playwright's browser object."""
    from playwright.sync_api import sync_playwright

    program, environ = _needed()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET, env=environ)
        try:
            yield browser
        finally:
            browser.close()


def seconds_to_draw(report: Path) -> float:
    """From navigation to the last chart, in a new browser. A debugger would slow it by a fifth."""
    program, environ = _needed()
    flags = [
        *_QUIET,
        "--headless",
        "--enable-logging=stderr",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *flags, f"--user-data-dir={profile}", report.as_uri()]
        with subprocess.Popen(command, env=environ, stderr=subprocess.PIPE, text=True) as browser:
            try:
                said = (re.search(r"Drawn after (\d+) ms", line) for line in browser.stderr or ())
                return int(next(filter(None, said))[1]) / 1e3
            finally:
                browser.terminate()
