"""`list`, `describe` and `--cfg job` keep every option, key and default."""

import pytest
import yaml

from .support import DATA, TEXT, assert_as_released, command, copy_files, departures, released

OPTIONS = released("options")


def test_list_has_every_released_option_with_a_description():
    expected = {}
    for group, name in (option.split("=") for option in OPTIONS):
        expected.setdefault(group, {})[name] = TEXT
    assert_as_released(expected, command("list --json").json)


@pytest.mark.parametrize("option", OPTIONS)
def test_describe_gives_the_released_facts_and_defaults(option):
    old, new = dict(OPTIONS[option]), command(f"describe {option} --json").json
    group, name = option.split("=")
    required = old.pop("required", [])
    arguments = {
        key: {"default": default, "required": key in required, "accepts": TEXT, "doc": TEXT}
        for key, default in old.pop("defaults").items()
    }
    # There may be more of these, but the first variant is the reference.
    for key in old.keys() & {"variants", "comprehensive", "points"}:
        for item in old[key]:
            assert any(not departures(item, one) for one in new[key]), (key, item)
        assert key != "variants" or new[key][0] == old[key][0]
        del old[key]
    entry = {"name": name, "group": group, "description": TEXT, "arguments": arguments}
    assert_as_released(entry | old, new)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("gpt2", {"group": "model", "name": "gpt2", "parameters": 124_475_904}),
        ("+model=GPT2", {"group": "model", "name": "gpt2"}),
        ("strategy/fsdp", {"group": "strategy", "name": "fsdp"}),
        ("file", {"group": "model", "name": "file"}),
        ("auto", {"group": "precision", "name": "auto"}),
        (
            "gpt2 model.layers=1",
            {"parameters": 46_509_312, "arguments": {"layers": {"default": 1}}},
        ),
        ("torch op.function=erf", {"group": "op", "dims": "*"}),
    ],
)
def test_describe_takes_a_bare_name_and_overrides(words, expected):
    assert_as_released(expected, command(f"describe {words} --json").json)


def test_a_config_folder_adds_options_whose_comment_is_their_description():
    folder = f"--config-dir '{DATA / 'manual' / 'conf'}'"
    assert "used as +model=deep" in command(f"list --json {folder}").json["model"]["deep"]
    assert command(f"describe deep --json {folder}").json["arguments"]["layers"]["default"] == 36


def config_of(words):
    copy_files()
    return yaml.safe_load("\n".join(command(f"--cfg job {words}").lines))


@pytest.mark.parametrize("words", released("configs"))
def test_the_composed_config_has_the_released_keys_and_values(words):
    assert_as_released(released("configs")[words], config_of(words))
