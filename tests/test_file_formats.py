"""Workbooks, JSON, encodings, and the formats that are rejected by name."""

import gzip
import io
import json
import pickle
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from file_reading import read_columns, read_table

from knn_pg.errors import InvalidInput
from knn_pg.results.files import write_table

pytestmark = pytest.mark.filterwarnings("ignore:.*was taken for the header")


def build_workbook(rows, number_format=None, calc_mode="auto", **options):
    """A tuple is a formula with its result. `number_format` applies to the second column."""
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream, options) as workbook:
        workbook.set_calc_mode(calc_mode)
        sheet, cell_format = workbook.add_worksheet(), workbook.add_format({"num_format": number_format or 0})
        for row_index, row in enumerate(rows):
            for column_index, value in enumerate(row):
                if isinstance(value, tuple):
                    sheet.write_formula(row_index, column_index, value[0], None, value[1])
                else:
                    sheet.write(row_index, column_index, value, cell_format if column_index == 1 else None)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (build_workbook([["a", "b"], [1, 1.234], [2, "1,5"]]), {"a": [1, 2], "b": [1.234, 1.5]}),
        (build_workbook([["a", "b"], [1.234, "1,5"], [2.345, "1.234"]]), {"a": [1.234, 2.345], "b": [1.5, 1234]}),
        ('{"a": 1.234}\n{"a": "1,5"}', {"a": [1.234, 1.5]}),
    ],
    ids=["same column", "other column", "json"],
)
def test_decimal_comma_in_text_never_changes_a_number(content, expected):
    with pytest.raises(InvalidInput, match=r"'1,5'.*decimal="):
        read_columns(content)
    assert read_columns(content, decimal=",") == expected


def rewrite_package(data, replacements):
    stream, unused_patterns = io.BytesIO(), set(replacements)
    with ZipFile(io.BytesIO(data)) as source, ZipFile(stream, "w") as destination:
        for name in source.namelist():
            xml = source.read(name).decode()
            for pattern, replacement in replacements.items():
                xml, count = re.subn(pattern, replacement, xml)
                unused_patterns -= {pattern} if count else set()
            destination.writestr(name, xml)
    assert not unused_patterns
    return stream.getvalue()


@pytest.mark.parametrize("calc_mode", ["auto", "manual"])
@pytest.mark.parametrize("formula", ["=A2*2", '=A2&"x"', "{=A2*2}", ("=A2*2", "")])
def test_uncalculated_formula_is_rejected(formula, calc_mode):
    with pytest.raises(InvalidInput, match="B2 has a formula but not its result"):
        read_columns(build_workbook([["a", "b"], [1, formula], [2, formula]], calc_mode=calc_mode))


def test_formula_results_are_loaded_including_zero():
    supplied = build_workbook([["a", "b"], [0, ("=A2*2", 0)], [2, ("=A3*2", 4)]])
    assert read_columns(supplied)["b"] == [0, 4]
    calculated = rewrite_package(build_workbook([["a", "b"], [0, "=A2*2"]]), {' fullCalcOnLoad="1"': ""})
    assert read_columns(calculated)["b"] == [0]


def test_uncalculated_formula_outside_the_table_is_ignored():
    data = build_workbook([["=TODAY()"], ["a", "b"], ["x", 1], ["Total", "=SUM(B3:B3)"]])
    assert read_columns(data, header=2, footer=1) == {"a": ["x"], "b": [1]}


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize("format_id", [14, 27, 30, 31, 36, 50, 57, 58, 71, 81])
def test_builtin_date_formats_give_dates(format_id, date_1904):
    data = build_workbook([["a", "b"], [1, date(2024, 1, 31)]], format_id, date_1904=date_1904)
    assert read_columns(data)["b"] == [date(2024, 1, 31)]


@pytest.mark.parametrize(
    ("number_format", "value", "expected"),
    [
        (32, 0.75, time(18)),
        ("h:mm", 0, time(0)),
        ("[h]:mm:ss", 1.5, timedelta(hours=36)),
        ("yyyy-mm-dd hh:mm", 45322.25, datetime(2024, 1, 31, 6)),
        ("00000", 1234, "01234"),
        ('0.0 "days"', 1.5, 1.5),
        ("0", 1234567890123456, 1234567890123456),
    ],
)
def test_number_format_determines_the_type(number_format, value, expected):
    assert read_columns(build_workbook([["a", "b"], [1, value]], number_format))["b"] == [expected]


STRICT_NAMESPACES = {
    "schemas.openxmlformats.org/spreadsheetml/2006/main": "purl.oclc.org/ooxml/spreadsheetml/main",
    "schemas.openxmlformats.org/officeDocument/2006/relationships": "purl.oclc.org/ooxml/officeDocument/relationships",
}


@pytest.mark.parametrize(
    "replacements",
    [
        {'<c r="A2"': '<c r="A2" s="99"'},
        {'<cellStyle name="Normal" xfId="0"': '<cellStyle name="Normal" xfId="7"'},
        {"<cellStyleXfs.*</cellStyleXfs>": ""},
        {"<fill>.*</fill>": "<fill/>"},
        {'<family val="2"/>': '<family val="34"/>'},
        {"<sheetView ": '<sheetView unknown="1" '},
        {'<dimension ref="A1:B2"': '<dimension ref="A1"'},
        {r' r="[AB]?\d"': ""},
        STRICT_NAMESPACES,
        STRICT_NAMESPACES | {"><v>45322<": ' t="d"><v>2024-01-31T00:00:00<'},
    ],
)
def test_workbooks_from_other_writers_are_loaded(replacements):
    data = rewrite_package(build_workbook([["a", "b"], [1, 45322]], 14), replacements)
    assert read_columns(data) == {"a": [1], "b": [date(2024, 1, 31)]}


