"""The rows that a job asks about, a chunk at a time: a model's own, or those of any table."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knn_pg._batch.batch import Batch
from knn_pg._batch.cache import Cached, Nearest, OwnKeys, Part
from knn_pg._batch.texts import read_texts
from knn_pg._db import expressions
from knn_pg._db.describe import Table, describe
from knn_pg._db.steps import Query, Steps, value
from knn_pg._inputs.event_times import get_encoding
from knn_pg._inputs.queries import Queries
from knn_pg._math import disk
from knn_pg._recipe.recipe import Column, Feature, parts_of
from knn_pg._store.catalog import Stored, key_sql
from knn_pg._store.contents import key_array
from knn_pg.errors import InvalidInput, Option

VALUES_AT_ONCE = 600_000


class Chunk(NamedTuple):
    keys: np.ndarray  # int64, or texts
    answerable: np.ndarray
    # Takes the places of some answerable rows, k and a radius. No row of the model finds itself.
    nearest: Callable[[np.ndarray, int, float], Steps[Nearest]]
    positions: np.ndarray  # Of these rows in their source.


Taker = Callable[[Chunk], Steps[None]]


@dataclass(frozen=True, eq=False)
class OwnRows:
    cached: Cached
    allowed: np.ndarray | None  # Which of them the job's scope lets be found,
    asked: np.ndarray | None  # and which are asked about. None is all.

    @property
    def part(self) -> Part:
        return self.cached.base

    @property
    def key(self) -> Column:
        return self.cached.fit.recipe.key

    @property
    def table(self) -> str:
        return self.cached.fit.recipe.table

    @property
    def rows(self) -> int:
        return len(self.part.usable) if self.asked is None else int(np.count_nonzero(self.asked))

    def read(self, size: int, take: Taker, advance: Callable[[int], Any]) -> Steps[None]:
        size, count = self.part.at_once(size), len(self.part.usable)
        for start in range(0, count, size):
            some = np.arange(start, min(start + size, count))
            if len(some := some if self.asked is None else some[self.asked[some]]):
                keys = disk.take(self.part.contents.keys, some)
                yield from take(Chunk(keys, self.part.usable[some], partial(self._nearest, some), some))
                advance(len(some))

    def _nearest(self, positions: np.ndarray, places: np.ndarray, k: int, radius: float) -> Steps[Nearest]:
        own, (keys, _, targets, groups, _) = positions[places], self.part.contents
        groups = None if groups is None else groups[own]
        found = self.part.index.search(self.part.prepared(own), k + 1, groups, self.allowed, radius)
        yield from ()
        return Nearest(found.without(own), keys, targets)


@dataclass(frozen=True)
class TableRows:
    model: Stored
    voters: bool
    source: Table
    key: Column
    rows: int
    searches: Batch

    @classmethod
    def of(
        cls, model: Stored, voters: bool, table: str, key: Any, searches: Callable[[int], Steps[Batch]]
    ) -> Steps[TableRows]:
        recipe, source = model.recipe, (yield from describe(table))
        source.some([column.name for column in recipe.asked])
        own = [part.name for part in parts_of(recipe.key)]
        fallback = own if source.name == recipe.table or not source.primary_key else source.primary_key
        if key is None and not set(fallback) <= set(source.columns):
            raise InvalidInput(
                f"{source.name} has no primary key to label its rows with.", "Name a column with {}.", Option("key")
            )
        labels = source.some(fallback if key is None else key)
        label = labels[0] if len(labels) == 1 else source.key([each.name for each in labels])
        yield from model.check_rights()
        rows = yield from value(f"SELECT count(*) FROM {source.name}")
        return cls(model, voters, source, label, rows, (yield from searches(rows)))

    @property
    def table(self) -> str:
        return self.source.name

    def read(self, size: int, take: Taker, advance: Callable[[int], Any]) -> Steps[None]:
        recipe = self.model.recipe
        asked = list({column.name: column for column in (*recipe.same, *recipe.before, *recipe.features)}.values())
        own = "NULL"
        if self.table == recipe.table:  # A row outside the model may have the key of one inside.
            own = f"CASE WHEN {self.model.member} THEN {(yield from key_sql(recipe.key)).stored} END"
        values = ", ".join([(yield from key_sql(self.key)).text, own, *map(self._value, asked)])
        yield Query(f"DECLARE knn_pg_input NO SCROLL CURSOR FOR SELECT {values} FROM {self.table} _s")
        done = 0
        while rows := (yield Query(f"FETCH {self.searches.comfortable(size)} knn_pg_input", binary=True)):
            keys, own_keys, *given = zip(*rows, strict=True)
            columns = {column.name: self._decoded(column, each) for column, each in zip(asked, given, strict=True)}
            queries = yield from read_texts(Queries.of_columns(recipe, len(rows), columns))
            nearest, positions = partial(self._nearest, queries, own_keys), np.arange(done, done := done + len(rows))
            yield from take(Chunk(np.array(keys, object), queries.answerable(), nearest, positions))
            advance(len(rows))
        yield Query("CLOSE knn_pg_input")

    def _nearest(self, queries: Queries, own: Any, places: np.ndarray, k: int, radius: float) -> Steps[Nearest]:
        key, own_keys = self.model.recipe.key, None
        if self.table == self.model.recipe.table:
            own = [own[place] for place in places]
            keys = key_array(key, [each or 0 for each in own] if key.is_integer else own)
            own_keys = OwnKeys(keys, np.array([each is not None for each in own], bool))
        return (yield from self.searches.nearest(queries.take(places), k, self.voters, radius, own_keys))

    def _value(self, wanted: Column) -> str:
        """This table's column need not have the type of the model's."""
        column, kind = self.source.column(wanted.name), getattr(wanted, "kind", "category")
        if self._is_exact_time(wanted):
            value = expressions.of(column)
            exact = f"{value}::text" if column.is_numeric else f"(extract(epoch FROM {value}) * 1000000)::bigint"
            return f"CASE WHEN knn._present({value}) THEN {exact} END"
        if self._is_amount(wanted):
            return expressions.amount(column)
        if kind == "vector" and column.form == "vector":
            value, fits = f"{expressions.of(column)}::knn._vector", "true"
            if self.table == self.model.recipe.table and self.source.modifiers[column.name] < 0:
                fits = f"knn._dims({value}) = {getattr(wanted, 'dims', 0)}"  # Another length is a missing value.
            return f"CASE WHEN {fits} THEN knn._bytes({value}) END"
        if column.is_array:
            if column.form in ("date", "timestamp", "interval"):  # A cast would follow the session's settings.
                return f"knn._text({expressions.of(column)})::text[]"
            return f"{expressions.of(column)}::{'real' if kind == 'vector' else 'text'}[]"
        return expressions.text(column, expressions.of(column))

    def _is_amount(self, wanted: Column) -> bool:
        column = self.source.column(wanted.name)
        groups = (("number", "real", "bool"), ("date", "timestamp"), ("time", "interval"))
        alike = any(column.form in group and wanted.form in group for group in groups)
        return isinstance(wanted, Feature) and wanted.kind == "number" and alike and not column.is_array

    def _is_exact_time(self, expected: Column) -> bool:
        """Whether it is the column of `before`, and float64 could round its values."""
        column = self.source.column(expected.name)
        is_before = any(expected.name == each.name for each in self.model.recipe.before)
        return is_before and self._is_amount(expected) and column.form != "bool" and get_encoding(column) != "float"

    def _decoded(self, wanted: Column, values: tuple[Any, ...]) -> Any:
        if self._is_exact_time(wanted):
            column = self.source.column(wanted.name)
            if not column.is_numeric:
                return np.array(values, "M8[us]" if column.form in ("date", "timestamp") else "m8[us]")
            parse = int if column.is_integer else Decimal
            return [None if text is None else parse(text) for text in values]
        if self._is_amount(wanted):
            return np.array(values, float)
        return [np.frombuffer(each, ">f4", offset=4) if isinstance(each, bytes) else each for each in values]


Source = OwnRows | TableRows
