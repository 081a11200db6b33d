"""A model's rows, read from its table as a few large binary blobs."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from knn_pg._db import expressions
from knn_pg._db.steps import Query, Steps, atomic, row
from knn_pg._inputs import event_times
from knn_pg._inputs.values import parser
from knn_pg._math import disk
from knn_pg._math.disk import Growing
from knn_pg._math.examples import Examples
from knn_pg._math.rows import Rows, codes_of, pair_times
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Column, CompositeKey, Recipe
from knn_pg._store.catalog import RowSql
from knn_pg._store.labels import in_order
from knn_pg.errors import InvalidInput

_BYTES_AT_ONCE = 32 << 20
_MOST_ROWS_IN_A_PAGE = 291
_TAG_SPANS, _TAGS = map(Rows._fields.index, ("tag_spans", "tags"))
TEXT_SETTINGS = {"extra_float_digits": "1"}
_SETTINGS = {"jit": "off", "cursor_tuple_fraction": "1", **TEXT_SETTINGS}
_PAGES = """
SELECT max(pg_relation_size(member)) / current_setting('block_size')::int, count(*),
       has_table_privilege($1::regclass, 'SELECT')
FROM knn._family($1::regclass) member
"""


class Targets(NamedTuple):
    values: np.ndarray  # (rows, targets): amounts, or positions in `labels`. NaN or -1 where missing.
    labels: tuple[list[str], ...]  # For each target, smallest first. Empty for a regression.

    @classmethod
    def of(cls, recipe: Recipe, texts: Sequence[Sequence[str | None]], count: int) -> Targets:
        if recipe.task != "classification":
            return cls(np.array(texts, float).reshape(len(texts), count).T, ())
        labels = tuple(in_order(t, set(each)) for t, each in zip(recipe.targets, texts, strict=True))
        return cls(np.column_stack([positions_in(*pair) for pair in zip(labels, texts, strict=True)]), labels)

    @classmethod
    def joined(cls, recipe: Recipe, parts: Sequence[Targets]) -> Targets:
        if all(part.labels == parts[0].labels for part in parts):
            return cls(np.concatenate([part.values for part in parts]), parts[0].labels)
        labels = tuple(
            in_order(target, {label for part in parts for label in part.labels[j]})
            for j, target in enumerate(recipe.targets)
        )
        return cls(np.concatenate([part.relabelled(labels).values for part in parts]), labels)

    def relabelled(self, labels: tuple[list[str], ...]) -> Targets:
        moves = (positions_in(new, [*old, None]) for new, old in zip(labels, self.labels, strict=True))
        return Targets(np.column_stack([move[own] for move, own in zip(moves, self.values.T, strict=True)]), labels)

    def take(self, which: Any) -> Targets:
        return Targets(disk.take(self.values, which), self.labels)

    def present(self) -> np.ndarray:
        return np.asarray((self.values >= 0 if self.labels else ~np.isnan(self.values)).all(axis=1))


class Contents(NamedTuple):
    keys: np.ndarray  # int64, or the keys' text
    rows: Rows
    targets: Targets
    groups: np.ndarray | None
    hashes: np.ndarray | None = None  # Of each row, if they were asked for.

    def take(self, which: Any) -> Contents:
        groups, hashes = (None if each is None else disk.take(each, which) for each in (self.groups, self.hashes))
        return Contents(disk.take(self.keys, which), self.rows.take(which), self.targets.take(which), groups, hashes)

    def check_unique(self, recipe: Recipe) -> None:
        if (repeated := self.keys[1:] == self.keys[:-1]).any():
            raise InvalidInput(
                f'Key "{recipe.key.name}" is not unique: {self.keys[repeated.argmax()]} repeats. Choose another key.'
            )

    def extend(self, recipe: Recipe, more: Contents) -> Contents:
        groups = None if self.groups is None else np.concatenate([self.groups, more.groups])
        targets = Targets.joined(recipe, [self.targets, more.targets])
        keys = np.concatenate([self.keys, more.keys])
        return _by_key(recipe, Contents(keys, self.rows.extend(more.rows), targets, groups))

    def usable(self, recipe: Recipe) -> np.ndarray:
        return self.rows.usable(recipe)

    def examples(self, recipe: Recipe, clusters: np.ndarray | None = None) -> Examples:
        """A row whose cluster is below 0 is left out."""
        voting = self.usable(recipe) & self.targets.present()
        if clusters is not None:
            voting &= clusters >= 0
            clusters = clusters[voting]
        keys, rows, targets, groups, _ = self if voting.all() else self.take(voting)
        classes = tuple(typed(*pair) for pair in zip(recipe.targets, targets.labels, strict=False))
        codes = tuple(map(codes_of, targets.labels))
        return Examples(rows, targets.values, classes, groups, codes, clusters, keys=keys)


def typed(column: Column, texts: Any) -> np.ndarray:
    """Keys or labels, from their text to their column's type."""
    parse = parser(column)
    return np.fromiter(
        map(parse, texts),
        parse if parse in (int, float) else bool if column.form == "bool" else object,
        len(texts),
    )


