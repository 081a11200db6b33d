"""Many searches at once: in SQL, or in this process if that is quicker."""

import json
import math
import time
from typing import Any

import numpy as np

from knn_pg._batch import cache
from knn_pg._batch.cache import Cached, Nearest, OwnKeys
from knn_pg._db import expressions
from knn_pg._db.steps import Query, Steps, value
from knn_pg._engine.index import kernels_loaded
from knn_pg._inputs.queries import Queries
from knn_pg._inputs.values import as_json
from knn_pg._math import disk
from knn_pg._math.ties import from_ranked_rows
from knn_pg._progress import progress
from knn_pg._recipe.recipe import CompositeKey
from knn_pg._search import labels
from knn_pg._search.handle import Handle
from knn_pg._search.search import Scope
from knn_pg._store import contents, fit
from knn_pg._store.catalog import RowSql, Stored, as_request
from knn_pg._store.contents import Targets, key_array
from knn_pg._store.fit import Fit

_TRIAL = 3  # Queries to time in SQL before deciding on the rest.
_SQL_AT_ONCE = 500
# Rough costs, in seconds.
_QUICKEST_QUERY = 3e-4
_LOAD_KERNELS = 0.6
_LOAD_ROW, _LOAD_NUMBER, _LOAD_COMPONENT = 6e-7, 9e-8, 1e-8
_FILTER_ROW = 1e-7
_FROM_DISK = 3

_CHECK_SHARE = 0.25  # Checking rows that are cached, beside reading them.
_MOST_CHECKED = 16

_ROWS = """
SELECT CASE WHEN row_security_active($1::text) OR NOT $2::boolean
            THEN (knn._estimate('SELECT FROM ' || $1::text)).matches
            ELSE knn._tuples($1::text::regclass) END
"""


