"""Each shortcut that a search can take is taken here, and gives the answer of brute force."""

import numpy as np
import pytest
from answers import pairs
from shapes import distances, nearest, searched, store, vectors
from support import rows_read
from upkeep import count, stored

import knn_pg
from knn_pg._engine import walk
from knn_pg._engine.index import Index
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._recipe.recipe import Feature, Recipe

pytestmark = pytest.mark.installed


def build(sql, x, metric="euclidean"):
    store(sql, x)
    return knn_pg.connect(sql).create_model("m", "t", ["v"], metric=metric)


def check(sql, x, queries, metric="euclidean", ks=(1, 10)):
    for query in queries:
        far = distances(x, query, metric)
        for k in ks:
            assert searched(sql, query, k) == nearest(far, k)
        within = nearest(far, 8)[-1][1]
        assert searched(sql, query, 30, radius=within) == nearest(far, 30, radius=within)


def sketch_type(sql):
    return "halfvec" if count(sql, f"{stored(sql, 'rows')} WHERE halfvec IS NOT NULL") else "vector"


@pytest.mark.parametrize(
    ("dims", "metric"), [(80, "euclidean"), (80, "cosine"), (24, "euclidean"), (24, "manhattan"), (24, "chebyshev")]
)
def test_a_sweep_is_exact(sql, dims, metric):
    x = vectors("noise", 30_000, dims)
    build(sql, x, metric)
    sweeps = f"SELECT pg_stat_get_xact_numscans('{stored(sql, 'rows')}'::regclass)"
    with sql.transaction():
        before = sql.execute(sweeps).fetchone()
        check(sql, x, vectors("noise", 2, dims, seed=1), metric)
        assert sql.execute(sweeps).fetchone() > before
    check(sql, x, x[:1], metric, ks=[1000])


def test_measuring_the_likeliest_first_spares_most_rows(sql):
    x = vectors("tails", 20_000, 80)
    build(sql, x)
    assert searched(sql, x[0], 5) == nearest(distances(x, x[0]), 5)
    assert 5 < rows_read(sql, "t", lambda: searched(sql, x[0], 5)) < 150


@pytest.mark.parametrize(("shape", "metric"), [("offset", "euclidean"), ("zeros", "cosine"), ("twins", "euclidean")])
def test_half_sketches_hold_through_merges_and_splits(sql, shape, metric):
    x = vectors(shape, 5000, 80)
    build(sql, x, metric)
    drifted = np.vstack([vectors("flat", 2000, 80, seed=1) + 40, vectors("noise", 100, 80) * 1e5])
    cells = count(sql, stored(sql, "cells"))
    store(sql, drifted, first=len(x))
    x = np.vstack([x, drifted])
    check(sql, x, [x[0], x[5500], x[-1], 0 * x[0]], metric)
    assert count(sql, stored(sql, "cells")) > cells
    assert (sketch_type(sql), count(sql, stored(sql, "log"))) == ("halfvec", 0)


def test_rows_beyond_the_range_of_half_sketches_are_found(sql):
    """They lie between the rows that the fit samples, and are sketched in Python but asked for in SQL."""
    x = vectors("flat", 20_000, 80)
    x[1:11] = x[1] * 1e10 + vectors("noise", 10, 80) * 1e3
    build(sql, x)
    assert sketch_type(sql) == "halfvec"
    check(sql, x, x[1:11], ks=[1, 3])


def test_distances_whose_squares_overflow_float32_are_found(sql):
    x = vectors("outliers", 5000, 80)
    build(sql, x)
    check(sql, x, x[np.argsort(-np.abs(x).max(axis=1))[:8]])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("shape", ["noise", "tails", "outliers", "offset", "tiny", "twins", "zeros"])
@pytest.mark.sampled
def test_wide_vectors_are_measured_in_float64(sql, shape, metric):
    x = vectors(shape, 400, 300)
    build(sql, x, metric)
    assert searched(sql, x[0], len(x)) == nearest(distances(x, x[0], metric), len(x))


def test_a_filter_is_exact_whether_or_not_as_few_rows_match_as_the_planner_expects(sql):
    x = vectors("noise", 20_000, 8)
    build(sql, x, "cosine")
    far, keys = distances(x, x[7], "cosine"), np.arange(len(x))
    assert searched(sql, x[7], 5, {"part": 7}, exclude=[7]) == nearest(far, 5, (keys % 200 == 7) & (keys != 7))
    assert rows_read(sql, stored(sql, "rows"), lambda: searched(sql, x[7], 5, {"part": 7})) == 0
    sql.execute("ALTER TABLE t ADD flag int DEFAULT 0; ANALYZE t; UPDATE t SET flag = 1 WHERE id >= 16000")
    assert searched(sql, x[7], 5, {"flag": 1}) == nearest(far, 5, keys >= 16000)


