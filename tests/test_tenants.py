"""Many tenants in one table: groups, composite keys, a model's own filter, and policies, all on the index."""

import json
import uuid
from types import SimpleNamespace

import numpy as np
import psycopg
import pytest
from answers import nearest, on_both_paths, pairs
from support import force_path, index_use
from upkeep import count, maintain, stored

import knn_pg
from knn_pg.errors import InvalidInput, NotFound
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

# Tenant 0 has half the rows, and the others ever fewer.
FILL = """
INSERT INTO t SELECT CASE WHEN i % 2 = 0 THEN 0 ELSE 1 + floor(ln(1 + abs(hashint4(i)) % 3000)) END, i / 2,
    abs(hashint4(i + 7)) / 2.2e9, abs(hashint4(-i)) / 2.2e9, 'b' || i % 7, CASE WHEN i % 5 = 0 THEN now() END, i % 3
FROM generate_series({}, {}) i ON CONFLICT DO NOTHING
"""
LIVE = {"deleted_at": None}


@pytest.fixture
def table(sql):
    sql.execute("""CREATE TABLE t (tenant int, id int, a float8, b float8, brand text, deleted_at timestamptz, y int,
                   PRIMARY KEY (tenant, id))""")
    sql.execute(FILL.format(1, 6000) + "; ANALYZE t")


