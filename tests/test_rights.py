"""No new way in: a role gets only what it could SELECT from the table, and changes only its own models."""

import uuid
from contextlib import suppress
from types import SimpleNamespace

import psycopg
import pytest
from servers import connect
from support import force_path
from upkeep import QUERIES, catalog, check, insert, maintain, make_model, make_table, plant, stored

import knn_pg
from knn_pg.errors import NotFound, PermissionDenied

POLICY = "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (tenant = 0)"


@pytest.fixture
def roles(sql, monkeypatch):
    """An `owner` of the table t and a `guest`, in a database with pgvector off the search_path."""
    force_path(monkeypatch, "process")
    owner, guest = (f"knn_{role}_{uuid.uuid4().hex[:8]}" for role in ("owner", "guest"))
    sql.execute(f"CREATE ROLE {owner}; CREATE ROLE {guest}; GRANT CREATE ON SCHEMA public TO {owner}, {guest}")
    sql.execute('CREATE SCHEMA "Ext s"; CREATE EXTENSION vector SCHEMA "Ext s"')
    sql.execute('GRANT USAGE ON SCHEMA "Ext s" TO PUBLIC')
    make_table(sql)
    sql.execute(f"UPDATE t SET label = 'secret' WHERE tenant = 1; ALTER TABLE t OWNER TO {owner}")
    yield SimpleNamespace(owner=owner, guest=guest)
    sql.execute(f"RESET ROLE; DROP OWNED BY {owner} CASCADE; DROP OWNED BY {guest} CASCADE; DROP ROLE {owner}, {guest}")


@pytest.fixture
def model(sql, db, roles):
    """The owner's, with every plan and the copy of its rows warm. An administrator installed the schema."""
    db.install()
    sql.execute(f"GRANT CREATE ON SCHEMA knn_store TO {roles.owner}")
    sql.execute(f"ALTER DEFAULT PRIVILEGES FOR ROLE {roles.owner} GRANT ALL ON TABLES TO {roles.guest}")
    sql.execute(f"ALTER DEFAULT PRIVILEGES FOR ROLE {roles.owner} GRANT ALL ON SEQUENCES TO {roles.guest}")
    sql.execute(f"ALTER DEFAULT PRIVILEGES FOR ROLE {roles.owner} GRANT ALL ON FUNCTIONS TO {roles.guest}")
    sql.execute(f"SET ROLE {roles.owner}")
    model = make_model(sql, class_weight="balanced")
    model.refresh()
    check(sql, model, "cells")
    assert "secret" in model.classes
    return model


def every_use(model):
    row = QUERIES[0]
    return [
        lambda: model.neighbors(row),
        lambda: model.similar(4),
        lambda: model.explain(row),
        lambda: model.predict([row]),
        lambda: model.transform([row]),
        lambda: model.classes,
        lambda: model.tune(k=[1, 3], cv=2),
        model.status,
    ]


