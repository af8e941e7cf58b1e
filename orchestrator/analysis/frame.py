"""Records as a pandas frame."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, get_args, get_type_hints

import pandas as pd

from ..errors import RequestError
from ..records.case import Case
from ..records.result import Summary

_LEADING = ("id", "replicate", "status", "reason")


def to_frame(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each record, with the fields of `case` and `summary` as columns of their own."""
    rows = [
        {key: value for key, value in record.items() if key not in ("case", "summary")}
        | record["case"]
        | record["summary"]
        for record in records
    ]
    known = [*_LEADING, *(field.name for kind in (Case, Summary) for field in fields(kind))]
    columns = list(dict.fromkeys([*known, *(key for row in rows for key in row)]))
    frame = pd.DataFrame(rows, columns=columns)
    # A column of nulls would otherwise have no numeric type, and integers would become floats.
    for name, hint in (get_type_hints(Case) | get_type_hints(Summary)).items():
        kinds = get_args(hint)
        if kinds in ((int, type(None)), (float, type(None))):
            try:
                frame[name] = frame[name].astype("Int64" if int in kinds else "float64")
            except (TypeError, ValueError) as error:
                raise RequestError(f"A record's `{name}` is damaged: {error}.") from None
    return frame
