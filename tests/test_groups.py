"""groups= keeps each group on one side of every fold, and evaluate scores the model that is stored."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

import knn_pg

pytestmark = pytest.mark.installed

FEATURES = ["x", "a", "b"]


def make_orders(customer_count, seed=0):
    """A customer's four rows have almost equal features and targets. Only x predicts a new customer's target."""
    rng = np.random.default_rng(seed)
    customers = pd.DataFrame(rng.normal(size=(customer_count, 3)), columns=FEATURES)
    customers["y"] = customers.x + rng.normal(size=customer_count)
    orders = customers.loc[customers.index.repeat(4)]
    return (orders + rng.normal(0, 0.01, orders.shape)).rename_axis("customer").reset_index()


@pytest.fixture(autouse=True)
def orders_table(db):
    db.load(make_orders(200), "orders")


@pytest.mark.parametrize("options", [{"auto": True}, {"k": "auto"}])
def test_selection_holds_out_groups_and_evaluate_scores_the_stored_model(db, options):
    new_orders = make_orders(1000, seed=1)
    ungrouped = db.create_model("ungrouped", "orders", FEATURES, "y", **options)
    grouped = db.create_model("grouped", "orders", FEATURES, "y", groups="customer", **options)
    ungrouped_r2, grouped_r2 = (r2_score(new_orders.y, model.predict(new_orders)) for model in (ungrouped, grouped))
    assert ungrouped_r2 < 0.15 and grouped_r2 > 0.3  # The limit is 0.5.
    for model in (ungrouped, grouped):
        status = model.status()
        stored_options = {name: getattr(status, name) for name in ("k", "weights", "adjust", "metric")}
        fixed = db.create_model("fixed", "orders", FEATURES, "y", scaling=status.scaling["x"], **stored_options)
        assert model.evaluate(groups="customer").r2 == pytest.approx(fixed.evaluate(groups="customer").r2, abs=0.1)
        fixed.drop()


def test_feature_weights_are_learned_on_held_out_groups(db, sql):
    # `a` identifies a customer, so that ungrouped folds see no gain in lowering its weight.
    sql.execute("UPDATE orders SET x = x + hashint8(id) / 4e9")
    ungrouped = db.create_model("ungrouped", "orders", FEATURES, "y", k=3, feature_weights="auto")
    grouped = db.create_model("grouped", "orders", FEATURES, "y", k=3, feature_weights="auto", groups="customer")
    assert grouped.recipe.features != ungrouped.recipe.features
    assert grouped.evaluate(2).r2 < 0.5


def test_groups_is_the_default_of_evaluate_and_tune(db):
    plain = db.create_model("plain", "orders", FEATURES, "y", k=3)
    grouped = db.create_model("grouped", "orders", FEATURES, "y", k=3, groups="customer")
    assert grouped.evaluate().scores == plain.evaluate(groups="customer").scores
    assert grouped.tune([3, 30]).results == plain.tune([3, 30], groups="customer").results
    assert grouped.evaluate(groups="id").r2 > 0.8


def test_groups_survive_refresh_export_and_exist_ok(db, sql):
    def create_model(**options):
        return db.create_model("m", "orders", "*", "y", exist_ok=True, **options)

    model = create_model(groups="customer")
    assert model.features == FEATURES
    expected = model.evaluate().scores
    sql.execute("SELECT knn.refresh('m')")
    model.refresh()
    assert create_model(groups=["customer"]).evaluate().scores == expected
    with pytest.raises(knn_pg.AlreadyExists, match="differs in groups"):
        create_model(ignore="customer")
    export = model.export()
    model.drop()
    sql.execute(export)
    assert db.model("m").evaluate().scores == expected


@pytest.mark.parametrize("refresh_in_sql", [False, True])
def test_refresh_follows_a_renamed_group_column(db, sql, refresh_in_sql):
    model = db.create_model("m", "orders", FEATURES, "y", groups="customer")
    expected = model.evaluate().scores
    sql.execute("ALTER TABLE orders RENAME customer TO client")
    assert len(model.similar(1)) == 5
    sql.execute("SELECT knn.maintain()")
    sql.execute("SELECT knn.refresh('m')") if refresh_in_sql else model.refresh()
    assert db.create_model("m", "orders", FEATURES, "y", groups="client", exist_ok=True).evaluate().scores == expected


def test_search_does_not_need_the_group_column(db, sql, guest):
    model = db.create_model("m", "orders", FEATURES, "y", groups="customer")
    expected = model.predict([[0, 0, 0]])[0]
    sql.execute(f"GRANT SELECT (id, x, a, b, y) ON orders TO {guest}; SET ROLE {guest}")
    assert sql.execute("SELECT knn.regress('m', '[0, 0, 0]')").fetchone() == (expected,)
    sql.execute("RESET ROLE; ALTER TABLE orders DROP customer")
    assert sql.execute("SELECT knn.regress('m', '[0, 0, 0]')").fetchone() == (expected,)
    with pytest.raises(knn_pg.NeedsRefresh, match=r'"customer".*groups'):
        model.evaluate()


def test_auto_accepts_few_groups_and_text_keys(db, sql):
    sql.execute("ALTER TABLE orders ALTER id DROP IDENTITY; ALTER TABLE orders ALTER id TYPE text, ADD region text")
    sql.execute("UPDATE orders SET region = nullif(customer % 3, 0)")
    model = db.create_model("m", "orders", FEATURES, "y", groups="region", auto=True, feature_weights="auto")
    assert model.k > 8


def test_invalid_groups_are_rejected(db, sql):
    sql.execute("ALTER TABLE orders ADD shop int DEFAULT 1, ADD details json")
    for options, message in (
        ({"groups": "custmer"}, 'Did you mean "customer"'),
        ({"groups": "y"}, "must not include the target"),
        ({"groups": "details"}, "cannot compare"),
        ({"groups": "shop", "same": "shop"}, "not in same"),
        ({"groups": "shop", "auto": True}, "one group"),
        ({"groups": "customer", "target": None}, "requires a target"),
    ):
        with pytest.raises(knn_pg.InvalidInput, match=message):
            db.create_model("m", "orders", FEATURES, **{"target": "y"} | options)


@pytest.mark.parametrize("options", [{}, {"adjust": True}, {"before": "day"}])
def test_intervals_cover_new_groups(db, options):
    new_orders = make_orders(1000, seed=9).assign(day=1000)

    def measure_coverage(seed, groups):
        orders = make_orders(400, seed)
        db.load(orders.assign(day=orders.customer + orders.index % 4), f"orders_{seed}", replace=True)
        model = db.create_model("m", f"orders_{seed}", FEATURES, "y", k=3, groups=groups, replace=True, **options)
        return new_orders.y.between(*model.predict_interval(new_orders)).mean()

    # One sample of 400 customers has a standard error of about 0.02.
    assert np.mean([measure_coverage(seed, "customer") for seed in range(4)]) == pytest.approx(0.9, abs=0.03)
    assert measure_coverage(4, None) < 0.8
