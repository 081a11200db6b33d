"""Whatever happens to a table, and in whatever order, the app's statements succeed and every answer is right.

KNN_PG_MACHINE_STEPS=100000 makes the long run, and KNN_PG_MACHINE_SEED varies it. A failure prints its statements.
"""

import json
import os
import random
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, cycle

import psycopg
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from psycopg.conninfo import make_conninfo
from servers import PATIENCE_SECONDS, catch_up, connect, copy_database, kill, wait_until
from support import force_path, index_use
from upkeep import triggers

import knn_pg
from knn_pg.errors import ServerError
from knn_pg.reference import Reference

STEPS = int(os.environ.get("KNN_PG_MACHINE_STEPS", 1800))
SEED = int(os.environ.get("KNN_PG_MACHINE_SEED", 0))
STEPS_IN_A_LIFE = 150 if STEPS < 5000 else 500
K = 5
KEYS = 1000  # Those from here on are the second connection's, so that it never waits for the first.
PARTS = {"p0": (0, 300), "p1": (300, 600), "p2": (600, KEYS), "p3": (KEYS, 2 * KEYS)}
LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


@dataclass(frozen=True)
class Recipe:
    """A model's options, and what they mean for the right answer. Only a learned model is scaled."""

    features: tuple = ("a", "b")
    metric: str = "euclidean"
    key: tuple = ("id",)
    same: tuple = ()
    where: dict = field(default_factory=dict)  # Columns and the values that they must equal.
    before: str | None = None
    index: bool = True
    is_learned: bool = False

    def create(self, connection):
        key = list(self.key) if len(self.key) > 1 else self.key[0]
        options = {"key": key, "same": list(self.same), "where": self.where, "before": self.before}
        options = {name: value for name, value in options.items() if value} | {"scaling": "none", "missing": "skip"}
        if self.is_learned:
            options |= {"target": "tenant", "task": "regression", "scaling": "stretched", "shared_fit": True}
        db = knn_pg.connect(connection)
        return db.create_model(
            "m", "t", list(self.features), k=K, metric=self.metric, index=self.index, replace=True, **options
        )

    def query(self, row):
        return {name: row[name] for name in (*self.features, *self.same, *filter(None, [self.before]))}

    def get_key(self, row):
        return tuple(row[name] for name in self.key) if len(self.key) > 1 else row[self.key[0]]

    def is_member(self, row):
        is_complete = row["a"] is not None and row["b"] is not None
        return is_complete and all(row[name] == value for name, value in self.where.items())

    def answer(self, table, query, model):
        rows = [row for row in table if self.is_member(row) and all(row[name] == query[name] for name in self.same)]
        rows = [row for row in rows if not self.before or row[self.before] < query[self.before]]
        if not rows:
            return []
        columns = {name: [row[name] for row in rows] for name in self.features}
        scaling = {"scaling": "stretched", "shapes": model.shapes()} if self.is_learned else {"scaling": "none"}
        reference = Reference(columns, map(self.get_key, rows), metric=self.metric, categorical=["label"], **scaling)
        return [(as_text(key), distance) for key, distance in reference.neighbors(query, K)]


