"""Create the table that a job writes, or empty the existing one."""

from knn_pg._db.describe import describe
from knn_pg._db.steps import Query, Steps, execute, identifier, value
from knn_pg._db.table_names import find_table, new_table
from knn_pg._jobs.access import Sources, check_existing_output, restrict_new_output
from knn_pg._load.replacement import Replacement, get_inheritance_tree
from knn_pg._load.transaction import WriteTransaction
from knn_pg.errors import AlreadyExists, InvalidInput, Option, PermissionDenied

# A replacement leaves empty pages. VACUUM would truncate them under a lock that replicas replay against their readers.
_STORAGE_OPTIONS = "vacuum_truncate = false, toast.vacuum_truncate = false"

# The rows of a view or a child table are another table's too.
_IS_UNSUITABLE = """
SELECT relkind NOT IN ('r', 'p') OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = pg_class.oid)
       OR EXISTS (SELECT FROM knn.models WHERE "table" = $1::text)
FROM pg_class WHERE oid = $1::text::regclass
"""
_IS_PUBLISHED = """
SELECT EXISTS (
    SELECT FROM pg_publication JOIN pg_publication_tables USING (pubname)
    JOIN pg_namespace n ON n.nspname = schemaname JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = tablename
    WHERE pubdelete AND c.oid = ANY ($1::oid[]))
"""
_WITHOUT_REPLICA_IDENTITY = """
SELECT oid::regclass::text, pg_has_role(relowner, 'USAGE') FROM pg_class
WHERE oid = ANY ($1::oid[]) AND relkind = 'r' AND relreplident = 'd' AND pg_get_replica_identity_index(oid) IS NULL
"""


def prepare_output_table(
    transaction: WriteTransaction, into: str, columns: dict[str, str], sources: Sources, replace: bool
) -> Steps[str]:
    """Return the quoted name of an empty table that has `columns`, a mapping from name to SQL type."""
    if (table := (yield from find_table(into))) is None:
        table = yield from _create_table(transaction, new_table(into), columns)
        yield from restrict_new_output(table, sources)
        return table
    tree = yield from get_inheritance_tree(table)
    if sources.contains_any(tree) or (yield from value(_IS_UNSUITABLE, table)):
        raise InvalidInput(
            f"{table} is a view, a child table, a source of this job or the table of a model.",
            "Choose another table for {}.",
            Option("into"),
        )
    if not replace:
        raise AlreadyExists(
            f"Table {table} already exists.", "Pass {}, or choose another name.", Option("replace", True)
        )
    replacement = Replacement(transaction, table, "into")
    current_types = {column.name: column.type for column in (yield from describe(table)).columns.values()}
    if list(current_types) != list(columns):
        yield from replacement.recreate_table(_create_table(transaction, table, columns), defines_primary_key=False)
    elif current_types != columns:
        yield from replacement.truncate_table()
        for name, sql_type in columns.items():
            if current_types[name] != sql_type:
                yield from replacement.change_column_type(name, sql_type)
    else:
        yield from _ensure_replica_identity(transaction, table, tree)
        yield from replacement.delete_rows()
    yield from check_existing_output(table, sources)
    return table


def _create_table(transaction: WriteTransaction, name: str, columns: dict[str, str]) -> Steps[str]:
    definitions = ", ".join(f"{identifier(column)} {sql_type}" for column, sql_type in columns.items())
    yield from transaction.create_table(name, f"({definitions}) WITH ({_STORAGE_OPTIONS})")
    table = str((yield from find_table(name)))
    # A publication rejects DELETE without a replica identity. No column serves as one: keys may repeat or be NULL.
    yield Query(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
    if (yield from value(_IS_PUBLISHED, (yield from get_inheritance_tree(table)))):
        # A subscriber that copies the schema then finds each deleted row without a scan.
        yield Query(f"CREATE INDEX ON {table} ({identifier(next(iter(columns)))})")
    return table


def _ensure_replica_identity(transaction: WriteTransaction, table: str, tree: list[int]) -> Steps[None]:
    """Let DELETE run on a published table that has no primary key."""
    if not (yield from value(_IS_PUBLISHED, tree)):
        return
    for relation, is_owner in (yield from execute(_WITHOUT_REPLICA_IDENTITY, tree)):
        statement = f"ALTER TABLE {relation} REPLICA IDENTITY FULL"
        if not is_owner:
            raise PermissionDenied(
                f"{table} cannot be replaced: it is published and has no replica identity. As its owner, run"
                f" {statement}."
            )
        yield from transaction.require_lock(table, "ACCESS EXCLUSIVE")
        yield Query(statement)
