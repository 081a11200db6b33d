"""Exports and the install script pass through migration tools at their default settings."""

import asyncio
import io
import re

import pytest
import sqlalchemy as sa
import sqlparse
from alembic.migration import MigrationContext
from alembic.operations import Operations
from servers import connect, empty_database
from shop import FEATURES, engine_options, stock
from sqlalchemy.ext.asyncio import create_async_engine

import knn_pg
from knn_pg._db.steps import identifier
from knn_pg._store.scripts import install_script, upgrade_statements
from knn_pg.alembic import execute_script

MODEL_NAME = "${a} $b$ $$ {{c}} {% d %} :e %(f)s ?;\n/\n--'@g@"
PLACEHOLDER_SYNTAX = {
    "Flyway, Liquibase, Evolve": r"\$\{",
    "DbUp": r"\$[\w-]+\$",
    "Jinja and Go templates": r"\{[{%#]",
    "SQLAlchemy text, psql": r":[\w'\"]",
    "DB-API, JDBC": r"[%?]",
    "Maven resource filtering": "@",
}
DIALECTS = [("psycopg", False), ("psycopg2", False), ("psycopg", True), ("asyncpg", True)]


@pytest.fixture(scope="module")
def exported(server_dsn):
    """The export of a model, and that model's result for key 5."""
    with empty_database(server_dsn) as dsn, connect(dsn) as sql:
        stock(sql, 30)
        sql.execute(f"ALTER TABLE items RENAME kind TO {identifier(MODEL_NAME)}")
        where = {"$or": [{MODEL_NAME: {"ne": MODEL_NAME}}, {"size": 1}]}
        model = knn_pg.connect(sql).create_model(MODEL_NAME, "items", FEATURES, where=where)
        return model.export(), model.similar(5)


@pytest.fixture
def target_database(sql):
    stock(sql, 30)
    sql.execute(f"ALTER TABLE items RENAME kind TO {identifier(MODEL_NAME)}; CREATE EXTENSION IF NOT EXISTS vector")
    return knn_pg.connect(sql)


def run_migration(dsn, driver, is_async, upgrade):
    """Call `upgrade(op)` in a transaction, as the env.py of Alembic's default or async template does."""

    def migrate(connection):
        context = MigrationContext.configure(connection)
        with context.begin_transaction():
            upgrade(Operations(context))

    async def migrate_async():
        async with create_async_engine(**options).connect() as connection:
            await connection.run_sync(migrate)

    options = engine_options(dsn, driver) | {"poolclass": sa.NullPool}
    if is_async:
        asyncio.run(migrate_async())
    else:
        with sa.create_engine(**options).connect() as connection:
            migrate(connection)


@pytest.mark.parametrize("tool", PLACEHOLDER_SYNTAX)
def test_export_contains_no_placeholder(exported, tool):
    assert re.findall(PLACEHOLDER_SYNTAX[tool], exported[0]) == []


def test_install_and_upgrade_scripts_contain_no_flyway_placeholder():
    assert "${" not in install_script() + "".join(upgrade_statements())


def test_export_is_one_statement_for_every_splitter(exported):
    script = exported[0].strip()
    assert sqlparse.split(script) == [script]  # yoyo and Django split with sqlparse.
    assert script.index(";") == len(script) - 1  # goose and sql-migrate ignore quoting.


@pytest.mark.parametrize(("driver", "is_async"), DIALECTS)
def test_execute_script_runs_several_statements_atomically(dsn, sql, exported, target_database, driver, is_async):
    script, expected = exported

    def upgrade(op):
        execute_script(op, install_script())
        execute_script(op, f"{script}\nSELECT knn.maintain() WHERE pg_current_xact_id_if_assigned() IS NULL;")

    def upgrade_and_fail(op):
        upgrade(op)
        op.execute("SELECT 1 / 0")

    with pytest.raises(sa.exc.DBAPIError, match="division by zero"):
        run_migration(dsn, driver, is_async, upgrade_and_fail)
    assert sql.execute("SELECT to_regnamespace('knn')").fetchone() == (None,)
    run_migration(dsn, driver, is_async, upgrade)
    assert target_database.model(MODEL_NAME).similar(5) == expected


@pytest.mark.installed
@pytest.mark.parametrize(("driver", "is_async"), DIALECTS)
def test_export_needs_no_helper(dsn, exported, target_database, driver, is_async):
    script, expected = exported

    def upgrade(op):
        op.execute(script)
        result = op.get_bind().exec_driver_sql(script, execution_options={"no_parameters": True})
        assert result.scalar() == "Unchanged."

    run_migration(dsn, driver, is_async, upgrade)
    assert target_database.model(MODEL_NAME).similar(5) == expected


def test_offline_mode_writes_the_script_unchanged(sql, exported, target_database):
    script, expected = exported
    output = io.StringIO()
    op = Operations(MigrationContext.configure(url="postgresql://", opts={"as_sql": True, "output_buffer": output}))
    execute_script(op, install_script())
    execute_script(op, script)
    sql.execute(output.getvalue())
    assert target_database.model(MODEL_NAME).similar(5) == expected


@pytest.mark.installed
def test_async_psycopg_migration_creates_a_model(dsn, target_database):
    run_migration(dsn, "psycopg", True, lambda op: knn_pg.connect(op.get_bind()).create_model("m", "items", FEATURES))
    expected = target_database.create_model("expected", "items", FEATURES).similar(5)
    assert target_database.model("m").similar(5) == expected
