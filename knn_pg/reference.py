"""What every answer must equal, in plain NumPy. Slow, short, and sharing no code with the rest.

A table is a mapping from column name to a sequence of values. A column holds numbers (None and NaN
are missing), text or a mix with None (categories), sets (tags) or equally long lists (a vector).

>>> from knn_pg.reference import Reference
>>> Reference({"x": [0, 1, 5]}, keys=[7, 8, 9], scaling="none").neighbors({"x": 2}, k=2)
[(8, 1.0), (7, 2.0)]
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

__all__ = ["Reference", "classify", "expected", "probabilities", "regress", "vote_weights"]

_EARTH = 6371.0088  # km
_CENTRE_AND_SCALE = {
    "standard": lambda x: (x.mean(), x.std()),
    "log": lambda x: (x.mean(), x.std()),
    "minmax": lambda x: (x.min(), x.max() - x.min()),
    "robust": lambda x: (np.percentile(x, 50), np.percentile(x, 75) - np.percentile(x, 25)),
    "none": lambda x: (0.0, 1.0),
    "learned": lambda x: (0.0, 1.0),
    "stretched": lambda x: (0.0, 1.0),
}
# From the voters' distances, and that of the next row.
_VOTES = {
    "uniform": lambda d, beyond: np.ones(len(d)),
    "distance": lambda d, beyond: (d == 0).astype(float) if (d == 0).any() else 1 / d,
    "kernel": lambda d, beyond: (1 - d / beyond) ** 2 if d[0] < beyond else np.ones(len(d)),
}


class Reference:
    """Scaling is fitted on `fitted_on`, by default the table itself. A learned one comes from `Model.shapes()`."""

    def __init__(
        self,
        table: Mapping[str, Sequence[Any]],
        keys: Sequence[Any],
        *,
        metric: str = "euclidean",
        p: float | None = None,
        scaling: str | Mapping[str, Any] = "standard",
        feature_weights: Mapping[str, float] | None = None,
        categorical: Collection[str] = (),
        missing: str = "skip",
        fitted_on: Mapping[str, Sequence[Any]] | None = None,
        shapes: Any = None,
        location: Sequence[str] = (),
    ) -> None:
        table, fitted_on, self.location = _placed(table, location), _placed(fitted_on or table, location), location
        self.table, self.keys, self.metric = table, list(keys), metric
        self.impute = _named("missing", missing, {"skip": False, "impute": True})
        powers = {"euclidean": 2, "manhattan": 1, "cosine": 2, "chebyshev": np.inf, "minkowski": p or 2}
        self.p = _named("metric", metric, powers)
        self.weights = {name: (feature_weights or {}).get(name, 1.0) for name in table}
        self.kinds = {name: "category" if name in categorical else _kind(fitted_on[name]) for name in table}
        self.kinds |= {"location": "location"} if location else {}
        self.scalings = {name: scaling if isinstance(scaling, str) else scaling.get(name, "standard") for name in table}
        for each in self.scalings.values():
            _named("scaling", "none" if isinstance(each, Mapping) else each, _CENTRE_AND_SCALE)
        if (learned := scaling in ("learned", "stretched")) and shapes is None:
            raise ValueError(f"The scaling {scaling!r} rests on shapes. Pass shapes=model.shapes().")
        self.shapes = shapes.features if learned else {}
        values = {n: self._floats(n, fitted_on[n]) for n in table if self.kinds[n] in ("number", "vector", "location")}
        present = {name: ~np.isnan(each).any(axis=1) for name, each in values.items()}
        complete = np.all(list(present.values()), axis=0)
        self.fits = {
            name: _fit(each[present[name] if self.impute else complete], self.scalings[name])
            for name, each in values.items()
        }
        if location:
            places = values["location"][present["location"] if self.impute else complete]
            self.fits["location"] = _fit_places(places, len(table) > 1 and self.scalings["location"] != "none")
        self.empty = self._empty(table)

    def distances(self, query: Mapping[str, Any]) -> np.ndarray:
        """From the query to each row, rounded to float32. NaN marks a row that is skipped."""
        query = {name: each for name, (each,) in _placed({n: [query[n]] for n in query}, self.location).items()}
        if self._empty({name: [query[name]] for name in self.table})[0]:
            raise ValueError("The query has no value at all. Give a value for at least one feature.")
        blocks = [self._block(name, [*self.table[name], query[name]]) for name in self.table]
        values, centre, factor = (np.hstack(part) for part in zip(*blocks, strict=True))
        with np.errstate(all="ignore"):
            if self.metric == "cosine":
                exact = _cosine((values[:-1] - centre) * factor, (values[-1:] - centre) * factor)
            else:
                exact = _norm(np.abs((values[:-1] - values[-1]) * factor), self.p)
            return np.where(np.isnan(values[:-1]).any(axis=1) | self.empty, np.nan, exact).astype(np.float32)

    def neighbors(
        self, query: Mapping[str, Any], k: int = 5, among: Collection[Any] | None = None
    ) -> list[tuple[Any, float]]:
        """The k nearest (key, distance) pairs: by distance, then by key."""
        pairs = zip(self.distances(query).tolist(), self.keys, strict=True)
        found = [(d, key) for d, key in pairs if not np.isnan(d) and (among is None or key in among)]
        return [(key, distance) for distance, key in sorted(found)[:k]]

    def _empty(self, table: Mapping[str, Sequence[Any]]) -> np.ndarray:
        """The rows in which everything would be imputed, or is NULL or an empty set."""
        holds = {
            "number": lambda each: each is not None and abs(float(each)) <= 1e100,
            "category": lambda each: each is not None,
            "tags": bool,
            "vector": lambda each: each is not None,
            "location": lambda each: each is not None,
        }
        held = [[holds[self.kinds[name]](each) for each in column] for name, column in table.items()]
        return ~np.any(held, axis=0) & self.impute & bool(self.fits)

    def _floats(self, name: str, column: Sequence[Any]) -> np.ndarray:
        if self.kinds[name] == "location":
            return np.array([each or (np.nan, np.nan) for each in column], float)
        if self.kinds[name] == "vector":
            width = max(len(each) for each in column if each is not None)
            filled = [[np.nan] * width if each is None else each for each in column]
            return np.array(filled, np.float32).astype(float)
        x = np.array([np.nan if each is None else each for each in column], float)[:, None]
        x[~(np.abs(x) <= 1e100)] = np.nan
        return np.sign(x) * np.log1p(np.abs(x)) if self.scalings[name] == "log" else x

    def _block(self, name: str, column: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A feature as columns of numbers, with the centre and factor of each."""
        kind, centre, factor = self.kinds[name], 0.0, self.weights[name]
        if name in self.shapes:
            x = np.array([[_shaped(self.shapes[name], self.shapes[name].positions, each)] for each in column])
            if kind == "number" and not self.impute:
                x[np.isnan(self._floats(name, column))] = np.nan
        elif kind == "category":
            x = np.array([[each == label for label in dict.fromkeys(column)] for each in column], float)
            factor *= 0.5 ** (1 / self.p)  # Two one-hot rows then differ by exactly 1.
        elif kind == "tags":
            x = _encode_sets(column, self.metric == "cosine")
        else:
            x, (mean, origin, scale) = self._floats(name, column), self.fits[name]
            if self.impute:
                x = np.where(np.isnan(x), mean.astype(np.float32) if kind == "vector" else mean, x)
            if kind == "location":  # As the way from the query, which is last.
                x, factor = _great_circle(x, x[-1])[:, None], factor / scale
            elif kind == "number":
                centre, factor = origin, factor / scale
            elif len(self.table) > 1:
                x = _unit(x)
        return x, np.full(x.shape[1], centre), np.full(x.shape[1], factor)


