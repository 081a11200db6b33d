"""Vector columns: wide, mixed with other columns, exact or at a measured recall."""

import numpy as np
import pytest
from answers import fill, keys_of, nearest, on_both_paths, pairs
from psycopg.types.json import Jsonb
from support import force_path
from upkeep import stored

from knn_pg._store import graph
from knn_pg.errors import InvalidInput
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed


@pytest.mark.parametrize(
    ("type", "dims", "metric"),
    [("vector", 3, "chebyshev"), ("halfvec(300)", 300, "cosine"), ("vector(16000)", 16000, "euclidean")],
)
def test_vectors_of_any_width_are_searched_exactly(db, sql, type, dims, metric):
    *vectors, query = np.random.default_rng(0).integers(-8, 8, (41, dims)) / 4
    vectors[:2] = np.zeros(dims), None
    fill(sql, "t", f"id int PRIMARY KEY, v {type}", enumerate(vectors[:30]))
    model = db.create_model("docs", "t", ["v"], metric=metric)
    sql.cursor().executemany("INSERT INTO t VALUES (%s, %s)", [(i, str(vectors[i].tolist())) for i in range(30, 40)])
    expected = Reference({"v": vectors}, range(40), metric=metric).neighbors({"v": query}, 10)
    assert nearest(model, query, 10) == expected
    found = sql.execute(
        "SELECT key::int, distance FROM knn.neighbors('docs', embedding => %s, k => 10)", (str(query.tolist()),)
    )
    assert found.fetchall() == expected
    assert model.explain(query).shares == {"v": 1}
    assert model.status().skipped == 1
    for bad, message in [(query[1:], f"{dims} dimensions"), (query * np.nan, "NaN")]:
        for search in (model.neighbors, lambda row: model.kneighbors(row[None])):
            with pytest.raises(InvalidInput, match=message):
                search(bad)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_extreme_components_never_raise(db, sql, metric):
    vectors = [np.resize([a, b], 40) for a in (0, 1e-44, 1e-25, 1, 1e19, 3e38) for b in (0, 1e-30, -2, -3e38)]
    fill(sql, "t", "id int PRIMARY KEY, v vector(40)", enumerate(vectors))
    model, oracle = db.create_model("m", "t", ["v"], metric=metric), Reference({"v": vectors}, range(24), metric=metric)
    for query in vectors[::3]:
        assert nearest(model, query, 3) == oracle.neighbors({"v": query}, 3)
        assert nearest(model, query, 3, filter={"id": {"gte": 0}}) == oracle.neighbors({"v": query}, 3)


def test_a_mix_with_thousands_of_categories_stays_exact_and_narrow(db, sql):
    rng = np.random.default_rng(0)
    table = {"v": rng.normal(size=(3000, 40)), "price": rng.random(3000), "shop": [f"s{i // 2}" for i in range(3000)]}
    fill(
        sql,
        "t",
        "id int PRIMARY KEY, v vector(40), price float8, shop text",
        zip(range(3000), *table.values(), strict=True),
    )
    weights = {"v": 2, "shop": 3}
    model = db.create_model("m", "t", list(table), feature_weights=weights)
    query = {"v": rng.normal(size=40), "price": 0.5, "shop": "s1234"}
    found = nearest(model, query, 10)
    assert found == Reference(table, range(3000), feature_weights=weights).neighbors(query, 10)
    assert model.transform([query]).shape[1] < 80
    assert model.explain(query).neighbors[2].shares["shop"] == pytest.approx(9 / found[2][1] ** 2)


