"""Build the one error that reports every column with values that do not fit its type."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from knn_pg._inputs.fields import Conventions, Strays, every, some
from knn_pg._inputs.footers import SUMMARY_LABEL
from knn_pg._inputs.numbers import has_number_with_unit
from knn_pg.errors import InvalidInput, Option

_MAX_LOCATED_COLUMNS = 5  # Finding a line number reads the file again.
_MAX_MARKERS_PER_COLUMN = 8
_MAX_MARKERS_LENGTH = 300


def build_invalid_values_error(
    failures: Sequence[Strays], columns: Mapping[str, pa.ChunkedArray], conventions: Conventions
) -> InvalidInput:
    """Name the first invalid value of each column. Hints that keep the values come before those that discard them."""
    names = [failure.fields.name for failure in failures]
    causes = [
        f"{failure.fields.first(failure.chosen)}, which is not {failure.what}."
        for failure in failures[:_MAX_LOCATED_COLUMNS]
    ]
    if other_names := names[_MAX_LOCATED_COLUMNS:]:
        causes.append(f"There is more such text in {', '.join(map(repr, other_names))}.")
    types = {failure.fields.name: failure.suggested_type for failure in failures if failure.suggested_type}
    markers = _list_missing_markers([failure for failure in failures if not failure.suggested_type], conventions)
    if _has_second_header_row(failures, columns):
        causes.append("If the first row holds units or continues the header, delete that row.")
        markers = []  # They would load that row as data.
    is_new_table = not any(failure.fields.bound for failure in failures)
    hints = {
        ", or convert it with {}": types and Option("types", {**(conventions.options.types or {}), **types}),
        ", or set {}": next((each.reading for each in failures if each.reading and not each.suggested_type), None),
        ", or pass {} if it means missing": markers and Option("na_values", markers),
        ", or keep it as text with {}": is_new_table and conventions.typed_as("text", *names),
    }
    options = {hint: option for hint, option in hints.items() if isinstance(option, Option)}
    return InvalidInput(" ".join(causes), f"Correct it{''.join(options)}.", *options.values())


def _list_missing_markers(failures: Sequence[Strays], conventions: Conventions) -> list[str]:
    """Return the `na_values` that would load the file, or [] if the invalid values look like data or summary rows."""
    markers = []
    for failure in failures:
        values = failure.fields.text.filter(failure.chosen).unique()
        is_data = has_number_with_unit(failure.fields.holding(values)) or (len(values) > 1 and every(failure.chosen))
        if len(values) > _MAX_MARKERS_PER_COLUMN or is_data:
            return []
        markers += values.to_pylist()
    if not markers or any(map(SUMMARY_LABEL.fullmatch, markers)) or len(repr(set(markers))) > _MAX_MARKERS_LENGTH:
        return []
    # The option replaces the default markers, so the hint repeats those that this file uses.
    return list(conventions.missing | dict.fromkeys(markers))


def _has_second_header_row(failures: Sequence[Strays], columns: Mapping[str, pa.ChunkedArray]) -> bool:
    """Whether only the first row is invalid, and it has no value in any of several typed columns."""
    typed_columns = [column for column in columns.values() if column.type != pa.string()]
    return (
        len(failures) + len(typed_columns) > 1
        and all(len(failure.chosen) > 1 and not some(failure.chosen[1:]) for failure in failures)
        and not any(column[0].is_valid for column in typed_columns)
    )
