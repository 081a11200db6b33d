"""Seeded tables of every kind of feature, as the reference takes them."""

import numpy as np

from knn_pg._math.rows import Rows, codes_of

METRICS = [
    ("euclidean", None),
    ("manhattan", None),
    ("cosine", None),
    ("chebyshev", None),
    ("minkowski", 1.3),
    ("minkowski", 3),
    ("minkowski", 40),
]


def _tags(rng, n):
    return [{f"t{tag}" for tag in rng.zipf(1.4, rng.integers(0, 5)) % 60} for _ in range(n)]


def _wide(rng, n, dims):
    mixing = np.random.default_rng(dims).normal(size=(6, dims))
    return (rng.normal(size=(n, 6)) @ mixing + 0.1 * rng.normal(size=(n, dims))).astype(np.float32).tolist()


COLUMNS = {
    "smooth": lambda rng, n: rng.normal(size=n).tolist(),
    "lumpy": lambda rng, n: (rng.normal(size=n) + 20 * rng.integers(0, 4, n)).tolist(),
    "skewed": lambda rng, n: rng.lognormal(3, 2, n).round(2).tolist(),
    "steps": lambda rng, n: rng.integers(0, 4, n).tolist(),
    "levels": lambda rng, n: rng.integers(-2, 3, n).tolist(),
    "epoch": lambda rng, n: (1_700_000_000 + rng.integers(0, 50, n)).tolist(),
    "constant": lambda rng, n: [0.1] * n,
    "holey": lambda rng, n: [None if rng.random() < 0.03 else x for x in rng.normal(size=n).tolist()],
    "colour": lambda rng, n: [["red", "green", "blue", None][i] for i in rng.integers(0, 4, n)],
    "brand": lambda rng, n: [f"b{i}" for i in rng.zipf(1.2, n) % 150],
    "tags": _tags,
    "arrow": lambda rng, n: rng.integers(-2, 3, (n, 3)).astype(float).tolist(),
    "wide": lambda rng, n: _wide(rng, n, 100),
}
SHAPES = {
    "numbers": ["smooth", "lumpy", "skewed"],
    "ties": ["steps", "levels"],
    "awkward": ["epoch", "constant", "holey", "smooth"],
    "categories": ["colour", "smooth", "brand"],
    "mix": ["tags", "lumpy", "arrow", "colour"],
    "arrow": ["arrow"],
    "wide": ["wide"],
    "wide mix": ["smooth", "wide"],
}
KINDS = {"colour": "category", "brand": "category", "tags": "tags", "arrow": "vector", "wide": "vector"}
DIMS = {"arrow": 3, "wide": 100}


def make_table(shape, rng, n):
    return {name: COLUMNS[name](rng, n) for name in SHAPES[shape]}


def as_rows(table):
    def of(kind):
        return [column for name, column in table.items() if KINDS.get(name, "number") == kind]

    count = len(next(iter(table.values())))
    return Rows.of(
        np.array(of("number"), float).reshape(-1, count).T,
        [codes_of(column) for column in of("category")],
        [[np.sort(codes_of(each)) for each in column] for column in of("tags")],
        [np.array(column) for column in of("vector")],
    )


def rows_of(table):
    return [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
