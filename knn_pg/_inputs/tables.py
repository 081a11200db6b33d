"""A file or a frame to an Arrow table with typed columns."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.columns import has_typed_strings, type_columns
from knn_pg._inputs.delimited import below_header, decode_text, detect_encoding, read_text
from knn_pg._inputs.fields import Conventions
from knn_pg._inputs.formats import reject_unsupported_format
from knn_pg._inputs.frames import convert_float_lists, converted, frame_to_arrow, standardised
from knn_pg._inputs.json_rows import JSON_SUFFIXES, is_json, read_json_rows
from knn_pg._inputs.layout import NO_DATA, check_names, find_layout
from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import Bound, Locate, Options
from knn_pg.errors import InvalidInput, NotFound, Option

_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Sheet(NamedTuple):
    table: pa.Table
    locate: Locate


class Cells(NamedTuple):
    """Columns as they were read: a file's are all text, and a frame's have their own types."""

    columns: dict[str, pa.ChunkedArray]
    locate: Locate
    separator: str | None = None  # None for a frame or JSON.
    untyped: Collection[str] = ()  # The columns of text whose type is to be inferred.
    decimal_mark: str | None = None  # Set if numbers were converted to text that must not be read with the other mark.


def read_cells(source: Any, options: Options, known: Collection[str] = ()) -> Cells:
    """From a path, an open file, a pandas or Polars frame or an Arrow table. `known` are names that it may have."""
    try:
        read, suffix = _content(source)
        data = read()
        if options.sheet is not None and not (data and data.startswith((_ZIP, _OLD_OFFICE))):
            raise InvalidInput("Only a workbook has sheets.", "Leave out {}.", Option("sheet"))
        if data is None:
            return _from_frame(frame_to_arrow(source), options)
        return _from_file(data, read, suffix, options, known)
    except FileNotFoundError:
        raise NotFound(f"There is no file {str(source)!r}. Check the path.") from None
    except (OSError, pa.ArrowInvalid) as error:
        raise InvalidInput(f"The file cannot be read: {error}. Give a CSV, TSV, .xlsx, JSON or Parquet file.") from None


def typed(cells: Cells, options: Options, bound: Mapping[str, Bound], unused: Collection[str] = ()) -> Sheet:
    """Whatever reads two ways is refused, with the option that settles it. This uses the cells up."""
    columns, locate, separator, untyped, decimal_mark = cells
    options = replace(options, decimal=options.decimal or decimal_mark)
    types = {find_column(name, columns, "to give a type"): kind for name, kind in (options.types or {}).items()}
    kinds: dict[str, Any] = {name: each.kind for name, each in bound.items() if columns[name].type == pa.string()}
    array_names = {name for name, each in bound.items() if each.kind == "tags"}
    if not separator:  # Text that has its own type stays text, unless it is meant for something else.
        columns |= {name: converted(name, columns[name], partial(_as_text, kind)) for name, kind in types.items()}
        columns |= {name: convert_float_lists(column, name not in array_names) for name, column in columns.items()}
    kinds = {
        name: kind
        for name, kind in (dict.fromkeys(untyped) | kinds | types).items()
        if name in untyped or (kind not in ("text", "literal") and columns[name].type == pa.string())
    }
    conventions = Conventions(options, separator or ",", locate)
    detect_footer = bool(separator) and options.footer is None
    type_columns(columns, kinds, bound, conventions, set(unused) - set(types), detect_footer)
    return Sheet(pa.table(columns), locate)


def find_column(wanted: str, names: Collection[str], role: str) -> str:
    if (found := match_name(wanted, names)) is None:
        raise NotFound(f"There is no column {wanted!r} {role}. Choose from {', '.join(map(repr, names))}.")
    return found


def _content(source: Any) -> tuple[Callable[[], Any], str]:
    """What gives a file's bytes, and the ending of its name. A frame has neither."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        # Arrow undoes any compression, but cannot open a pipe.
        return (lambda: pa.input_stream(path).read()) if path.is_file() else cache(path.read_bytes), path.suffix.lower()
    data = source.read() if hasattr(type(source), "read") else None
    return lambda: data.encode() if isinstance(data, str) else data, ""


def _from_file(data: bytes, read: Callable[[], bytes], suffix: str, options: Options, known: Collection[str]) -> Cells:
    reject_unsupported_format(data)
    decimal_mark = None
    if data.startswith(_ZIP):
        from knn_pg._inputs.workbooks import read_sheet_records

        found, separator, decimal_mark = read_sheet_records(data, options)
        fields, locate = below_header(found.__iter__, find_layout(iter(found), options, known), options)
    elif suffix == ".parquet" or data.startswith(b"PAR1\x15"):
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
        unnamed_index = [name for name in table.column_names if name.startswith("__index_level_")]  # As pandas has it.
        return _from_frame(table.drop_columns(unnamed_index), options)
    else:
        encoding = options.encoding or detect_encoding(data)
        if options.separator is None and (suffix in JSON_SUFFIXES or is_json(decode_text(data, encoding))):
            return _read_json_cells(decode_text(data, encoding), options)
        usual_separator = "\t" if suffix == ".tsv" else ","
        fields, locate, separator = read_text(data, read, encoding, options, usual_separator, known)
    columns = _by_name(fields)
    return Cells(columns, locate, separator, list(columns), decimal_mark)


def _read_json_cells(text: str, options: Options) -> Cells:
    for name in ("header", "footer"):
        if getattr(options, name):
            raise InvalidInput(f"A JSON file has no {name}.", "Leave out {}.", Option(name))
    table, untyped_keys, locate = read_json_rows(text, options.decimal or ".")
    if options.names is not None:
        columns = _by_name(table.rename_columns(check_names(options.names, table.num_columns, table.num_columns)))
    else:
        columns = _by_name(table)
    conventions = Conventions(options, ",", locate)
    untyped = [
        name
        for key, (name, column) in zip(table.column_names, columns.items(), strict=True)
        if key in untyped_keys or (column.type == pa.string() and has_typed_strings(name, column, conventions))
    ]
    return Cells(columns, locate, untyped=untyped, decimal_mark=".")


def _from_frame(table: pa.Table, options: Options) -> Cells:
    if options.names is not None:
        table = table.rename_columns(check_names(options.names, table.num_columns, table.num_columns))
    columns = {name: converted(name, column, standardised) for name, column in _by_name(table).items()}
    return Cells(columns, lambda row: f"row {row + 1}")


def _as_text(kind: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lists are tags already."""
    if not pa.types.is_nested(column.type):
        return column.cast(pa.string())
    lists = column.cast(pa.list_(pa.string()))
    return lists if kind == "tags" else pc.binary_join_element_wise("[", pc.binary_join(lists, ","), "]", "")


def _by_name(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    if not table.num_rows or not table.num_columns:
        raise InvalidInput(NO_DATA)
    names = [name.strip() or f"column_{number}" for number, name in enumerate(table.column_names, 1)]
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        first, second, *_ = (number for number, other in enumerate(names, 1) if other == name)
        raise InvalidInput(
            f"The header has a duplicate: columns {first} and {second} are both named {name!r}.",
            "Rename one, or give {}. If the file has no header, pass {}.",
            Option("names"),
            Option("header", 0),
        )
    return dict(zip(names, table.columns, strict=True))
