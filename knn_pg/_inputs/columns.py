"""From cells to typed columns: as the column that they are bound for has it, or else as all of them suggest."""

from collections.abc import Callable, Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs import dates, numbers, times, vectors
from knn_pg._inputs.fields import Conventions, Fields, Strays, every, share, some
from knn_pg._inputs.footers import reject_footer
from knn_pg._inputs.invalid_values import build_invalid_values_error
from knn_pg._inputs.reading import MISSING, MISSING_UNLESS_TEXT, NONE_WORDS, TAG_MARKS, Bound, tags_in
from knn_pg.errors import InvalidInput

_TRUE, _FALSE = "true|yes|t|y", "false|no|f|n"
_NUMERIC_KINDS = ("plain", "amount", "quantity", "integer", "number", "decimal")
# JSON has no type for these kinds, so they are inferred from its strings.
_KINDS_IN_STRINGS = {"instant": dates.MOMENT, "time_or_interval": times.TIME_PATTERN, "inferred_vector": r"\[.*\]"}


def type_columns(
    columns: dict[str, pa.ChunkedArray],
    kinds: Mapping[str, str | None],
    bound: Mapping[str, Bound],
    conventions: Conventions,
    unused: Collection[str] = (),
    detect_footer: bool = False,
) -> None:
    """Replace the columns in `kinds` in place, so that their text is freed as the work goes on.

    Nothing depends on the `unused` columns, so they show nothing to the others, and stay text where they would fail.
    With `detect_footer`, rows of totals or notes at the end raise InvalidInput.
    """

    def convert(name: str, within: Conventions) -> None:
        columns[name] = _convert_column(
            Fields(name, columns[name], within, bound.get(name)), kinds[name], name in unused
        )

    waiting, strays = [], []
    for name in kinds:
        apart = Conventions(conventions.options, conventions.separator, str, complete=True)
        try:
            convert(name, apart if name in unused else conventions)
        except InvalidInput, Strays:
            waiting += [name] * (name not in unused)
    conventions.complete = True
    for name in waiting:  # Later columns may have settled it.
        try:
            convert(name, conventions)
        except Strays as found:
            strays.append(found)
    if detect_footer:
        reject_footer(list(columns.values()), [each.chosen for each in strays], conventions.locate)
    if strays:
        raise build_invalid_values_error(strays, columns, conventions)


def has_typed_strings(name: str, column: pa.ChunkedArray, conventions: Conventions) -> bool:
    """Whether all the strings of a JSON column are dates, times or vectors."""
    fields, _ = Fields(name, column, conventions).without([])
    return any(
        share(fields.matching(pattern)) == 1 and _infer_kind(fields) == kind
        for kind, pattern in _KINDS_IN_STRINGS.items()
    )


def _convert_column(fields: Fields, kind: str | None, is_unused: bool) -> pa.ChunkedArray:
    na_values = fields.conventions.options.na_values
    values, markers = fields.without(MISSING + MISSING_UNLESS_TEXT if na_values is None else list(na_values))
    if kind in (None, "amount", "quantity") and some(values.text.is_valid()) and numbers.are_plain(values):
        kind = "plain"
    elif kind is None:
        kind = _infer_kind(values)
        is_third_label = kind == "boolean" and na_values is None and _has_label_marker(values, markers)
        if is_third_label or (is_unused and kind == "time_or_interval"):  # 3:45 may be minutes, so it is not rewritten.
            kind = "text"
    if na_values is None and markers:
        if kind in ("text", "tags"):
            values, markers = fields.without(_missing_in_text(fields))
        elif kind in (*_NUMERIC_KINDS, "boolean") and set(markers) & set(NONE_WORDS):
            values, markers = fields.without([marker for marker in markers if marker not in NONE_WORDS])
            kind = "amount" if kind == "plain" else kind
    fields.conventions.missing |= dict.fromkeys(markers)
    try:
        return _CONVERTERS[kind](values)
    except Strays as failure:
        if kind in ("amount", "quantity"):
            raise numbers.explain_invalid_numbers(values, failure) from None
        if kind == "instant" and not fields.bound and times.has_only_times_of_day(values):
            failure.suggested_type = "time"
        raise