@pytest.mark.parametrize(("key", "same"), [("id", None), (["part", "id"], ["side"])])
def test_among_long_vectors_the_sketches_of_the_matching_rows_choose_first(sql, guest, key, same):
    x, keys = vectors("tails", 4000, 520), np.arange(4000)
    store(sql, x[:3900])
    sql.execute(f"""
        ALTER TABLE t ADD side bool GENERATED ALWAYS AS (id % 2 = 0) STORED, ADD UNIQUE (part, id),
            ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON t USING (part NOT IN (4, 6)); GRANT SELECT ON t TO {guest}; ANALYZE t""")
    model = knn_pg.connect(sql).create_model("m", "t", ["v"], key=key, same=same, metric="cosine")
    x[[2, 4, 198]], x[3904] = x[8] + 1e-3, x[8]  # The index knows none of these.
    store(sql, x[3900:3910], 3900)
    sql.execute("UPDATE t SET v = %s::real[] WHERE id IN (2, 4, 198)", [x[2].tolist()])
    sql.execute("DELETE FROM t WHERE id = 8")
    far, there = distances(x, x[8], "cosine"), (keys < 3910) & (keys != 8) & (keys % 2 == 0 if same else True)
    query, chosen = {"v": x[8]} | ({"side": True} if same else {}), keys % 200 < 45
    spelled = [(int(id % 200), int(id)) if same else int(id) for id in keys]
    listed = [spelled[id] for id in keys[chosen & (keys < 3910)]]
    sketches = stored(sql, "rows")
    for role, seen in (("none", there), (guest, there & ~np.isin(keys % 200, (4, 6)))):
        sql.execute(f"SET ROLE {role}")
        for narrowed in ({"filter": {"part": {"lt": 45}}}, {"among": listed}):

            def ask(narrowed=narrowed, seen=seen):
                found = model.neighbors(query, 300, exclude=spelled[:1], **narrowed)
                right = nearest(far, 300, seen & chosen & (keys > 0))
                assert pairs(found) == [(spelled[id], distance) for id, distance in right]

            assert 400 < rows_read(sql, sketches, ask) < 2 * len(listed)


def compiled_index(x, metric="euclidean"):
    recipe = Recipe((Feature("v", kind="vector", dims=x.shape[1]),), metric=metric)
    index = Index(Space.fit(recipe, as_rows(x)), as_rows(x))
    index._compiled()
    return index


def as_rows(x):
    return Rows.of(np.empty((len(x), 0)), vectors=[x])


def check_batch(index, x, queries, k, metric="euclidean", allowed=None):
    found = index.search(as_rows(queries), k, allowed)
    for query, positions, far in zip(queries, found.positions, found.distances, strict=True):
        right = nearest(distances(x, query, metric), k, True if allowed is None else allowed)
        assert list(zip(positions, far, strict=True)) == right


def test_twins_are_passed_over_anew_for_each_k_and_mask():
    x = vectors("twins", 20_000, 12)
    index, odd = compiled_index(x), np.arange(len(x)) % 2 == 1
    for k, allowed in [(1, None), (200, None), (3, odd), (3, ~odd), (3, None), (90, odd), (90, odd)]:
        check_batch(index, x, x[:5], k, allowed=allowed)
    assert len(index._compiled()._findable(1, None)._positions) < 400, "no answer shows that they were passed over"


@pytest.mark.parametrize(("dims", "metric"), [(40, "euclidean"), (80, "cosine"), (40, "manhattan"), (40, "chebyshev")])
def test_queries_that_sweep_together_are_exact(monkeypatch, dims, metric):
    scratch = walk.Scratch.new()
    monkeypatch.setattr(walk.Scratch, "new", lambda: scratch)
    x = vectors("noise", 20_000, dims)
    index = compiled_index(x, metric)
    for queries, k in [(6, 1), (7, 10), (8, 1000)]:  # Every remainder of three.
        scratch.block[:] = -1
        check_batch(index, x, vectors("noise", queries, dims, seed=1), k, metric)
        assert np.count_nonzero(scratch.block >= 0) == queries


def test_nearly_parallel_vectors_rank_as_their_sums_in_order_do():
    x = vectors("offset", 5000, 65)
    check_batch(compiled_index(x, "cosine"), x, x[:40], 10, "cosine")
