"""Filters of every kind, `at_most` and `unlike`, held to plain SQL and to the reference."""

import json
from collections import Counter

import pytest
from answers import keys_of, nearest, pairs

from knn_pg.errors import InvalidInput, NotFound
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

TABLES = """
CREATE TABLE t (id int PRIMARY KEY, a float8, b float8, name text, brand text, tags text[], sizes int[], attrs jsonb,
                "attrs.odd" int, price numeric);
INSERT INTO t SELECT i, abs(hashint4(i)) / 2.2e9, abs(hashint4(-i)) / 2.2e9, (ARRAY['Oak 50%', 'oak''s', 'Pine',
    NULL])[1 + i % 4],
    nullif('b' || i % 9, 'b0'), (ARRAY['{eco}', '{eco,new}', '{}', NULL, '{"a,b"}'])[1 + i % 5]::text[],
        ARRAY[i % 3, i % 7],
    CASE i % 6 WHEN 0 THEN NULL WHEN 1 THEN '{"size": {"cm": "big"}, "list": ["x", 2]}' WHEN 2 THEN '{"size": null}'
    ELSE jsonb_build_object('size', jsonb_build_object('cm', i % 80), 'colour', 'red' || i % 2) END, i % 2, i % 50
FROM generate_series(1, 6000) i;
CREATE TABLE "My Stock" AS SELECT i AS product, i % 4 AS count FROM generate_series(1, 6000, 2) i;
ANALYZE
"""
STOCK = {"table": "My Stock", "column": "product", "filter": {"count": {"gt": 1}}}
IN_STOCK = 'id IN (SELECT product FROM "My Stock" WHERE count > 1)'
CM = "CASE WHEN attrs #>> '{size,cm}' ~ '^[0-9]' THEN (attrs #>> '{size,cm}')::int END"
FILTERS = [
    ({"tags": {"contains": ["eco", "new"]}}, "'eco' = ANY (tags) AND 'new' = ANY (tags)"),
    ({"tags": {"contains": "a,b"}}, "id % 5 = 4"),
    ({"sizes": {"overlaps": [5, 6]}}, "id % 7 > 4"),
    ({"sizes": {"overlaps": []}}, "false"),
    ({"name": {"ilike": "oak%"}}, "id % 4 < 2"),
    ({"name": {"like": "%50\\%"}}, "id % 4 = 0"),
    ({"name": {"like": "oak's'; DROP TABLE t; --"}}, "false"),
    ({"attrs": {"contains": {"colour": "red1"}}}, "attrs ->> 'colour' = 'red1'"),
    ({"attrs.size.cm": {"gte": 40}}, f"{CM} >= 40"),
    ({"attrs.size.cm": {"lt": 9}}, f"{CM} < 9"),
    ({"attrs.size.cm": 3.0}, f"{CM} = 3"),
    ({"attrs.size.cm": {"in": [4, "big"]}}, f"{CM} = 4 OR id % 6 = 1"),
    ({"attrs.size.cm": {"ne": "big"}}, "id % 6 <> 1"),
    ({"attrs.size": None}, "id % 6 IN (0, 2)"),
    ({"attrs.colour": {"like": "%0"}}, "attrs ->> 'colour' = 'red0'"),
    ({"attrs.list": {"contains": "x"}}, "id % 6 = 1"),
    ({"attrs.list": {"overlaps": [2, 9]}}, "id % 6 = 1"),
    ({"attrs.list.1": 2}, "id % 6 = 1"),
    ({"attrs.odd": 1}, "id % 2 = 1"),
    ({"$or": [{"price": {"lt": 2}}, {"$not": {"brand": {"in": ["b1", "b2"]}}}]}, "price < 2 OR id % 9 NOT IN (1, 2)"),
    ({"$and": [{"price": {"gt": 2}}, {"price": {"lt": 5}}], "brand": "b1"}, "price IN (3, 4) AND brand = 'b1'"),
    ({"$not": {"$or": [{"attrs.size.cm": {"gt": 3}}, {"name": None}]}}, f"({CM} > 3 OR name IS NULL) IS NOT TRUE"),
    ({"$or": []}, "false"),
    ({"$and": []}, "true"),
    ({"id": {"in": STOCK}}, IN_STOCK),
    ({"id": {"not_in": STOCK}}, f"NOT {IN_STOCK}"),
    ({"id": {"in": {"table": "t", "column": "price", "filter": {"id": {"in": STOCK}}}}}, "id < 50 AND id % 2 = 1"),
]


@pytest.fixture
def model(sql, db):
    sql.execute(TABLES)
    return db.create_model("m", "t", ["a", "b"], scaling="none")


@pytest.fixture
def around(sql, model):
    """Every row by its distance from a row, or from a query."""
    keys, a, b = zip(*sql.execute("SELECT id, a, b FROM t ORDER BY id"), strict=True)
    oracle = Reference({"a": a, "b": b}, keys, scaling="none")
    return lambda key: oracle.neighbors({"a": a[key - 1], "b": b[key - 1]} if key else {"a": 0.4, "b": 0.6}, len(keys))


