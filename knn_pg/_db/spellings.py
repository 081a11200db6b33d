"""Which of a text column's own labels a value stands for. Only the table can tell, so the rows beside it never do."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from knn_pg._db.steps import Query, Steps, identifier, row, value
from knn_pg._inputs.values import TEXT_FORMS, Numeral, as_label
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg.errors import InvalidInput

_FEW = 4  # Up to so many are looked for one by one, which ends at the first row that has each.

_HELD = """
SELECT array_agg(DISTINCT label) FILTER (WHERE label = ANY ($1::text[])), bool_and((label ~ '^[A-Z][A-Z]$') IS TRUE)
FROM (SELECT {labels} COLLATE "C" FROM {table} _s) labels (label)
"""
_DECLARED = """
SELECT enumlabel FROM pg_attribute JOIN pg_enum ON enumtypid = atttypid WHERE attrelid = $1::regclass AND attname = $2
"""
_ALL_THERE = """
SELECT bool_and((SELECT true FROM {table} _s WHERE {label} = texts.given LIMIT 1) IS TRUE)
FROM unnest($1::text[]) texts (given)
"""
_ALIKE = r"""
SELECT given, label FROM (SELECT DISTINCT {label} COLLATE "C" FROM {table} _s) labels (label),
    unnest(ARRAY[lower(label COLLATE "default"), CASE WHEN label ~ '^[-+]?[0-9]{{1,99}}([.][0-9]{{0,99}})?$'
                                                      THEN trim_scale(label::numeric)::text END]) folded (folded)
JOIN unnest($1::text[], $2::text[]) texts (given, bare) ON lower(bare) = folded COLLATE "default"
"""


def held(table: str, column: str, texts: Collection[str], are_tags: bool) -> Steps[dict[str, str] | None]:
    """Those of the texts that are labels. None if the table has no rows that the caller may read."""
    if declared := (yield Query(_DECLARED, (table, column))):
        return {label: label for (label,) in declared}
    if not (yield from _is_readable(table, column)):
        return None
    name = f"_s.{identifier(column)}"
    labels = f"unnest({name}::text[])" if are_tags else f"{name}::text"
    found, only_codes = yield from row(_HELD.format(table=table, labels=labels), list(texts))
    # Among two-letter codes NA is one more, unless the column has gaps, which it may have stood for.
    return None if only_codes is None else {label: label for label in (found or []) + ["NA"] * only_codes}


def respelled(table: str, column: str, texts: Collection[str]) -> Steps[dict[str, str]]:
    """For texts that are no label, the one that they differ from as Oslo from OSLO, 2 from 2.0, or 01234 from 1234."""
    names = {"table": table, "label": f"_s.{identifier(column)}::text"}
    plain = [str(text) for text in texts]
    if not texts or not (yield from _is_readable(table, column)):
        return {}
    if len(texts) <= _FEW and (yield from value(_ALL_THERE.format(**names), plain)):
        return {}
    alike = defaultdict(set)
    bare = [re.sub(r"^(-?\d+)\.0$|\.$", r"\1", unicodedata.normalize("NFKC", text)) for text in plain]
    for text, label in (yield Query(_ALIKE.format(**names), (plain + plain, plain + bare))):
        alike[text].add(label)
    for text in texts:
        if isinstance(text, Numeral) and text not in alike[text] and len(alike[text]) > 1:
            raise InvalidInput(f'In column "{column}", {text} could be any of {sorted(alike[text])}. Give it as text.')
    return {text: labels.pop() for text, labels in alike.items() if len(labels) == 1 and text not in labels}


def relabelled(table: str, column: Column, values: list[Any]) -> Steps[list[Any]]:
    """With the column's own label for each `Numeral`. Text stays as it is."""
    found = yield from respelled(table, column.name, {each for each in values if type(each) is Numeral})
    fold: Any = {"caseless": str.lower}.get(column.form, str)
    return [fold(found.get(each, each)) if type(each) is Numeral else each for each in values]


def with_labels(recipe: Recipe, query: Any) -> Steps[Any]:
    """One query as SQL takes it. Asks the server nothing, unless a text feature is given a number."""
    if isinstance(query, dict):
        places: Any = [(column.name, column) for column in recipe.asked if column.name in query]
    elif isinstance(query, list) and recipe.of("tags") == list(recipe.features) and list not in map(type, query):
        return [as_label(tag) for tag in query] if recipe.features[0].form in TEXT_FORMS else query
    else:
        places = enumerate(recipe.features) if isinstance(query, list) and len(query) == len(recipe.features) else ()
    for place, column in (each for each in places if each[1].form in TEXT_FORMS):
        given, query = query[place], query.copy()
        query[place] = [as_label(tag) for tag in given] if isinstance(given, list) else as_label(given)
        if type(query[place]) is Numeral and column in recipe.features:  # A group is never taken for one like it.
            [query[place]] = yield from relabelled(recipe.table, column, [query[place]])
    return query


def _is_readable(table: str, column: str) -> Steps[bool]:
    """A role may be allowed to append and not to read."""
    return bool((yield from value("SELECT has_column_privilege($1::text, $2::text, 'SELECT')", table, column)))
