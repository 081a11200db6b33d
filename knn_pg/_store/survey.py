"""What a table's columns are good for, judged by their types and a sample of their values."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from knn_pg._db.describe import Table
from knn_pg._db.expressions import of
from knn_pg._db.steps import Query, Steps, row, value
from knn_pg._recipe.kinds import KINDS, LABEL_FORMS
from knn_pg._recipe.recipe import LOCATION, Column

_SAMPLE = 10_000
_FEWEST_VALUES = 10  # So few may all differ by chance.
_MOST_CLASSES = 20
_NAMED_ID = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
# The names that R, pandas, Polars and SQL exports give to row numbers.
_ROW_NUMBER_NAME = re.compile(
    r"row[\W_]?(names?|n[or]|num(ber)?|index|idx)|unnamed\W*_?\d+|__index_level_\d+__", re.IGNORECASE
)
# These may also name a measurement, so they count only if nearly all values differ.
_AMBIGUOUS_ROW_NUMBER_NAME = re.compile(r"row|index|idx|level_0|obs|seq|n[or]\.?|#", re.IGNORECASE)
# Independent measurements have one equal pair for every two pairs that differ by 1. So 20 consecutive pairs without
# a duplicate have probability (2/3)^20, and 7 expected duplicates without any have exp(-7): both are below 0.1%.
_MIN_CONSECUTIVE_PAIRS, _MIN_EXPECTED_DUPLICATES = 20, 7
_INTEGER_STATISTICS = """
SELECT count(*), count(*) FILTER (WHERE step = 0), count(*) FILTER (WHERE step = 1), min(x), max(x), avg(x),
       bool_and(is_ascending)
FROM (SELECT x, x - lag(x) OVER (ORDER BY x) AS step, is_ascending
      FROM (SELECT {column}::numeric AS x, {column} > lag({column}) OVER () AS is_ascending
            FROM {rows} AND {column} IS NOT NULL) scanned) sorted
"""


class Survey(NamedTuple):
    features: list[Column]
    ids: list[Column]  # Features that are integers, but name something.
    left_out: dict[str, str]


class _Values(NamedTuple):
    present: int
    distinct: int
    spaces: float  # In an average one.


def survey(
    source: Table, taken: Collection[Column], member: str, located: bool, judged: Mapping[str, str | None]
) -> Steps[Survey]:
    """Of the columns that are not `taken`, in the rows that meet the condition `member`. Those `judged` stay so."""
    found, rows = Survey([], [], {}), f"{source.name} _s WHERE {member}"
    names = {column.name for column in taken}
    has_rows = yield from value(f"SELECT EXISTS (SELECT FROM {rows})")
    for column in (column for column in source.columns.values() if column.name not in names):
        if not any(rules.takes(column, False) for rules in KINDS.values()):
            reason: str | None = f"has type {column.declared}"
        elif located and column.name == LOCATION:
            reason = "has the name of the location"
        elif column.name in judged:
            reason = judged[column.name]
        elif has_rows and (yield from value(f"SELECT NOT EXISTS (SELECT FROM {rows} AND {of(column)} IS NOT NULL)")):
            reason = "is empty"
        else:
            reason = yield from _what_tells_rows_apart(source, column, rows)
        if reason:
            found.left_out[column.name] = reason
        else:
            found.features.append(column)
            found.ids.extend([column] if column.is_integer and _NAMED_ID.search(column.name) else [])
    return found


def reasons(left_out: Mapping[str, str]) -> str:
    return "; ".join(f'"{name}" {reason}' for name, reason in left_out.items())


def holds_classes(source: Table, target: Column, member: str) -> Steps[bool]:
    """Whether an integer column has few values, each of them in several rows."""
    rows = f"{source.name} _s WHERE {member} AND {of(target)} IS NOT NULL"
    counts = yield Query(f"SELECT count(*) FROM {rows} GROUP BY {of(target)} LIMIT {_MOST_CLASSES + 1}")
    return len(counts) <= min(_MOST_CLASSES, max(sum(count for (count,) in counts) / 3, 2))


def _what_tells_rows_apart(source: Table, column: Column, rows: str) -> Steps[str | None]:
    has_row_number_name = bool(_ROW_NUMBER_NAME.fullmatch(column.name))
    if column.is_array or not (column.is_integer or column.form in LABEL_FORMS or has_row_number_name):
        return None
    values = yield from _values(column, rows)
    if values.present < _FEWEST_VALUES or values.distinct <= values.present / 2:
        return None
    if values.spaces >= 2:
        return "is free text"
    if has_row_number_name:  # Sampling with replacement repeats some, and pandas may have made them floats.
        return "is a unique id"
    if values.distinct < 0.9 * values.present:
        return None
    if not column.is_integer or _NAMED_ID.search(column.name) or (True, [column.name]) in source.indexes:
        return "is a unique id"
    is_unnamed_index = column.name == "column_1" and "column_2" not in source.columns  # From an empty CSV header.
    if is_unnamed_index or _AMBIGUOUS_ROW_NUMBER_NAME.fullmatch(column.name):
        return "is a unique id"
    return "is a unique id" if (yield from _is_running_number(column, rows)) else None


def _is_running_number(column: Column, rows: str) -> Steps[bool]:
    """Whether an integer column is a subset of a running number: measurements as dense as that would repeat."""
    statistics = yield from row(_INTEGER_STATISTICS.format(column=of(column), rows=rows))
    count, duplicate_count, consecutive_count, minimum, maximum, mean, is_ascending = statistics
    if consecutive_count >= _MIN_CONSECUTIVE_PAIRS + 10 * duplicate_count:
        return True
    if duplicate_count:
        return False
    span = maximum - minimum + 1
    is_uniform_from_zero = 0 <= minimum <= 10 * span / count and abs(mean - maximum / 2) < span / 6
    is_dense = count * (count - 1) / (2 * span) >= _MIN_EXPECTED_DUPLICATES
    return bool(10 * (span - 1) < 11 * count or (is_uniform_from_zero and (is_dense or is_ascending)))


def _values(column: Column, rows: str) -> Steps[_Values]:
    found = yield from value(
        "SELECT ARRAY[count(*), count(DISTINCT x), coalesce(avg(length(x) - length(replace(x, ' ', ''))), 0)]::float8[]"
        f' FROM (SELECT {of(column)}::text COLLATE "C" FROM {rows} AND {of(column)} IS NOT NULL'
        f" LIMIT {_SAMPLE}) given (x)"
    )
    return _Values(int(found[0]), int(found[1]), found[2])
