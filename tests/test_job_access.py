"""A role reads nothing from a job's output that it could not read from the job's sources."""

import psycopg
import pytest
import sqlalchemy as sa
from servers import new_role

import knn_pg
from knn_pg.errors import PermissionDenied

pytestmark = pytest.mark.installed

JOBS = {
    "predict": {"table": "t"},
    "neighbors": {"k": 1},
    "duplicates": {"radius": 100},
    "outliers": {},
    "impute": {},
}
ROW_COUNT = 20
ADD_POLICY = "ALTER TABLE {0} ENABLE ROW LEVEL SECURITY; CREATE POLICY even_rows ON {0} USING (id % 2 = 0)"
LOOKUP_FILTER = {"$or": [{"id": {"in": {"table": "other", "column": "id", "filter": {"y": {"gte": 0}}}}}]}


@pytest.fixture
def reader(sql):
    with new_role(sql) as role:
        yield role


@pytest.fixture
def model(db, sql, reader):
    """`reader` may read both tables and, through default privileges, each later one."""
    sql.execute(f"""
        CREATE TABLE t (id int PRIMARY KEY, x float8, y float8, secret text);
        INSERT INTO t SELECT i, i * i, i, 's' FROM generate_series(1, {ROW_COUNT}) i;
        CREATE TABLE other AS TABLE t; GRANT SELECT ON t, other TO {reader};
        ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO {reader}""")
    return db.create_model("m", "t", ["x"], "y", task="regression", scaling="none")


def count_visible_rows(sql, role, table="out"):
    sql.execute(f"SET ROLE {role}")
    try:
        return sql.execute(f"SELECT count(key) FROM {table}").fetchone()[0]
    except psycopg.errors.InsufficientPrivilege:
        return 0
    finally:
        sql.execute("RESET ROLE")


def fetch_table_state(sql):
    catalog = sql.execute("SELECT oid, relacl::text, relrowsecurity FROM pg_class WHERE oid = 'out'::regclass")
    return catalog.fetchall(), sql.execute("SELECT xmin::text, * FROM out").fetchall()


def test_no_job_discloses_rows_that_a_policy_hides(model, sql, reader):
    sql.execute(ADD_POLICY.format("t"))
    sql.execute("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC")
    with new_role(sql) as backup:
        sql.execute(f"ALTER ROLE {backup} BYPASSRLS; GRANT pg_read_all_data TO {backup}")
        for job, options in JOBS.items():
            for replace in (False, True):
                assert getattr(model, f"{job}_table")(into=job, replace=replace, **options).rows == ROW_COUNT
                counts = [count_visible_rows(sql, role, job) for role in (reader, "pg_read_all_data", backup)]
                assert counts == [0, 0, ROW_COUNT]


@pytest.mark.parametrize(
    "setup",
    [
        "SELECT",
        "REVOKE ALL ON t FROM {reader}; GRANT SELECT (id, x, y) ON t TO {reader}",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY all_rows ON t USING (true)",
    ],
)
def test_default_privileges_apply_if_the_role_can_read_the_sources(model, sql, reader, setup):
    sql.execute(setup.format(reader=reader))
    for replace in (False, True):
        model.outliers_table("out", replace=replace, filter=LOOKUP_FILTER)
        assert count_visible_rows(sql, reader) == count_visible_rows(sql, "pg_read_all_data") == ROW_COUNT


CREATE_VIEWS = "CREATE VIEW inner_view AS TABLE other; CREATE VIEW v AS TABLE inner_view"
CREATE_FUNCTION_VIEW = """
    CREATE FUNCTION list_rows() RETURNS SETOF other LANGUAGE sql STABLE AS 'TABLE other';
    CREATE VIEW v AS SELECT * FROM list_rows()"""
PARTITION_OTHER = """
    DROP TABLE other; CREATE TABLE other (LIKE t) PARTITION BY RANGE (id);
    CREATE TABLE part PARTITION OF other DEFAULT; INSERT INTO other TABLE t"""
SELECT_KEYS = sa.select(sa.column("id")).select_from(sa.table("other")).where(sa.column("y") > 0)
CREATE_KEY_FUNCTION = """
    CREATE FUNCTION "List é"() RETURNS SETOF int LANGUAGE plpgsql AS 'BEGIN RETURN QUERY SELECT id FROM other; END'"""