def sortable(key: Column, keys: np.ndarray) -> np.ndarray:
    if isinstance(key, CompositeKey):  # All at once, and then part by part, is many times quicker than one by one.
        columns = zip(*json.loads(f"[{','.join(keys.tolist())}]", parse_float=str), strict=True)
        parts = (
            column if part.is_integer or part.form in ("text", "bool") else map(parser(part), column)
            for part, column in zip(key.parts, columns, strict=False)
        )
        return np.fromiter(zip(*parts, strict=True), object, len(keys))
    return typed(key, keys) if key.is_numeric and not key.is_integer else keys


def key_array(key: Column, keys: Sequence[Any]) -> np.ndarray:
    return np.array(keys, np.int64 if key.is_integer else object)


def positions_in(labels: Sequence[str], texts: Sequence[str | None]) -> np.ndarray:
    place_of: Any = dict(zip(labels, itertools.count())).get
    return np.fromiter(map(place_of, texts, itertools.repeat(-1)), np.int64, len(texts))


def rows_within(recipe: Recipe, memory: float) -> int:
    """How many rows take so many bytes, together with an index of them in this process."""
    return int(memory / (60 + 2.5 * _width(recipe))) + 1


def _width(recipe: Recipe) -> int:
    features = sum(4 * f.dims if f.kind == "vector" else 100 if f.kind == "tags" else 8 for f in recipe.features)
    return 16 + features + 8 * len(recipe.targets)


def read(recipe: Recipe, sql: RowSql, hashed: str | None, most_rows: int) -> Steps[Contents]:
    """Every row that the caller sees, as of one moment, in key order. `hashed` is SQL for a hash of each.

    More than `most_rows` are kept on disk.
    """
    settings = _SETTINGS | ({"enable_seqscan": "off"} if recipe.index else {})
    return (yield from atomic(_read(recipe, sql, hashed, most_rows), settings))


