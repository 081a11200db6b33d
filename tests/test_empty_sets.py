"""The empty set is as far from a set as a disjoint one of that set's size, and at 0 from another empty one."""

import json

import numpy as np
import pytest
from answers import fill, nearest, pairs
from support import index_use
from tables import METRICS

from knn_pg._engine.index import Index
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed


@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_empty_set_ties_with_disjoint_set(db, sql, metric, p):
    sets = [[1, 2, 3, 4, 5], [1, 2, 6, 7, 8], [], None, [11, 12, 13, 14, 15], [None]]
    fill(sql, "t", "id int PRIMARY KEY, tags int[]", enumerate(sets, 1))
    model = db.create_model("m", "t", ["tags"], metric=metric, p=p)
    distances = dict(pairs(model.similar(1)))
    assert list(distances) == [2, 3, 4, 5, 6]
    assert distances[3] == distances[4] == distances[5] == distances[6]
    assert distances[2] < distances[3] or metric == "chebyshev"
    for empty in ([], None):
        expected = [(3, 0), (4, 0), (6, 0), (1, distances[5]), (2, distances[5])]
        assert nearest(model, {"tags": empty}) == expected


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("metric", "p"), METRICS[:6])
def test_indexes_find_exact_neighbors_among_empty_sets(db, sql, monkeypatch, metric, p, compiled):
    monkeypatch.setattr(Index, "_is_small", lambda *_: not compiled)
    rng = np.random.default_rng(0)
    sets = [set(rng.choice(12, size, replace=False).tolist()) for size in rng.choice([0, 0, 1, 3, 9], 600)]
    table = {"x": rng.normal(size=600).tolist(), "y": rng.normal(size=600).tolist(), "tags": sets}
    rows = list(zip(range(600), table["x"], table["y"], map(list, sets), strict=True))
    fill(sql, "t", "id int PRIMARY KEY, x float8, y float8, tags int[]", rows[:500])
    options = {"metric": metric, "p": p, "scaling": "none", "feature_weights": {"tags": 2}}
    model = db.create_model("m", "t", list(table), **options)
    sql.cursor().executemany("INSERT INTO t VALUES (%s, %s, %s, %s)", rows[500:])  # SQL computes their sketches.
    sql.execute("SELECT knn.maintain()")
    oracle = Reference(table, range(600), **options)
    for tags in ([], [3], [99], [1, 2, 50, 51]):
        query = {"x": 0.3, "y": -1, "tags": tags}
        assert nearest(model, query, 150) == oracle.neighbors(query | {"tags": set(tags)}, 150)
        assert nearest(model, query, 5) == oracle.neighbors(query | {"tags": set(tags)}, 5)
        assert index_use(sql, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(query)) == "cells"
        assert sum(model.explain(query).shares.values()) == pytest.approx(1)
