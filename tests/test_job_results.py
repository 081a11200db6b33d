"""Missing values in duplicates, outliers by distance, and jobs that return an Arrow table."""

import asyncio
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import knn_pg
from knn_pg import aio
from knn_pg.cli import main
from knn_pg.errors import InvalidInput

pytestmark = pytest.mark.installed

JOBS = {"predict": {"table": "t"}, "neighbors": {"k": 2}, "duplicates": {"radius": 2}, "outliers": {}, "impute": {}}


def list_rows(table):
    return [tuple(row.values()) for row in table.to_pylist()]


def find_duplicates(sql, model, **options):
    written = model.duplicates_table("out", replace=True, **options)
    return sql.execute("SELECT * FROM out ORDER BY 1").fetchall(), written.skipped


@pytest.mark.parametrize("missing", ["skip", "impute"])
@pytest.mark.parametrize(
    ("sql_type", "present", "absent"),
    [
        ("text", "'a'", "NULL"),
        ("float8", "1", "NULL"),
        ("float8", "1", "'NaN'"),
        ("text[]", "'{a}'", "NULL"),
        ("text[]", "'{a}'", "'{}'"),
        ("vector(2)", "'[1,2]'", "NULL"),
    ],
)
def test_rows_that_lack_most_features_are_not_duplicates(db, sql, sql_type, present, absent, missing):
    complete, sparse, empty = f"'x', {present}, {present}", f"'x', {absent}, {absent}", f"NULL, {absent}, {absent}"
    values = ", ".join(f"({row})" for row in [complete] * 2 + [sparse] * 2 + [empty] * 3)
    sql.execute(f"""CREATE TABLE t (id serial PRIMARY KEY, city text, email {sql_type}, phone {sql_type});
                    INSERT INTO t (city, email, phone) VALUES {values}""")
    model = db.create_model("m", "t", ["city", "email", "phone"], missing=missing)
    assert find_duplicates(sql, model) == find_duplicates(sql, model, radius=100) == ([(1, 1), (2, 1)], 5)
    assert find_duplicates(sql, model, exclude=[2, 3]) == ([], 4)


def test_rows_with_half_of_their_features_are_compared(db, sql):
    db.load(pd.DataFrame({"email": [None] * 3 + ["a", "a"], "phone": [None] * 5, "name": "n"}), "t")
    assert find_duplicates(sql, db.create_model("m", "t", ["email", "phone"])) == ([(4, 4), (5, 4)], 3)
    model = db.create_model("n", "t", ["email", "name"], feature_weights={"name": 0})
    assert find_duplicates(sql, model) == ([(4, 4), (5, 4)], 3)


def test_location_counts_as_one_feature(db, sql):
    places = {
        "name": ["a", "a", None, None],
        "lat": [None, None, 1, 1],
        "lon": [5, 6, 2, 2],
        "city": ["c", "c"] + [None] * 2,
    }
    db.load(pd.DataFrame(places), "t")
    model = db.create_model("m", "t", ["name", "city"], location=["lat", "lon"], missing="impute")
    assert find_duplicates(sql, model) == ([(1, 1), (2, 1)], 2)


@pytest.mark.parametrize("options", [{}, {"before": "day"}])
def test_sparse_rows_do_not_link_other_rows(db, sql, options):
    rng = np.random.default_rng(0)
    x = np.repeat([[-1.0, 0, 0], [1.0, 0, 0]], 40, axis=0) + rng.normal(size=(80, 3)) * 0.01
    x = np.vstack([x, np.tile([np.nan, np.nan, 0], (20, 1))])  # Imputed, these lie between the two clusters.
    db.load(pd.DataFrame(x, columns=list("abc")).assign(day=rng.permutation(100)), "t")
    model = db.create_model("m", "t", list("abc"), scaling="none", missing="impute", **options)
    groups = connected_components(cdist(x[:80], x[:80]) <= 1.2)[1]
    expected = [(index + 1, np.argmax(groups == group) + 1) for index, group in enumerate(groups)]
    assert find_duplicates(sql, model, radius=1.2) == (expected, 20) and groups.max() == 1


def test_imputed_mean_does_not_equal_an_actual_value(db, sql):
    frame = pd.DataFrame({"name": list("aaaabb"), "age": [30, None, 30, None, 20, 40], "day": [1, 2, 2, 2, 1, 2]})
    db.load(frame, "t")
    model = db.create_model("m", "t", ["name", "age"], missing="impute")
    assert find_duplicates(sql, model) == ([(1, 1), (2, 2), (3, 1), (4, 2)], 0)
    model = db.create_model("n", "t", ["name", "age"], missing="impute", before="day")
    assert find_duplicates(sql, model) == ([(1, 1), (3, 1)], 0)