def _read(recipe: Recipe, sql: RowSql, hashed: str | None, most_rows: int) -> Steps[Contents]:
    query, at_once = blobs(recipe, sql, hashed), _BYTES_AT_ONCE // _width(recipe) + 1
    if recipe.index:
        pages, tables, sees_pages = yield from row(_PAGES, recipe.table)
        step = max(1, at_once // (_MOST_ROWS_IN_A_PAGE * tables))
        chunks = _by_pages(query, pages, step) if sees_pages else _by_keys(query, sql, at_once)
    else:  # It may have neither pages nor an index.
        step, pages = 1, (yield from row(f"SELECT count(*) / {at_once} + 1 FROM {recipe.table}"))[0]
        chunks = f"({query}" + f" GROUP BY (hashtext({sql.key.text}) & 2147483647) % {pages}" * (pages > 1) + ")"
    yield Query(f"DECLARE knn_pg_rows NO SCROLL CURSOR FOR SELECT blobs.* FROM {chunks} blobs")
    gathered = Gathering(recipe, hashed is not None, most_rows)
    with progress("Reading rows", pages) as advance:
        while chunk := (yield Query("FETCH knn_pg_rows", binary=True)):
            gathered.add(chunk[0])
            advance(step)
    yield Query("CLOSE knn_pg_rows")
    return gathered.contents()


def _by_pages(query: str, pages: int, step: int) -> str:
    return (
        f"generate_series(0, {pages}, {step}) _chunk (page), LATERAL ("
        f"{query} AND _s.ctid >= format('(%s,0)', _chunk.page)::tid AND _s.ctid < format('(%s,0)',"
        f" CASE WHEN _chunk.page + {step} > {pages} THEN 4294967294 ELSE _chunk.page + {step} END)::tid)"
    )


def _by_keys(query: str, sql: RowSql, step: int) -> str:
    """For a role with grants on columns alone, which may not read where a row lies."""
    numbered = f"SELECT {sql.key.value}, dense_rank() OVER (ORDER BY {sql.key.columns}) FROM {sql.rows}"
    return (
        f"(SELECT array_agg(key) FROM ({numbered}) numbered (key, n) GROUP BY n / {step}) _chunk (keys),"
        f" LATERAL ({query} AND {sql.key.listed('_chunk.keys')})"
    )


def key_blob(key: Column, sql: RowSql) -> str:
    return _int_blob(sql.key.stored) if key.is_integer else f"array_agg({sql.key.stored})"


def keys_from(key: Column, blob: Any) -> np.ndarray:
    return np.frombuffer(blob or b"", ">i8").astype(np.int64) if key.is_integer else key_array(key, blob or [])


def fingerprint(recipe: Recipe, sql: RowSql) -> str:
    """SQL for a hash of all that is read of a row."""
    texts = [sql.key.text, *sql.targets, *(f"({_select_time(column)})::text" for column in recipe.before)]
    return f'hashtextextended(ARRAY[{", ".join(texts)}]::text COLLATE "C", {sql.hash})'


def _select_time(column: Column) -> str:
    """SQL for a column of `before`, as `event_times.get_encoding` has it. It is NULL where the value is missing."""
    value = expressions.of(column)
    exact = {
        "float": f"{value}::float8",
        "integer": f"{value}::bigint",
        "date": f"({value} - '1970-01-01'::date)::bigint",
        "timestamp": f"((extract(epoch FROM {value}) - {event_times.TIMESTAMP_ORIGIN}) * 1000000)::bigint",
        "decimal": value if column.is_numeric else f"extract(epoch FROM {value})",
    }[event_times.get_encoding(column)]
    return f"CASE WHEN knn._present({value}) THEN {exact} END"


def _time_blobs(column: Column) -> list[str]:
    """The times, and whether each is present."""
    value = _select_time(column)
    if (dtype := event_times.get_dtype(column)) is object:
        blob = f"array_agg(coalesce({value}, 0)::text)"
    else:
        blob = (_float_blob if dtype is np.float64 else _int_blob)(f"coalesce({value}, 0)")
    return [blob, f"string_agg(boolsend(knn._present({expressions.of(column)}) IS TRUE), '')"]


def _decode_times(column: Column, blob: Any, presence: bytes | None) -> np.ndarray:
    if (dtype := event_times.get_dtype(column)) is object:
        values = np.array(list(map(Decimal, blob or ())), object)
    else:
        values = np.frombuffer(blob or b"", np.dtype(dtype).newbyteorder(">")).astype(dtype)
    return pair_times(values, np.frombuffer(presence or b"", bool))


def blobs(recipe: Recipe, sql: RowSql, hashed: str | None = None) -> str:
    """A query, open to more conditions, for one row of blobs that `Gathering` takes."""
    parts = [key_blob(recipe.key, sql)]
    parts += (_BLOBS[f.kind](value, f.dims) for f, value in zip(recipe.by_kind, sql.features, strict=True))
    for target, text, present in zip(recipe.targets, sql.targets, sql.targets_present, strict=True):
        if recipe.task == "classification":
            parts.append(f"array_agg(CASE WHEN {present} THEN {text} END)")
        else:  # A real goes by way of its text, as it does when SQL votes. That needs `TEXT_SETTINGS`.
            amount = f"coalesce(({text})::float8, 'NaN')" if target.form == "real" else expressions.amount(target)
            parts.append(_float_blob(amount))
    parts += _time_blobs(recipe.before[0]) if recipe.before else []
    parts += map(_int_blob, filter(None, (sql.group, hashed)))
    return f"SELECT {', '.join(parts)} FROM {sql.rows} WHERE {sql.key.present} AND {sql.member}"


def _int_blob(value: object) -> str:
    return f"string_agg(int8send({value}), '')"


def _float_blob(value: str) -> str:
    return f"string_agg(float8send({value}), '')"


_BLOBS: dict[str, Callable[[str, int], str]] = {
    "number": lambda value, _: _float_blob(value),
    "category": lambda label, _: _int_blob(f"knn._code({label})"),
    "tags": lambda labels, _: (
        "array_agg((SELECT string_agg(int8send(_c.code), '' ORDER BY _c.code)"
        f" FROM (SELECT knn._code(unnest({labels}))) _c (code)))"
    ),
    # All bits set is NaN.
    "vector": lambda value, dims: (
        f"string_agg(coalesce(knn._bytes({value}), decode(repeat('ff', {4 + 4 * dims}), 'hex')), '')"
    ),
}


class Gathering:
    """Joins rows of blobs. Arrays grow in place, so none is held twice, and move to disk beyond `most_rows`."""

    def __init__(self, recipe: Recipe, hashed: bool = False, most_rows: float = math.inf) -> None:
        self._recipe, self._hashed, self._most_rows = recipe, hashed, most_rows
        self._labels: list[dict[str | None, int]] = [{} for _ in recipe.targets]  # Numbered as they come.
        self._arrays = [Growing(each) for each in self._decoded(itertools.repeat(None))]

    def add(self, blobs: Sequence[Any]) -> Gathering:
        arrays, tags = self._decoded(iter(blobs)), self._arrays[_TAGS]
        arrays[_TAG_SPANS] += tags.rows
        outgrown = self._arrays[0].rows + len(arrays[0]) > self._most_rows
        for whole, more in zip(self._arrays, arrays, strict=True):
            (whole.to_disk() if outgrown else whole).append(more)
        return self

    def contents(self) -> Contents:
        recipe, (*rows, keys, values, groups, hashes) = self._recipe, [each.array() for each in self._arrays]
        self._arrays.clear()
        targets = Targets(values, ())
        if recipe.task == "classification":
            labels = tuple(in_order(*pair) for pair in zip(recipe.targets, map(set, self._labels), strict=True))
            as_numbered: Any = tuple(map(list, self._labels))
            blocks = (Targets(disk.take(values, some), as_numbered) for some in disk.slices(len(keys), 64))
            targets = Targets(disk.joined(each.relabelled(labels).values for each in blocks), labels)
        unsorted = Contents(keys, Rows(*rows), targets, groups if recipe.same else None)
        return _by_key(recipe, unsorted._replace(hashes=hashes) if self._hashed else unsorted)

    def _decoded(self, blobs: Iterator[Any]) -> list[np.ndarray]:
        """The fields of the rows, and then keys, targets, groups and hashes. A blob of no rows is None."""
        recipe = self._recipe
        count = len(keys := keys_from(recipe.key, next(blobs)))

        def column(type: str) -> np.ndarray:
            return np.frombuffer(next(blobs) or b"", type)

        numbers = _matrix([next(blobs) for _ in recipe.of("number")], count)
        categories = [column(">i8") for _ in recipe.of("category")]
        tags = [[np.frombuffer(each or b"", ">i8") for each in next(blobs) or ()] for _ in recipe.of("tags")]
        vectors = [column(">f4").reshape(count, each.dims + 1)[:, 1:] for each in recipe.of("vector")]
        targets = [next(blobs) for _ in recipe.targets]
        if recipe.task == "classification":
            values = np.column_stack([_numbered(*pair) for pair in zip(self._labels, targets, strict=True)])
        else:
            values = _matrix(targets, count)
        moments = _decode_times(recipe.before[0], next(blobs), next(blobs)) if recipe.before else None
        rows = Rows.of(numbers, categories, tags, vectors, moments)
        groups, hashes = (column(">i8") if each else np.empty(0, np.int64) for each in (recipe.same, self._hashed))
        return [*rows, keys, values, groups, hashes]


def _numbered(numbers: dict[str | None, int], texts: list[str | None] | None) -> np.ndarray:
    for label in set(texts or ()).difference(numbers):
        numbers[label] = len(numbers)
    return np.fromiter(map(numbers.__getitem__, texts or ()), np.int64, len(texts or ()))


def _matrix(blobs: Sequence[bytes], count: int) -> np.ndarray:
    by_column = np.frombuffer(b"".join(filter(None, blobs)), ">f8").reshape(len(blobs), count)
    return np.ascontiguousarray(by_column.T, np.float64)


def _by_key(recipe: Recipe, contents: Contents) -> Contents:
    """Takes the arrays over: the numbers are moved in place."""
    keys = sortable(recipe.key, contents.keys)
    if (keys[1:] >= keys[:-1]).all():
        return contents
    # Python's own sort has a fast path for text, which NumPy's lacks.
    order = (
        np.array(sorted(range(len(keys)), key=keys.tolist().__getitem__)) if keys.dtype == object else np.argsort(keys)
    )
    if contents.rows.on_disk:  # They stay there even if they are narrow, or their index would be built in memory.
        ordered = contents.take(order)
        return ordered._replace(rows=Rows(*map(disk.put, ordered.rows)))
    numbers = contents.rows.numbers
    for j in range(numbers.shape[1]):
        numbers[:, j] = numbers[order, j]
    rest = contents._replace(rows=contents.rows._replace(numbers=numbers[:, :0])).take(order)
    return rest._replace(rows=rest.rows._replace(numbers=numbers))
