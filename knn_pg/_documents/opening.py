"""Find or create a store's table and its model, while other processes do the same."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from knn_pg._db.describe import describe
from knn_pg._db.steps import Steps, atomic, execute, identifier, value
from knn_pg._db.table_names import MAX_NAME_BYTES, find_table, new_table
from knn_pg._documents.collection import Collection, is_collection_deleted, resolve_collection
from knn_pg._documents.document_table import COLLECTION, Layout, Names, layout_of
from knn_pg._recipe.recipe import DEFAULTS, Recipe
from knn_pg._search.handle import Handle
from knn_pg._store import catalog, existing, schema
from knn_pg._store.catalog import Stored
from knn_pg._store.resolve import resolve
from knn_pg.errors import AlreadyExists, InvalidInput, KnnError, Option

# A long text moves out of the row, so that what a search filters and measures can stay in it.
# Every search reads the whole of a GIN index's pending list, so that is kept short.
_CREATE = """
CREATE TABLE {table} (
    {key} text PRIMARY KEY, {content} text NOT NULL, {rest} jsonb NOT NULL DEFAULT '{{}}',
    {embedding} {vector}({dimensions:d}) NOT NULL);
ALTER TABLE {table} ALTER {rest} SET STORAGE MAIN, ALTER {embedding} SET STORAGE MAIN;
CREATE INDEX ON {table} USING gin ({rest} jsonb_path_ops) WITH (gin_pending_list_limit = 128)
"""
_VECTOR = "SELECT extnamespace::regnamespace || '.vector' FROM pg_extension WHERE extname = 'vector'"
_COLLECTION_MODELS = """
SELECT name, recipe -> 'where' ->> $2::text FROM knn._catalog
WHERE recipe ->> 'table' = $1 AND recipe -> 'where' ? $2::text AND strpos(name, $3::text) > 0
  AND pg_has_role(knn._manager(id), 'USAGE')
"""
# A model whose table was dropped and made again no longer follows it. Any reader can make one without an index.
_MODELS = """
SELECT name FROM knn._catalog
WHERE CASE WHEN recipe ->> 'table' = $1 THEN knn._is_attached(recipe, id) END
  AND (knn._has_index(recipe) OR name = ANY ($2::text[]))
