"""Ask one question in every way that there is, and insist on one answer."""

import numpy as np
import pytest
from support import force_path

HOUSES = """
CREATE TABLE houses (id bigint PRIMARY KEY, address text, beds int, sqft float8, city text, sold bool, price float8);
SELECT setseed(0.5);
INSERT INTO houses
SELECT i, i || ' High St', 1 + floor(random() * 5), 500 + random() * 3000, (ARRAY['Oslo', 'Bern', 'Rome'])[1 + i % 3],
       (ARRAY[true, false, false, NULL])[1 + i % 4], CASE WHEN i % 10 > 0 THEN round(random() * 1e6) END
FROM generate_series(1, 300) i
"""
FEATURES = ["beds", "sqft", "city"]
HOME = {"beds": 3, "sqft": 2000, "city": "Oslo"}


def on_both_paths(ask):
    """What a batch gives, once SQL and this process have given the same."""
    answers = []
    for path in ("sql", "process"):
        with pytest.MonkeyPatch.context() as patch:
            force_path(patch, path)
            answers.append(ask())
    np.testing.assert_equal(*answers)
    return answers[0]


def pairs(neighbors):
    return [(each.key, each.distance) for each in neighbors]


def nearest(model, row, k=None, **scope):
    """The (key, distance) pairs of a single search, which a batch must repeat."""
    found = pairs(model.neighbors(row, k, **scope))
    distances, keys = on_both_paths(lambda: model.kneighbors([row], k, **scope))
    assert list(zip(keys[0].tolist(), distances[0].tolist(), strict=True)) == found
    return found


def keys_of(found):
    return [key for key, _ in found]


def columns_of(sql, table, names):
    rows = sql.execute(f"SELECT {', '.join(names)} FROM {table} ORDER BY id").fetchall()
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def fill(sql, table, definition, rows):
    sql.execute(f"CREATE TABLE {table} ({definition})")
    with sql.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in rows:
            copy.write_row([str(each.tolist()) if isinstance(each, np.ndarray) else each for each in row])