class Batch:
    """The searches of one call. In this process, they all see the table as of one moment."""

    def __init__(self, handle: Handle, model: Stored, scope: Scope, expected: int) -> None:
        self._handle, self._model, self._scope, self._expected = handle, model, scope, expected
        # Timings choose the path, so both must give one answer: many queries are exact, and only one uses a graph.
        has_graph = (model.recipe.search_recall or 1) < 1
        self._decided, self._avoids_graph = has_graph and expected == 1, has_graph and expected > 1
        self._cached: Cached | None = None
        self._fitted: Fit | None = None
        self._keys: tuple[Any, Any] = (None, None)

    def use(self, cached: Cached) -> Steps[None]:
        self._cached, self._decided = cached, True
        self._keys = yield from allowed_and_excluded(self._model, cached.sql, self._scope)

    def nearest(
        self, queries: Queries, k: int, voters: bool, radius: float = math.inf, own: OwnKeys | None = None
    ) -> Steps[Nearest]:
        """With `voters`, `k` includes `recipe.beyond`, and the result has the rows that tie with the last voter."""
        k -= self._model.recipe.beyond * voters
        if not self._decided:
            cached = yield from current_cache(self._handle, self._model)
            if (yield from self._is_worth_caching(cached, queries, k, voters)):
                yield from self.use(cached or (yield from _load(self._handle, self._model)))
            self._decided = True
        if self._cached is not None:
            groups = yield from self.find_groups(queries)
            if voters:
                return self._cached.find_voters(queries.rows(), groups, k, *self._keys, own)
            return self._cached.search(queries.rows(), groups, k, *self._keys, radius, own)
        nearest = yield from self._in_sql(queries, k, voters, radius, own)
        if voters and self._model.recipe.adjust:
            nearest = nearest._replace(asked=(yield from self._fit()).scores(queries.rows()))
        return nearest

    def comfortable(self, rows: int) -> int:
        """How many queries to take at a time, so that progress shows and Ctrl-C is heard."""
        if self._cached is not None:
            return self._cached.base.at_once(rows)
        return min(rows, _SQL_AT_ONCE) if self._decided else rows

    def fit_for_votes(self) -> Steps[Fit | None]:
        """None if the votes need nothing of it."""
        recipe = self._model.recipe
        return (yield from self._fit()) if recipe.adjust or recipe.class_weight is not None else None

    def classes(self) -> Steps[tuple[list[str], ...]]:
        return self._cached.classes if self._cached else (yield from classes(self._handle, self._model))

    def _fit(self) -> Steps[Fit]:
        self._fitted = self._fitted or (self._cached.fit if self._cached else (yield from fit.load(self._model)))
        return self._fitted

    def _is_worth_caching(self, cached: Cached | None, queries: Queries, k: int, voters: bool) -> Steps[bool]:
        handle = self._handle
        if cached is not None:
            return not self._scope.filter or _FILTER_ROW * len(cached.base.contents.keys) < self._in_sql_seconds()
        if self._expected == 1 and handle.seconds_in_sql < 0.02:
            return False
        recipe = self._model.recipe
        rows = (yield from value(_ROWS, recipe.table, recipe.index)) or 0
        if rows > contents.rows_within(recipe, disk.allowance()):
            rows, handle.seconds_in_sql = _FROM_DISK * rows, 0  # They would serve only this call.
        # Once SQL has cost as much as caching would have, cache the rows.
        budget = self._seconds_to_load(rows) - handle.seconds_in_sql
        if handle.seconds_a_query is None and self._expected > 10 * _TRIAL and self._in_sql_seconds() < budget:
            yield from self._in_sql(queries.take(slice(1)), k, voters)  # A connection's first search plans it all.
            yield from self._in_sql(queries.take(slice(_TRIAL)), k, voters)
        return self._in_sql_seconds() >= budget

    def _in_sql_seconds(self) -> float:
        return self._expected * (self._handle.seconds_a_query or _QUICKEST_QUERY)

    def _seconds_to_load(self, rows: float) -> float:
        recipe = self._model.recipe
        components = sum(feature.dims for feature in recipe.of("vector"))
        numbers = len(recipe.features) + len(recipe.targets)
        needs_kernels = not kernels_loaded() and rows * self._expected * (numbers + components) > 1e8
        return (
            0.003
            + _LOAD_KERNELS * needs_kernels
            + rows
            * (_LOAD_ROW + numbers * _LOAD_NUMBER + components * _LOAD_COMPONENT)
            * (_CHECK_SHARE if self._handle.checked else 1)
        )

    def _in_sql(
        self, queries: Queries, k: int, voters: bool, radius: float = math.inf, own: OwnKeys | None = None
    ) -> Steps[Nearest]:
        model, recipe, rows = self._model, self._model.recipe, []
        arguments = "'query', q.query" + ", 'exclude', (shared.request).exclude || q.own_key" * (own is not None)
        call = f"{model.named('search')}(jsonb_populate_record(shared.request, jsonb_build_object({arguments})))"
        within = radius if radius < math.inf else "Infinity" if self._avoids_graph else None
        request = model.request(
            k=k, radius=within, inner_search=True, task="voters" if voters else None, **self._scope._asdict()
        )
        own_keys = [] if own is None else [str(key) if present else None for key, present in zip(*own, strict=True)]
        started = time.perf_counter()
        with progress("Searching", len(queries)) as advance:
            for start in range(0, len(queries), _SQL_AT_ONCE):
                chunk = slice(start, start + _SQL_AT_ONCE)
                rows += yield Query(
                    "SELECT q.index + $1::int - 1, n.rank - 1, n.distance, n.vote IS NOT NULL,"
                    "  n.key, n.target, n.scores"
                    f" FROM (SELECT {as_request('$3')} OFFSET 0) shared (request), (SELECT query, index,"
                    "  array_remove(ARRAY[($4::text[])[index]], NULL)"
                    "  FROM jsonb_array_elements($2::jsonb) WITH ORDINALITY q (query, index)"
                    f" ) q (query, index, own_key), {call} n",
                    (start, as_json(queries.take(chunk).mappings()), request, own_keys[chunk]),
                    binary=True,
                )
                advance(_SQL_AT_ONCE)
        seconds = time.perf_counter() - started
        self._handle.seconds_in_sql += seconds
        if len(queries) >= _TRIAL:
            self._handle.seconds_a_query = seconds / len(queries)
        *ranking, keys, texts, scores = map(list, zip(*rows, strict=True)) if rows else [[]] * 7
        found, ties = from_ranked_rows((len(queries), k + recipe.beyond * voters), *ranking)
        by_row = [json.loads(text) if recipe.multi_output else [text] for text in texts]
        by_target = [[each[j] for each in by_row] for j in range(len(recipe.targets))]
        targets = Targets.of(recipe, by_target, len(rows))
        outputs = np.array([each[0] if each else [] for each in scores], float) if recipe.adjust else None
        return Nearest(found, key_array(recipe.key, keys), targets, None, outputs, ties=ties)

    def find_groups(self, queries: Queries) -> Steps[np.ndarray | None]:
        """The server spells the values, as it did the table's."""
        if not self._model.recipe.same:
            return None
        columns = [column.tolist() for column in queries.same.values()]
        # With its type, since 1 equals True. Lists and mappings cannot be hashed.
        marks = (
            zip(map(type, each), map(str, each) if {list, dict} & set(map(type, each)) else each, strict=True)
            for each in columns
        )
        firsts: dict[Any, int] = {}
        places = [firsts.setdefault(mark, i) for i, mark in enumerate(zip(*marks, strict=True))]
        distinct = [{name: each[i] for name, each in zip(queries.same, columns, strict=True)} for i in firsts.values()]
        query = f"SELECT ARRAY(SELECT knn._root({self._model.named('labels')}(jsonb_array_elements($1::jsonb))))"
        roots = np.zeros(len(places), np.int64)
        roots[list(firsts.values())] = yield from value(query, as_json(distinct))
        return roots[places]