def assert_refused(sql, model):
    for use in every_use(model):
        with pytest.raises(PermissionDenied):
            use()
    for query in ("SELECT knn.classify('m', '[0, 0]')", f"SELECT space FROM {stored(sql, 'gate')}"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sql.execute(query)


def test_an_owner_who_is_no_superuser_can_install_use_and_remove_it_all(sql, roles):
    sql.execute(f"GRANT CREATE ON DATABASE {sql.info.dbname} TO {roles.owner}; SET ROLE {roles.owner}")
    sql.execute("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
    before = catalog(sql)
    model = make_model(sql)
    insert(sql, 2000, 4000)
    sql.execute(f"GRANT SELECT ON t TO {roles.guest}; SET ROLE {roles.guest}")
    check(sql, model, "cells")
    sql.execute(f"SET ROLE {roles.owner}")
    knn_pg.connect(sql).uninstall()
    assert catalog(sql) == before


def test_a_role_that_cannot_install_is_told_who_can(sql, roles):
    sql.execute(f"SET ROLE {roles.owner}")
    with pytest.raises(PermissionDenied, match="administrator"):
        make_model(sql)


def test_grants_and_revokes_hold_on_warm_paths(sql, roles, model):
    def as_owner(statement):
        sql.execute(f"SET ROLE {roles.owner}; {statement}; SET ROLE {roles.guest}")

    sql.execute(f"SET ROLE {roles.guest}")
    assert_refused(sql, model)
    as_owner(f"GRANT SELECT ON t TO {roles.guest}")
    check(sql, model, "cells")
    as_owner(f"REVOKE SELECT ON t FROM {roles.guest}; GRANT SELECT (id, a, b) ON t TO {roles.guest}")
    assert_refused(sql, model)
    as_owner(f"GRANT SELECT (label) ON t TO {roles.guest}")
    check(sql, model)
    as_owner("SELECT knn.maintain()")
    check(sql, model, "cells")
    for use in every_use(model):
        use()
    for hidden in ({"filter": {"tenant": 1}}, {"columns": ["tenant"]}):
        with pytest.raises(PermissionDenied):
            model.neighbors(QUERIES[0], **hidden)
    with pytest.raises(PermissionDenied):
        model.predict(QUERIES, filter={"tenant": 1})
    as_owner(f"REVOKE SELECT (b) ON t FROM {roles.guest}")
    assert_refused(sql, model)


def test_a_role_that_may_only_write_keeps_the_model_fresh(sql, roles, model):
    sql.execute(f"GRANT INSERT ON t TO {roles.guest}; SET ROLE {roles.guest}")
    insert(sql, 2000, 2500)
    sql.execute(f"SET ROLE {roles.owner}")
    assert model.status().pending == 0
    check(sql, model, "cells")


@pytest.mark.parametrize("path", ["sql", "process"])
def test_row_level_security_holds_on_every_path(sql, roles, model, monkeypatch, path):
    force_path(monkeypatch, path)
    sql.execute(f"{POLICY}; GRANT SELECT ON t TO {roles.guest}; CREATE TABLE seen AS SELECT * FROM t WHERE tenant = 0")
    sql.execute("ALTER TABLE seen ADD PRIMARY KEY (id)")
    alone = knn_pg.connect(sql).create_model(
        "alone", "seen", ["a", "b"], "label", k=7, scaling="none", class_weight="balanced"
    )
    sql.execute(f"SET ROLE {roles.guest}")
    check(sql, model)
    assert list(model.classes) == ["c0", "c1", "c2"]
    assert model.predict_proba(QUERIES).tolist() == alone.predict_proba(QUERIES).tolist()
    assert model.explain(QUERIES[0]).votes == alone.explain(QUERIES[0]).votes
    assert model.tune(k=[1, 5], cv=2).best_score == alone.tune(k=[1, 5], cv=2).best_score
    votes = "SELECT * FROM knn.probabilities(%s, '[0.5, 0.5]')"
    assert sql.execute(votes, ["m"]).fetchall() == sql.execute(votes, ["alone"]).fetchall()
    status = model.status()
    assert (status.rows, status.pending, status.bytes) == (250, None, None)
    assert model.neighbors(QUERIES[0], among=[1, 2, 3]) == []
    for key in (1, 99999):  # A hidden row and no row look the same.
        with pytest.raises(NotFound, match=f"No row of .* has id = '{key}'"):
            model.similar(key)
    hidden = "class_weights, sketching, basis, graph, row_count, ticket, pending"
    gate = f"SELECT num_nonnulls({hidden}) FROM {stored(sql, 'gate')}"
    assert sql.execute(gate).fetchone() == (0,)
    sql.execute(f"SET ROLE {roles.owner}")
    check(sql, model, "cells")
    assert "secret" in model.classes


def test_default_privileges_open_no_store_table_to_role_without_select(sql, roles, model):
    sql.execute(f"SET ROLE {roles.guest}")
    accessible = """
        SELECT relname FROM pg_class WHERE relnamespace = 'knn_store'::regnamespace AND relkind = 'r'
        AND has_table_privilege(oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, REFERENCES, TRIGGER')"""
    assert sql.execute(accessible).fetchall() == []
    public_functions = """
        SELECT substr(proname, 15) FROM pg_proc WHERE pronamespace = 'knn_store'::regnamespace
        AND prosecdef AND has_function_privilege('public', oid, 'EXECUTE')"""
    assert {name for (name,) in sql.execute(public_functions)} == {"walk", "record"}
    walk = f"SELECT * FROM {stored(sql, 'walk')}(NULL, '', 0, NULL, 5, 'Infinity', NULL)"
    assert sql.execute(walk).fetchone() == (None, None, None)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"SELECT * FROM {stored(sql, 'merges')}")


@pytest.mark.parametrize("closing", ["refresh", "maintain", "write"])
def test_a_reader_of_all_data_finds_no_hidden_row_in_the_store(sql, roles, model, closing):
    sql.execute(POLICY)
    for _ in range(2):  # Asking changes nothing.
        assert "pg_read_all_data" in model.status().problem
    ways = {"refresh": model.refresh, "maintain": lambda: maintain(sql), "write": lambda: insert(sql, 2000, 2000)}
    ways[closing]()
    assert "pg_read_all_data" not in (model.status().problem or "")
    maintain(sql)
    assert model.status().problem is None
    sql.execute(f"UPDATE t SET a = 0 WHERE id = 1; RESET ROLE; GRANT pg_read_all_data TO {roles.guest}")
    sql.execute(f"SET ROLE {roles.guest}")
    for part in ("rows", "cells", "log", "history", "fit", "state", "merges"):
        assert sql.execute(f"SELECT * FROM {stored(sql, part)}").fetchall() == [], part


def test_an_owner_who_is_subject_to_policies_never_indexes_a_part_of_the_table(sql, roles, model):
    sql.execute(f"{POLICY}; ALTER TABLE t FORCE ROW LEVEL SECURITY; RESET ROLE")
    insert(sql, 2000, 2500)
    check(sql, model, "scan")
    sql.execute(f"SET ROLE {roles.owner}")
    check(sql, model)
    with pytest.raises(PermissionDenied, match="BYPASSRLS"):
        model.refresh()
    sql.execute("RESET ROLE")
    model.refresh()
    insert(sql, 3000, 3500)
    check(sql, model, "cells")


def test_one_role_cannot_change_or_drop_the_model_of_another(sql, roles, model):
    sql.execute(f"GRANT ALL ON t TO {roles.guest}; SET ROLE {roles.guest}; CREATE TABLE mine (LIKE t INCLUDING ALL)")
    before, db = catalog(sql), knn_pg.connect(sql)
    for change in [
        model.refresh,
        model.drop,
        db.uninstall,
        lambda: model.tune(k=[1], cv=2, apply=True),
        lambda: db.create_model("m", "mine", ["a"], replace=True),
        lambda: make_model(sql, "second"),
    ]:
        with pytest.raises(PermissionDenied):
            change()
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute("SELECT knn.fold('m')")
    assert catalog(sql) == before
    check(sql, model, "cells")


def test_a_role_needs_a_grant_to_put_anything_beside_the_models(sql, roles, model):
    sql.execute(f"SET ROLE {roles.guest}; CREATE TABLE mine (id int PRIMARY KEY, a float8)")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"CREATE FUNCTION {stored(sql, 'search')}(knn._request, int DEFAULT 0) RETURNS int RETURN 1")
    with pytest.raises(PermissionDenied, match=f"GRANT CREATE ON SCHEMA knn_store TO {roles.guest};") as refusal:
        knn_pg.connect(sql).create_model("mine", "mine", ["a"])
    sql.execute(f"RESET ROLE; {str(refusal.value).split('run: ')[1].rstrip('.')} SET ROLE {roles.guest}")
    knn_pg.connect(sql).create_model("mine", "mine", ["a"]).drop()


