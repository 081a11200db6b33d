"""`replace=True` in jobs and loads keeps what is attached to the table, never cascades, and may overlap."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psycopg
import pytest
from servers import catch_up, connect, copy_database, empty_database, new_role, wait_for

import knn_pg
from knn_pg.errors import AlreadyExists, InvalidInput, PermissionDenied, ServerError

pytestmark = pytest.mark.installed

ROW_COUNT = 10
CREATE_SOURCE = f"""
    CREATE TABLE t (id int PRIMARY KEY, x float8);
    INSERT INTO t SELECT i, i * i FROM generate_series(1, {ROW_COUNT}) i"""
ATTACHMENTS = {
    "CREATE INDEX by_score ON out (key, score)": "index by_score",
    "CREATE POLICY positive ON out USING (score > 0)": "policy positive",
    "ALTER TABLE out ADD CONSTRAINT bounded CHECK (key < 1000)": "constraint bounded",
    "ALTER TABLE out ALTER score SET NOT NULL": "NOT NULL on column score",
    "ALTER TABLE out ALTER score SET DEFAULT 1": "default value for column score",
    "ALTER TABLE out SET (fillfactor = 50)": "storage parameter fillfactor=50",
    "COMMENT ON TABLE out IS 'text'": "comment on table",
    "COMMENT ON COLUMN out.key IS 'text'": "comment on column key",
    "GRANT SELECT (key) ON out TO PUBLIC": "grants on column key",
    "CREATE PUBLICATION feed FOR TABLE out": "publication feed",
    "CREATE VIEW report AS SELECT score FROM out": "view report",
    "CREATE TRIGGER audit BEFORE UPDATE ON out FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()": (
        "trigger audit"
    ),
}
DESCRIBE_OUTPUT = """
    SELECT oid, relacl::text, relrowsecurity, obj_description(oid), col_description(oid, 1),
           ARRAY(SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM pg_depend
                 WHERE refobjid = c.oid AND deptype <> 'i' ORDER BY 1),
           ARRAY(SELECT (attacl, attnotnull)::text FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum)
    FROM pg_class c WHERE oid = 'out'::regclass"""


class Writer:
    """Writes the table out (key, score) with a job or with a load."""

    def __init__(self, kind, db, sql):
        self.kind, self.db, self.sql, self.key_offset = kind, db, sql, 0
        sql.execute(CREATE_SOURCE)
        self.model = db.create_model("m", "t", ["x"], scaling="none")

    def write(self, db=None, replace=True):
        if self.kind == "job":
            return (db.model("m") if db else self.model).outliers_table("out", replace=replace)
        frame = pd.DataFrame({"key": [index + 1 + self.key_offset for index in range(ROW_COUNT)], "score": 1.5})
        return (db or self.db).load(frame, "out", key="key", replace=replace)

    def write_other_columns(self):
        if self.kind == "job":
            return self.model.neighbors_table("out", k=1, replace=True)
        return self.db.load(pd.DataFrame({"key": range(ROW_COUNT), "rank": 1}), "out", replace=True)

    def change_key_type(self):
        """Return the type that `key` needs from now on."""
        if self.kind == "job":
            self.sql.execute("ALTER TABLE t ALTER id TYPE bigint")
            return "bigint"
        self.key_offset = 0.5
        return "double precision"


@pytest.fixture(params=["job", "load"])
def writer(request, db, sql):
    return Writer(request.param, db, sql)


def fetch_rows(sql, table="out"):
    return sql.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()


def wait_until_blocked(sql):
    wait_for(
        sql, "EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock')"
    )


def test_type_change_keeps_everything_attached(writer, sql):
    writer.write()
    sql.execute("; ".join([*ATTACHMENTS, "GRANT SELECT ON out TO PUBLIC", "ALTER TABLE out ENABLE ROW LEVEL SECURITY"]))
    expected = sql.execute(DESCRIBE_OUTPUT).fetchall()
    key_type = writer.change_key_type()
    writer.write()
    assert sql.execute("SELECT pg_typeof(key)::text, count(*) FROM out GROUP BY 1").fetchall() == [
        (key_type, ROW_COUNT)
    ]
    assert sql.execute(DESCRIBE_OUTPUT).fetchall() == expected


@pytest.mark.parametrize("dependent", ["POLICY uses_key ON out USING (key > 0)", "VIEW uses_key AS TABLE out"])
def test_type_change_stops_at_a_dependent_object(writer, sql, dependent):
    writer.write()
    sql.execute(f"CREATE {dependent}")
    expected = sql.execute(DESCRIBE_OUTPUT).fetchall(), fetch_rows(sql)
    with pytest.raises(InvalidInput, match=f"column 'key' would become {writer.change_key_type()}, but .*uses_key"):
        writer.write()
    assert (sql.execute(DESCRIBE_OUTPUT).fetchall(), fetch_rows(sql)) == expected


def test_other_columns_stop_at_anything_that_would_be_lost(writer, sql):
    for statement, description in ATTACHMENTS.items():
        sql.execute("DROP TABLE IF EXISTS out CASCADE")
        writer.write()
        sql.execute(statement)
        expected = sql.execute(DESCRIBE_OUTPUT).fetchall(), fetch_rows(sql)
        with pytest.raises(InvalidInput, match=f"cannot be replaced.*{description}"):
            writer.write_other_columns()
        assert (sql.execute(DESCRIBE_OUTPUT).fetchall(), fetch_rows(sql)) == expected


def test_other_columns_keep_owner_grants_and_row_security(writer, sql):
    describe_access = """
        SELECT relowner, relrowsecurity, ARRAY(SELECT unnest(relacl)::text ORDER BY 1)
        FROM pg_class WHERE oid = 'out'::regclass"""
    writer.write()
    with new_role(sql) as owner, new_role(sql) as reader:
        sql.execute(f"""
            ALTER TABLE out OWNER TO {owner}, ENABLE ROW LEVEL SECURITY;
            GRANT SELECT ON out TO {reader} WITH GRANT OPTION;
            ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC""")
        expected = sql.execute(describe_access).fetchall()
        writer.write_other_columns()
        assert sql.execute("SELECT sum(rank) FROM out").fetchone() == (ROW_COUNT,)
        assert sql.execute(describe_access).fetchall() == expected


def test_load_with_other_columns_keeps_the_primary_key(db):
    db.load(pd.DataFrame({"sku": ["a", "b"], "x": [1, 2]}), "items", key="sku")
    db.create_model("m", "items", ["x"])
    assert db.load(pd.DataFrame({"sku": ["c"], "y": [1]}), "items", replace=True).key == "sku"


CREATE_TRIGGER = """
    CREATE TABLE child AS SELECT 1 AS key;
    CREATE FUNCTION run_trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {}; RETURN NULL; END';
    CREATE TRIGGER run_trigger AFTER {} ON out EXECUTE FUNCTION run_trigger()"""


@pytest.mark.parametrize(
    "dependent",
    [
        *(
            f"CREATE TABLE child (key int REFERENCES out (key) ON DELETE {action}); INSERT INTO child VALUES (1)"
            for action in ("CASCADE", "SET NULL", "SET DEFAULT", "RESTRICT")
        ),
        "CREATE TABLE child () INHERITS (out); INSERT INTO child VALUES (1, 1)",
        CREATE_TRIGGER.format("DELETE FROM child", "DELETE OR TRUNCATE"),
        CREATE_TRIGGER.format("TRUNCATE child", "DELETE OR TRUNCATE"),
    ],
)
def test_replace_never_cascades(writer, sql, dependent):
    writer.write()
    sql.execute(f"ALTER TABLE out ADD UNIQUE (key); {dependent}")
    expected = fetch_rows(sql), fetch_rows(sql, "child")
    for write in (writer.write, writer.write_other_columns):
        with pytest.raises(InvalidInput, match="child"):
            write()
        assert (fetch_rows(sql), fetch_rows(sql, "child")) == expected


def test_job_stops_at_a_deferred_delete_trigger(db, sql):
    writer = Writer("job", db, sql)
    writer.write()
    sql.execute(CREATE_TRIGGER.format("DELETE FROM child", "UPDATE"))
    sql.execute("""
        CREATE CONSTRAINT TRIGGER at_commit AFTER DELETE ON out INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION run_trigger()""")
    with pytest.raises(InvalidInput, match="trigger at_commit"):
        writer.write()
    assert fetch_rows(sql, "child") == [(1,)]
    sql.execute("ALTER TABLE out DISABLE TRIGGER at_commit")
    assert writer.write().rows == ROW_COUNT


def test_replace_never_cascades_from_a_partition(writer, sql):
    sql.execute("""
        CREATE TABLE out (key int PRIMARY KEY, score float8) PARTITION BY RANGE (key);
        CREATE TABLE part PARTITION OF out DEFAULT""")
    writer.write()
    writer.write()
    sql.execute("CREATE TABLE child (key int REFERENCES part ON DELETE SET NULL); INSERT INTO child VALUES (1)")
    with pytest.raises(InvalidInput, match="child"):
        writer.write()
    assert (len(fetch_rows(sql)), fetch_rows(sql, "child")) == (ROW_COUNT, [(1,)])


@pytest.mark.parametrize(
    "obstruction",
    [
        "CREATE RULE keep_rows AS ON DELETE TO out DO INSTEAD NOTHING",
        """CREATE FUNCTION keep_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER keep_rows BEFORE DELETE ON out FOR EACH ROW EXECUTE FUNCTION keep_row()""",
    ],
)
def test_job_stops_if_old_rows_would_remain(db, sql, obstruction):
    writer = Writer("job", db, sql)
    writer.write()
    sql.execute(obstruction)
    with pytest.raises(InvalidInput, match="cannot be replaced"):
        writer.write()
    assert len(fetch_rows(sql)) == ROW_COUNT


@pytest.mark.parametrize("condition", ["key > 0", "key > 5", "current_user = 'nobody'"])
def test_replace_under_row_security_needs_every_row_visible(writer, sql, condition):
    writer.write()
    sql.execute("UPDATE out SET score = -1")
    with new_role(sql) as role:
        sql.execute(f"""
            GRANT ALL ON t, out TO {role}; ALTER TABLE out ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own_rows ON out USING ({condition}) WITH CHECK (true); SET ROLE {role}""")
        if condition == "key > 0":
            writer.write(knn_pg.connect(sql))
        else:
            with pytest.raises(PermissionDenied, match="delete every row"):
                writer.write(knn_pg.connect(sql))
        sql.execute("RESET ROLE")
        counts = sql.execute("SELECT count(*), count(*) FILTER (WHERE score = -1) FROM out").fetchone()
        assert counts == (ROW_COUNT, 0 if condition == "key > 0" else ROW_COUNT)


@pytest.mark.parametrize("initial_state", ["SELECT", "DELETE FROM out", "DROP TABLE out", "ALTER TABLE out DROP score"])
def test_overlapping_replacements_leave_one_result(writer, sql, dsn, initial_state):
    writer.write()
    expected = fetch_rows(sql)
    sql.execute(initial_state)
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as first:
        writer.write(knn_pg.connect(first))
        second = pool.submit(writer.write)
        wait_until_blocked(sql)
        first.commit()
        assert second.result().rows == ROW_COUNT
    assert fetch_rows(sql) == expected


def test_overlapping_creation_without_replace_reports_the_existing_table(writer, sql, dsn):
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as first:
        writer.write(knn_pg.connect(first))
        second = pool.submit(writer.write, replace=False)
        wait_until_blocked(sql)
        first.commit()
        with pytest.raises(AlreadyExists, match="replace=True"):
            second.result()


def test_replace_creates_a_table_that_was_dropped_while_it_waited(writer, sql, dsn):
    writer.write()
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as first:
        first.execute("LOCK out IN EXCLUSIVE MODE")
        second = pool.submit(writer.write)
        wait_until_blocked(sql)
        first.execute("DROP TABLE out; COMMIT")
        assert second.result().rows == len(fetch_rows(sql)) == ROW_COUNT


@pytest.mark.parametrize("initial_state", ["SELECT", "DELETE FROM out", "TRUNCATE out", "DROP TABLE out"])
def test_replace_in_an_older_snapshot_is_a_serialization_failure(writer, sql, dsn, initial_state):
    writer.write()
    sql.execute(initial_state)
    with psycopg.connect(dsn) as late:
        late.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        late.execute("SELECT 1")
        writer.write()
        with pytest.raises(psycopg.errors.SerializationFailure):
            writer.write(knn_pg.connect(late))
        late.commit()
        sql.execute(initial_state)
        for _ in range(2):
            writer.write(knn_pg.connect(late))
    assert len(fetch_rows(sql)) == ROW_COUNT


def test_unrelated_error_55000_is_not_needs_refresh(writer, sql):
    writer.write()
    sql.execute(CREATE_TRIGGER.format("RAISE object_not_in_prerequisite_state", "INSERT"))
    with pytest.raises(ServerError, match="object_not_in_prerequisite_state"):
        writer.write()
    sql.execute("CREATE MATERIALIZED VIEW unpopulated AS TABLE t WITH NO DATA")
    with pytest.raises(ServerError, match="has not been populated"):
        writer.model.neighbors_table("fresh", table="unpopulated")


def test_job_does_not_block_readers_of_a_replica(private_server, replica):
    with connect(private_server.dsn) as sql, knn_pg.connect(private_server.dsn) as db:
        writer = Writer("job", db, sql)
        writer.write()
        expected = fetch_rows(sql)
        catch_up(replica, private_server)
        with psycopg.connect(replica.dsn) as reader:
            reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            assert fetch_rows(reader) == expected
            with sql.transaction():
                knn_pg.connect(sql).model("m").outliers_table("out", filter={"id": {"lt": 4}}, replace=True)
                modes = sql.execute("SELECT mode FROM pg_locks WHERE relation = 'out'::regclass").fetchall()
                assert ("AccessExclusiveLock",) not in modes
            catch_up(replica, private_server)
            assert fetch_rows(reader) == expected
            reader.commit()
            assert len(fetch_rows(reader)) == 3
        size = sql.execute("SELECT pg_relation_size('out')").fetchone()
        sql.execute("DELETE FROM out")
        sql.execute("VACUUM out")  # Truncating the empty pages would take such a lock.
        assert sql.execute("SELECT pg_relation_size('out')").fetchone() == size


def test_replacements_reach_a_logical_subscriber(private_server):
    with connect(private_server.dsn) as admin:
        admin.execute("ALTER SYSTEM SET wal_level = logical")
        admin.execute("ALTER SYSTEM SET wal_retrieve_retry_interval = 20")
    private_server.stop()
    server_dsn = private_server.start()
    with (
        empty_database(server_dsn) as source_dsn,
        empty_database(server_dsn) as target_dsn,
        connect(source_dsn) as publisher,
        connect(target_dsn) as subscriber,
    ):
        publisher.execute(f"{CREATE_SOURCE}; INSERT INTO t VALUES (0, NULL)")
        model = knn_pg.connect(publisher).create_model("m", "t", ["x"], missing="skip")
        publisher.execute(
            "CREATE PUBLICATION feed FOR ALL TABLES; CREATE TABLE without_identity (key int, score float8)"
        )
        model.neighbors_table("out", k=2)
        copy_database(source_dsn, target_dsn, "plain", "--schema-only", "--no-publications")
        publisher.execute("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')")
        subscribe = "CREATE SUBSCRIPTION feed CONNECTION {} PUBLICATION feed WITH (create_slot = false)"
        subscriber.execute(psycopg.sql.SQL(subscribe).format(source_dsn))
        try:
            wait_for(subscriber, "NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate NOT IN ('r', 's'))")
            for k in (3, 1):
                model.neighbors_table("out", k=k, replace=True)
                model.outliers_table("without_identity", k=k, replace=True)
            publisher.execute("INSERT INTO t VALUES (-1, 0)")
            wait_for(subscriber, "EXISTS (SELECT FROM t WHERE id = -1)")
            for table in ("out", "without_identity"):
                assert fetch_rows(subscriber, table) == fetch_rows(publisher, table)
                assert len(fetch_rows(subscriber, table)) == ROW_COUNT + 1
        finally:
            subscriber.execute("DROP SUBSCRIPTION feed")