def test_strict_workbook_is_checked_for_uncalculated_formulas():
    with pytest.raises(InvalidInput, match="B2 has a formula"):
        read_columns(rewrite_package(build_workbook([["a", "b"], [1, "=A2*2"]]), STRICT_NAMESPACES))


def test_vertically_merged_cell_applies_to_each_row():
    columns = {"city": ["Oslo", "Oslo", "Rome"], "year": [2023, 2024, 2024], "sales": [1, 2, 4]}
    pd.DataFrame(columns).set_index(["city", "year"]).to_excel(stream := io.BytesIO())
    assert read_columns(stream.getvalue()) == columns


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".json"])
def test_written_file_is_read_back_unchanged(tmp_path, suffix):
    columns = {
        "text": ["a\rb _x000D_ \x01", "Tromsø"],
        "at": [datetime(2024, 1, 31, 1, 2, 3, 4), datetime(2024, 1, 31, 6)],
        "opens": [time(6), time(18, 0, 0, 1)],
        "took": [timedelta(hours=26), timedelta(minutes=-1)],
        "big": [2**60 + 1, 1],
    }
    write_table(pa.table(columns), path := tmp_path / f"out{suffix}", replace=False)
    assert read_table(path).to_pydict() == columns


JSON_ROWS = [
    {"town": "Malmö", "zip": "12345", "n": 1, "day": "2024-01-31", "v": [1, 0.5], "tags": ["a, b"], "ok": True},
    {"zip": "NA", "town": "a\u2028b", "n": 2.5, "day": None, "v": [], "tags": [], "extra": {"k": [1.5]}},
]
JSON_COLUMNS = {
    "town": ["Malmö", "a\u2028b"],
    "zip": ["12345", "NA"],
    "n": [1, 2.5],
    "day": [date(2024, 1, 31), None],
    "v": [[1, 0.5], None],
    "tags": [["a, b"], []],
    "ok": [True, None],
    "extra": [None, '{"k": [1.5]}'],
}
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in JSON_ROWS)


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        JSON_LINES.encode("utf-16"),
        json.dumps(JSON_ROWS),
        json.dumps(JSON_ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in JSON_ROWS),
    ],
    ids=["lines", "bom and blank lines", "utf-16", "array", "indented array", "indented objects"],
)
def test_json_layouts_give_the_same_table(content):
    assert read_columns(content) == JSON_COLUMNS


def test_json_numbers_stay_exact_and_options_apply(tmp_path):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSON_LINES.encode()))
    assert read_table(path, types={"zip": "integer"})["zip"].to_pylist() == [12345, None]
    assert read_columns('{"a": 9007199254740993}\n{"a": 0.5}')["a"] == [9007199254740993, Decimal("0.5")]
    assert read_columns('{"a": 1.234, "b": "1,5"}', decimal=",", types={"b": "number"}) == {"a": [1.234], "b": [1.5]}
    assert read_columns('{"a": [1, 2]}\n{"a": [3]}\n{"a": null}', names=["b"]) == {"b": [[1, 2], [3], None]}
    assert read_columns('{"a": NaN}\n{"a": -Infinity}')["a"] == [None, float("-inf")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": 2,}\n', "not valid JSON.*line 3"),
        ('{"a": 1}\n\n{"a": "many"}\n', "line 3, column 'a' holds 'many'"),
        ('[{"a": 1}, {"a": "many"}]', "row 2, column 'a'"),
        ('{"a": 1}\n5\n', "line 2 holds rows that are not objects"),
        ('{"a": {"0": 1, "1": 2}}', "orient='records'"),
        ('{"a": [1, 2], "b": [3, 4]}', "orient='records'"),
        ('{"count": 1, "data": [{"a": 1}]}', "orient='records'"),
        ('{"a": "\\ud835"}', "surrogates"),
        (b"<?xml version='1.0'?>\n<Workbook/>", "HTML or XML"),
        (b"<table>\n<tr><td>a,b</td></tr>", "HTML or XML"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0), "compressed"),
        (pickle.dumps(JSON_ROWS), "pickle"),
        (b"%PDF-1.7\n", "PDF"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_invalid_json_and_unsupported_formats_are_rejected_by_name(content, message):
    with pytest.raises(InvalidInput, match=message):
        read_columns(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.csv", "a,b\n1,2\n", "ZIP archive"), ("mimetype", "application/vnd.oasis.opendocument", "OpenDocument")],
)
def test_other_zip_files_are_rejected_by_name(name, content, message):
    with ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    with pytest.raises(InvalidInput, match=message):
        read_columns(stream.getvalue())


@pytest.mark.parametrize(
    ("city", "encoding"), [("Москва", "cp1251"), ("Αθήνα", "cp1253"), ("北京", "gbk"), ("서울", "euc_kr")]
)
def test_other_scripts_are_loaded_with_their_encoding(city, encoding):
    assert read_columns(f"city,n\n{city},1\n".encode(encoding), encoding=encoding)["city"] == [city]


@pytest.mark.parametrize("word", ["þýðing", "pääomaa", "SÃO", "informações", "«\xa0été\xa0»", "déjà\xa0»", "ÆØÅ"])
def test_western_text_is_loaded_as_windows_1252(word):
    assert read_columns(f"word,n\n{word},1\n".encode("cp1252"))["word"] == [word]
