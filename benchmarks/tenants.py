"""300 unequal tenants in one table under row-level security, against pgvector's exact query under the same policy.

`python -m benchmarks tenants:filters,batch` runs only those parts. $TENANTS_SCALE=0.02 shrinks every table.
"""

import json
import os
import statistics
import uuid
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.spatial import cKDTree

import knn_pg
from benchmarks import data
from benchmarks.harness import OPERATORS, as_json, check, once, repeated, report, spelled, state

FEATURES = [f"x{j}" for j in range(16)]
TENANTS, SHELVES, SLACK = 300, 100_000, 3e-4
SHOWN = (0, 2, 1, 30, 297, 299)  # Half of the rows, the next largest, 5,000 rows, then ever fewer.
SHARES = {"50%": (50_000, "half", "a%"), "1%": (1000, "few", "a00%"), "0.01%": (10, "rare", "a0000%")}

# Each kind of filter has a column of its own, and keeps the rows of the lowest shelves.
FILTERED = """
shelf::int, aisle::int,
array_remove(ARRAY['t' || aisle % 20, CASE WHEN shelf < 50000 THEN 'half' END, CASE WHEN shelf < 1000 THEN 'few' END,
                   CASE WHEN shelf < 10 THEN 'rare' END], NULL) AS tags,
jsonb_strip_nulls(jsonb_build_object('size', jsonb_build_object('cm', shelf), 'half', nullif(shelf < 50000, false),
                                     'few', nullif(shelf < 1000, false), 'rare', nullif(shelf < 10, false))) AS attrs,
CASE WHEN shelf < 50000 THEN 'a' ELSE 'b' END || lpad(shelf::text, 5, '0') AS name
"""
INDEXES = (
    "(id)",
    "(shelf)",
    "(aisle)",
    "(name text_pattern_ops)",
    "((attrs #> '{size,cm}'))",
    "USING gin (tags)",
    "USING gin (attrs jsonb_path_ops)",
)


class Rows(NamedTuple):
    """A row's id is its position plus one."""

    tenant: np.ndarray
    scaled: np.ndarray
    queries: np.ndarray
    scaled_queries: np.ndarray


class App:
    """The role, and the tables that several parts share."""

    def __init__(self, bench, role, scale=1.0):
        self.bench, self.sql, self.role, self.scale = bench, bench.sql, role, scale

    @cached_property
    def products(self):
        """`products` with the models `grouped` (same=) and `whole`, `plain` for pgvector, and `stock`."""
        count, random = int(1_000_000 * self.scale), np.random.default_rng(0)
        split = data.Split(*data.clustered(count), data.clustered(10_000, seed=1)[0])
        tenant, (shelf, aisle) = unequal(count), random.integers(SHELVES, size=(2, count))
        self.bench.load("raw", split.x, tenant=tenant, shelf=shelf, aisle=aisle)
        scaling = zip(FEATURES, split.x.mean(axis=0), split.x.std(axis=0), strict=True)
        vector = ", ".join(f"({name} - ({mean})) / {deviation}" for name, mean, deviation in scaling)
        for table, columns in (("products", ", ".join(FEATURES)), ("plain", f"ARRAY[{vector}]::vector(16) AS v")):
            self.sql.execute(f"CREATE TABLE {table} AS SELECT tenant::int, id::int, {columns}, {FILTERED} FROM raw")
            self.protect(table)
        self.sql.execute(f"""
            CREATE TABLE stock AS SELECT id::int AS product, shelf::int AS level FROM raw; DROP TABLE raw;
            ALTER TABLE stock ADD PRIMARY KEY (product); GRANT SELECT ON stock TO {self.role}""")
        self.sql.execute("VACUUM ANALYZE stock")
        self.bench.db.create_model("grouped", "products", FEATURES, k=10, same=["tenant"])
        self.bench.db.create_model("whole", "products", FEATURES, k=10)
        scaled, queries = split.scaled()
        return Rows(tenant, scaled, split.queries, queries)

    def protect(self, table):
        """The index on the tenant alone is a fraction of the key's size, and the peer's quickest way to its rows."""
        self.sql.execute(f"""
            ALTER TABLE {table} ADD PRIMARY KEY (tenant, id); CREATE INDEX ON {table} (tenant);
            ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; GRANT SELECT ON {table} TO {self.role};
            CREATE POLICY own ON {table} USING (tenant = (SELECT current_setting('app.tenant')::int))""")
        self.sql.execute(f"VACUUM ANALYZE {table}")

    def index_filters(self):
        for table in ("products", "plain"):
            for index in INDEXES:
                self.sql.execute(f"CREATE INDEX ON {table} {index}")
        self.sql.execute("CREATE INDEX ON stock (level) INCLUDE (product); ANALYZE products, plain, stock")

    @contextmanager
    def acting_for(self, tenant):
        """None stays the owner, whom no policy binds."""
        if tenant is not None:
            self.sql.execute(f"SET ROLE {self.role}; SET app.tenant = {tenant}")
        try:
            yield
        finally:
            self.sql.execute("RESET ROLE")

    def timed(self, statement, queries, seconds=0.4):
        """The median time of a prepared statement, and its answers' distances. A slow one runs only 2 to 4 times."""

        def ask(query):
            return [row[-1] for row in self.sql.execute(statement, query, prepare=True).fetchall()]

        warming = 0
        for query in queries[-7:]:  # Plans settle after five runs.
            if (warming := warming + once(lambda query=query: ask(query))[0]) > seconds / 2:
                break
        times, answers = [], []
        for query in queries:
            spent, answer = once(lambda query=query: ask(query))
            times.append(spent)
            answers.append(answer)
            if sum(times) > (seconds if len(times) >= 3 else 3 * seconds):
                break
        return statistics.median(times), answers

    def ours(self, model, queries, filter=None, seconds=0.4):
        """A query is its JSON, or that and an embedding."""
        arguments = ", embedding => %s::vector" * (len(queries[0]) - 1)
        if filter:
            arguments += f", filter => '{json.dumps(filter)}'".replace("%", "%%")
        return self.timed(f"SELECT key, distance FROM knn.neighbors('{model}', %s{arguments})", queries, seconds)

    def pgvector(self, table, vectors, conditions, metric="euclidean", seconds=0.4):
        """The quickest of several ways to say one condition."""
        select = f"SELECT tenant, id, v {OPERATORS[metric]} %s::vector FROM {table}"
        statements = (f"{select} WHERE {where.replace('%', '%%')} ORDER BY 3 LIMIT 10" for where in conditions)
        return min(self.timed(each, [(vector,) for vector in vectors], seconds) for each in statements)