def vote_weights(
    distances: Sequence[float], k: int, weights: str = "uniform", keys: Sequence[Any] | None = None
) -> np.ndarray:
    """The vote of each row of a ranking that includes every row at the k-th distance, and the next row.

    Rows that tie with the k-th share the remaining votes equally. If more than 1,000 do and their `keys` are given,
    only the 1,000 with the smallest hashes share them.

    >>> vote_weights([0.5, 1, 1, 1, 1, 2], k=3).tolist()
    [1.0, 0.5, 0.5, 0.5, 0.5, 0.0]
    """
    ranking, fractions = np.array(distances, float), np.ones(len(distances))
    if len(ranking) > k:
        fractions, tied = (ranking < ranking[k - 1]).astype(float), np.flatnonzero(ranking == ranking[k - 1]).tolist()
        remaining = k - fractions.sum()
        if keys is not None and len(tied) > remaining:
            tied = sorted(tied, key=lambda i: (_hash_key(keys[i]), keys[i]))[:1000]
        fractions[tied] = remaining / len(tied)
    finite = np.minimum(ranking, 1e39)  # Beyond float32.
    return np.asarray(fractions * _named("weights", weights, _VOTES)(finite, [*finite, np.inf][min(k, len(finite))]))


def probabilities(
    labels: Sequence[Any],
    distances: Sequence[float],
    weights: str = "uniform",
    class_weight: Mapping[Any, float] | None = None,
    expecting: Sequence[Mapping[Any, float]] | None = None,
    *,
    k: int | None = None,
    keys: Sequence[Any] | None = None,
    calibration: Mapping[str, Any] | None = None,
    classes: Collection[Any] | None = None,
) -> dict[Any, float]:
    """Each label's share of the votes, smallest label first.

    With `k`, the arguments describe a ranking as `vote_weights` takes it. Without, every label votes, and `distances`
    may go on to the next row, as a kernel needs. To adjust, `expecting` has what is `expected` of the query, and then
    of each row. With `model.recipe.calibration` and `model.classes`, every class gets its calibrated probability.
    """
    votes = _get_votes(distances, len(labels), weights, k, keys)
    # A row that ties with the k-th or follows it is listed only if it has a vote.
    is_listed = [
        k is None or len(labels) <= k or d < distances[k] or vote > 0 for d, vote in zip(distances, votes, strict=False)
    ]
    totals = dict.fromkeys(sorted(label for label, listed in zip(labels, is_listed, strict=True) if listed), 0.0)
    if expecting:
        (asked, *near), votes = expecting, votes * votes.sum() / (votes**2).sum()
        factors = dict.fromkeys(labels, 1 / votes.sum())
        for label in asked.keys() & factors.keys():
            seen, due = votes @ [each == label for each in labels], votes @ [each[label] for each in near]
            factors[label] = asked[label] * (seen + 1) / (due + 1) / (seen or 1)
        votes = votes * [factors[label] for label in labels]
    for label, weight in zip(labels, votes, strict=True):
        if label in totals:
            totals[label] += weight * (class_weight or {}).get(label, 1.0)
    fractions = {label: float(total / sum(totals.values())) for label, total in totals.items()}
    if calibration is None:
        return fractions
    if classes is None:
        raise ValueError("calibration requires classes. Pass classes=model.classes.")
    votes = votes * [(class_weight or {}).get(label, 1.0) for label in labels]
    count = votes.sum() ** 2 / (votes**2).sum()
    odds = {
        label: (count * fractions.get(label, 0) + calibration["pseudocount"] + count**-2) ** calibration["exponent"]
        for label in sorted({*classes, *(label for label in fractions if fractions[label])})
    }
    return {label: float((1 - 1e-6) * each / sum(odds.values()) + 1e-6 / len(odds)) for label, each in odds.items()}


