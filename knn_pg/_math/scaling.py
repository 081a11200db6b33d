"""Fit each number's centre and scale, as scikit-learn's scalers do."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from knn_pg._math import disk, earth
from knn_pg._math.additive import Additive
from knn_pg._math.rows import Rows
from knn_pg._recipe.recipe import Recipe
from knn_pg._recipe.scalings import SCALINGS, moments

_FITTED = ("centre", "scale", "mean", "deviation")
_EPSILON = float(np.finfo(float).eps)
_SMALLEST_SCALE = 1e-150  # Below this, the squares that make up a deviation underflow.


@dataclass(frozen=True, eq=False)
class Space:
    """A recipe with its fitted scaling: all that it takes to measure a distance."""

    recipe: Recipe
    centre: np.ndarray
    scale: np.ndarray
    mean: np.ndarray  # With the deviation, what drift is measured against; and what is imputed.
    deviation: np.ndarray
    mean_vector: np.ndarray
    shapes: Additive | None = None

    @classmethod
    def fit(cls, recipe: Recipe, rows: Rows, shapes: Additive | None = None) -> Space:
        """On the rows that count: the complete ones or, when imputing, each value that is present."""
        usable = rows.usable(recipe)
        counted = slice(None) if usable.all() else usable
        fitted = np.zeros((4, rows.numbers.shape[1]))
        for j, feature in enumerate(recipe.of("number")):
            if feature.pin:
                continue
            x = np.ascontiguousarray(disk.take(rows.numbers[:, j], counted))
            x = x[~np.isnan(x)] if recipe.imputes else x
            fit, transform = SCALINGS[feature.scaling][:2]
            x = transform(x) if transform else x
            if len(x):
                fitted[2:, j] = moments(x)
                fitted[:2, j] = fitted[2:, j] if fit is moments else fit(x)
        centre, scale, mean, deviation = fitted
        if (place := recipe.place) is not None:
            pair = slice(place, place + 2)
            centre[pair], (mean[pair], scale[pair]) = 0, _middle_and_spread(disk.take(rows.numbers[:, pair], counted))
            scale[pair] = 1 if recipe.located[0].scaling == "none" else scale[pair]
        # A spread that is no more than the rounding of the values is no spread.
        scale[scale < np.maximum(_SMALLEST_SCALE, 4 * _EPSILON * np.abs(centre))] = 1.0
        for j, feature in enumerate(recipe.of("number")):
            if feature.pin:  # It stands for the mean and the deviation too, so that nothing depends on the rows.
                fitted[:, j] = [feature.pin["centre"], feature.pin["scale"]] * 2
        if recipe.learned_scaling:  # Each category is then one more number.
            assert shapes is not None
            shapes = shapes.stretched() if SCALINGS[recipe.learned_scaling].keeps_order else shapes
            more = (0, len(recipe.of("category")))
            centre, scale = np.pad(centre, more), np.pad(scale, more, constant_values=1)
        return cls(recipe, centre, scale, mean, deviation, _mean_vector(recipe, rows, usable), shapes)

    @property
    def factor(self) -> np.ndarray:
        return np.array([feature.weight for feature in self.recipe.by_kind[: len(self.scale)]], float) / self.scale

    def prepare(self, rows: Rows) -> Rows:
        """Transform and impute. Distances are measured between prepared rows, of which just the usable are complete."""
        numbers, categories, vectors = rows.numbers, rows.categories, rows.vectors
        for j, feature in enumerate(self.recipe.of("number")):
            if not feature.pin and (transform := SCALINGS[feature.scaling].transform):
                numbers = numbers.copy() if numbers is rows.numbers else numbers
                numbers[:, j] = transform(np.ascontiguousarray(numbers[:, j]))
        if learned := self.recipe.learned_scaling:
            assert self.shapes is not None
            numbers, categories = self.shapes.positions(rows), categories[:, :0].copy()
            if (place := self.recipe.place) is not None:
                given = rows.numbers[:, place:]
                numbers[:, place : place + 2] = np.where(np.isnan(given), self.mean[place:], given)
        if (self.recipe.imputes or learned) and not rows.complete().all():
            numbers = numbers if learned else np.where(np.isnan(numbers), self.mean, numbers)
            vectors = np.where(np.isnan(vectors), self.mean_vector, vectors)
            empty = np.flatnonzero(~rows.usable(self.recipe))
            numbers[empty] = vectors[empty] = np.nan
        return rows._replace(numbers=numbers, categories=categories, vectors=vectors)

    def vector_lengths(self, rows: Rows) -> np.ndarray:
        """What each vector is divided by: its length in a mix, else 1."""
        spans = vector_spans(self.recipe)
        lengths = np.ones((rows.size, len(spans)))
        for j, span in enumerate(spans if self.recipe.mixed else ()):
            for start in range(0, rows.size, 1024):
                x = rows.vectors[start : start + 1024, span].astype(float)
                lengths[start : start + 1024, j] = np.sqrt(np.cumsum(x * x, axis=1)[:, -1])
        lengths[lengths == 0] = 1
        return lengths

    def to_json(self) -> dict[str, Any]:
        arrays = {name: each.tolist() for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return arrays | ({"shapes": self.shapes.to_json()} if self.shapes else {})

    @classmethod
    def from_json(cls, recipe: Recipe, stored: dict[str, Any]) -> Space:
        centre, scale, mean, deviation = (np.array(stored[name], float) for name in _FITTED)
        shapes = Additive.from_json(stored["shapes"]) if recipe.has_shapes else None
        return cls(recipe, centre, scale, mean, deviation, np.array(stored["mean_vector"], np.float32), shapes)


def vector_spans(recipe: Recipe) -> list[slice]:
    """Where each vector feature lies in `Rows.vectors`."""
    ends = accumulate((feature.dims for feature in recipe.of("vector")), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def _middle_and_spread(places: np.ndarray) -> tuple[np.ndarray, float]:
    """As a number's mean and deviation, of the points in space. Less than a millimetre is no spread."""
    points = earth.points(places[~np.isnan(places[:, 0])])
    spread = float(np.sqrt(points.var(axis=0).sum())) if len(points) else 0
    return earth.places(points.sum(axis=0)), spread if spread > 1e-6 else 1.0


def _mean_vector(recipe: Recipe, rows: Rows, usable: np.ndarray) -> np.ndarray:
    mean = np.zeros(rows.vectors.shape[1], np.float32)
    for span in vector_spans(recipe) if recipe.imputes else ():
        total, count = np.zeros(span.stop - span.start), 0
        for some in disk.slices(rows.size, rows.row_bytes):
            x = disk.take(rows.vectors[:, span], some)
            present = ~np.isnan(x[:, :1]) & usable[some, None]
            total, count = total + x.sum(axis=0, dtype=float, where=present), count + int(present.sum())
        mean[span] = total / max(count, 1)
    return mean
