"""A copy of the features, with each gap filled from the nearest rows that have that value."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knn_pg._db import expressions
from knn_pg._db.steps import Query, Steps, identifier
from knn_pg._engine.ties import Segment, find_ties
from knn_pg._inputs.values import as_json, parser
from knn_pg._jobs.destination import ArrowDestination, Destination, TableDestination
from knn_pg._jobs.job import Job
from knn_pg._jobs.sources import Chunk, OwnRows
from knn_pg._math import disk, earth, voting
from knn_pg._math.additive import slots_among
from knn_pg._math.found import Found
from knn_pg._math.rows import GAP, Rows, code_of, codes_of
from knn_pg._math.scaling import Space, vector_spans
from knn_pg._math.ties import find_tied_queries
from knn_pg._math.voting import Results, VoterBlock, Voters
from knn_pg._recipe.recipe import Feature, Recipe
from knn_pg._store.catalog import RowSql
from knn_pg.errors import ModelChanged

_FILLS_TABLE = "pg_temp.knn_pg_fills"
_MAX_BLOCK_VALUES = 1 << 22
_WIDER = {"smallint": "double precision", "integer": "double precision", "bigint": "numeric"}  # To hold a mean.
_FROM_AMOUNTS: dict[str, Callable[[np.ndarray], Any]] = {
    "bool": lambda x: x > 0.5,
    "date": lambda x: np.round(x / 86400).astype(np.int64).astype("M8[D]").astype(str),
    "timestamp": lambda x: np.datetime_as_string(np.round(x * 1e6).astype(np.int64).astype("M8[us]"), timezone="UTC"),
    "time": lambda x: [f"{each // 3600:.0f}:{each // 60 % 60:.0f}:{each % 60:.6f}" for each in x.tolist()],
    "interval": lambda x: [f"{each:f} seconds" for each in x.tolist()],
}


class Labels(NamedTuple):
    """Those of one category, smallest first."""

    codes: np.ndarray
    texts: list[str]


def write(job: Job, k: Any) -> Steps[Destination]:
    recipe = job.model.recipe
    k, types = recipe.k_or(k), {each.name: _type(each) for each in recipe.features}
    key = "key"
    while key in types:
        key += "_"
    out = yield from job.destination({key: recipe.key.type, **types})
    source = yield from job.own_rows()
    sql, labels = source.cached.sql, []
    for feature in recipe.of("category"):
        labels.append((yield from _labels(feature, sql, sql.features[recipe.by_kind.index(feature)])))
    # Only the fills come from here. The server adds all else, which so stays exactly as it is.
    fills: Destination = ArrowDestination(out.columns)
    if isinstance(out, TableDestination):  # Only a job that writes a table needs the TEMPORARY privilege.
        definitions = ", ".join(f"{identifier(name)} {sql_type}" for name, sql_type in out.columns.items())
        yield Query(f"CREATE TEMPORARY TABLE {_FILLS_TABLE} ({definitions})")
        fills = TableDestination(out.columns, _FILLS_TABLE)
    yield from job.do("Filling gaps", source, k, _Filler(source, k, labels, fills).fill)
    columns = (
        f"CASE WHEN {_lacks(each, sql.features[recipe.by_kind.index(each)])} THEN fills.{identifier(each.name)}"
        f" ELSE {expressions.of(each)}::{types[each.name]} END"
        for each in recipe.features
    )
    fills_query, parameters = fills.compose_query()
    yield from out.write_query(
        f"SELECT {sql.key.value}, {', '.join(columns)} FROM {sql.rows}"
        f" LEFT JOIN ({fills_query}) fills ({', '.join(map(identifier, out.columns))})"
        f" ON fills.{identifier(key)} = {sql.key.value} WHERE {sql.key.present} AND {sql.member}",
        *parameters,
    )
    if isinstance(fills, TableDestination):
        yield Query(f"DROP TABLE {_FILLS_TABLE}")
    out.skipped = fills.skipped
    return out


def _type(feature: Feature) -> str:
    return _WIDER.get(feature.type, feature.type) if feature.kind == "number" else feature.type


def _lacks(feature: Feature, read: str) -> str:
    return {"number": f"{read} = 'NaN'", "tags": "false"}.get(feature.kind, f"({read}) IS NULL")


def _labels(feature: Feature, sql: RowSql, label: str) -> Steps[Labels]:
    spelled = expressions.text(feature, expressions.of(feature))
    rows = yield Query(
        f'SELECT {label}, min({spelled} COLLATE "C") FROM {sql.rows}'
        f" WHERE ({label}) IS NOT NULL AND {sql.member} GROUP BY 1"
    )
    order = parser(replace(feature, type="numeric")) if feature.is_numeric else str
    rows = sorted(rows, key=lambda row: order(row[0]))
    return Labels(codes_of(row[0] for row in rows), [row[1] for row in rows])


class _Filler:
    def __init__(self, source: OwnRows, k: int, labels: list[Labels], fills: Destination) -> None:
        self._source, self._k, self._labels, self._fills = source, k, labels, fills
        self._recipe, self._space = source.cached.fit.recipe, _for_gaps(source.cached.fit.space)
        self._index = source.part.index_of(for_gaps=self._space)
        self._gaps = source.part.contents.rows.by_blocks(partial(_gaps, self._recipe))

    def fill(self, chunk: Chunk) -> Steps[None]:
        recipe, contents, allowed = self._recipe, self._source.part.contents, self._source.allowed
        lacking = self._gaps[chunk.positions].any(axis=1)
        own, gapped = chunk.positions[lacking], [each.name for each in recipe.by_kind if each.kind != "tags"]
        queries, answerable = _queries(self._space, contents.rows.take(own))
        fills, unfilled = {each.name: pa.nulls(len(own)) for each in recipe.features}, np.zeros(len(own), bool)
        for features, average in _averages(recipe, contents.rows, self._labels):
            column = gapped.index(features[0].name)
            if not (gap := self._gaps[own, column]).any():
                continue
            asked, donors = np.flatnonzero(gap & answerable), ~disk.take(self._gaps[:, column], slice(None))
            groups = None if contents.groups is None else contents.groups[own[asked]]
            donors = donors if allowed is None else donors & allowed
            answered, voters = self._find_voters(queries.take(asked), groups, donors)
            places = np.full(len(own), -1)
            places[asked[answered]] = np.arange(len(answered))
            unfilled |= gap & (places < 0)
            if len(answered):
                for each, values in zip(features, average(voters), strict=True):
                    fills[each.name] = pa.array(values).take(pa.array(places, mask=places < 0))
        yield from self._fills.write([chunk.keys[lacking], *fills.values()], int(unfilled.sum()))

    def _find_voters(self, queries: Rows, groups: np.ndarray | None, donors: np.ndarray) -> tuple[np.ndarray, Voters]:
        """Return the indices of the queries that have a donor, and their voters."""
        part, k, weighting = self._source.part, self._k, self._recipe.weights
        found = self._index.search(queries, k + 1, groups, donors)
        answered = np.flatnonzero(found.positions[:, 0] >= 0)
        found = Found(found.distances[answered], found.positions[answered])
        ties = find_ties(
            found.first(k),
            find_tied_queries(found, k, [weighting]),
            [Segment(self._index, part.contents.rows, queries.take(answered), donors)],
            None if groups is None else groups[answered],
            part.hasher.sort_rows,
        )
        return answered, Voters(found.first(k + self._recipe.beyond), weighting, [] if ties is None else [ties])


def _for_gaps(space: Space) -> Space:
    """A part of a row has no direction to compare, so cosine gives way to the Euclidean distance."""
    metric = "euclidean" if space.recipe.cosine else space.recipe.metric
    return replace(space, recipe=replace(space.recipe, missing="impute", metric=metric))


def _gaps(recipe: Recipe, rows: Rows) -> np.ndarray:
    """For each row, which of the features that can have a gap do. An empty set of tags is a value."""
    vectors = rows.vectors[:, [span.start for span in vector_spans(recipe)]]
    return np.hstack([np.isnan(rows.numbers), rows.categories == code_of(None), np.isnan(vectors)])


def _queries(space: Space, rows: Rows) -> tuple[Rows, np.ndarray]:
    """Prepared, with their gaps left open; and which of them have anything to be measured on."""
    prepared, null = space.prepare(rows), rows.categories == code_of(None)
    open_numbers = np.hstack([np.isnan(rows.numbers), null])[:, : prepared.numbers.shape[1]]
    queries = prepared._replace(
        numbers=np.where(open_numbers, np.nan, prepared.numbers),
        categories=np.where(null[:, : prepared.categories.shape[1]], GAP, prepared.categories),
        vectors=rows.vectors,
    )
    return queries, rows.hold_anything() & rows.dated()


def _averages(recipe: Recipe, rows: Rows, labels: list[Labels]) -> Iterator[tuple[list[Feature], Callable[..., Any]]]:
    """Features that are filled together, with the way from their voters to a column for each."""
    for j, feature in enumerate(recipe.of("number")[: recipe.place]):
        yield [feature], partial(_amounts, rows.numbers[:, j], _FROM_AMOUNTS.get(feature.form, np.asarray))
    if recipe.location:
        yield list(recipe.located), partial(_places, rows.numbers[:, -2:])
    for feature, codes, known in zip(recipe.of("category"), rows.categories.T, labels, strict=True):
        yield [feature], partial(_winners, codes, known)
    for feature, span in zip(recipe.of("vector"), vector_spans(recipe), strict=True):
        yield [feature], partial(_vectors, rows.vectors[:, span])


def _vote(voters: Voters, values: np.ndarray, combine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Call `combine` with the `values` of each query's voters and with their weights."""

    def vote_on_block(block: VoterBlock) -> Results:
        # The padding has no weight, but must be a row that has the value.
        positions = np.where(block.positions < 0, block.positions.max(axis=1, keepdims=True), block.positions)
        step = _MAX_BLOCK_VALUES // (positions.shape[1] * values[0].size) + 1
        slices = (slice(start, start + step) for start in range(0, len(positions), step))
        return (np.concatenate([combine(disk.take(values, positions[rows]), block.weights[rows]) for rows in slices]),)

    return voters.map(vote_on_block)[0]


def _amounts(values: np.ndarray, spell: Callable[[np.ndarray], Any], voters: Voters) -> Any:
    return [spell(_vote(voters, values, voting.regress))]


def _places(places: np.ndarray, voters: Voters) -> Any:
    sums = _vote(voters, places, lambda locations, weights: np.einsum("ijk,ij->ik", earth.points(locations), weights))
    return earth.places(sums).T


def _winners(codes: np.ndarray, labels: Labels, voters: Voters) -> Any:
    order = np.argsort(labels.codes)

    def find_winners(voter_codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if ((slots := slots_among(labels.codes[order], voter_codes)) == len(order)).any():
            raise ModelChanged("A label left the table while gaps were being filled. Try again.")
        return voting.pick_winners(*voting.tally_compactly(order[slots], weights, len(order)))

    return [[labels.texts[each] for each in _vote(voters, codes, find_winners).tolist()]]


def _vectors(vectors: np.ndarray, voters: Voters) -> Any:
    def compute_means(voter_vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("ijk,ij->ik", voter_vectors, weights / weights.sum(axis=1, keepdims=True)))

    return [[as_json(mean.tolist()) for mean in _vote(voters, vectors, compute_means)]]