@pytest.mark.parametrize(
    ("metric", "dims"), [("euclidean", 24), ("manhattan", 24), ("cosine", 24), ("euclidean", 2100)]
)
def test_the_graph_reaches_its_recall_and_always_gives_k_true_rows(db, sql, monkeypatch, metric, dims):
    monkeypatch.setattr(graph, "_PROBES", {1: 200, 10: 100, 30: 30} if dims < 100 else {1: 20, 10: 20})
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(2060, 16)) @ rng.normal(size=(16, dims))).round(2)
    vectors, queries = points[:2000], points[2000 : 2060 if dims < 100 else 2005]
    vectors[:100], vectors[100:110] = vectors[0], 0
    fill(sql, "t", f"id int PRIMARY KEY, v vector({dims})", enumerate(vectors))
    model = db.create_model("m", "t", ["v"], metric=metric, search_recall=0.9)
    assert model.status().search == "hnsw" and model.status().measured_recall >= 0.9
    with sql.transaction():
        sql.execute("SELECT knn.similar('m', '500')")
        used = "SELECT sum(pg_stat_get_xact_numscans(oid)) FROM pg_class WHERE relname ~ '_graph_'"
        assert sql.execute(used).fetchone()[0] > 0
    oracle = Reference({"v": vectors}, range(2000), metric=metric)
    truths = [oracle.distances({"v": query}) for query in queries]

    def recall(k, allowed=slice(None), **scope):
        hits = []
        for query, truth in zip(queries, truths, strict=True):
            found = pairs(model.neighbors(query, k, **scope))
            assert len(set(keys_of(found))) == k and all(truth[key] == d for key, d in found)
            hits += [d <= np.sort(truth[allowed])[k - 1] for _, d in found]
        return np.mean(hits)

    assert min(recall(1), recall(10), recall(25), recall(10, slice(500), filter={"id": {"lt": 500}})) >= 0.9
    force_path(monkeypatch, "sql")
    assert model.kneighbors(queries, 10)[0].tolist() == np.sort(truths)[:, :10].tolist()
    assert [len(model.neighbors(vectors[i], k)) for i, k in ((0, 20), (100, 20), (500, 1200))] == [20, 20, 1200]
    sql.execute("DELETE FROM t WHERE id >= 200")
    assert recall(10, slice(200)) >= 0.9
    if metric == "manhattan":
        sql.execute("INSERT INTO t SELECT 2000 * i + id, v * v FROM t, generate_series(1, 20) i WHERE id < 200")
        assert "measured on 2000 rows" in model.status().problem


def test_the_recall_holds_under_filters_groups_times_and_policies(db, sql, guest, monkeypatch):
    monkeypatch.setattr(graph, "_PROBES", {1: 60, 10: 60, 30: 30, 100: 15})
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(3030, 24)) @ rng.normal(size=(24, 80)) + rng.normal(size=(3030, 80))).round(2)
    vectors, queries, ids = points[:3000], points[3000:], np.arange(3000)
    tenants, sides = np.where(ids % 100 < 70, 0, ids % 100), vectors[:, 0]
    columns = "id int PRIMARY KEY, v vector(80), tenant int, side float8, day int, listed bool, shop int"
    fill(sql, "t", columns, zip(ids, vectors, tenants, sides, ids, (ids % 7 > 0).tolist(), ids % 50, strict=True))
    sql.execute(f"""ANALYZE t; GRANT SELECT ON t TO {guest}; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
                    CREATE POLICY own ON t USING (tenant = 0)""")
    plain = db.create_model("plain", "t", ["v"], search_recall=0.9)
    db.create_model("all", "t", ["v"], same=["tenant"], before="day", where={"listed": True}, search_recall=0.9)
    assert plain.status().search == db.model("all").status().search == "hnsw"
    with sql.transaction():
        sql.execute(f"SET LOCAL ROLE {guest}")
        assert sql.execute("SELECT DISTINCT search, measured_recall FROM knn.status").fetchall() == [("hnsw", None)]
    oracle = Reference({"v": vectors}, ids)
    truths = [oracle.distances({"v": query}) for query in queries]

    def uses_the_graph(model, allowed, filter=None, user="none", **more):
        scans = "SELECT sum(pg_stat_get_xact_numscans(oid)) FROM pg_class WHERE relname ~ '_graph_'"
        asking, hits = "SELECT key::int, distance FROM knn.neighbors(%s, %s, 10, %s)", []
        with sql.transaction():
            sql.execute(f"SET LOCAL ROLE {user}")
            before = sql.execute(scans).fetchone()[0]
            for query, truth in zip(queries, truths, strict=True):
                asked = Jsonb({"v": query.tolist(), **more})
                found = sql.execute(asking, (model, asked, filter and Jsonb(filter))).fetchall()
                assert len(set(found)) == 10 and all(allowed[key] and truth[key] == d for key, d in found)
                hits += [d <= np.sort(truth[allowed])[9] for _, d in found]
            assert np.mean(hits) >= 0.9
            return sql.execute(scans).fetchone()[0] > before

    assert uses_the_graph("plain", ids < 1500, {"id": {"lt": 1500}})
    assert uses_the_graph("plain", sides > 3, {"side": {"gt": 3}})  # Far from most queries.
    assert not uses_the_graph("plain", ids < 30, {"id": {"lt": 30}})
    assert uses_the_graph("plain", tenants == 0, user=guest)
    for user in ("none", guest):
        assert uses_the_graph("all", (tenants == 0) & (ids % 7 > 0) & (ids < 2000), user=user, tenant=0, day=2000)
    assert not uses_the_graph("all", (tenants == 70) & (ids % 7 > 0), tenant=70, day=3000)
    for options in ({"same": ["shop"]}, {"same": ["tenant"], "metric": "manhattan"}):  # No search would ask a graph.
        status = db.create_model("all", "t", ["v"], search_recall=0.9, replace=True, **options).status()
        assert (status.search, status.measured_recall, status.problem) == ("cells", 1, None)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_null_vector_is_imputed_in_rows_and_queries(db, sql, metric):
    rng = np.random.default_rng(0)
    table = {"u": [*rng.random((19, 2)), None], "v": [None, *rng.random((19, 40))]}
    fill(sql, "t", "id int PRIMARY KEY, u vector(2), v vector(40)", zip(range(20), *table.values(), strict=True))
    for names in (["v"], ["u", "v"]):
        model = db.create_model("m", "t", names, metric=metric, missing="impute", replace=True)
        oracle = Reference({name: table[name] for name in names}, range(20), metric=metric, missing="impute")
        query = {"u": [1, 0], "v": None if "u" in names else table["v"][1]}  # A query must hold some value.
        expected = oracle.neighbors(query, 6)
        assert nearest(model, query, 6) == expected
        assert [each.key for each in model.explain(query, 6).neighbors] == keys_of(expected)
    assert len(model.similar(0)) == 5


