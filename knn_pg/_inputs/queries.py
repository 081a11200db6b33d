"""Many queries (an array, a frame or a list of rows) as one column for each feature."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np

from knn_pg._inputs.event_times import EventTimes
from knn_pg._inputs.names import match_name
from knn_pg._inputs.values import TEXT_FORMS, as_label, as_mapping, digits, is_missing, listed, plain
from knn_pg._math import earth
from knn_pg._math.rows import Rows, codes_of, pair_times
from knn_pg._recipe.recipe import LARGEST_VALUE, LOCATION, Column, Feature, Recipe
from knn_pg.errors import InvalidInput, Option

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)
# As knn._moment has it.
_ISO = re.compile(r"-?[Ii]nfinity|\d{4,}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d){0,2})?)?( BC)?")
_DATE_REMEDY = "Give a date such as '2024-01-31'."
_MOMENTS, _DURATIONS = ("date", "timestamp"), ("time", "interval")
_SPELLINGS: dict[str, Callable[[str], str]] = {
    "number": digits,
    "bool": lambda text: json.dumps(_TRUTHS[text.strip().lower()]),
    "uuid": lambda text: str(UUID(text)),
    "padded": lambda text: text.rstrip(" "),
    "caseless": str.lower,
}


@dataclass(frozen=True, eq=False)
class Queries:
    recipe: Recipe
    numbers: np.ndarray  # The recipe's amounts.
    others: dict[str, np.ndarray]  # Each other feature: labels, lists of tags, or a matrix of vectors.
    same: dict[str, np.ndarray]
    # For a column of `numbers`, the queries that gave it as text, and those texts. Only the server reads them.
    texts: dict[int, tuple[list[int], list[str]]]
    times: EventTimes | None = None  # Under `before`, the last column of `numbers` without rounding.

    @classmethod
    def of(cls, recipe: Recipe, X: Any) -> Queries:
        """Missing values stay, as NaN. If there are `texts`, the numbers are not known until `with_texts_read`."""
        X, by_name = _dense(X), recipe.same or recipe.before
        if _is_matrix(X) and X.shape[1] == len(recipe.of("number")) == len(recipe.features) and not by_name:
            return cls._finished(recipe, X.astype(float, order="C"), {}, {})
        return cls.of_columns(recipe, *_columns(recipe, X))

    @classmethod
    def of_columns(cls, recipe: Recipe, count: int, columns: Mapping[str, Any]) -> Queries:
        numbers, texts = np.empty((count, len(recipe.amounts))), {}
        for j, feature in enumerate(recipe.amounts):
            values = _numbers(feature, columns[feature.name])
            if isinstance(values, list) and str in map(type, values):
                places = [i for i, value in enumerate(values) if type(value) is str]
                texts[j] = places, [values[i] for i in places]
                values = [_stand_in(value) if type(value) is str else value for value in values]
            numbers[:, j] = values
        return cls._finished(recipe, numbers, columns, texts)

    @classmethod
    def _finished(cls, recipe: Recipe, numbers: np.ndarray, columns: Mapping[str, Any], texts: Any) -> Queries:
        if numbers.size and not -LARGEST_VALUE <= numbers.min() <= numbers.max() <= LARGEST_VALUE:
            numbers[~(np.abs(numbers) <= LARGEST_VALUE)] = np.nan
        for j in (j for j, feature in enumerate(recipe.amounts) if feature.form == "real"):
            x = numbers[:, j]
            numbers[:, j] = np.where(np.abs(x) < 3e38, x.clip(-3e38, 3e38).astype("f"), x)
        readers = {"category": _labels, "tags": _tag_lists, "vector": _vectors}
        others = {f.name: readers[f.kind](f, columns[f.name]) for f in recipe.by_kind if f.kind != "number"}
        same = {column.name: _objects(plain(columns[column.name])) for column in recipe.same}
        same |= {c.name: _objects(list(map(as_label, same[c.name]))) for c in recipe.same if c.form in TEXT_FORMS}
        for column in (column for column in recipe.same if column.form in _MOMENTS):
            _each(column, same[column.name], _iso, _DATE_REMEDY)
        times = None
        if recipe.before:
            times = EventTimes.from_values(recipe.before[0], columns[recipe.before[0].name], numbers[:, -1])
        return cls(recipe, _on_earth(recipe, numbers), others, same, texts, times)

    def with_texts_read(self, meanings: Mapping[int, Mapping[str, float | None]], exact: Mapping[str, Any]) -> Queries:
        """Takes, for each column in `texts`, the number that each text stands for.

        `exact` has the unrounded numbers for the column of `before`, as text.
        """
        numbers, times = self.numbers.copy(), self.times
        for j, (places, texts) in self.texts.items():
            numbers[places, j] = np.array(list(map(meanings[j].__getitem__, texts)), float)
            if times is not None and j == numbers.shape[1] - 1:
                times = times.replace_values(places, [Decimal(exact[text] or 0) for text in texts], numbers[places, j])
        return replace(self, numbers=_on_earth(self.recipe, numbers), texts={}, times=times)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, which: Any) -> Queries:
        assert not self.texts, "texts are read first"
        others, same = ({name: each[which] for name, each in part.items()} for part in (self.others, self.same))
        return Queries(self.recipe, self.numbers[which], others, same, {}, self.times and self.times.take(which))

    def answerable(self) -> np.ndarray:
        """Which queries have the values that the model needs."""
        lacking, dated = self._lacking(), self._dated()
        whole = np.asarray(~lacking.any(axis=1))
        if not self.recipe.imputes:
            return whole & dated
        # Coding labels takes time, so only where they decide.
        answerable = np.asarray(whole | ~lacking.all(axis=1)) & dated
        if not answerable.all():
            answerable[~answerable] = replace(self, texts={}).take(~answerable).rows().usable(self.recipe)
        return answerable

    def checked(self) -> Queries:
        if (answerable := self.answerable()).all():
            return self
        row = answerable.argmin()
        if not self._dated()[row]:
            cause = f'Query {row} has no value for "{self.recipe.before[0].name}"'
            raise InvalidInput(f"{cause}, which its neighbours must come before. Give it one.")
        if self.recipe.imputes:
            remedy = "Give a value for at least one feature."
            raise InvalidInput(f"Query {row} has no value at all, so nothing is near it.", remedy)
        name = [*self.recipe.of("number"), *self.recipe.of("vector")][self._lacking()[row].argmax()].name
        name = LOCATION if any(name == each.name for each in self.recipe.located) else name
        raise InvalidInput(
            f'Query {row} has no value for feature "{name}" (it is NULL, NaN, infinite or out of range).',
            "Give one, or create the model with {}.",
            Option("missing", "impute"),
        )

    def rows(self) -> Rows:
        of = self.recipe.of
        category, tags, vector = ([self.others[f.name] for f in of(kind)] for kind in ("category", "tags", "vector"))
        sets = [[np.sort(codes_of(each)) for each in column] for column in tags]
        moments = None if self.times is None else pair_times(self.times.encoded, self._dated())
        return Rows.of(self._parted()[0], [codes_of(column) for column in category], sets, vector, moments)

    def mappings(self) -> list[dict[str, Any]]:
        """As SQL takes them."""
        names = [feature.name for feature in self.recipe.amounts]
        columns = self.same | dict(zip(names, self.numbers.T, strict=True)) | self.others
        values = {name: plain(column) for name, column in columns.items()}
        if self.times is not None:
            values[self.times.column.name] = self.times.to_json_values()
        for feature in self.recipe.of("vector"):
            values[feature.name] = [None if each[0] is None else each for each in values[feature.name]]
        return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]

    def _parted(self) -> list[np.ndarray]:
        """The features' numbers, and the moments."""
        return np.hsplit(self.numbers, [self.numbers.shape[1] - len(self.recipe.before)])

    def _dated(self) -> np.ndarray:
        return np.asarray(~np.isnan(self._parted()[1]).any(axis=1))

    def _lacking(self) -> np.ndarray:
        firsts = [self.others[feature.name][:, :1] for feature in self.recipe.of("vector")]
        numbers = self._parted()[0]
        return np.isnan(np.hstack([numbers, *firsts]) if firsts else numbers)


