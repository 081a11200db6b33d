"""Tables as CSV, JSON, Parquet and workbooks. A file is written whole or not at all, and text stays text."""

import csv
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from knn_pg.errors import AlreadyExists, InvalidInput, Option
from knn_pg.results.display import Table, jsonable

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_ENDINGS = (".csv", ".xlsx", ".json", ".parquet")

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0b\uff0d\uff1d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _CELL_DIGITS = 2**20 - 1, 2**14, 2**15 - 1, 15
_LAST_SECOND = "9999-12-31T23:59:59"  # Its end would be rounded into a year that no spreadsheet has.


def check_destination(path: Path, endings: tuple[str, ...], replace: bool) -> None:
    if path.suffix.lower() not in endings:
        raise InvalidInput(f"The name {str(path)!r} gives no format. End it with one of: {', '.join(endings)}.")
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise InvalidInput(f"{str(path)!r} is no place for a file. Name one in a folder that exists.")
    if path.exists() and not replace:
        raise AlreadyExists(
            f"{str(path)!r} already exists.", "Pass {}, or choose another name.", Option("replace", True)
        )


def check_size(table: "pa.Table", path: Path) -> None:
    if path.suffix.lower() == ".xlsx" and (table.num_rows > _SHEET_ROWS or table.num_columns > _SHEET_COLUMNS):
        raise InvalidInput(
            f"A workbook holds {_SHEET_ROWS:,} rows of {_SHEET_COLUMNS:,} columns, and this is {table.num_rows:,}"
            f" of {table.num_columns:,}. Write .csv or .parquet."
        )


@contextmanager
def writing(path: Path, replace: bool) -> Iterator[Path]:
    """Yields a draft, which takes the place of `path` only once it is whole."""
    from tempfile import TemporaryDirectory

    final = path.resolve()
    try:
        with TemporaryDirectory(prefix=".knn-pg-", dir=final.parent) as folder:
            yield (draft := Path(folder, path.name))
            check_destination(path, (path.suffix.lower(),), replace)
            if final.exists():
                shutil.copymode(final, draft)
            draft.replace(final)
    except OSError as error:
        raise InvalidInput(f"{str(path)!r} cannot be written: {error.strerror}. Choose another place.") from None


def write_table(table: "pa.Table", path: Path, replace: bool) -> None:
    check_size(table, path)
    with writing(path, replace) as draft:
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(table, draft)
        elif path.suffix.lower() == ".xlsx":
            _write_workbook(as_rows(table), draft)
        else:
            lines = csv_lines if path.suffix.lower() == ".csv" else json_lines
            with draft.open("w", encoding="utf-8", newline="") as stream:
                stream.writelines(f"{line}\n" for line in lines(as_rows(table)))


def as_rows(table: "pa.Table") -> Table:
    return Table(table.column_names, list(zip(*(column.to_pylist() for column in table.columns), strict=True)))


def _write_workbook(table: Table, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, value)
        text.data_type = "s"  # Or =1+1 would be a formula, and #N/A an error.
        return text

    rows = [list(map(_sheet_value, row)) for row in (table.columns, *table.rows)]
    sheet = (book := Workbook(write_only=True)).create_sheet("Sheet1")
    for row in rows:
        sheet.append(list(map(cell, row)))
    book.save(path)


def _sheet_value(value: Any) -> Any:
    """What a spreadsheet would round or shift becomes text."""
    if isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) <= _CELL_DIGITS:
        return value
    is_in_range = isinstance(value, time) or (isinstance(value, date) and "1900" < value.isoformat() < _LAST_SECOND)
    if is_in_range and not getattr(value, "tzinfo", None) and not getattr(value, "microsecond", 0) % 1000:
        return value
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    if isinstance(value := jsonable(value), float | None):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text := _NOT_XML.sub(lambda character: f"_x{ord(character[0]):04X}_", text)) > _CELL_CHARACTERS:
        raise InvalidInput(
            f"A workbook's cell holds {_CELL_CHARACTERS:,} characters, and {text[:40]!r}... has more."
            " Write .csv or .parquet."
        )
    return text


def distinct(names: Iterable[str]) -> list[str]:
    """A second distance becomes distance_2."""
    found: list[str] = []
    for name in names:
        unused, number = name, 1
        while unused in found:
            unused = f"{name}_{(number := number + 1)}"
        found.append(unused)
    return found


def json_lines(table: Table) -> Iterator[str]:
    """An array, with one object on each line."""
    yield "["
    for place, row in enumerate(table.rows, 1):
        yield json.dumps(jsonable(dict(zip(table.columns, row, strict=True)))) + "," * (place < len(table.rows))
    yield "]"


def csv_lines(table: Table) -> Iterator[str]:
    # The writer quotes only the line breaks that its own ending has, so it keeps CRLF and we take that off.
    writer = csv.writer(SimpleNamespace(write=lambda line: line.removesuffix("\r\n")))
    for row in (table.columns, *table.rows):
        yield writer.writerow(map(_csv_field, row))


def _csv_field(value: Any) -> Any:
    if isinstance(value, float) and math.isinf(value):  # JSON has none, but here a blank would mean missing.
        return value
    if isinstance(value, timedelta):  # A negative one is not a formula.
        return value
    value = jsonable(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
