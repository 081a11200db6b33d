"""Maintenance deletes what a store holds of a dropped table or column, and nothing of one that still exists."""

import pytest
from servers import connect, empty_database, run
from upkeep import check, count, insert, maintain, make_model, make_partitioned, make_table, plant, stored, triggers

import knn_pg

pytestmark = pytest.mark.installed


def count_stored_values(sql):
    prefix = stored(sql, "")
    tables = ("rows_a", "rows_b", "cells_a", "cells_b", "log", "history WHERE keys <> '{}'")
    fit = "fit WHERE num_nonnulls(scaling, sketching, basis, space, effects, sketcher, class_weights) > 0"
    return sum(count(sql, prefix + table) for table in (*tables, fit))


@pytest.mark.parametrize(
    ("create_table", "drop"),
    [
        (make_table, "DROP TABLE t"),
        (make_table, "DROP TABLE t; CREATE TABLE t (id bigint PRIMARY KEY, a float8, b float8, label text)"),
        (make_table, "ALTER TABLE t DROP a"),
        (make_table, "ALTER TABLE t DROP label, ADD label text"),
        (make_partitioned, "ALTER TABLE t DETACH PARTITION low; DROP TABLE t"),
    ],
)
def test_maintenance_deletes_dropped_values(sql, create_table, drop):
    create_table(sql)
    model = make_model(sql, scaling="minmax", class_weight="balanced")
    insert(sql, 2000, 2100)
    plant(sql, 5000)
    sql.execute(drop)
    assert count_stored_values(sql) > 1000
    assert sql.execute("SELECT knn.maintain()").fetchone() == (True,)
    assert count_stored_values(sql) == 0
    assert "dropped" in model.status().problem


def test_maintenance_deletes_fitted_extremes_of_model_without_index(sql):
    make_table(sql)
    make_model(sql, scaling="minmax", index=False)
    sql.execute("DROP TABLE t")
    maintain(sql)
    assert count_stored_values(sql) == 0


def test_refresh_follows_recreated_table_after_purge(sql):
    make_table(sql)
    model = make_model(sql)
    sql.execute("DROP TABLE t; SELECT knn.maintain()")
    make_table(sql, 300)
    sql.execute("SELECT knn.refresh('m')")
    check(sql, model, "cells")


@pytest.mark.parametrize(
    "change", ["ALTER TABLE t RENAME TO u", "ALTER TABLE t RENAME a TO z", "ALTER TABLE t DROP tenant", "triggers"]
)
def test_maintenance_keeps_fit_of_table_that_still_exists(sql, change):
    make_table(sql)
    make_model(sql, scaling="learned", groups="tenant")
    expected = count_stored_values(sql)
    sql.execute("; ".join(f"DROP TRIGGER {name} ON t" for name in triggers(sql)) if change == "triggers" else change)
    maintain(sql)
    assert count_stored_values(sql) == expected


def test_maintenance_during_restore_keeps_fit(dsn, sql):
    make_table(sql)
    expected = make_model(sql, scaling="learned").similar(1)
    with empty_database(dsn) as target, connect(target) as copy:
        for section in ("pre-data", "data", "post-data"):
            run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", target, input=run("pg_dump", "--section", section, dsn))
            if section == "data":
                copy.execute("SELECT knn.maintain(1)")
        assert knn_pg.connect(copy).model("m").similar(1) == expected


def test_status_explains_fit_that_was_deleted_with_its_view(sql):
    make_table(sql)
    sql.execute("CREATE VIEW v AS TABLE t")
    model = knn_pg.connect(sql).create_model("m", "v", ["a", "b"], "label", key="id", scaling="learned")
    expected = model.similar(1)
    sql.execute("DROP VIEW v; SELECT knn.maintain(); CREATE VIEW v AS TABLE t")
    assert model.status().problem == "Its fit was deleted when its source was dropped. Refresh it."
    model.refresh()
    assert model.similar(1) == expected
