"""Collections of langchain-postgres's PGVector, which keeps all its stores in one table and their names in another."""

from typing import NamedTuple

from knn_pg._db.steps import Steps, execute, guarded, value
from knn_pg.errors import InvalidInput, ModelChanged, NotFound, Option

_COLLECTION_TABLE = """
SELECT format('%s.%I', c.relnamespace::regnamespace, c.relname)
FROM pg_constraint JOIN pg_class c ON c.oid = confrelid
WHERE conrelid = $1::regclass AND c.relname = 'langchain_pg_collection'
"""


class Collection(NamedTuple):
    table: str  # The table of collections, quoted and schema-qualified.
    name: str
    uuid: str  # Changes when the collection is deleted and created again.


class CollectionChanged(ModelChanged):
    """The collection's name no longer maps to its UUID, so the store must be reopened."""


def resolve_collection(document_table: str, name: str | None, may_create: bool) -> Steps[Collection | None]:
    """Return None if `document_table` has no collections. `name` may be None if it has exactly one."""
    if (table := (yield from value(_COLLECTION_TABLE, document_table))) is None:
        if name is not None:
            raise InvalidInput(
                f"{document_table} has no collections, which only langchain-postgres's PGVector creates.",
                "Remove {}, and use one table per store.",
                Option("collection_name"),
            )
        return None
    query = f"SELECT name, uuid::text FROM {table} WHERE name = coalesce($1, name) ORDER BY 1 LIMIT 20"
    if not (rows := (yield from execute(query, name))) and name is not None:
        if not may_create:
            raise NotFound(f"Collection {name!r} was deleted from {table}. Construct a new store to create it again.")
        insert = f"INSERT INTO {table} (uuid, name) VALUES (gen_random_uuid(), $1) ON CONFLICT DO NOTHING"
        yield from execute(insert, name)
        rows = yield from execute(query, name)
    if len(rows) != 1:
        raise InvalidInput(
            f"The collections of {document_table} are: {', '.join(row[0] for row in rows) or 'none yet'}.",
            "Name one with {}.",
            Option("collection_name"),
        )
    return Collection(table, *rows[0])


def check_collection(collection: Collection) -> Steps[None]:
    """PGVector resolves the name on every call, so a store must notice when it maps to another UUID."""
    query = f"SELECT uuid::text FROM {collection.table} WHERE name = $1"
    if (yield from guarded(value(query, collection.name))) != collection.uuid:
        raise CollectionChanged(f"Collection {collection.name!r} was recreated during this call. Retry it.")


def is_collection_deleted(table: str, uuid: str) -> Steps[bool]:
    """False if row-level security on `table` could be hiding it."""
    query = f"SELECT NOT row_security_active($1::regclass) AND NOT EXISTS (SELECT FROM {table} WHERE uuid::text = $2)"
    return bool((yield from value(query, table, uuid)))