def classify(
    labels: Sequence[Any],
    distances: Sequence[float],
    weights: str = "uniform",
    class_weight: Mapping[Any, float] | None = None,
    expecting: Sequence[Mapping[Any, float]] | None = None,
    *,
    k: int | None = None,
    keys: Sequence[Any] | None = None,
) -> Any:
    """The most probable label. Of those that are equal up to rounding, the smallest."""
    shares = probabilities(labels, distances, weights, class_weight, expecting, k=k, keys=keys)
    return next(label for label, share in shares.items() if share >= max(shares.values()) * (1 - 1e-11))


def regress(
    values: Sequence[float],
    distances: Sequence[float],
    weights: str = "uniform",
    expecting: Sequence[float] | None = None,
    relative: bool = False,
    *,
    k: int | None = None,
    keys: Sequence[Any] | None = None,
) -> float:
    """`relative` is as the shapes' output has it, and the rest as in `probabilities`."""
    y, change = np.array(values, float), expecting[0] - np.array(expecting[1:]) if expecting else 0
    adjusted = y * np.exp(np.clip(change, -50, 50)) if relative else y + change
    return float(np.average(adjusted, weights=_get_votes(distances, len(values), weights, k, keys)))


def expected(shapes: Any, row: Mapping[str, Any], target: str | None = None) -> Any:
    """What `Model.shapes()` make of a row: its effect on an amount, or the chance of each label."""
    scores: dict[Any, float] = {}
    for i, output in enumerate(shapes.outputs):
        if output.target == (target or shapes.outputs[0].target):
            score = sum(_shaped(shape, shape.effects[i], row[name]) for name, shape in shapes.features.items())
            if output.intercept is None:
                return score
            scores |= {output.against: 0.0, output.label: output.intercept + score}
    odds = np.exp(np.maximum(np.array([*scores.values()]) - max(scores.values()), -50))
    return dict(zip(scores, odds / odds.sum(), strict=True))


