"""Reads a report that is open in Chromium."""

import pytest

from scripts.benchmarks.browser import find_chromium

IN_CHROMIUM = [
    pytest.mark.skipif(find_chromium() is None, reason="no Chromium; scripts/test unpacks one"),
    pytest.mark.xdist_group("browser"),
]


def traces(page, chart):
    return page.eval_on_selector(f"#{chart} .plot", "plot => plot.data")


def named_traces(page, chart):
    return {own["name"].replace("<br>", " "): own for own in traces(page, chart) if "name" in own}


def column(page, title):
    at = page.locator("#table th").all_inner_texts().index(title) + 1
    return page.locator(f"#table tr.case td:nth-child({at})").all_inner_texts()


def words(page, selector):
    return " ".join(page.inner_text(selector).split())


def cards(page):
    """Those that are not folded away."""
    return [" ".join(text.split()) for text in page.locator("article:visible").all_inner_texts()]
