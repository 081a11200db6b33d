"""One answer: SQL, the in-process search and the reference agree, whatever the data, the writes and the role."""

import json
from collections import Counter

import numpy as np
import pytest
from answers import pairs
from support import force_path, index_use
from tables import DIMS, KINDS, METRICS, SHAPES, make_table, rows_of

import knn_pg
from knn_pg import reference
from knn_pg._recipe.recipe import SCALINGS, WEIGHTS
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

TYPES = {"number": "float8", "category": "text", "tags": "text[]"}
TENANTS = [0, 0, 0, 0, 0, 9, 9, 10]
# The type of id, the key's columns, and the key of the i-th row. Tenants share ids.
KEYS = [
    ("bigint", ["id"], lambda i: i * 7 - 500),
    ("text", ["id"], lambda i: f"{'aZé'[i % 3]}{i}"),
    ("bigint", ["tenant", "id"], lambda i: (TENANTS[i % 8], i // 8 * 5 + i % 8 % 5 - 50)),
    ("text", ["id", "tenant"], lambda i: (f'{"aZé"[i // 8 % 3]}", {i // 8 * 5 + i % 8 % 5}', TENANTS[i % 8])),
]
OTHERS = {"tenant": "int", "label": "text", "shelf": "int", "marks": "text[]", "attrs": "jsonb", "day": "int"}
AISLES = {"table": "aisles", "column": "shelf", "filter": {"open": True}}
# Each with what it means. They keep over a third of the rows, so any can be a model's own.
FILTERS = [
    ({"marks": {"contains": ["x"]}}, lambda row: "x" in row["marks"]),
    ({"marks": {"overlaps": ["y", "z"]}}, lambda row: bool({"y", "z"} & set(row["marks"]))),
    ({"label": {"ilike": "b%"}}, lambda row: row["label"] in ("b", "B")),
    ({"$not": {"label": {"like": "b%"}}}, lambda row: row["label"] != "b"),
    ({"attrs": {"contains": {"new": True}}}, lambda row: row["attrs"]["new"]),
    ({"attrs.size.cm": {"gte": 8}}, lambda row: row["attrs"]["size"].get("cm", 0) >= 8),
    ({"$or": [{"shelf": {"lt": 6}}, {"label": None}]}, lambda row: row["shelf"] < 6 or row["label"] is None),
    ({"$and": [{"shelf": {"gt": 2}}, {"shelf": {"lt": 17}}]}, lambda row: 2 < row["shelf"] < 17),
    ({"shelf": {"in": AISLES}}, lambda row: row["shelf"] % 3 > 0),
]
POLICIES = [
    ("tenant = current_setting('app.tenant')::int", lambda row: row["tenant"] == 0),
    ("shelf % 2 = 0 OR tenant = 9", lambda row: row["shelf"] % 2 == 0 or row["tenant"] == 9),
]
NOTHING = (None, lambda row: True)
# Tables this small are mostly quicker to read, which would leave the index untried under policies and filters.
PREFER_THE_INDEX = """
CREATE OR REPLACE FUNCTION knn._worth(cost float8, matches float8, reads_all boolean, scan_cost float8) RETURNS float8
IMMUTABLE RETURN 1e9
"""


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


class World:
    """A table in Postgres, and the same rows here."""

    def __init__(self, sql, shape, rng):
        key_type, self.parts, self.key = one_of(rng, KEYS)
        self.sql, self.shape, self.rng = sql, shape, rng
        self.names, self.rows, self.made = SHAPES[shape], {}, 0
        types = {n: f"vector({DIMS[n]})" if n in DIMS else TYPES[KINDS.get(n, "number")] for n in self.names}
        columns = ", ".join(f"{name} {type}" for name, type in (types | OTHERS).items())
        sql.execute(f"CREATE TABLE t (id {key_type}, {columns}, PRIMARY KEY ({', '.join(self.parts)}))")
        sql.execute("CREATE TABLE aisles AS SELECT i AS shelf, i % 3 > 0 AS open FROM generate_series(0, 19) i")
        sql.execute("CREATE INDEX ON aisles (shelf)")

    def named(self, key):
        return dict(zip(self.parts, key if self.parts[1:] else [key], strict=True))

    def write(self, keys):
        rows = dict(zip(keys, rows_of(make_table(self.shape, self.rng, len(keys))), strict=True))
        draws = self.rng.integers([8, 4, 20, 8, 2, 30, 50], size=(len(keys), 7)).tolist()
        for (key, row), (tenant, label, shelf, marks, new, cm, day) in zip(rows.items(), draws, strict=True):
            row |= {"tenant": TENANTS[tenant], "label": ["a", "b", "B", None][label], "shelf": shelf, "day": day}
            row["marks"] = [mark for bit, mark in enumerate("xyz") if marks >> bit & 1]
            row["attrs"] = {"new": bool(new), "size": {"cm": cm} if cm < 25 else {}}
            row |= self.named(key)
        self.rows |= rows
        updates = ", ".join(f"{name} = excluded.{name}" for name in [*self.names, *OTHERS])
        self.sql.execute(
            f"INSERT INTO t SELECT * FROM jsonb_populate_recordset(NULL::t, %s)"
            f" ON CONFLICT ON CONSTRAINT t_pkey DO UPDATE SET {updates}",
            (json.dumps(list(rows.values()), default=list),),
        )

    def insert(self, count):
        self.write([self.key(self.made + int(i)) for i in self.rng.permutation(count)])
        self.made += count

    def some(self, count):
        keys = list(self.rows)
        return [keys[i] for i in self.rng.choice(len(keys), count, replace=False)]

    def delete(self, keys):
        parts = ", ".join(self.parts)
        self.sql.execute(
            f"DELETE FROM t WHERE ({parts}) IN (SELECT {parts} FROM jsonb_populate_recordset(NULL::t, %s))",
            (json.dumps([self.named(key) for key in keys]),),
        )
        self.rows = {key: row for key, row in self.rows.items() if key not in keys}

    def keys(self, keeps):
        return [key for key, row in self.rows.items() if keeps(row)]

    def table(self, keys):
        return {name: [self.rows[key][name] for key in keys] for name in self.names}

    def capped(self, ranking, at_most):
        counts, kept = Counter(), []
        for key, distance in ranking:
            own = [(name, self.rows[key][name]) for name in at_most]
            if all(counts[each] < at_most[each[0]] for each in own):
                counts.update(own)
                kept.append((key, distance))
        return kept


@pytest.mark.sampled
@pytest.mark.parametrize(("metric", "p"), METRICS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_path_gives_the_reference_answer(db, sql, guest, monkeypatch, shape, metric, p):
    rng = np.random.default_rng([list(SHAPES).index(shape), METRICS.index((metric, p))])
    world = World(sql, shape, rng)
    same = ["tenant"] if rng.random() < 0.4 else None
    where, is_live = one_of(rng, FILTERS) if rng.random() < 0.4 else NOTHING
    policy, is_visible = one_of(rng, POLICIES) if rng.random() < 0.4 else NOTHING
    if policy:
        sql.execute(f"GRANT SELECT ON t, aisles TO {guest}; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
        sql.execute(f"CREATE POLICY own ON t USING ({policy}); SET app.tenant = 0")
    world.insert(900)
    if policy and DIMS.keys() & world.names:
        sql.execute("ANALYZE t")  # Else its pages seem to hold many more rows, most of which the policy seems to hide.
    options = {
        "metric": metric,
        "p": p,
        "scaling": str(rng.choice(list(SCALINGS))),
        "feature_weights": {name: float(rng.choice([0.5, 1, 3])) for name in world.names},
        "missing": str(rng.choice(["skip", "impute"])),
    }
    shaped = any(KINDS.get(name, "number") in ("number", "category") for name in world.names if name not in DIMS)
    if SCALINGS[options["scaling"]].learned and not shaped:
        options["scaling"] = "standard"
    weights, fitted_on = str(rng.choice(list(WEIGHTS))), world.table(world.keys(is_live))
    adjust, before = bool(shaped and rng.random() < 0.4), "day" if rng.random() < 0.3 else None
    more = {"weights": weights, "adjust": adjust, "same": same, "where": where, "before": before}
    owned = db.create_model("m", "t", world.names, "label", k=7, shared_fit=True, **more, **options)
    shapes = owned.shapes() if owned.recipe.has_shapes else None
    model = knn_pg.connect(sql).model("m") if policy else owned
    if policy or rng.random() < 0.5:
        sql.execute(PREFER_THE_INDEX)

    def check():
        """Returns how the first query was searched for, and its ranking."""
        sql.execute(f"SET ROLE {guest if policy else 'NONE'}")
        present = world.keys(lambda row: is_live(row) and is_visible(row))
        oracle = Reference(world.table(present), present, fitted_on=fitted_on, shapes=shapes, **options)

        def around(query, anytime=False):
            found = oracle.neighbors(query, len(present))
            found = [pair for pair in found if anytime or not before or world.rows[pair[0]]["day"] < query["day"]]
            return [pair for pair in found if not same or world.rows[pair[0]]["tenant"] == query["tenant"]]

        queries = [q for q in rows_of(make_table(shape, rng, 3)) if q.get("holey", 0) is not None]
        queries = [query | {"day": day} for query, day in zip(queries, (45, 3, 0), strict=False)]
        if same:  # A batch has several groups, of which the first is the largest.
            tenants = [0, *(world.rows[one_of(rng, present)]["tenant"] for _ in queries[1:])]
            queries = [query | {"tenant": tenant} for query, tenant in zip(queries, tenants, strict=True)]
        among, exclude, (drawn, keeps) = world.some(300), world.some(100), one_of(rng, FILTERS)
        scopes = [
            ({}, world.rows),
            ({"filter": {"shelf": {"lt": 10}}}, world.keys(lambda row: row["shelf"] < 10)),
            (
                {"filter": {"label": {"ne": "a"}}, "among": among, "exclude": exclude},
                [key for key in among if world.rows[key]["label"] != "a" and key not in exclude],
            ),
            ({"filter": drawn}, world.keys(keeps)),
        ]
        rankings = [around(query) for query in queries]
        for scope, allowed in scopes:
            check_scope(scope, set(allowed), queries, rankings)
        own, (_, radius) = next(key for key, _ in rankings[0] if world.rows[key]["day"] > 20), rankings[0][20]
        assert pairs(model.neighbors(queries[0], radius=radius)) == [pair for pair in rankings[0] if pair[1] <= radius]
        others = [pair for pair in around(world.rows[own]) if pair[0] != own]
        assert pairs(model.similar(own, k=8, offset=3)) == others[3:11]

        at_most = one_of(rng, [{}, {"shelf": 1}, {"label": 2}, {"shelf": 2, "tenant": 4}])
        unlike = [one_of(rng, others[:60])[0] for _ in range(rng.integers(0 if at_most else 1, 3))]
        rivals = [dict(around(world.rows[key], anytime=True)) for key in unlike]
        narrowed = {"k": 8, "offset": 2, "filter": drawn, "at_most": at_most or None, "unlike": unlike}
        for search, query, ranking in ((model.neighbors, queries[0], rankings[0]), (model.similar, own, others)):
            kept = [(key, d) for key, d in ranking if keeps(world.rows[key]) and all(r[key] >= d for r in rivals)]
            kept = [pair for pair in kept if pair[0] not in unlike]  # Even one that ties with the query.
            assert pairs(search(query, **narrowed)) == world.capped(kept, at_most)[2:10]

        used = index_use(sql, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(queries[0], default=list))
        sql.execute("RESET ROLE")
        return used, rankings[0]

    def check_scope(scope, allowed, queries, rankings):
        ranked = [[pair for pair in ranking if pair[0] in allowed] for ranking in rankings]
        votes = [vote(query, each) for query, each in zip(queries, ranked, strict=True)]
        assert [pairs(model.neighbors(query, **scope)) for query in queries] == [each[:7] for each in ranked]
        for path in ("sql", "process"):
            force_path(monkeypatch, path)
            distances, keys = model.kneighbors(queries, **scope)
            found = [zip(*each, strict=True) for each in zip(keys.tolist(), distances, strict=True)]
            assert [[pair for pair in each if pair[0] is not None] for each in found] == [each[:7] for each in ranked]
            assert list(model.predict(queries, **scope)) == votes
        if not scope:
            for query, label in zip(queries, votes, strict=True):
                asked = json.dumps(query, default=list)
                assert sql.execute("SELECT knn.classify('m', %s)", (asked,)).fetchone() == (label,)

    def vote(query, ranking):
        if not (voters := [(world.rows[key], key, d) for key, d in ranking if world.rows[key]["label"]]):
            return None
        rows, keys, distances = zip(*(each for each in voters if each[2] <= voters[:8][-1][2]), strict=True)
        expecting = [reference.expected(shapes, row) for row in (query, *rows)] if adjust else None
        labels = [row["label"] for row in rows]
        return reference.classify(labels, distances, weights, expecting=expecting, k=7, keys=keys)

    used, ranking = check()
    assert used == "cells" or (policy and (where or before))  # So few rows are left that it may end in a scan.
    with sql.transaction():
        sql.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")  # Any other writer may take a turn at upkeep.
        world.delete([key for key, _ in ranking[:5]])
        world.write(world.some(20))
        world.insert(10)
    assert owned.status().pending > 0
    check()
    world.insert(1500)
    world.write(world.some(100))
    status = owned.status()
    assert (status.pending, status.search) == (0, "cells")
    check()