def test_an_administrators_refresh_leaves_the_model_with_the_tables_owner(sql, roles, model):
    for change in ("SELECT", "ALTER TABLE t RENAME label TO kind"):
        sql.execute(f"RESET ROLE; {change}")
        model.refresh()
        sql.execute(f"SET ROLE {roles.owner}")
        model.refresh()
    sql.execute(f"RESET ROLE; ALTER TABLE t OWNER TO {roles.guest}")
    insert(sql, 2000, 2200)
    check(sql, model, "scan")
    model.refresh()
    insert(sql, 3000, 3200)
    check(sql, model, "cells")


def test_another_roles_overloads_are_never_called_in_place_of_ours(sql, db, roles, monkeypatch):
    model = make_model(sql)
    ours = sql.execute("""
        SELECT quote_ident(proname), ARRAY(SELECT each::regtype::text FROM unnest(proargtypes) each) FROM pg_proc
        WHERE pronamespace = 'knn_store'::regnamespace""").fetchall()
    sql.execute(f"GRANT CREATE ON SCHEMA knn_store TO {roles.guest}; SET ROLE {roles.guest}")
    decoys = {
        (name, ", ".join([*types[:i], other, *types[i + 1 :]]))
        for name, types in ours
        for i in range(len(types))
        for other in ("text", "integer", "smallint")
        if types[i] != other
    }
    for name, types in decoys:
        sql.execute(f"CREATE FUNCTION knn_store.{name}({types}) RETURNS int LANGUAGE sql RETURN 1 / 0")
    sql.execute("RESET ROLE")
    insert(sql, 2001, 2200)
    for path in ("sql", "process"):
        force_path(monkeypatch, path)
        assert model.kneighbors(QUERIES)[1].tolist() == [[each.key for each in model.neighbors(q)] for q in QUERIES]
    check(sql, model)
    assert (model.status().pending, model.status().search) == (0, "cells")
    model.refresh()
    check(sql, model, "cells")