def test_each_filter_keeps_the_rows_that_plain_sql_keeps(sql, db, model, around, subtests):
    order = around(None)
    for filter, condition in FILTERS:
        with subtests.test(str(filter)):
            kept = {key for (key,) in sql.execute(f"SELECT id FROM t WHERE {condition}")}
            right = [pair for pair in order if pair[0] in kept][:12]
            assert nearest(model, [0.4, 0.6], 12, filter=filter) == right
            narrowed = db.create_model("n", "t", ["a", "b"], scaling="none", where=filter, replace=True)
            assert (pairs(narrowed.neighbors([0.4, 0.6], 12)), narrowed.status().rows) == (right, len(kept))


def nested(depth):
    return {"$not": nested(depth - 1)} if depth else {"id": 1}


def test_a_filter_that_cannot_mean_what_was_typed_names_the_remedy(model, subtests):
    for filter, remedy in [
        ({"tags": "eco"}, "contains"),
        ({"tags": {"in": ["eco"]}}, "overlaps"),
        ({"tags": {"like": "e%"}}, "contains"),
        ({"name": {"contains": "oak"}}, "ilike"),
        ({"price": {"like": "1%"}}, "for text"),
        ({"attrs": {"colour": "red"}}, "attrs.colour"),
        ({"name.first": "x"}, "no JSONB column"),
        ({"$or": {"id": 1}}, "list of filters"),
        ({"$xor": []}, "list of filters"),
        ({"id": {"in": {"table": "nowhere; --", "column": "id"}}}, "does not exist"),
        ({"id": {"in": {"table": "t", "sql": "SELECT 1"}}}, '"column"'),
        (nested(60), "more than 40 levels"),
        ({"$or": [{"id": i} for i in range(6000)]}, "more than 5,000"),
    ]:
        with subtests.test(remedy), pytest.raises(InvalidInput, match=remedy):
            model.similar(1, filter=filter)


def passed_over(order, caps, values):
    counts, kept = Counter(), []
    for key, distance in order:
        own = [(name, values[key][name]) for name in caps]
        if all(counts[each] < caps[each[0]] for each in own):
            counts.update(own)
            kept.append((key, distance))
    return kept


@pytest.mark.parametrize("caps", [{"brand": 2}, {"brand": 3, "name": 4}, {"attrs.odd": 1}, {"price": 1}])
def test_at_most_passes_over_rows_whose_value_is_full(sql, model, around, caps):
    values = dict(sql.execute("SELECT id, to_jsonb(t) FROM t"))
    right = passed_over(around(42)[1:], caps, values)
    assert pairs(model.similar(42, 45, at_most=caps)) == right[:45]
    assert pairs(model.similar(42, 4, offset=3, at_most=caps)) == right[3:7]
    assert pairs(model.similar(42, radius=0.03, at_most=caps)) == [each for each in right if each[1] <= 0.03]
    cheap = passed_over([each for each in around(None) if values[each[0]]["price"] < 5], caps, values)
    found = sql.execute(
        """SELECT key::int FROM knn.neighbors('m', '[0.4, 0.6]', filter => '{"price": {"lt": 5}}', at_most => %s)""",
        [json.dumps(caps)],
    )
    assert [key for (key,) in found] == keys_of(cheap[:5])


def test_unlike_leaves_out_rows_that_are_nearer_to_one_of_those(sql, model, around):
    order, values = around(42)[1:], dict(sql.execute("SELECT id, to_jsonb(t) FROM t"))
    for unlike in ([order[0][0]], keys_of(order[:4]), keys_of(order[:12]), [7]):
        others = [dict(around(key)) for key in unlike]
        right = [(key, far) for key, far in order if all(other[key] >= far for other in others)]
        assert pairs(model.similar(42, 20, unlike=unlike)) == right[:20]
        assert pairs(model.similar(42, 5, offset=2, unlike=unlike)) == right[2:7]
        assert (
            pairs(model.similar(42, 8, unlike=unlike, at_most={"brand": 1}))
            == passed_over(right, {"brand": 1}, values)[:8]
        )
    with pytest.raises(NotFound, match="99999"):
        model.similar(42, unlike=[99999])
    with pytest.raises(InvalidInput, match="whole numbers"):
        model.similar(42, at_most={"brand": 0})


def test_many_keys_find_the_rows_nearest_to_any_of_them(model, around):
    for keys in (keys_of(around(42)[:150]), list(range(1, 60))):
        nearest_of = [dict(around(key)) for key in keys]
        right = sorted((min(each[key] for each in nearest_of), key) for key in range(1, 6001) if key not in keys)
        assert [(each.distance, each.key) for each in model.similar(keys, 10, offset=3)] == right[3:13]


def test_integer_and_uuid_keys_need_no_cast(sql, db, model):
    right = sql.execute("SELECT key FROM knn.similar('m', '42', exclude => ARRAY['1'], unlike => '{7}')").fetchall()
    for call in ("42, exclude => ARRAY[1], unlike => '{7}'", "ARRAY[42::bigint], unlike => ARRAY[7], exclude => '{1}'"):
        assert sql.execute(f"SELECT key FROM knn.similar('m', {call})").fetchall() == right
    assert sql.execute("SELECT key FROM knn.similar('m', %s, unlike => %s)", [42, [7]]).fetchall() == right
    sql.execute(
        "CREATE TABLE u AS SELECT gen_random_uuid() id, i x FROM generate_series(1, 9) i; CREATE INDEX ON u (id)"
    )
    db.create_model("u", "u", ["x"], key="id")
    found = "SELECT count(*) FROM u, knn.similar('u', u.id, among => ARRAY(SELECT id FROM u WHERE x < 3))"
    assert sql.execute(found).fetchone() == (16,)
