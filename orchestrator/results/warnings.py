"""A warning has a code and fields for programs, and a text for people. No logic reads the text."""

from collections.abc import Sequence
from typing import Any, Self, TypedDict

from .case import Record
from .stats import grouped


class Notice(Record, frozen=True):
    code: str
    text: str
    fields: dict[str, Any] = {}

    @property
    def subject(self) -> str:
        """What it is about, without the measured numbers that differ from launch to launch."""
        own = {k: v for k, v in self.fields.items() if k == "rank" or type(v) not in (int, float)}
        return f"{self.code} {sorted(own.items())}"


class WarningCode(TypedDict):
    code: str
    fields: dict[str, Any]


class Warned(Record, frozen=True):
    """A record whose `warnings` are texts, and whose `warning_codes` go with them one by one."""

    @property
    def notices(self: Any) -> list[Notice]:
        if len(self.warning_codes) != len(self.warnings):
            return [warning("uncoded", text, text=text) for text in self.warnings]
        pairs = zip(self.warnings, self.warning_codes, strict=True)
        return [Notice(own["code"], text, own["fields"]) for text, own in pairs]

    def warned(self, *notices: Notice) -> Self:
        """With these warnings added. A text stands only once."""
        kept = list({notice.text: notice for notice in (*self.notices, *notices)}.values())
        codes = [WarningCode(code=notice.code, fields=notice.fields) for notice in kept]
        return self.replace(warnings=[notice.text for notice in kept], warning_codes=codes)


def warning(code: str, text: str, /, **fields: Any) -> Notice:
    return Notice(code, text, fields)


def merge_launches(launches: Sequence[Warned]) -> list[str]:
    """A warning that several launches give with numbers of their own stands once."""
    given = [(at, notice) for at, launch in enumerate(launches) for notice in launch.notices]
    merged: list[str] = []
    for alike in grouped(given, lambda item: item[1].subject).values():
        texts = list(dict.fromkeys(notice.text for _, notice in alike))
        # Two from one launch are about two things.
        if len(texts) > 1 and len({at for at, _ in alike}) == len(alike):
            often = f"{len(alike)} of {len(launches)} launches"
            texts = [f"{texts[0]} Seen in {often}; the numbers are from the first."]
        merged += texts
    return merged