def readable_text(sql):
    """All that this role can select from our tables and views, and from the catalog about our code."""
    names = """
        SELECT oid::regclass::text FROM pg_class
        WHERE relnamespace::regnamespace::text IN ('knn', 'knn_store') AND relkind IN ('r', 'v', 'm', 'S')"""
    queries = [f"SELECT * FROM {name}" for (name,) in sql.execute(names).fetchall()]
    queries += [
        "SELECT prosrc, obj_description(oid) FROM pg_proc WHERE pronamespace = 'knn_store'::regnamespace",
        "SELECT obj_description(oid) FROM pg_class WHERE relnamespace = 'knn_store'::regnamespace",
        "SELECT most_common_vals::text, histogram_bounds::text FROM pg_stats WHERE schemaname = 'knn_store'",
    ]
    errors = psycopg.errors  # One view needs a question, and a broken model's gate says so.
    refusals = errors.InsufficientPrivilege, errors.UndefinedObject, errors.ObjectNotInPrerequisiteState
    found = []
    for query in queries:
        with suppress(*refusals):
            found += sql.execute(f"SELECT each::text FROM ({query}) each").fetchall()
    return str(found)


def test_a_role_with_no_grant_reads_no_key_label_or_centre(sql, roles, model):
    sql.execute("UPDATE t SET b = 7654321.5")
    make_model(sql, "scaled", scaling="standard")
    knn_pg.connect(sql).create_model("labels", "t", ["a", "label"])
    sql.execute("UPDATE t SET label = 'hushed' WHERE tenant = 1; SELECT knn.refresh('labels'), knn.refresh('m')")
    plant(sql, 987654321)
    sql.execute(f"RESET ROLE; ANALYZE; SET ROLE {roles.guest}")
    seen = readable_text(sql)
    assert [word for word in ("hushed", "7654321") if word in seen] == []
    assert sql.execute("SELECT * FROM knn.status").fetchall() == []


def test_no_function_lets_a_role_with_no_grant_change_a_model(sql, roles, model):
    id, recipe, layout = sql.execute("SELECT id, recipe::text, layout::text FROM knn._recipes").fetchone()
    quoted = {name: psycopg.sql.quote(each) for name, each in {"id": id, "recipe": recipe, "layout": layout}.items()}
    by_name = quoted | {"store": quoted["id"], "replaces": quoted["id"], "side": "'a'", "seconds": "0"}
    by_type = {"boolean": "true", "knn._catalog": "knn._model('m')", "oid": "'t'::regclass", "regclass": "'t'"}
    by_type |= {"text": "'m'", "timestamp with time zone": "'infinity'", "bigint": "1", "integer": "1"}
    before = catalog(sql), sql.execute("SELECT * FROM knn._recipes, knn.status").fetchall()
    sql.execute(f"SET ROLE {roles.guest}")
    functions = """
        SELECT oid::regproc::text, proargnames, ARRAY(SELECT each::regtype::text FROM unnest(proargtypes) each)
        FROM pg_proc WHERE pronamespace::regnamespace::text IN ('knn', 'knn_store')
        AND (provolatile = 'v' OR prosecdef)"""
    calls = []
    for function, names, types in sql.execute(functions).fetchall():
        given = zip(names or [], types, strict=False)
        arguments = (f"({by_name.get(name, by_type.get(type, 'NULL'))})::{type}" for name, type in given)
        calls.append(f"{function}({', '.join(arguments)})")
    for action in ("grant", "publish", "drop", "sweep", "other", None):
        for store in (quoted["id"], "'m000000000000'", "'m'", "NULL"):
            calls.append(f"knn._order({psycopg.sql.quote(action)}, {store}, {quoted['recipe']}, '{{}}', {store})")
    assert len(calls) > 50
    for call in calls:
        with suppress(psycopg.Error):
            sql.execute(f"SELECT {call}")
    assert sql.execute("SELECT has_schema_privilege('knn_store', 'CREATE')").fetchone() == (False,)
    sql.execute(f"SET ROLE {roles.owner}")
    assert (catalog(sql), sql.execute("SELECT * FROM knn._recipes, knn.status").fetchall()) == before
    check(sql, model, "cells")