def allowed_and_excluded(model: Stored, sql: RowSql, scope: Scope) -> Steps[tuple[Any, Any]]:
    filter, among, exclude = scope
    compiling = value("SELECT knn._predicate($1::regclass, $2::jsonb)", model.recipe.table, as_json(filter))
    condition = (yield from compiling) if filter else None
    allowed = (yield from _matching(model, sql, condition, among)) if condition or among is not None else None
    return allowed, (yield from _matching(model, sql, None, exclude)) if exclude else None


def _matching(model: Stored, sql: RowSql, condition: str | None, among: list[str] | None) -> Steps[np.ndarray]:
    key = model.recipe.key
    listed = expressions.typed(key, expressions.key_type(key), "$1", "A key")
    if isinstance(key, CompositeKey):
        listed = f"SELECT {model.named('spelled')}($1::text[])"
    chosen = sql.key.present if among is None else sql.key.listed(listed)
    if isinstance(key, CompositeKey):  # Hashed: as a join, each of a tenant's rows might meet each key.
        chosen = f"({chosen}) IS TRUE"
    kept = f"{chosen} AND {sql.member} AND {condition or 'true'}"
    query = f"SELECT {contents.key_blob(key, sql)} FROM {sql.rows} WHERE {kept}"
    return contents.keys_from(key, (yield Query(query, () if among is None else (among,), binary=True))[0][0])


def current_cache(handle: Handle, model: Stored) -> Steps[Cached | None]:
    """The rows that this process keeps, brought up to date, if the caller may use them."""
    if handle.cache is None:
        return None
    cached = yield from cache.follow(model, handle.cache)
    handle.cache = cached or handle.cache
    return cached


def whole_cache(handle: Handle, model: Stored) -> Steps[Cached]:
    cached = (yield from current_cache(handle, model)) or (yield from _load(handle, model))
    return cached.whole


def _load(handle: Handle, model: Stored) -> Steps[Cached]:
    """Rows that cannot follow the table, as under a policy, are kept by content, for whoever sees just those."""
    follows = yield from cache.version_of(model)
    handle.seconds_in_sql = 0
    if follows:
        handle.cache = None  # It is about to be replaced, and two might not fit.
    elif handle.checked and (known := handle.checked.get((yield from cache.content_of(model)))):
        return known
    cached, content = yield from cache.load(model, by_content=not follows)
    if cached.version is not None:
        handle.cache, handle.checked = cached, {}
    elif content:
        handle.checked = _fitting({**handle.checked, content: cached})
    return cached


def _fitting(checked: dict[Any, Cached]) -> dict[Any, Cached]:
    """The latest ones, as long as together they hold no more than twice the rows of the largest."""
    sizes = {content: len(each.base.contents.keys) for content, each in checked.items()}
    room, kept = max(2 * max(sizes.values()), 100_000), []
    for content in list(checked)[: -_MOST_CHECKED - 1 : -1]:
        if sizes[content] <= room:
            room -= sizes[content]
            kept.append(content)
    return {content: checked[content] for content in reversed(kept)}


def classes(handle: Handle, model: Stored) -> Steps[tuple[list[str], ...]]:
    """For each target, the labels of the rows that can vote."""
    if cached := (yield from current_cache(handle, model)):
        return cached.classes
    return (yield from labels.classes(handle, model))
