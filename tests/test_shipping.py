"""A model travels as SQL, pinned scaling needs no rows, and exist_ok creates a model once."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psycopg
import pytest
import sqlalchemy
from answers import FEATURES, HOME, HOUSES, columns_of, fill, nearest
from psycopg.conninfo import make_conninfo
from servers import connect, copy_database, empty_database, new_role, wait_for
from support import index_use

import knn_pg
import knn_pg.aio
from knn_pg._db.steps import identifier
from knn_pg._store.scripts import install_script
from knn_pg.cli.app import run
from knn_pg.errors import AlreadyExists, InvalidInput, NeedsRefresh, PermissionDenied
from knn_pg.reference import Reference

PINS = {"sqft": {"centre": 1500, "scale": 600}, "beds": {"centre": 3, "scale": 0.5}}
TABLE, _, ROWS = HOUSES.partition(";")


@contextmanager
def site(dsn, schema):
    """A database with pgvector in that schema, which a role that is no superuser owns and has installed knn_pg in."""
    with empty_database(dsn) as own, connect(own) as admin, new_role(admin) as role:
        admin.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}; CREATE EXTENSION vector SCHEMA {schema}")
        admin.execute(f"GRANT USAGE ON SCHEMA {schema} TO {role}")
        admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {role}")
        owner = make_conninfo(own, options=f"-c role={role}")
        with connect(owner) as sql, knn_pg.connect(owner) as db:
            engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(owner))
            with engine.begin() as migration:
                migration.exec_driver_sql(install_script(), execution_options={"no_parameters": True})
            engine.dispose()
            yield SimpleNamespace(dsn=owner, admin=admin, admin_dsn=own, sql=sql, db=db)


@pytest.fixture(scope="module")
def sites(server_dsn):
    with site(server_dsn, "public") as dev, site(server_dsn, "extensions") as production:
        yield dev, production


def reset(place, script):
    place.sql.execute("SELECT knn.drop(name) FROM knn.models; DROP TABLE IF EXISTS houses, t;" + script)
    return place


@pytest.fixture
def dev(sites):
    return reset(sites[0], HOUSES)


@pytest.fixture
def production(sites):
    return reset(sites[1], TABLE)


def answers(place, vote="regress('m', to_jsonb(h))"):
    return place.sql.execute(
        "SELECT ARRAY(SELECT (key, distance)::text FROM knn.similar('m', id)), knn." + vote + " FROM houses h"
        " WHERE id BETWEEN 1 AND 12 ORDER BY id"
    ).fetchall()


def identity(place):
    return place.sql.execute("SELECT id, layout FROM knn._recipes ORDER BY name").fetchall()


def status(place):
    return place.sql.execute("SELECT search, problem FROM knn.status").fetchall()


@pytest.mark.parametrize(
    ("options", "vote"),
    [
        ({"target": "price", "scaling": "learned", "adjust": True}, "regress('m', to_jsonb(h))"),
        (
            {"target": "sold", "class_weight": "balanced", "scaling": "robust", "where": {"$not": {"beds": 5}}},
            "probability('m', to_jsonb(h), 'true')",
        ),
        ({"target": "sold", "class_weight": {True: 3}, "index": False}, "probability('m', to_jsonb(h), 'true')"),
    ],
)
def test_the_same_rows_give_the_same_answers_whatever_came_between(dev, production, options, vote):
    model = dev.db.create_model("m", "houses", FEATURES, **options)
    script = model.export()
    assert not re.search("Oslo|High St|vocabulary", script)
    production.sql.execute(script)
    assert production.db.model("m").neighbors(HOME) == []
    production.sql.execute(ROWS)
    assert answers(production, vote) == answers(dev, vote)

    for place in (dev, production):
        place.sql.execute("INSERT INTO houses SELECT -id, address, beds, sqft * 9, 'Graz', true, 1 FROM houses")
    shipped, expected = production.db.model("m"), answers(dev, vote)
    assert shipped.status().problem is None
    for refresh in (lambda: production.sql.execute("SELECT knn.refresh('m')"), shipped.refresh):
        refresh()
        assert answers(production, vote) == expected
        assert nearest(shipped, HOME) == nearest(model, HOME)
        assert shipped.export() == model.export() == script
        before = identity(production)
        assert production.sql.execute(script).fetchone() == ("Unchanged.",)
        assert identity(production) == before


def test_a_changed_export_replaces_the_model_while_others_search(dev, production):
    def exported(features, **options):
        model = dev.db.create_model("m", "houses", features, "price", replace=True, **options)
        return model.export(), answers(dev)

    production.sql.execute(ROWS)
    script, expected = exported(FEATURES)
    with ThreadPoolExecutor(1) as pool, connect(production.dsn) as rival:
        with production.sql.transaction():
            production.sql.execute(script)
            second = pool.submit(lambda: rival.execute(script).fetchone())
            wait_for(production.admin, f"pg_blocking_pids({rival.info.backend_pid}) <> '{{}}'")
        assert second.result() == ("Unchanged.",)
    for features, options in ((FEATURES, {"k": 2}), (FEATURES, {"metric": "manhattan"}), (["sqft"], {})):
        script, changed = exported(features, **options)
        with psycopg.connect(production.dsn) as migration:
            migration.execute(script)
            with production.sql.transaction():
                production.sql.execute("SET LOCAL lock_timeout = '5s'")
                assert answers(production) == expected
        assert answers(production) == changed != expected
        expected = changed
        assert production.db.maintain()
        assert status(production) == [("cells", None)]
    assert production.sql.execute("SELECT count(*) FROM knn._stores()").fetchone() == (1,)


def test_a_model_whose_column_was_replaced_is_not_taken_for_this_very_one(dev, production):
    script = dev.db.create_model("m", "houses", FEATURES, "price").export()
    production.sql.execute(ROWS + ";" + script)
    expected = answers(dev)
    for place in (dev, production):
        place.sql.execute("ALTER TABLE houses RENAME sqft TO old; ALTER TABLE houses ADD sqft float8")
        place.sql.execute("UPDATE houses SET sqft = old")
    production.sql.execute(script)
    dev.db.create_model("m", "houses", FEATURES, "price", exist_ok=True)
    assert answers(production) == answers(dev) == expected


def test_rows_that_an_old_snapshot_missed_are_found(dev, production):
    script = dev.db.create_model("m", "houses", FEATURES, "price").export()
    with psycopg.connect(production.dsn) as migration:
        migration.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        production.sql.execute(ROWS)
        migration.execute(script)
    assert answers(production) == answers(dev)


def test_a_restore_keeps_the_pin_and_a_dump_without_data_asks_for_the_export(dev, production):
    script = dev.db.create_model("m", "houses", FEATURES, "price").export()
    production.sql.execute(script + ROWS)
    with empty_database(production.admin_dsn) as dsn, connect(dsn) as sql:
        copy = SimpleNamespace(sql=sql)
        copy_database(production.admin_dsn, dsn)
        db = knn_pg.connect(sql)
        db.upgrade()
        assert (db.model("m").export(), answers(copy)) == (script, answers(dev))
        sql.execute("DELETE FROM knn._recipes")  # What such a dump leaves of it.
        assert "Apply its export again" in status(copy)[0][1]
        with pytest.raises(NeedsRefresh, match="Apply its export again"):
            db.model("m").refresh()
        db.maintain()
        sql.execute(script)
        assert answers(copy) == answers(dev)


def test_names_stay_text_for_postgres_and_for_migration_tools(dev, production):
    name = "é😀'\";--\\\n$model$ %s ? :x ${y} /*"
    table = f"CREATE TABLE t (id int PRIMARY KEY, {identifier(name)} float8, s text);"
    table += "INSERT INTO t SELECT i, i * i FROM generate_series(1, 9) i"
    for place in (dev, production):
        place.sql.execute(table)
    model = dev.db.create_model(name, "t", [name], where={"s": {"ne": name}})
    script = model.export()
    assert script.isascii()
    assert not re.search(r"[%?']|:\w|/\*", script)
    assert [script.count(each) for each in (";", "$", "--")] == [1, 4, 2]
    with production.sql.transaction():
        production.sql.execute("SET LOCAL standard_conforming_strings = off; SET LOCAL search_path = ''")
        for statement in script.split(";")[:-1]:
            production.sql.execute(statement)
    assert production.db.model(name).similar(4) == model.similar(4)


def test_what_cannot_be_shipped_is_refused_with_its_cause(dev, production):
    script = dev.db.create_model("m", "houses", FEATURES).export()
    for change, cause in (
        ("ALTER TABLE houses DROP sqft", '"sqft" .* does not exist'),
        ("ALTER TABLE houses ALTER sqft TYPE text", "changed from double precision to text"),
        ("ALTER TABLE houses DROP CONSTRAINT houses_pkey", "no index"),
        ("DROP TABLE houses", "no table"),
        (script.replace('"format": 3', '"format": 99'), "later release"),
        ("SELECT knn.import('{}')", "no exported model"),
        (script.replace("euclidean", "minkowski"), "was edited"),
        (script.replace('"name": "m"', '"name": ""'), "was edited"),
    ):
        with pytest.raises(psycopg.Error, match=cause):
            production.sql.execute(f"{change}; {script}")
    assert production.db.models() == []
    production.sql.execute("CREATE TABLE t (LIKE houses INCLUDING ALL)")
    production.sql.execute(script.replace('"name": "m"', '"name": "n"').replace("houses", "t"))
    assert production.db.model("n").neighbors(HOME) == []
    with pytest.raises(NeedsRefresh, match="no fit to export"):
        production.db.create_model("m", "houses", FEATURES).export()
    with new_role(dev.admin) as reader:
        dev.admin.execute(f"GRANT SELECT ON houses TO {reader}; SET ROLE {reader}")
        with pytest.raises(PermissionDenied, match="belongs to"):
            knn_pg.connect(dev.admin).model("m").export()


def test_embeddings_take_their_basis_along_unless_it_would_give_rows_away(dev, production):
    random = np.random.default_rng(0)
    x = (random.standard_normal((1000, 6)) @ random.standard_normal((6, 70))).astype("f")
    for place, schema in ((dev, "public"), (production, "extensions")):
        fill(place.sql, "t", f"id int PRIMARY KEY, v {schema}.vector", enumerate(x))
    for where in ({"id": {"lt": 9}}, None):
        model = dev.db.create_model("m", "t", ["v"], metric="cosine", where=where, replace=True)
        script = model.export()
        assert ('"basis"' in script, '"origin"' in script) == (where is None,) * 2
        production.sql.execute(script)
        assert production.db.maintain()
        shipped = production.db.model("m")
        assert (shipped.export(), shipped.similar(3)) == (script, model.similar(3))
    production.sql.execute("INSERT INTO t VALUES (-1, '[1, 2]')")  # A stray length stops no start-up.
    assert production.db.create_model("m", "t", ["v"], metric="cosine", exist_ok=True).export() == script


def test_sql_alone_builds_a_large_index_in_steps_while_rows_change(dev, production):
    table = "CREATE TABLE t (id int PRIMARY KEY, a float8, b float8);"
    rows = "INSERT INTO t SELECT i, i / 100, (i > 900)::int * abs(hashint4(i)) % 1000 FROM generate_series(1, {}) i"
    dev.sql.execute(table + rows.format(1000))
    script = dev.db.create_model("m", "t", ["a", "b"], scaling="none").export()
    sql = production.sql
    sql.execute(table + rows.format(32_000))
    sql.execute(script.split(";")[0].replace("}$$", "}$$, seconds => 0"))
    steps, search = 0, "SELECT * FROM knn.neighbors('m', '[170, 500]')"
    assert status(production)[0][1]
    while not sql.execute("SELECT knn.maintain(0.2)").fetchone()[0]:
        assert status(production)[0][1] or index_use(sql, search) == "cells"  # Time may run out after the last step.
        sql.execute("UPDATE t SET b = b + 7 WHERE id %% 997 = %s", [steps := steps + 1])
    assert status(production) == [("cells", None)]
    table = columns_of(sql, "t", ["id", "a", "b"])
    oracle, model = Reference({"a": table["a"], "b": table["b"]}, table["id"], scaling="none"), production.db.model("m")
    for query in ({"a": 3, "b": 0}, {"a": 170, "b": 500}, {"a": 400, "b": 2000}):
        assert [(each.key, each.distance) for each in model.neighbors(query, 20)] == oracle.neighbors(query, 20)
    assert index_use(sql, search) == "cells"
    ((id, layout),) = identity(production)
    index = f"knn_store.{id}_rows_{layout['side']}"
    leaves = sql.execute(f"SELECT count(*), count(DISTINCT (ctid::text::point)[0]) FROM {index} GROUP BY cell")
    sizes, pages = np.array(leaves.fetchall()).T
    assert (sizes.sum(), sizes.max() <= 600, np.median(pages) <= 4) == (32_000, True, True)


def test_pinned_scaling_needs_no_rows_and_no_refresh_changes_it(production, capsys):
    sql, create = production.sql, ["create", "m", "--table", "houses", "--dsn", production.dsn, "--exist-ok"]
    assert run([*create, "--features", "beds,sqft,city", "--missing", "impute", "--scaling", json.dumps(PINS)]) == 0
    model = production.db.model("m")
    assert model.neighbors(HOME) == []
    assert run(["export", "m", "--dsn", production.dsn]) == 0
    assert capsys.readouterr().out == model.export()
    sql.execute(ROWS + "; UPDATE houses SET sqft = NULL WHERE id % 7 = 0")
    oracle = Reference(columns_of(sql, "houses", FEATURES), range(1, 301), scaling=PINS, missing="impute")
    for refresh in (lambda: None, model.refresh, lambda: sql.execute("SELECT knn.refresh('m')")):
        refresh()
        assert nearest(model, HOME | {"sqft": 1600}, 30) == oracle.neighbors(HOME | {"sqft": 1600}, 30)
    assert (model.status().scaling["sqft"], model.status().problem) == ("pinned", None)
    for pin in ({"centre": 1}, {"center": 1, "scale": 1}, {"centre": 1, "scale": 0}, {"centre": np.nan, "scale": 1}):
        with pytest.raises(InvalidInput, match="scale above 0"):
            production.db.create_model("bad", "houses", FEATURES, scaling={"sqft": pin})
    for scaling, cause in (({"city": PINS["sqft"]}, "no number"), ("pinned", "no scaling 'pinned'")):
        with pytest.raises(InvalidInput, match=cause):
            production.db.create_model("bad", "houses", FEATURES, scaling=scaling)


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:Not among the features")
@pytest.mark.parametrize(
    ("options", "other", "named"),
    [
        ({"features": "*", "target": "price", "auto": True}, {"ignore": "beds"}, "features"),
        ({"features": FEATURES, "target": "price", "k": "auto"}, {"scoring": "r2"}, "scoring"),
        ({"features": FEATURES, "target": "price", "scaling": PINS}, {"k": "auto"}, "k"),
        ({"features": FEATURES, "target": "sold", "class_weight": {True: 2}}, {"class_weight": {True: 3}}, "class_w"),
    ],
)
def test_exist_ok_does_nothing_just_for_this_very_recipe(dev, options, other, named):
    dev.db.create_model("m", "houses", **options)
    before = identity(dev)
    dev.sql.execute("UPDATE houses SET address = 'same', price = beds")  # The rows would now lead to other choices.
    for more in ({}, {"replace": True}):
        dev.db.create_model("m", "houses", **options, **more, exist_ok=True)
    with pytest.raises(AlreadyExists, match=f"differs in {named}"):
        dev.db.create_model("m", "houses", **options | other, exist_ok=True)
    assert identity(dev) == before
    assert dev.db.create_model("m", "houses", ["sqft"], exist_ok=True, replace=True).features == ["sqft"]


def test_processes_that_start_at_once_all_get_the_one_model(dev):
    together = threading.Barrier(3)

    async def start():
        async with await knn_pg.aio.connect(dev.dsn) as db:
            together.wait()
            model = await db.create_model("m", "houses", FEATURES, scaling=PINS, exist_ok=True)
            return await model.neighbors(HOME)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: asyncio.run(start()), range(3)))
    assert found == [dev.db.model("m").neighbors(HOME)] * 3
    assert dev.db.maintain()
    assert dev.sql.execute("SELECT count(*) FROM knn._stores()").fetchone() == (1,)
