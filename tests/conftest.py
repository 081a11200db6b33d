"""A database of its own for each test that asks, on a real server."""

import gc
import os
import shutil
import subprocess
import uuid
from collections import Counter

import pytest
from psycopg.conninfo import conninfo_to_dict
from servers import (  # noqa: F401 (pytest finds fixtures by their names here)
    blank_cluster,
    connect,
    empty_database,
    pg_dump,
    pg_restore,
    pgbouncer_dsn,
    private_server,
    replica,
    running_copy,
)

from knn_pg._embedded import Server

IMAGE = "pgvector/pgvector:pg18"

gc.set_threshold(50_000)  # At the default, the collector takes a sixth of the time that importing the tests does.


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case of the tests that are marked as sampled")


def pytest_collection_modifyitems(config, items):
    """All the cases of a few tests would take longer than the rest together."""
    seen, left_out = Counter(), []
    for item in () if config.getoption("thorough") else items:
        if mark := item.get_closest_marker("sampled"):
            left_out += [item] * bool(seen[item.function] % mark.kwargs.get("every", 3))
            seen[item.function] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_data(tmp_path_factory):
    """Covers the whole session, so that fixtures of every scope and subprocesses are kept away too."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KNN_PG_HOME", str(home))
        patch.delenv("KNN_PG_DSN", raising=False)
        yield
    Server(home).stop()
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="session")
def server_dsn(request):
    """The server given for tests, else a container, else an embedded one. Each xdist worker has its own."""
    if given := os.environ.get("KNN_PG_TEST_DSN"):
        yield given
    elif _docker_runs():
        from testcontainers.postgres import PostgresContainer

        with PostgresContainer(IMAGE, password=uuid.uuid4().hex, driver=None) as container:
            yield container.get_connection_url()
    else:
        with running_copy(request.getfixturevalue("blank_cluster")) as server:
            with connect(server.dsn) as admin:  # Tests that crash a server have their own.
                admin.execute("ALTER SYSTEM SET full_page_writes = off")
                admin.execute("SELECT pg_reload_conf()")
            yield server.dsn


def _docker_runs():
    return shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def installed_template(server_dsn):
    import knn_pg

    with empty_database(server_dsn) as dsn:
        with knn_pg.connect(dsn) as db:
            db.install()
        yield conninfo_to_dict(dsn)["dbname"]


@pytest.fixture
def dsn(server_dsn, request):
    mark = request.node.get_closest_marker("installed")
    installed = mark and (not mark.args or set(mark.args) & set(request.fixturenames))
    with empty_database(server_dsn, request.getfixturevalue("installed_template") if installed else "template1") as dsn:
        yield dsn


@pytest.fixture
def sql(dsn):
    """A plain connection in autocommit mode."""
    with connect(dsn) as connection:
        yield connection


@pytest.fixture
def guest(sql):
    """The name of a role that was granted nothing."""
    name = f"knn_guest_{uuid.uuid4().hex[:8]}"
    sql.execute(f"CREATE ROLE {name}")
    yield name
    sql.execute(f"RESET ROLE; DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


@pytest.fixture
def db(dsn):
    import knn_pg

    with knn_pg.connect(dsn) as database:
        yield database
