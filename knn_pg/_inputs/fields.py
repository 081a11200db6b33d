"""A column of text on its way to a type, and what the other columns of its file have shown."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.reading import CHOICES, Bound, Locate, Options, shown
from knn_pg.errors import InvalidInput, Option

_DOUBTS = {
    "decimal": "the mark may start decimals or group thousands",
    "date_order": "the day or the month may come first",
}


@dataclass
class Conventions:
    """How one file writes its values."""

    options: Options
    separator: str
    locate: Locate
    ways: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # For an option, what fields show.
    missing: dict[str, None] = field(default_factory=dict)  # The words that were taken for missing.
    complete: bool = False  # Whether every column has been seen.

    def typed_as(self, kind: str, *names: str) -> Option:
        return Option("types", {**(self.options.types or {}), **dict.fromkeys(names, kind)})


@dataclass
class Strays(Exception):
    """The chosen fields are not `what` the rest of their column is."""

    fields: Fields
    chosen: pa.ChunkedArray
    what: str
    reading: Option | None  # The option by which the column could be read another way.
    suggested_type: str | None = None  # The value of `types` that would convert the invalid fields.


@dataclass(frozen=True)
class Fields:
    name: str
    text: pa.ChunkedArray  # Null where a value is missing.
    conventions: Conventions
    bound: Bound | None = None

    def holding(self, text: pa.ChunkedArray) -> Fields:
        return replace(self, text=text)

    def matching(self, pattern: str) -> pa.ChunkedArray:
        return pc.match_substring_regex(self.text, f"^(?:{pattern})$")

    def without(self, words: list[str]) -> tuple[Fields, list[str]]:
        """With null for these words, and those of them that it had."""
        missing = pc.is_in(self.text, pa.array(["", *words], pa.string()))
        if not some(missing):
            return self, []
        return self.holding(pc.if_else(missing, None, self.text)), list(filter(None, self.distinct(missing)))

    def distinct(self, chosen: pa.ChunkedArray) -> list[str]:
        return list(self.text.filter(chosen).unique().to_pylist())

    def mapped(self, read: Callable[[str], object], kind: pa.DataType) -> pa.ChunkedArray:
        """Each distinct text is read once."""
        texts = self.text.unique().drop_null()
        return pa.array(list(map(read, texts.to_pylist())), kind).take(pc.index_in(self.text, texts))

    def first(self, chosen: pa.ChunkedArray) -> str:
        """The start of a message about the first of the chosen fields."""
        row = pc.index(chosen, True).as_py()
        return f"On {self.conventions.locate(row)}, column {self.name!r} holds {shown(self.text[row])}"

    def require(
        self, fits: pa.ChunkedArray, what: str, reading: Option | None = None, suggested_type: str | None = None
    ) -> None:
        if not every(fits):
            raise Strays(self, pc.invert(fits), what, reading, suggested_type)

    def either(
        self, option: str, readings: Mapping[str, pa.ChunkedArray], what: str, usual: str = ""
    ) -> pa.ChunkedArray:
        """Choose among the `readings` that each value of `option` gives, which are null where it gives none.

        A new column is written one way, and the file's other fields may show which. For an existing column each field
        stands alone, or a row would mean one thing alone and another among others.
        """
        ways = self.conventions.ways[option]
        possible = [way for way, each in readings.items() if each.null_count == self.text.null_count]
        best = min(readings, key=lambda way: readings[way].null_count)
        values = pc.coalesce(*readings.values()) if self.bound else readings[best]
        untried = Option(option) if len(readings) < len(CHOICES[option]) else None
        self.require(pc.or_(self.text.is_null(), values.is_valid()), what.format(best), untried)
        if len(possible) == 1:
            ways.update(possible)
        settled = len(readings) == 1 or (len(possible) == 1 and not self.bound)
        if settled or not some(doubtful := pc.not_equal(*readings.values())):
            return values
        if not self.conventions.complete:
            raise Strays(self, doubtful, "clear until every column has been seen", None)
        if len(ways | {usual} - {""}) != 1 or (self.bound and usual not in possible):
            raise InvalidInput(
                f"{self.first(doubtful)}, which is ambiguous: {_DOUBTS[option]}.",
                f"Pass {' or '.join(['{}'] * len(possible))}." if possible else "Write the whole column one way.",
                *(Option(option, way) for way in possible),
            )
        return readings[usual or next(iter(ways))]


def every(flags: pa.ChunkedArray) -> bool:
    return bool(pc.all(flags, min_count=0).as_py())


def some(flags: pa.ChunkedArray) -> bool:
    return bool(pc.any(flags).as_py())


def share(flags: pa.ChunkedArray) -> float:
    """How many of the values that are present have the flag."""
    return float(pc.mean(flags).as_py() or 0)