def _has_label_marker(values: Fields, markers: Collection[str]) -> bool:
    """Whether one of the missing-value `markers` among booleans may be a label, as in yes/none, yes/- or NO/NA."""
    markers = set(markers)
    if every(values.matching("(?i:true|false)")):  # Written by a program, for which None is missing.
        markers.discard("None")
    if markers & {"None", *NONE_WORDS}:
        return True
    has_both_values = some(values.matching(f"(?i:{_TRUE})")) and some(values.matching(f"(?i:{_FALSE})"))
    is_country_code = "NA" in markers and every(values.matching("NO"))
    return is_country_code or (not has_both_values and bool(markers - set(MISSING)))


def _missing_in_text(fields: Fields) -> list[str]:
    """Among two-letter codes, NA is Namibia or North America."""
    if fields.bound and fields.bound.labels is not None:
        return [word for word in MISSING if word not in fields.bound.labels]
    others, _ = fields.without(MISSING)
    codes = share(others.matching("[A-Z]{2}")) == 1
    return [word for word in MISSING if not (codes and word == "NA")]


def _infer_kind(fields: Fields) -> str:
    if _meant_as_booleans(fields):
        return "boolean"
    if share(fields.matching(dates.MOMENT)) >= 0.5:
        return "instant"
    if times.is_time_column(fields):
        return "time_or_interval"
    if vectors.is_vector_column(fields):
        return "inferred_vector"
    return "amount" if numbers.meant_as_numbers(fields) else "text"


def _as_text(fields: Fields) -> pa.ChunkedArray:
    labels = (fields.bound and fields.bound.labels) or {}
    if all(text == label for text, label in labels.items()):
        return fields.text
    return fields.mapped(lambda text: labels.get(text, text), pa.string())


def _meant_as_booleans(fields: Fields) -> bool:
    if not every(fields.matching(f"(?i:{_TRUE}|{_FALSE})")):
        return False
    # A letter needs its opposite: a column of F may be a sex, and one of N a direction.
    spellings = set(pc.utf8_lower(fields.text).unique().drop_null().to_pylist())
    return any(len(word) > 1 for word in spellings) or spellings in ({"t", "f"}, {"y", "n"})


def _as_booleans(fields: Fields) -> pa.ChunkedArray:
    fields.require(fields.matching(rf"(?i:{_TRUE}|{_FALSE}|on|off|[01](?:\.0)?)"), "true or false")
    return fields.matching(rf"(?i:{_TRUE}|on|1(?:\.0)?)")


def _as_tags(fields: Fields) -> pa.ChunkedArray:
    """A new column has one mark between tags, so that beside Drama|Comedy the tag Action, Adventure is whole."""
    fields.require(pc.invert(fields.matching(r"\{\s*\{.*|\[\s*\[.*")), "a flat list of tags")
    whole = fields.bound.labels if fields.bound else None
    mark = next((mark for mark in TAG_MARKS if some(pc.match_substring(fields.text, mark))), ",")
    marks = mark if whole is None else TAG_MARKS
    return fields.mapped(lambda text: [text] if text in (whole or ()) else tags_in(text, marks), pa.list_(pa.string()))


_CONVERTERS: dict[str, Callable[[Fields], pa.ChunkedArray]] = {
    "text": _as_text,
    "integer": numbers.as_integers,
    "number": numbers.as_floats,
    "decimal": numbers.as_decimals,
    "boolean": _as_booleans,
    "date": dates.as_dates,
    "timestamp": dates.as_timestamps,
    "time": times.parse_times,
    "interval": times.parse_durations,
    "vector": vectors.parse_vectors,
    "tags": _as_tags,
    # The types option has no names for these.
    "plain": numbers.narrowest,
    "amount": numbers.as_numbers,
    "quantity": numbers.as_quantities,
    "instant": dates.as_moments,
    "time_or_interval": times.parse_times_or_durations,
    "time_literal": times.normalize_times,
    "inferred_vector": vectors.infer_vectors,
    "literal": lambda fields: fields.text,  # For Postgres to read.
}