ORDER BY knn._has_index(recipe) DESC, name
"""


class Wanted(NamedTuple):
    table: str
    names: Names
    collection: str | None
    metric: str


@dataclass
class Opened:
    layout: Layout
    handle: Handle
    collection: Collection | None
    retry_row_count: int = 0  # After a failure, maintenance is skipped until the store has this many rows.


def opened(wanted: Wanted, dimensions: int | None, previous: Collection | None) -> Steps[Opened | None]:
    """Return None if a table or model must be created and `dimensions` is None.

    `previous` is the collection that the store had, if it is being reopened.
    """
    if previous:
        return (yield from _adopted(wanted, dimensions, previous))
    if not isinstance(wanted.table, str):
        raise InvalidInput(f"table is {wanted.table!r}. Give its name.")
    if (yield from find_table(wanted.table)) is None:
        return None if dimensions is None else (yield from _creating(wanted, dimensions))
    if not (yield from schema.is_installed()):
        yield from schema.ensure()
    return (yield from _adopted(wanted, dimensions))


def _creating(wanted: Wanted, dimensions: int) -> Steps[Opened | None]:
    names = wanted.names
    if names.metadata_columns:
        raise InvalidInput(
            f'There is no table "{wanted.table}" that could have those columns.',
            "Create it first, or drop {}.",
            Option("metadata_columns"),
        )

    def both() -> Steps[Opened | None]:
        # One lock for each table, since the caller's transaction may keep it. A name has several spellings.
        lock_name = wanted.table.rpartition(".")[2].strip('" ').lower()
        yield from execute("SELECT pg_advisory_xact_lock(hashtext('knn_pg documents'), hashtext($1))", lock_name)
        yield from schema.ensure()
        if (yield from find_table(wanted.table)):
            return None
        statements = _CREATE.format(
            table=new_table(wanted.table),
            key=identifier(names.id_column or "id"),
            content=identifier(names.content_column or "content"),
            rest=identifier(names.metadata_json_column or "metadata"),
            embedding=identifier(names.embedding_column or "embedding"),
            vector=(yield from value(_VECTOR)),
            dimensions=dimensions,
        )
        yield from execute(statements)
        return (yield from _adopted(wanted, dimensions))

    yield from schema.is_installed(changing=True)  # An upgrade needs a transaction of its own.
    return (yield from atomic(both())) or (yield from _adopted(wanted, dimensions))


def _adopted(wanted: Wanted, dimensions: int | None, previous: Collection | None = None) -> Steps[Opened | None]:
    table = yield from describe(wanted.table)
    collection_name = previous.name if previous else wanted.collection
    collection = yield from resolve_collection(table.name, collection_name, may_create=previous is None)
    layout = yield from layout_of(table, wanted.names, collection.uuid if collection else None)
    names = list(_model_names(wanted, layout))
    if (model := (yield from _existing(names, layout, wanted.metric))) is None:
        if dimensions is None and table.modifiers[layout.embedding.name] <= 0:
            return None
        obsolete_names = (yield from _find_obsolete_models(wanted, layout, collection)) if collection else []
        yield from _drop_models([name for name in obsolete_names if name != names[0]])
        model = yield from _new_model(names, layout, wanted.metric, dimensions, names[0] in obsolete_names)
    return Opened(layout, Handle(model), collection)


def _find_obsolete_models(wanted: Wanted, layout: Layout, collection: Collection) -> Steps[list[str]]:
    """Return the models that stores created for deleted collections. They match no row, and slow down every write."""
    name_prefix = wanted.table.rpartition(".")[2][: MAX_NAME_BYTES // 2]
    obsolete_names = []
    for name, uuid in (yield from execute(_COLLECTION_MODELS, layout.table, COLLECTION, name_prefix)):
        if (
            (yield from is_collection_deleted(collection.table, uuid))
            and (model := (yield from catalog.find(name)))
            and _serves(model.recipe, replace(layout, collection=uuid), model.recipe.metric)
        ):
            obsolete_names.append(name)
    return obsolete_names


def _drop_models(names: list[str]) -> Steps[None]:
    # Another process may be dropping them too, or the table may be busy. The next new model retries.
    with suppress(KnnError):
        for name in names:
            yield from atomic(execute("SELECT knn.drop($1)", name))


def _model_names(wanted: Wanted, layout: Layout) -> Iterator[str]:
    """The table's own, and one for when a model of another kind has that."""
    usual = wanted.table if wanted.collection is None else f"{wanted.table}_{wanted.collection}"
    if len(usual.encode()) <= MAX_NAME_BYTES:
        yield usual
    kind = (layout.table, layout.key.name, layout.embedding.name, layout.collection, wanted.metric)
    start = usual.encode()[: MAX_NAME_BYTES - 9].decode(errors="ignore")
    yield f"{start}_{hashlib.sha256(repr(kind).encode()).hexdigest()[:8]}"


def _existing(names: list[str], layout: Layout, metric: str) -> Steps[Stored | None]:
    for (name,) in (yield from execute(_MODELS, layout.table, names)):
        if (model := (yield from catalog.find(name))) and _serves(model.recipe, layout, metric):
            return model
    return None


def _serves(recipe: Recipe, layout: Layout, metric: str) -> bool:
    """Whether it finds every row of the store, exactly, at the distance between the embeddings alone."""
    features = [(each.name, each.weight) for each in recipe.features]
    return (
        (recipe.table, recipe.key.name, features) == (layout.table, layout.key.name, [(layout.embedding.name, 1)])
        and (recipe.metric, recipe.where) == (metric, _where(layout))
        and not (recipe.same or recipe.before or recipe.search_recall or recipe.imputes)
    )


def _where(layout: Layout) -> dict[str, Any] | None:
    return None if layout.collection is None else {COLLECTION: layout.collection}


def _new_model(
    names: list[str], layout: Layout, metric: str, dimensions: int | None, replaces_first: bool = False
) -> Steps[Stored]:
    from knn_pg._store import build

    unused = ("target", "task", "feature_weights", "categorical", "same", "before", "location", "index", "p")
    options: dict[str, Any] = dict.fromkeys((*unused, "search_recall")) | DEFAULTS
    options |= {"key": layout.key.name, "metric": metric, "where": _where(layout), "missing": "skip"}
    options["lengths"] = {layout.embedding.name: dimensions}  # For a column that declares none.

    def resolved(earlier: Recipe | None = None) -> Steps[Recipe]:
        return resolve(names[0], layout.table, [layout.embedding.name], **options, earlier=earlier)

    def create(replacing: bool) -> Steps[Stored]:
        return (yield from build.create((yield from atomic(resolved())), replacing))

    try:
        return (yield from existing.find_or_create(names[0], resolved, create, replacing=replaces_first))
    except AlreadyExists:
        if len(names) == 1:
            raise
    return (yield from _new_model(names[1:], layout, metric, dimensions))
