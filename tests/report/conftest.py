import pytest

from scripts.benchmarks.browser import chromium

from ..stored import command


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def report(browser, tmp_path, capsys):
    """Opens the report of these runs. Any request, dialog or complaint fails the test."""
    file, events = tmp_path / "report.html", []
    page = browser.new_context(offline=True).new_page()
    page.set_default_timeout(120_000)
    page.on(
        "request",
        lambda r: r.url.startswith(("data:", "blob:", file.as_uri())) or events.append(r.url),
    )
    page.on("console", lambda said: said.type == "error" and events.append(said.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))

    def open_(*runs, width=1280):
        assert command(capsys, "report", *runs, f"out={file}").status == 0
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_
    page.context.close()
    assert not events