RECIPES = [
    Recipe(),
    Recipe(features=("a", "b", "label")),
    Recipe(metric="manhattan"),
    Recipe(same=("tenant",)),
    Recipe(key=("tenant", "id")),
    Recipe(key=("tenant", "id"), same=("tenant",), where={"label": "c1"}),
    Recipe(where={"tenant": 1}),
    Recipe(metric="manhattan", is_learned=True),
    Recipe(before="id"),
    Recipe(before="id", same=("tenant",)),
    Recipe(index=False),
    Recipe(index=False, same=("tenant",), where={"label": "c1"}),
]
SHAPES = {
    "partitioned": "b float8) PARTITION BY RANGE (id)",
    "plain": "b float8)",
    "stored": "b float8 GENERATED ALWAYS AS (1 - c) STORED)",
    "virtual": "b float8 GENERATED ALWAYS AS (1 - c) VIRTUAL)",
}
# {rows} are new rows for the keys {some}. Values are multiples of 1/64, which every type holds exactly and which tie.
WRITES = [
    "INSERT INTO t ({columns}) {rows} ON CONFLICT DO NOTHING",
    "INSERT INTO t ({columns}) {rows} ON CONFLICT (id) DO UPDATE SET a = excluded.a, {b} = excluded.{b}",
    "INSERT INTO t ({columns}) {rows} ON CONFLICT (id) DO UPDATE SET a = excluded.a, tenant = excluded.tenant",
    "UPDATE t SET a = {x}, {b} = {y} WHERE id = {first}",
    "UPDATE t SET {b} = 1 - {b} WHERE {some}",
    "UPDATE t SET a = NULL WHERE id = {first}",
    "UPDATE t SET tenant = (tenant + 1) % 3, label = 'c' || id % 5 WHERE {some}",
    "UPDATE t SET a = a WHERE {some}",
    "UPDATE t SET id = {free} WHERE id = {first} AND NOT EXISTS (SELECT FROM t WHERE id = {free})",
    "DELETE FROM t WHERE {some}",
    "WITH gone AS (DELETE FROM t WHERE {some} RETURNING *)"
    " INSERT INTO t ({columns}) SELECT id, {b}, a, label, tenant FROM gone",
    "MERGE INTO t USING ({rows}) n (i, x, y, l, g) ON id = i WHEN MATCHED AND i % 2 = 0 THEN DELETE"
    " WHEN MATCHED THEN UPDATE SET a = x WHEN NOT MATCHED THEN INSERT ({columns}) VALUES (i, x, y, l, g)",
]
MANNERS = [
    *["{write}"] * 6,
    "BEGIN; {write}; ROLLBACK",
    "BEGIN; SAVEPOINT s; {write}; ROLLBACK TO s; {write}; COMMIT",
    "BEGIN ISOLATION LEVEL REPEATABLE READ; {write}; COMMIT",
    "BEGIN ISOLATION LEVEL SERIALIZABLE; {write}; COMMIT",
    "BEGIN; SET CONSTRAINTS ALL IMMEDIATE; {write}; COMMIT",
    "BEGIN; {write}; SET CONSTRAINTS ALL IMMEDIATE; {write}; COMMIT",
    "BEGIN; SET LOCAL ROLE NONE; SET LOCAL session_replication_role = replica; {write}; COMMIT",
    "SET statement_timeout = 1000; {write}; RESET statement_timeout",
    "SET lock_timeout = 1000; {write}; RESET lock_timeout",
    "DO $$ BEGIN {write}; COMMIT; {write}; END $$",
]
MIGRATIONS = [
    "ALTER TABLE t ALTER a TYPE float8 USING 1 - a",
    "ALTER TABLE t ALTER a TYPE real",
    "ALTER TABLE t ALTER a TYPE numeric USING 1 - a",
    "ALTER TABLE t ALTER label TYPE varchar(20) USING 'c' || id % 2",
    "ALTER TABLE t ALTER label TYPE text",
    "ALTER TABLE t DISABLE TRIGGER USER; {write}; ALTER TABLE t ENABLE TRIGGER USER",
    "ALTER TABLE t ADD extra float8 DEFAULT random(); {write}; ALTER TABLE t DROP extra",
    "ALTER TABLE t RENAME a TO z; UPDATE t SET z = 1 - z WHERE {some}; ALTER TABLE t RENAME z TO a",
    "ALTER TABLE t RENAME TO u; UPDATE u SET a = 1 - a WHERE {some}; ALTER TABLE u RENAME TO t",
    "BEGIN; ALTER TABLE t ALTER a TYPE float8 USING 0; {write}; SELECT knn.maintain(); ROLLBACK",
    "BEGIN; {write}; ALTER TABLE t ALTER a TYPE float8 USING 1 - a; {write}; COMMIT",
    "TRUNCATE t; {fill}",
    "BEGIN; TRUNCATE t; {fill}; SELECT knn.maintain(); TRUNCATE t; {write}; COMMIT",
    "VACUUM FULL t",
    "VACUUM ANALYZE t",
    "REINDEX TABLE t",
    "CREATE OR REPLACE TRIGGER zzzzz BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION mirror()",
    "DROP TRIGGER IF EXISTS zzzzz ON t",
]
MIGRATIONS_OF = {
    "partitioned": [
        "ALTER TABLE t DETACH PARTITION {part}; UPDATE {part} SET a = 1 - a;"
        " ALTER TABLE t ATTACH PARTITION {part} {range}",
        "DROP TABLE {part}; CREATE TABLE {part} PARTITION OF t {range}; {fill}",
        "CREATE TABLE fresh (LIKE t); INSERT INTO fresh (id, a, b, label, tenant) SELECT id, b, a, label, tenant"
        " FROM {part}; DROP TABLE {part}; ALTER TABLE fresh RENAME TO {part};"
        " ALTER TABLE t ATTACH PARTITION {part} {range}",
        "TRUNCATE {part}",
        "UPDATE {part} SET a = 1 - a",
        "ALTER TABLE {part} DISABLE TRIGGER USER; UPDATE {part} SET b = 1 - b; ALTER TABLE {part} ENABLE TRIGGER USER",
    ],
    "plain": [
        "ALTER TABLE t ALTER id TYPE bigint",
        "ALTER TABLE t ALTER id TYPE integer USING CASE WHEN id < 1000 THEN 999 - id ELSE id END",
        "ALTER TABLE t SET UNLOGGED; {write}; ALTER TABLE t SET LOGGED",
        "CLUSTER t USING t_pkey",
    ],
    "stored": [f"ALTER TABLE t ALTER b SET EXPRESSION AS ({each})" for each in ("c", "1 - c", "tenant / 2.0")],
    "virtual": [f"ALTER TABLE t ALTER b SET EXPRESSION AS ({each})" for each in ("c", "1 - c", "tenant / 2.0")],
}
ROLE_CHANGES = [
    "ALTER TABLE t OWNER TO ann",
    "ALTER TABLE t OWNER TO bob",
    "REASSIGN OWNED BY ann TO bob",
    "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
    "ALTER TABLE t DISABLE ROW LEVEL SECURITY",
    "ALTER TABLE t FORCE ROW LEVEL SECURITY",
    "ALTER TABLE t NO FORCE ROW LEVEL SECURITY",
]
GRANTS = "GRANT SELECT ON t TO reader; GRANT SELECT, INSERT, UPDATE, DELETE ON t TO writer"
dice = st.integers(0, 2**32)


