"""Parsed files in `load`, `predict_file` and the shell."""

import io
import json
import os
import subprocess
import sys
from datetime import time

import pandas as pd
import pytest

from knn_pg.cli import main
from knn_pg.errors import InvalidInput

pytestmark = pytest.mark.installed


@pytest.fixture
def predict_in_shell(dsn, capsys):
    def predict(*arguments):
        assert main(["predict", "m", *arguments, "--format", "json", "--dsn", dsn]) == 0, capsys.readouterr().err
        return [row["prediction"] for row in json.loads(capsys.readouterr().out)]

    return predict


def test_times_are_compared_as_times_on_every_path(db, predict_in_shell):
    loaded = db.load(io.StringIO("at,y\n06:00:00,1.5\n18:00:00,2.5\n"), "t")
    assert loaded.columns["at"] == "time without time zone"
    model = db.create_model("m", "t", ["at"], "y", k=1)
    queries = io.StringIO("at,length\n18:01,3:45\n6.05.10,4:00\n5 PM,4:10\n24:00,1:00\n")
    result = model.predict_file(queries).to_pydict()
    assert result["prediction"] == [2.5, 1.5, 2.5, 2.5]
    assert result["length"] == ["3:45", "4:00", "4:10", "1:00"]
    assert predict_in_shell("at=18.05.10") == predict_in_shell("at=18:01") == [2.5]


def test_numpy_vectors_are_compared_as_vectors_on_every_path(db, predict_in_shell, tmp_path):
    assert db.load(io.StringIO("y,v\n1.5,[1.  0. ]\n2.5,[0.  1. ]\n9.5,[]\n"), "t").columns["v"] == "vector(2)"
    db.load(io.StringIO("y,v\n3.5,[-1.  0.]\n"), "t", append=True)
    model = db.create_model("m", "t", ["v"], "y", k=1, metric="cosine", missing="skip")
    queries = io.StringIO('n,v\n1,[0.1 0.9]\n2,[nan nan]\n3,"{-2.0,0.1}"\n')
    assert model.predict_file(queries)["prediction"].to_pylist() == [2.5, None, 3.5]
    assert predict_in_shell("v=[0.1 0.9]") == predict_in_shell("v=0.1,0.9") == [2.5]
    (path := tmp_path / "queries.jsonl").write_text('{"v": [1, 0.1]}\n{"other": 1}\n')
    assert predict_in_shell(str(path)) == [1.5, None]


def test_declared_type_removes_a_unit_on_every_path(db, predict_in_shell):
    types = {"runtime": "integer"}
    db.load(io.StringIO("runtime,y\n90 min,1.5\n142 min,2.5\n"), "t", types=types, header=1)
    model = db.create_model("m", "t", ["runtime"], "y", k=1)
    with pytest.raises(InvalidInput, match=r"types=\{'runtime': 'integer'\}"):
        model.predict_file(io.StringIO("runtime,n\n140 min,1\n"))
    assert model.predict_file(io.StringIO("runtime,n\n140 min,1\n"), types=types)["prediction"].to_pylist() == [2.5]
    assert predict_in_shell("runtime=140 min", "--types", "runtime=integer") == [2.5]


@pytest.mark.parametrize("mode", ["append", "replace"])
@pytest.mark.parametrize(
    ("sql_type", "field", "expected"),
    [
        ("time", "18.05.10", "18:05:10"),
        ("time", "24:00", "24:00:00"),
        ("time(0)", "6:05 PM", "18:05:00"),
        ("timetz", "06:00+02", "06:00:00+02"),
        ("interval", "06:00:00", "06:00:00"),
        ("jsonb", "[1, 2]", "[1, 2]"),
        ("point", "(1.0, 2.0)", "(1,2)"),
        ("float8[]", "[1.5 2. ]", "{1.5,2}"),
    ],
)
def test_existing_column_keeps_its_type(db, sql, sql_type, field, expected, mode):
    sql.execute(f"CREATE TABLE t (id int PRIMARY KEY, x {sql_type})")
    db.load(io.StringIO(f'id,x\n1,"{field}"\n'), "t", **{mode: True})
    assert sql.execute("SELECT x::text, pg_typeof(x) = %s::regtype FROM t", [sql_type]).fetchall() == [(expected, True)]


@pytest.mark.parametrize(
    ("sql_type", "field"), [("time", "06:00+02"), ("time(0)", "06:00:00.5"), ("boolean", "none"), ("int", "nil")]
)
def test_append_rejects_a_value_that_would_lose_information(db, sql, sql_type, field):
    sql.execute(f"CREATE TABLE t (id int, x {sql_type})")
    with pytest.raises(InvalidInput, match=r"line 2.*column 'x'"):
        db.load(io.StringIO(f"id,x\n1,{field}\n"), "t", append=True)


def test_float_lists_are_appended_to_an_array_column_unchanged(db, sql):
    sql.execute("CREATE TABLE t (x float8[])")
    db.load(pd.DataFrame({"x": [[0.1, 0.2], []]}), "t", append=True)
    assert sql.execute("SELECT x FROM t").fetchall() == [([0.1, 0.2],), ([],)]


def test_json_lines_are_loaded_and_appended(db, sql):
    row = '{"name": "a", "at": "06:00", "tags": ["x"], "v": [1, 2], "meta": {"k": 1}}\n'
    expected_types = ["bigint", "text", "time without time zone", "text[]", "vector(2)", "text"]
    assert list(db.load(io.StringIO(row), "t").columns.values()) == expected_types
    sql.execute("ALTER TABLE t ALTER meta TYPE jsonb USING meta::jsonb")
    db.load(io.StringIO(row), "t", append=True)
    rows = sql.execute("SELECT name, at, tags, v, meta FROM t").fetchall()
    assert rows == [("a", time(6), ["x"], "[1,2]", {"k": 1})] * 2


@pytest.mark.parametrize(("row", "output_format"), [("-", "csv"), ("city=Tromsø,n=1", "table")])
def test_shell_uses_utf8_under_an_ascii_locale(db, dsn, row, output_format):
    db.load(io.StringIO("city,n,y\nOslo,1,Ålesund\nTromsø,1,Tromsø\n"), "t")
    db.create_model("m", "t", ["city", "n"], "y", k=1)
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "KNN_PG_DSN": dsn}
    command = [sys.executable, "-m", "knn_pg", "predict", "m", row, "--format", output_format]
    process = subprocess.run(command, input="city,n\nTromsø,1\n".encode(), env=environment, capture_output=True)
    assert "Tromsø".encode() in process.stdout, process.stderr
