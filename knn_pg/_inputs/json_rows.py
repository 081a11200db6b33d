"""Read JSON Lines, or a JSON array of objects, as columns."""

import json
import re
from array import array
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from knn_pg._inputs.reading import Locate
from knn_pg.errors import InvalidInput, Option

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON_START = re.compile(r'\s*(?:\[\s*)?(?:\{\}[\s,]*)*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_WHITESPACE = re.compile(r"\s*")
_LAYOUT_HINT = "Write one object for each row, as pandas does with to_json(orient='records', lines=True)."
_DECODER = json.JSONDecoder(parse_float=Decimal)  # A numeric column keeps every digit.


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def read_json_rows(text: str, decimal_mark: str) -> tuple[pa.Table, set[str], Locate]:
    """Return the table, the names of its untyped columns, and the function that locates a row.

    Strings and lists of strings keep their JSON type, and nested objects become JSON text. Numbers, booleans and lists
    of numbers become the text of an untyped column, so that they get the types that they would get in a CSV file.
    """
    columns: dict[str, _ColumnBuilder] = {}
    line_numbers = array("q")
    try:
        for line_number, row in _iter_rows(text):
            for name, value in row.items():
                if name not in columns:
                    columns[name] = _ColumnBuilder(decimal_mark)
                columns[name].set_value(len(line_numbers), value)
            line_numbers.append(line_number)
        table = pa.table({name: column.build_array(len(line_numbers)) for name, column in columns.items()})
    except json.JSONDecodeError as error:
        cause = f"The file is not valid JSON: {error.msg} on line {error.lineno}, column {error.colno}."
        raise InvalidInput(cause, "Correct it, or pass {} if the file is CSV.", Option("separator")) from None
    except InvalidInput:
        raise
    except (ValueError, OverflowError, RecursionError) as error:  # A lone surrogate, or too many digits or levels.
        raise InvalidInput(f"The JSON file cannot be read: {error}. Correct that value.") from None

    def locate(row: int) -> str:
        return f"line {line_numbers[row]}" if line_numbers[row] else f"row {row + 1}"

    return table, {name for name, column in columns.items() if column.is_untyped(table[name])}, locate


def _iter_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line number, which is 0 for the elements of an array."""
    position, line_number = 0, 1
    while (start := _skip_whitespace(text, position)) < len(text):
        line_number += text.count("\n", position, start)
        value, end = _DECODER.raw_decode(text, start)
        is_whole_file = position == 0 and _skip_whitespace(text, end) == len(text)
        rows = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in rows):
            raise InvalidInput(f"The JSON on line {line_number} holds rows that are not objects.", _LAYOUT_HINT)
        if is_whole_file and isinstance(value, dict) and _contains_table(value):
            raise InvalidInput("The file is one JSON object that nests its rows or columns.", _LAYOUT_HINT)
        yield from ((0 if rows is value else line_number, row) for row in rows)
        position, line_number = end, line_number + text.count("\n", start, end)


def _skip_whitespace(text: str, position: int) -> int:
    match = _WHITESPACE.match(text, position)
    return match.end() if match else position


def _contains_table(document: dict[str, Any]) -> bool:
    values = list(document.values())
    has_rows = any(isinstance(value, list) and value and isinstance(value[0], dict | list) for value in values)
    return (
        has_rows
        or all(isinstance(value, dict) for value in values)
        or (len(values) > 1 and all(isinstance(value, list) for value in values))
    )


class _ColumnBuilder:
    """Holds the values of one key as text, which takes a fraction of the memory of decoded lists."""

    def __init__(self, decimal_mark: str) -> None:
        self._decimal_mark = decimal_mark
        self._texts: list[str | None] = []
        self._json_types: set[str] = set()
        self._list_lengths: set[int] = set()

    def set_value(self, row: int, value: Any) -> None:
        if value is None:
            return
        self._texts += [None] * (row - len(self._texts))
        element_types = set(map(type, value)) - {type(None)} if isinstance(value, list) else None
        if isinstance(value, str):
            json_type, text = "string", value
        elif not isinstance(value, list | dict):
            json_type, text = "scalar", json.dumps(value) if isinstance(value, bool | float) else str(value)
            text = text.replace(".", self._decimal_mark)
        elif element_types is not None and element_types <= {int, float, Decimal}:
            json_type = "empty list" if not element_types else "integers" if element_types == {int} else "floats"
            text = f"[{','.join('null' if element is None else str(element) for element in value)}]"
            self._list_lengths.add(len(value))
        else:
            json_type = "strings" if element_types == {str} else "nested"
            text = json.dumps(value, ensure_ascii=False, default=float)
        self._json_types.add(json_type)
        self._texts.append(text)

    def build_array(self, row_count: int) -> pa.Array:
        texts = self._texts + [None] * (row_count - len(self._texts))
        json_types = self._json_types - {"empty list"}
        is_integer_array = json_types == {"integers"} and len(self._list_lengths - {0}) > 1
        if is_integer_array or (self._json_types and json_types <= {"strings"}):
            lists = [None if text is None else json.loads(text) for text in texts]
            return pa.array(lists, pa.list_(pa.int64() if is_integer_array else pa.string()))
        return pa.array(texts, pa.string())

    def is_untyped(self, column: pa.ChunkedArray) -> bool:
        return column.type == pa.string() and bool(self._json_types & {"scalar", "integers", "floats"})
