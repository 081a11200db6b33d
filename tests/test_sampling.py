"""Options are tuned on a sample of a large table. Here a table counts as large beyond 1,000 rows."""

import numpy as np
import pytest
from sklearn.model_selection import KFold

import knn_pg
from knn_pg._math import sampling
from knn_pg._math.examples import Examples
from knn_pg._math.rows import Rows, codes_of
from knn_pg._tuning import choosing

pytestmark = pytest.mark.installed

# Stored in the order of x, of the day and of the shop. A shop has 10 rows, and a chain 4,000.
TABLE = """
CREATE TABLE t AS
SELECT id, id / 1000.0::float8 AS x, hashint4(id) / 2e9::float8 AS noise, id / 10 AS shop, id / 4000 AS chain,
       '2000-01-01'::date + id AS day, id / 1000.0::float8 AS y, hashint4(id / 10) / 2e9::float8 AS of_shop,
       id BETWEEN 5000 AND 5019 AS rare, CASE WHEN id % 16 = 0 THEN id::float8 END AS seldom
FROM generate_series(0, 7999) id;
ALTER TABLE t ADD PRIMARY KEY (id);
CREATE VIEW shuffled AS SELECT * FROM t ORDER BY noise;
"""


@pytest.fixture(autouse=True)
def _table(sql, monkeypatch):
    sql.execute(TABLE)
    monkeypatch.setattr(sampling, "MOST_ROWS", 1000)
    monkeypatch.setattr(sampling, "_FEWEST_GROUPS", 50)
    monkeypatch.setattr(choosing, "_MOST_ROWS", 1000)


def test_the_sample_is_fair_and_the_same_however_the_rows_are_stored_or_hidden(db, sql, guest):
    def on_view(target="y", features=("noise",), **options):
        return db.create_model("v", "shuffled", features, target, key="id", replace=True, **options)

    model = db.create_model("m", "t", ["noise"], "y")
    result = model.tune(100)
    assert 900 < result.rows < 1100 and f"sample of {result.rows:,} of the 8,000 rows" in str(result)
    assert result.best_score == pytest.approx(2, rel=0.06)  # The mean deviation of y over the whole table.
    assert on_view().tune(100).results == result.results
    assert model.tune(1, cv=KFold(2)).rows == model.evaluate(2).rows == 8000
    assert model.tune(1, cv=[(range(7000), range(7000, 8000))]).scored == 1000

    early = on_view(where={"x": {"lt": 4}}).tune(100)
    assert early.best_score == pytest.approx(1, rel=0.06) and "of the 4,000 rows" in str(early)
    sql.execute(f"GRANT SELECT (id, noise, y) ON t TO {guest}; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    sql.execute(f"CREATE POLICY early ON t USING (x < 4); SET ROLE {guest}")
    assert knn_pg.connect(sql).model("m").tune(100).results == early.results

    labelled = on_view("seldom")
    assert labelled.tune(5).best_score == pytest.approx(labelled.evaluate().mae) and not labelled.tune(5).notes
    in_time = on_view(features=["x"], before="day").tune(1)
    assert in_time.best_score == pytest.approx(8 / 6 / 2, rel=0.15) and in_time.rows == result.rows


def test_a_sample_keeps_small_groups_whole_and_a_rare_class_alive(db):
    def create(target, features=("noise",), **options):
        return db.create_model("m", "t", features, target, replace=True, index=False, **options)

    shops = create("of_shop", same="shop").tune(1)
    assert 700 < shops.rows < 1300 and shops.rows % 10 == 0 and shops.best_score == 0
    chains = create("y", same="chain").tune(100)
    assert 900 < chains.rows < 1100 and chains.best_score == pytest.approx(1, rel=0.06)
    parted = create("of_shop", ["shop"]).tune(1, groups="shop")
    assert parted.rows == shops.rows and parted.best_score > 0.4

    rare = create("rare", ["x"], k="auto").tune(1, scoring="f1")
    assert (rare.rows, rare.positive_class) == (8000, True) and rare.best_score > 0.9
    assert create("rare", ["x"], auto=True, scaling="standard", adjust=False).predict([[5.01], [1]]).tolist() == [1, 0]


def test_auto_samples_whole_groups_of_the_rows_that_it_indexes(db):
    assert db.create_model("m", "t", ["x"], "y", same="shop", k="auto").status().rows == 8000
    groups = codes_of(str(row // 10 if row < 4000 else "large") for row in range(8000))
    taken = sampling.sample(Examples(Rows.of(np.zeros((8000, 1))), np.arange(8000)[:, None], groups=groups), 1000)
    small, large = np.split(taken.targets[:, 0], [np.count_nonzero(taken.targets < 4000)])
    assert set(np.bincount(small // 10)) == {0, 10}
    assert [len(small), len(large), large.mean()] == pytest.approx([500, 500, 6000], rel=0.25)
