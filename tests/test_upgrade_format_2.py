"""Databases and exports that release 0.2 made upgrade whole, and its clients keep searching."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from releases import (
    Release,
    acting,
    assert_same_definitions,
    database,
    definitions,
    dump,
    format_of,
    knn_pg_command,
    opened,
    psql,
    upgrade,
)
from servers import new_role, throwaway_server
from upkeep import QUERIES, check, count, expected, insert, maintain, make_table, plant, searched, stored

import knn_pg
from knn_pg._store.scripts import upgrade_statements
from knn_pg.errors import PermissionDenied, ServerError

BASE = {"table": "t", "features": ["a", "b"], "target": "label", "k": 7}
MODELS = {
    "m": BASE | {"scaling": "none"},
    "minmax": BASE | {"scaling": "minmax", "class_weight": "balanced"},
    "learned": BASE | {"scaling": "learned", "adjust": True, "weights": "kernel"},
    "grouped": BASE | {"same": ["tenant"], "where": {"id": {"gt": 10}}},
    "past": BASE | {"before": "id", "weights": "distance"},
    "tags": BASE | {"features": ["a", "tags"]},
    "unindexed": BASE | {"index": False},
}
POLICY = "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (tenant = 0)"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release("a7757b1", tmp_path_factory.mktemp("release"))


def create_table(sql):
    sql.execute("CREATE EXTENSION vector")
    make_table(sql)
    sql.execute("ALTER TABLE t ADD tags int[] DEFAULT '{0}'; UPDATE t SET tags = ARRAY[id % 5, 5 + id % 3]")


def fetch_results(sql, name):
    rows = "(SELECT * FROM t WHERE id IN (20, 500, 2000) ORDER BY id) r"
    neighbors = sql.execute(f"SELECT n.* FROM {rows}, knn.similar('{name}', r.id) n").fetchall()
    votes = sql.execute(f"SELECT p.* FROM {rows}, knn.probabilities('{name}', to_jsonb(r)) p").fetchall()
    return neighbors, [(label, pytest.approx(probability, rel=1e-12)) for label, probability in votes]


@pytest.fixture(scope="module")
def template(server_dsn, release):
    with database(server_dsn) as dsn:
        with opened(dsn) as sql:
            create_table(sql)
            release.create_models(dsn, MODELS)
            exports = release.run_code(dsn, "result = {name: db.model(name).export() for name in db.models()}")
            plant(sql, 2000)
            results = {name: fetch_results(sql, name) for name in MODELS}
        yield SimpleNamespace(dsn=dsn, exports=exports, results=results)


@pytest.fixture(scope="module")
def fresh_definitions(server_dsn):
    with database(server_dsn) as dsn, opened(dsn) as sql:
        create_table(sql)
        for name, options in MODELS.items():
            knn_pg.connect(sql).create_model(name, **options)
        return definitions(dsn)


@pytest.fixture
def old(server_dsn, template):
    """A database of format 2, with a pending write."""
    with database(server_dsn, template.dsn) as dsn, opened(dsn) as sql:
        assert format_of(sql) == 2
        yield SimpleNamespace(dsn=dsn, sql=sql)


def upgrade_on_connect(dsn):
    with knn_pg.connect(dsn) as db:
        db.models()


UPGRADES = {
    "python": upgrade,
    "twice": lambda dsn: (upgrade(dsn), upgrade(dsn)),
    "psql": lambda dsn: psql(dsn, knn_pg_command("upgrade", "--print"), "--single-transaction"),
    "on connect": upgrade_on_connect,
}


@pytest.mark.parametrize("method", UPGRADES)
def test_upgrade_equals_fresh_install_and_keeps_results(old, template, fresh_definitions, method):
    UPGRADES[method](old.dsn)
    assert_same_definitions(definitions(old.dsn), fresh_definitions)
    assert {name: fetch_results(old.sql, name) for name in MODELS} == template.results
    statuses = "SELECT name, search, problem FROM knn.status WHERE search <> 'cells' OR problem IS NOT NULL"
    assert old.sql.execute(statuses).fetchall() == [("unindexed", "scan", None)]


def test_upgraded_models_follow_writes_and_refresh(old):
    upgrade(old.dsn)
    db = knn_pg.connect(old.sql)
    insert(old.sql, 3000, 3500)
    old.sql.execute("DELETE FROM t WHERE id % 3 = 1")
    check(old.sql, db.model("m"), "cells")
    for name in MODELS:
        db.model(name).refresh()
        assert db.model(name).status().problem is None


@pytest.mark.parametrize(("metric", "strategy"), [("manhattan", "cells"), ("cosine", "scan")])
def test_index_with_empty_sets_stays_exact(release, dsn, sql, metric, strategy):
    create_table(sql)
    sql.execute("UPDATE t SET tags = NULL WHERE id % 3 = 0")
    options = MODELS["tags"] | {"metric": metric}
    release.create_models(dsn, {"upgraded": options})
    sql.execute(upgrade_statements()[0])  # Without the maintenance that follows it.
    knn_pg.connect(sql).create_model("unindexed", **options, index=False)
    get_strategy = "SELECT search FROM knn.status WHERE name = 'upgraded'"
    for expected_strategy in (strategy, "cells"):
        assert sql.execute(get_strategy).fetchone() == (expected_strategy,)
        for key in (20, 21):
            results = [sql.execute("SELECT knn.similar(%s, %s)", [name, key]) for name in ("upgraded", "unindexed")]
            assert results[0].fetchall() == results[1].fetchall()
        sql.execute("SELECT knn.maintain()")


@pytest.mark.parametrize("timestamp", ["2024-01-01 01:00", "2024/1/1 1:00"])
def test_where_on_timestamp_arrays_is_reconciled(release, dsn, sql, timestamp):
    sql.execute("""
        CREATE TABLE t AS SELECT i AS id, i::float8 AS x, ARRAY['2024-01-01Z'::timestamptz + i % 12 * interval '1h'] ats
        FROM generate_series(0, 2999) i;
        ALTER TABLE t ADD PRIMARY KEY (id)""")
    options = {"table": "t", "features": ["x"], "where": {"ats": {"contains": [timestamp]}}}
    release.create_models(make_conninfo(dsn, options="-c TimeZone=America/New_York"), {"m": options})
    upgrade(dsn)
    assert [each.key for each in knn_pg.connect(sql).model("m").neighbors([0], k=3)] == [1, 13, 25]


def test_restored_dump_upgrades(old, template, dsn, sql):
    psql(dsn, dump(old.dsn))
    upgrade(dsn)
    assert {name: fetch_results(sql, name) for name in MODELS} == template.results


def test_restored_schema_without_data_upgrades(old, dsn, sql):
    psql(dsn, dump(old.dsn, "--schema-only"))
    upgrade(dsn)
    insert(sql, 1, 300)
    sql.execute("SELECT knn.refresh('m')")
    check(sql, knn_pg.connect(sql).model("m"), "cells")


def test_database_whose_pgvector_was_dropped_upgrades(old):
    old.sql.execute("DROP EXTENSION vector CASCADE; CREATE EXTENSION vector")
    upgrade(old.dsn)
    check(old.sql, knn_pg.connect(old.sql).model("m"), "cells")


def test_embedded_server_directory_upgrades(release, monkeypatch):
    with throwaway_server() as server:
        monkeypatch.setenv("KNN_PG_HOME", str(server.home))
        release.create_models("", {})
        with opened(server.dsn) as sql:
            make_table(sql)
            release.create_models("", {"m": MODELS["m"]})
        server.stop()
        with knn_pg.embedded() as db, opened(server.dsn) as sql:
            check(sql, db.model("m"), "cells")


def test_exports_import_with_the_same_results(template, dsn, sql):
    create_table(sql)
    knn_pg.connect(sql).install()
    for export in template.exports.values():
        sql.execute(export)
    plant(sql, 2000)
    assert {name: fetch_results(sql, name) for name in MODELS} == template.results


@pytest.mark.parametrize("origin", ["database", "export"])
def test_stored_fit_is_closed_to_restricted_role_until_shared(old, template, origin):
    old.sql.execute(f"{POLICY}; SELECT knn.maintain()")
    upgrade(old.dsn)
    with new_role(old.sql) as role, opened(acting(old.dsn, role)) as restricted:
        old.sql.execute(f"GRANT SELECT ON t TO {role}")
        assert count(restricted, "knn.similar('m', 4)") == 7
        for name in ("minmax", "learned"):
            if origin == "export":
                old.sql.execute(f"SELECT knn.drop('{name}'); {template.exports[name]}")
            assert fetch_results(old.sql, name) == template.results[name]
            with pytest.raises(psycopg.errors.InsufficientPrivilege, match=rf"SELECT knn.share_fit\('{name}'\)"):
                count(restricted, f"knn.similar('{name}', 4)")
            old.sql.execute("SELECT knn.share_fit(%s)", [name])
            assert count(restricted, f"knn.similar('{name}', 4)") == 7


def test_role_that_may_not_upgrade_changes_nothing(old):
    with new_role(old.sql) as role, knn_pg.connect(acting(old.dsn, role)) as db:
        with pytest.raises(ServerError, match="knn-pg upgrade"):
            db.model("m")
        with pytest.raises(PermissionDenied, match="belongs to role"):
            db.upgrade()
    assert format_of(old.sql) == 2


def test_installer_upgrades_model_whose_owner_lost_create_privilege(release, dsn, sql):
    create_table(sql)
    with new_role(sql) as installer, new_role(sql) as owner:
        sql.execute(f"GRANT CREATE ON DATABASE {sql.info.dbname} TO {installer}; GRANT {owner} TO {installer}")
        release.run_code(acting(dsn, installer), "db.install()")
        sql.execute(f"GRANT CREATE ON SCHEMA knn_store TO {owner}; GRANT SELECT ON t TO {owner}")
        release.create_models(acting(dsn, owner), {"m": MODELS["m"] | {"index": False}})
        sql.execute(f"REVOKE CREATE ON SCHEMA knn_store FROM {owner}")
        upgrade(acting(dsn, installer))
        assert searched(sql) == expected(sql)
        assert sql.execute("SELECT has_schema_privilege(%s, 'knn_store', 'CREATE')", [owner]).fetchone() == (False,)


def test_previous_client_keeps_searching(old, release):
    code = """
