"""Groups of rows that are chained within a radius, found without listing every pair."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from knn_pg._db.steps import Steps
from knn_pg._jobs.destination import Destination
from knn_pg._jobs.job import Job
from knn_pg._jobs.sources import VALUES_AT_ONCE, Chunk, OwnRows
from knn_pg._math import disk
from knn_pg._math.rows import Rows, code_of
from knn_pg._math.scaling import vector_spans
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Recipe
from knn_pg._search.search import Page

_LINKS = 8  # A row with fewer within the radius has no others.


def write(job: Job, radius: Any) -> Steps[Destination]:
    radius, recipe = Page.of(None, radius=radius).radius or 0.0, job.model.recipe
    out = yield from job.destination({"key": recipe.key.type, "group_key": recipe.key.type})
    source = yield from job.own_rows(only_allowed=True)
    rows = source.part.contents.rows
    is_comparable = rows.by_blocks(partial(_has_enough_features, source.cached.fit.recipe))
    if not is_comparable.all():  # The other rows are neither queries nor neighbors, so they link nothing.
        source = replace(source, allowed=is_comparable if source.allowed is None else is_comparable & source.allowed)
    keys, links = source.part.contents.keys, [np.empty((2, 0), np.int32)]
    groups, crowded = np.arange(len(keys), dtype=np.int32), np.zeros(len(keys), bool)

    def link(chunk: Chunk) -> Steps[None]:
        asked = np.flatnonzero(chunk.answerable & is_comparable[chunk.positions])
        (distances, found), own = (yield from chunk.nearest(asked, _LINKS, radius)).found, chunk.positions[asked]
        # A copy of an earlier row has no neighbour that the other lacks, unless they have different pasts.
        found[(distances[:, 0] == 0) & (found[:, 0] < own) & (not recipe.before), 1:] = -1
        asking, ranks = np.nonzero(found >= 0)
        links.append(np.array([own[asking], found[asking, ranks]], np.int32))
        crowded[own[found[:, -1] >= 0]] = True
        out.skipped += len(chunk.keys) - len(asked)
        if sum(each.size for each in links) > len(keys):
            groups[:] = _joined(groups, *np.hstack(links))
            del links[1:]

    yield from job.do("Searching", source, _LINKS, link)
    groups = _bridged(source, _joined(groups, *np.hstack(links)), crowded, radius)
    if radius == 0 and recipe.imputes:
        groups = _split_by_missing_values(recipe, rows, groups)
    twins, firsts = np.flatnonzero((np.bincount(groups) > 1)[groups]), np.full(len(keys), len(keys), np.int32)
    np.minimum.at(firsts, groups[twins], twins.astype(np.int32))
    for some in np.array_split(twins, len(twins) // VALUES_AT_ONCE + 1):
        yield from out.write([disk.take(keys, some), disk.take(keys, firsts[groups[some]])])
    return out


def _find_missing_values(recipe: Recipe, rows: Rows) -> np.ndarray:
    """A boolean array (rows, features), in the order of `recipe.by_kind`. An empty set of tags is missing."""
    is_missing = {
        "number": np.isnan(rows.numbers),
        "category": rows.categories == code_of(None),
        "tags": rows.tag_spans[:, :, 0] == rows.tag_spans[:, :, 1],
        "vector": np.isnan(rows.vectors[:, [span.start for span in vector_spans(recipe)]]),
    }
    return np.hstack([is_missing[kind] for kind in dict.fromkeys(feature.kind for feature in recipe.by_kind)])


def _has_enough_features(recipe: Recipe, rows: Rows) -> np.ndarray:
    """Whether each row has at least half of the features that count in a distance. A location is one feature."""
    is_missing, features = _find_missing_values(recipe, rows), recipe.by_kind
    is_counted = np.array([feature.weight > 0 for feature in features])
    if (latitude_index := recipe.place) is not None:
        is_missing[:, latitude_index] |= is_missing[:, latitude_index + 1]
        is_counted[latitude_index + 1] = False
    return np.asarray(2 * np.count_nonzero(is_missing[:, is_counted], axis=1) <= np.count_nonzero(is_counted))


def _split_by_missing_values(recipe: Recipe, rows: Rows, groups: np.ndarray) -> np.ndarray:
    """Split groups of equal rows by which features they lack: an imputed mean does not equal an actual value."""
    is_counted = [feature.weight > 0 and not feature.rules.labels for feature in recipe.by_kind]
    patterns = rows.by_blocks(lambda block: np.packbits(_find_missing_values(recipe, block)[:, is_counted], axis=1))
    members = np.flatnonzero((np.bincount(groups) > 1)[groups])
    labels = np.column_stack([groups[members], disk.take(patterns, members)])
    _, first_indices, subgroups = np.unique(labels, axis=0, return_index=True, return_inverse=True)
    representatives = members[first_indices[subgroups]]
    if recipe.before:  # Rows are linked only across different times.
        differs = (disk.take(rows.moments, members) != disk.take(rows.moments, representatives)).any(axis=1)
        representatives = np.where(np.isin(subgroups, subgroups[differs]), representatives, members)
    split_groups = np.arange(len(groups), dtype=np.int32)
    split_groups[members] = representatives
    return split_groups


def _joined(groups: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each row's group, numbered from 0, once those of these pairs are one."""
    count = int(groups.max(initial=-1)) + 1
    pairs = coo_array((np.ones(len(rows), bool), (groups[rows], groups[others])), (count, count))
    return np.asarray(connected_components(pairs, directed=False)[1][groups])


def _bridged(source: OwnRows, groups: np.ndarray, crowded: np.ndarray, radius: float) -> np.ndarray:
    """Join the groups that still touch. Two groups' numbers differ in some bit, so one search for each bit finds, for
    any two that touch, a link from at least one of them to another. Rounds go on until none does."""
    part, timed, same = source.part, bool(source.cached.fit.recipe.before), source.part.contents.groups
    # An unknown pair is of two crowded rows or, as only the later one finds it, of a crowded row and any other.
    reachable = np.flatnonzero(part.usable & (True if source.allowed is None else source.allowed) if timed else crowded)
    with progress("Joining groups") as advance:
        while crowded.any():
            numbers, before = np.unique(groups[reachable], return_inverse=True)[1], groups.max()
            for bit in range(int(numbers.max()).bit_length()):
                for side in (0, 1)[: 1 + timed]:
                    asking, asked = reachable[numbers >> bit & 1 == side], reachable[numbers >> bit & 1 != side]
                    asking, index = asking[crowded[asking]], part.index_of(asked)
                    partners = np.empty(len(asking), np.int32)
                    for some in disk.slices(len(asking), 4 * part.contents.rows.row_bytes):
                        own = None if same is None else same[asking[some]]
                        partners[some] = index.search(part.prepared(asking[some]), 1, own, None, radius).positions[:, 0]
                    groups = _joined(groups, asking[partners >= 0], asked[partners[partners >= 0]])
                    advance(1)
            if groups.max() == before:
                break
    return groups
