"""Every state can be mended, from SQL alone too, and nothing hidden is left on the app's table."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from servers import connect, new_role, wait_for
from support import force_path
from upkeep import (
    COLUMNS,
    catalog,
    check,
    count,
    insert,
    maintain,
    make_model,
    make_table,
    plant,
    restored,
    triggers,
)

import knn_pg
from knn_pg._db.steps import Query
from knn_pg._store import fit
from knn_pg.cli import main
from knn_pg.errors import NotFound, ServerError
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed("model")

FLIP = "ALTER TABLE t ALTER a TYPE float8 USING 1 - a"
REMEDIES = {
    "maintain": maintain,
    "refresh": lambda sql: knn_pg.connect(sql).model("m").refresh(),
    "knn.refresh": lambda sql: (sql.execute("SELECT knn.refresh('m')"), maintain(sql)),
    "replace": lambda sql: make_model(sql, replace=True),
}


@pytest.fixture(autouse=True)
def _warm_batches(monkeypatch):
    force_path(monkeypatch, "process")


@pytest.fixture
def model(sql):
    make_table(sql)
    return make_model(sql)


def status(sql, columns="search, problem"):
    return sql.execute(f"SELECT {columns} FROM knn.status WHERE name = 'm'").fetchone()


def assert_well(sql):
    plant(sql, 9000)
    check(sql, knn_pg.connect(sql).model("m"), "cells")
    assert status(sql) == ("cells", None)
    assert len(triggers(sql)) == 2


def assert_drop_leaves_nothing(sql):
    sql.execute("SELECT knn.drop('m')")
    assert triggers(sql) == []
    assert [name for name in catalog(sql) if "knn_store." in name] == []
    assert count(sql, "knn.models") == 0


def in_each_build(patch, statement):
    store = fit.store

    def interrupted(*arguments):
        yield Query(statement)
        return (yield from store(*arguments))

    patch.setattr(fit, "store", interrupted)


def kill_a_build(dsn, sql, monkeypatch, **options):
    with monkeypatch.context() as patch, connect(dsn) as doomed:
        pid = doomed.info.backend_pid
        in_each_build(patch, "SELECT pg_terminate_backend(pg_backend_pid())")
        with pytest.raises(ServerError):
            make_model(doomed, **options)
    wait_for(sql, f"NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {pid})")


@pytest.mark.parametrize("remedy", [*REMEDIES, "drop"])
def test_a_killed_replace_is_cleared_away(dsn, sql, model, monkeypatch, remedy):
    kill_a_build(dsn, sql, monkeypatch, features=["b"], replace=True)
    check(sql, model, "cells")
    if remedy != "drop":
        REMEDIES[remedy](sql)
        assert_well(sql)
    assert_drop_leaves_nothing(sql)


@pytest.mark.parametrize("remedy", ["create", "maintain", "drop"])
def test_a_killed_first_build_is_cleared_away(dsn, sql, monkeypatch, remedy):
    make_table(sql)
    kill_a_build(dsn, sql, monkeypatch)
    insert(sql, 2000, 2100)
    if remedy == "create":
        make_model(sql)
        assert_well(sql)
        return
    if remedy == "maintain":
        maintain(sql)
    else:
        try:
            sql.execute("SELECT knn.drop('m')")
        except psycopg.errors.UndefinedObject as error:  # Then it must say what removes the triggers.
            assert "maintain" in str(error)
            maintain(sql)
    assert triggers(sql) == []


@pytest.mark.parametrize("exists", [True, False])
def test_overlapping_replaces_all_finish_and_leave_one_model(dsn, sql, db, monkeypatch, exists):
    make_table(sql)
    make_model(sql) if exists else db.install()
    in_each_build(monkeypatch, "SELECT pg_sleep(0.15)")

    def replace(features):
        with connect(dsn) as connection:
            make_model(connection, features=features, replace=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(replace, [["a", "b"], ["b", "a"], ["b"]]))
    assert status(sql) == ("cells", None)
    maintain(sql)  # A replaced store that was busy at that moment waits for this.
    assert len(triggers(sql)) == 2
    assert_drop_leaves_nothing(sql)


def test_refreshes_on_a_busy_table_leave_no_copies_of_the_index(dsn, sql, model):
    size = "SELECT count(*), sum(pg_table_size(oid)) FROM pg_class WHERE relnamespace = 'knn_store'::regnamespace"
    model.refresh()  # Both sides of the index keep their space from here on.
    objects, before = sql.execute(size).fetchone()
    with connect(dsn) as reader:
        for _ in range(3):
            reader.execute("BEGIN; SELECT knn.neighbors('m', '[0, 0]')")
            model.refresh()
            reader.execute("COMMIT")
    maintain(sql)
    assert sql.execute(size).fetchone() <= (objects, before * 3 / 2)


@pytest.mark.parametrize("remedy", [*REMEDIES, "drop"])
def test_a_schema_only_restore_can_be_mended(dsn, sql, model, remedy):
    with restored(dsn, "plain", "--schema-only") as (copy, _):
        insert(copy, 1, 500)
        with pytest.raises(psycopg.Error, match=r"(?i)maintain|refresh"):
            copy.execute("SELECT knn.neighbors('m', '[0, 0]')")
        assert "maintain" in status(copy)[1]
        if remedy != "drop":
            REMEDIES[remedy](copy)
            assert_well(copy)
        assert_drop_leaves_nothing(copy)


@pytest.mark.parametrize("remedy", [*REMEDIES, "install"])
def test_readers_are_let_in_again_after_a_restore_without_grants(dsn, sql, model, remedy):
    with new_role(sql) as reader, restored(dsn, "custom", "--no-owner", "--no-acl") as (copy, _):
        copy.execute(f"GRANT SELECT ON t TO {reader}")
        REMEDIES.get(remedy, lambda copy: knn_pg.connect(copy).install())(copy)
        copy.execute(f"SET ROLE {reader}")
        check(copy, knn_pg.connect(copy).model("m"), "cells")
        definers = "prosecdef AND proname ~ '_(upkeep|answer_bell)$' AND has_function_privilege(oid, 'EXECUTE')"
        assert count(copy, f"pg_proc WHERE {definers}") == 0


def test_an_owner_writes_after_a_restore_without_grants(dsn, sql):
    with new_role(sql) as owner:
        make_table(sql)
        sql.execute(f"ALTER TABLE t OWNER TO {owner}")
        make_model(sql)
        with restored(dsn, "custom", "--no-acl") as (copy, model):
            copy.execute(f"SET ROLE {owner}; UPDATE t SET a = 1 - a; RESET ROLE")
            check(copy, model)
            maintain(copy)
            copy.execute(f"SET ROLE {owner}")
            assert_well(copy)
            model.refresh()


@pytest.mark.parametrize("loss", ["DROP TABLE t", "DROP SCHEMA public CASCADE; CREATE SCHEMA public"])
@pytest.mark.parametrize("remedy", ["create", "refresh", "knn.refresh", "drop"])
def test_the_same_migrations_run_again_once_the_table_is_gone(sql, loss, remedy):
    sql.execute("CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions")
    make_table(sql)
    make_model(sql)
    sql.execute(loss)
    assert status(sql)[1] is not None
    maintain(sql)
    if remedy != "drop":
        make_table(sql)
        REMEDIES.get(remedy, make_model)(sql)
        assert_well(sql)
    assert_drop_leaves_nothing(sql)


def test_the_same_migrations_run_again_once_pgvector_went_with_the_schema(sql, model):
    sql.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    make_table(sql)
    make_model(sql)
    assert_well(sql)
    assert_drop_leaves_nothing(sql)


def test_models_follow_pgvector_into_another_schema(sql, db):
    sql.execute("CREATE EXTENSION vector; CREATE TABLE t (id int PRIMARY KEY, v vector(2))")
    sql.execute("INSERT INTO t SELECT i, ARRAY[i, i] FROM generate_series(1, 500) i")
    old = db.create_model("m", "t", ["v"], k=1)
    sql.execute("CREATE SCHEMA extensions; ALTER EXTENSION vector SET SCHEMA extensions")
    sql.execute("INSERT INTO t VALUES (501, '[0, 0]')")
    for step in (lambda: None, lambda: maintain(sql), old.refresh):
        step()
        assert old.neighbors({"v": [0, 0]})[0].key == 501
    assert old.status().search == "cells"
    assert db.create_model("new", "t", ["v"], k=1).similar(501)[0].key == 1


@pytest.mark.parametrize("remedy", [*REMEDIES, "drop"])
def test_a_model_follows_its_tables_owner(sql, remedy):
    with new_role(sql) as former, new_role(sql) as owner:
        make_table(sql)
        sql.execute(f"ALTER TABLE t OWNER TO {former}")
        make_model(sql)
        sql.execute(f"ALTER TABLE t OWNER TO {owner}; SET ROLE {owner}")
        insert(sql, 2000, 2100)
        if remedy != "drop":
            REMEDIES[remedy](sql)
            assert_well(sql)
            assert sql.execute("SELECT owner FROM knn.models").fetchone() == (owner,)
            sql.execute(f"RESET ROLE; DROP OWNED BY {former}; SET ROLE {owner}")
            assert status(sql) == ("cells", None)
        assert_drop_leaves_nothing(sql)


def test_a_table_that_fills_later_gets_its_graph(sql, db):
    sql.execute("CREATE EXTENSION vector; CREATE TABLE t (id int PRIMARY KEY, v vector(24))")
    model = db.create_model("m", "t", ["v"], search_recall=0.8)
    rows = "SELECT i, ARRAY(SELECT hashint4(i * 24 + j) / 2e9 FROM generate_series(1, 24) j)"
    sql.execute(f"INSERT INTO t {rows} FROM generate_series(1, 2500) i")
    assert "refresh" in model.status().problem.lower()
    sql.execute("SELECT knn.refresh('m')")
    assert "knn-pg refresh" in model.status().problem
    model.refresh()
    assert model.status().problem is None
    assert model.status().measured_recall >= 0.8


@pytest.mark.parametrize("missing", ["skip", "impute"])
def test_a_refresh_in_sql_fits_each_plain_scaling_as_the_reference_does(sql, missing):
    scaling = {name: name for name in ("standard", "log", "minmax", "robust", "none")} | {"flat": "standard"}
    random = np.random.default_rng(0)
    sql.execute(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'{name}_ float8' for name in scaling)})")
    scaling = {f"{name}_": each for name, each in scaling.items()}
    model = knn_pg.connect(sql).create_model("m", "t", list(scaling), scaling=scaling, missing=missing)
    for spread in (1, 1000):  # A first fit, and a second.
        values = random.standard_t(3, (200, len(scaling))) * spread + spread
        values[:, -1] = 0.1
        values[random.random(values.shape) < 0.005] = np.nan
        sql.execute("TRUNCATE t")
        with sql.cursor().copy("COPY t FROM STDIN") as copy:
            for key, row in enumerate(values.tolist()):
                copy.write_row([key, *row])
        assert sql.execute("SELECT knn.refresh('m')").fetchone() == ("Refreshed.",)
        reference = Reference(dict(zip(scaling, values.T, strict=True)), range(200), scaling=scaling, missing=missing)
        query = dict(zip(scaling, random.normal(size=len(scaling)) * spread, strict=True))
        keys, distances = zip(*reference.neighbors(query), strict=True)
        found = sql.execute("SELECT key::int, distance FROM knn.neighbors('m', %s)", [json.dumps(query)]).fetchall()
        assert found == [(key, pytest.approx(far, rel=1e-6)) for key, far in zip(keys, distances, strict=True)]
        assert model.kneighbors([query])[1].tolist() == [list(keys)]
        assert status(sql) == ("cells", None)


def test_a_refresh_in_sql_keeps_what_only_python_can_fit_and_says_so(sql):
    make_table(sql, 200)
    model = make_model(sql, feature_weights="auto")
    weights = model.status().feature_weights
    (said,) = sql.execute("SELECT knn.refresh('m')").fetchone()
    assert "feature weights" in said
    assert "knn-pg refresh" in said
    assert model.status().feature_weights == weights


def test_upkeep_in_sql_is_all_or_nothing(sql, model):
    sql.execute(FLIP)
    before = catalog(sql), status(sql, "search, problem, fitted_at")
    for call in ("maintain()", "refresh('m')", "drop('m')"):
        with sql.transaction(force_rollback=True):
            settings = sql.execute("SHOW ALL").fetchall()
            sql.execute(f"SELECT knn.{call}")
            assert set(settings) <= set(sql.execute("SHOW ALL"))
        assert (catalog(sql), status(sql, "search, problem, fitted_at")) == before
        check(sql, model)


def test_upkeep_in_sql_names_what_is_wrong_with_its_argument(sql, model):
    for call, named in [
        ("refresh('n')", 'no model "n"'),
        ("drop('n')", 'no model "n"'),
        ("drop(NULL)", "no model"),
        ("maintain(-1)", "seconds"),
        ("maintain(NULL)", "seconds"),
        ("maintain('NaN')", "seconds"),
    ]:
        with pytest.raises(psycopg.Error, match=named):
            sql.execute(f"SELECT knn.{call}")
    assert sql.execute("SELECT knn.maintain('Infinity')").fetchone() == (True,)


def test_maintain_serves_every_model_in_slices_that_a_timeout_allows(sql):
    make_table(sql, 5000)
    model = make_model(sql)
    sql.execute("ALTER TABLE t ADD c float8 DEFAULT 0")
    make_model(sql, "broken", ["c"])
    make_model(sql, "second", ["a", "tenant"])
    sql.execute(f"{FLIP}, DROP c; SET statement_timeout = 400")
    assert any(sql.execute("SELECT knn.maintain(60)").fetchone()[0] for _ in range(200))
    sql.execute("RESET statement_timeout")
    check(sql, model, "cells")
    assert sql.execute("SELECT name FROM knn.status WHERE problem IS NOT NULL").fetchall() == [("broken",)]


def test_status_says_why_searches_scan_and_changes_nothing(sql, model):
    for change, why in [
        (FLIP, "fires no trigger"),
        ("CREATE TABLE heir () INHERITS (t)", "heir"),
        ("DROP TABLE heir; ALTER TABLE t DISABLE TRIGGER USER", "triggers"),
    ]:
        sql.execute(change)
        with sql.transaction():
            assert model.status().search == "scan"
            assert why in status(sql, "reason")[0]
            assert sql.execute("SELECT pg_current_xact_id_if_assigned()").fetchone() == (None,)


def test_status_answers_an_owner_whom_policies_bind(sql):
    with new_role(sql) as owner:
        make_table(sql)
        sql.execute(f"ALTER TABLE t OWNER TO {owner}")
        model = make_model(sql)
        sql.execute("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        sql.execute(f"CREATE POLICY own ON t USING (tenant = 0); SET ROLE {owner}")
        assert model.status().rows == 250
        maintain(sql)
        check(sql, model)


def test_the_shell_lists_problems_fails_on_one_and_mends_it(dsn, sql, model, capsys):
    def shell(*words):
        return main([*words, "--dsn", dsn]), "".join(capsys.readouterr())

    assert shell("status")[0] == shell("status", "m")[0] == 0
    sql.execute(FLIP)
    for words in (["status"], ["status", "m"], ["status", "--format", "json"]):
        code, printed = shell(*words)
        assert code == 1
        assert "maintain" in printed
    assert shell("maintain")[0] == shell("status")[0] == 0
    sql.execute("DROP TABLE t")
    assert shell("status")[0] == 1
    assert shell("maintain")[0] == 0


def test_the_widest_vector_works_beside_another_feature(sql, db):
    sql.execute("CREATE EXTENSION vector; CREATE TABLE t (id int PRIMARY KEY, v vector(16000), x float8)")
    rows = "INSERT INTO t SELECT i, array_fill(1::real, '{{15999}}') || i::real, i FROM generate_series({}, {}) i"
    sql.execute(rows.format(1, 20))
    model = db.create_model("m", "t", ["v", "x"], k=1)
    sql.execute(rows.format(100, 101))
    for step in (lambda: maintain(sql), lambda: sql.execute("SELECT knn.refresh('m')")):
        step()
        assert (model.similar(100)[0].key, model.status().search) == (101, "cells")


def test_a_build_that_meets_the_timeout_says_what_to_do(sql, model, monkeypatch):
    in_each_build(monkeypatch, "SELECT pg_sleep(5)")
    sql.execute("SET statement_timeout = 700")
    with pytest.raises(ServerError, match="statement_timeout"):
        make_model(sql, "n")
    sql.execute("RESET statement_timeout")
    with pytest.raises(NotFound):
        knn_pg.connect(sql).model("n")
    assert_well(sql)


def test_a_row_with_a_gap_is_named_in_a_lateral_search(sql, model):
    sql.execute("UPDATE t SET a = NULL WHERE id = 42")
    with pytest.raises(psycopg.DataError, match="42"):
        sql.execute("SELECT * FROM t, LATERAL knn.similar('m', id) WHERE id = 42")


def test_maintain_gives_a_model_on_an_empty_table_its_first_fit(sql):
    sql.execute(f"CREATE TABLE t ({COLUMNS})")
    model = make_model(sql, scaling="standard")
    maintain(sql)
    insert(sql, 1, 300)
    maintain(sql)
    assert (len(model.neighbors([0, 0])), status(sql)) == (7, ("cells", None))


@pytest.mark.parametrize("left_out", ["knn_store.*", "knn_store.*_(rows|cells)_?", "knn_store.*_log", "knn.*", "t"])
def test_a_backup_that_leaves_some_data_out_gives_no_wrong_answer_and_can_be_mended(dsn, sql, model, left_out):
    plant(sql, 5000)
    with restored(dsn, "plain", f"--exclude-table-data={left_out}") as (copy, restored_model):
        insert(copy, 2000, 2100)
        if status(copy)[1] is None:
            check(copy, restored_model)
        maintain(copy)
        assert_well(copy)


def test_a_cleaner_may_empty_every_table_of_the_database(sql, model):
    tables = "SELECT string_agg(oid::regclass::text, ', ') FROM pg_class WHERE relkind = 'r' AND oid >= 16384"
    sql.execute(f"TRUNCATE {sql.execute(tables).fetchone()[0]} RESTART IDENTITY")
    insert(sql, 1, 300)
    maintain(sql)
    assert_well(sql)
