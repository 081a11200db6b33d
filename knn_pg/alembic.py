"""Alembic support: a name filter for autogenerate, and a way to apply knn_pg's SQL scripts in a migration."""

import re
from collections.abc import Mapping
from typing import Any

from knn_pg.errors import InvalidInput

__all__ = ["execute_script", "include_name"]

_SCHEMAS = ("knn", "knn_store")
_TABLES = re.compile(r"_recipes|m[0-9a-f]{12}_\w+")


def include_name(name: str | None, type_: str, parent_names: Mapping[str, str | None]) -> bool:
    """False for the schemas of knn_pg, which autogenerate then neither reads nor proposes to change."""
    if type_ == "table" and parent_names.get("schema_name") is None:  # It lists all that the search_path shows.
        return not _TABLES.fullmatch(name or "")
    return type_ != "schema" or name not in _SCHEMAS


def execute_script(op: Any, script: str) -> None:
    """Run an export or the install script in the migration's transaction, on any driver or in offline mode.

    `op` is `alembic.op`. `script` may have several statements, and no character in it is taken for a parameter.
    """
    if not isinstance(script, str):
        raise InvalidInput(f"script must be SQL text, got {type(script).__name__}. Read the file with Path.read_text.")
    context = op.get_context()
    if context.as_sql:
        context.impl.static_output(script)
        return
    connection = op.get_bind()
    if connection.dialect.driver == "asyncpg":
        # SQLAlchemy prepares each statement on asyncpg, and a prepared statement cannot hold several commands.
        # It also defers BEGIN until its first statement, so one must precede the script.
        connection.exec_driver_sql("SELECT 1")
        connection.connection.dbapi_connection.run_async(lambda driver_connection: driver_connection.execute(script))
    else:
        connection.exec_driver_sql(script, execution_options={"no_parameters": True})
