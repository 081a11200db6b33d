"""Read a sheet of an .xlsx workbook as records, which are then typed like those of a CSV file."""

import io
import re
import warnings
from datetime import date, datetime, time, timedelta
from typing import Any
from zipfile import ZipFile

from openpyxl.utils.cell import get_column_letter
from openpyxl.utils.datetime import from_excel
from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from knn_pg._inputs.layout import NO_DATA
from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import Options
from knn_pg._inputs.records import Record
from knn_pg._inputs.workbook_xml import SheetMetadata, read_sheet_metadata
from knn_pg.errors import InvalidInput, KnnError, NotFound, Option

_AMBIGUOUS_NUMBER = re.compile(r"\W*[1-9]\d?\d?\.\d\d\d\W*")
_SAMPLE_ROW_COUNT = 200
_MAX_EXACT_INTEGER = 2**53


def read_sheet_records(data: bytes, options: Options) -> tuple[list[Record], str, str | None]:
    """Return the records, the CSV separator with the same ambiguity, and the decimal mark if it must not be inferred.

    Numbers have no ambiguity, but 1.234 as text has.
    """
    try:
        _reject_other_archives(data)
        sheet = _select_sheet(CalamineWorkbook.from_filelike(io.BytesIO(data)), options.sheet)
        metadata = read_sheet_metadata(data, sheet.name)
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except KnnError:
        raise
    except Exception as error:  # zipfile, zlib, calamine and the XML parser share no base class for damaged input.
        raise InvalidInput(f"The workbook is damaged or too large: {error}. Save it again as .xlsx or CSV.") from None
    is_ambiguous = any(isinstance(value, str) and _AMBIGUOUS_NUMBER.fullmatch(value) for row in rows for value in row)
    is_mark_fixed = any(_may_misread_numbers(column, is_ambiguous) for column in zip(*rows, strict=True))
    _apply_number_formats(rows, metadata)
    _fill_merged_cells(rows, sheet)
    records = [
        Record(line, [_format_cell(value, options.decimal or ".") for value in row])
        for line, row in enumerate(rows, 1)
        if line >= (options.header or 1) and row.count("") < len(row)
    ]
    records = [record for record in records if record.extent]
    _reject_uncalculated_formulas(records, metadata, options)
    left = min((next(i for i, text in enumerate(record.fields) if text.strip()) for record in records), default=0)
    right = max((record.extent for record in records), default=0)
    records = [Record(line, fields[left:right]) for line, fields in records]
    return records, ";" if is_ambiguous else ",", "." if is_mark_fixed else None


def _may_misread_numbers(column: tuple[Any, ...], is_ambiguous: bool) -> bool:
    """Whether text such as 1,5 could make the number 1.234 in `column` read as 1234."""
    is_mark_inferred = is_ambiguous or any(isinstance(value, str) and "," in value for value in column)
    return is_mark_inferred and any(
        isinstance(value, float) and _AMBIGUOUS_NUMBER.fullmatch(repr(value)) for value in column
    )


def _reject_other_archives(data: bytes) -> None:
    with ZipFile(io.BytesIO(data)) as package:
        if not any(re.search(r"workbook\d*\.xml$", name) for name in package.namelist()):
            raise InvalidInput(
                "The file is a ZIP archive or a document, but not an .xlsx workbook.",
                "Extract the table, or save it as .xlsx or CSV.",
            )


def _select_sheet(workbook: CalamineWorkbook, requested_name: str | None) -> CalamineSheet:
    """Return the requested sheet, or else the first visible one that holds a table."""
    worksheets = [each for each in workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if requested_name is not None:
        names = [each.name for each in worksheets]
        if (name := match_name(str(requested_name), names)) is None:
            cause = f"There is no sheet {requested_name!r}, only {', '.join(map(repr, names))}."
            raise NotFound(cause, "Name one with {}.", Option("sheet"))
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    table_names, nonempty_names = [], []
    for name in (each.name for each in worksheets if each.visible == SheetVisibleEnum.Visible):
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=_SAMPLE_ROW_COUNT)
        cell_counts = [len(row) - row.count("") for row in rows]
        if sum(count > 1 for count in cell_counts) > 1:  # A cover or a page of notes has one cell in each row.
            table_names.append(name)
        if any(cell_counts):
            nonempty_names.append(name)
    if not nonempty_names:
        raise InvalidInput(NO_DATA)
    name, *other_names = table_names or nonempty_names
    if other_names:
        warnings.warn(f"Sheet {name!r} was read, and not {', '.join(map(repr, other_names))}.", stacklevel=1)
    return workbook.get_sheet_by_name(name, load_merged_cells=True)


def _apply_number_formats(rows: list[list[Any]], metadata: SheetMetadata) -> None:
    for position in metadata.thai_date_cells | metadata.zero_padded_widths.keys():
        row_index, column_index = position[0] - 1, position[1] - 1
        if row_index >= len(rows) or column_index >= len(row := rows[row_index]):
            continue  # A formatted cell without a value.
        if type(value := row[column_index]) in (int, float):
            if position in metadata.thai_date_cells:
                row[column_index] = from_excel(value, metadata.epoch)
            elif value.is_integer():
                row[column_index] = f"{int(value):0{metadata.zero_padded_widths[position]}}"


def _fill_merged_cells(rows: list[list[Any]], sheet: CalamineSheet) -> None:
    """Repeat the value of vertically merged cells in each nonempty row, since the file stores it in the first only."""
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                if row.count("") < len(row):
                    row[left] = rows[top][left]


def _reject_uncalculated_formulas(records: list[Record], metadata: SheetMetadata, options: Options) -> None:
    """Rows that `header` or `footer` exclude may have them."""
    last_line = records[-options.footer :][0].line - 1 if options.footer and records else float("inf")
    positions = [each for each in metadata.uncalculated_cells if (options.header or 1) <= each[0] <= last_line]
    if positions:
        row_number, column_number = min(positions)
        raise InvalidInput(
            f"Cell {get_column_letter(column_number)}{row_number} has a formula but not its result.",
            "Open the workbook in a spreadsheet, recalculate it and save it.",
        )


def _format_cell(value: Any, decimal_mark: str) -> str:
    if isinstance(value, float):
        is_integer = value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER
        return str(int(value)) if is_integer else repr(value).replace(".", decimal_mark)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(abs(value).total_seconds(), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return value.value if isinstance(value, CellError) else str(value)
