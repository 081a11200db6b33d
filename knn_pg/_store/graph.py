"""Approximate search: build pgvector's HNSW graph, and measure the least effort that reaches the recall."""

import json
import math
import statistics
from typing import Any

import numpy as np

from knn_pg._db.steps import Query, Steps, atomic, row, value
from knn_pg._inputs.values import as_json
from knn_pg._math import disk
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Recipe
from knn_pg._store.catalog import Stored, as_request
from knn_pg._store.contents import Contents

_FEWEST_ROWS = 2000  # Below this an exact search is as quick.
_PROBES = {1: 300, 10: 300, 30: 100, 100: 50, 180: 30, 300: 30}  # For each k that is measured, how many queries.
_MOST_EFFORT = 1000  # pgvector's limit on hnsw.ef_search.
_ROWS_AN_EFFORT = 40  # One more of effort takes about as long as an exact search does for so many rows.
_LARGE_GROUP = 0.03  # A smaller share of the rows would take more depth than is measured.
_INDEX_READS = """
SELECT pg_stat_get_xact_tuples_returned($1::regclass), pg_stat_get_xact_tuples_fetched($1::regclass)
"""
_MIN_LIVE_FRACTION = 0.99  # Of the entries that the measurement reads from the HNSW index.


class _GraphRejectedError(Exception):
    """Rolls back the savepoint that built an HNSW index. DROP INDEX would lock its table on every replica."""

    def __init__(self, *, has_dead_entries: bool) -> None:
        self.has_dead_entries = has_dead_entries


def hold_out(recipe: Recipe, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to index first, and those to measure with. A row in the graph finds its neighbours too easily."""
    if (recipe.search_recall or 1) == 1 or len(positions) < _FEWEST_ROWS:
        return positions, positions[:0]
    probes = np.random.default_rng(0).choice(len(positions), min(_PROBES[1], len(positions) // 10), replace=False)
    return np.delete(positions, probes), positions[probes]


def build(model: Stored, layout: str, contents: Contents, indexed: np.ndarray, held_out: np.ndarray) -> Steps[None]:
    """Keep a graph only if a search would ask it, and it reaches the recall with less work than an exact search."""
    probes, groups = contents.keys[held_out].tolist(), _large_groups(contents, indexed)
    tiers: list[dict[str, float]] = []
    is_measured = True
    # To tell a row's group takes the table, which a walk over faithful sketches does not read.
    if not model.recipe.same or (groups and not json.loads(layout)["faithful"]):
        try:
            tiers = yield from atomic(_measured(model, layout, probes, len(indexed) + len(held_out)))
        except _GraphRejectedError as error:
            is_measured = not error.has_dead_entries  # If not, status asks for another refresh.
    if is_measured:
        yield Query(
            f"UPDATE {model.named('fit')} SET graph = nullif($1::jsonb, '[]'),"
            " sketching = sketching || jsonb_build_object('graph', $1::jsonb) WHERE one",
            (json.dumps(tiers and groups + tiers),),
        )
    stored = "bigint" if model.recipe.key.is_integer else "text"
    yield Query(f"SELECT {model.named('place')}($1::{stored}[])", (probes,))


def _measured(model: Stored, layout: str, probes: list[Any], rows: int) -> Steps[list[dict[str, float]]]:
    """Build the graph, and find its effort for each depth. Raises _GraphRejectedError if there is none."""
    with progress("Building the graph", len(_PROBES) + 4) as advance:
        building = "SELECT knn._build_graph($1, $2::jsonb, $3::jsonb)"
        graph = yield from value(building, model.id, as_json(model.recipe.to_json()), layout)
        advance(4)
        returned_before, fetched_before = yield from row(_INDEX_READS, graph)
        truth: list[list[float]] = []
        for k, count in reversed(_PROBES.items()):
            truth += yield from _search(model, probes[len(truth) : count], k, None)
        tiers: list[dict[str, float]] = []
        for k, count in _PROBES.items():
            least = int(tiers[-1]["effort"]) // (1 if k > 10 else 2) if tiers else 0
            if tier := (yield from _cheapest(model, probes[:count], truth, k, least, rows)):
                tiers.append(tier | {"rows": rows})
            elif k > 1:  # A single row can take more effort than ten.
                break
            advance(1)
    # A search that meets dead entries falls back to an exact one, whose recall says nothing about the graph.
    returned, fetched = yield from row(_INDEX_READS, graph)
    has_dead_entries = fetched - fetched_before < _MIN_LIVE_FRACTION * (returned - returned_before)
    if has_dead_entries or not tiers:
        raise _GraphRejectedError(has_dead_entries=has_dead_entries)
    return tiers


def _large_groups(contents: Contents, indexed: np.ndarray) -> list[dict[str, Any]]:
    if contents.groups is None:
        return []
    sample = disk.take(contents.groups, indexed[:: 1 + len(indexed) // 100_000])
    roots, counts = np.unique(sample, return_counts=True)
    shares = zip(roots.tolist(), (counts / len(sample)).tolist(), strict=True)
    return [{"root": str(root), "share": share} for root, share in shares if share >= _LARGE_GROUP]


def _cheapest(
    model: Stored, probes: list[Any], truth: list[list[float]], k: int, least: int, rows: int
) -> Steps[dict[str, float] | None]:
    effort = max(k + 4, 10, least)
    while effort <= min(_MOST_EFFORT, k + rows / _ROWS_AN_EFFORT):
        found = yield from _search(model, probes, k, effort)
        recalls = [_recall(each, true[:k]) for each, true in zip(found, truth, strict=False)]
        recall = statistics.fmean(recalls)
        # Two standard errors to spare, so that the target also holds on other queries.
        if recall - 2 * statistics.stdev(recalls) / math.sqrt(len(recalls)) >= (model.recipe.search_recall or 1):
            return {"k": k, "effort": effort, "recall": recall}
        effort = math.ceil(effort * 1.2)
    return None


def _recall(found: list[float], true: list[float]) -> float:
    """Of the farthest third, or ten: a filter may keep only those. By distance, so either of two tied rows counts."""
    passed = max(0, min(len(true) - 10, len(true) * 2 // 3))
    near, all_ = (min(n, sum(d <= true[n - 1] for d in found)) for n in (passed, len(true)))
    return min(1, (all_ - near) / (len(true) - passed))


def _search(model: Stored, probes: list[Any], k: int, effort: int | None) -> Steps[list[list[float]]]:
    """Each probe's distances, among all the rows."""
    tiers = None if effort is None else json.dumps([{"k": k, "effort": effort}])
    yield Query(f"UPDATE {model.named('fit')} SET graph = $1::jsonb WHERE one", (tiers,))
    found = yield from value(
        f"SELECT json_agg(ARRAY(SELECT distance FROM {model.named('search')}({as_request('request')})))::text"
        " FROM jsonb_array_elements($1::jsonb) request",
        as_json([{"keys": [str(probe)], "k": k, "any_group": True} for probe in probes]),
    )
    return [[float(d) for d in each] for each in json.loads(found or "[]")]
