"""Find a model, and name the objects of its store."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from knn_pg._db.steps import Query, Steps, value
from knn_pg._inputs.values import as_json
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg._store import schema
from knn_pg.errors import ModelChanged, NeedsRefresh, NotFound


class KeySql(NamedTuple):
    """SQL for a table's key, as knn._sql_key writes it. The table goes by the alias _s."""

    value: str
    text: str
    stored: str
    present: str
    columns: str
    one: tuple[str, ...]
    many: tuple[str, ...]

    @classmethod
    def of(cls, parts: Mapping[str, Any]) -> KeySql:
        texts = (parts[name] for name in ("key", "key_text", "stored_key", "keyed", "key_columns"))
        return cls._make([*texts, tuple(parts["is"]), tuple(parts["listed"])])

    def equals(self, key: str) -> str:
        return key.join(self.one)

    def listed(self, keys: str) -> str:
        return f"({keys})".join(self.many)


class RowSql(NamedTuple):
    """SQL for what a row of a model's table holds, as knn._sql_row writes it."""

    rows: str  # For FROM. The table goes by the alias _s.
    key: KeySql
    features: list[str]  # By kind.
    hash: str
    member: str  # Whether it meets the model's own filter.
    usable: str
    votes: str
    targets: list[str]
    targets_present: list[str]
    group: str | None
    moment: str | None


@dataclass(frozen=True)
class Stored:
    """A model as the database has it."""

    id: str  # Starts the name of each object of its store.
    version: str | None  # Changes with its fit and its columns' types. None if it was restored without its data.
    recipe: Recipe
    key: KeySql | None = None  # Not while it is being built.
    member: str = "true"  # SQL for whether a row meets the model's own filter.
    format: int = schema.FORMAT_VERSION  # The oldest that a client must know to compute with it by itself.

    def named(self, part: str) -> str:
        if self.version is None:
            raise NeedsRefresh(f'Model "{self.recipe.name}" was restored without its data. Refresh it.')
        return f"knn_store.{self.id}_{part}"

    def check_rights(self) -> Steps[None]:
        """The gate's error names the grant that is missing."""
        yield Query(f"SELECT restricted FROM {self.named('gate')}")

    def request(self, **arguments: Any) -> str:
        """A search's arguments, by the names of knn._request."""
        return as_json({"version": self.version, **arguments})

    def check_current(self, gate: Sequence[Any] | None) -> None:
        """Takes a row from the gate that starts with the version."""
        if not gate or gate[0] != self.version:
            raise self.changed()

    def changed(self) -> ModelChanged:
        return ModelChanged(f'Model "{self.recipe.name}" changed after this transaction began. Try again in a new one.')


def as_request(parameter: str) -> str:
    return f"jsonb_populate_record(NULL::knn._request, {parameter}::jsonb)"


def row_sql(recipe: Recipe) -> Steps[RowSql]:
    parts = json.loads((yield from value("SELECT knn._sql_row($1::jsonb)::text", as_json(recipe.to_json()))))
    return RowSql._make(KeySql.of(parts) if name == "key" else parts[name] for name in RowSql._fields)


def key_sql(key: Column) -> Steps[KeySql]:
    return KeySql.of(json.loads((yield from value("SELECT knn._sql_key($1::jsonb)::text", as_json(asdict(key))))))


def names() -> Steps[list[str]]:
    if not (yield from schema.is_installed()):
        return []
    return [name for (name,) in (yield Query('SELECT name FROM knn._catalog ORDER BY name COLLATE "C"'))]


def find(name: str) -> Steps[Stored | None]:
    if not (yield from schema.is_installed()):
        return None
    if (text := (yield from value("SELECT knn._describe($1)::text", name))) is None:
        return None
    found = json.loads(text)
    recipe, key = Recipe.from_json(found["recipe"]), KeySql.of(found["key"])
    return Stored(found["id"], found["version"], recipe, key, found["member"], found["format"])


def get(name: str) -> Steps[Stored]:
    if stored := (yield from find(name)):
        return stored
    others = yield from names()
    remedy = f"These exist: {', '.join(others)}." if others else "Create one first, or try knn-pg demo."
    raise NotFound(f'There is no model "{name}". {remedy}')
