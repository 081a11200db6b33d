"""A small table that tests put through changes, and a check of a model against what the table then holds."""

import json
from contextlib import contextmanager

import numpy as np
from servers import connect, copy_database, empty_database
from support import index_use

import knn_pg
from knn_pg.reference import Reference

COLUMNS = "id bigint PRIMARY KEY, a float8, b float8, label text, tenant int"
QUERIES = [[0.1, 0.2], [0.5, 0.5], [0.93, 0.71]]
K = 7


def insert(sql, first, last, table="t"):
    """Rows spread over the unit square, the same ones for the same keys."""
    sql.execute(
        f"INSERT INTO {table} SELECT i, abs(hashint4(i)) / 2.2e9, abs(hashint4(-i)) / 2.2e9, 'c' || i % 3, i % 4"
        f" FROM generate_series({first}, {last}) i"
    )


def plant(sql, key, table="t"):
    """A row that is the nearest to a query."""
    sql.execute(f"INSERT INTO {table} VALUES ({key}, 0.5, 0.5, 'c0', 0)")


def make_table(sql, rows=1000):
    sql.execute(f"CREATE TABLE t ({COLUMNS})")
    insert(sql, 1, rows)


def make_partitioned(sql):
    sql.execute(f"CREATE TABLE t ({COLUMNS}) PARTITION BY RANGE (id)")
    sql.execute("CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (500)")
    sql.execute("CREATE TABLE high PARTITION OF t FOR VALUES FROM (500) TO (10000)")
    insert(sql, 1, 1000)


def make_model(sql, name="m", features=("a", "b"), **options):
    """Unscaled, so that the right answer depends on the table alone."""
    return knn_pg.connect(sql).create_model(name, "t", list(features), "label", **{"k": K, "scaling": "none"} | options)


def expected(sql, queries=QUERIES, rows="SELECT id, a, b FROM t"):
    found = sql.execute(rows).fetchall()
    if not found:
        return [[] for _ in queries]
    keys, a, b = zip(*found, strict=True)
    oracle = Reference({"a": np.array(a, float), "b": np.array(b, float)}, keys, scaling="none")
    return [[(str(key), distance) for key, distance in oracle.neighbors({"a": a, "b": b}, K)] for a, b in queries]


def searched(sql, queries=QUERIES):
    search = "SELECT key, distance FROM knn.neighbors('m', %s)"
    return [sql.execute(search, [json.dumps(query)], prepare=False, binary=True).fetchall() for query in queries]


def batched(model, queries=QUERIES):
    distances, keys = model.kneighbors(queries)
    return [list(zip(map(str, each), far, strict=True)) for each, far in zip(keys, distances, strict=True)]


def check(sql, model, search=None, queries=QUERIES, rows="SELECT id, a, b FROM t"):
    """Both SQL and a batch give the reference's answer; SQL by this kind of `search`, which `status` admits."""
    right = expected(sql, queries, rows)
    assert searched(sql, queries) == right
    assert batched(model, queries) == right
    if search:
        status = model.status()
        assert status.search == search
        assert search == "cells" or status.needs_refresh
        assert index_use(sql, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(queries[0])) == search


def stored(sql, part):
    """The name of one of the model's own tables."""
    id, side = sql.execute("SELECT id, layout ->> 'side' FROM knn._recipes WHERE name = 'm'").fetchone()
    return f"knn_store.{id}_{part}" + (f"_{side}" if part in ("rows", "cells") else "")


def count(sql, rows):
    return sql.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]


def triggers(sql):
    """The names of those on the users' tables."""
    ours = "SELECT tgname FROM pg_trigger WHERE NOT tgisinternal AND tgrelid::regclass::text NOT LIKE 'knn%' ORDER BY 1"
    return [name for (name,) in sql.execute(ours)]


def maintain(sql):
    assert knn_pg.connect(sql).maintain(60)


def catalog(sql):
    """Every object that is not Postgres's own."""
    tables = ("pg_class", "pg_proc", "pg_type", "pg_trigger", "pg_namespace")
    each = (f"SELECT pg_describe_object(tableoid, oid, 0) FROM {table} WHERE oid >= 16384" for table in tables)
    return {name for (name,) in sql.execute(" UNION ".join(each))}


@contextmanager
def restored(dsn, form="custom", *options):
    """A connection to a restored copy of the database, and its model."""
    with empty_database(dsn) as copy:
        copy_database(dsn, copy, form, *options)
        with connect(copy) as sql:
            yield sql, knn_pg.connect(sql).model("m")
