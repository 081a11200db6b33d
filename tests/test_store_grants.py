"""Grants that others make on a model's store stay, unless they reveal more than the model's table does."""

import psycopg
import pytest
from servers import connect, empty_database, new_role, run
from upkeep import check, count, insert, maintain, make_model, make_table, stored

import knn_pg

ACLS = """
    SELECT c.oid::regclass::text, privilege_type FROM pg_class c, aclexplode(relacl)
    WHERE relnamespace::regnamespace::text LIKE 'knn%%' AND grantee = %s::regrole ORDER BY 1, 2"""


@pytest.fixture
def role(sql):
    with new_role(sql) as name:
        yield name


def grant_by_default(sql, role, privileges="SELECT"):
    sql.execute(f"ALTER DEFAULT PRIVILEGES GRANT {privileges} ON TABLES TO {role}")
    sql.execute(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON SEQUENCES TO {role}")


def list_changes(sql, model):
    return [
        lambda: maintain(sql),
        model.refresh,
        lambda: sql.execute("SELECT knn.refresh('m')"),
        lambda: insert(sql, 2000, 2100),
        knn_pg.connect(sql).install,
    ]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("grant", ["default privileges", "explicit"])
def test_backup_role_keeps_its_grants(dsn, sql, role, grant, index):
    if grant == "default privileges":
        grant_by_default(sql, role)
    make_table(sql)
    model = make_model(sql, index=index)
    if grant == "explicit":
        for kind in ("TABLES", "SEQUENCES"):
            sql.execute(f"GRANT SELECT ON ALL {kind} IN SCHEMA public, knn, knn_store TO {role}")
    expected = sql.execute(ACLS, [role]).fetchall()
    for change in list_changes(sql, model):
        change()
        assert sql.execute(ACLS, [role]).fetchall() == expected
    assert model.status().problem is None
    dump = run("pg_dump", "--role", role, dsn)
    with empty_database(dsn) as target, connect(target) as copy:
        run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", target, input=dump)
        check(copy, knn_pg.connect(copy).model("m"), "cells" if index else None)


@pytest.mark.parametrize("change", ["ALTER TABLE t RENAME TO u", "DROP TABLE t"])
def test_backup_role_keeps_its_grants_while_the_table_is_missing(dsn, sql, role, change):
    grant_by_default(sql, role)
    make_table(sql)
    make_model(sql)
    expected = sql.execute(ACLS, [role]).fetchall()
    sql.execute(change)
    maintain(sql)
    knn_pg.connect(sql).install()
    assert sql.execute(ACLS, [role]).fetchall() == expected
    run("pg_dump", "--role", role, dsn)


@pytest.mark.parametrize("grantee", ["role", "PUBLIC"])
def test_role_cannot_run_a_trigger_as_the_owner_of_the_store(sql, role, grantee):
    grant_by_default(sql, role if grantee == "role" else grantee, "ALL")
    make_table(sql)
    model, log = make_model(sql), stored(sql, "log")
    assert "were revoked" in model.status().problem
    sql.execute(f"SET ROLE {role}")
    assert count(sql, log) == 0
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"CREATE TRIGGER x AFTER INSERT ON {log} EXECUTE FUNCTION suppress_redundant_updates_trigger()")


@pytest.mark.parametrize("table_grant", ["SELECT (id, a, b)", "INSERT"])
def test_grant_to_role_that_cannot_read_the_table_is_revoked_and_reported(sql, role, table_grant):
    make_table(sql)
    sql.execute(f"GRANT {table_grant} ON t TO {role}")
    grant_by_default(sql, role)
    model = make_model(sql)
    assert role in model.status().problem
    tables = [stored(sql, part) for part in ("rows", "cells", "fit", "state", "log", "history")]
    sql.execute(f"SET ROLE {role}")
    for table in tables:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            count(sql, table)
    sql.execute("RESET ROLE")
    model.refresh()
    assert model.status().problem is None


@pytest.mark.parametrize("maintenance", [maintain, lambda sql: insert(sql, 2000, 2100)], ids=["maintain", "writer"])
@pytest.mark.parametrize("store_grant", ["SELECT", "SELECT (key)"])
def test_store_grant_is_revoked_after_table_grant(sql, role, maintenance, store_grant):
    make_table(sql)
    model, rows = make_model(sql), stored(sql, "rows")
    sql.execute(f"GRANT SELECT ON t TO {role}; GRANT {store_grant} ON {rows} TO {role}")
    maintain(sql)
    assert model.status().problem is None
    sql.execute(f"REVOKE SELECT ON t FROM {role}")
    assert "knn.maintain" in model.status().problem
    maintenance(sql)
    assert f"{role} on" in model.status().problem
    assert sql.execute("SELECT has_column_privilege(%s, %s, 'key', 'SELECT')", [role, rows]).fetchone() == (False,)


@pytest.mark.parametrize(("privileges", "is_reported"), [("SELECT, INSERT, UPDATE, DELETE", False), ("ALL", True)])
def test_role_under_policy_keeps_only_grants_that_row_security_stops(sql, role, privileges, is_reported):
    grant_by_default(sql, role, privileges)
    make_table(sql)
    sql.execute("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (tenant = 0)")
    model = make_model(sql)
    assert (model.status().problem is not None) == is_reported
    rows, merges = stored(sql, "rows"), stored(sql, "merges")
    sql.execute(f"SET ROLE {role}")
    assert count(sql, rows) == 0
    assert sql.execute("SELECT has_table_privilege(%s, 'TRIGGER, REFERENCES')", [rows]).fetchone() == (False,)
    for write in (f"INSERT INTO {merges} VALUES (7, gen_random_uuid())", "UPDATE knn._recipes SET recipe = '{}'"):
        with pytest.raises((psycopg.errors.InsufficientPrivilege, psycopg.errors.ObjectNotInPrerequisiteState)):
            sql.execute(write)


def test_leaking_grant_by_another_grantor_is_revoked(sql, role):
    make_table(sql)
    make_model(sql)
    rows = stored(sql, "rows")
    with new_role(sql) as grantee:
        sql.execute(f"GRANT SELECT ON t, {rows} TO {role} WITH GRANT OPTION")
        sql.execute(f"SET ROLE {role}; GRANT SELECT ON {rows} TO {grantee}; RESET ROLE")
        maintain(sql)
        can_select = "SELECT has_table_privilege(%s, %s, 'SELECT')"
        assert [sql.execute(can_select, [each, rows]).fetchone()[0] for each in (role, grantee)] == [True, False]
