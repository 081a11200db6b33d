"""The sample of a large table on which options are tuned. Every row has the same chance to be in it."""

from collections.abc import Iterator

import numpy as np

from knn_pg._math.examples import Examples
from knn_pg._recipe.recipe import Recipe

MOST_ROWS = 200_000
DRAWS = 1 << 32  # The low bits of a hash, over this, are a draw between 0 and 1.
_MOST_VALUES = 50_000_000
_FEWEST_ROWS = 10_000
_FEWEST_GROUPS = 100
_FEWEST_OF_OTHER_CLASSES = 50
_GROWTH = 4


def rows_to_tune_on(recipe: Recipe) -> int:
    """It does not depend on the memory at hand, so that every machine gets the same answer."""
    return min(max(_MOST_VALUES // sum(feature.dims for feature in recipe.features), _FEWEST_ROWS), MOST_ROWS)


def sizes(most: int, total: int) -> Iterator[int]:
    """Of the samples to try in turn, short of all the rows. Favouring a rare class instead would flatter it."""
    while most < total:
        yield most
        most *= _GROWTH


def suffices(examples: Examples) -> bool:
    """Whether each target has rows enough to judge by beside those of its commonest class."""
    counts = (np.bincount(labels) for labels, _ in zip(examples.targets.T, examples.classes, strict=False))
    return examples.rows.size > 1 and all(each.sum() - each.max() >= _FEWEST_OF_OTHER_CLASSES for each in counts)


def largest_whole_group(size: int) -> int:
    return max(size // _FEWEST_GROUPS, 1)


def shares_of_groups(hashes: np.ndarray, counts: np.ndarray, size: int, total: int) -> np.ndarray:
    """How much of each group is in a sample of about `size` rows.

    A row needs its group's other rows as neighbours, so a small group is taken whole or not at all. A large one is
    thinned, and is that much likelier to be taken.
    """
    shares = np.clip(largest_whole_group(size) / counts, size / total, 1)
    return np.where(hashes % DRAWS / DRAWS * shares < size / total, shares, 0)


def sample(examples: Examples, most: int) -> Examples:
    """Of rows that are already here."""
    samples = (_drawn(examples, size) for size in sizes(most, examples.rows.size))
    return next(filter(suffices, samples), examples)


def _drawn(examples: Examples, size: int) -> Examples:
    if examples.groups is None:
        return examples.sample(size)
    hashes, counts = np.unique(examples.groups, return_counts=True)
    shares = shares_of_groups(hashes, counts, size, examples.rows.size).astype(np.float32)
    draws = np.random.default_rng(0).random(examples.rows.size, np.float32)
    return examples.take(np.flatnonzero(draws < shares[np.searchsorted(hashes, examples.groups)]))
