"""Fit a model on its rows, and write its index."""

from collections.abc import Iterator

import numpy as np

from knn_pg._db import binary_copy
from knn_pg._db.steps import CopyIn, Query, Steps
from knn_pg._math import disk
from knn_pg._math.additive import Additive
from knn_pg._math.learning import learn
from knn_pg._math.scaling import Space
from knn_pg._math.sketch import Sketcher
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Recipe
from knn_pg._store.catalog import Stored
from knn_pg._store.clustering import Cell, Clustering
from knn_pg._store.contents import Contents
from knn_pg.errors import InvalidInput

_SAMPLE_VALUES = 4_000_000


def fit_sketcher(recipe: Recipe, contents: Contents, positions: np.ndarray, pinned: Space | None) -> Sketcher:
    space = pinned or Space.fit(recipe, contents.rows, _shapes(recipe, contents) if recipe.has_shapes else None)
    enough = max(4000, _SAMPLE_VALUES // sum(feature.dims for feature in recipe.features))
    sample = contents.rows.take(positions[:: max(1, len(positions) // enough)])
    return Sketcher.fit(space, space.prepare(sample), stored=True)


def _shapes(recipe: Recipe, contents: Contents) -> Additive:
    examples = contents.examples(recipe)
    if examples.rows.size < 2:
        raise InvalidInput(f"Effects cannot be learned from {examples.rows.size} rows. Add rows that have a target.")
    return learn(recipe, examples)


def write(
    model: Stored, side: str, sketcher: Sketcher, contents: Contents, positions: np.ndarray, freeze: bool
) -> Steps[None]:
    """`freeze` spares the first searches from rewriting every page, but fails beside a caller's cursor."""
    rows, cells = (model.named(f"{part}_{side}") for part in ("rows", "cells"))
    space, hashes = sketcher.encoding.space, contents.hashes
    clustering = Clustering(sketcher, 1 if model.recipe.power == 1 else 2)  # pgvector measures only these two.
    column, precision = ("halfvec", np.float16) if sketcher.half else ("vector", np.float32)
    assert hashes is not None
    # A row may be sketched twice, and going along the shapes takes longer than all the rest.
    prepared = space.prepare(contents.rows) if model.recipe.learned_scaling and not contents.rows.on_disk else None

    def sketches_of(some: np.ndarray) -> np.ndarray:
        if prepared is not None:
            return sketcher.sketch(prepared.take(some))
        blocks = (contents.rows.take(some[block]) for block in disk.slices(len(some), contents.rows.row_bytes))
        return np.concatenate([sketcher.sketch(space.prepare(block)) for block in blocks])

    def row_blocks() -> Iterator[bytes | memoryview]:
        yield binary_copy.HEADER
        for in_cells, sketches, some in clustering.leaves(positions, sketches_of, contents.groups):
            sketches = sketches.astype(precision, copy=False)
            yield binary_copy.encode([in_cells, sketches, disk.take(contents.keys, some), disk.take(hashes, some)])
            advance(len(some))
        yield binary_copy.TRAILER

    with progress("Indexing rows", 1.3 * len(positions)) as advance:
        yield CopyIn(
            f"COPY {rows} (cell, {column}, key, hash) FROM STDIN (FORMAT binary, FREEZE {freeze})", row_blocks()
        )
        yield CopyIn(
            f"COPY {cells} (id, parent, capacity, radius, {column}) FROM STDIN (FORMAT binary)",
            [binary_copy.HEADER, _encode(clustering.cells, precision), binary_copy.TRAILER],
        )
        yield Query(f"SELECT knn._index_rows('{model.id}', '{side}'); ANALYZE {cells} (id, parent, capacity)")


def _encode(cells: list[Cell], precision: type) -> bytes | memoryview:
    if not cells:
        return b""
    types = (np.int32, np.int64, np.int32, np.float64, precision)
    fields = zip(zip(*cells, strict=True), types, strict=True)
    return binary_copy.encode([np.array(field, type) for field, type in fields])
