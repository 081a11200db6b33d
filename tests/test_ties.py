"""Rows that tie with the k-th share the remaining votes, on every path through the database."""

import json

import numpy as np
import pytest
from answers import fill, on_both_paths
from support import force_path

import knn_pg
from knn_pg import reference
from knn_pg._engine import ties
from knn_pg._math import disk
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

FEATURES = ["plan", "size"]
KEY_TYPES = {
    "integer": ("id bigint", lambda i: i * 7 - 900),
    "text": ("id text", lambda i: f"{'aZé'[i % 3]}{i}"),
}


def generate_rows(rng, count):
    """Ties of 1 to over 1,000 rows. The targets drift with the row number, so the first rows are not typical."""
    plans = rng.choice(list("abcdef"), count, p=[0.8, 0.15, 0.04, 0.007, 0.002, 0.001]).tolist()
    sizes = rng.choice(4, count, p=[0.85, 0.1, 0.045, 0.005]).tolist()
    return [
        {
            "plan": plan,
            "size": size,
            "tenant": int(rng.random() < 0.1),
            "day": int(rng.integers(60)),
            "label": None if rng.random() < 0.03 else "xyz"[rng.binomial(2, i / count)],
            "price": 1 + i + 50 * size + float(rng.random()),
        }
        for i, (plan, size) in enumerate(zip(plans, sizes, strict=True))
    ]


def create_table(sql, key_type="integer", count=2600):
    definition, get_key = KEY_TYPES[key_type]
    rows = {get_key(i): row for i, row in enumerate(generate_rows(np.random.default_rng(0), count))}
    columns = f"{definition} PRIMARY KEY, plan text, size int, tenant int, day int, label text, price float8"
    fill(sql, "t", columns, ([key, *row.values()] for key, row in rows.items()))
    return rows


class Oracle:
    """Predicts from `rows` with `knn_pg.reference`."""

    def __init__(self, model, rows, fitted_on=None, class_weight=None):
        def get_columns(table):
            return {name: [row[name] for row in table.values()] for name in FEATURES}

        self.rows, self.recipe, self.class_weight = rows, model.recipe, class_weight
        self.shapes = model.shapes() if self.recipe.adjust else None
        self.reference = Reference(get_columns(rows), rows, fitted_on=get_columns(fitted_on or rows))
        self._expected = {}

    def rank(self, query, is_allowed=lambda key, row: True):
        recipe, distances = self.recipe, self.reference.distances(query).tolist()
        return sorted(
            (distance, key)
            for distance, (key, row) in zip(distances, self.rows.items(), strict=True)
            if all(row[target.name] is not None for target in recipe.targets)
            and is_allowed(key, row)
            and (not recipe.same or row["tenant"] == query["tenant"])
            and (not recipe.before or row["day"] < query["day"])
        )

    def predict(self, query, is_allowed=lambda key, row: True, k=None, target=None):
        """The mean, or each label's probability. None if no row votes."""
        if not (ranking := self.rank(query, is_allowed)):
            return None
        recipe, target = self.recipe, target or self.recipe.targets[0].name
        distances, keys = zip(*ranking, strict=True)
        targets = [self.rows[key][target] for key in keys]
        options = {"k": k or recipe.k, "keys": keys}
        if self.shapes:
            options["expecting"] = [self._get_expected(row, target) for row in (query, *map(self.rows.get, keys))]
        if recipe.task == "classification":
            return reference.probabilities(targets, distances, recipe.weights, self.class_weight, **options)
        relative = bool(self.shapes) and next(each.relative for each in self.shapes.outputs if each.target == target)
        return reference.regress(targets, distances, recipe.weights, relative=relative, **options)

    def _get_expected(self, row, target):
        if (features := (target, row["plan"], row["size"])) not in self._expected:
            self._expected[features] = reference.expected(self.shapes, row, target)
        return self._expected[features]


QUERIES = [
    {"plan": plan, "size": size, "tenant": tenant, "day": day}
    for plan, size, tenant, day in [
        ("a", 0, 0, 59),
        ("a", 0, 0, 59),
        ("a", 0, 0, 45),
        ("a", 0, 1, 3),
        ("b", 1, 0, 30),
        ("d", 0, 0, 50),
        ("e", 0, 0, 55),
        ("f", 3, 1, 20),
        ("unknown", 0, 0, 58),
        ("c", 2, 0, 0),
    ]
]


