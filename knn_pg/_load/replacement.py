"""What `replace=True` does to an existing table, for loads and jobs. Each step preserves all else, or raises."""

from dataclasses import dataclass
from typing import Any

from knn_pg._db.links import sqlstate_of
from knn_pg._db.steps import Query, Steps, execute, identifier, row, value
from knn_pg._load.transaction import WriteTransaction, raise_serialization_failure
from knn_pg.errors import InvalidInput, KnnError, Option, PermissionDenied

# DDL raises these if another object depends on the table, or does not accept a column's new type.
_DEPENDENCY_STATES = ("0A000", "22023", "2BP01", "42704", "42804", "42883", "42P16", "55006", "XX000")

_INHERITANCE_TREE = """
WITH RECURSIVE tree (relation) AS (
    SELECT $1::text::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = relation)
SELECT array_agg(relation) FROM tree
"""
# TimescaleDB's chunks are inheritance children, but hold the table's own rows, as partitions do.
_CASCADES = """
SELECT format('foreign key %I of table %s would delete or change rows there', conname, conrelid::regclass)
FROM pg_constraint
WHERE confrelid = ANY ($1::oid[]) AND conrelid <> ALL ($1::oid[]) AND confdeltype IN ('c', 'n', 'd')
UNION ALL
SELECT format('table %s inherits from it and would lose its rows', oid::regclass)
FROM pg_class
WHERE oid = ANY ($1::oid[]) AND oid <> $2::text::regclass AND NOT relispartition
  AND relnamespace::regnamespace::text <> '_timescaledb_internal'
UNION ALL
SELECT format('rule %I rewrites its DELETE statements', rulename)
FROM pg_rewrite WHERE ev_class = $2::text::regclass AND ev_type = '4' AND NOT $3::boolean
UNION ALL
SELECT format('deferrable trigger %I could delete rows of other tables at COMMIT', tgname)
FROM pg_trigger
WHERE tgrelid = ANY ($1::oid[]) AND tgdeferrable AND NOT tgisinternal AND tgtype & 8 > 0 AND tgenabled <> 'D'
  AND NOT $3::boolean
"""
# Other tables that this transaction has deleted from or, as its lock suggests, truncated. Extensions and models keep
# their own tables in step with a write.
_DELETIONS = """
SELECT c.oid::regclass::text, deleted_count, is_locked
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, pg_stat_get_xact_tuples_deleted(c.oid) deleted_count,
     LATERAL (SELECT c.relpersistence <> 't' AND c.oid IN (
         SELECT relation FROM pg_locks
         WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode = 'AccessExclusiveLock')) locks (is_locked)
WHERE c.relkind = 'r' AND (deleted_count > 0 OR is_locked) AND c.oid <> ALL ($1::oid[])
  AND n.nspname NOT IN ('pg_catalog', 'knn', 'knn_store')
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
"""
_STORAGE_STATE = """
SELECT sum(pg_relation_size(oid)) > 0, bool_and(pg_has_role(relowner, 'USAGE')), bool_or(reltuples > 0),
       count(*)
FROM pg_class WHERE oid = ANY ($1::oid[]) AND relkind <> 'p'
"""
# What DROP TABLE discards silently. The primary key and its NOT NULL constraints belong to the new definition. A
# model's triggers are not listed: the model reports that its table was replaced.
_ATTACHED_OBJECTS = """
WITH target AS (SELECT * FROM pg_class WHERE oid = $1::text::regclass)
SELECT pg_describe_object(d.classid, d.objid, 0)
FROM target JOIN pg_depend d ON d.refclassid = 'pg_class'::regclass AND d.refobjid = target.oid AND d.deptype <> 'i'
WHERE (d.classid, d.objid) NOT IN (
    SELECT tableoid, oid FROM pg_constraint
    WHERE conrelid = target.oid AND (contype = 'n' OR contype = 'p' AND $2::boolean)
    UNION ALL
    SELECT t.tableoid, t.oid FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
    WHERE t.tgrelid = target.oid AND p.pronamespace::regnamespace::text = 'knn_store')
UNION
SELECT 'comment on ' || pg_describe_object(classoid, objoid, objsubid)
FROM target JOIN pg_description ON classoid = 'pg_class'::regclass AND objoid = target.oid
UNION
SELECT 'security label on ' || pg_describe_object(classoid, objoid, objsubid)
FROM target JOIN pg_seclabel ON classoid = 'pg_class'::regclass AND objoid = target.oid
UNION
SELECT format('%s on column %I', property, attname)
FROM target JOIN pg_attribute ON attrelid = target.oid AND attnum > 0 AND NOT attisdropped,
     LATERAL (VALUES ('grants', cardinality(attacl) > 0), ('NOT NULL', attnotnull AND NOT EXISTS (
         SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p' AND attnum = ANY (conkey)))
     ) properties (property, is_set)
WHERE is_set
UNION
SELECT 'storage parameter ' || unnest(reloptions) FROM target
UNION
SELECT property FROM target, LATERAL (
    VALUES ('partitioning', relkind = 'p'), ('FORCE ROW LEVEL SECURITY', relforcerowsecurity),
           ('replica identity', relreplident <> 'd'), ('UNLOGGED', relpersistence = 'u'),
           ('tablespace', reltablespace <> 0),
           ('link to its parent table', EXISTS (SELECT FROM pg_inherits WHERE inhrelid = target.oid))
    ) properties (property, is_set)
WHERE is_set
"""
_OWNER_AND_ROW_SECURITY = "SELECT relowner::regrole::text, relrowsecurity FROM pg_class WHERE oid = $1::text::regclass"
_GRANTS = """
SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, privilege_type, is_grantable
FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = $1::text::regclass
"""


