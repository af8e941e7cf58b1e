"""A headless Chromium, for the tests and the benchmark of the report."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

UNPACKED = Path(__file__).resolve().parents[1] / ".chromium"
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


@contextmanager
def chromium() -> Iterator[Any]:
    """Playwright's browser object."""
    from playwright.sync_api import sync_playwright

    if (found := find_chromium()) is None:
        raise SystemExit("There is no Chromium. Install it, or let scripts/test unpack one.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=found[0], args=_QUIET, env=os.environ | found[1]
        )
        try:
            yield browser
        finally:
            browser.close()