SELECT_FUNCTION = sa.select(sa.literal_column('"List é"()'))
SOURCES = {
    "model table": ("SELECT", "t", {}),
    "queried table": ("SELECT", "other", {"table": "other", "key": "id"}),
    "filter table": ("SELECT", "other", {"filter": LOOKUP_FILTER}),
    "select of keys": (PARTITION_OTHER, "other", {"among": SELECT_KEYS}),
    "function in a select": (CREATE_KEY_FUNCTION, "other", {"among": SELECT_FUNCTION}),
    "table beneath views": (CREATE_VIEWS, "other", {"table": "v", "key": "id"}),
    "table behind a function": (CREATE_FUNCTION_VIEW, "other", {"table": "v", "key": "id"}),
}
RESTRICTIONS = {
    "policy": ADD_POLICY,
    "no grant": "REVOKE ALL ON {0} FROM {1}",
    "column grant": "REVOKE ALL ON {0} FROM {1}; GRANT SELECT (id, secret) ON {0} TO {1}",
}


@pytest.mark.parametrize("restriction", RESTRICTIONS)
@pytest.mark.parametrize("source", SOURCES)
def test_restricted_source_protects_new_output_and_stops_refill(model, sql, reader, source, restriction):
    setup, table, options = SOURCES[source]
    sql.execute(setup)
    model.neighbors_table("out", k=1, **options)
    assert count_visible_rows(sql, reader) == ROW_COUNT
    state = fetch_table_state(sql)
    sql.execute(RESTRICTIONS[restriction].format(table, reader))
    with pytest.raises(PermissionDenied, match=rf"role {reader} .* {table}\. Run "):
        model.neighbors_table("out", k=1, replace=True, **options)
    assert fetch_table_state(sql) == state
    assert model.neighbors_table("fresh", k=1, **options).rows == ROW_COUNT
    assert count_visible_rows(sql, reader, "fresh") == 0


@pytest.mark.parametrize("options", [{"filter": {"$not": {"SECRET": "a"}}}, {"table": "t", "key": "secret"}])
def test_filter_and_key_columns_are_sources(model, sql, reader, options):
    sql.execute(f"REVOKE ALL ON t FROM {reader}; GRANT SELECT (id, x, y) ON t TO {reader}")
    model.neighbors_table("out", k=1, **options)
    assert count_visible_rows(sql, reader) == 0


def test_foreign_table_with_a_user_mapping_protects_the_output(model, sql, reader):
    host, port = sql.execute("""
        SELECT split_part(current_setting('unix_socket_directories'), ',', 1), current_setting('port')""").fetchone()
    server = f"host '{host.strip('"')}', port '{port}', dbname '{sql.info.dbname}'"
    sql.execute(f"""
        CREATE EXTENSION postgres_fdw; CREATE SERVER remote FOREIGN DATA WRAPPER postgres_fdw OPTIONS ({server});
        CREATE USER MAPPING FOR CURRENT_USER SERVER remote OPTIONS (user '{sql.info.user}');
        CREATE FOREIGN TABLE remote_rows (id int, x float8) SERVER remote OPTIONS (table_name 'other')""")
    assert model.predict_table("remote_rows", "out", key="id").rows == ROW_COUNT
    assert count_visible_rows(sql, reader) == count_visible_rows(sql, "pg_read_all_data") == 0


def test_source_in_an_unusable_schema_protects_the_output(model, sql, reader):
    sql.execute("CREATE SCHEMA private; ALTER TABLE other SET SCHEMA private")
    model.predict_table("private.other", "out")
    assert count_visible_rows(sql, reader) == 0


