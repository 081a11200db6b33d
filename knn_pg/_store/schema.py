"""Install, upgrade and remove the schemas knn and knn_store."""

import time
import warnings
from contextlib import suppress

from knn_pg._db.steps import InTransaction, Pause, Query, Steps, atomic, execute, row, value
from knn_pg._store.scripts import install_script, upgrade_statements
from knn_pg.errors import InvalidInput, KnnError, PermissionDenied, ServerError

FORMAT_VERSION = 3
REVISION = 1  # As knn._revision has it.

_FOUND = """
SELECT has_schema_privilege(n.oid, 'USAGE'), nspowner::regrole::text,
       EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = '_revision')
FROM pg_namespace n WHERE nspname = 'knn'
  AND EXISTS (SELECT FROM pg_proc WHERE pronamespace = n.oid AND proname = 'format_version')
"""
_MAY_CHANGE = """
SELECT pg_has_role(nspowner, 'USAGE') AND NOT current_setting('transaction_read_only')::boolean
FROM pg_namespace WHERE nspname = 'knn'
"""
_ADVICE = "SELECT advice FROM knn._recipes, knn._advice_to_subscribers(id) advice WHERE advice IS NOT NULL"
_MERGE_TABLE_CHANGES = """
SELECT knn._upkeep(id, 'infinity') FROM knn._recipes
WHERE knn._source(recipe) = $1::text::regclass AND pg_has_role(knn._store_owner(id), 'USAGE')
"""
_DEPENDANTS = """
SELECT string_agg(DISTINCT pg_describe_object(classid, objid, 0), ', ')
FROM pg_depend, pg_identify_object(classid, objid, 0) dependant, pg_identify_object(refclassid, refobjid, 0) used
WHERE deptype = 'n' AND objid >= 16384 AND refobjid >= 16384 AND used.schema IN ('knn', 'knn_store')
  AND dependant.type NOT IN ('trigger', 'cast') AND dependant.identity !~ '(^| )knn(_store)?[.]'
"""
_UNINSTALL = """
SELECT knn._discard('drop', id, id, 0, 'a model''s table') FROM knn._stores()
WHERE knn._is_maintenance_requested(id);
SELECT knn._briefly('DROP SCHEMA knn_store, knn CASCADE', 30, 'a model''s table',
    ARRAY(SELECT tgrelid FROM pg_trigger WHERE starts_with(tgname, 'zzzz_knn_')))
"""


def is_installed(changing: bool = False) -> Steps[bool]:
    """An older schema is upgraded on the way. A newer one can be searched, but is refused for `changing`."""
    if (version := (yield from _version())) is None:
        return False
    if changing:
        _check_known(version)
    if version < (FORMAT_VERSION, REVISION):
        yield from _upgrade_unasked(version[0])
    return True


def ensure() -> Steps[None]:
    """Install it, unless it is there."""

    def first_install() -> Steps[None]:
        yield Query("SELECT pg_advisory_xact_lock(hashtext('knn_pg install'))")
        if (yield from _version()) is None:  # Another client may have got there first.
            yield from _install()

    if not (yield from is_installed(changing=True)):
        yield from atomic(first_install())
    elif (yield from value("SELECT to_regtype('knn._vector') IS NULL")):  # pgvector was dropped from under it.
        yield from atomic(_install())


def install() -> Steps[None]:
    """Where it is installed, this replaces its code and repairs its grants."""
    yield from is_installed(changing=True)
    yield from atomic(_install())


def upgrade() -> Steps[None]:
    if (version := (yield from _version())) is None:
        return (yield from ensure())
    _check_known(version)
    if left_behind := (yield from _upgrade(version[0], asked=True)):
        raise left_behind


