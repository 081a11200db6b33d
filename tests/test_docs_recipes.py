"""docs/recipes.md runs on a database set up as a host would, and each recipe does what the page says."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from servers import connect, empty_database, new_role, wait_for
from test_docs import examples

from knn_pg._store.scripts import install_script
from knn_pg.cli.app import run

# pg_cron needs a server that preloads it.
CRON = """
CREATE SCHEMA cron;
CREATE TABLE cron.job (jobname text, schedule text, command text);
CREATE FUNCTION cron.schedule(text, text, text) RETURNS void AS 'INSERT INTO cron.job VALUES ($1, $2, $3)' LANGUAGE sql
"""
INSERT = "INSERT INTO notes (author, body, embedding) VALUES "


@pytest.fixture(scope="module")
def host(server_dsn):
    with empty_database(server_dsn) as own, connect(own) as admin, new_role(admin) as owner, new_role(admin) as api:
        admin.execute("CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions")
        admin.execute(f"GRANT USAGE ON SCHEMA extensions TO {owner}")
        admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO {owner}")
        dsn = make_conninfo(own, options=f"-c role={owner} -c search_path=public,extensions")
        with connect(dsn) as sql:
            sql.execute(CRON)
            sql.execute(install_script())
            for language, code in examples("docs/recipes.md"):
                if language == "sql":
                    sql.execute(code.replace(" TO api;", f" TO {api};"))
                elif language == "sh":
                    assert run([*shlex.split(code)[1:], "--dsn", dsn]) == 0
            yield SimpleNamespace(dsn=dsn, sql=sql, admin=admin, api=api)


def test_an_api_role_finds_its_users_notes_and_the_scheduled_job_mends_the_index(host):
    host.sql.execute("VACUUM FULL notes")
    assert host.sql.execute("SELECT search FROM knn.status").fetchone() == ("scan",)
    (command,) = host.sql.execute("SELECT command FROM cron.job").fetchone()
    assert host.sql.execute(command).fetchone() == (True,)
    with host.admin.transaction():
        host.admin.execute(f"""SET LOCAL ROLE {host.api}; SET LOCAL request.jwt.claims = '{{"sub": "ann"}}'""")
        assert host.admin.execute("SELECT id FROM related_notes(1)").fetchall() == [(2,), (3,)]
        assert host.admin.execute("SELECT search, problem FROM knn.status").fetchone() == ("cells", None)


def test_nodes_statement_takes_its_parameters_as_untyped_text(host):
    (code,) = (code for language, code in examples("docs/recipes.md") if language == "js")
    statement = re.search(r"`(.*)`", code, re.DOTALL)[1]
    sent = [json.dumps({"embedding": [1, 0.1, 0]}), "2", json.dumps({"author": "ann"}), '{"1"}']
    assert [row[0] for row in psycopg.RawCursor(host.sql).execute(statement, sent)] == [2, 3]


def test_rank_fusion_puts_first_what_both_searches_find(host):
    found = host.sql.execute("SELECT id, score FROM search_notes('E42', '[1, 0.1, 0]', 3)").fetchall()
    assert found == [(3, pytest.approx(1 / 61 + 1 / 64)), (1, 1 / 61), (2, 1 / 62)]


def test_a_twin_is_rejected_also_from_the_same_statement_or_a_concurrent_one(host):
    sql = host.sql
    for twin in (
        INSERT + "('ann', '', '[2, 0.01, 0]')",
        INSERT + "('cy', '', '[0, 0, 1]'), ('cy', '', '[0, 0.01, 1]')",
        "UPDATE notes SET embedding = '[1, 0, 0]' WHERE id = 2",
    ):
        with pytest.raises(psycopg.errors.UniqueViolation, match="nearly the same"):
            sql.execute(twin)
    sql.execute("UPDATE notes SET embedding = embedding")
    with ThreadPoolExecutor(1) as pool, connect(host.dsn) as rival:
        with sql.transaction():
            sql.execute(INSERT + "('cy', '', '[-1, 0, 0]')")
            second = pool.submit(rival.execute, INSERT + "('cy', '', '[-1, 0.01, 0]')")
            wait_for(host.admin, f"pg_blocking_pids({rival.info.backend_pid}) <> '{{}}'")
        assert isinstance(second.exception(), psycopg.errors.UniqueViolation)
        with pytest.raises(psycopg.errors.RaiseException, match="READ COMMITTED"):
            rival.execute("BEGIN ISOLATION LEVEL REPEATABLE READ;" + INSERT + "('cy', '', '[0, -1, 0]')")
    assert sql.execute("DELETE FROM notes WHERE author = 'cy'").rowcount == 1
