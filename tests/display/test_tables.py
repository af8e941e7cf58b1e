"""Names in the terminal's tables: one row each, and never two alike."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.display.text import shortened

from ..stored import launches, printed


@given(st.lists(st.text("ab.\n\x1b", max_size=20), max_size=6), st.integers(5, 12))
def test_different_names_stay_different(names, width):
    cut = shortened(names, width)
    assert len(set(zip(names, cut, strict=True))) == len(set(cut)) == len(set(names))
    assert all(name.isprintable() for name in cut)


def test_only_as_much_is_kept_as_tells_them_apart():
    assert shortened(["eager", "mine.py:my_backend"], 12) == ["eager", "mine...ckend"]
    assert shortened(["abcde1vwxyz_long", "abcde2vwxyz_long"], 9) == [
        "abcde1...z_long",
        "abcde2...z_long",
    ]


def test_each_variant_has_a_row_that_tells_it():
    names = ["triton_BLOCK_M128_BLOCK_N64", "triton_BLOCK_M128_BLOCK_N128", "two\nlines"]
    records = [launches([ms], operator=True, variant=name)[0] for ms, name in enumerate(names, 1)]
    rows = [line.split() for line in printed(records, ["time"]).splitlines()]
    assert [row for row in rows if row[1:] in (["1,000"], ["2,000"], ["3,000"])] == [
        ["triton_BLO...8_BLOCK_N64", "1,000"],
        ["triton_BLO..._BLOCK_N128", "2,000"],
        ["two\\nlines", "3,000"],
    ]


def test_a_models_name_stays_in_its_row():
    records = [
        launches([1], workload=name, record={"arguments": []})[0] for name in ("two\nlines", "one")
    ]
    assert any(line.startswith("two\\nlines ") for line in printed(records, []).splitlines())