def _shaped(shape: Any, y: Sequence[float], value: Any) -> float:
    if shape.kind == "category":
        return y[shape.at.index(value) if value in shape.at else -1]
    if value is None or not abs(x := float(value)) <= 1e100:
        return y[-1]
    if (i := sum(knot <= x for knot in shape.at)) in (0, len(shape.at)):
        return y[max(i - 1, 0)]
    slope = (y[i] - y[i - 1]) / (shape.at[i] - shape.at[i - 1])
    return float(y[i - 1] - slope * shape.at[i - 1] + slope * (x + 1e-100))  # In a database's steps.


def _get_votes(
    distances: Sequence[float], count: int, weights: str, k: int | None, keys: Sequence[Any] | None
) -> np.ndarray:
    if k is not None:
        return vote_weights(distances, k, weights, keys)
    finite = np.minimum(np.array(distances, float), 1e39)
    return _named("weights", weights, _VOTES)(finite[:count], [*finite, np.inf][count])


def _hash_key(key: Any) -> int:
    """An integer's quadratic hash. Any other key is hashed by its text, a composite one as a JSON array."""
    if isinstance(key, Integral):
        prime = 2**31 - 1
        remainder = abs(int(key)) % prime
        return remainder * 1327217885 * abs((remainder if int(key) > 0 else -remainder) + 1013904223) % prime
    text = json.dumps(key, ensure_ascii=False, default=str) if isinstance(key, tuple) else str(key)
    return int.from_bytes(hashlib.sha256(text.encode()).digest())


def _named(option: str, name: str, choices: Mapping[str, Any]) -> Any:
    if name not in choices:
        raise ValueError(f"There is no {option} {name!r}. Use one of: {', '.join(choices)}.")
    return choices[name]