@dataclass(frozen=True)
class Replacement:
    """An existing table that `transaction` replaces."""

    transaction: WriteTransaction
    table: str
    option: str  # The argument that named the table, for error messages.

    def delete_rows(self) -> Steps[None]:
        """Empty the table. Its readers, on replicas too, see the old rows until the commit."""
        yield from self._empty_table(truncate=False)

    def truncate_table(self) -> Steps[None]:
        """Empty the table under an ACCESS EXCLUSIVE lock, and restart its sequences."""
        yield from self._empty_table(truncate=True)

    def change_column_type(self, column: str, sql_type: str) -> Steps[None]:
        """Call `truncate_table` first."""
        statement = f"ALTER TABLE {self.table} ALTER {identifier(column)} TYPE {sql_type} USING NULL"
        yield from self._execute_ddl(statement, f"column {column!r} would become {sql_type}")

    def recreate_table(self, create: Steps[Any], defines_primary_key: bool) -> Steps[None]:
        """Drop the table and run `create`. Restore its owner and grants, and raise if anything else is lost."""
        yield from self.truncate_table()  # A subscriber receives TRUNCATE, but not DROP.
        attached = set((yield from execute(_ATTACHED_OBJECTS, self.table, defines_primary_key)))
        owner, has_row_security = yield from row(_OWNER_AND_ROW_SECURITY, self.table)
        grants = set((yield from execute(_GRANTS, self.table)))
        yield from self._execute_ddl(f"DROP TABLE {self.table}", "its columns or key differ")
        yield from create
        if lost := attached.difference((yield from execute(_ATTACHED_OBJECTS, self.table, defines_primary_key))):
            descriptions = "; ".join(sorted(description for (description,) in lost))
            raise self._make_error(
                f"its columns or key differ, and recreating it would lose: {descriptions}",
                "Alter or drop the table first",
            )
        yield Query(f"ALTER TABLE {self.table} OWNER TO {owner}" + ", ENABLE ROW LEVEL SECURITY" * has_row_security)
        if (default_grants := set((yield from execute(_GRANTS, self.table)))) != grants:
            yield Query(f"REVOKE ALL ON {self.table} FROM {', '.join({grantee for grantee, *_ in default_grants})}")
            for grantee, privilege, is_grantable in sorted(grants):
                yield Query(f"GRANT {privilege} ON {self.table} TO {grantee}" + " WITH GRANT OPTION" * is_grantable)

    def _empty_table(self, truncate: bool) -> Steps[None]:
        yield from self.transaction.require_lock(self.table, "ACCESS EXCLUSIVE" if truncate else "EXCLUSIVE")
        tree = yield from get_inheritance_tree(self.table)
        if cascade := (yield from value(_CASCADES, tree, self.table, truncate)):
            raise self._make_error(cascade, "Remove that dependency")
        earlier_deletions = set((yield from execute(_DELETIONS, tree)))
        if truncate:
            yield from self._check_row_security(tree, expect_empty=False)
            yield from self._execute_ddl(f"TRUNCATE {self.table} RESTART IDENTITY", "it must be emptied")
        else:
            yield from self._execute_delete(tree)
            yield from self._check_row_security(tree, expect_empty=True)
        if deletions := set((yield from execute(_DELETIONS, tree))) - earlier_deletions:
            other_table, *_ = min(deletions)
            raise self._make_error(f"a trigger would delete rows of table {other_table}", "Disable the trigger")

    def _execute_delete(self, tree: list[int]) -> Steps[None]:
        has_rows = f"SELECT EXISTS (SELECT FROM {self.table})"
        can_select = yield from value("SELECT has_any_column_privilege($1::text, 'SELECT')", self.table)
        # If the snapshot shows rows, DELETE itself detects a concurrent replacement.
        if self.transaction.has_caller_snapshot and not (can_select and (yield from value(has_rows))):
            yield from self._check_concurrent_rows(tree)
        yield Query(f"DELETE FROM {self.table} WHERE true")  # The safeupdate extension requires a WHERE clause.
        if can_select and not (yield from self._is_row_security_active()) and (yield from value(has_rows)):
            raise self._make_error("a trigger prevents the deletion of its rows", "Disable the trigger")

    def _check_concurrent_rows(self, tree: list[int]) -> Steps[None]:
        """Raise if rows were committed after the caller's snapshot. ANALYZE, unlike a query, counts them."""
        has_pages, is_owner, *_ = yield from row(_STORAGE_STATE, tree)
        if not has_pages:
            return
        if is_owner:
            yield Query(f"ANALYZE {self.table}")
            _, _, has_rows, _ = yield from row(_STORAGE_STATE, tree)
            if not has_rows:
                return
        yield from raise_serialization_failure(f"Table {self.table} may hold rows that this transaction cannot see")

    def _check_row_security(self, tree: list[int], expect_empty: bool) -> Steps[None]:
        """Raise if a policy hides rows, which DELETE would leave among the new ones and TRUNCATE would destroy."""
        if not (yield from self._is_row_security_active()):
            return
        # A query cannot count hidden rows, but its plan reports them. TABLESAMPLE forces a scan of every page.
        (plan,) = yield from value(f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT FROM {self.table} TABLESAMPLE SYSTEM (100)")
        scans = [scan for scan in _find_sample_scans(plan["Plan"]) if scan["Actual Loops"]]
        *_, leaf_count = yield from row(_STORAGE_STATE, tree)
        if len(scans) < leaf_count or any(
            scan.get("Rows Removed by Filter") or (expect_empty and scan["Actual Rows"]) for scan in scans
        ):
            raise PermissionDenied(
                f"{self.table} cannot be replaced: its row-level security does not let this role delete every row.",
                "Use a role that may, or name another table with {}.",
                Option(self.option),
            )

    def _is_row_security_active(self) -> Steps[bool]:
        return (yield from value("SELECT row_security_active($1::text)", self.table))

    def _execute_ddl(self, statement: str, reason: str) -> Steps[None]:
        try:
            yield Query(statement)
        except KnnError as error:
            cause: Any = error.__cause__
            if sqlstate_of(cause) not in _DEPENDENCY_STATES:
                raise
            detail = (cause.diag.message_detail or cause.diag.message_primary).rstrip(".")
            raise self._make_error(f"{reason}, but {detail}", "Drop what depends on it first") from cause

    def _make_error(self, reason: str, hint: str) -> InvalidInput:
        return InvalidInput(
            f"{self.table} cannot be replaced: {reason}.",
            f"{hint}, or name another table with {{}}.",
            Option(self.option),
        )


def get_inheritance_tree(table: str) -> Steps[list[int]]:
    """The OIDs of `table` and of its partitions and inheritance children, at any depth."""
    return (yield from value(_INHERITANCE_TREE, table))


def _find_sample_scans(node: dict[str, Any]) -> list[dict[str, Any]]:
    if node["Node Type"] == "Sample Scan":
        return [node]
    return [scan for child in node.get("Plans", ()) for scan in _find_sample_scans(child)]
