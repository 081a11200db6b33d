"""The demo's figures are right, its SQL works, and it leaves a user's things alone."""

import re
import subprocess
import sys

from knn_pg.cli import main


def test_the_demo_runs_twice_and_its_sql_works_in_psql(capsys):
    assert main(["demo"]) == 0
    first = capsys.readouterr().out
    assert main(["demo"]) == 0
    assert capsys.readouterr().out == first
    films = "Terminator 1.73 Inception 2.00 Avatar 3.32 Mad Max 3.32 Blade Runner 3.61"
    assert films in " ".join(first.split())
    assert "45 of 45 right" in first and "made-up" in first
    scaled, unscaled, chosen = (int(each.replace(",", "")) for each in re.findall(r"by ([\d,]+)", first))
    assert chosen < scaled < unscaled and "Comparables" in first

    statements = re.findall(r"^    (SELECT .*?;)$", first, re.S | re.M)
    assert len(statements) == 6
    psql = [sys.executable, "-m", "knn_pg", "psql", "-XAt", "-v", "ON_ERROR_STOP=1"]
    done = subprocess.run(psql, input="\n".join(statements), capture_output=True, text=True, check=True)
    assert {"Terminator|1.73", "45|45"} <= set(done.stdout.splitlines())

    assert main(["demo", "--remove"]) == 0
    left = "SELECT to_regnamespace('knn_demo') IS NULL, count(*) FROM knn.models WHERE name LIKE 'knn_demo%'"
    assert subprocess.check_output([*psql, "-c", left], text=True) == "t|0\n"


def test_the_demo_refuses_a_schema_that_is_not_its_own(dsn, sql, capsys):
    sql.execute("CREATE SCHEMA knn_demo; CREATE TABLE knn_demo.films AS SELECT 'mine' AS title")
    assert main(["demo", "--dsn", dsn]) == main(["demo", "--remove", "--dsn", dsn]) == 1
    assert "not the demo's" in capsys.readouterr().err
    assert sql.execute("TABLE knn_demo.films").fetchall() == [("mine",)]


def test_the_demo_refuses_a_model_that_is_not_its_own(dsn, sql, db):
    sql.execute("CREATE TABLE mine (id int PRIMARY KEY, x float8); INSERT INTO mine VALUES (1, 1), (2, 2)")
    db.create_model("knn_demo.films", "mine", ["x"])
    assert main(["demo", "--dsn", dsn]) == 1
    assert db.model("knn_demo.films").features == ["x"]