def assert_predictions_match(model, sql, oracle, is_allowed=lambda key, row: True, k=None, **scope):
    expected = [oracle.predict(query, is_allowed, k) for query in QUERIES]
    arguments = "'m', %(query)s, k => %(k)s, filter => %(filter)s, exclude => %(exclude)s::text[]"
    shared = {"k": k, "filter": json.dumps(scope["filter"]) if "filter" in scope else None}
    shared["exclude"] = list(map(str, scope["exclude"])) if "exclude" in scope else None
    parameters = [shared | {"query": json.dumps(query)} for query in QUERIES]
    predictions = on_both_paths(lambda: model.predict(QUERIES, k, **scope)).tolist()
    explanations = [model.explain(query, k=k, **scope) for query in QUERIES]
    if model.recipe.task == "regression":
        in_sql = [sql.execute(f"SELECT knn.regress({arguments})", each).fetchone()[0] for each in parameters]
        for actual in (in_sql, predictions, [each.prediction for each in explanations]):
            np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), rtol=1e-9)
        assert oracle.shapes or np.array_equal(np.array(in_sql, float), predictions, equal_nan=True)
        for why in (each for each in explanations if each.neighbors):
            total = sum(each.vote * (each.adjusted if oracle.shapes else each.target) for each in why.neighbors)
            assert total == pytest.approx(why.prediction)
        return
    probabilities = on_both_paths(lambda: model.predict_proba(QUERIES, k, **scope))
    for i, shares in enumerate(expected):
        in_sql = sql.execute(f"SELECT * FROM knn.probabilities({arguments})", parameters[i]).fetchall()
        assert dict(in_sql) == pytest.approx(shares or {})
        assert (explanations[i].votes or {}) == pytest.approx(shares or {})
        assert predictions[i] == explanations[i].prediction == (in_sql[0][0] if shares else None)
        if shares:
            assert probabilities[i] == pytest.approx([shares.get(label, 0) for label in model.classes])
            assert sum(each.vote for each in explanations[i].neighbors) == pytest.approx(1)


@pytest.mark.parametrize("target", ["label", "price"])
@pytest.mark.parametrize(
    ("key_type", "options"),
    [
        ("integer", {}),
        ("text", {"weights": "distance", "same": ["tenant"]}),
        ("integer", {"weights": "kernel", "before": "day"}),
        ("text", {"adjust": True, "before": "day"}),
        ("integer", {"adjust": True, "weights": "distance", "index": False}),
    ],
)
def test_every_path_matches_reference(db, sql, target, key_type, options):
    rows = create_table(sql, key_type)
    class_weight = {"z": 2.5} if target == "label" and "weights" in options else None
    model = db.create_model("m", "t", FEATURES, target, k=8, class_weight=class_weight, **options)
    oracle, excluded = Oracle(model, rows, class_weight=class_weight), set(list(rows)[:300])
    assert_predictions_match(model, sql, oracle)
    scope = {"filter": {"day": {"gte": 2}}, "exclude": excluded}
    assert_predictions_match(model, sql, oracle, lambda key, row: row["day"] >= 2 and key not in excluded, **scope)


def test_large_k_and_uncommitted_index_entries(db, sql):
    """A k above the sample size, and rows that are only in the change log and in the cache's recent part."""
    rows = create_table(sql, "text")
    model = db.create_model("m", "t", FEATURES, "price", k=8)
    assert_predictions_match(model, sql, Oracle(model, rows), k=1200)
    changed = {key: row | {"price": -row["price"]} for key, row in rows.items() if row["day"] < 5}
    with sql.transaction():
        sql.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")  # Such a writer does no maintenance.
        sql.execute("UPDATE t SET price = -price WHERE day < 5; DELETE FROM t WHERE day = 7")
    current = {key: row for key, row in (rows | changed).items() if row["day"] != 7}
    assert_predictions_match(model, sql, Oracle(model, current, rows))


