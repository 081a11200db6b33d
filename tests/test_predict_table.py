"""predict_table writes every row's prediction, or nothing."""

import pytest
from answers import FEATURES, HOUSES, columns_of, on_both_paths

from knn_pg import errors
from knn_pg._jobs.destination import Destination

pytestmark = pytest.mark.installed


@pytest.fixture
def homes(db, sql):
    sql.execute(HOUSES)
    return db.create_model("homes", "houses", FEATURES, "price")


def written(model, sql, table, **options):
    def ask():
        done = model.predict_table(table, into="out", replace=True, **options)
        return done.skipped, sql.execute("SELECT * FROM out ORDER BY key").fetchall()

    return on_both_paths(ask)


def test_each_row_of_the_own_table_is_left_out_of_its_vote(homes, sql):
    expected = "SELECT id, knn.regress('homes', to_jsonb(h), %s, exclude => ARRAY[id::text]) FROM houses h ORDER BY id"
    assert written(homes, sql, "houses") == (0, sql.execute(expected, (5,)).fetchall())
    sql.execute("DELETE FROM houses WHERE id > 20")
    assert written(homes, sql, "houses", k=10_000) == (0, sql.execute(expected, (10_000,)).fetchall())


def test_a_view_of_other_types_is_scored_and_its_gaps_are_counted(homes, sql):
    sql.execute("""CREATE VIEW listings AS SELECT E'\\t\\\\' || lpad(id::text, 3) ref, nullif(beds, 2)::text beds,
                   sqft::text::numeric sqft, city::char(9) city FROM houses""")
    rows = list(zip(*columns_of(sql, "houses", FEATURES).values(), strict=True))
    expected = {f"\t\\{i + 1:3}": None if rows[i][0] == 2 else each for i, each in enumerate(homes.predict(rows))}
    skipped, found = written(homes, sql, "listings", key="ref")
    assert (skipped, dict(found)) == (list(expected.values()).count(None), expected)
    assert written(homes, sql, "listings", key="ref", among=[])[0] == 300


def test_labels_come_with_their_probability(homes, db, sql):
    model = db.create_model("sales", "houses", FEATURES, "sold")
    sql.execute("CREATE TABLE listings AS TABLE houses")
    rows = list(zip(*columns_of(sql, "houses", FEATURES).values(), strict=True))
    expected = zip(range(1, 301), model.predict(rows), model.predict_proba(rows).max(axis=1), strict=True)
    assert written(model, sql, "listings") == (0, list(expected))


def test_nothing_is_overwritten_unasked_or_left_half_done(homes, sql, monkeypatch):
    sql.execute("CREATE TABLE kept AS SELECT 1 one")
    with pytest.raises(errors.AlreadyExists, match="replace=True"):
        homes.predict_table("houses", into="kept")
    sql.execute("CREATE VIEW some_houses AS SELECT houses.* FROM houses JOIN kept ON id = one")
    for table, into in [("houses", "houses"), ("houses", "some_houses"), ("some_houses", "kept")]:
        with pytest.raises(errors.InvalidInput, match="Choose another table"):
            homes.predict_table(table, into=into, replace=True)
    sql.execute("DROP VIEW some_houses")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Destination, "write", interrupt)
    for into in ("kept", "fresh"):
        with pytest.raises(KeyboardInterrupt):
            homes.predict_table("houses", into=into, replace=True)
    assert sql.execute("SELECT one, to_regclass('fresh') FROM kept").fetchall() == [(1, None)]
