"""A cell means what the column that it is bound for makes of it, whatever else is in its file."""

import asyncio
import csv
import io
import json
import random
import uuid
from datetime import UTC, date, datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pytest
from pgvector import HalfVector, Vector
from psycopg.conninfo import make_conninfo

import knn_pg
import knn_pg.aio
from knn_pg.cli import main
from knn_pg.errors import AlreadyExists, InvalidInput
from knn_pg.reference import Reference, regress


@pytest.fixture(scope="module")
def dsn(server_dsn):
    name = f"knn_test_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(server_dsn, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield make_conninfo(server_dsn, dbname=name, options="-c TimeZone=Asia/Tokyo")
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def as_file(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return io.StringIO(text.getvalue())


def predicted(model, source, **options):
    return model.predict_file(source, **options)["prediction"].to_pylist()


# For each column, its type and what each spelling stands for.
CELLS = {
    "grade": ("text", {"Gd": "Gd", "TA": "TA", "None": "None", "-": "-", "NA": None, "N/A": None, "": None}),
    "land": ("text", {"DE": "DE", "Other": "Other", "NA": "NA", "NULL": None}),
    "zip": ("text", {"01234": "01234", "90210": "90210", "1.10": "1.10", "1.1": "1.1", "K1A": "K1A", "yes": "yes"}),
    "area": ("float8", {"1200": 1200, "1,200": 1200, "$1,200": 1200, "1 200.0": 1200, "2.125": 2.125, "1e2": 100}),
    "beds": ("int", {"3": 3, "2.0": 2, "+4": 4, "?": None, "NA": None}),
    "sold": ("bool", {"yes": True, "T": True, "1.0": True, "F": False, "0": False, "None": None}),
    "at": (
        "timestamptz",
        dict.fromkeys(
            ["2024-01-31", "31/01/2024", "1/31/24", "31 Jan 2024", "2024-01-31 00:00", "2024-01-31T01:00+01:00"],
            datetime(2024, 1, 31, tzinfo=UTC),
        )
        | {"02/02/2024": datetime(2024, 2, 2, tzinfo=UTC)},
    ),
    "tags": (
        "text[]",
        dict.fromkeys(["a|b", "a, b", "a;b", "{a,b}", '["a", "b"]', "['a', 'b']"], ["a", "b"])  # noqa: RUF024
        | {"c, d": ["c, d"], "a|c, d": ["a", "c, d"], "NA": None},
    ),
}


def drawn(count, seed):
    """Rows as they are spelled, and as they are meant."""
    pick = random.Random(seed).choice
    spelled = [{name: pick(list(cells)) for name, (_, cells) in CELLS.items()} for _ in range(count)]
    return spelled, [{name: CELLS[name][1][cell] for name, cell in row.items()} for row in spelled]


@pytest.fixture
def things(db, sql):
    if not sql.execute("SELECT to_regclass('things')").fetchone()[0]:
        columns = ", ".join(f"{name} {kind}" for name, (kind, _) in CELLS.items())
        sql.execute(f"CREATE TABLE things (id serial PRIMARY KEY, {columns}, y float8)")
        insert = f"INSERT INTO things VALUES (DEFAULT, {'%s, ' * len(CELLS)} %s)"
        sql.cursor().executemany(insert, [(*row.values(), i) for i, row in enumerate(drawn(60, 0)[1])])
        db.create_model("things", "things", list(CELLS), "y", k=3, weights="distance", missing="impute")
    return db.model("things")


def test_a_rows_answer_is_the_same_alone_and_among_any_others(things, dsn, capsys):
    spelled, meant = drawn(24, 1)
    known = [row | {"at": row["at"].timestamp(), "tags": set(row["tags"] or ())} for row in drawn(60, 0)[1] + meant]
    reference = Reference({name: [row[name] for row in known[:60]] for name in CELLS}, range(60), missing="impute")
    nearest = [np.transpose(reference.neighbors(row, 60)) for row in known[60:]]
    expected = np.array([regress(targets, distances, "distance", k=3) for targets, distances in nearest])
    assert things.predict(meant) == pytest.approx(expected)
    rng = random.Random(2)
    for chosen in [*([i] for i in range(24)), *(rng.sample(range(24), rng.randint(2, 24)) for _ in range(12))]:
        assert predicted(things, as_file([spelled[i] for i in chosen])) == pytest.approx(expected[chosen])
    for row, prediction in list(zip(spelled, expected, strict=True))[:12]:
        typed = [f"{name}={cell}" for name, cell in row.items() if cell not in ("1,200", "$1,200")]
        typed += ["area=1200"] * (len(typed) < len(row))
        assert main(["predict", "things", *typed, "--format", "json", "--dsn", dsn]) == 0
        assert json.loads(capsys.readouterr().out) == [{"prediction": pytest.approx(prediction)}]


def test_a_row_is_appended_the_same_alone_and_among_any_others(things, db, sql):
    sql.execute("CREATE TABLE more AS TABLE things; ALTER TABLE more DROP id, ADD id serial")
    spelled, meant = drawn(8, 3)
    for rows in [spelled, *([row] for row in spelled)]:
        db.load(as_file(rows), "more", append=True)
    stored = sql.execute(f"SELECT {', '.join(CELLS)} FROM more WHERE y IS NULL ORDER BY id").fetchall()
    assert stored == [tuple(row.values()) for row in meant] * 2


@pytest.mark.parametrize(
    ("name", "cell", "other", "separator", "options", "value"),
    [
        ("at", "01/02/2024", "13/02/2024", ",", {"date_order": "dmy"}, date(2024, 2, 1)),
        ("at", "01/02/2024", "02/13/2024", ",", {"date_order": "mdy"}, date(2024, 1, 2)),
        ("area", "1.234", "2,5", ";", {"decimal": ","}, 1234),
        ("area", "1.234", "0.5", ";", {"decimal": "."}, 1.234),
        ("beds", "1.234", "1.000.000", "\t", {"decimal": ","}, 1234),
    ],
)
def test_other_rows_never_settle_a_cell_that_reads_two_ways(things, db, name, cell, other, separator, options, value):
    plain = dict.fromkeys(CELLS, "") | {"grade": "Gd"}
    rows, [(option, way)] = [plain | {name: cell}, plain | {name: other}], options.items()
    for some in (rows[:1], rows):
        for use in (things.predict_file, lambda file: db.load(file, "things", append=True)):
            with pytest.raises(InvalidInput, match=f"line 2.*ambiguous.*{option}='{way}'"):
                use(as_file(some, separator))
        assert things.predict_file(as_file(some, separator), **options)[name][0].as_py() == value


def test_na_is_missing_unless_the_column_has_it_as_a_label(db, sql):
    db.load(io.StringIO("grade,area,price\nGd,10,300\nTA,10,200\nNA,10,100\n"), "grades")
    model = db.create_model("grades", "grades", ["grade", "area"], "price", task="regression", k=1)
    assert predicted(model, io.StringIO("grade,area\nNA,10\n")) == [100]
    assert predicted(model, io.StringIO("Note,GRADE,area\n1,NA,10\nabout 2,TA,10\n3,ta,10\n4,\uff34A.,10")) == [
        100,
        *[200] * 3,
    ]
    db.load(io.StringIO("grade,area\nNA,11\nTA,11\nta,11\n"), "grades", append=True)
    assert sql.execute("SELECT grade FROM grades WHERE area = 11 ORDER BY id").fetchall() == [(None,), ("TA",), ("ta",)]
    with pytest.raises(InvalidInput, match="has no header, give names="):
        predicted(model, io.StringIO("TA,10\n"))
    assert predicted(model, io.StringIO("TA,10\n"), names=["grade", "area"]) == [200]
    db.load(io.StringIO("land,n\nDE,1\nNO,2\n"), "lands")
    db.load(io.StringIO("land,n\nNA,3\n"), "lands", append=True)
    assert sql.execute("SELECT land FROM lands WHERE n = 3").fetchall() == [("NA",)]
    sql.execute("CREATE TYPE answer AS ENUM ('Yes', 'NA'); CREATE TABLE answers AS SELECT 'Yes'::answer said")
    db.load(io.StringIO("said\nNA\nN/A\n"), "answers", append=True)
    assert sql.execute("SELECT said FROM answers ORDER BY 1").fetchall() == [("Yes",), ("NA",), (None,)]


def test_a_number_for_a_text_column_is_the_label_that_it_was_read_from(db, sql):
    labels = ["1", "2", "3", "", "01234", "4.50", "True", "07", "007"]
    db.load(as_file([{"code": each, "y": i + 0.5} for i, each in enumerate(labels)]), "codes", types={"code": "text"})
    model = db.create_model("codes", "codes", ["code"], "y", k=1)
    for some in (["2", "3", ""], ["01234"], ["01234", "4.50"], ["True"], ["True", "01234", "2"]):
        frame = pd.read_csv(as_file([{"code": each, "n": 1} for each in some]))
        expected = [labels.index(each) + 0.5 for each in some]
        assert model.predict(frame).tolist() == predicted(model, frame) == expected
        assert predicted(model, io.StringIO(frame.to_csv())) == expected
        for row, target in zip(frame.to_dict("records"), expected, strict=True):
            assert model.neighbors(row)[0][1:3] == model.neighbors([row["code"]])[0][1:3] == (0, target)
            assert model.explain(row).prediction == target
    sql.execute(
        "CREATE TABLE sets (id int PRIMARY KEY, team text, tags text[]); INSERT INTO sets VALUES (1, '2', '{3}')"
    )
    sets, row = db.create_model("sets", "sets", ["tags"], same="team"), {"team": 2.0, "tags": [3.0]}
    assert sets.neighbors(row)[0].distance == sets.kneighbors([row])[0][0, 0] == 0
    assert model.neighbors(["1234"])[0].distance == 1  # Text is taken at its word.
    for ask in (model.neighbors, lambda row: model.predict([row])):
        with pytest.raises(InvalidInput, match=r"7 could be any of \['007', '07'\]"):
            ask([7])
    db.load(pd.DataFrame({"code": [2, 1234, 9, None]}), "codes", append=True)
    stored = sql.execute("SELECT code FROM codes WHERE y IS NULL ORDER BY id").fetchall()
    assert stored == [("2",), ("01234",), ("9",), (None,)]


def test_pgvectors_own_vectors_work_as_lists_do(db):
    points = [[1.0, 0.0], [0.0, 2.0], [3.0, 3.0]]
    vectors = [Vector(points[0]), Vector(points[1]), HalfVector(points[2])]
    frames = pd.DataFrame({"v": vectors}), pl.DataFrame({"v": pl.Series(vectors, dtype=pl.Object)})
    assert db.load(frames[0], "points").columns["v"] == "vector(2)"
    db.load(frames[1], "points", append=True)
    model = db.create_model("points", "points", ["v"], k=2)
    for X in (points, vectors, *frames, frames[0]["v"], frames[0]["v"].to_numpy(), [[v] for v in vectors]):
        distances, keys = model.kneighbors(X)
        assert (keys.tolist(), distances.any()) == ([[1, 4], [2, 5], [3, 6]], False)
    assert model.neighbors(vectors[1]) == model.neighbors({"v": vectors[1]}) == model.neighbors(points[1])


def test_names_sheets_tags_and_workbooks_work_in_aio_and_the_shell(dsn, sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    book = openpyxl.Workbook()
    book.active.append(["Films"])
    for row in ([1.5, "Drama|Comedy"], [2.5, "Drama"]):
        (book["New"] if "New" in book else book.create_sheet("New")).append(row)
    book.save("films.xlsx")
    texts = ["=1+1", "#N/A", "007", "a\x1b\rb_x000D_", "2024-01-31"]
    asked = pa.table(
        {"genres": ["Comedy|Drama"] * 5, "=note": texts, "n": [2**60 + 1, 1, 2, 3, 4], "day": [date.max] * 5}
        | {"end": [datetime.max] * 5, "far": [np.inf] * 5}
    )

    async def run():
        async with await knn_pg.aio.connect(dsn) as db:
            await db.load("films.xlsx", sheet="new", names=["score", "genres"], types={"genres": "tags"})
            model = await db.create_model("films", "films", ["genres"], "score", k=1)
            await model.predict_file(asked, "out.xlsx")
            with pytest.raises(AlreadyExists, match="replace=True"):
                await model.predict_file(asked, "out.xlsx")
            with pytest.raises(InvalidInput, match="holds 1,048,575 rows"):
                await model.predict_file(pa.table({"genres": pa.repeat([], 2**20)}), "large.xlsx")
            with pytest.raises(InvalidInput, match="holds 32,767 characters"):
                await model.predict_file(pa.table({"genres": ["a"], "note": ["x" * 2**15]}), "large.xlsx")

    asyncio.run(run())
    header, *rows = openpyxl.load_workbook("out.xlsx").active.rows
    assert {row[1].data_type for row in (header, *rows)} == {"s"} and not (tmp_path / "large.xlsx").exists()
    wanted = ["=1+1", str(2**60 + 1), datetime(9999, 12, 31), datetime.max.isoformat(), "inf", 1.5]
    assert [cell.value for cell in rows[0]][1:] == wanted
    for line in (
        "load films.xlsx --sheet New --names score,genres --replace",
        "load films.xlsx --sheet New --names score,genres --types genres=tags --table again",
        "predict films films.xlsx --sheet New --names score,genres --output again.xlsx",
        "load out.xlsx --na-values []",
    ):
        assert main([*line.split(), "--dsn", dsn]) == 0
    stored = sql.execute("SELECT genres FROM films UNION ALL SELECT genres FROM again").fetchall()
    assert stored == [(["Drama", "Comedy"],), (["Drama"],)] * 2
    assert [row[-1] for row in openpyxl.load_workbook("again.xlsx").active.values] == ["prediction", 1.5, 2.5]
    assert [note for (note,) in sql.execute('SELECT "=note" FROM out ORDER BY id')] == texts
