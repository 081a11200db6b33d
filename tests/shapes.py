"""Awkward vectors, and their nearest rows by brute force."""

import json

import numpy as np

from knn_pg import reference
from knn_pg._db import binary_copy

POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


def vectors(shape, count, dims, seed=0):
    random = np.random.default_rng(seed)
    noise = random.standard_normal((count, dims))
    flat = random.standard_normal((count, 4)) @ np.random.default_rng(99).standard_normal((4, dims))
    rare = random.random((count, 1)) < 0.004
    makers = {
        "noise": lambda: noise,
        "flat": lambda: flat,
        "tails": lambda: (flat + 0.1 * noise) * random.standard_cauchy((count, 1)),
        "outliers": lambda: np.where(rare, 10 ** random.uniform(4, 30, (count, 1)), 1) * flat,
        "offset": lambda: flat + 1e6,
        "tiny": lambda: flat * 1e-22,
        "twins": lambda: flat[random.integers(0, 150, count)],
        "zeros": lambda: flat * (random.random((count, 1)) < 0.9),
    }
    return makers[shape]().astype(np.float32)


def store(sql, x, first=0):
    """Each row's key is its position."""
    sql.execute("CREATE EXTENSION IF NOT EXISTS vector")
    sql.execute(
        f"CREATE TABLE IF NOT EXISTS t (id int PRIMARY KEY, v vector({x.shape[1]}),"
        " part int GENERATED ALWAYS AS (id % 200) STORED)"
    )
    with sql.cursor().copy("COPY t (id, v) FROM STDIN (FORMAT binary)") as stream:
        for block in (
            binary_copy.HEADER,
            binary_copy.encode([np.arange(first, first + len(x), dtype=np.int32), x]),
            binary_copy.TRAILER,
        ):
            stream.write(block)
    sql.execute("ANALYZE t")


def distances(x, query, metric="euclidean", p=None):
    x, query = x.astype(float), query.astype(float)[None]
    with np.errstate(all="ignore"):
        if metric == "cosine":
            return reference._cosine(x, query).astype(np.float32)
        return reference._norm(np.abs(x - query), p or POWERS[metric]).astype(np.float32)


def nearest(far, k, allowed=True, radius=np.inf):
    keys = np.flatnonzero((far <= np.float32(radius)) & allowed)
    return [(int(key), float(far[key])) for key in keys[np.argsort(far[keys], kind="stable")[:k]]]


def searched(sql, query, k, filter=None, radius=None, exclude=None):
    search = (
        "SELECT key::int, distance FROM knn.neighbors('m', embedding => %s::real[]::vector, k => %s::int,"
        " filter => %s::jsonb, radius => %s::float8, exclude => %s::text[])"
    )
    given = query.tolist(), k, filter and json.dumps(filter), radius, exclude and list(map(str, exclude))
    return sql.execute(search, given, binary=True).fetchall()
