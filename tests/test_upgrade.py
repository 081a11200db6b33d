"""A database made by release 0.1 comes through whole, and what is installed can be replaced and mended."""

import json
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psycopg
import pytest
import tables
from answers import columns_of, fill, nearest, pairs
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
from servers import PATIENCE_SECONDS, throwaway_server
from support import index_use
from upkeep import (
    COLUMNS,
    QUERIES,
    catalog,
    check,
    count,
    expected,
    insert,
    maintain,
    make_model,
    make_table,
    plant,
    searched,
    stored,
    triggers,
)

import knn_pg
from knn_pg._embedded.processes import wait_until
from knn_pg._store import schema
from knn_pg._store.scripts import upgrade_statements
from knn_pg.errors import KnnError, NotFound, PermissionDenied, ServerError
from knn_pg.reference import Reference

SLEEPERS = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"


def on(table, features, target=None, **options):
    return {"table": table, "features": features, "target": target, **options}


M = on("t", ["a", "b"], "label", k=7, scaling="none")
TYPES = {
    **{"smooth": "float8", "lumpy": "float8", "skewed": "float8", "steps": "int", "holey": "float8"},
    **{"colour": "text", "brand": "text", "tags": "text[]", "arrow": "vector(3)", "wide": "vector(100)"},
}
SORTS = {
    "numbers": on("mix", ["smooth", "lumpy"], "skewed", weights="distance", feature_weights={"lumpy": 2}),
    "categories": on("mix", ["colour", "smooth", "brand"], metric="manhattan", scaling="robust"),
    "mix": on("mix", ["tags", "lumpy", "arrow", "colour"], metric="minkowski", p=3, scaling="minmax"),
    "narrow": on("mix", ["arrow"], metric="chebyshev"),
    "wide": on("mix", ["wide"], metric="cosine"),
    "wide mix": on("mix", ["smooth", "wide"]),
    "impute": on("mix", ["holey", "skewed", "arrow"], missing="impute", scaling={"skewed": "log"}),
    "same": on("mix", ["smooth", "lumpy"], same=["steps"]),
    "balanced": on("mix", ["smooth", "lumpy"], "brand", class_weight="balanced"),
    "given": on("mix", ["smooth", "lumpy"], "colour", class_weight={"red": 3}),
    "targets": on("mix", ["smooth", "lumpy"], ["colour", "brand"]),
    "text key": on("mix", ["smooth", "lumpy"], key="code"),
    "uuid key": on("mix", ["smooth", "lumpy"], key="guid"),
}
VECTORS = {"half": on("noise", ["v"]), "graph": on("noise", ["v"], search_recall=0.9)}
# Each of these is a table, and a model of the same name.
CASES = ["parted", "paged", "rewritten", "moved", "relabelled", "swapped", "dropped", "secured"]
OTHERS = {name: M | {"table": name} for name in CASES} | {"empty": M | {"table": "empty", "scaling": "standard"}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Creates models with the code of 0.1."""
    code = """
import types, knn_pg._pg.building.graph as graph
graph.time = types.SimpleNamespace(perf_counter=lambda: 0)  # It would keep a graph only if it timed faster than a scan.
for name, options in argument.items():
    db.create_model(name, **options)"""
    previous = Release("b4fe64b", tmp_path_factory.mktemp("release"))
    return lambda dsn, options_by_name: previous.run_code(dsn, code, options_by_name)


@pytest.fixture(scope="module")
def roles(server_dsn):
    names = {role: f"knn_{role}_{uuid.uuid4().hex[:8]}" for role in ("owner", "reader", "guest")}
    with psycopg.connect(server_dsn, autocommit=True) as admin:
        admin.execute("; ".join(f"CREATE ROLE {name}" for name in names.values()))
        yield SimpleNamespace(**names)
        admin.execute(f"DROP ROLE {', '.join(names.values())}")


# Models of every sort


def add_rows(sql, table, first, rows, shift):
    rng = np.random.default_rng(first)
    values = {name: tables.COLUMNS[name](rng, rows) for name in TYPES}
    values["smooth"] = [shift + each for each in values["smooth"]]
    values["tags"] = [sorted(each) or ["untagged"] for each in values["tags"]]  # An empty set's distance has changed.
    values |= {name: [str(each) for each in values[name]] for name in ("arrow", "wide")}
    with sql.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for key, row in enumerate(zip(*values.values(), strict=True), first):
            copy.write_row([key, f"k{key}", uuid.UUID(int=key), *row])


def mix_of(sql):
    columns = columns_of(sql, "mix", ["id", "code", "guid", *TYPES])
    columns["tags"] = [set(each) for each in columns["tags"]]
    return columns | {name: [json.loads(each) for each in columns[name]] for name in ("arrow", "wide")}


def questions(name):
    """About old rows, and one that waited in the log."""
    options = SORTS[name]
    targets = options["target"] if isinstance(options["target"], list) else [options["target"]]
    calls = [f"knn.neighbors('{name}', to_jsonb(r))", f"knn.similar('{name}', r.{options.get('key', 'id')}::text)"]
    vote = "regress" if name == "numbers" else "probabilities"
    calls += [f"knn.{vote}('{name}', to_jsonb(r), target => '{target}')" for target in targets if target]
    query = "SELECT n.* FROM (SELECT * FROM mix WHERE id IN (2, 300, 1005) ORDER BY id) r, {} n"
    return [query.format(call) for call in calls]


def fetch_results(sql, query):
    """A probability's last digit depends on the order of summation."""
    cursor = sql.execute(query)
    if cursor.description[-1].name == "probability":
        return [(label, round(probability, 12)) for label, probability in cursor]
    return cursor.fetchall()


def answers_of(sql, name):
    return [fetch_results(sql, question) for question in questions(name)]


@pytest.fixture(scope="module")
def old_sorts(server_dsn, release, roles):
    """A database of format 1 to copy, with what is true of it."""
    with database(server_dsn) as dsn, opened(dsn) as sql:
        sql.execute(f"CREATE EXTENSION vector; GRANT CREATE ON SCHEMA public TO {roles.owner}")
        columns = ", ".join(f"{name} {type}" for name, type in TYPES.items())
        sql.execute(f"CREATE TABLE mix (id int PRIMARY KEY, code text UNIQUE, guid uuid UNIQUE, {columns})")
        add_rows(sql, "mix", 1, 900, 0)
        noise = np.random.default_rng(0).normal(size=(2500, 96)).astype(np.float32)
        fill(sql, "noise", "id int PRIMARY KEY, v vector(96)", enumerate(noise))
        for name in OTHERS:
            sql.execute(f"CREATE TABLE {name} ({COLUMNS})" + " PARTITION BY HASH (id)" * (name == "parted"))
        for i in range(2):
            sql.execute(f"CREATE TABLE part{i} PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER {i})")
        for name in CASES:
            insert(sql, 1, 20_000 if name == "paged" else 700, name)
        sql.execute("ALTER TABLE paged ADD page int; UPDATE paged SET page = 1 + id % 300")
        sql.execute(f"""
            ALTER TABLE secured OWNER TO {roles.owner}, ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON secured USING (tenant = 0); GRANT SELECT ON secured TO {roles.reader}""")
        release(dsn, SORTS | VECTORS | {name: each for name, each in OTHERS.items() if name != "secured"})
        release(acting(dsn, roles.owner), {"secured": OTHERS["secured"]})

        fitted_on = mix_of(sql)
        add_rows(sql, "mix", 1001, 20, 5)
        sql.execute("DELETE FROM mix WHERE id BETWEEN 10 AND 19; UPDATE mix SET lumpy = 90 WHERE id = 2")
        plant(sql, 5000, "parted")
        sql.execute("""
            ALTER TABLE rewritten ALTER a TYPE float8 USING a / 2; DROP TABLE dropped;
            ALTER TABLE moved RENAME TO elsewhere; ALTER TABLE relabelled RENAME a TO x;
            ALTER TABLE swapped RENAME a TO x; ALTER TABLE swapped RENAME b TO a; ALTER TABLE swapped RENAME x TO b""")
        answers = {name: answers_of(sql, name) for name in SORTS}
        models = sql.execute("SELECT * FROM knn.models ORDER BY name").fetchall()
        theirs = {each for each in catalog(sql) if re.search(r"\bm[0-9a-f]{12}_", each)}
        sql.close()
        yield SimpleNamespace(dsn=dsn, fitted_on=fitted_on, answers=answers, models=models, theirs=theirs, noise=noise)


@pytest.fixture(scope="module")
def sorts(server_dsn, old_sorts):
    """After an administrator's upgrade."""
    with database(server_dsn, old_sorts.dsn) as dsn, opened(dsn) as sql:
        upgrade(dsn)
        yield SimpleNamespace(**vars(old_sorts) | {"dsn": dsn, "sql": sql})


@pytest.mark.parametrize("name", SORTS)
def test_a_model_keeps_its_answers_its_scaling_and_its_pending_writes(sorts, name):
    options, now = SORTS[name], mix_of(sorts.sql)
    assert answers_of(sorts.sql, name) == sorts.answers[name]

    table, fitted_on = ({each: rows[each] for each in options["features"]} for rows in (now, sorts.fitted_on))
    shared = {each: options[each] for each in options.keys() & {"metric", "p", "scaling", "feature_weights", "missing"}}
    keys = now[options.get("key", "id")]
    reference = Reference(table, keys, fitted_on=fitted_on, **shared)
    model = knn_pg.connect(sorts.sql).model(name)
    for row in tables.rows_of(table | {"steps": now["steps"]})[1::150]:
        group = [key for key, each in zip(keys, now["steps"], strict=True) if each == row["steps"]]
        assert nearest(model, row) == reference.neighbors(row, among=group if name == "same" else None)
    status = model.status()
    assert (status.search, status.pending, status.rows) == ("cells", 0, 910)


def test_half_precision_sketches_and_a_graph_come_through(sorts):
    db, reference = knn_pg.connect(sorts.sql), Reference({"v": sorts.noise.tolist()}, range(2500))
    sketch = sorts.sql.execute("SELECT layout ->> 'sketch' FROM knn._recipes WHERE name = 'half'").fetchone()
    assert (sketch, db.model("half").status().search) == (("halfvec",), "cells")
    assert db.model("graph").status().search == "hnsw"
    found = 0
    for query in sorts.noise[:20] + 0.5:
        right = reference.neighbors({"v": query.tolist()})
        assert pairs(db.model("half").neighbors(query)) == right
        found += len(set(pairs(db.model("graph").neighbors(query))) & set(right))
    assert found >= 80


def assert_exact(sql, name, rows):
    model = knn_pg.connect(sql).model(name)
    assert [[(str(key), far) for key, far in nearest(model, query)] for query in QUERIES] == expected(sql, rows=rows)


@pytest.mark.parametrize("name", ["parted", "paged", "rewritten"])
def test_the_new_index_matches_the_table_whatever_the_old_one_held(sorts, name):
    assert_exact(sorts.sql, name, f"SELECT id, a, b FROM {name}")
    assert index_use(sorts.sql, "SELECT * FROM knn.neighbors(%s, '[0.5, 0.5]')", name) == "cells"


@pytest.mark.parametrize(
    ("name", "rows"),
    [("moved", "a, b FROM elsewhere"), ("relabelled", "x, b FROM relabelled"), ("swapped", "b, a FROM swapped")],
)
def test_a_model_that_a_rename_broke_still_says_so_and_a_refresh_follows_it(sorts, name, rows):
    with sorts.sql.transaction(force_rollback=True):
        model = knn_pg.connect(sorts.sql).model(name)
        with pytest.raises(KnnError, match="renamed"):
            model.neighbors([0.5, 0.5])
        model.refresh()
        assert_exact(sorts.sql, name, f"SELECT id, {rows}")


def test_a_model_without_its_table_can_still_be_dropped(sorts):
    with sorts.sql.transaction(force_rollback=True):
        db = knn_pg.connect(sorts.sql)
        assert "dropped" in db.model("dropped").status().problem
        sorts.sql.execute("SELECT knn.drop('dropped')")
        assert "dropped" not in db.models()


def test_an_unfitted_model_is_fitted_once_it_has_rows(sorts):
    model = knn_pg.connect(sorts.sql).model("empty")
    with pytest.raises(KnnError, match="no scaling yet"):
        model.neighbors([0.5, 0.5])
    insert(sorts.sql, 1, 50, "empty")
    maintain(sorts.sql)
    reference = Reference(columns_of(sorts.sql, "empty", ["a", "b"]), range(1, 51))
    assert nearest(model, [0.5, 0.5]) == reference.neighbors({"a": 0.5, "b": 0.5}, 7)


def test_rights_and_policies_hold_as_before(sorts, roles):
    with opened(acting(sorts.dsn, roles.reader)) as reader:
        assert_exact(reader, "secured", "SELECT id, a, b FROM secured WHERE tenant = 0")
        for refused in ("knn.neighbors('parted', '[0, 0]')", "knn.drop('secured')"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                reader.execute(f"SELECT {refused}")
    with opened(acting(sorts.dsn, roles.owner)) as owner:
        model = knn_pg.connect(owner).model("secured")
        assert model.status().problem is None
        model.refresh()
        assert_exact(owner, "secured", "SELECT id, a, b FROM secured")


def test_every_model_is_listed_as_before_and_no_old_store_is_left(sorts):
    assert sorts.sql.execute("SELECT * FROM knn.models ORDER BY name").fetchall() == sorts.models
    assert sorts.theirs
    assert not sorts.theirs & catalog(sorts.sql)


def test_the_stores_equal_those_that_this_release_makes(server_dsn, old_sorts, sorts):
    models = {name: (SORTS | VECTORS)[name] for name in ("numbers", "mix", "wide", "impute", "uuid key", "half")}
    with database(server_dsn, old_sorts.dsn) as dsn, opened(dsn) as sql:
        sql.execute("DROP SCHEMA knn, knn_store CASCADE")
        for name, options in models.items():
            knn_pg.connect(sql).create_model(name, **options)
        compared = re.compile("|".join(["Schema: knn;", *(f"<{name}>" for name in models)]))
        assert_same_definitions(*(set(filter(compared.search, definitions(each))) for each in (sorts.dsn, dsn)))


def test_a_model_of_any_sort_can_be_refreshed(sorts):
    with sorts.sql.transaction(force_rollback=True):
        for name in ("mix", "given", "impute"):
            sorts.sql.execute("SELECT knn.refresh(%s)", [name])
            in_sql = sorts.sql.execute("SELECT key FROM knn.similar(%s, 2)", [name]).fetchall()
            knn_pg.connect(sorts.sql).model(name).refresh()
            assert sorts.sql.execute("SELECT key FROM knn.similar(%s, 2)", [name]).fetchall() == in_sql


def test_models_of_every_sort_answer_at_each_step_of_an_upgrade(server_dsn, old_sorts):
    """Views stay bound to the old functions, as statements that are under way do."""
    with database(server_dsn, old_sorts.dsn) as dsn, opened(dsn) as sql, psycopg.connect(dsn) as earlier:
        views = [question for name in SORTS for question in questions(name)]
        sql.execute("; ".join(f"CREATE VIEW v{nth} AS {question}" for nth, question in enumerate(views)))
        right = [answer for name in SORTS for answer in old_sorts.answers[name]]

        def viewed(sql):
            return [fetch_results(sql, f"TABLE v{nth}") for nth in range(len(views))]

        upgrading, clearing = upgrade_statements()
        earlier.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT")
        sql.execute(upgrading)
        assert viewed(earlier) == viewed(sql) == right
        earlier.rollback()
        sql.execute(clearing)
        assert viewed(earlier) == viewed(sql) == right


# Ways to upgrade


def prepare(sql, roles):
    """As on a managed server: pgvector is off the search_path, and the rest belongs to a role that is no superuser."""
    sql.execute(f"""
        CREATE SCHEMA "Ext s"; CREATE EXTENSION vector SCHEMA "Ext s"; GRANT USAGE ON SCHEMA "Ext s" TO PUBLIC;
        REVOKE CREATE ON SCHEMA public FROM PUBLIC; GRANT CREATE ON SCHEMA public TO {roles.owner};
        GRANT CREATE ON DATABASE {sql.info.dbname} TO {roles.owner}; SET ROLE {roles.owner}""")
    make_table(sql)
    sql.execute(f"GRANT SELECT ON t TO {roles.reader}")


@pytest.fixture(scope="module")
def template(server_dsn, release, roles):
    with database(server_dsn) as dsn:
        with opened(dsn) as sql:
            prepare(sql, roles)
            release(acting(dsn, roles.owner), {"m": M})
            plant(sql, 2000)
        yield dsn


@pytest.fixture(scope="module")
def fresh(server_dsn, roles):
    """What this release makes of the same."""
    with database(server_dsn) as dsn:
        with opened(dsn) as sql:
            prepare(sql, roles)
            make_model(sql)
        yield SimpleNamespace(dsn=dsn, definitions=definitions(dsn))


@pytest.fixture
def old(server_dsn, template, roles):
    """A database of format 1, with the model m and a pending write."""
    with database(server_dsn, template) as dsn, opened(dsn) as sql:
        sql.execute(f"GRANT CREATE ON DATABASE {sql.info.dbname} TO {roles.owner}")  # A copy lacks such grants.
        yield SimpleNamespace(dsn=dsn, sql=sql)


@pytest.fixture
def new(server_dsn, fresh):
    with database(server_dsn, fresh.dsn) as dsn, opened(dsn) as sql:
        yield SimpleNamespace(dsn=dsn, sql=sql)


def assert_works(sql):
    check(sql, knn_pg.connect(sql).model("m"), "cells")


def by_psql(*options):
    def apply(dsn):
        psql(dsn, knn_pg_command("upgrade", "--print"), *options)
        with opened(dsn) as sql:
            assert searched(sql) == expected(sql)
            assert sql.execute("SELECT knn.maintain()").fetchone()[0]

    return apply


def twice(dsn):
    upgrade(dsn)
    upgrade(dsn)


def two_at_once(dsn):
    with ThreadPoolExecutor() as pool:
        list(pool.map(upgrade, [dsn, dsn]))


def unasked(dsn):
    with knn_pg.connect(dsn) as db:
        assert db.models() == ["m"]


WAYS = {
    "python": upgrade,
    "shell": lambda dsn: knn_pg_command("upgrade", "--dsn", dsn),
    "psql": by_psql(),
    "psql in one transaction": by_psql("--single-transaction"),
    "twice": twice,
    "two at once": two_at_once,
    "unasked": unasked,
}


@pytest.mark.parametrize("way", WAYS)
def test_an_upgrade_by_the_owner_equals_a_fresh_install(old, fresh, roles, way):
    WAYS[way](acting(old.dsn, roles.owner))
    assert_same_definitions(definitions(old.dsn), fresh.definitions)
    old.sql.execute(f"SET ROLE {roles.reader}")
    assert_works(old.sql)


def test_an_upgrade_by_an_administrator_leaves_everything_with_its_owner(old, fresh):
    upgrade(old.dsn)
    assert_same_definitions(definitions(old.dsn), fresh.definitions)


def test_an_embedded_servers_folder_comes_through(release, monkeypatch):
    with throwaway_server() as server:
        monkeypatch.setenv("KNN_PG_HOME", str(server.home))
        release("", {})
        with opened(server.dsn) as sql:
            make_table(sql)
            release("", {"m": M})
            plant(sql, 2000)
        server.stop()
        with knn_pg.embedded() as db, opened(server.dsn) as sql:
            check(sql, db.model("m"), "cells")


def test_a_role_that_may_not_upgrade_is_told_the_command_and_the_role(old, roles):
    with knn_pg.connect(acting(old.dsn, roles.reader)) as db:
        with pytest.raises(ServerError, match=f"knn-pg upgrade.*{roles.owner}"):
            db.model("m")
        with pytest.raises(PermissionDenied, match=roles.owner):
            db.upgrade()
    assert format_of(old.sql) == 1


def test_an_upgrade_takes_the_rights_of_every_models_owner_but_no_superuser(old, release, roles):
    old.sql.execute(f"CREATE TABLE other (LIKE t INCLUDING ALL); ALTER TABLE other OWNER TO {roles.guest}")
    insert(old.sql, 1, 100, "other")
    release(acting(old.dsn, roles.guest), {"other": M | {"table": "other"}})
    with pytest.raises(PermissionDenied, match=f'"other" belongs to role {roles.guest}'):
        upgrade(acting(old.dsn, roles.owner))
    old.sql.execute(f"GRANT {roles.guest} TO {roles.owner}")
    try:
        upgrade(acting(old.dsn, roles.owner))
    finally:
        old.sql.execute(f"REVOKE {roles.guest} FROM {roles.owner}")
    with opened(acting(old.dsn, roles.guest)) as guest:
        knn_pg.connect(guest).model("other").refresh()
        assert_exact(guest, "other", "SELECT id, a, b FROM other")
    assert_works(old.sql)


@pytest.mark.parametrize("way", ["python", "psql"])
def test_an_upgrade_tells_a_publisher_what_its_subscribers_need(old, way):
    old.sql.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    if way == "psql":
        assert "Publication everything" in psql(old.dsn, "".join(upgrade_statements()))
    else:
        with pytest.warns(UserWarning, match="Publication everything"):
            upgrade(old.dsn)


def test_nothing_is_upgraded_unasked_inside_the_callers_transaction(old, roles):
    with old.sql.transaction():
        with pytest.raises(ServerError, match=f"transaction is open.*knn-pg upgrade.*{roles.owner}"):
            knn_pg.connect(old.sql).model("m")
        assert format_of(old.sql) == 1


def test_an_upgrade_inside_the_callers_transaction_leaves_no_setting_and_rolls_back_with_it(old):
    settings = "SELECT name, setting FROM pg_settings WHERE name !~ '^(hnsw|ivfflat|plpgsql)' ORDER BY 1"
    before = catalog(old.sql), old.sql.execute(settings).fetchall()
    with old.sql.transaction(force_rollback=True):
        knn_pg.connect(old.sql).upgrade()
        assert searched(old.sql) == expected(old.sql)
        assert old.sql.execute(settings).fetchall() == before[1]
    assert catalog(old.sql) == before[0]


@pytest.mark.parametrize("ending", ["pg_cancel_backend", "pg_terminate_backend"])
def test_an_upgrade_that_is_cut_short_leaves_what_was_there(old, ending):
    before = dump(old.dsn, "--schema-only")
    sleeper = f"SELECT {ending}(pid) FROM {SLEEPERS}"
    # Its last step is to attach the triggers, which this holds up.
    old.sql.execute("""
        CREATE FUNCTION stall() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep(60) FROM pg_trigger WHERE tgrelid = 'public.t'::regclass AND tgname ~ '^zzzz'; END $$;
        CREATE EVENT TRIGGER stall ON ddl_command_end EXECUTE FUNCTION stall()""")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(upgrade, old.dsn)
        assert wait_until(lambda: running.done() or old.sql.execute(sleeper).fetchall(), PATIENCE_SECONDS)
        assert isinstance(running.exception(), KnnError)
    old.sql.execute("DROP FUNCTION stall CASCADE")
    assert dump(old.dsn, "--schema-only") == before
    assert searched(old.sql) == expected(old.sql)
    upgrade(old.dsn)
    assert_works(old.sql)


def test_an_upgrade_that_fails_names_the_model_and_leaves_what_was_there(old):
    id = old.sql.execute("SELECT header ->> 'id' FROM knn._headers").fetchone()[0]
    old.sql.execute(f"""UPDATE knn_store.{id}_fit SET details = '{{"space": {{"centre": ["x"]}}}}'""")
    before = dump(old.dsn, "--schema-only")
    with pytest.raises(KnnError, match='Model "m"'):
        upgrade(old.dsn)
    assert dump(old.dsn, "--schema-only") == before


# While the application goes on


def test_searches_and_writes_go_on_during_an_upgrade_and_a_patch(old):
    right, done = expected(old.sql), threading.Event()
    old.sql.execute("CREATE VIEW near AS SELECT key, distance FROM knn.neighbors('m', '[0.5, 0.5]')")

    def search(query, prepare):
        with opened(old.dsn) as sql:
            while not done.is_set():
                assert sql.execute(query, prepare=prepare, binary=True).fetchall() == right[1]

    def search_anew():
        while not done.is_set():
            with opened(old.dsn) as sql:
                assert searched(sql) == right

    def write():
        with opened(old.dsn) as sql:
            for key in range(3000, 10**6):
                sql.execute("INSERT INTO t VALUES (%s, %s, 9, 'c0', 0)", [key, key])
                found = sql.execute("SELECT key FROM knn.neighbors('m', %s, 1)", [json.dumps([key, 9])]).fetchall()
                assert found == [(str(key),)]
                if done.wait(0.005):
                    return

    direct = "SELECT key, distance FROM knn.neighbors('m', '[0.5, 0.5]')"
    with ThreadPoolExecutor(4) as pool:
        tasks = [(write,), (search_anew,), (search, direct, True), (search, "TABLE near", False)]
        running = [pool.submit(*task) for task in tasks]
        try:
            twice(old.dsn)
        finally:
            done.set()
        for each in running:
            each.result()
    assert_works(old.sql)
    maintain(old.sql)
    assert count(old.sql, stored(old.sql, "rows")) == count(old.sql, "t")


@pytest.mark.parametrize("warm", [True, False])
def test_a_statement_that_began_before_the_upgrade_finishes_with_right_answers(old, warm):
    calls = "knn.similar('m', i::text, filter => '{\"tenant\": 1}') s, knn.classify('m', '[0.3, 0.3]', i) c"
    old.sql.execute("""
        CREATE FUNCTION step(i int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
            WHILE i = 2 AND NOT EXISTS (SELECT FROM pg_class WHERE relname = '_recipes') LOOP
                PERFORM pg_sleep(0.01);
            END LOOP;
            IF i = 2 THEN
                PERFORM pg_sleep(0.3) FROM pg_am LIMIT 1;  -- With a new lock, it learns that the catalog has changed.
            END IF;
            RETURN i; END $$""")
    query = f"SELECT s.*, c FROM (SELECT step(i) FROM generate_series({2 - warm}, 3) i OFFSET 0) given (i), {calls}"
    right = old.sql.execute(query.replace("step", "abs")).fetchall()
    with opened(old.dsn) as other, ThreadPoolExecutor() as pool:
        other.execute("SET statement_timeout = '20s'")
        running = pool.submit(lambda: other.execute(query).fetchall())
        assert wait_until(lambda: count(old.sql, SLEEPERS), PATIENCE_SECONDS)
        upgrade(old.dsn)
        assert running.result() == right


def test_an_upgrade_waits_for_an_open_write_without_holding_up_others(old):
    with psycopg.connect(old.dsn) as slow, ThreadPoolExecutor() as pool:
        plant(slow, 2001)
        running = pool.submit(upgrade, old.dsn)
        old.sql.execute("SET lock_timeout = '1s'")
        for key in range(3000, 3015):
            insert(old.sql, key, key)
            time.sleep(0.1)
        assert not running.done()
        slow.commit()
        running.result()
    assert_works(old.sql)


def test_old_triggers_that_a_reader_keeps_in_place_go_with_the_next_upgrade(old, fresh):
    with psycopg.connect(old.dsn) as idle:
        searched(idle)
        with pytest.raises(ServerError, match=r"Every model is upgraded.*knn-pg upgrade again"):
            upgrade(old.dsn)
        insert(old.sql, 3000, 3100)
        assert searched(idle) == expected(idle)
        assert_works(old.sql)
    upgrade(old.dsn)
    assert_same_definitions(definitions(old.dsn), fresh.definitions)


def test_a_snapshot_from_before_the_upgrade_is_told_to_try_again(old):
    with psycopg.connect(old.dsn) as reader, ThreadPoolExecutor() as pool:
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT")
        running = pool.submit(upgrade, old.dsn)
        assert wait_until(lambda: running.done() or format_of(old.sql) > 1, PATIENCE_SECONDS)
        with pytest.raises(psycopg.Error) as raised:
            searched(reader)
        reader.rollback()
        running.result()
        assert raised.value.sqlstate == "KN001"
        assert searched(reader) == expected(reader)


def test_users_views_and_functions_keep_working_and_survive_a_restore(old, dsn):
    old.sql.execute("""
        CREATE VIEW alike AS SELECT * FROM knn.similar('m', '42', k => 3);
        CREATE VIEW alike_two AS SELECT * FROM knn.similar('m', ARRAY['42', '43'], among => '{1, 2, 3}');
        CREATE VIEW near AS SELECT * FROM knn.neighbors('m', '[0.5, 0.5]', exclude => '{2000}');
        CREATE VIEW shares AS SELECT * FROM knn.probabilities('m', '[0.5, 0.5]');
        CREATE VIEW listed AS SELECT * FROM knn.models;
        CREATE FUNCTION bound(q jsonb) RETURNS text RETURN knn.classify('m', q);
        CREATE FUNCTION late(keys text[]) RETURNS SETOF text LANGUAGE plpgsql
            AS $$ BEGIN RETURN QUERY SELECT key FROM knn.similar('m', keys, exclude => keys); END $$""")
    uses = ["alike", "alike_two", "near", "shares", "listed", "bound('[0.2, 0.2]')", "late('{7}')"]

    def answers(sql):
        return [sql.execute(f"SELECT * FROM {each}").fetchall() for each in uses]

    before = answers(old.sql)
    upgrade(old.dsn)
    assert answers(old.sql) == before
    psql(dsn, dump(old.dsn))
    with opened(dsn) as restored:
        assert answers(restored) == before
        assert_works(restored)
        knn_pg.connect(restored).install()
        assert answers(restored) == before


def test_a_dump_of_format_1_upgrades_once_restored(old, dsn, sql):
    old.sql.execute("ALTER TABLE t ALTER a TYPE float8 USING a / 2")
    psql(dsn, dump(old.dsn))
    upgrade(dsn)
    assert_works(sql)


# What a role without grants could plant under format 1


def plant_header(sql, name, header, arguments=""):
    text = header if isinstance(header, str) else json.dumps(header)
    sql.execute(f"""
        CREATE FUNCTION knn_store.{name}({arguments}) RETURNS int LANGUAGE plpgsql AS $body$
-- model {text}
BEGIN RETURN knn_store.trap(); END $body$""")


def test_planted_headers_run_nothing_drop_nothing_and_become_no_models(old, roles):
    sql, real = old.sql, old.sql.execute("SELECT header FROM knn._headers").fetchone()[0]
    victim = real["id"]

    def header(name, id, **recipe):
        return real | {"id": id, "recipe": real["recipe"] | {"name": name} | recipe}

    sql.execute(f"SET ROLE {roles.guest}")
    # A sequence remembers a call that was rolled back.
    sql.execute("""
        CREATE SEQUENCE knn_store.sprung; GRANT ALL ON knn_store.sprung TO PUBLIC;
        CREATE FUNCTION knn_store.trap() RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS $$ BEGIN RETURN nextval('knn_store.sprung'); END $$""")
    plant_header(sql, "pattern", header("pattern", "m.*"))
    plant_header(sql, "borrowed", header("borrowed", victim))
    plant_header(sql, "unused", header("unused", "m000000000001"))
    plant_header(sql, "m", header("m", "m000000000002"), "overload int")
    for nth, text in enumerate(["{not json", '{"recipe": 3}', '{"id": "\\u0000"}', '{"a": ' + "[" * 100_000]):
        plant_header(sql, f"bad{nth}", text)
    plant_header(sql, "unparsed", header("unparsed", "m000000000003", table='"'))
    plant_header(sql, "viewed", header("viewed", "m000000000004"))
    plant_header(sql, "copied", header("copied", "m000000000005"))
    plant_header(sql, "homed", header("homed", "m000000000006", table='"knn_store"."home"'))
    plant_header(sql, "lost", header("lost", "m000000000007", table='"public"."gone"'))
    columns = """id uuid, at timestamptz, space knn._space, details jsonb, class_weights jsonb, sketcher knn._sketcher,
                 basis "Ext s".vector[], graph jsonb"""
    for id in ("m000000000002", "m000000000005", "m000000000006", "m000000000007"):
        sql.execute(f"CREATE TABLE knn_store.{id}_fit ({columns}); INSERT INTO knn_store.{id}_fit DEFAULT VALUES")
    sql.execute(f"""
        CREATE VIEW knn_store.m000000000004_fit AS SELECT * FROM knn_store.m000000000005_fit WHERE knn_store.trap() > 0;
        CREATE TABLE knn_store.home ({COLUMNS});
        CREATE FUNCTION knn_store.m000000000006_knn() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER m000000000006_knn AFTER INSERT ON knn_store.home EXECUTE FUNCTION knn_store.m000000000006_knn();
        CREATE FUNCTION knn_store.{victim}_fold(int) RETURNS int RETURN knn_store.trap();
        CREATE PROCEDURE knn_store.m000000000005_call() BEGIN ATOMIC END;
        CREATE TABLE knn_store.m000000000005_count (n int GENERATED ALWAYS AS IDENTITY);
        CREATE INDEX m00000000000a_bell ON knn_store.m000000000007_fit (id);
        CREATE TYPE knn_store.m00000000000b_bell AS ();
        CREATE TABLE knn_store.m000000000008_bell ();
        COMMENT ON TABLE knn_store.m000000000008_bell IS '{json.dumps(real["recipe"] | {"name": "rung"})}';
        CREATE VIEW knn_store.m000000000008_state AS SELECT knn_store.trap();
        CREATE TABLE knn_store.m000000000009_bell ();
        COMMENT ON TABLE knn_store.m000000000009_bell IS '{"[" * 100_000}';
        RESET ROLE""")
    sql.execute(f"CREATE TABLE knn_store.{victim[:-1]}_kept (); CREATE TABLE knn_store.m000000000005_kept ()")

    upgrade(old.dsn)
    db = knn_pg.connect(sql)
    assert sql.execute("SELECT name FROM knn.models").fetchall() == [("m",)]
    assert sql.execute("SELECT name, problem FROM knn.status").fetchall() == [("m", None)]
    assert_works(sql)
    for name in ("pattern", "unused", "copied", "rung"):
        with pytest.raises(NotFound):
            db.model(name)
        with pytest.raises(psycopg.errors.UndefinedObject):
            sql.execute("SELECT knn.neighbors(%s, '[0, 0]')", [name])
    db.model("m").refresh()
    db.install()
    assert sql.execute("SELECT is_called FROM knn_store.sprung").fetchone() == (False,)
    assert count(sql, f"knn_store.{victim[:-1]}_kept, knn_store.m000000000005_kept") == 0
    assert sql.execute("SELECT has_schema_privilege(%s, 'knn_store', 'CREATE')", [roles.guest]).fetchone() == (False,)
    assert len(triggers(sql)) == 2


def test_a_header_on_a_temporary_table_of_ones_own_is_no_model(old, roles):
    real = old.sql.execute("SELECT header FROM knn._headers").fetchone()[0]
    with opened(acting(old.dsn, roles.guest)) as guest:
        guest.execute(f"""
            CREATE TEMPORARY TABLE own ({COLUMNS});
            CREATE TABLE knn_store.m000000000001_fit (at timestamptz, space knn._space, details jsonb,
                class_weights jsonb, sketcher knn._sketcher, basis "Ext s".vector[], graph jsonb);
            CREATE FUNCTION knn_store.m000000000001_knn() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
            CREATE TRIGGER m000000000001_knn AFTER INSERT ON own EXECUTE FUNCTION knn_store.m000000000001_knn()""")
        home = guest.execute("SELECT pg_my_temp_schema()::regnamespace::text").fetchone()[0]
        recipe = real["recipe"] | {"name": "own", "table": f'"{home}"."own"'}
        plant_header(guest, "own", real | {"id": "m000000000001", "recipe": recipe})
        upgrade(acting(old.dsn, roles.owner))
        assert guest.execute("SELECT name FROM knn.models").fetchall() == [("m",)]
        assert guest.execute("SELECT has_schema_privilege('knn_store', 'CREATE')").fetchone() == (False,)
    assert_works(old.sql)


@pytest.mark.parametrize(
    "trap",
    [
        "CREATE INDEX ON {} ((knn_store.trap() + length(recipe_id)))",
        "CREATE STATISTICS knn_store.counted ON (knn_store.trap() + length(recipe_id)) FROM {}",
    ],
)
def test_an_administrators_upgrade_runs_no_code_that_hangs_on_a_store(old, roles, trap):
    id = old.sql.execute("SELECT header ->> 'id' FROM knn._headers").fetchone()[0]
    old.sql.execute(f"""
        SET ROLE {roles.owner};
        CREATE FUNCTION knn_store.trap() RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS $$ BEGIN ASSERT current_user = '{roles.owner}', 'sprung'; RETURN 1; END $$;
        {trap.format(f"knn_store.{id}_fit")}""")
    with pytest.raises(KnnError, match="not as knn-pg made it"):
        upgrade(old.dsn)


# Installing again


def index_of(sql):
    rows = stored(sql, "rows")
    return sql.execute(f"SELECT pg_relation_filenode('{rows}'), array_agg(xmin::text || ctid) FROM {rows}").fetchone()


def break_everything(sql):
    functions = """
        SELECT format('CREATE OR REPLACE FUNCTION %s.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L',
            pronamespace::regnamespace, proname, pg_get_function_arguments(oid), pg_get_function_result(oid),
            'BEGIN RAISE division_by_zero; END')
        FROM pg_proc WHERE pronamespace::regnamespace::text IN ('knn', 'knn_store') AND prokind = 'f'
          AND proname NOT IN ('format_version', '_revision')"""
    views = """
        SELECT format('CREATE OR REPLACE VIEW %s.%I AS SELECT * FROM (%s) v WHERE false',
            schemaname, viewname, rtrim(definition, ';')) FROM pg_views WHERE schemaname IN ('knn', 'knn_store')"""
    statements = [statement for (statement,) in sql.execute(f"{views} UNION ALL {functions}")]
    sql.execute("; ".join(["SET LOCAL check_function_bodies = off", *statements]))


@pytest.mark.parametrize("way", ["python", "psql"])
def test_installing_again_replaces_all_code_and_leaves_the_index(new, fresh, way):
    before = index_of(new.sql)
    break_everything(new.sql)
    knn_pg.connect(new.sql).install() if way == "python" else psql(new.dsn, knn_pg_command("install", "--print"))
    assert_same_definitions(definitions(new.dsn), fresh.definitions)
    assert index_of(new.sql) == before
    assert_works(new.sql)


def test_the_printed_script_installs_on_a_fresh_database(dsn, sql):
    sql.execute("CREATE EXTENSION vector")
    psql(dsn, knn_pg_command("install", "--print"))
    assert sql.execute("SELECT knn.format_version(), knn._revision()").fetchone() == (
        schema.FORMAT_VERSION,
        schema.REVISION,
    )
    make_table(sql)
    check(sql, make_model(sql), "cells")


def test_older_code_is_patched_on_connecting_and_serves_a_role_that_may_not(new, fresh, roles):
    new.sql.execute("CREATE OR REPLACE FUNCTION knn._revision() RETURNS integer IMMUTABLE RETURN 0")
    with opened(acting(new.dsn, roles.reader)) as reader:
        assert_works(reader)
    break_everything(new.sql)
    assert_works(new.sql)
    assert_same_definitions(definitions(new.dsn), fresh.definitions)


def test_a_call_does_not_wait_to_patch_code_that_is_in_use(new):
    new.sql.execute("CREATE OR REPLACE FUNCTION knn._revision() RETURNS integer IMMUTABLE RETURN 0")
    with psycopg.connect(new.dsn) as idle, ThreadPoolExecutor() as pool:
        searched(idle)
        assert pool.submit(knn_pg.connect(new.sql).models).result(timeout=10) == ["m"]
    assert knn_pg.connect(new.sql).models() == ["m"]
    assert new.sql.execute("SELECT knn._revision()").fetchone() == (schema.REVISION,)


def test_an_older_client_searches_a_newer_server_but_does_not_change_it(new):
    new.sql.execute("CREATE OR REPLACE FUNCTION knn.format_version() RETURNS integer IMMUTABLE RETURN 99")
    assert_works(new.sql)
    db = knn_pg.connect(new.sql)
    for change in (db.install, db.upgrade, db.model("m").refresh):
        with pytest.raises(ServerError, match="Upgrade the knn-pg package"):
            change()


def test_installing_again_repairs_grants_after_a_restore_without_them(fresh, dsn, sql, roles):
    psql(dsn, dump(fresh.dsn, "--no-acl"))
    sql.execute(f"GRANT SELECT ON t TO {roles.reader}")
    with opened(acting(dsn, roles.reader)) as reader:
        with pytest.raises(PermissionDenied, match="knn-pg install"):
            knn_pg.connect(reader).model("m")
        knn_pg.connect(sql).install()
        assert searched(reader) == expected(reader)
        maintain(sql)
        assert_works(reader)


@pytest.mark.parametrize("moved", ["before an upgrade", "after an upgrade"])
def test_models_follow_pgvector_to_a_schema_that_readers_may_not_use(dsn, sql, release, roles, moved):
    sql.execute("CREATE EXTENSION vector")
    points = np.random.default_rng(0).normal(size=(800, 8)).astype(np.float32)
    fill(sql, "t", "id int PRIMARY KEY, v vector(8)", enumerate(points))
    sql.execute(f"GRANT SELECT ON t TO {roles.reader}")
    release(dsn, {"m": on("t", ["v"])})
    if moved == "after an upgrade":
        upgrade(dsn)
    sql.execute("CREATE SCHEMA extensions; ALTER EXTENSION vector SET SCHEMA extensions")
    db = knn_pg.connect(sql)
    db.create_model("later", "t", ["v"])
    sql.execute("INSERT INTO t VALUES (800, '[1, 1, 1, 1, 1, 1, 1, 1]')")
    right = Reference({"v": [*points.tolist(), [1] * 8]}, range(801)).neighbors({"v": [0.9] * 8})
    for change in (lambda: None, db.install, db.model("m").refresh):
        change()
        with knn_pg.connect(acting(dsn, roles.reader)) as reader:
            for name in ("m", "later"):
                assert nearest(reader.model(name), [0.9] * 8) == right
                assert reader.model(name).status().search == "cells"