def test_only_visible_rows_share_under_row_level_security(db, sql, guest):
    rows = create_table(sql)
    sql.execute(f"GRANT SELECT ON t TO {guest}; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    sql.execute("CREATE POLICY visible ON t USING (day % 4 > 0)")
    oracle = Oracle(db.create_model("m", "t", FEATURES, "label", k=8), rows)
    sql.execute(f"SET ROLE {guest}")
    assert_predictions_match(knn_pg.connect(sql).model("m"), sql, oracle, lambda key, row: row["day"] % 4 > 0)


def test_several_targets_and_composite_key(db, sql):
    rows = {(row["tenant"], f'é"{i}'): row for i, row in enumerate(generate_rows(np.random.default_rng(1), 2000))}
    columns = "part int, id text, plan text, size int, tenant int, day int, label text, price float8"
    fill(sql, "t", f"{columns}, PRIMARY KEY (part, id)", ([*key, *row.values()] for key, row in rows.items()))
    model = db.create_model("m", "t", FEATURES, ["price", "day"], task="regression")
    oracle = Oracle(model, rows)
    expected = np.array([[oracle.predict(query, target=name) for name in ("price", "day")] for query in QUERIES])
    assert on_both_paths(lambda: model.predict(QUERIES)) == pytest.approx(expected)
    in_sql = sql.execute("SELECT knn.regress('m', %s, target => 'day')", [json.dumps(QUERIES[0])]).fetchone()[0]
    assert in_sql == model.predict(QUERIES)[0, 1]


@pytest.mark.parametrize(("key_type", "options"), [("integer", {}), ("text", {"before": "day"})])
def test_predict_table_excludes_own_row_from_tie(db, sql, monkeypatch, key_type, options):
    rows = create_table(sql, key_type, count=1700)
    model = db.create_model("m", "t", FEATURES, "price", **options)
    oracle, keys = Oracle(model, rows), list(rows)[::17]
    expected = [oracle.predict(rows[own], lambda key, row, own=own: key != own) for own in keys]

    def predict():
        model.predict_table("t", into="out", replace=True)
        return dict(sql.execute("SELECT key, prediction FROM out").fetchall())

    force_path(monkeypatch, "process")
    in_memory = predict()
    assert [in_memory[key] for key in keys] == pytest.approx(expected)
    monkeypatch.setattr(disk, "allowance", lambda: 50_000)
    monkeypatch.setattr(ties, "MAX_PAIRS", 1)
    model = knn_pg.connect(sql).model("m")
    assert predict() == in_memory


def test_predict_table_in_sql_equals_in_process(db, sql):
    create_table(sql, count=200)
    model = db.create_model("m", "t", FEATURES, "label", weights="distance")

    def predict():
        model.predict_table("t", into="out", replace=True, exclude=[-900])
        return sql.execute("SELECT * FROM out ORDER BY key").fetchall()

    assert len(on_both_paths(predict)) == 200


@pytest.mark.parametrize("index", [True, False])
def test_prediction_does_not_depend_on_key_order(db, sql, index):
    sql.execute("CREATE TABLE t AS SELECT i AS id, i % 2 AS x, i <= 100 AS y FROM generate_series(1, 600) i")
    sql.execute("CREATE TABLE reversed AS SELECT -id AS id, x, y FROM t ORDER BY 1")
    for table in ("t", "reversed"):
        sql.execute(f"ALTER TABLE {table} ADD PRIMARY KEY (id)")
        model = db.create_model(table, table, ["x"], "y", index=index)
        assert sql.execute("SELECT knn.probability(%s, '[1]', true)", [table]).fetchone()[0] == 1 / 6
        assert on_both_paths(lambda: model.predict_proba([[1]])).tolist() == [[5 / 6, 1 / 6]]  # noqa: B023
    assert [each.key for each in model.neighbors([1])] == [-599, -597, -595, -593, -591]
    assert [each.key for each in model.explain([1]).neighbors] == list(range(-599, 0, 2))


@pytest.mark.parametrize("key", ["i", "i * 832040::bigint", "-i * 4294967296", "'row ' || i"])
def test_sample_represents_later_rows(db, sql, key):
    sql.execute(
        f"CREATE TABLE t AS SELECT {key} AS id, 'a' AS plan, CASE WHEN i <= 200 THEN 10.0 ELSE 50 END AS price"
        " FROM generate_series(1, 2200) i; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    model = db.create_model("m", "t", ["plan"], "price", task="regression")
    (prediction,) = sql.execute("""SELECT knn.regress('m', '["a"]')""").fetchone()
    assert prediction == pytest.approx(46.4, abs=1)
    assert on_both_paths(lambda: model.predict([["a"]])).tolist() == [prediction]
    assert len(model.explain(["a"]).neighbors) == 1000


def test_equal_shared_totals_go_to_smallest_label(db, sql):
    """Label b has 1 + 2 * 1/6 votes and label a has 2 * 4/6, which differ in floating point."""
    fill(sql, "t", "id int PRIMARY KEY, x int, y text", zip(range(7), [0, *[1] * 6], "bbcaaaa", strict=True))
    model = db.create_model("m", "t", ["x"], "y", k=3)
    assert sql.execute("SELECT knn.classify('m', '[0]')").fetchone() == ("a",)
    assert on_both_paths(lambda: model.predict([[0]])).tolist() == ["a"]


def test_intervals_cover_with_tied_rows(db, sql):
    prices = np.sort(np.random.default_rng(0).normal(size=900))
    fill(sql, "t", "id int PRIMARY KEY, plan text, price float8", ((i, "a", price) for i, price in enumerate(prices)))
    model = db.create_model("m", "t", ["plan"], "price")
    (low,), (high,) = on_both_paths(lambda: model.predict_interval([["a"]], coverage=0.9))
    assert (low + high) / 2 == pytest.approx(prices.mean())
    assert np.mean((low <= prices) & (prices <= high)) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("weights", ["uniform", "distance", "kernel"])
def test_imputation_averages_all_tied_donors(db, sql, weights):
    sql.execute(
        "CREATE EXTENSION IF NOT EXISTS vector; CREATE TABLE t AS"
        " SELECT i AS id, (i % 2)::text AS plan, CASE WHEN i <= 200 THEN i::float8 END AS price,"
        "        CASE WHEN i <= 40 THEN 'early' WHEN i <= 200 THEN 'late' END AS period,"
        "        CASE WHEN i <= 200 THEN ARRAY[i, 0]::vector(2) END AS embedding"
        " FROM generate_series(1, 204) i; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    model = db.create_model("m", "t", ["plan", "price", "period", "embedding"], weights=weights, missing="impute")
    filled = model.impute_table().sort_by("key").to_pylist()[200:]
    assert [(row["price"], row["period"]) for row in filled] == [(100, "late"), (101, "late")] * 2
    assert [row["embedding"] for row in filled] == [[100, 0], [101, 0]] * 2