def as_text(key):
    return json.dumps(list(key)) if isinstance(key, tuple) else str(key)


def at_most_every(steps, kind):
    """Keeps costly steps rare. Apply it above `rule`."""
    return precondition(lambda self: self.age - self.last.get(kind, -steps * 3 // 4) >= steps)


class Life(RuleBasedStateMachine):
    """Of one table and its model. `app` is in autocommit; `other` may be inside a transaction."""

    databases = count()
    recipes = cycle(RECIPES)
    steps = 0

    def __init__(self, server, replica, salt):
        super().__init__()
        self.server, self.replica, self.salt, self.age, self.last = server, replica, salt, 0, {}
        self.export = None  # What the model was imported from, if it was.
        self.database = self.new_database()
        self.open()

    def new_database(self):
        name = f"life_{next(self.databases)}"
        with connect(self.server.dsn) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        return name

    def dsn(self, database=None):
        return make_conninfo(self.server.dsn, dbname=database or self.database)

    def open(self):
        # A wait is a fault, and must not hang the test.
        self.app, self.other = (connect(self.dsn(), options="-c lock_timeout=20s") for _ in range(2))
        self.models, self.is_open, self.standby = {}, False, None

    def close(self):
        for connection in filter(None, [self.app, self.other, self.standby]):
            connection.close()

    def teardown(self):
        self.close()
        with connect(self.server.dsn) as admin:
            admin.execute(f"DROP DATABASE {self.database} WITH (FORCE)")

    def run(self, statements, connection=None):
        note(f"{'other' if connection is self.other else 'app'}: {statements}")
        for statement in [statements] if statements.startswith("DO") else statements.split("; "):
            (connection or self.app).execute(statement)

    @contextmanager
    def role(self, name):
        self.app.execute(f"SET ROLE {name}")
        yield
        self.app.execute("RESET ROLE")

    def begin(self, kind, dice, alone=False):
        self.last[kind] = self.age
        self.random = random.Random(f"{self.salt} {self.age} {dice}")
        if alone and self.is_open:
            self.end("COMMIT")

    def end(self, how):
        self.run(how, self.other)
        self.is_open = False

    def spell(self, template, lowest=0, extra_rows=0):
        pick = self.random
        first = lowest + pick.randrange(KEYS if lowest == 0 else 60)
        last = min(first + extra_rows + pick.choice([0, 0, 0, 2, 10, 45]), lowest + KEYS - 1)
        x, y = pick.randrange(65), pick.randrange(65)
        self.near = {"a": x / 64, "b": y / 64 if self.b == "b" else 1 - y / 64}
        rows = (
            f"SELECT i, ({x} + (i - {first}) * 7 % 65 + 65) % 65 / 64.0,"
            f" ({y} + (i - {first}) * (i - {first}) / 3) % 65 / 64.0,"
            " 'c' || i % 3, i / 2 % 3 FROM generate_series({}) i"
        )
        columns, part = f"id, a, {self.b}, label, tenant", pick.choice(list(PARTS))
        words = {
            "columns": columns,
            "rows": rows.format(f"{first}, {last}"),
            "fill": f"INSERT INTO t ({columns}) {rows.format(f'0, {KEYS - 1}, 3')} ON CONFLICT DO NOTHING",
            "some": f"id BETWEEN {first} AND {last}",
            "first": f"(SELECT min(id) FROM t WHERE id BETWEEN {first} AND {lowest + KEYS - 1})",
            "free": lowest + pick.randrange(KEYS if lowest == 0 else 60),
            "x": x / 64,
            "y": y / 64,
            "b": self.b,
            "part": part,
            "range": "FOR VALUES FROM ({}) TO ({})".format(*PARTS[part]),
        }
        return template.format(write=pick.choice(WRITES).format(**words), **words)

    @initialize(dice=dice)
    def create(self, dice):
        self.begin("create", dice)
        has_virtual = self.app.info.server_version >= 180000
        self.shape = self.random.choice(["partitioned", "plain", *list(SHAPES)[: 3 + has_virtual]])
        self.recipe, self.b = next(self.recipes), "b" if self.shape in ("plain", "partitioned") else "c"
        note(repr(self.recipe))
        self.run("GRANT CREATE ON SCHEMA public TO ann, bob; SET ROLE ann")
        self.run(
            f"CREATE TABLE t (id int PRIMARY KEY, a float8, c float8, label text, tenant int, {SHAPES[self.shape]}"
        )
        for part, (low, high) in PARTS.items() if self.shape == "partitioned" else ():
            self.run(f"CREATE TABLE {part} PARTITION OF t FOR VALUES FROM ({low}) TO ({high})")
        self.app.execute(
            "CREATE FUNCTION mirror() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.b := 1 - NEW.b; RETURN NEW; END'"
        )
        self.run("CREATE POLICY part ON t USING (tenant > 0 OR current_user = 'writer')")
        self.run(self.spell(f"ALTER TABLE t ALTER tenant SET NOT NULL, ADD UNIQUE (tenant, id); {GRANTS}; {{fill}}"))
        self.run("RESET ROLE")
        self.recipe.create(self.app)

    @rule(dice=dice)
    def write(self, dice):
        self.begin("write", dice)
        with self.role(self.random.choice(["writer", "NONE"])):
            self.run(self.spell(self.random.choice(MANNERS)))

    @rule(dice=dice)
    def write_in_a_long_transaction(self, dice):
        self.begin("write", dice)
        if not self.is_open:
            # A serializable one could conflict with the app's for reasons of their own.
            self.run(f"BEGIN ISOLATION LEVEL {self.random.choice(LEVELS[:2])}", self.other)
            self.is_open = True
        elif self.random.random() < 0.2:
            return self.end(self.random.choice(["COMMIT", "COMMIT", "ROLLBACK"]))
        self.run(self.spell("{write}", KEYS), self.other)

    @at_most_every(25, "bulk")
    @rule(dice=dice)
    def write_in_bulk_behind_a_backlog(self, dice):
        """Tables this small never build up the backlog at which writers merge during their statements."""
        self.begin("bulk", dice)
        self.run("SELECT setval(oid, 2) FROM pg_class WHERE relkind = 'S' AND relname ~ '_backlog$'")
        with self.role("writer"):
            manner = self.random.choice(["BEGIN; {write}; COMMIT", "BEGIN; {write}; ROLLBACK", "{write}"])
            self.run(self.spell(manner, extra_rows=250))

    @at_most_every(20, "migrate")
    @rule(dice=dice)
    def migrate(self, dice):
        self.begin("migrate", dice, alone=True)
        self.run(self.spell(self.random.choice(self.random.choice([MIGRATIONS, MIGRATIONS_OF[self.shape]]))))

    @at_most_every(40, "roles")
    @rule(dice=dice)
    def change_roles(self, dice):
        self.begin("roles", dice, alone=True)
        self.run(self.random.choice(ROLE_CHANGES))

    @at_most_every(45, "slice")
    @rule(dice=dice)
    def maintain_for_a_moment(self, dice):
        self.begin("slice", dice)
        with self.role(self.random.choice(["NONE", "ann", "bob", "reader"])):
            self.run("SELECT knn.maintain(0)")

    @at_most_every(40, "maintain")
    @rule(dice=dice)
    def maintain(self, dice):
        self.begin("maintain", dice, alone=True)
        self.mend()

    def mend(self):
        note("maintain")
        assert knn_pg.connect(self.app).maintain(PATIENCE_SECONDS)
        self.assert_indexed()
        self.run(self.spell("{write}"))
        expected_search = "cells" if self.recipe.index else "scan"
        assert self.app.execute("SELECT search FROM knn.status").fetchone() == (expected_search,)
        assert len({name for name in triggers(self.app) if name != "zzzzz"}) == 2 * self.recipe.index

    def assert_indexed(self):
        if not self.recipe.index:
            assert self.app.execute("SELECT search, problem FROM knn.status").fetchall() == [("scan", None)]
            return
        assert self.app.execute("SELECT search, pending, reason FROM knn.status").fetchall() == [("cells", 0, None)]
        if not self.recipe.same and not self.recipe.before:
            assert index_use(self.app, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(self.query())) == "cells"

    def rebuild(self, how, connection):
        if how == "replace":
            self.recipe.create(connection)
        elif how == "refresh":
            knn_pg.connect(connection).model("m").refresh()
        else:
            connection.execute(how)

    @at_most_every(150, "rebuild")
    @rule(dice=dice)
    def refresh(self, dice):
        self.begin("rebuild", dice, alone=True)
        how = self.random.choice(["replace", "refresh", "SELECT knn.refresh('m')"])
        if how == "replace":
            self.recipe, self.export = self.random.choice(RECIPES), None
        note(f"{how} {self.recipe}")
        self.fill_for_learning()
        self.rebuild(how, self.app)

    def fill_for_learning(self):
        if self.recipe.is_learned:
            self.run(self.spell("{fill}"))

    @at_most_every(120, "import")
    @rule(dice=dice)
    def import_model(self, dice):
        self.begin("import", dice, alone=True)
        self.export = knn_pg.connect(self.app).model("m").export()
        self.run(self.random.choice(["SELECT knn.drop('m')", "SELECT"]))
        note("import")
        self.app.execute(self.export)

    @at_most_every(60, "job")
    @rule(dice=dice)
    def write_neighbors_table(self, dice):
        self.begin("job", dice)
        note("neighbors_table")
        model = knn_pg.connect(self.app).model("m")
        model.neighbors_table(into="job_output", k=K, replace=True)
        table = self.fetch_rows(self.app)
        members = [row for row in table if self.recipe.is_member(row)]
        written = "SELECT neighbor::text, distance FROM job_output WHERE key::text = %s ORDER BY rank"
        for row in self.random.sample(members, min(len(members), 2)):
            expected = self.recipe.answer([each for each in table if each is not row], self.recipe.query(row), model)
            assert self.app.execute(written, [as_text(self.recipe.get_key(row))], binary=True).fetchall() == expected

    @at_most_every(15, "replica")
    @rule(dice=dice)
    def search_replica(self, dice):
        self.begin("replica", dice)
        note("search the replica")
        catch_up(self.replica, self.server)
        self.standby = self.standby or connect(make_conninfo(self.replica.dsn, dbname=self.database))
        self.check(self.standby)

    @at_most_every(150, "interrupt")
    @rule(dice=dice)
    def interrupt(self, dice):
        """Upkeep or a build meets a timeout, or its backend is killed."""
        self.begin("interrupt", dice, alone=True)
        how = self.random.choice(["replace", "refresh", "SELECT knn.refresh('m')", "SELECT knn.maintain()"])
        milliseconds, is_killed = self.random.choice([2, 10, 30, 60, 120]), self.random.random() < 0.5
        note(f"{how}, {'killed' if is_killed else 'timed out'} after {milliseconds} ms")
        self.fill_for_learning()
        with connect(self.dsn()) as doomed:
            pid = doomed.info.backend_pid
            killer = threading.Timer(milliseconds / 1000, self.other.execute, [f"SELECT pg_terminate_backend({pid})"])
            with suppress(psycopg.OperationalError, ServerError):
                killer.start() if is_killed else doomed.execute(f"SET statement_timeout = {milliseconds}")
                self.rebuild(how, doomed)
            if is_killed:
                killer.join()
        is_gone = f"SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {pid})"
        assert wait_until(lambda: self.app.execute(is_gone).fetchone()[0], PATIENCE_SECONDS)

    @at_most_every(500, "restore")
    @rule(dice=dice)
    def restore(self, dice):
        self.begin("restore", dice, alone=True)
        form = self.random.choice(["plain", "custom", "parallel", "single"])
        options = self.random.choice([[], [], ["--no-owner", "--no-acl"], ["--schema-only"]])
        note(f"restore {form} {options}")
        if not self.recipe.index:  # No trigger marks its table in a dump, so it must have noted a new owner.
            self.mend()
        was_indexed = self.app.execute("SELECT search = 'cells' AND problem IS NULL FROM knn.status").fetchone()[0]
        copy = self.new_database()
        copy_database(self.dsn(), self.dsn(copy), form, *options)
        self.teardown()
        self.database = copy
        self.open()
        if options:
            self.run(self.spell(f"{GRANTS}; {{fill}}"))
            if options == ["--schema-only"] and self.export:  # Maintenance cannot restore a pinned or learned fit.
                self.app.execute(self.export)
            elif options == ["--schema-only"] and self.recipe.is_learned:
                self.rebuild("refresh", self.app)
            self.mend()
        elif was_indexed:
            self.assert_indexed()

    @at_most_every(1500, "crash")
    @rule(dice=dice)
    def crash(self, dice):
        self.begin("crash", dice)
        note("crash")
        self.app.execute("CHECKPOINT")  # Or recovery would replay every earlier life.
        self.run(self.spell("{write}"))
        kill(self.server)
        self.close()
        self.server.start()
        self.open()

    def query(self, near=None):
        pick = self.random
        a, b = pick.randrange(256) / 256, pick.randrange(256) / 256  # A query takes the precision of its column.
        row = {"a": a, "b": b, "label": f"c{pick.randrange(3)}", "tenant": pick.randrange(3)}
        row["id"] = pick.randrange(2 * KEYS)
        return self.recipe.query(row | (near or {}))

    @invariant()
    def answers_are_right(self):
        self.age += 1
        Life.steps += 1
        if self.is_open and self.random.random() < 0.4:
            self.check(self.other)
        elif self.random.random() < 0.2:
            with self.role("reader"):
                self.check(self.app)
        else:
            self.check(self.app)

    def check(self, connection):
        query = self.query(self.near if self.random.random() < 0.6 else None)
        search = "SELECT key, distance FROM knn.neighbors('m', %s)"
        found = connection.execute(search, [json.dumps(query)], binary=True).fetchall()
        # No row outside this box could displace k that are in it, so the slow reference is spared the others.
        reach = found[-1][1] * 1.001 if len(found) == K and not self.recipe.is_learned else None
        if connection not in self.models:  # Kept, so that its cached rows must follow every step.
            self.models[connection] = knn_pg.connect(connection).model("m")
        right = self.recipe.answer(self.fetch_rows(connection, query, reach), query, self.models[connection])
        assert found == right
        (distances,), (keys,) = self.models[connection].kneighbors([query])
        assert [(as_text(key), far) for key, far in zip(keys, distances, strict=True) if far < float("inf")] == right

    def fetch_rows(self, connection, center=None, radius=None):
        query, parameters = "SELECT id::bigint, a::float8, b, label::text, tenant FROM t", None
        if radius is not None:
            query += " WHERE greatest(abs(a::float8 - %s), abs(b - %s)) <= %s"
            parameters = [center["a"], center["b"], radius]
        with connection.cursor(row_factory=psycopg.rows.dict_row, binary=True) as cursor:
            return cursor.execute(query, parameters).fetchall()


def test_no_sequence_of_events_gives_a_wrong_answer_or_fails_the_app(private_server, replica, monkeypatch):
    force_path(monkeypatch, "process")
    with connect(private_server.dsn) as admin:
        admin.execute("CREATE ROLE ann; CREATE ROLE bob; CREATE ROLE reader; CREATE ROLE writer")
        admin.execute("ALTER SYSTEM SET fsync = off")
        admin.execute("SELECT pg_reload_conf()")
    Life.steps = 0
    # Timeouts and kills do not repeat exactly, so there is no shrinking.
    chosen = settings(
        max_examples=3,
        stateful_step_count=STEPS_IN_A_LIFE,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
        database=None,
    )
    for round in count():  # Hypothesis counts lives, not steps.
        salt = f"{SEED} {round}"
        run_state_machine_as_test(seed(salt)(lambda salt=salt: Life(private_server, replica, salt)), settings=chosen)
        if Life.steps >= STEPS:
            break
