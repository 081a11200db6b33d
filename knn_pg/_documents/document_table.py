"""Which column holds what, in a table of ours, of langchain-postgres's or of an application's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

from knn_pg._db.describe import Table
from knn_pg._db.steps import Steps, execute, literal
from knn_pg._documents.validation import normalize_value
from knn_pg._recipe.recipe import Column
from knn_pg.errors import InvalidInput, Option

COLLECTION = "collection_id"  # As langchain-postgres names it.

_FILLED = """
SELECT attname::text, attgenerated <> '' FROM pg_attribute
WHERE attrelid = $1::regclass AND NOT attisdropped AND (atthasdef OR attidentity <> '')
"""


class Names(NamedTuple):
    """The columns that the user named. The others are found by their types and usual names."""

    id_column: str | None
    content_column: str | None
    embedding_column: str | None
    metadata_json_column: str | None
    metadata_columns: Iterable[str] | None


@dataclass(frozen=True)
class Layout:
    table: str  # Quoted and schema-qualified.
    key: Column
    content: Column
    embedding: Column
    fields: dict[str, Column]  # Metadata with columns of their own,
    rest: Column | None  # and the JSON column for all other.
    filled: dict[str, bool]  # Columns that Postgres can fill, and whether it alone may.
    collection: str | None  # The UUID that this store's rows have, where several stores share the table.

    @property
    def collection_sql(self) -> str:
        """The condition for this store's rows."""
        return "true" if self.collection is None else f"_s.{COLLECTION} = {literal(self.collection)}"

    def id_of(self, id: Any) -> str | None:
        """Return the canonical text of `id`, or None if no row could have it."""
        normalized = normalize_value(id, "An id")
        if isinstance(normalized, list | dict):
            raise InvalidInput(f"An id must be a string, an integer or a UUID, got {type(id).__name__}.")
        if normalized is None:
            return None
        text = str(normalized)
        try:
            if self.key.is_integer:
                return str(int(text)) if -(2**63) <= int(text) < 2**63 else None
            return str(UUID(text)) if self.key.form == "uuid" else text
        except ValueError:
            return None

    def ids_of(self, given: Iterable[Any]) -> list[str]:
        """Each once, and without those that no row could have."""
        return list(dict.fromkeys(id for each in given if (id := self.id_of(each)) is not None))


def layout_of(table: Table, names: Names, collection: str | None) -> Steps[Layout]:
    if names.id_column is None and len(table.primary_key) != 1:
        raise InvalidInput(
            f"{table.name} has no primary key of one column.", "Name a unique column with {}.", Option("id_column")
        )
    key = table.column(table.primary_key[0] if names.id_column is None else names.id_column)
    free = {name: each for name, each in table.columns.items() if each != key}
    if collection is not None:
        del free[COLLECTION]

    def take(option: str, what: str, suits: Callable[[Column], bool], *usual: str) -> Column:
        suitable = [name for name, each in free.items() if suits(each) and not each.is_array]
        if (given := getattr(names, option)) is not None:
            suitable = [name for name in suitable if name == table.column(given).name]
        if len(suitable := [name for name in usual if name in suitable][:1] or suitable) == 1:
            return free.pop(suitable[0])
        if suitable:
            cause = f"{table.name} has several {what} columns: {', '.join(suitable)}."
        else:
            cause = f"{table.name} has no {what} column" + ("" if given is None else f' "{given}"') + " to spare."
        raise InvalidInput(cause, "Name the right one with {}, or choose another table.", Option(option))

    embedding = take("embedding_column", "vector", lambda each: each.form == "vector", "embedding")
    content = take("content_column", "text", _is_text, "content", "document", "page_content", "text", "body")
    usual = [name for name in ("metadata", "cmetadata", "langchain_metadata") if name in free and is_json(free[name])]
    rest = take("metadata_json_column", "JSON", is_json, *usual) if usual or names.metadata_json_column else None
    if names.metadata_columns is None:
        fields = [each for each in free.values() if each.form != "vector" and not _is_for_search(each)]
    else:
        fields = table.some(names.metadata_columns)
    if taken := next((each.name for each in fields if each.name not in free), None):
        raise InvalidInput(f'Column "{taken}" has another use.', "Leave it out of {}.", Option("metadata_columns"))
    filled = dict((yield from execute(_FILLED, table.name)))
    return Layout(table.name, key, content, embedding, {each.name: each for each in fields}, rest, filled, collection)


def is_json(column: Column) -> bool:
    return column.type in ("json", "jsonb")


def _is_text(column: Column) -> bool:
    return column.form in ("text", "caseless")


def _is_for_search(column: Column) -> bool:
    return column.type.endswith(("tsvector", "sparsevec"))