def _on_earth(recipe: Recipe, numbers: np.ndarray) -> np.ndarray:
    """Half a location, or an impossible one, is a missing one."""
    if (place := recipe.place) is not None:
        numbers[~earth.possible(numbers[:, place : place + 2]), place : place + 2] = np.nan
    return numbers


def _dense(X: Any) -> Any:
    """The rarer kinds of array, as what they stand for."""
    if hasattr(type(X), "collect") or hasattr(type(X), "toarray"):
        raise InvalidInput(f"X is a {type(X).__name__}. Call its collect() or toarray() first.")
    if not isinstance(X, np.ndarray):
        return X
    if X.dtype.names:
        return [dict(zip(X.dtype.names, row, strict=True)) for row in X]
    return X.tolist() if not X.ndim or np.ma.isMaskedArray(X) or (X.ndim == 1 and X.dtype == object) else X


def _is_matrix(X: Any) -> bool:
    return isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"


def _columns(recipe: Recipe, X: Any) -> tuple[int, Mapping[str, Any]]:
    wanted = [column.name for column in recipe.asked]
    names = list(getattr(X, "column_names", getattr(X, "columns", ())))
    if any(isinstance(name, str) for name in names):
        return len(X), {name: X[_find(name, names, "The frame")] for name in wanted}
    X = X.to_numpy() if names else [X] if isinstance(X, Mapping) else X
    if not isinstance(X, np.ndarray):
        if isinstance(X, str | bytes) or not hasattr(X, "__iter__"):
            raise InvalidInput(f"X is a {type(X).__name__}. Give a 2-D array, a frame or a list of rows.")
        X = [as_mapping(row) for row in (X if isinstance(X, list | tuple) else listed(X, "X"))]
        if all(isinstance(row, Mapping) for row in X):
            return len(X), {
                name: [row[name if name in row else _find(name, row, f"Query {i}")] for i, row in enumerate(X)]
                for name in wanted
            }
    for columns, relation in ((recipe.same, "share"), (recipe.before, "come before")):
        if columns:
            raise InvalidInput(
                f'The queries lack "{columns[-1].name}", which neighbours must {relation}. Give them by name.'
            )
    return len(X), _by_position(recipe.features, X)


