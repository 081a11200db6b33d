"""A pseudo-random order of examples that depends on their values alone, not on their keys."""

import numpy as np

from knn_pg._math.examples import Examples

_MAX_VECTOR_DIMENSIONS = 32  # Enough to tell embeddings apart.


def shuffle_by_value(examples: Examples) -> Examples:
    """Sort the examples by a hash of their values, so that folds dealt by position are the same under any keys."""
    rows = examples.rows
    float_columns = [*rows.numbers.T, *rows.vectors.T[:: rows.vectors.shape[1] // _MAX_VECTOR_DIMENSIONS + 1]]
    # Equal values must have equal bits: adding 0.0 removes the sign of zero, and NaNs differ in their payload.
    columns = [
        (np.where(np.isnan(column), np.inf, column).astype(np.float64) + 0.0).view(np.uint64)
        for column in (*float_columns, *examples.targets.T)
    ]
    columns += [*rows.categories.T, *(each for each in (examples.groups, examples.clusters) if each is not None)]
    for feature_index in range(rows.tag_spans.shape[1]):
        columns.append(np.zeros(rows.size, np.int64))
        np.bitwise_xor.at(columns[-1], *rows.tags_of(feature_index))
    hashes = np.zeros(rows.size, np.uint64)
    for column in columns:
        hashes = _mix_bits(hashes + column.astype(np.uint64))
    return examples.take(np.argsort(hashes, kind="stable"))


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))