def maintain(seconds: float | None) -> Steps[bool]:
    """In short transactions, since some repairs hold a lock until theirs ends."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    stuck_since = None
    while True:
        started = time.monotonic()
        if (yield from value("SELECT knn.maintain($1::float8)", max(0, min(deadline - started, 5)))):
            return True
        if time.monotonic() - started > 1:
            stuck_since = None
        else:  # It ended early, so another transaction is in the way.
            stuck_since = stuck_since or started
            yield Pause(0.1)
        if time.monotonic() > min(deadline, (stuck_since or deadline) + 30):
            return False


def merge_table_changes(table: str) -> Steps[None]:
    """After a bulk write has committed, merge it into the indexes of the caller's models on `table`."""
    if not (yield InTransaction()):
        with suppress(KnnError):  # The write is committed, and later writers merge what is left.
            if (yield from _version()) == (FORMAT_VERSION, REVISION):
                yield Query(_MERGE_TABLE_CHANGES, (table,))


def uninstall() -> Steps[None]:
    """Every model goes too. pgvector stays."""
    if not (yield from is_installed(changing=True)):
        return
    # CASCADE would take the user's own views and functions with it.
    if used := (yield from value(_DEPENDANTS)):
        raise InvalidInput(f"The knn schema is used by {used}. Drop or change that first.")
    yield from atomic(execute(_UNINSTALL))


def _version() -> Steps[tuple[int, int] | None]:
    """The format of what is stored, and the revision of the code."""
    if (found := (yield from row(_FOUND))) is None:
        return None
    usable, owner, has_revision = found
    if not usable:
        raise PermissionDenied(f"This role may not use the knn schema. Have {owner} run knn-pg install.")
    return tuple((yield from row(f"SELECT knn.format_version(), {'knn._revision()' if has_revision else 0}")))


def _check_known(version: tuple[int, int]) -> None:
    if version > (FORMAT_VERSION, REVISION):
        raise ServerError(
            f"The knn schema (format {version[0]}) is newer than this knn_pg, which can search it but not change it."
            " Upgrade the knn-pg package."
        )


def _upgrade(format: int, asked: bool) -> Steps[ServerError | None]:
    """Returns what kept it from removing the old objects, which is no reason to leave the indexes empty."""
    upgrading, clearing = upgrade_statements(patient=asked or format < FORMAT_VERSION)
    yield from atomic(execute(upgrading))
    left_behind = None
    try:
        yield from atomic(execute(clearing))
    except ServerError as error:
        left_behind = error
    yield from maintain(None if asked else 5)
    if format < FORMAT_VERSION:
        for (advice,) in (yield Query(_ADVICE)):
            warnings.warn(advice, stacklevel=1)
    return left_behind


def _upgrade_unasked(format: int) -> Steps[None]:
    """Older code of this format still serves, so failing to replace it is no error."""
    if (yield InTransaction()):
        obstacle = "A transaction is open on this connection."
    elif not (yield from value(_MAY_CHANGE)):
        obstacle = "This connection may not change the schema."
    else:
        try:
            if left_behind := (yield from _upgrade(format, asked=False)):
                warnings.warn(str(left_behind), stacklevel=1)
            return
        except KnnError as error:
            obstacle = str(error)
    if (yield from _version())[0] < FORMAT_VERSION:  # type: ignore[index]
        _, owner, _ = yield from row(_FOUND)
        raise ServerError(
            f"The knn schema has format {format} and needs an upgrade, which this call cannot make: {obstacle}"
            f" Run knn-pg upgrade, or db.upgrade(), as role {owner}."
        )


def _install() -> Steps[None]:
    if not (yield from value("SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'vector')")):
        yield from _create_pgvector()
    try:
        yield Query(install_script())
    except PermissionDenied as error:
        raise PermissionDenied(
            f"This role may not install the knn schema: {error} Have an administrator run knn-pg install."
        ) from error


def _create_pgvector() -> Steps[None]:
    try:
        yield Query("CREATE EXTENSION vector")
    except KnnError as error:
        raise (PermissionDenied if isinstance(error, PermissionDenied) else ServerError)(
            f"This database lacks pgvector, and creating it failed: {error}"
            " Have an administrator install pgvector and run CREATE EXTENSION vector."
        ) from error