def _by_position(features: Sequence[Feature], X: Any) -> dict[str, Any]:
    """A vector takes one place in a row, or as many as it has dimensions."""
    rows = X[:1] if _is_matrix(X) else X
    if any(isinstance(row, str | Mapping) or not hasattr(row, "__len__") for row in rows):
        raise InvalidInput("X must hold one row for each query. For a single query, pass [row].")
    widths, flat = {len(row) for row in rows}, sum(feature.dims for feature in features)
    if widths <= {flat} and flat > len(features):
        X = X if _is_matrix(X) else np.array(X, object).reshape(len(X), flat)
        parts = np.split(X, np.cumsum([feature.dims for feature in features])[:-1], axis=1)
        return {f.name: part if f.kind == "vector" else part[:, 0] for f, part in zip(features, parts, strict=True)}
    if wrong := widths - {len(features)}:
        expected = ", ".join(f.name + f" ({f.dims} dimensions)" * (f.kind == "vector") for f in features)
        raise InvalidInput(
            f"A query has {min(wrong)} values, but the model takes: {expected}. Give them in that order."
        )
    return {f.name: X[:, j] if _is_matrix(X) else [row[j] for row in X] for j, f in enumerate(features)}


def _find(name: str, available: Any, holder: str) -> str:
    names = [each for each in available if isinstance(each, str)]
    if (found := match_name(name, names)) is None or names.count(found) > 1:
        problem = "repeats" if found else "lacks"
        raise InvalidInput(f'{holder} {problem} "{name}", which the model needs once. It has: {", ".join(names)}.')
    return found


def _objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _each(feature: Column, values: Any, read: Callable[[Any], Any], remedy: str) -> list[Any]:
    done: list[Any] = []
    values = values.to_pylist() if hasattr(values, "to_pylist") else values
    for value in values:
        try:
            done.append(read(value))
        except ValueError, TypeError, ArithmeticError, KeyError:
            shown = repr(plain(value))[:60]
            raise InvalidInput(f'Column "{feature.name}" cannot be {shown} (query {len(done)}). {remedy}') from None
    return done