result = [
    [[each.key, each.distance, each.target] for each in neighbors]
    for model in map(db.model, db.models())
    for neighbors in (model.similar(500, columns=["a"]), model.neighbors(argument, filter={"tenant": 1}))
]"""
    query = {"id": 900, "a": 0.5, "b": 0.5, "tenant": 1, "tags": [1, 6]}
    expected_results = release.run_code(old.dsn, code, query)
    upgrade(old.dsn)
    assert release.run_code(old.dsn, code, query) == expected_results
    assert all(expected_results)


def test_searches_and_writes_continue_during_upgrade(old):
    expected_neighbors, is_done = expected(old.sql), threading.Event()
    classify = f"SELECT knn.classify('m', '{QUERIES[0]}')"
    expected_label = old.sql.execute(classify).fetchone()

    def search_repeatedly():
        with opened(old.dsn) as sql:
            while not is_done.is_set():
                assert searched(sql) == expected_neighbors
                assert sql.execute(classify).fetchone() == expected_label

    def write_repeatedly():
        with opened(old.dsn) as sql:
            for key in range(3000, 10**6):
                sql.execute("INSERT INTO t VALUES (%s, %s, 9, 'c0', 0)", [key, key])
                if is_done.wait(0.005):
                    return

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(task) for task in (search_repeatedly, search_repeatedly, write_repeatedly)]
        try:
            upgrade(old.dsn)
        finally:
            is_done.set()
        for future in futures:
            future.result()
    maintain(old.sql)
    assert count(old.sql, stored(old.sql, "rows")) == count(old.sql, "t")