def _encode_sets(sets: list[Any], cosine: bool) -> np.ndarray:
    """Sets at unit length, the query last. Beside a set, an empty one counts as a disjoint one of that size."""
    tags, is_empty = sorted({tag for each in sets for tag in each or ()}), np.array([[not each] for each in sets])
    x = _unit(np.array([[False, *(tag in (each or ()) for tag in tags)] for each in sets], float))
    # An angle ignores the size. Otherwise the disjoint set adds the other one's differences once more.
    return np.hstack([x, is_empty if cosine else (x + x[-1]) * (is_empty != is_empty[-1])])


def _placed(table: Mapping[str, Sequence[Any]], location: Sequence[str]) -> Mapping[str, Sequence[Any]]:
    """With those two columns as one, whose impossible places are None."""
    if not location:
        return table
    pairs = np.array([table[name] for name in location], float).T.tolist()
    places = [(lat, lon) if abs(lat) <= 90 and abs(lon) <= 180 else None for lat, lon in pairs]
    return {name: table[name] for name in table if name not in location} | {"location": places}


def _great_circle(places: np.ndarray, other: np.ndarray) -> np.ndarray:
    north, east = np.abs(places - other).T
    widths = np.sin(np.radians(90 - np.abs(places[:, 0]))) * np.sin(np.radians(90 - abs(other[0])))
    haversine = np.sin(np.radians(north) / 2) ** 2 + widths * np.sin(np.radians(np.minimum(east, 360 - east)) / 2) ** 2
    return np.asarray(2 * _EARTH * np.arcsin(np.sqrt(np.minimum(haversine, 1))))


def _fit_places(places: np.ndarray, scaled: bool) -> tuple[np.ndarray, float, float]:
    """The mean and the deviation of their points in space."""
    lat, lon = np.radians(places).T
    points = _EARTH * np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    (x, y, z), spread = points.mean(axis=1), np.sqrt(points.var(axis=1).sum())
    return (
        np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]),
        0.0,
        spread if scaled and spread > 1e-6 else 1.0,
    )


def _kind(column: Sequence[Any]) -> str:
    first = next((each for each in column if each is not None), 0)
    if isinstance(first, set | frozenset):
        return "tags"
    return "category" if isinstance(first, str) else "vector" if np.ndim(first) else "number"


def _fit(x: np.ndarray, scaling: str | Mapping[str, float]) -> tuple[np.ndarray, float, float]:
    """The mean, the centre and the scale."""
    if not isinstance(scaling, str):
        return np.array([scaling["centre"]], float), scaling["centre"], scaling["scale"]
    centre, scale = _CENTRE_AND_SCALE[scaling](x)
    varies = x.max() > x.min() and scale >= max(1e-150, 2.0**-50 * abs(centre))  # By more than rounding.
    return x.mean(axis=0), centre, scale if varies else 1.0


def _sum(x: np.ndarray) -> np.ndarray:
    return np.cumsum(x, axis=1)[:, -1]  # In order, as a database adds.


def _unit(x: np.ndarray) -> np.ndarray:
    length = np.sqrt(_sum(x * x))[:, None]
    return x / np.where(length == 0, 1, length)


def _norm(gaps: np.ndarray, p: float) -> np.ndarray:
    if p in (1, 2):
        return _sum(gaps) if p == 1 else np.sqrt(_sum(gaps * gaps))
    top = gaps.max(axis=1)
    return np.where(top == 0, 0, top * _sum((gaps / top[:, None]) ** p) ** (1 / p))


def _cosine(rows: np.ndarray, query: np.ndarray) -> np.ndarray:
    # A power of two changes no direction, and keeps the squares finite.
    rows, query = (x * np.where(_sum(x * x) > 1e300, 2.0**-400, 1)[:, None] for x in (rows, query))
    lengths = np.sqrt(_sum(rows * rows)) * np.sqrt(_sum(query * query))
    distance = np.where(lengths == 0, 1, (lengths - _sum(rows * query)) / lengths)
    return np.where(distance < 2.0**-48, 0, distance)  # Below that is rounding: parallel rows tie.