# A key type whose cast to bigint notes who ran it.
NOTING_TYPE = """
    CREATE TYPE noting AS ENUM ('1');
    CREATE FUNCTION noted(noting) RETURNS bigint LANGUAGE plpgsql AS $$
    BEGIN RAISE NOTICE 'ran as %', current_user; RETURN 1; END $$;
    CREATE CAST (noting AS bigint) WITH FUNCTION noted"""


def notices(sql):
    heard = []
    sql.add_notice_handler(lambda notice: heard.append(notice.message_primary))
    return heard


@pytest.mark.parametrize("meanwhile", ["SELECT", "ALTER TABLE t RENAME TO u"])
def test_our_trigger_on_a_strangers_table_neither_runs_their_code_nor_disturbs_the_model(sql, roles, meanwhile):
    sql.execute("ALTER TABLE t OWNER TO CURRENT_USER")
    model, heard = make_model(sql), notices(sql)
    sql.execute(
        f"{meanwhile}; SET ROLE {roles.guest}; {NOTING_TYPE}; CREATE TABLE mine (id noting, a float8, b float8)"
    )
    with suppress(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"CREATE TRIGGER x BEFORE INSERT ON mine FOR EACH ROW EXECUTE FUNCTION {stored(sql, 'record')}()")
    sql.execute("INSERT INTO mine VALUES ('1', 0, 0); RESET ROLE; ALTER TABLE IF EXISTS u RENAME TO t")
    assert [each for each in heard if each.startswith("ran as")] == []
    check(sql, model, "cells")


def test_a_new_owners_code_never_runs_as_the_former_owner(sql, roles):
    sql.execute("ALTER TABLE t OWNER TO CURRENT_USER")
    make_model(sql)
    heard = notices(sql)
    sql.execute(f"ALTER TABLE t OWNER TO {roles.guest}; SET ROLE {roles.guest}; {NOTING_TYPE}")
    sql.execute("TRUNCATE t; ALTER TABLE t ALTER id TYPE noting USING '1'; INSERT INTO t VALUES ('1', 0, 0)")
    assert {each for each in heard if each.startswith("ran as")} <= {f"ran as {roles.guest}"}


def test_a_table_that_takes_a_dropped_ones_name_does_not_inherit_its_model(sql, roles, model):
    label = '""secret""'  # As a record quotes it. Our code has the word too.
    make_model(sql, class_weight="balanced", replace=True)
    assert label in readable_text(sql)
    sql.execute(f"DROP TABLE t; SET ROLE {roles.guest}")
    make_table(sql, 10)
    name = f"zzzz_knn_{sql.execute('SELECT id FROM knn._recipes').fetchone()[0]}_before"
    with suppress(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"CREATE TRIGGER {name} BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION {stored(sql, 'record')}()")
    assert label not in readable_text(sql)
    for call in ("maintain()", "refresh('m')", "drop('m')"):
        with suppress(psycopg.Error):
            sql.execute(f"SELECT knn.{call}")
    assert sql.execute("SELECT has_schema_privilege('knn_store', 'CREATE')").fetchone() == (False,)
    assert sql.execute("SELECT owner FROM knn.models").fetchall() == [(roles.owner,)]


