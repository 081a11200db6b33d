"""Private servers that a test may kill, replicate or put a pooler in front of."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from knn_pg._embedded import Server, account, processes
from knn_pg._embedded.processes import wait_until

PATIENCE_SECONDS = 60

_COPIES_FILES_QUICKLY = "SELECT current_setting('fsync') = 'off' AND current_setting('server_version_num') >= '15'"
_END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"


def _folder_in_memory():
    """Copying a database for each test is quicker there. In a container it may hold only 64 MB."""
    memory = Path("/dev/shm")
    return memory if memory.is_dir() and shutil.disk_usage(memory).free > 8e9 else None


@contextmanager
def throwaway_server():
    """A server that is not started yet, and is stopped and removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="knn-pg-test-", dir=_folder_in_memory()) as home:
        server = Server(Path(home))
        try:
            yield server
        finally:
            server.stop()


def kill(server):
    """kill -9 the postmaster. `server.start()` then recovers."""
    psutil.Process(server.status().pid).kill()
    assert wait_until(lambda: processes.postmaster(server.paths) is None, PATIENCE_SECONDS)


def connect(dsn, **options):
    return psycopg.connect(dsn, autocommit=True, **options)


@contextmanager
def empty_database(dsn, template="template1"):
    """The DSN of another database on the same server."""
    name = f"knn_test_{uuid.uuid4().hex[:12]}"
    with connect(dsn) as admin:
        (copies_files,) = admin.execute(_COPIES_FILES_QUICKLY).fetchone()
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}" + " STRATEGY FILE_COPY" * copies_files)
        try:
            yield make_conninfo(dsn, dbname=name)
        finally:
            # DROP sleeps for a tenth of a second if a backend is still on its way out.
            wait_until(lambda: not admin.execute(_END_SESSIONS, [name]).rowcount, 1)
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def run(program, *arguments, input=None):
    """One of Postgres's programs, which must succeed and warn of nothing."""
    # A server of another version than the private ones needs its own: a pg_dump suits only that.
    folder = os.environ.get("KNN_PG_TEST_BIN")
    host = conninfo_to_dict(os.environ.get("KNN_PG_TEST_DSN", "")).get("host")
    path = Path(folder, program) if folder and str(host) in str(arguments) else Server().program(program)
    done = subprocess.run([path, *arguments], input=input, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
    return done.stdout


def copy_database(source, target, form="custom", *options):
    """Dump and restore. `form` is "plain", "custom", "parallel" or "single" (one transaction)."""
    with tempfile.TemporaryDirectory() as folder:
        dump = f"{folder}/dump"
        if form == "plain":
            run("pg_dump", "--no-sync", *options, "-f", dump, source)
            run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f", dump, target)
        else:
            manner = {"custom": [], "parallel": ["-j", "3"], "single": ["-1"]}[form]
            run("pg_dump", "--no-sync", "-Fc", "-Z0", "-f", dump, source)
            run("pg_restore", "--exit-on-error", *manner, *options, "-d", target, dump)


def fetch_value(dsn, query, params=None):
    with psycopg.connect(dsn) as connection:
        return connection.execute(query, params).fetchone()[0]


def catch_up(replica, primary):
    """Wait until the replica shows all that the primary has committed."""
    position = fetch_value(primary.dsn, "SELECT pg_current_wal_flush_lsn()")
    replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
    assert wait_until(lambda: fetch_value(replica.dsn, replayed, [position]), PATIENCE_SECONDS)


@pytest.fixture(scope="session")
def blank_cluster():
    """A data folder to copy, which takes a fraction of the time that initdb does."""
    with throwaway_server() as server:
        with connect(server.start()) as admin:
            # Only a machine's crash loses what was not synced, and each DROP goes through all the buffers.
            for setting in ("fsync = off", "wal_init_zero = off", "shared_buffers = '128MB'"):
                admin.execute(f"ALTER SYSTEM SET {setting}")
        server.stop()
        yield server.paths.data


@contextmanager
def running_copy(cluster):
    with throwaway_server() as server:
        server.paths.make_folder()
        shutil.copytree(cluster, server.paths.data)
        server.start()
        yield server


@pytest.fixture
def private_server(blank_cluster):
    """A running `Server` of this test's own."""
    with running_copy(blank_cluster) as server:
        yield server


@pytest.fixture
def replica(private_server):
    """A running `Server` that streams from `private_server`."""
    with throwaway_server() as server:
        server.paths.make_folder()
        backup = [server.program("pg_basebackup"), "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        subprocess.run([*backup, "-d", private_server.dsn, "-D", server.paths.data], check=True)
        server.start()
        yield server


@pytest.fixture
def pgbouncer_dsn(private_server):
    """The DSN of a PgBouncer in transaction mode, whose clients take turns on `private_server`."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        pytest.skip("pgbouncer is not installed")
    with tempfile.TemporaryDirectory(prefix="knn-pg-test-", dir="/tmp") as name:
        folder = Path(name)
        (folder / "pgbouncer.ini").write_text(_pgbouncer_settings(private_server, folder))
        account.hand_over(folder, account.server_id())
        options = account.process_options(account.server_id(), folder)
        with subprocess.Popen([program, "pgbouncer.ini"], **options) as process:
            try:
                assert wait_until((folder / ".s.PGSQL.6432").exists, PATIENCE_SECONDS)
                yield make_conninfo(private_server.dsn, host=name, port=6432)
            finally:
                process.kill()


def _pgbouncer_settings(server, folder):
    return f"""\
[databases]
* = host='{server.paths.socket_folder}' port=5432 user=postgres
[pgbouncer]
unix_socket_dir = {folder}
listen_port = 6432
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
"""


@pytest.fixture
def pg_dump():
    return Server().program("pg_dump")


@pytest.fixture
def pg_restore():
    return Server().program("pg_restore")


@contextmanager
def new_role(sql):
    """A role that may create tables, and is dropped afterwards with all that it owns."""
    name = f"knn_{uuid.uuid4().hex[:12]}"
    sql.execute(f"RESET ROLE; CREATE ROLE {name}; GRANT CREATE ON SCHEMA public TO {name}")
    try:
        yield name
    finally:
        sql.execute(f"RESET ROLE; DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def wait_for(sql, condition):
    assert wait_until(lambda: sql.execute(f"SELECT {condition}").fetchone()[0], PATIENCE_SECONDS / 3), condition