@pytest.mark.parametrize(
    ("exposure", "relation"),
    [
        ("GRANT SELECT ON out TO PUBLIC", "out"),
        ("GRANT SELECT (score) ON out TO {reader}", "out"),
        ("GRANT pg_read_all_data TO {reader}", "out"),
        ("ALTER TABLE out OWNER TO {reader}, ENABLE ROW LEVEL SECURITY", "out"),
        ("CREATE VIEW report AS TABLE out", "report"),
        (
            """DROP TABLE out; CREATE TABLE out (key int, score float8) PARTITION BY RANGE (key);
            CREATE TABLE part PARTITION OF out DEFAULT; ALTER TABLE out ENABLE ROW LEVEL SECURITY""",
            "part",
        ),
    ],
)
def test_refill_stops_for_every_path_to_the_output(model, sql, reader, exposure, relation):
    model.outliers_table("out")
    sql.execute(f"REVOKE ALL ON out FROM {reader}; {ADD_POLICY.format('t')}")
    assert model.outliers_table("out", replace=True).rows == ROW_COUNT
    sql.execute(exposure.format(reader=reader))
    state = fetch_table_state(sql)
    with pytest.raises(PermissionDenied, match=f'can read all of "?{relation}"?, but not every row of t'):
        model.outliers_table("out", replace=True)
    assert fetch_table_state(sql) == state


def test_refill_with_other_columns_is_checked_too(model, sql):
    model.outliers_table("out")
    sql.execute(ADD_POLICY.format("t"))
    with pytest.raises(PermissionDenied, match="ENABLE ROW LEVEL SECURITY"):
        model.neighbors_table("out", replace=True)


def test_owner_shares_the_output_with_a_policy(model, sql, reader):
    sql.execute(ADD_POLICY.format("t"))
    model.outliers_table("out")
    sql.execute("CREATE POLICY own_rows ON out USING (key IN (SELECT id FROM t))")
    model.outliers_table("out", replace=True)
    assert count_visible_rows(sql, reader) == ROW_COUNT // 2


def test_owner_shares_the_output_with_a_grant(model, sql, reader):
    sql.execute(f"REVOKE ALL ON t FROM {reader}")
    model.outliers_table("out")
    with new_role(sql) as analyst:
        sql.execute(f"GRANT SELECT ON out TO {analyst}; GRANT SELECT (key, score) ON out TO {reader}")
        model.outliers_table("out", replace=True)
        assert count_visible_rows(sql, reader) == count_visible_rows(sql, analyst) == ROW_COUNT


def test_tenant_output_is_hidden_from_other_tenants(model, sql, reader):
    with new_role(sql) as tenant:
        sql.execute(f"""
            GRANT SELECT ON t TO {tenant}; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
            CREATE POLICY even_rows ON t TO {tenant} USING (id % 2 = 0);
            ALTER DEFAULT PRIVILEGES FOR ROLE {tenant} GRANT ALL ON TABLES TO {reader}; SET ROLE {tenant}""")
        for replace in (False, True):
            knn_pg.connect(sql).model("m").outliers_table("out", replace=replace)
        assert (count_visible_rows(sql, tenant), count_visible_rows(sql, reader)) == (ROW_COUNT // 2, 0)
        assert sql.execute("SELECT has_table_privilege(%s, 'out', 'TRIGGER')", [reader]).fetchone() == (False,)


@pytest.mark.parametrize("job", JOBS)
def test_refill_inserts_under_the_outputs_policy(model, sql, reader, job):
    getattr(model, f"{job}_table")(into="out", **JOBS[job])
    expected = sql.execute("SELECT * FROM out ORDER BY 1").fetchall()
    sql.execute(f"""
        ALTER TABLE out OWNER TO {reader}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY known_rows ON out USING (key IN (SELECT id FROM t)); SET ROLE {reader}""")
    getattr(knn_pg.connect(sql).model("m"), f"{job}_table")(into="out", replace=True, **JOBS[job])
    sql.execute("RESET ROLE")
    assert sql.execute("SELECT * FROM out ORDER BY 1").fetchall() == expected


def test_columns_of_groups_are_sources_of_predictions_on_the_own_table(db, model, sql, reader):
    sql.execute(f"REVOKE SELECT ON t FROM {reader}; GRANT SELECT (id, x, y) ON t TO {reader}")
    sql.execute("UPDATE t SET secret = id % 5")
    grouped_model = db.create_model("grouped", "t", ["x"], "y", groups="secret")
    grouped_model.predict_table("t", "out")
    grouped_model.predict_table("other", "ungrouped_out")
    assert count_visible_rows(sql, reader) == 0
    assert count_visible_rows(sql, reader, "ungrouped_out") == ROW_COUNT
