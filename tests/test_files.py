import ast
import gzip
import io
import re
import warnings
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from file_reading import read_column, read_columns, read_table

from knn_pg._inputs.names import match_name
from knn_pg.errors import InvalidInput, NotFound
from knn_pg.results.files import write_table

pytestmark = pytest.mark.filterwarnings("ignore:.*was taken for the header")

CLEAN = "town,zip,price,sold,day\nMalmö,01234,1.5,true,2024-01-31\nCafé €,90210,,false,2024-02-01\n"
ROWS = {
    "town": ["Malmö", "Café €"],
    "zip": ["01234", "90210"],
    "price": [1.5, None],
    "sold": [True, False],
    "day": [date(2024, 1, 31), date(2024, 2, 1)],
}


def quoted(text):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())


SAME_TABLE = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "bom and quotes": quoted(CLEAN).encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with quotes and a title": ("Houses\n\n" + quoted(CLEAN)).encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Houses\n" + CLEAN,
    "title with crlf": ("\nHouses\n\n" + CLEAN).replace("\n", "\r\n"),
    "padded title": "Houses,,,,\n,,,,\n" + CLEAN,
    "title with a comma": "Houses, 2024\n\n" + CLEAN,
    "title with a comma above semicolons": "Houses, 2024\n" + CLEAN.replace(",", ";").replace(".", ","),
    "comments": "# Exported: Jan 5, 2024\n# Source: us\n" + CLEAN,
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header": CLEAN.replace("\n", ",\n", 1),
    "trailing separator in the rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": quoted(CLEAN).replace(",", " , "),
    "single quotes": quoted(CLEAN).replace('"', "'"),
    "single quotes where needed": CLEAN.replace("Café €", "'Café €'"),
    "aligned": "Houses\n" + CLEAN.replace(",,", ",NA,").replace(",", "   ").replace("\n", " \r\n  "),
    "spaces and quotes": CLEAN.replace(",,", ",NA,").replace(",", " ").replace("Café €", '"Café €"'),
    "aligned, with decimal commas": CLEAN.replace(",,", ",NA,").replace(",", "  ").replace(".", ","),
    "na": CLEAN.replace(",,", ",N/A,"),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "NO"),
    "day first": CLEAN.replace("2024-01-31", "31.01.2024").replace("2024-02-01", "01.02.2024"),
    "month first": CLEAN.replace("2024-01-31", "1/31/24").replace("2024-02-01", "2/1/24"),
    "month names": CLEAN.replace("2024-01-31", '"January 31st, 2024"').replace("2024-02-01", "1-Feb-2024"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_file_as_people_save_it_gives_the_clean_table(form):
    assert read_columns(SAME_TABLE[form]) == ROWS


def test_paths_parquet_and_frames_give_the_clean_table(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    pd.DataFrame(ROWS, index=[5, 2]).to_parquet(tmp_path / "a.parquet")
    expected = pa.table(ROWS)
    for source in *tmp_path.iterdir(), pd.DataFrame(ROWS), pl.DataFrame(ROWS), expected, io.StringIO(CLEAN):
        assert read_table(source).equals(expected)


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        (["1", "-2", "NA", "?"], [1, -2, None, None]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1,234", "12"], [1234, 12]),
        (["1,234.5", "+.5", "\u22123", "1e3", "inf"], [1234.5, 0.5, -3.0, 1000.0, float("inf")]),
        (["$1,200", "-$5"], [1200, -5]),
        (["12.5%", "3 %"], [12.5, 3.0]),
        (["9007199254740993", ""], [9007199254740993, None]),
        (["9007199254740993", "0.5"], [Decimal("9007199254740993.0"), Decimal("0.5")]),
        (["123456789012345678901234", "1"], [Decimal(123456789012345678901234), Decimal(1)]),
        (["Y", "n"], [True, False]),
        (["[1, 2.5]", "", "[3,4e0]"], [[1.0, 2.5], None, [3.0, 4.0]]),
        (["2024-01-31 10:00", "2024-02-01"], [datetime(2024, 1, 31, 10), datetime(2024, 2, 1)]),
        (
            ["1/31/2024 12:05 AM", "1/2/2024 1:05 pm"],
            [datetime(2024, 1, 31, 0, 5), datetime(2024, 1, 2, 13, 5)],
        ),
        (["2024-01-31T10:00+05:30"], [datetime(2024, 1, 31, 4, 30, tzinfo=UTC)]),
        (["31/01/2024 10:00 -0100"], [datetime(2024, 1, 31, 11, tzinfo=UTC)]),
        (["brick", "None", "NA", "-"], ["brick", "None", None, "-"]),
    ],
)
def test_values_are_read_as_people_write_them(fields, values):
    assert read_column(*fields) == values
    assert [type(value) for value in read_column(*fields)] == [type(value) for value in values]


@pytest.mark.parametrize(
    "fields",
    [
        ["01234", "90210", "K1A"],
        ["+4712345678"],
        ["Alien", "1917", "Up", "300", "Jaws"],
        ["F", "F"],
        ["DE", "NA", "NO"],
        ["0x1F", "0x20"],
        ["1.2.10", "1.2.11"],
        ["36 months", "60 months"],
        ["two\nlines", "a, b; c"],
    ],
)
def test_text_stays_as_written(fields):
    assert read_column(*fields) == fields


def test_quotes_inside_text_are_kept():
    assert read_columns('"a"\n"Weird Al" Yankovic\nBob', header=1) == {"a": ['"Weird Al" Yankovic', "Bob"]}
    assert read_columns('a,b\n5" nail,"say ""hi"""\n"Weird Al" Yankovic,x\n') == {
        "a": ['5" nail', '"Weird Al" Yankovic'],
        "b": ['say "hi"', "x"],
    }


def test_aligned_values_may_hold_spaces_though_one_space_parts_the_columns():
    rows = {"state": ["New York", "Utah"], "zone": ["Zone 1", "Zone 22"], "HS Grad": [41.3, 67.3], "n": [1, 20]}
    left = "state    zone    HS Grad n\nNew York Zone 1  41.3    1\nUtah     Zone 22 67.3    20\n"
    assert read_columns(pd.DataFrame(rows).to_string(index=False)) == read_columns(left) == rows
    assert read_columns(pd.DataFrame(rows).to_string()) == {"column_1": [0, 1], **rows}
    assert read_columns('"a" "b"\n"1" 1.5 "x y"\n"2" 2 "z"\n') == {"column_1": [1, 2], "a": [1.5, 2], "b": ["x y", "z"]}
    assert read_columns('"a"\n"1" 0.5\n"2" 2\n') == {"column_1": [1, 2], "a": [0.5, 2]}
    rows["state"] = ["York, New", "Lake, Salt"]
    assert read_columns(pd.DataFrame(rows).to_string(index=False)) == rows
    assert read_columns("    group  outcome\ntreatment no event\n  control   stroke")["outcome"] == [
        "no event",
        "stroke",
    ]
    for with_blank in (left.replace("Zone 22", " " * 7), "name   a b\nAnn    1 2\nBob    3"):
        with pytest.raises(InvalidInput, match="Correct the row"):
            read_columns(with_blank)


def test_other_tools_quotes_are_read_and_apostrophes_kept():
    assert read_columns('a,b\n"say \\"hi\\", now","C:\\"\n') == {"a": ['say "hi", now'], "b": ["C:\\"]}
    assert read_columns("'a','b'\n1,''\n2,3\n") == {"a": [1, 2], "b": [None, 3]}
    assert read_columns("'a','b'\n1,2\n'',''\n3,4\n") == {"a": [1, 3], "b": [2, 4]}
    assert read_columns("'a'\n1\n''\n3\n") == {"a": [1, 3]}
    assert read_columns("'a','b'\n'x,\ny',1\n'so, \"no\"',2\n") == {"a": ["x,\ny", 'so, "no"'], "b": [1, 2]}
    assert read_columns("a,b\n'it''s, so',1\n'it\\'s',2\n")["a"] == ["it's, so", "it's"]
    assert read_columns("a,b\n" + f"'{'x ' * 500}y',1\n" * 150)["a"] == ["x " * 500 + "y"] * 150
    for titles in (["'Tis", "Dogs'"], ["'Heroes'", "Low"], ["O'Brien", "'Allo 'Allo"], ["'80s pop", "'90s"]):
        assert read_columns("title,n\n" + "".join(f"{title},1\n" for title in titles))["title"] == titles


@pytest.mark.parametrize(
    "rows",
    [
        ["'40-49','low','yes'", "'50-59','low','no'", "'40-49','high','yes'"],
        ["A11,6,4,4", "A12,48,2,2"],
        ["AB_1   0.49  0.29  cp", "CDE_2  0.07  0.40  im"],
        ["vhigh,low,small", "high,low,big"],
        ["Ann,Oslo,clerk,31", "Bob,Rome,cook,45"],
        ["Ann,1990", "Bob,1985"],
        ["Ann,2024-01-31", "Bob,2024-02-01"],
        ["Ann,ann@a.no", "Bob,bob@b.it"],
        ["0,1", "1,0"],
        ["0,setosa", "1,virginica"],
        ["a,?,-1.5e3", "b,2,.5"],
        ["a,?,p", "b,2,q"],
        ["Ann,true", "Bob,false"],
        ["0,1,a", "0.5,0.25,b", "0.1,0.75,c"],
        ["0,1", "0.5,0.25", "2,0.75"],
        ["1974,2134", "1974.08,1863"],
    ],
)
def test_a_first_row_never_becomes_the_names(rows):
    text = "\n".join(rows)
    with pytest.raises(InvalidInput, match=r"line 1.*header=0.*names="):
        read_columns(text)
    table = read_columns(text, header=0)
    names = list("wxyz"[: len(table)])
    assert len(table["column_2"]) == len(rows)
    assert read_columns(text, names=names) == dict(zip(names, table.values(), strict=True))


def test_a_header_that_nothing_tells_from_a_row_is_taken_with_a_warning():
    for text in ("Mick,Stones\nJohn,Beatles", "Alabama\nAlaska", "0,1\n0.5,0.25"):
        names = text.split("\n")[0].split(",")
        with pytest.warns(UserWarning, match=f"Line 1, '{', '.join(names)}'.*header=1.*header=0"):
            assert list(read_columns(text)) == names
    with warnings.catch_warnings(action="error"):
        assert read_columns("name,band\nJohn,Beatles", header=1) == {"name": ["John"], "band": ["Beatles"]}
        for text in (CLEAN, "name,sold\nAnn,no", "land,2019,2020\nNO,1,2", "0,1,kind\n" + "0.5,1.0,a\n" * 10):
            assert ",".join(read_columns(text)) == text.split("\n")[0]


def test_names_and_headers_go_together():
    rows = {"id": ["AB_1", "CDE_2"], "a": [0.49, 0.07], "b": [0.29, 0.4], "site": ["cp", "im"]}
    body, names = "AB_1   0.49  0.29  cp\nCDE_2  0.07  0.40  im\n", list(rows)
    assert read_columns(body, names=names) == read_columns("ID A B Site\n" + body, names=names) == rows
    assert read_columns("p q r s\n" + body, names=names, header=1) == rows
    assert read_columns("'40-49','low'\n'50-59','low'\n", names=["age", "b"])["age"] == ["40-49", "50-59"]
    assert read_table(pd.DataFrame(np.eye(2)), names=["a", "b"]).column_names == ["a", "b"]
    for text, given in (("p q r s\n" + body, names), ("x,1\nz,2\n", ["x", "y"])):
        with pytest.raises(InvalidInput, match=r"looks like a header.*header=1.*header=0"):
            read_columns(text, names=given)
    with pytest.raises(InvalidInput, match="4 columns, but 3 names"):
        read_columns(body, names=names[1:])
    for text in ("name,city\nAnn,Oslo", "land,2019,2020\nNO,53,54", "x1,x2\n1,2", "address\nMill Road 7\nOak Lane 2"):
        assert ",".join(read_columns(text)) == text.split("\n")[0]


@pytest.mark.parametrize(
    "text",
    [
        "sold at\n2024-01-31 10:00",
        "date of birth\n31 Jan 2024\n1 Feb 2024",
        "phone\n555 123 4567\n555 222 3333",
        "review\nGood.  Very good\nBad.  Awful",
        "item name,unit price,qty\nred car,5 kr,1",
        "land,2019,2020\nNO,1500,1600",
        "name,25%,75%\na,1,2",
        "0,1,2,3,4,label\n1,2,3,0,1,a",
        "class,survived,sex\n" + "1st,survived,female\n2nd,died,male\n" * 10,
        "first,last\n'Ali,Sa'\nBob,Lee",
    ],
)
def test_a_header_that_only_resembles_something_else_is_kept(text):
    header, *rows = text.splitlines()
    for title in ("", "Sales by town\n")[: 1 + ("," in header)]:
        assert ",".join(table := read_columns(title + text)) == header
        assert {len(values) for values in table.values()} == {len(rows)}


def test_tags_are_split_at_the_columns_one_mark():
    tags = {"types": {"x": "tags"}}
    assert read_column("Drama|Comedy", "Food, Drink", "", **tags) == [["Drama", "Comedy"], ["Food, Drink"], None]
    assert read_column("a, b", "{c,NULL}", "['d, e', 'f']", "[]", **tags) == [
        ["a", "b"],
        ["c", None],
        ["d, e", "f"],
        [],
    ]
    frame = pd.DataFrame({"x": ["a|b"], "y": [["c, d"]]})
    assert read_table(frame, types={"x": "tags", "y": "tags"}).to_pylist() == [{"x": ["a", "b"], "y": ["c, d"]}]


def test_the_hint_for_stray_text_holds_every_word_that_the_file_needs():
    stray = "the sensor was being repaired for the whole of that day"
    text = f"a,b,c\n1,NA,x\n{stray},2,None\n?,3,y\n" + "4,5,z\n" * 9
    with pytest.raises(InvalidInput) as refusal:
        read_columns(text)
    table = read_columns(text, na_values=ast.literal_eval(re.search(r"na_values=(\[.*\])", str(refusal.value))[1]))
    assert [column[:3] for column in table.values()] == [[1, None, None], [None, 2, 3], ["x", "None", "y"]]


def test_one_refusal_names_every_column_with_stray_text_and_either_hint_settles_them_all():
    text = "a,b,c,d,e,f,day\n" + "1,2,3,4,5,6,2024-01-31\n" * 9 + "3+,2,x,x,x,x,soon\n1,lost,3,4,5,6,\n"
    with pytest.raises(InvalidInput, match=r"line 11, column 'a'.*line 12, column 'b'.*'e'.* in 'f', 'day'") as refusal:
        read_columns(text)
    words, types = map(ast.literal_eval, re.search(r"na_values=(\[.*\]).*types=({.*})", str(refusal.value)).groups())
    assert [values[9] for values in read_columns(text, na_values=words).values()] == [None, 2, *[None] * 5]
    assert [values[9] for values in read_columns(text, types=types).values()] == ["3+", "2", *"xxxx", "soon"]


def test_infinity_is_no_blank_in_csv(tmp_path):
    write_table(pa.table({"n": [1, 2, 3], "far": [np.inf, -np.inf, np.nan]}), tmp_path / "a.csv", replace=False)
    assert (tmp_path / "a.csv").read_text() == "n,far\n1,inf\n2,-inf\n3,\n"


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        sheet["C4"].number_format = "00000"
    book.save(stream)
    return stream.getvalue()


def test_a_workbook_gives_the_clean_table():
    rows = [[None, *row] for row in [ROWS, *zip(*(ROWS | {"zip": [1234, "90210"]}).values(), strict=True)]]
    sheets = {"Notes": [["About"], ["this"]], "Houses": [[None, "Title"], [], *rows[:2], [], rows[2]]}
    assert read_columns(workbook(**sheets)) == read_columns(workbook(**sheets), header=3) == ROWS
    both = workbook(**sheets, More=[["a", "b"], [1.234, datetime(2024, 1, 2, 3, 4)]])
    assert read_columns(both, sheet="more") == {"a": [1.234], "b": [datetime(2024, 1, 2, 3, 4)]}
    with pytest.warns(UserWarning, match="'Houses' was read, and not 'More'"):
        assert read_columns(both) == ROWS
    for data, options, message in [
        (both, {"sheet": "Flats"}, "no sheet 'Flats'.*'Houses'"),
        (CLEAN, {"sheet": "Houses"}, "Only a workbook"),
        (workbook(A=[["a", "b"], [1, "1.445"]]), {}, "line 2.*decimal="),
        (both[:500], {}, "damaged"),
        (b"\xd0\xcf\x11\xe0\xa1", {}, "old .xls"),
        (workbook(A=[["a", "b"], ["x\ny", 1], [], ["z", "#DIV/0!"]]), {}, "line 4, column 'b'"),
        (workbook(A=[["a", "b"], [1, "=A2*2"]]), {}, "B2 has a formula but not its result"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            read_columns(data, **options)


def test_the_last_row_of_a_long_file_counts_for_types_and_encoding():
    table = read_columns(("a,b\n" + "1,x\n" * 400_000 + "2.5,é\n").encode("cp1252"))
    assert (len(table["a"]), table["a"][-1], table["b"][-1]) == (400_001, 2.5, "é")


def test_a_field_may_be_megabytes_long():
    assert read_columns("a,b\n1," + "x" * 3_000_000 + "\n2,y\n")["b"] == ["x" * 3_000_000, "y"]


def test_one_column_settles_another():
    assert read_columns("a;b\n1.234;2,5\n") == {"a": [1234], "b": [2.5]}
    assert read_columns("a\tb\n1.234\t0.125\n") == {"a": [1.234], "b": [0.125]}
    assert read_columns("a,b\n01/02/2024,13/02/2024\n")["a"] == [date(2024, 2, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "line 4 has 3 field.*line 1 has 2"),
        ("a,b\n1,2\n3\n", "line 3 has 1 field"),
        ("a;b\n1\n2\n", "line 2 has 1 field"),
        ("a,b\nx,y,z\nx,y,z\n", "line 2 has 3 field"),
        ("a,b,c\n1,2\n3,4\n", "line 2 has 2 field"),
        ('a,b\n1,"x\n2,y\n', "line 2, column 2 has an unclosed quote"),
        ('a,b\n1,"x\n2,"y"\n', "line 2, column 2 has an unclosed quote"),
        ("a,b\n" + "1,x\n" * 300 + '2,"y', "line 302, column 2 has an unclosed quote"),
        ("a,b,a \n1,2,3\n", "columns 1 and 3 are both named 'a'"),
        ("", "no data"),
        ("a,b\n,\n", "no data"),
        ("a;b", "no data"),
        ("a,b\n1,01/01/2024\n2,01/02/2024\n", "line 3, column 'b' holds '01/02/2024'.*date_order="),
        ("a,b\n1,13/01/2024\n2,01/13/2024\n", "line 3, column 'b'.*date_order="),
        ("a,b\n1,2024-01-31\n2,2024-02-30\n", "line 3, column 'b'.*not a date"),
        ("a,b\n1,2024-01-31 10:00Z\n2,2024-01-31 10:00\n", "line 3.*offset"),
        ("a;b\nx;12\ny;1.234\n", "line 3, column 'b' holds '1.234'.*decimal="),
        ("a;b\nx;1,5\ny;1.5\n", "column 'b'.*decimal mark"),
        ('Title\n\na,b\n"x\ny",1\n\nz,2\nw,about 3\n', "line 8, column 'b' holds 'about 3'.*types="),
        ("a,b\nx,1\ny,#DIV/0!\n", "line 3, column 'b'"),
        ("a,b\nx,1\ny,(2)\nz,(3)\n", "line 3, column 'b'"),
        ("a,b\nx,1.5 kg\ny,2 kg\n", "line 2, column 'b'"),
        ("a,b\nx,1.5\ny,007\n", "line 3, column 'b' holds '007'.*types="),
        ("a,b\nx,1e999\n", "line 2, column 'b'.*range"),
        ('a,b\nx,"[1,2]"\ny,[3]\n', "line 3.*vector of 2"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1 holds numbers.*header="),
        ("Ann,unknown,3.5,p\nBob,4,2.5,q\n", "line 1 holds numbers.*header="),
        ("unknown,red,big\n5,red,big\n6,blue,small\n", "line 1 holds 'red', like the values below it"),
        ("a   b   c\n1   2   3\n4       6\n", "line 3 has 2 field"),
        ("full name\nAnn Lee\nBob Ray\n", "one column or several.*separator='space'"),
        ("net weight\n5 kg\n6 kg\n", "one column or several"),
        ("home street address\n12 Main St\n14 Oak Ave\n", "one column or several"),
        ("price\n1,5\n2,5\n", "line 2 holds numbers"),
        ("Who,,Size,\na,b,c,d\n1,2,3,4\n", "Column 2 has no name.*header="),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4, holds totals.*footer="),
        ("a,b\nx,\0\n", "line 2.*encoding="),
    ],
)
def test_what_is_broken_or_reads_two_ways_is_refused_with_its_place(text, message):
    with pytest.raises(InvalidInput, match=message):
        read_columns(text)


def test_options_settle_what_was_refused():
    assert read_column("01/02/2024", date_order="mdy") == [date(2024, 1, 2)]
    assert read_column("24/02/01", date_order="ymd") == [date(2024, 2, 1)]
    assert read_column("1.234", separator=";", decimal=",") == [1234]
    assert read_column("1.234", separator=";", decimal=".") == [1.234]
    assert read_column("1.50", "x", types={"X": "text"}) == ["1.50", "x"]
    assert read_column("01", "2.0", types={"x": "integer"}) == [1, 2]
    assert read_column("0", "1", types={"x": "boolean"}) == [False, True]
    assert read_column("1", "lost", na_values=["lost"]) == [1, None]
    assert read_column("NA", "sodium", na_values=[]) == ["NA", "sodium"]
    assert read_columns("1,5\n2,6\n", header=0) == {"column_1": [1, 2], "column_2": [5, 6]}
    assert read_columns("x,y\na,b\n1,2\n3,4\n", header=2, footer=1) == {"a": [1], "b": [2]}
    assert read_columns("a,b\n1,2\n\nSource: us\n,,2024\n", footer=2) == {"a": [1], "b": [2]}
    assert read_columns("a\n1,5\n", separator=";") == {"a": [1.5]}
    assert read_columns("a\nŁódź\n".encode("cp1250"), encoding="cp1250") == {"a": ["Łódź"]}


@pytest.mark.parametrize(
    "options",
    [
        {"separator": ";;"},
        {"decimal": "x"},
        {"date_order": "day"},
        {"encoding": "klingon"},
        {"encoding": "ascii"},
        {"types": {"zip": "postcode"}},
        {"types": {"postcode": "text"}},
        {"types": {"price": "integer"}},
        {"header": -1},
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(InvalidInput):
        read_columns(CLEAN, **options)


def test_what_is_no_table_is_refused(tmp_path):
    (tmp_path / "a.parquet").write_text("a,b")
    with pytest.raises(NotFound, match="no file"):
        read_table(tmp_path / "absent.csv")
    mixed, nested = pd.DataFrame({"a": [1, "x"]}), pd.DataFrame({"a": [{"b": 1}]})
    for source in tmp_path, tmp_path / "a.parquet", "a.xlsx", [1], pd.Series([1]), mixed, nested:
        with pytest.raises(InvalidInput):
            read_table(source)


def test_frames_keep_their_text_and_take_types():
    frame = pd.DataFrame({"a": ["1", "NA"], "b": [1, 2], "c": ["2024-01-31", None], "d": [[1, 2], [3, 4]]})
    table = read_table(frame, types={"b": "text", "c": "date", "d": "vector"})
    assert table.drop_columns("d").to_pydict() == {
        "a": ["1", "NA"],
        "b": ["1", "2"],
        "c": [date(2024, 1, 31), None],
    }
    assert table["d"].type == pa.list_(pa.float32(), 2)


def test_an_exported_index_and_numbered_columns_are_read():
    exported = pd.DataFrame(np.eye(2)).to_csv()
    assert read_columns(exported) == {"column_1": [0, 1], "0": [1.0, 0.0], "1": [0.0, 1.0]}


def test_a_name_matches_whatever_its_case_where_only_one_fits():
    assert match_name("PRICE", ["Price", "size"]) == "Price"
    assert match_name("a", ["A", "a"]) == "a"
    assert match_name("ab", ["Ab", "AB"]) is None
