"""A model that is larger than the client's memory gives the answers of one that fits."""

import gc
import tempfile

import numpy as np
import pytest
from support import force_path
from tables import DIMS, KINDS, METRICS, SHAPES, as_rows, make_table

import knn_pg
from knn_pg._batch.shards import OnDisk, ShardedIndex
from knn_pg._engine.groups import GroupedIndex
from knn_pg._math import disk
from knn_pg._math.scaling import Space
from knn_pg._recipe.recipe import Feature, Recipe

ITEMS = """
CREATE EXTENSION vector; SELECT setseed(0.5);
CREATE TABLE t AS
SELECT i * 7919 % 2503 AS id, 'k' || md5(i::text) AS code, round(random() * 30) / 4 AS a,
       CASE WHEN i % 40 > 0 THEN round(random() * 9) END AS b, nullif(chr(97 + i % 5), 'e') AS kind,
       ARRAY['t' || i % 3, 'u' || i % 2] AS tags, ARRAY[i % 4, 1]::vector(2) AS v, least(i % 9, 3) AS shop,
       i % 50 AS day, 'c' || (random() * i / 600)::int AS label
FROM generate_series(1, 2500) i;
ALTER TABLE t ADD PRIMARY KEY (id), ADD UNIQUE (code)
"""


def with_little_memory(patch):
    patch.setenv("KNN_PG_MEMORY_MB", "0.2")
    patch.setattr(disk, "_BLOCK", 12_000)
    patch.setattr("knn_pg._store.contents._BYTES_AT_ONCE", 100_000)


@pytest.mark.parametrize("shape", SHAPES)
def test_shards_find_what_one_index_finds(shape):
    rng = np.random.default_rng(len(shape))
    table, groups, allowed = make_table(shape, rng, 500), rng.choice([-(2**63), 5, 5, 5, 9], 500), rng.random(500) < 0.5
    features = tuple(Feature(name, kind=KINDS.get(name, "number"), dims=DIMS.get(name, 1)) for name in table)
    for (metric, p), same in zip(METRICS, [None, groups, None, None, groups, None, None], strict=True):
        space = Space.fit(Recipe(features, metric=metric, p=p), as_rows(table))
        rows = space.prepare(as_rows(table))
        sharded = ShardedIndex(space, rows.take, rows.complete(), same, False, OnDisk(), most_rows=70)
        asking = np.flatnonzero(rows.complete())[:40]
        queries, own = rows.take(asking), None if same is None else same[asking]
        for search in ((queries, 4, own), (queries, 90, own, allowed), (queries, 9, own, None, 0.4)):
            np.testing.assert_array_equal(sharded.search(*search), GroupedIndex(space, rows, same).search(*search))


@pytest.mark.parametrize(
    "options",
    [
        {"features": ["a", "b", "kind", "tags", "v"], "key": "code", "same": "shop", "missing": "impute"},
        {"features": ["a", "b"], "before": "day", "scaling": "learned", "adjust": True},
    ],
)
def test_a_build_and_every_job_give_the_same_from_disk(db, sql, monkeypatch, options):
    sql.execute(ITEMS)
    force_path(monkeypatch, "process")
    jobs = {"neighbors": {"k": 3}, "duplicates": {"radius": 0.2}, "outliers": {"k": 9}, "impute": {}}

    def answers(name):
        model = db.create_model(name, "t", target="label", **options)
        for job, asked in (jobs | {"predict": {"table": "t"}}).items():
            getattr(model, f"{job}_table")(into="out", replace=True, filter={"id": {"gt": 99}}, **asked)
            yield sorted(sql.execute("TABLE out", prepare=False), key=str)
        yield list(sql.execute(f"SELECT n.* FROM t, knn.neighbors('{name}', to_jsonb(t)) n WHERE id < 9 AND b > 0"))
        yield model._handle.cache is None

    *wanted, not_kept = answers("whole")
    assert all(wanted) and not not_kept
    with_little_memory(monkeypatch)
    gc.collect()
    gc.disable()
    try:
        assert list(answers("sharded")) == [*wanted, True]
        assert not disk._mappings, "the files go when the call ends, not when the garbage is next collected"
    finally:
        gc.enable()


def test_the_allowance_holds_and_a_full_disk_is_named_and_writes_nothing(db, sql, monkeypatch, tmp_path):
    sql.execute(ITEMS)
    model = db.create_model("m", "t", ["a", "b"], index=False)
    monkeypatch.setenv("KNN_PG_MEMORY_MB", "0.2")
    model.outliers_table("odd")
    assert not model._handle.checked, "rows beyond the allowance are not kept, however narrow they are"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(knn_pg.KnnError, match="TMPDIR"):
        model.neighbors_table("out")
    monkeypatch.setenv("KNN_PG_MEMORY_MB", "2 GB")
    with pytest.raises(knn_pg.InvalidInput, match="megabytes"):
        model.neighbors_table("out")
    assert sql.execute("SELECT to_regclass('out')").fetchone() == (None,)
