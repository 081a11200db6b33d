"""Add and replace documents, all or nothing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._db.expressions import of
from knn_pg._db.steps import Changing, Steps, atomic, execute, identifier
from knn_pg._documents.document_table import COLLECTION, Layout
from knn_pg._documents.maintenance import run_maintenance
from knn_pg._documents.opening import Opened
from knn_pg._documents.validation import normalize_value
from knn_pg._inputs.values import as_json
from knn_pg.errors import AlreadyExists, InvalidInput, Option

_ROWS_AT_ONCE = 1000
Row = dict[str, Any]  # By column, without the embedding.


def rows_of(
    layout: Layout, texts: Sequence[Any], metadatas: Sequence[Any] | None, ids: Sequence[Any] | None
) -> list[Row]:
    """Checked before anyone pays for their embeddings."""
    for option, given in (("metadatas", metadatas), ("ids", ids)):
        if given is not None and len(given) != len(texts):
            raise InvalidInput(f"There are {len(texts)} texts and {len(given)} {option}. Give one for each text.")
    nothing = [None] * len(texts)
    return [_row(layout, *each) for each in zip(texts, metadatas or nothing, ids or nothing, strict=True)]


def check_driver() -> Steps[None]:
    """One that only reads refuses, before anyone pays for embeddings."""
    yield Changing()


def vectors_of(store: Opened, embeddings: Any, count: int) -> np.ndarray:
    """A column that declares no length would take any vector, and no search would find it."""
    dimensions = store.handle.model.recipe.features[0].dims
    try:
        with np.errstate(over="ignore"):
            vectors = np.asarray(embeddings, np.float32)
    except TypeError, ValueError:
        raise InvalidInput("The embeddings are not lists of numbers of one length. Give such lists.") from None
    if vectors.shape != (count, dimensions):
        raise InvalidInput(
            f"The embeddings have the shape {vectors.shape}, and these texts need {count, dimensions} in"
            f" {store.layout.table}. Use the embedding model that filled it, or another table."
        )
    if not np.isfinite(vectors).all():
        raise InvalidInput("An embedding holds NaN or an infinite value. Check the embedding model and its text.")
    return vectors


def upsert(store: Opened, rows: list[Row], vectors: np.ndarray) -> Steps[list[str]]:
    """Returns each row's id. Of rows with the same id, the last is kept."""
    vectors = vectors_of(store, vectors, len(rows))  # The store may have been reopened with another model.
    key = store.layout.key.name
    ids = [row.get(key, "") for row in rows]
    latest = {row.get(key, nth): nth for nth, row in enumerate(rows)}
    alike = defaultdict(list)
    for nth in sorted(latest.values(), key=ids.__getitem__):  # Writers that lock rows in one order do not deadlock.
        alike[frozenset(rows[nth])].append(nth)

    def steps() -> Steps[None]:
        for group in alike.values():
            for start in range(0, len(group), _ROWS_AT_ONCE):
                some = group[start : start + _ROWS_AT_ONCE]
                stored = yield from _insert(store.layout, [rows[nth] for nth in some], vectors[some])
                for nth, id in zip(some, stored, strict=True):
                    ids[nth] = id

    yield from atomic(steps())
    yield from run_maintenance(store, len(latest))
    return ids


def _row(layout: Layout, text: Any, metadata: Any, id: Any) -> Row:
    if not isinstance(text, str):
        raise InvalidInput(f"A text is a {type(text).__name__}. Give strings.")
    if not isinstance(metadata, Mapping | None):
        raise InvalidInput(f"A document's metadata is a {type(metadata).__name__}. Give a mapping.")
    rest = normalize_value(metadata or {}, "A document's metadata")
    row = {layout.content.name: normalize_value(text, "A document's text")}
    row |= {name: rest.pop(name) for name in layout.fields if name in rest}
    if layout.rest is not None:
        row[layout.rest.name] = rest
    elif rest:
        raise InvalidInput(
            f'{layout.table} has no column for the metadata "{next(iter(rest))}".',
            "Leave that out, or add a jsonb column and name it with {}.",
            Option("metadata_json_column"),
        )
    row = {name: each for name, each in row.items() if not layout.filled.get(name)}
    if normalize_value(id, "An id") in (None, ""):  # Otherwise all documents with "" or NaN would share one id.
        id = None
    if id is not None or layout.key.name not in layout.filled:
        row[layout.key.name] = layout.id_of(uuid4() if id is None else id)
        if row[layout.key.name] is None:
            cause = "has no default" if id is None else f"cannot hold {id!r}"
            raise InvalidInput(f"The key of {layout.table} {cause}. Give ids of type {layout.key.type}.")
    return row


def _insert(layout: Layout, rows: list[Row], vectors: np.ndarray) -> Steps[list[str]]:
    """Rows that name the same columns. Any others keep their values, or get their defaults."""
    if layout.collection is not None:
        rows = [row | {COLLECTION: layout.collection} for row in rows]
    key, embedding = identifier(layout.key.name), layout.embedding.name
    known = (layout.key, layout.content, layout.rest, *layout.fields.values())
    types = {COLLECTION: "uuid"} | {each.name: each.type for each in known if each} | {embedding: "real[]"}
    columns = {identifier(name): types[name] for name in (*rows[0], embedding)}
    changes = ", ".join(f"{name} = excluded.{name}" for name in columns if name != key)
    is_ours = "true" if layout.collection is None else f"_s.{COLLECTION} = excluded.{COLLECTION}"
    stored = yield from execute(
        f"INSERT INTO {layout.table} AS _s ({', '.join(columns)}) OVERRIDING SYSTEM VALUE"
        f" SELECT * FROM json_to_recordset($1::text::json) _r ({', '.join(map(' '.join, columns.items()))})"
        # A default that meets an id given earlier must fail, and not replace that document.
        + f" ON CONFLICT ({key}) DO UPDATE SET {changes} WHERE {is_ours}" * (key in columns)
        + f" RETURNING {of(layout.key)}::text",
        as_json([row | {embedding: f"{{{each}}}"} for row, each in zip(rows, _spelled(vectors), strict=True)]),
    )
    ids = [id for (id,) in stored]
    if len(ids) < len(rows) and layout.collection is not None:
        taken = min({row[layout.key.name] for row in rows}.difference(ids))
        raise AlreadyExists(f"The id {taken!r} belongs to another collection of {layout.table}. Choose another.")
    if len(ids) < len(rows):
        raise InvalidInput(f"A trigger on {layout.table} turned some documents away, so none was stored. Check it.")
    return ids


def _spelled(vectors: np.ndarray) -> list[str]:
    """Several times as quick as Python's own way to print floats."""
    values = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()).cast(pa.string()), vectors.shape[1])
    return list(pc.binary_join(values.cast(pa.list_(pa.string())), ",").to_pylist())