@pytest.fixture
def guest(sql, table):
    """A role that sees the tenant that its setting names."""
    name = f"knn_guest_{uuid.uuid4().hex[:8]}"
    sql.execute(f"""
        CREATE ROLE {name}; GRANT SELECT ON t TO {name}; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
        CREATE FUNCTION setting() RETURNS int STABLE LANGUAGE plpgsql
        AS $$ BEGIN RETURN current_setting('app.t'); END $$;
        CREATE FUNCTION tenant() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN setting(); END $$;
        CREATE POLICY own ON t USING (tenant = (SELECT tenant()))""")
    yield SimpleNamespace(name=name, of=lambda tenant: sql.execute(f"SET ROLE {name}; SET app.t = {tenant}"))
    sql.execute(f"RESET ROLE; DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def create(sql, **options):
    options = {"scaling": "none", "task": "classification", "where": LIVE} | options
    return knn_pg.connect(sql).create_model("m", "t", ["a", "b"], "y", **options)


def ranked(sql, query, where="true"):
    rows = sql.execute(f"SELECT tenant, id, a, b FROM t WHERE deleted_at IS NULL AND {where}").fetchall()
    if not rows:
        return []
    _, _, a, b = zip(*rows, strict=True)
    return Reference({"a": a, "b": b}, [row[:2] for row in rows], scaling="none").neighbors(query, len(rows))


def uses_index(sql, query):
    return index_use(sql, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(query)) == "cells"


def test_groups_appear_grow_and_vanish_with_writes(sql, table):
    model = create(sql, same=["tenant"])
    cells = count(sql, stored(sql, "cells"))
    for write in [
        "SELECT",
        "INSERT INTO t VALUES (50, 1, 0.3, 0.3)",
        "INSERT INTO t SELECT 50, i, random(), random() FROM generate_series(2, 2000) i",
        "UPDATE t SET tenant = 51 WHERE tenant = 50 AND id % 9 = 0",
        "UPDATE t SET deleted_at = CASE WHEN deleted_at IS NULL THEN now() END WHERE tenant = 50 AND id < 900",
        "UPDATE t SET deleted_at = NULL WHERE tenant = 50 AND id = 1",
        "DELETE FROM t WHERE tenant >= 50",
    ]:
        sql.execute(write)
        for tenant in (0, 1, 8, 50, 51):
            query = {"a": 0.3, "b": 0.3, "tenant": tenant}
            assert nearest(model, query, 9) == ranked(sql, query, f"tenant = {tenant}")[:9]
            assert tenant >= 50 or uses_index(sql, query)
    assert count(sql, stored(sql, "cells")) == cells
    assert model.status().rows == count(sql, "t WHERE deleted_at IS NULL")


def test_a_policys_unset_setting_is_not_taken_for_a_missing_row(sql, guest):
    model = create(sql)
    sql.execute(f"SET ROLE {guest.name}")
    with pytest.raises(knn_pg.errors.ServerError, match=r"app\.t"):
        model.similar((0, 2))


def test_a_search_in_a_small_group_reads_no_row_of_the_others(sql, table):
    create(sql, same=["tenant"])
    fetched = f"""SELECT pg_stat_get_xact_tuples_fetched(indexrelid) FROM pg_index
        WHERE indrelid = '{stored(sql, "rows")}'::regclass"""
    with sql.transaction():
        before = sum(n for (n,) in sql.execute(fetched))
        sql.execute("""SELECT * FROM knn.neighbors('m', '{"a": 0.5, "b": 0.5, "tenant": 3}')""")
        assert sum(n for (n,) in sql.execute(fetched)) - before == count(
            sql, "t WHERE tenant = 3 AND deleted_at IS NULL"
        )


def test_a_composite_key_goes_wherever_a_key_does(sql, table):
    model, query = create(sql), {"a": 0.5, "b": 0.5}
    order = ranked(sql, query)
    (first, _), (second, _), (third, _) = order[:3]
    assert nearest(model, query, 4, exclude=[first]) == order[1:5]
    assert nearest(model, query, 4, among=[third, first, (9, 99999)]) == [order[0], order[2]]
    own = dict(
        zip("ab", sql.execute("SELECT a, b FROM t WHERE (tenant, id) = (%s, %s)", first).fetchone(), strict=True)
    )
    around = ranked(sql, own)[1:6]
    for key in (first, list(first), json.dumps(first), [first]):
        assert pairs(model.similar(key)) == around
    found = sql.execute("SELECT key FROM knn.similar('m', %s)", [f"[{first[0]},{first[1]}]"]).fetchall()
    assert found == [(json.dumps(key),) for key, _ in around]
    assert [each.row for each in model.similar(first, columns=["id"])] == [{"id": key[1]} for key, _ in around]
    assert {first, second}.isdisjoint(each.key for each in model.similar([first, second], 20))
    assert on_both_paths(lambda: model.predict_table("t", "out", replace=True).rows) == count(sql, "t")
    agreeing = "out JOIN t ON key = jsonb_build_array(tenant, id)::text AND id < 20 AND prediction::text = "
    agreeing += "knn.classify('m', to_jsonb(t), exclude => ARRAY[key])"
    assert count(sql, agreeing) == count(sql, "t WHERE id < 20")
    with pytest.raises(InvalidInput, match="tenant, id together"):
        model.similar(42)
    with pytest.raises(NotFound):
        model.similar((0, 99999))


def test_ties_go_by_each_part_of_a_composite_key_in_turn(sql, db):
    sql.execute("CREATE TABLE t (name text, day date, n numeric, x float8, PRIMARY KEY (name, day, n))")
    sql.execute("""INSERT INTO t SELECT name, day, n, 0 FROM unnest('{a,B,"é\\""}'::text[]) name,
                   unnest('{2024-01-02,2023-12-31}'::date[]) day, unnest('{10,9.50,-1}'::numeric[]) n""")
    model, keys = db.create_model("m", "t", ["x"]), sorted(sql.execute("SELECT name, day, n FROM t"))
    assert nearest(model, [0], 18) == [(key, 0) for key in keys]
    assert [each.key for each in model.similar(keys[-1], 3, exclude=keys[:1])] == keys[1:4]
    sql.execute("VACUUM FULL t")
    maintain(sql)
    assert model.status().search == "cells"


def test_a_models_filter_keeps_rows_out_of_its_fit_and_follows_a_rename(sql, db, table):
    sql.execute("UPDATE t SET a = 1e6, y = 9 WHERE deleted_at IS NOT NULL")
    where = {"$or": [{"Deleted_At": None}, {"deleted_at": {"gt": "2999-01-01"}}]}
    model = create(sql, scaling="standard", where=where)
    rows = sql.execute("SELECT tenant, id, a, b FROM t WHERE deleted_at IS NULL").fetchall()
    oracle = Reference(dict(zip("ab", list(zip(*rows, strict=True))[2:], strict=True)), [row[:2] for row in rows])
    for change in ("SELECT", "ALTER TABLE t RENAME deleted_at TO gone; SELECT knn.refresh('m')"):
        sql.execute(change)
        assert nearest(model, [0.2, 0.9]) == oracle.neighbors({"a": 0.2, "b": 0.9})
        assert (list(model.classes), model.status().skipped) == ([0, 1, 2], 0)
        model.refresh()


def test_a_models_filter_follows_another_table(sql, table):
    sql.execute("CREATE TABLE brands AS SELECT 'b1' AS name")
    model = create(sql, where=LIVE | {"brand": {"in": {"table": "brands", "column": "name"}}})
    for change in ("SELECT", "INSERT INTO brands VALUES ('b2')", "DELETE FROM brands WHERE name = 'b1'"):
        sql.execute(change)
        assert nearest(model, [0.5, 0.5]) == ranked(sql, {"a": 0.5, "b": 0.5}, "brand IN (TABLE brands)")[:5]


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
@pytest.mark.parametrize("same", [None, ["tenant"]])
def test_a_role_under_a_policy_gets_its_own_nearest_rows(sql, guest, same, metric):
    sql.execute(FILL.format(6001, 30_000) + "; ANALYZE t")
    model = create(sql, same=same, metric=metric)
    sql.execute("UPDATE t SET a = 0.5, b = 0.5 WHERE id IN (101, 102, 103)")
    for tenant in (0, 8, 2, 0, 77):
        guest.of(tenant)
        query = {"a": 0.5, "b": 0.5, "tenant": tenant}
        rows = sql.execute("SELECT tenant, id, a, b, brand FROM t WHERE deleted_at IS NULL").fetchall()
        table = {"a": [row[2] for row in rows], "b": [row[3] for row in rows]}
        keys, b3 = [row[:2] for row in rows], {row[:2] for row in rows if row[4] == "b3"}
        order = Reference(table, keys, scaling="none", metric=metric).neighbors(query, 999) if rows else []
        assert nearest(model, query, 12) == order[:12]
        assert nearest(model, query, 6, filter={"brand": "b3"}) == [each for each in order if each[0] in b3][:6]
        assert pairs(model.neighbors(query, radius=0.03)) == [each for each in order if each[1] <= np.float32(0.03)]
        assert model.neighbors(query | {"tenant": 5}, 3) == ([] if same else model.neighbors(query, 3))
        assert tenant != 0 or (uses_index(sql, query) and model.status().search == "cells")


def test_cached_rows_never_cross_from_one_tenant_or_role_to_another(sql, guest, monkeypatch):
    force_path(monkeypatch, "process")
    model, query = create(sql), {"a": 0.5, "b": 0.5}
    for tenant in (None, 0, 8, 0, None, 8):
        sql.execute(
            f"RESET ROLE; UPDATE t SET y = y + 1, a = 1 - a WHERE id % 3 = 0 AND tenant = 8 AND {tenant is None}"
        )
        if tenant is not None:
            guest.of(tenant)
        assert model.kneighbors([query])[1][0].tolist() == [key for key, _ in ranked(sql, query)[:5]]
        assert str(model.predict([query])[0]) == sql.execute("SELECT knn.classify('m', '[0.5, 0.5]')").fetchone()[0]


def test_what_the_index_tells_a_role_does_not_depend_on_hidden_rows(sql, guest):
    create(sql)
    view = stored(sql, "visible")
    (some,) = sql.execute("SELECT array_agg(jsonb_build_array(tenant, id)::text) FROM t WHERE id % 3 = 0").fetchone()
    questions = [(1, "inf", 1, None), (5, "inf", 1, None), (5, 0.05, 3, None), (40, "inf", 900, None)]
    questions.append((5, "inf", 1, some))

    def answered():
        guest.of(8)
        (space,) = sql.execute(f"SELECT space::text FROM {stored(sql, 'gate')}").fetchone()
        asking = """SELECT set_config('knn.question',
            ROW(knn._point_of(%s::knn._space, '[0.5, 0.5]', NULL, ''),
                NULL, %s::int, %s::float8, 0, %s::float8, %s::text[])::text, false)"""
        answers = []
        for question in questions:
            sql.execute(asking, (space, *question))
            answers.append(sql.execute(f"SELECT * FROM {view}").fetchone())
        sql.execute("RESET ROLE")
        return answers

    before = answered()
    assert all(keys and all(json.loads(key)[0] == 8 for key in keys) for keys, _ in before)
    for change in (
        "UPDATE t SET a = 0.5 + a / 1e3, b = 0.5 + b / 1e3 WHERE tenant <> 8",
        "DELETE FROM t WHERE tenant <> 8",
    ):
        sql.execute(change)
        assert answered() == before


def told(sql, among=None):
    """What the index tells this role of the one row nearest to the middle."""
    question = "ROW(knn._point_of(space, '[0.5, 0.5]', NULL, ''), NULL, 1, 'inf', 0, 1, %s::text[])::text"
    sql.execute(f"SELECT set_config('knn.question', {question}, false) FROM {stored(sql, 'gate')}", [among])
    return sql.execute(f"SELECT * FROM {stored(sql, 'visible')}").fetchone()


@pytest.mark.parametrize("logged", [True, False])
def test_taking_over_the_key_of_a_hidden_row_tells_nothing_of_it(sql, guest, logged):
    sql.execute("INSERT INTO t VALUES (5, -1, 0.5, 0.5)")
    sql.execute("UPDATE t SET id = id * 10 + tenant + 1e6 WHERE id >= 0; CREATE UNIQUE INDEX ON t (id)")
    create(sql, key="id")
    change = "UPDATE t SET tenant = 8, a = 9 WHERE id = -1"
    unmerged = f"BEGIN ISOLATION LEVEL SERIALIZABLE; {change}; COMMIT"  # Any other writer may take a turn at upkeep.
    sql.execute(unmerged if logged else f"ALTER TABLE t DISABLE TRIGGER ALL; {change}")
    guest.of(8)
    (_, nearest_distance), *_ = ranked(sql, {"a": 0.5, "b": 0.5})
    for among in (None, ["-1"]):
        keys, reach = told(sql, among)
        assert -1 in keys and reach >= nearest_distance if logged else keys is None


@pytest.mark.parametrize(
    "loosening",
    [
        "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'once'::regclass",  # As a cancelled drop leaves it.
        "ALTER TABLE t ADD UNIQUE USING INDEX once DEFERRABLE",
    ],
)
def test_an_index_that_no_longer_keeps_the_key_unique_closes_the_cells_to_policies(sql, guest, loosening):
    sql.execute("ALTER TABLE t DROP CONSTRAINT t_pkey; CREATE UNIQUE INDEX once ON t (tenant, id)")
    create(sql, key=["tenant", "id"])
    guest.of(8)
    assert told(sql)[0]
    sql.execute(f"RESET ROLE; {loosening}")
    guest.of(8)
    assert told(sql) == (None, None)


@pytest.mark.parametrize(("collation", "serves"), [("", True), ('COLLATE "C"', False)])
def test_an_index_guards_a_key_only_if_it_calls_the_same_texts_equal(sql, guest, collation, serves):
    try:
        sql.execute("CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    except psycopg.errors.FeatureNotSupported:
        pytest.skip("This server lacks ICU.")
    sql.execute(f"""ALTER TABLE t ADD name text COLLATE caseless; UPDATE t SET name = tenant || 'a' || id;
                    CREATE UNIQUE INDEX ON t (name {collation}); CREATE INDEX ON t (name)""")
    create(sql, key="name")
    guest.of(8)
    assert (told(sql)[0] is not None) == serves


@pytest.mark.parametrize(
    ("change", "why"),
    [("DROP CONSTRAINT t_pkey; CREATE INDEX ON t (tenant, id)", "no unique index"), ("ALTER id TYPE numeric", "type")],
)
def test_a_key_that_cannot_serve_under_a_policy_means_a_scan(sql, guest, change, why):
    model, query = create(sql), {"a": 0.5, "b": 0.5}
    sql.execute(f"ALTER TABLE t {change}")
    model.refresh()
    guest.of(8)
    assert nearest(model, query) == ranked(sql, query)[:5]
    assert told(sql) == (None, None)
    status = model.status()
    assert (status.search, status.problem) == ("scan", None) and why in status.reason


def test_a_filter_ignores_a_row_outside_the_model_that_has_the_key_of_one_inside(sql, table):
    sql.execute("""ALTER TABLE t DROP CONSTRAINT t_pkey; CREATE INDEX ON t (tenant, id); CREATE INDEX ON t (y);
                   UPDATE t SET y = id % 100; INSERT INTO t SELECT tenant, id, a, b, brand, now(), 0 FROM t;
                   ANALYZE t""")
    model, query = create(sql, key=["tenant", "id"]), {"a": 0.5, "b": 0.5}
    for bound in (1, 5, 50):
        assert nearest(model, query, filter={"y": {"lt": bound}}) == ranked(sql, query, f"y < {bound}")[:5]


@pytest.mark.parametrize("key", ["0", "NULL"])
def test_a_row_outside_the_model_finds_the_one_inside_that_has_its_key(sql, key):
    sql.execute(f"""CREATE TABLE t (line int, id int, a float8, b float8, y int, deleted_at date);
                    CREATE UNIQUE INDEX ON t (id) WHERE deleted_at IS NULL; CREATE INDEX ON t (id);
                    INSERT INTO t VALUES (1, 0, 0, 0, 7, NULL), (2, 1, 5, 5, 8, NULL), (3, {key}, 0, 0, 9, now())""")
    create(sql, key="id", k=1).predict_table("t", into="p", key="line")
    assert sql.execute("SELECT key, prediction FROM p ORDER BY 1").fetchall() == [(1, 8), (2, 7), (3, 7)]


def test_a_key_that_repeats_under_a_loosened_index_is_refused_at_once(sql, table):
    sql.execute("ALTER TABLE t DROP CONSTRAINT t_pkey; CREATE UNIQUE INDEX once ON t (tenant, id)")
    model = create(sql, key=["tenant", "id"])
    sql.execute("ALTER TABLE t ADD UNIQUE USING INDEX once DEFERRABLE INITIALLY DEFERRED")
    sql.execute("BEGIN; INSERT INTO t VALUES (0, 1, 9, 9)")
    with pytest.raises(InvalidInput, match="not unique"):
        model.neighbors({"a": 9, "b": 9})
    sql.execute("ROLLBACK")


def test_a_job_names_the_grant_that_the_models_own_filter_needs(sql, guest):
    model = create(sql)
    sql.execute(f"REVOKE ALL ON t FROM {guest.name}; GRANT SELECT (tenant, id, a, b, y) ON t TO {guest.name}")
    sql.execute(f"GRANT CREATE ON SCHEMA public TO {guest.name}")
    guest.of(8)
    with pytest.raises(knn_pg.errors.KnnError, match=r"GRANT SELECT \(deleted_at\)"):
        model.predict_table("t", into="p")


def test_no_setting_makes_a_search_tell_of_hidden_rows(sql, guest):
    sql.execute(FILL.format(6001, 60_000))
    sql.execute("UPDATE t SET id = id + 7770000 WHERE tenant <> 0; ANALYZE t")
    create(sql)
    said = []
    sql.add_notice_handler(lambda notice: said.append(f"{notice.message_primary} {notice.message_detail}"))
    guest.of(0)
    sql.execute("""
        SET debug_print_plan = on; SET client_min_messages = debug5; SET plan_cache_mode = force_custom_plan""")
    plan = sql.execute(
        """EXPLAIN (ANALYZE, VERBOSE) SELECT * FROM knn.neighbors('m', '[0.5, 0.5]', filter => '{"y": 1}')"""
    )
    said += [line for (line,) in plan]
    said += sql.execute("SELECT current_setting('knn.question')").fetchone()
    hidden = ("7770", " ".join(str(byte) for byte in b", 7770"))  # Plans spell their constants byte by byte.
    assert len(said) > 10
    assert not [text for text in said if f", {hidden[0]}" in text or hidden[1] in text]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"SELECT policy_secret FROM {stored(sql, 'state')}")