def run(bench, *parts):
    if unknown := set(parts) - set(PARTS):
        raise SystemExit(f"tenants has no part {unknown.pop()}, only {', '.join(PARTS)}")
    app = App(bench, f"knn_bench_{uuid.uuid4().hex[:8]}", float(os.environ.get("TENANTS_SCALE", "1")))
    bench.sql.execute(f"CREATE ROLE {app.role}; GRANT {app.role} TO CURRENT_USER")
    try:
        for name, part in PARTS.items():
            if name in parts or not parts:
                part(app)
    finally:
        bench.sql.execute(f"DROP OWNED BY {app.role}; DROP ROLE {app.role}")


def unequal(count):
    """Each row's tenant, in no order, as when all of them write at once."""
    fixed, tiny = [count // 2, min(5000, count // 20)], [40, 12, 3]
    left, weights = count - sum(fixed) - sum(tiny), 1 / np.arange(2, TENANTS - 3)
    sizes = 1 + ((left - len(weights)) * weights / weights.sum()).astype(int)
    sizes[0] += left - sizes.sum()
    return np.random.default_rng(1).permutation(np.repeat(np.arange(TENANTS), [*fixed, *sizes, *tiny]))


def agree(found, true):
    """A tiny tenant or a narrow filter leaves fewer than ten rows."""
    for ours, theirs in zip(found, true, strict=False):
        assert len(ours) == len(theirs), (ours, theirs)
        check(ours, theirs)


def named(queries, **more):
    return [(json.dumps(dict(zip(FEATURES, row, strict=False)) | more),) for row in queries.tolist()]


def numbers(app):
    rows = app.products

    def asked(**more):
        return named(rows.queries[:200], **more)

    vectors = as_json(rows.scaled_queries[:200])
    each_tenant(app, "numbers", rows.tenant, ("grouped", "whole"), asked, "plain", vectors, "euclidean", 20)


def embeddings(app):
    """Generated: 200 topics, with a variance that falls from one direction to the next, at unit length."""
    count, random = int(100_000 * app.scale), np.random.default_rng(0)
    x = random.standard_normal((count + 200, 384), "f")
    x += random.standard_normal((200, 384), "f")[random.integers(200, size=len(x))]
    x = (x / np.sqrt(np.arange(8, 392, dtype="f"))) @ np.linalg.qr(random.standard_normal((384, 384)))[0].astype("f")
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    tenant, vectors = unequal(count), [str(row).replace(" ", "") for row in x[count:].astype(float).round(7).tolist()]
    app.bench.load_vectors("raw", x[:count], tenant=tenant)
    app.sql.execute("CREATE TABLE passages AS SELECT tenant::int, id::int, v FROM raw; DROP TABLE raw")
    app.protect("passages")
    models = {"grouped_passages": ["tenant"], "whole_passages": None}
    for model, same in models.items():
        app.bench.db.create_model(model, "passages", ["v"], k=10, metric="cosine", same=same)

    def asked(**more):
        return [(json.dumps(more) if more else None, vector) for vector in vectors]

    each_tenant(app, "embeddings", tenant, models, asked, "passages", vectors, "cosine", 3)


def each_tenant(app, name, tenants, models, asked, table, vectors, metric, largest):
    (grouped, whole), sizes = models, np.bincount(tenants)
    for tenant in SHOWN:
        with app.acting_for(tenant):  # Naming the tenant as well lets the planner see its size.
            theirs, true = app.pgvector(table, vectors, ("true", f"tenant = {tenant}"), metric)
        for label, model, queries, filter, share in (
            ("same=", grouped, asked(tenant=tenant), None, 1),
            ("no same=", whole, asked(), {"tenant": tenant}, 0.5),
        ):
            job = f"{name}, tenant of {sizes[tenant]:,} rows, {label}"
            owner, owned = app.ours(model, queries, filter)
            with app.acting_for(tenant):
                ours, found = app.ours(model, queries)
            agree(found, true)
            agree(owned, true)
            target = {0: largest * share, 1: 1.5}.get(tenant, theirs / (theirs + SLACK))
            report(job, ours, "pgvector, same policy", theirs, target)
            report(f"{job}: the policy's cost", ours, "the owner, same filter", owner, 1 / 1.3)


def kinds(below, mark, pattern):
    """Each filter, and the condition that a careful user would write for it."""
    either = round(SHELVES * (1 - (1 - below / SHELVES) ** 0.5))
    stock = {"table": "stock", "column": "product", "filter": {"level": {"lt": below}}}
    return {
        "array contains": ({"tags": {"contains": [mark]}}, f"tags @> '{{{mark}}}'"),
        "array overlaps": ({"tags": {"overlaps": [mark, "rare"]}}, f"tags && '{{{mark},rare}}'"),
        "JSONB contains": ({"attrs": {"contains": {mark: True}}}, f"""attrs @> '{{"{mark}": true}}'"""),
        "JSONB path": ({"attrs.size.cm": {"lt": below}}, f"attrs #> '{{size,cm}}' < '{below}'"),
        "like": ({"name": {"like": pattern}}, f"name LIKE '{pattern}'"),
        "$or": (
            {"$or": [{"shelf": {"lt": either}}, {"aisle": {"lt": either}}]},
            f"(shelf < {either} OR aisle < {either})",
        ),
        "$not": ({"$not": {"shelf": {"gte": below}}}, f"NOT shelf >= {below}"),
        "in a table": ({"id": {"in": stock}}, f"id IN (SELECT product FROM stock WHERE level < {below})"),
    }


def filters(app):
    """Mostly as the owner: a policy keeps operators that are not leakproof, such as @> and LIKE, off their indexes."""
    each_filter(app, "no index", "whole")
    app.index_filters()
    each_filter(app, "indexed", "whole")
    each_filter(app, "indexed, largest tenant's policy, same=", "grouped", tenant=0)


def each_filter(app, label, model, tenant=None):
    rows, own = app.products, "" if tenant is None else f" AND tenant = {tenant}"
    queries = named(rows.queries[:100], **({} if tenant is None else {"tenant": tenant}))
    vectors = as_json(rows.scaled_queries[:100])
    for share, values in SHARES.items():
        for kind, (filter, condition) in kinds(*values).items():
            with app.acting_for(tenant):
                ours, found = app.ours(model, queries, filter, seconds=0.2)
                theirs, true = app.pgvector("plain", vectors, [condition + own], seconds=0.2)
            agree(found, true)
            target = 10 if share == "50%" else theirs / (1.2 * theirs + SLACK)
            report(f"{kind} keeps {share}, {label}", ours, "pgvector, exact", theirs, target)


def as_table(queries, tenants):
    return pa.table({**dict(zip(FEATURES, queries.T, strict=False)), "tenant": tenants})


def batch(app):
    """Tenants ask in proportion to their rows. The loop gives each tree all of its queries at once."""
    rows = app.products
    trees = [cKDTree(rows.scaled[rows.tenant == tenant]) for tenant in range(TENANTS)]

    def compare(job, model, tenants):
        def loop():
            distances = np.empty((len(tenants), 10))
            for tenant in np.unique(tenants):
                own = np.flatnonzero(tenants == tenant)
                workers = -1 if len(own) > 50 else 1  # Threads cost more than a few queries.
                distances[own] = trees[tenant].query(rows.scaled_queries[own], 10, workers=workers)[0]
            return distances

        queries = as_table(rows.queries, tenants)
        first = once(lambda: model.kneighbors(queries))[0]
        (ours, (found, _)), (theirs, true) = repeated(lambda: model.kneighbors(queries)), repeated(loop)
        check(found, true)
        report(f"{len(tenants):,} queries {job} (first call: {spelled(first)})", ours, "ready cKDTrees", theirs, 2)

    asking = np.random.default_rng(2).choice(rows.tenant, len(rows.queries))
    compare("across tenants", app.bench.db.model("grouped"), asking)
    with app.acting_for(0), knn_pg.connect(app.sql) as db:
        compare("under the largest tenant's policy", db.model("grouped"), 0 * asking)


def similar(app):
    own = np.flatnonzero(app.products.tenant == 0)
    tree = cKDTree(app.products.scaled[own])
    many_keys(app, own, tree, "as the owner", None)
    many_keys(app, own, tree, "under its policy", 0)


def many_keys(app, own, tree, label, tenant):
    statement, before = "SELECT key, distance FROM knn.similar('grouped', %s::text[]::knn.key[])", None
    for count in (10, 100, 1000):
        job = f"similar to {count:,} keys of the largest tenant, {label}"
        if before and before > 1:
            state(job, "not run: the row above took over 1 s", "linear", met=False)
            return
        picks = [np.random.default_rng(seed).choice(len(own), count, replace=False) for seed in range(8)]
        with app.acting_for(tenant):
            keys = [([f"[0, {row + 1}]" for row in own[pick]],) for pick in picks]
            ours, found = app.timed(statement, keys)
        for pick, answer in zip(picks[:2], found, strict=False):
            distances, near = tree.query(tree.data[pick], 40, workers=-1)
            best = np.full(len(own), np.inf)
            np.minimum.at(best, near, distances)
            best[pick] = np.inf
            agree([answer], [np.sort(best)[:10]])
        if before:
            report(job, ours, "ten times the row above", 10 * before, 1 / 1.5)
        else:
            state(job, spelled(ours))
        before = ours


def groups(app):
    """Five rows in a group on average, and at least one."""
    bench, count, random = app.bench, int(100_000 * app.scale), np.random.default_rng(0)
    tenant = random.permutation(np.r_[np.arange(count), random.integers(count, size=4 * count)])
    x, queries = random.standard_normal((len(tenant), 4)), random.standard_normal((10_000, 4))
    asking = random.integers(count, size=len(queries))
    features = bench.load("small", x, tenant=tenant)
    bench.load_vectors("small_plain", x, tenant=tenant)
    app.sql.execute("CREATE INDEX ON small (tenant); CREATE INDEX ON small_plain (tenant); ANALYZE small, small_plain")
    job = f"{count:,} small groups"
    seconds, model = once(
        lambda: bench.db.create_model("small", "small", features, k=10, scaling="none", same=["tenant"])
    )
    state(f"{job}, create_model", spelled(seconds))

    asked = as_table(queries, asking)
    ours, found = app.ours("small", [(json.dumps(row),) for row in asked[:500].to_pylist()])
    scan = "SELECT id, v <-> %s::vector FROM small_plain WHERE tenant = %s ORDER BY 2 LIMIT 10"
    theirs, true = app.timed(scan, list(zip(as_json(queries[:500]), asking.tolist(), strict=False)))
    agree(found, true)
    report(f"{job}, one query", ours, "pgvector, exact", theirs, theirs / (theirs + SLACK))

    model.kneighbors(asked)
    ours, (found, _) = repeated(lambda: model.kneighbors(asked))
    agree([row[np.isfinite(row)] for row in found], true)
    report(f"{job}, {len(asked):,} queries", ours, "that query for each", theirs * len(asked))

    insert = f"INSERT INTO small (tenant, {', '.join(features)}) VALUES (%s, 0, 0, 0, 1)"
    seconds = once(lambda: [app.sql.execute(insert, (count + new,)) for new in range(300)])[0]
    agree(app.ours("small", named(np.zeros((1, 4)), tenant=count + 7))[1], [[1]])
    state(f"{job}, an insert that starts a group", spelled(seconds / 300))


# Filters come last of those that share a table, since they leave their indexes on it.
PARTS = {part.__name__: part for part in (numbers, similar, batch, filters, embeddings, groups)}
