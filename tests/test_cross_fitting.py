"""predict_table on a model's own table is not helped by a row's own target, its group or its future."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import knn_pg
from knn_pg._engine import exclusion
from knn_pg._jobs import own_table
from knn_pg._math import disk

pytestmark = pytest.mark.installed

ROW_COUNT = 240
FEATURES = ["customer", "x"]
SHAPE_OPTIONS = [{"scaling": "learned"}, {"adjust": True}, {"scaling": "stretched", "adjust": True}]


def make_orders(row_count=ROW_COUNT):
    """Each customer has three rows, and its effect is half the variance of y."""
    rng = np.random.default_rng(0)
    customers = rng.permutation(row_count) // 3
    y = rng.normal(size=row_count // 3)[customers] + rng.normal(size=row_count)
    columns = {"customer": [f"c{each}" for each in customers], "x": rng.normal(size=row_count), "y": y}
    return pd.DataFrame(columns).assign(day=np.arange(row_count) // 2, shop=np.arange(row_count) % 2, is_high=y > 0)


@pytest.fixture(autouse=True)
def orders_table(db):
    db.load(make_orders(), "orders")


def predict_orders(model, table="orders", **options):
    """Return the last output column, which is the prediction or its probability, ordered by key."""
    return model.predict_table(table, **options).columns[-1].to_numpy()


def predict_in_sql(sql, exclude):
    query = f"SELECT knn.regress('m', to_jsonb(o), exclude => {exclude}) FROM orders o ORDER BY id"
    return np.array([prediction for (prediction,) in sql.execute(query)], float)


@pytest.mark.parametrize(
    ("options", "condition"),
    [
        ({}, "id = 100"),
        ({"before": "day"}, "day >= 60"),
        ({"before": "day"}, "day >= 1"),
        ({"groups": "customer"}, "customer = 'c7'"),
        ({"groups": "shop"}, "shop = 1"),
        ({"groups": "shop", "before": "day"}, "day >= 60 OR shop = 1"),
    ],
)
@pytest.mark.parametrize("target", ["y", "is_high"])
def test_prediction_does_not_depend_on_own_target_group_or_future(db, sql, options, condition, target):
    model = db.create_model("m", "orders", FEATURES, target, scaling="stretched", adjust=True, k=9, **options)
    arguments = {"probability_of": True} if target == "is_high" else {}
    expected = predict_orders(model, **arguments)
    changed = sql.execute(
        f"UPDATE orders SET y = y * 9 + 50, is_high = NOT is_high WHERE {condition} RETURNING id, day, shop"
    )
    ids, days, shops = np.array(changed.fetchall()).T
    if "before" in options:  # Later rows may use the changed targets of earlier ones.
        ids = ids[(days <= 60) & (shops == 1)] if "groups" in options else ids[days == days.min()]
    model.refresh()
    actual = predict_orders(model, **arguments)
    np.testing.assert_allclose(actual[ids - 1], expected[ids - 1], rtol=1e-12)
    assert not np.isnan(actual[ids - 1]).all() and not np.allclose(actual, expected, equal_nan=True)


@pytest.mark.parametrize(
    "options", [*SHAPE_OPTIONS, {"scaling": "learned", "before": "day"}, {"scaling": "learned", "groups": "customer"}]
)
def test_score_on_own_table_is_close_to_cross_validation(db, options):
    orders = make_orders(1500)
    db.load(orders, "many_orders")
    model = db.create_model("m", "many_orders", FEATURES, "y", k=8, **options)
    predictions = predict_orders(model, "many_orders")[10:]
    assert r2_score(orders.y[10:], predictions) == pytest.approx(model.evaluate().r2, abs=0.07)


@pytest.mark.parametrize("max_overfetch", [1, 256])
@pytest.mark.parametrize(
    "options",
    [
        {"features": ["x"]},
        {"features": ["day"], "same": "shop", "weights": "kernel"},
        {"features": ["shop"], "before": "day"},
    ],
)
def test_every_row_of_another_group_votes(db, sql, monkeypatch, max_overfetch, options):
    monkeypatch.setattr(exclusion, "_MAX_OVERFETCH", max_overfetch)
    monkeypatch.setattr(own_table, "VALUES_AT_ONCE", 1)
    sql.execute("UPDATE orders SET customer = NULL WHERE id % 40 = 0")
    sql.execute("UPDATE orders SET y = NULL WHERE id % 17 = 0")
    model = db.create_model("m", "orders", target="y", groups="customer", where={"id": {"lte": 230}}, **options)
    expected = predict_in_sql(sql, "ARRAY(SELECT id FROM orders WHERE customer IS NOT DISTINCT FROM o.customer)")
    np.testing.assert_allclose(predict_orders(model), expected)


@pytest.mark.parametrize("options", [{}, {"before": "day"}, {"groups": "shop"}])
@pytest.mark.parametrize("target", ["y", "is_high"])
def test_table_that_shrank_to_one_row_or_none(db, sql, options, target):
    model = db.create_model("m", "orders", FEATURES, target, scaling="learned", adjust=True, **options)
    sql.execute("DELETE FROM orders WHERE id > 1")
    assert np.isnan(predict_orders(model)).tolist() == [True]
    sql.execute("UPDATE orders SET y = NULL, is_high = NULL")
    assert np.isnan(predict_orders(model)).tolist() == [True]
    sql.execute("DELETE FROM orders")
    assert not len(predict_orders(model))


def test_composite_key_location_vector_and_tags_under_row_security(db, sql, guest):
    sql.execute(f"""
        ALTER TABLE orders ADD lat float8, ADD lon float8, ADD v vector(2), ADD tags text[], ADD UNIQUE (customer, id);
        UPDATE orders SET (lat, lon, v, tags) = (x, id % 7, ARRAY[x, 1], ARRAY[shop]);
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON orders USING (shop = 0);
        GRANT SELECT ON orders TO {guest}""")
    options = {"key": ["customer", "id"], "location": ["lat", "lon"], "scaling": "learned", "shared_fit": True}
    db.create_model("m", "orders", [*FEATURES, "v", "tags"], "is_high", auto=True, before="day", **options)
    sql.execute(f"SET ROLE {guest}")
    probabilities = predict_orders(knn_pg.connect(sql).model("m"))
    assert len(probabilities) == ROW_COUNT / 2 and np.isnan(probabilities).sum() == 1
    assert np.nanmin(probabilities) >= 0.5 and np.nanmax(probabilities) < 1


def test_row_that_lacks_a_feature_is_skipped(db, sql):
    sql.execute("UPDATE orders SET x = NULL WHERE id = 3")
    for target in ("y", "is_high"):
        model = db.create_model(target, "orders", FEATURES, target, adjust=True)
        assert np.flatnonzero(np.isnan(predict_orders(model))).tolist() == [2]
        assert model.predict_table("orders", f"predicted_{target}").skipped == 1


def test_row_without_target_uses_the_stored_shapes(db, sql):
    sql.execute("UPDATE orders SET y = NULL WHERE id <= 20")
    model = db.create_model("m", "orders", FEATURES, "y", scaling="learned", adjust=True)
    np.testing.assert_allclose(predict_orders(model)[:20], predict_in_sql(sql, "NULL")[:20])


@pytest.mark.parametrize("options", [{}, {"groups": "shop"}])
def test_result_is_the_same_by_any_name_key_filter_or_cluster(db, sql, options):
    distributed = pytest.importorskip("distributed")
    sql.execute("ALTER TABLE orders ADD code bigint GENERATED ALWAYS AS (-id) STORED")
    model = db.create_model("m", "orders", FEATURES, "y", scaling="learned", adjust=True, **options)
    expected = predict_orders(model)
    for name in ("public.orders", '"public"."orders"', "ORDERS"):
        np.testing.assert_array_equal(predict_orders(model, name), expected)
    np.testing.assert_array_equal(predict_orders(model, key="code")[::-1], expected)
    np.testing.assert_array_equal(predict_orders(model, filter={"day": {"gte": 0}}), expected)
    filtered = predict_orders(model, filter={"id": {"lte": 50}})
    np.testing.assert_array_equal(predict_orders(model, among=range(1, 51)), filtered)
    assert not np.allclose(filtered, expected)
    with distributed.Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None, protocol="inproc://"
    ) as client:
        np.testing.assert_allclose(predict_orders(model, client=client), expected)
    assert model.predict_table("orders", "predictions").rows == ROW_COUNT


@pytest.mark.parametrize("options", [{}, {"groups": "customer"}, {"before": "day"}])
def test_result_is_the_same_from_disk(db, dsn, monkeypatch, options):
    expected = predict_orders(db.create_model("m", "orders", FEATURES, "y", scaling="learned", adjust=True, **options))
    monkeypatch.setattr(disk, "allowance", lambda: 20_000)
    with knn_pg.connect(dsn) as other:
        np.testing.assert_allclose(predict_orders(other.model("m")), expected)


@pytest.mark.parametrize("expression", ["day + 1800000000000000000", "day + 1e30", "date '2024-01-01' + day::int"])
def test_periods_depend_only_on_the_order_of_before(db, sql, expression):
    sql.execute("UPDATE orders SET day = NULL WHERE id = 50")
    sql.execute(f"CREATE VIEW timed_orders AS SELECT *, {expression} AS event_time FROM orders")
    options = {"key": "id", "scaling": "learned", "adjust": True, "replace": True}
    predictions = [
        predict_orders(db.create_model("m", "timed_orders", FEATURES, "y", before=column, **options), "timed_orders")
        for column in ("day", "event_time")
    ]
    np.testing.assert_allclose(*predictions)
    assert np.flatnonzero(np.isnan(predictions[0])).tolist() == [0, 1, 49]


def test_rows_of_a_partition_are_left_out_of_their_own_vote(db, sql):
    sql.execute("""
        CREATE TABLE sales (LIKE orders, PRIMARY KEY (id)) PARTITION BY RANGE (id);
        CREATE TABLE early_sales PARTITION OF sales FOR VALUES FROM (1) TO (101);
        CREATE TABLE late_sales PARTITION OF sales DEFAULT;
        INSERT INTO sales TABLE orders""")
    for options in ({}, {"adjust": True}):
        model = db.create_model("m", "sales", FEATURES, "y", replace=True, **options)
        np.testing.assert_allclose(predict_orders(model, "early_sales"), predict_orders(model, "sales")[:100])


@pytest.mark.parametrize(
    "options", [{}, {"adjust": True, "same": "shop"}, {"scaling": "learned", "groups": "day"}, {"key": ["shop", "id"]}]
)
def test_rows_of_a_view_are_predicted_as_in_its_table(db, sql, options):
    sql.execute("""
        ALTER TABLE orders ADD UNIQUE (shop, id);
        CREATE VIEW filtered AS SELECT * FROM orders WHERE id <= 100;
        CREATE VIEW renamed AS
            SELECT -id AS id, customer, x, shop, id AS "order {id}" FROM (SELECT 1, * FROM filtered) nested;
        CREATE VIEW united AS SELECT * FROM orders WHERE id <= 50 UNION ALL SELECT * FROM filtered WHERE id > 50;
        CREATE MATERIALIZED VIEW stored AS TABLE filtered""")
    model = db.create_model("m", "orders", FEATURES, "y", where={"id": {"gt": 5}}, **options)
    expected = predict_orders(model, key="id")[:100]
    for view, key in (("filtered", "id"), ("renamed", "order {id}"), ("united", "id"), ("stored", "id")):
        np.testing.assert_allclose(predict_orders(model, view, key=key), expected)


def test_table_beneath_the_view_of_a_model_is_left_out_of_its_own_vote(db, sql):
    sql.execute("CREATE VIEW training AS SELECT * FROM orders WHERE id <= 100")
    model = db.create_model("m", "training", FEATURES, "y", key="id")
    np.testing.assert_allclose(predict_orders(model), predict_in_sql(sql, "ARRAY[id]"))


def test_view_of_another_table_keeps_voters_with_equal_keys(db, sql):
    sql.execute("""
        CREATE TABLE quotes AS TABLE orders;
        CREATE VIEW known_quotes AS SELECT * FROM quotes WHERE customer IN (SELECT customer FROM orders)""")
    model = db.create_model("m", "orders", FEATURES, "y")
    np.testing.assert_allclose(predict_orders(model, "known_quotes"), predict_in_sql(sql, "NULL"))


def test_table_that_the_view_of_a_model_joins_needs_no_key_of_the_model(db, sql):
    sql.execute("""
        CREATE TABLE days AS SELECT DISTINCT day AS id, sin(day) AS rainfall FROM orders;
        CREATE VIEW training AS SELECT o.id, rainfall, y FROM orders o JOIN days d ON d.id = o.day""")
    model = db.create_model("m", "training", ["rainfall"], "y", key="id")
    expected = sql.execute("SELECT knn.regress('m', to_jsonb(days)) FROM days ORDER BY id").fetchall()
    np.testing.assert_allclose(predict_orders(model, "days"), np.ravel(expected))


def test_view_without_the_key_is_rejected(db, sql):
    sql.execute("CREATE VIEW keyless AS SELECT customer, x FROM orders")
    with pytest.raises(knn_pg.errors.InvalidInput, match='not its key column "id"'):
        db.create_model("m", "orders", FEATURES, "y").predict_table("keyless", key="x")