def _numbers(feature: Feature, values: Any) -> Any:
    if not isinstance(values, list):
        array = np.asarray(values)
        if array.ndim == 1 and feature.form in {"M": _MOMENTS, "m": _DURATIONS}.get(array.dtype.kind, ()):
            return np.where(np.isnat(array), np.nan, array.astype(f"{array.dtype.kind}8[us]").view(np.int64) / 1e6)
        if array.dtype.kind in "biuf" and array.ndim == 1:
            return array
    remedy = _DATE_REMEDY if feature.form in _MOMENTS else "Give a number."
    return _each(feature, values, lambda value: value if type(value) is float else _number(value, feature), remedy)


def _number(value: Any, feature: Feature) -> float | str:
    """Or the text that a single search would send. Dates and times count in seconds, and without a zone are in UTC."""
    if is_missing(value):
        return np.nan
    if type(value) is int:
        return float(value) if abs(value) < 1e308 else np.nan
    if isinstance(value, Decimal) and feature.is_numeric:
        return float(value)
    if isinstance(value, date) and feature.form in _MOMENTS:
        # A plain datetime truncates the nanoseconds of a pandas Timestamp, as the other paths do.
        moment = datetime.combine(value, value.timetz() if isinstance(value, datetime) else time())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(value, timedelta) and feature.form in _DURATIONS:
        return value.total_seconds()
    if isinstance(value, time) and feature.form in _DURATIONS and not value.tzinfo:
        return (datetime.combine(date.min, value) - datetime.min).total_seconds()
    if isinstance(value, Real) and not isinstance(value, np.timedelta64):
        return float(value)
    value = plain(value)
    return np.nan if value is None else str(value) if isinstance(value, str) else float(value)


def _stand_in(text: str) -> float:
    """Until the text is read, all that `answerable` needs: whether it is a value."""
    return np.nan if text.lstrip("+-").lower() in ("nan", "inf", "infinity") else 0.0


def _iso(value: Any) -> Any:
    if isinstance(value, str) and not _ISO.fullmatch(value):
        raise ValueError
    return value


def _label(value: Any, form: str) -> Any:
    """Spelled as knn._label spells it."""
    value = plain(value)
    if isinstance(value, list | dict):
        raise TypeError
    if value is None:
        return None
    if form in TEXT_FORMS and not isinstance(value, str):
        return as_label(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return _SPELLINGS.get("number" if form == "real" else form, str)(text)


def _labels(feature: Feature, values: Any) -> np.ndarray:
    remedy = "Give one value of the type that its column has."
    return _objects(_each(feature, values, lambda value: _label(value, feature.form), remedy))


def _flat(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _flat(each)] if isinstance(value, list) else [value]


def _tag_lists(feature: Feature, values: Any) -> np.ndarray:
    def tags(value: Any) -> list[str]:
        if not isinstance(value := plain(value), list | None):
            raise TypeError
        return list({label for tag in _flat(value) if (label := _label(tag, feature.form)) is not None})

    return _objects(_each(feature, values, tags, "Give a list of tags."))


def _vectors(feature: Feature, values: Any) -> np.ndarray:
    def vector(value: Any) -> np.ndarray:
        if is_missing(value):
            return np.full(feature.dims, np.nan, np.float32)
        value = json.loads(value) if isinstance(value, str) else value
        with np.errstate(over="ignore"):
            components = np.asarray(value.to_numpy() if hasattr(value, "to_numpy") else value, np.float32)
        if components.shape != (feature.dims,) or not np.isfinite(components).all():
            raise ValueError
        return components

    if _is_matrix(values) and values.shape[1] == feature.dims and np.abs(values).max(initial=0) < 3e38:
        return values.astype(np.float32, copy=False)
    remedy = f"Give a vector of {feature.dims} dimensions, without NaN or infinity."
    return np.array(_each(feature, values, vector, remedy), np.float32).reshape(-1, feature.dims)