def test_distance_outliers_equal_scikit_learn(db, dsn, capsys):
    x = np.random.default_rng(1).standard_t(3, (200, 3))
    db.load(pd.DataFrame(np.vstack([x, [np.nan, 0, 0]]), columns=list("abc")), "t")
    model = db.create_model("m", "t", list("abc"))
    distances, _ = NearestNeighbors(n_neighbors=7).fit(StandardScaler().fit_transform(x)).kneighbors()
    *scores, missing_score = model.outliers_table(k=7, method="distance")["score"].to_pylist()
    assert scores == pytest.approx(distances.mean(axis=1), rel=1e-6) and missing_score is None
    assert main(["outliers", "m", "-k", "7", "--method", "distance", "--format", "json", "--dsn", dsn]) == 0
    assert [row["score"] for row in json.loads(capsys.readouterr().out)] == sorted(scores, reverse=True)[:10]
    pair_distance = model.similar(1, among=[2])[0].distance
    assert list_rows(model.outliers_table(method="distance", among=[1, 2])) == [(1, pair_distance), (2, pair_distance)]
    with pytest.raises(InvalidInput, match="method must be 'lof' or 'distance', got 'knn'"):
        model.outliers_table(method="knn")


@pytest.mark.parametrize(
    "key", ["i", "md5(i::text)", "md5(i::text)::uuid", "date '2024-01-01' + i", "round(i / 8.0, 3)"]
)
def test_job_without_into_returns_the_rows_of_its_table(db, sql, guest, key):
    sql.execute(f"""
        CREATE TABLE t AS
        SELECT {key} AS id, nullif(i, 3)::bigint AS n, nullif(i % 4, 1)::real AS r, nullif(i % 3, 0)::text AS kind,
               CASE WHEN i <> 5 THEN timestamptz '2024-01-01Z' + i * interval '1 hour' END AS at,
               CASE WHEN i <> 6 THEN ARRAY[i % 2, 7] END AS tags, i % 2 = 0 AS label
        FROM generate_series(1, 30) i;
        ALTER TABLE t ADD PRIMARY KEY (id); GRANT SELECT ON t TO {guest}""")
    model = db.create_model("m", "t", ["n", "r", "kind", "at", "tags"], "label", missing="skip")
    for job, options in JOBS.items():
        written = getattr(model, f"{job}_table")(into=job, **options)
        cursor = sql.execute(f"SELECT * FROM {job} ORDER BY 1, 2", binary=True)
        sql.execute(f"SET ROLE {guest}; SET default_transaction_read_only = on; SET DateStyle = German")
        table = getattr(knn_pg.connect(sql).model("m"), f"{job}_table")(**options)
        sql.execute("RESET ROLE; RESET ALL")
        assert table.column_names == [column.name for column in cursor.description]
        assert list_rows(table) == cursor.fetchall() != []
        assert table.schema.metadata == {b"skipped": b"%d" % written.skipped}
        assert len(table.to_pandas()) == written.rows


def test_arrow_result_has_typed_columns_even_without_rows(db, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x float8, v vector(2))")
    model = db.create_model("m", "t", ["x", "v"], scaling="none")
    assert model.neighbors_table().schema.types == [pa.int32(), pa.int32(), pa.int32(), pa.float64()]
    assert model.impute_table().schema.types == [pa.int32(), pa.float64(), pa.list_(pa.float32())]
    sql.execute("INSERT INTO t VALUES (1, 1, '[1,0]'), (2, 2, '[0,1]'), (3, 3, NULL)")
    assert model.impute_table()["v"].to_pylist() == [[1, 0], [0, 1], [0.5, 0.5]]
    with pytest.raises(InvalidInput, match="into="):
        model.impute_table(replace=True)


def test_aio_and_the_shell_need_no_write_privilege(db, sql, dsn, capsys):
    db.load(pd.DataFrame({"x": [1, 5, 5, 1, 9]}), "t")
    db.create_model("m", "t", ["x"])
    sql.execute(f"ALTER DATABASE {sql.info.dbname} SET default_transaction_read_only = on")
    expected = [(1, 1), (2, 2), (3, 2), (4, 1)]

    async def run_job():
        async with await aio.connect(dsn) as async_db:
            return await (await async_db.model("m")).duplicates_table()

    assert list_rows(asyncio.run(run_job())) == expected
    assert main(["duplicates", "m", "--format", "json", "--dsn", dsn]) == 0
    assert [row["key"] for row in json.loads(capsys.readouterr().out)] == [1, 4, 2, 3]
