"""Whether a model's rows are still those that a client has seen."""

from typing import NamedTuple

from knn_pg._db.steps import Steps, row
from knn_pg._store.catalog import Stored

VERSION = "c.version, c.stamp, c.merge_number, c.merge_id, c.digest"
NO_MERGE = "00000000-0000-0000-0000-000000000000"


class Version(NamedTuple):
    """Equal versions mean equal rows. Random ids, since counters repeat after a rollback or a restore."""

    model: str
    stamp: str
    merge_number: int
    merge_id: str
    digest: bytes


def version_of(model: Stored) -> Steps[Version | None]:
    """None if changes cannot be followed, or not by this role. Raises if it may not read the rows at all."""
    found = yield from row(f"SELECT {VERSION} FROM {changes(model)}", -1, NO_MERGE, b"")
    model.check_current(found)
    return Version(*found) if found[3] else None


def changes(model: Stored) -> str:
    return f"{model.named('changes')}($1::bigint, $2::uuid, $3::bytea) c"
