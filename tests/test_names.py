"""No name of a user's is ever taken for one of ours."""

import os
import re
import uuid
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.sql import Identifier
from support import force_path

import knn_pg

pytestmark = pytest.mark.installed

ROOT = Path(__file__).parents[1]
SYSTEM_COLUMNS = {"ctid", "xmin", "xmax", "cmin", "cmax", "tableoid"}
SHARES = 6


def words_in(texts):
    return sorted(set(re.findall(r"\b[a-z_][a-z_0-9]*\b", " ".join(texts))) - SYSTEM_COLUMNS)


def our_words():
    """Every lower-case word in the SQL files, and in the lines of Python that hold SQL."""
    sql = (re.sub(r"--.*", "", path.read_text()) for path in ROOT.glob("sql/**/*.sql"))
    lines = (line for path in ROOT.glob("knn_pg/**/*.py") for line in path.read_text().splitlines())
    python = (line for line in lines if re.search(r"\b(SELECT|FROM|WHERE|LATERAL|AND|CASE)\b", line))
    return words_in([*sql, *python])


def words_beside_the_table():
    """A model for each word takes minutes, so unless asked these are only the words of code that reads the table."""
    if os.environ.get("KNN_PG_EVERY_WORD"):
        return our_words()
    files = [*ROOT.glob("sql/model/*.sql"), ROOT / "sql/functions/14_selection.sql"]
    functions = (each for path in files for each in path.read_text().split("CREATE OR REPLACE FUNCTION"))
    return words_in(re.sub(r"--.*|'[^'\n]*'|\{\w+\}\w*|[\w.]+\(", "", each) for each in functions if "{source" in each)


def quoted(name):
    return Identifier(name).as_string()


def assert_exact(model, monkeypatch, query, filter):
    """Each row's features grow with its key, and the query lies by row 150."""
    assert [each.key for each in model.similar(150, k=2, filter=filter)] == [149, 151]
    assert [each.key for each in model.neighbors(query, k=1)] == [150]
    force_path(monkeypatch, "process")
    assert model.kneighbors([query], k=1, filter=filter)[1].tolist() == [[150]]


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.sampled
def test_every_word_of_our_sql_can_name_a_feature_or_another_column(sql, db, monkeypatch, share):
    words = our_words()[share::SHARES]
    sql.execute(f'CREATE TABLE t ("Key" int PRIMARY KEY, "X" float8, {", ".join(f"{quoted(w)} int" for w in words)})')
    fill = f"INSERT INTO t SELECT i, i{', i' * len(words)} FROM generate_series(%s::int, %s) i"
    sql.execute(fill, [1, 200])
    for features in (["X"], words):
        model = db.create_model("m", "t", features, "Key", task="regression", scaling="none", replace=True)
        sql.execute('DELETE FROM t WHERE "Key" > 200')
        sql.execute(fill, [201, 300])
        assert_exact(model, monkeypatch, [150] * len(features), {word: {"gt": 0} for word in words[:90]})
        status = model.status()
        assert (status.rows, status.search, status.pending) == (300, "cells", 0)
        assert model.predict_table("t", into="out", replace=True).rows == 300


@pytest.mark.sampled(every=SHARES)
@pytest.mark.parametrize("share", range(SHARES))
def test_every_word_of_our_sql_can_name_a_key_and_a_table(sql, db, monkeypatch, share):
    sql.execute('CREATE SCHEMA app; CREATE TABLE app."T" ("K" int PRIMARY KEY, "X" float8)')
    sql.execute('INSERT INTO app."T" SELECT i, i FROM generate_series(140, 160) i')
    table, key = '"T"', '"K"'
    for word in words_beside_the_table()[share::SHARES]:
        sql.execute(f"ALTER TABLE app.{table} RENAME {key} TO {quoted(word)}")
        sql.execute(f"ALTER TABLE app.{table} RENAME TO {quoted(word)}")
        table = key = quoted(word)
        model = db.create_model("m", f"app.{table}", ["X"], scaling="none", replace=True)
        assert_exact(model, monkeypatch, [150], {word: {"gt": 0}})


@pytest.mark.sampled
@pytest.mark.parametrize("share", range(SHARES))
def test_every_word_of_our_sql_can_name_a_part_of_a_key(sql, db, share):
    words = our_words()[share::SHARES]
    for key in (words[start : start + 30] for start in range(0, len(words) - 1, 30)):
        columns = ", ".join(f"i AS {quoted(word)}" for word in key)
        sql.execute(
            f'DROP TABLE IF EXISTS t; CREATE TABLE t AS SELECT i AS "X", {columns} FROM generate_series(1, 9) i'
        )
        sql.execute(f"ALTER TABLE t ADD PRIMARY KEY ({', '.join(map(quoted, key))})")
        model = db.create_model("m", "t", ["X"], scaling="none", replace=True)
        found = model.similar((5,) * len(key), k=2, filter={key[0]: {"gt": 0}})
        assert [each.key for each in found] == [(4,) * len(key), (6,) * len(key)]


def test_a_filter_works_on_a_table_with_a_newline_in_its_name(sql, db, monkeypatch):
    sql.execute('CREATE TABLE "a\n(cost=b" AS SELECT i AS id, i AS x FROM generate_series(1, 300) i')
    sql.execute('ALTER TABLE "a\n(cost=b" ADD PRIMARY KEY (id)')
    assert_exact(db.create_model("m", "a\n(cost=b", ["x"]), monkeypatch, [150], {"x": {"gt": 0}})


def test_names_and_labels_beyond_ascii_work_in_a_database_without_an_encoding(server_dsn, sql, monkeypatch):
    name = f"knn_test_{uuid.uuid4().hex[:12]}"
    sql.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING SQL_ASCII LOCALE 'C' " + _libc(sql))
    try:
        with psycopg.connect(make_conninfo(server_dsn, dbname=name), autocommit=True, client_encoding="UTF8") as there:
            there.execute("CREATE TABLE größe (clé int PRIMARY KEY, é float8, städte text)")
            there.execute("INSERT INTO größe SELECT i, i, 'Köln' FROM generate_series(1, 300) i")
            model = knn_pg.connect(there).create_model("mödel", "größe", ["é", "städte"])
            assert_exact(model, monkeypatch, {"é": 150, "städte": "Köln"}, {"städte": "Köln"})
            force_path(monkeypatch, "sql")
            assert model.kneighbors([[150, "Köln"]], k=1)[0].tolist() == [[0]]
    finally:
        sql.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _libc(sql):
    return "LOCALE_PROVIDER libc" if sql.info.server_version >= 150000 else ""
