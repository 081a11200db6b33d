"""One model's SQL as a DBA would read it, so that each change to it shows in a diff."""

import os
import re
from pathlib import Path

KEPT = Path(__file__).with_name("rendered_model.sql")


def test_a_models_sql_is_as_it_was_last_reviewed(sql, db):
    sql.execute("CREATE TABLE homes (id int PRIMARY KEY, area float8, rooms int, town text, price float8)")
    sql.execute("INSERT INTO homes SELECT i, i, i % 5, i % 3, i FROM generate_series(1, 100) i")
    db.create_model("homes", "homes", ["area", "rooms", "town"], "price")
    sql.execute("SET search_path = pg_catalog")
    (rendered,) = sql.execute("""
        SELECT knn._render(knn._template_tables() || knn._template_gate() || knn._template_bell(), id, recipe, layout)
            || knn._code_of(id, recipe, layout)
        FROM (SELECT 'm000000000000', recipe,
                     layout || '{"fit_id": "00000000-0000-0000-0000-000000000000", "table_owner": "owner"}'
              FROM knn._recipes) fixed (id, recipe, layout)""").fetchone()
    rendered = re.sub(r"\$(body|sql)\w+\$", r"$\1$", rendered).lstrip()
    if os.environ.get("KNN_PG_REWRITE"):
        KEPT.write_text(rendered, encoding="utf-8")
    assert rendered.splitlines() == KEPT.read_text(encoding="utf-8").splitlines(), "If meant, set KNN_PG_REWRITE=1."


def test_our_sql_has_short_lines():
    files = list(KEPT.parents[1].glob("sql/**/*.sql"))
    assert files
    assert [line for file in files for line in file.read_text(encoding="utf-8").splitlines() if len(line) > 120] == []