def test_a_table_of_vectors_and_tags_is_scored(db, sql):
    sql.execute("""CREATE TABLE t AS SELECT i id, ARRAY[i, 1]::halfvec(2) v, ARRAY[i % 3 + 0.10, NULL] tags, i / 2.0 y
                   FROM generate_series(1, 30) i; ALTER TABLE t ADD PRIMARY KEY (id)""")
    sql.execute("UPDATE t SET v = NULL WHERE id = 30")
    model = db.create_model("m", "t", ["v", "tags"], "y", categorical=["tags"])
    assert on_both_paths(lambda: model.predict_table("t", "out", replace=True).skipped) == 1
    assert sql.execute("""SELECT count(*) FROM out JOIN t ON id = key WHERE CASE WHEN v IS NOT NULL THEN
                          prediction = knn.regress('m', to_jsonb(t), exclude => ARRAY[id::text]) END""").fetchone() == (
        29,
    )


@pytest.mark.parametrize("mode", ["relaxed_order", "strict_order"])
def test_session_iterative_scan_changes_no_result(db, sql, mode):
    """It is on by default from pgvector 1.0."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(3040, 24)) @ random.normal(size=(24, 64))
    fill(sql, "t", "id int PRIMARY KEY, v vector(64)", enumerate(vectors[:3000]))
    assert db.create_model("m", "t", ["v"], k=10, search_recall=0.8).status().search == "hnsw"
    index_table = stored(sql, "rows")
    sql.execute(f"ALTER TABLE {index_table} SET (autovacuum_enabled = off); DELETE FROM t WHERE id % 3 > 0")

    def search_all(setting):
        with sql.transaction():
            sql.execute(f"SET LOCAL hnsw.iterative_scan = {setting}")
            search = "SELECT key FROM knn.neighbors('m', embedding => %s)"
            results = [sql.execute(search, [str(query.tolist())]).fetchall() for query in vectors[3000:]]
            assert sql.execute("SHOW hnsw.iterative_scan").fetchone() == (setting,)
            return results

    assert search_all(mode) == search_all("off")