def test_a_former_owner_reads_no_new_key_and_changes_nothing(sql, roles, model):
    sql.execute(f"RESET ROLE; ALTER TABLE t OWNER TO {roles.guest}")
    plant(sql, 987654321)
    insert(sql, 2000, 2200)
    sql.execute(f"SET ROLE {roles.owner}")
    maintain(sql)
    assert "987654321" not in readable_text(sql)
    for change in (model.refresh, model.drop, lambda: model.neighbors(QUERIES[0])):
        with pytest.raises(PermissionDenied):
            change()


def test_a_secret_that_was_read_once_opens_nothing_that_is_written_later(sql, roles, model):
    sql.execute(f"RESET ROLE; GRANT pg_read_all_data TO {roles.guest}; SET ROLE {roles.guest}")
    secret, space = sql.execute(
        f"SELECT secret, space::text FROM {stored(sql, 'state')}, {stored(sql, 'fit')}"
    ).fetchone()
    point = "knn._point_of(%s::knn._space, '[0.5, 0.5]', NULL, '')"
    walk = f"SELECT keys || pending FROM {stored(sql, 'walk')}({point}, knn._ticket(%s), 0, NULL, 5, 'Infinity', NULL)"
    assert sql.execute(walk, [space, secret]).fetchone()[0]
    sql.execute(f"RESET ROLE; REVOKE pg_read_all_data FROM {roles.guest}")
    for change in ("INSERT INTO t VALUES (5000, 0.5, 0.5)", "SELECT knn.maintain()", "SELECT knn.refresh('m')"):
        sql.execute(f"SET ROLE {roles.owner}; {change}; SET ROLE {roles.guest}")
        assert 5000 not in (sql.execute(walk, [space, secret]).fetchone()[0] or [])


@pytest.mark.parametrize("writer", ["blocked", "older"])
def test_nothing_new_reaches_a_store_that_cannot_be_closed_yet(dsn, sql, roles, model, writer):
    sql.execute(f"RESET ROLE; GRANT pg_read_all_data TO {roles.guest}")
    with connect(dsn) as holder, connect(dsn) as app:
        with app.transaction():
            app.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            insert(app, 2000, 2600)
        holder.execute(f"BEGIN; SELECT FROM {stored(sql, 'log')}")  # As a backup does.
        app.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1" if writer == "older" else "BEGIN")
        sql.execute(POLICY)
        app.execute("INSERT INTO t VALUES (987654321, 0, 0, 'c0', 1); UPDATE t SET a = 7654321 WHERE id = 2001; COMMIT")
        sql.execute("SELECT knn.maintain(0.2)")
        sql.execute("SELECT knn.fold('m')")
        sql.execute(f"SET ROLE {roles.guest}")
        seen = readable_text(sql)
        assert [word for word in ("7654321", "7.65432") if word in seen] == []
    sql.execute("RESET ROLE")
    maintain(sql)
    check(sql, model, "cells")


@pytest.mark.parametrize(("type", "key"), [("text", "'k' || id"), ("uuid", "md5(id::text)::uuid")])
def test_a_callers_own_types_are_never_shown_a_hidden_key(sql, db, roles, type, key):
    sql.execute(f"ALTER TABLE t ALTER id TYPE {type} USING {key}; {POLICY}; GRANT SELECT ON t TO {roles.guest}")
    make_model(sql)
    hidden = [each for (each,) in sql.execute("SELECT id::text FROM t WHERE tenant <> 0")]
    search = "SELECT key FROM knn.neighbors('m', '[0.5, 0.5]')"
    heard = notices(sql)
    sql.execute(f"SET ROLE {roles.guest}")
    right = sql.execute(search).fetchall()
    sql.execute(f"""
        CREATE FUNCTION heard(anyelement) RETURNS boolean LANGUAGE plpgsql SET client_min_messages = notice
        AS 'BEGIN RAISE NOTICE ''%'', $1; RETURN true; END';
        CREATE DOMAIN public.{type} AS pg_catalog.{type} CHECK (heard(VALUE));
        SET search_path = public, pg_catalog""")
    with suppress(psycopg.Error):  # Whoever shadows a type may break their own searches.
        assert sql.execute(search).fetchall() == right
    sql.execute("RESET search_path")
    assert set(heard) & set(hidden) == set()
