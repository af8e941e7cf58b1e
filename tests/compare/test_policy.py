"""Policy files, as people write and save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.compare.policy import read_policy

CLEAN = "thresholds:\n  time: 2.5%\nfloors:\n  time: 5 us\n  memory: 2 MiB\nfail_on: [missing]\n"
KEYS = st.sampled_from(
    ["thresholds", "floors", "fail_on", "cases", "match", "quarantine", "time", "shape", "missing"]
)
VALUES = st.sampled_from(["5%", "1 ms", "true", "", "1e999%", "*", 7, None]) | st.text(max_size=4)
TREES = st.recursive(
    VALUES, lambda own: st.lists(own, max_size=3) | st.dictionaries(KEYS, own), max_leaves=6
)


def policy(folder, text, encoding="utf-8"):
    (folder / "policy.yaml").write_bytes(text.encode(encoding))
    return read_policy(folder / "policy.yaml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("5 us", "5µs").replace("2.5%", "2,5 %"), "cp1252"),
        (CLEAN.replace("5 us", "5 \N{GREEK SMALL LETTER MU}s"), "utf-8"),
        (CLEAN.replace("5 us", "5 \N{MICRO SIGN}s"), "utf-8"),
        (CLEAN.replace("2.5%", "0.025").replace("5 us", "5e-3 ms"), "utf-8-sig"),
        (f"```yaml\n{CLEAN}```".replace("[missing]", "{missing: Yes, cant_tell: no}"), "utf-8"),
    ],
)
def test_the_same_policy_in_other_spellings(tmp_path, text, encoding):
    found = policy(tmp_path, text, encoding)
    limits = found.limits_of("id", {"op": "mm"})
    usual = {"memory": 0.02, "compile": 0.1, "loss": 0.01, "ttft": 0.02, "tpot": 0.02}
    assert limits.thresholds == usual | {"time": 0.025, "energy": None}
    floors = {"time": 0.005, "memory": 2**21, "compile": 1, "ttft": 0, "tpot": 0}
    assert limits.floors == pytest.approx(floors | {"energy": 0})
    assert found.fail_on == {"missing"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threshold: {time: 5%}", "Did you mean thresholds"),
        ("thresholds: {time: 5}", "as 5% or 0.05"),
        ("thresholds: {time: -5%}", "thresholds.time is '-5%'"),
        ("floors: {time: 5}", "one of ns, us, ms"),
        ("floors: {time: '1,000 us'}", "floors.time is '1,000 us'"),
        ("floors: {memory: 5 ms}", "floors.memory"),
        ("fail_on: {missing: maybe}", "true or false"),
        ("cases: [{quarantine: true}]", "rule 1 needs a `match`"),
        ("cases: [{match: {modle: a}, quarantine: true}]", "Did you mean model"),
        ("cases: [{match: {model: a}}]", "rule 1 has no `thresholds`"),
        ("floors: {}\nfloors: {}", "repeats the key floors"),
        ("floors:\n\ttime: 1 ms", "Indent with spaces"),
        ("# nothing", "There is nothing"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(RequestError, match=message):
        policy(tmp_path, text)


@pytest.mark.parametrize(
    ("reason", "encoding"),
    [
        ("varies by 5 \N{GREEK SMALL LETTER MU}s", "utf-8"),
        ("größer, 5 \N{MICRO SIGN}s, 3 €", "cp1252"),
    ],
)
def test_text_outside_ascii_is_read_as_it_was_typed(tmp_path, reason, encoding):
    text = f"cases: [{{match: {{op: mm}}, quarantine: '{reason}'}}]"
    assert policy(tmp_path, text, encoding).limits_of("id", {"op": "mm"}).quarantine == reason


def test_only_a_star_is_special_and_an_id_is_no_number(tmp_path):
    text = "cases: [{match: {op: 'test[a?]*', id: 12e345, lr: 1e-4}, quarantine: true}]"
    (rule,) = policy(tmp_path, text).cases
    assert rule.applies("12e345", {"op": "test[a?]#2", "lr": "0.0001"})
    assert not rule.applies("12e345", {"op": "testa", "lr": "0.0001"})
    assert not rule.applies("12e3456", {"op": "test[a?]", "lr": "0.0001"})


@given(tree=TREES, rule=st.dictionaries(KEYS, TREES, max_size=2))
def test_any_tree_is_read_or_refused(tmp_path_factory, tree, rule):
    for whole in (tree, {"cases": [{"match": {"shape": tree}, **rule}]}):
        try:
            found = policy(tmp_path_factory.getbasetemp(), json.dumps(whole))
        except RequestError as error:
            assert "policy.yaml" in str(error)
        else:
            limits = found.limits_of("id", {"op": "mm", "shape": "7"})
            assert 0 <= limits.threshold("time") < float("inf")
