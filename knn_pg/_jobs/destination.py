"""Where a job's rows go: into a table, or into memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from knn_pg._db import binary_copy
from knn_pg._db.steps import CopyIn, Query, Steps, identifier, value
from knn_pg._jobs.arrow_types import concatenate_tables, convert_rows, get_select_expression
from knn_pg._load.transaction import run_table_write
from knn_pg.results import Written

_BINARY = {"smallint": "int16", "integer": "int32", "bigint": "int64", "double precision": "float64", "text": "string"}


class Destination(ABC):
    """`columns` maps each column's name to its SQL type."""

    def __init__(self, columns: dict[str, str]) -> None:
        self.columns = columns
        self.rows = self.skipped = 0

    def write(self, columns: Sequence[Any], skipped: int = 0) -> Steps[None]:
        """Append NumPy or Arrow columns of numbers, or of text that the SQL types accept.

        `skipped` is the number of source rows that got no result.
        """
        arrays = [each if isinstance(each, pa.Array) else pa.array(each) for each in columns]
        if len(arrays[0]):
            yield from self._write_arrays(arrays)
        self.rows, self.skipped = self.rows + len(arrays[0]), self.skipped + skipped

    @abstractmethod
    def write_query(self, query: str, *parameters: Any) -> Steps[None]:
        """Append the rows of a query."""

    @abstractmethod
    def compose_query(self) -> tuple[str, list[Any]]:
        """A query for the rows that `write` has appended, and its parameters."""

    @abstractmethod
    def finish(self) -> Steps[Any]:
        """Return the job's result."""

    @abstractmethod
    def _write_arrays(self, arrays: list[pa.Array]) -> Steps[None]: ...

    @property
    def _has_binary_types(self) -> bool:
        return set(self.columns.values()) <= set(_BINARY)

    def _cast_to_binary_types(self, arrays: list[pa.Array]) -> list[pa.Array]:
        return [array.cast(_BINARY[sql_type]) for array, sql_type in zip(arrays, self.columns.values(), strict=True)]

    def _compose_unnest(self, *batches: list[pa.Array]) -> tuple[str, list[Any]]:
        """A query that returns the rows of `batches` in the columns' types, and its parameters."""
        indices = range(len(self.columns))
        casts = ", ".join(f"c{index}::{sql_type}" for index, sql_type in enumerate(self.columns.values()))
        placeholders = ", ".join(f"${index + 1}::text[]" for index in indices)
        aliases = ", ".join(f"c{index}" for index in indices)
        texts = [[text for batch in batches for text in batch[index].cast("string").to_pylist()] for index in indices]
        return f"SELECT {casts} FROM unnest({placeholders}) input ({aliases})", texts


class TableDestination(Destination):
    def __init__(self, columns: dict[str, str], table: str, has_row_security: bool = False) -> None:
        super().__init__(columns)
        self.table, self._has_row_security = table, has_row_security

    def write_query(self, query: str, *parameters: Any) -> Steps[None]:
        statement = f"WITH inserted AS (INSERT INTO {self.table} {query} RETURNING 1) SELECT count(*) FROM inserted"
        self.rows += yield from run_table_write(value(statement, *parameters))

    def compose_query(self) -> tuple[str, list[Any]]:
        return f"TABLE {self.table}", []

    def finish(self) -> Steps[Written]:
        yield Query(f"ANALYZE {self.table}")
        return Written(self.table, self.rows, self.skipped)

    def _write_arrays(self, arrays: list[pa.Array]) -> Steps[None]:
        yield from run_table_write(self._insert(arrays) if self._has_row_security else self._copy(arrays))

    def _insert(self, arrays: list[pa.Array]) -> Steps[None]:
        """Row-level security rejects COPY FROM."""
        query, parameters = self._compose_unnest(arrays)
        yield Query(f"INSERT INTO {self.table} {query}", parameters)

    def _copy(self, arrays: list[pa.Array]) -> Steps[None]:
        format, encode = ("binary", self._encode_binary) if self._has_binary_types else ("csv", _encode_csv)
        yield CopyIn(f"COPY {self.table} FROM STDIN (FORMAT {format})", encode(arrays))

    def _encode_binary(self, arrays: list[pa.Array]) -> Iterator[bytes | memoryview]:
        yield binary_copy.HEADER
        yield binary_copy.encode(self._cast_to_binary_types(arrays))
        yield binary_copy.TRAILER


class ArrowDestination(Destination):
    """Needs no privilege to write, not even for a temporary table."""

    def __init__(self, columns: dict[str, str]) -> None:
        super().__init__(columns)
        self._batches: list[list[pa.Array]] = []
        self._tables: list[pa.Table] = []

    def write_query(self, query: str, *parameters: Any) -> Steps[None]:
        self._tables.append((yield from self._fetch_table(query, parameters)))
        self.rows += len(self._tables[-1])

    def compose_query(self) -> tuple[str, list[Any]]:
        return self._compose_unnest(*self._batches)

    def finish(self) -> Steps[pa.Table]:
        """Return the rows in the order of the first column, with `skipped` in the schema's metadata."""
        for batch in self._batches:
            if self._has_binary_types:
                self._tables.append(pa.table(self._cast_to_binary_types(batch), list(self.columns)))
            else:  # The server parses the text, as it does for a table.
                self._tables.append((yield from self._fetch_table(*self._compose_unnest(batch))))
        self._batches.clear()
        table = concatenate_tables(self._tables or [convert_rows([], self.columns)])
        return sort_table(table, [(0, "ascending")]).replace_schema_metadata({"skipped": str(self.skipped)})

    def _write_arrays(self, arrays: list[pa.Array]) -> Steps[None]:
        yield from ()
        self._batches.append(arrays)

    def _fetch_table(self, query: str, parameters: Sequence[Any]) -> Steps[pa.Table]:
        names = [identifier(name) for name in self.columns]
        expressions = ", ".join(map(get_select_expression, names, self.columns.values(), strict=True))
        # Unlike text, the binary format does not depend on DateStyle or IntervalStyle.
        rows = yield Query(f"SELECT {expressions} FROM ({query}) result ({', '.join(names)})", parameters, binary=True)
        return convert_rows(rows, self.columns)


def sort_table(table: pa.Table, sort_keys: list[tuple[int, str]]) -> pa.Table:
    """Sort stably by (column index, "ascending" or "descending") pairs, with nulls last."""
    import pyarrow.compute as pc

    # Arrow cannot sort an extension type, such as a UUID.
    columns = {str(index): table.column(index) for index, _ in sort_keys}
    sortable = {name: each.cast(getattr(each.type, "storage_type", each.type)) for name, each in columns.items()}
    return table.take(pc.sort_indices(pa.table(sortable), [(str(index), order) for index, order in sort_keys]))


def _encode_csv(arrays: list[pa.Array]) -> Iterator[bytes | memoryview]:
    from pyarrow import csv

    text = pa.BufferOutputStream()
    csv.write_csv(pa.table(arrays, [""] * len(arrays)), text, csv.WriteOptions(include_header=False))
    yield text.getvalue().to_pybytes()
