"""Detect rows of totals or notes at the end of a file, which would otherwise load as data."""

import math
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.reading import Locate
from knn_pg.errors import InvalidInput, Option

SUMMARY_LABEL = re.compile(
    r"(?i)(?:(?:grand|sub|overall)[ -]?)?(?:total[set]?|sum(?:m[ae])?|gesamt|average|avg|mean|median)\b.*"
    r"|[合总總][计計]"
)
_NOTE = re.compile(r"(?is)(?:(?:sources?|notes?)\s*:|(?:generated|exported|printed) (?:on|at|by)\b|©|\*+ ?\w+ \w).*")
_MAX_FOOTER_ROWS = 5
# Without a label, this many nonzero values must add up before a match is taken for more than coincidence.
_MIN_UNLABELED_ADDENDS = 6


def reject_footer(
    columns: Sequence[pa.ChunkedArray], invalid_columns: Sequence[pa.ChunkedArray], locate: Locate
) -> None:
    """Raise InvalidInput, with the `footer` to pass, if the last rows are totals or notes.

    `columns` are typed where that succeeded. `invalid_columns` has a mask of the invalid values for each of the others.
    """
    row_count = len(columns[0])
    start, content = row_count, "notes"
    for index in range(row_count - 1, max(row_count - 1 - _MAX_FOOTER_ROWS, 0), -1):
        values = [value for column in columns if (value := column[index].as_py()) not in (None, "")]
        has_label = any(isinstance(value, str) and SUMMARY_LABEL.fullmatch(value) for value in values)
        is_invalid = any(mask[index].as_py() for mask in invalid_columns)
        is_in_first_column = values == [columns[0][index].as_py()]
        if (has_label and is_invalid) or _is_aggregate(columns, index, has_label):
            start, content = index, "totals"
        elif len(values) == 1 < len(columns) and (
            _NOTE.fullmatch(str(values[0])) or (is_invalid and is_in_first_column)
        ):
            start = index
        elif not has_label:  # An average below a total is aggregated over other rows, so only the total matches.
            break
    if footer := row_count - start:
        rows = f"The last row, on {locate(start)}, holds" if footer == 1 else f"The rows from {locate(start)} on hold"
        hint = "Exclude the footer with {}, or load it as data with {}."
        raise InvalidInput(f"{rows} {content}.", hint, Option("footer", footer), Option("footer", 0))


def _is_aggregate(columns: Sequence[pa.ChunkedArray], index: int, has_label: bool) -> bool:
    """Whether row `index` holds the sum, or under a label the mean, of the rows above it."""
    numeric = [column for column in columns if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)]
    pairs = [(column[:index].cast(pa.float64(), safe=False), column[index].as_py()) for column in numeric]
    pairs = [(above, value) for above, value in pairs if value and above.null_count < index]
    if has_label:
        # Average is also a rating, so a mean counts only if it holds in every column that varies.
        varying = [(above, value) for above, value in pairs if pc.min(above) != pc.max(above)]
        is_mean = [math.isclose(pc.mean(above).as_py(), value, rel_tol=1e-3) for above, value in varying]
        is_sum = [math.isclose(pc.sum(above).as_py(), value, rel_tol=1e-3) for above, value in pairs]
        return any(is_sum) or (bool(is_mean) and all(is_mean))
    addend_counts = [
        pc.sum(pc.not_equal(above, 0)).as_py()
        for above, value in pairs
        if pc.min(above).as_py() >= 0 and math.isfinite(value) and math.isclose(pc.sum(above).as_py(), value)
    ]
    addend_counts = [count for count in addend_counts if count > 2]
    return sum(addend_counts) >= _MIN_UNLABELED_ADDENDS and 2 * len(addend_counts) >= len(pairs)
