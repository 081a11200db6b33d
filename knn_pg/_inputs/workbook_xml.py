"""Read from an .xlsx package what calamine does not report: formulas and number formats."""

import io
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

type CellPosition = tuple[int, int]  # The row and the column, from 1.

_THAI_DATE_FORMAT_IDS = {str(format_id) for format_id in range(71, 82)}  # Built in, and unknown to calamine.
_ZERO_PADDED_FORMAT = re.compile(r"(?:\[\$-\w+\])?(00+)(?:;@)?")
_TRUE = ("1", "true")


@dataclass
class SheetMetadata:
    epoch: datetime
    uncalculated_cells: set[CellPosition] = field(default_factory=set)
    thai_date_cells: set[CellPosition] = field(default_factory=set)
    zero_padded_widths: dict[CellPosition, int] = field(default_factory=dict)  # 5 for the postcode format 00000.


def read_sheet_metadata(data: bytes, sheet_name: str) -> SheetMetadata:
    """Tags are matched without their namespace, which differs between Transitional and Strict OOXML."""
    with ZipFile(io.BytesIO(data)) as package:
        workbook_path = _find_part(package, "", "Type", "/officeDocument") or "xl/workbook.xml"
        workbook = fromstring(package.read(workbook_path))
        sheet = next(each for each in workbook.iterfind("{*}sheets/{*}sheet") if each.get("name") == sheet_name)
        relationship_id = next(value for name, value in sheet.items() if name.endswith("}id"))
        styles_path = _find_part(package, workbook_path, "Type", "/styles")
        styles = fromstring(package.read(styles_path)) if styles_path in package.namelist() else Element("styleSheet")
        with package.open(_find_part(package, workbook_path, "Id", relationship_id)) as sheet_xml:
            return _scan_cells(sheet_xml, workbook, styles)


def _find_part(package: ZipFile, source_path: str, attribute: str, value: str) -> str:
    """Return the path of the part that `source_path` refers to by an Id or by the end of a Type, or '' if none."""
    directory, name = posixpath.split(source_path)
    for relationship in fromstring(package.read(posixpath.join(directory, "_rels", f"{name}.rels"))):
        actual = relationship.get(attribute, "")
        if actual == value or (attribute == "Type" and actual.endswith(value)):
            return posixpath.normpath(posixpath.join("/", directory, relationship.get("Target", ""))).lstrip("/")
    return ""


def _scan_cells(sheet_xml: IO[bytes], workbook: Element, styles: Element) -> SheetMetadata:
    is_1904 = any(each.get("date1904") in _TRUE for each in workbook.iterfind("{*}workbookPr"))
    metadata = SheetMetadata(MAC_EPOCH if is_1904 else WINDOWS_EPOCH)
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    format_ids = {str(i): each.get("numFmtId") for i, each in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))}
    formula_results: dict[int, dict[CellPosition, str]] = defaultdict(dict)
    row_number = 0
    for _, row in iterparse(sheet_xml):
        if row.tag.rpartition("}")[2] != "row":
            continue
        namespace = row.tag.removesuffix("row")
        row_number, column_number = int(float(row.get("r", row_number + 1))), 0
        for cell in row.findall(f"{namespace}c"):
            column_number = coordinate_to_tuple(cell.attrib["r"])[1] if "r" in cell.attrib else column_number + 1
            position, format_id = (row_number, column_number), format_ids.get(cell.get("s", "0"))
            if format_id in codes:
                if match := _ZERO_PADDED_FORMAT.fullmatch(codes[format_id]):
                    metadata.zero_padded_widths[position] = len(match[1])
            elif format_id in _THAI_DATE_FORMAT_IDS:
                metadata.thai_date_cells.add(position)
            if cell.find(f"{namespace}f") is not None:
                result = formula_results[column_number][position] = cell.findtext(f"{namespace}v", "")
                if not result and cell.get("t", "n") == "n":
                    metadata.uncalculated_cells.add(position)
        row.clear()
    if _needs_recalculation(workbook):
        # XlsxWriter stores 0 as each result, unless the program supplied the results, of which some may then be 0.
        for results in formula_results.values():
            if set(results.values()) <= {"0", ""}:
                metadata.uncalculated_cells.update(results)
    return metadata


def _needs_recalculation(workbook: Element) -> bool:
    return any(
        properties.get("fullCalcOnLoad") in _TRUE or properties.get("calcOnSave", "1") not in _TRUE
        for properties in workbook.iterfind("{*}calcPr")
    )
