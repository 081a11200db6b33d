"""Cells that are bound for an existing table or model, read by its columns' types and labels.

Arrow is imported where it is used, so that a plain row from the shell does without it.
"""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from knn_pg._db import spellings
from knn_pg._db.steps import Steps
from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import MISSING, MISSING_UNLESS_TEXT, Bound, Options, tags_in
from knn_pg._inputs.values import TEXT_FORMS, as_label
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg.errors import InvalidInput

if TYPE_CHECKING:
    from knn_pg._inputs.tables import Sheet

_MOST_COLUMNS = 1600
_KINDS = {"number": "quantity", "real": "quantity", "bool": "boolean", "date": "instant", "timestamp": "instant"}
_KINDS |= {"vector": "vector", "time": "time_literal"} | dict.fromkeys(TEXT_FORMS, "text")
# What Postgres reads as a file's cell would be read.
_PLAIN = {"quantity": r"-?\d+(\.\d+)?", "instant": r"\d{4}-\d\d-\d\d", "boolean": "true|false", "literal": "(?s).*"}
_PLAIN["time_literal"] = r"\d\d?:\d\d(:\d\d)?"
_PLAIN_VECTOR = r"[^\[{(].*|\[[-+.\deE]+(,\s*[-+.\deE]+)*\]"


def bound_for(recipe: Recipe) -> dict[str, Bound]:
    return {
        column.name: Bound("tags" if column.is_array else _KINDS.get(column.form, "literal"), column.is_integer)
        for column in recipe.asked
    }


def read_for(
    table: str, wanted: Mapping[str, Bound], source: Any, options: Options, asking: Recipe | None = None
) -> "Steps[Sheet]":
    """Rows to store in the table or, with `asking`, queries for a model on it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from knn_pg._inputs.tables import read_cells, typed

    cells = read_cells(source, options, wanted)
    if not asking and len(cells.columns) > _MOST_COLUMNS:
        raise InvalidInput(
            f"There are {len(cells.columns):,} columns, and a table holds {_MOST_COLUMNS:,}."
            " Leave some out, or put the numbers into one column of vectors."
        )
    bound = {}
    for column, each in wanted.items():
        if (name := match_name(column, cells.columns)) is None or (name != column and name in wanted):
            continue
        given, bound[name] = cells.columns[name], each
        if each.kind not in ("text", "tags"):
            continue
        if given.type == pa.string() and (name in cells.untyped or each.kind == "tags"):
            if each.kind == "text" and not asking:  # Only these words are in doubt, and the rest may be many.
                given = given.filter(pc.is_in(given, pa.array(MISSING)))
            texts = given.unique().drop_null().to_pylist()
            bound[name] = each._replace(labels=(yield from _labels(table, column, each.kind, texts, options, asking)))
        elif not asking and each.kind == "text" and given.type in (pa.int64(), pa.float64(), pa.bool_()):
            values = yield from spellings.relabelled(table, Column(column), list(map(as_label, given.to_pylist())))
            cells.columns[name] = pa.chunked_array([values], pa.string())
        del given
    return typed(cells, options, bound, set(cells.columns) - set(bound) if asking else ())


def read_row(recipe: Recipe, row: Any, options: Options) -> Steps[Any]:
    """A row that was typed, by name or in order, as the same cells in a file would be read."""
    if isinstance(row, list) and len(row) != len(recipe.features):
        return row  # The components of a lone vector, or a mistake that the search will name.
    wanted = bound_for(recipe)
    named = dict(zip((feature.name for feature in recipe.features), row, strict=True)) if type(row) is list else row
    read = dict(named)
    for name, text in named.items():
        if isinstance(text, str) and (column := match_name(name, wanted)):
            read[name] = yield from _cell(recipe, column, wanted[column], text, options)
    return list(read.values()) if type(row) is list else read


def _cell(recipe: Recipe, column: str, bound: Bound, text: str, options: Options) -> Steps[Any]:
    if bound.kind in ("text", "tags"):
        bound = bound._replace(labels=(yield from _labels(recipe.table, column, bound.kind, [text], options, recipe)))
    if options == Options() and text not in MISSING + MISSING_UNLESS_TEXT:
        if bound.kind == "text":
            return (bound.labels or {}).get(text, text)
        if bound.kind == "tags" or (bound.kind == "vector" and re.fullmatch(_PLAIN_VECTOR, text)):
            return [text] if text in (bound.labels or ()) else tags_in(text)
        if bound.kind in _PLAIN and re.fullmatch(_PLAIN[bound.kind], text):
            return text
    import pyarrow as pa

    from knn_pg._inputs.columns import type_columns
    from knn_pg._inputs.fields import Conventions

    columns, conventions = {column: pa.chunked_array([[text]])}, Conventions(options, "\t", str)
    # What cannot be read stays text. Then the search names it, and what to type in its place.
    declared_types = {match_name(name, [column]): kind for name, kind in (options.types or {}).items()}
    kinds = {column: declared_types.get(column, bound.kind)}
    type_columns(columns, kinds, {column: bound._replace(is_integer=False)}, conventions, unused=columns)
    return columns[column][0].as_py()


def _labels(
    table: str, column: str, kind: str, texts: Collection[str], options: Options, asking: Recipe | None
) -> Steps[dict[str, str] | None]:
    """The cells that are a label though they look like something else, each with that label."""
    words = [text for text in texts if text in MISSING and options.na_values is None]
    if kind == "tags":
        words += [text for text in texts if re.fullmatch(r"[^|]*[,;][^|]*", text) and text[0] not in "[{"]
    found = (yield from spellings.held(table, column, words, kind == "tags")) if words else {}
    # Stored text stays as it is written, and a group is never taken for one like it.
    if found is not None and kind == "text" and asking and all(column != each.name for each in asking.same):
        found |= yield from spellings.respelled(table, column, [text for text in texts if text and text not in MISSING])
    return found
