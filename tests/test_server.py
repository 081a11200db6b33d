"""The embedded server, and the fixtures that are built on it."""

import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import psycopg
import pytest
from servers import PATIENCE_SECONDS, catch_up, fetch_value, kill, throwaway_server

from knn_pg._embedded import Server, account, binaries
from knn_pg._embedded.processes import wait_until
from knn_pg.errors import ServerError

START = "from knn_pg._embedded import Server; print(Server().start(), flush=True)"


@pytest.fixture(scope="module")
def shared():
    """For tests that leave the server as it is."""
    with throwaway_server() as server:
        server.start()
        yield server


@pytest.fixture
def unstarted():
    with throwaway_server() as server:
        yield server


@pytest.fixture
def filled(private_server):
    execute(private_server.dsn, "CREATE TABLE kept AS SELECT 42 AS answer")
    return private_server


def execute(dsn, statement):
    with psycopg.connect(dsn, autocommit=True) as connection:
        connection.execute(statement)


def answer(dsn):
    return fetch_value(dsn, "SELECT answer FROM kept")


def python(code, server, **options):
    environment = os.environ | {"KNN_PG_HOME": str(server.home)}
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def test_server_is_postgres_18_with_pgvector_in_utf8(shared):
    with psycopg.connect(shared.dsn, autocommit=True) as connection:
        connection.execute("CREATE EXTENSION vector")
        assert connection.execute("SELECT '[0,3]'::vector <-> '[4,0]', 'Z' < 'a'").fetchone() == (5, True)
        settings = dict(connection.execute("SELECT name, setting FROM pg_settings").fetchall())
    assert [settings[name] for name in ("server_encoding", "jit", "fsync")] == ["UTF8", "off", "on"]
    assert settings["server_version"] == shared.status().version
    assert settings["server_version"].startswith("18.")


def test_server_is_unprivileged_and_reachable_only_through_a_private_folder(shared):
    assert fetch_value(shared.dsn, "SHOW listen_addresses") == ""
    assert psutil.Process(shared.status().pid).uids().effective != 0
    for folder in (shared.paths.socket_folder, shared.paths.folder):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.skipif(not account.is_root(), reason="only root can act as another user")
def test_another_user_cannot_connect(shared):
    command = [shared.program("psql"), shared.dsn, "-c", "SELECT 1"]
    result = subprocess.run(command, user=65534, group=65534, cwd="/", capture_output=True, text=True)
    assert "Permission denied" in result.stderr


def test_starting_a_running_server_changes_nothing_and_imports_nothing_heavy(shared):
    pid = shared.status().pid
    dsn, modules = python(f"{START}; import sys; print(*sys.modules)", shared).communicate()[0].splitlines()
    assert (dsn, shared.status().pid) == (shared.dsn, pid)
    assert not {"filelock", "psutil", "rattler", "rich", "knn_pg._embedded.cluster"} & set(modules.split())


def test_pg_variables_affect_neither_the_server_nor_its_dsn(unstarted, monkeypatch, tmp_path):
    variables = {"PGHOST": str(tmp_path), "PGDATA": str(tmp_path), "PGPORT": "1", "PGHOSTADDR": "nonsense"}
    variables |= dict.fromkeys(["PGUSER", "PGDATABASE"], "other")
    variables |= dict.fromkeys(["PGSSLMODE", "PGCHANNELBINDING", "PGGSSENCMODE"], "require")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert fetch_value(unstarted.start(), "SELECT current_user") == "postgres"
    assert subprocess.check_output([unstarted.program("psql"), unstarted.dsn, "-XAtc", "SELECT 7"]) == b"7\n"


def test_status_and_stop_create_nothing(tmp_path):
    server = Server(tmp_path / "absent")
    server.stop()
    assert (server.status().running, server.status().pid) == (False, None)
    assert not server.home.exists()


def test_data_and_dsn_outlast_a_restart(filled):
    dsn = filled.dsn
    filled.stop()
    assert not filled.status().running
    assert not filled.paths.socket_folder.exists()
    assert Server(filled.home).start() == dsn
    assert answer(dsn) == 42


def test_awkward_home_under_a_closed_folder_works_and_the_folder_stays_closed(tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir(0o700)
    server = Server(closed / ("long" * 40) / """it's a "home", $HOME 100% é""")
    try:
        assert fetch_value(server.start(), "SELECT 1") == 1
        assert (server.paths.data / "PG_VERSION").read_text() == "18\n"
        assert stat.S_IMODE(closed.stat().st_mode) == 0o700
    finally:
        server.stop()
        shutil.rmtree(closed)


def test_processes_that_start_at_once_share_one_server(unstarted):
    starters = [python(START, unstarted) for _ in range(3)]
    assert [starter.communicate()[0].strip() for starter in starters] == [unstarted.dsn] * 3
    assert unstarted.paths.log.read_text().count("starting PostgreSQL") == 1


def test_server_outlives_a_ctrl_c_and_holds_no_pipe_of_its_starter(unstarted):
    code = f"{START}\nimport time\nwhile True: time.sleep(0.01)"  # signal.pause() misses one that has just come.
    starter = python(code, unstarted, stderr=subprocess.PIPE, start_new_session=True)
    dsn = starter.stdout.readline().strip()
    os.killpg(starter.pid, signal.SIGINT)
    starter.communicate(timeout=PATIENCE_SECONDS)
    assert fetch_value(dsn, "SELECT 1") == 1


def test_killed_server_recovers_although_a_backend_lives_on(filled):
    with psycopg.connect(filled.dsn, autocommit=True) as connection:
        backend = psutil.Process(connection.info.backend_pid)
        backend.suspend()
        kill(filled)
        assert not filled.status().running
        assert answer(filled.start()) == 42


def test_start_waits_for_the_recovery_that_follows_a_killed_backend(filled):
    with psycopg.connect(filled.dsn, autocommit=True) as connection:
        psutil.Process(connection.info.backend_pid).kill()
    assert wait_until(lambda: "terminating any other" in filled.paths.log.read_text(), PATIENCE_SECONDS)
    assert answer(filled.start()) == 42


@pytest.mark.parametrize("zombie", [False, True])
def test_stale_pid_file_neither_blocks_a_start_nor_harms_its_new_owner(filled, zombie):
    kill(filled)
    with subprocess.Popen(["sleep", "600"], **account.process_options(account.server_id(), Path("/"))) as other:
        try:
            if zombie:
                other.kill()
            rest = filled.paths.pid_file.read_text().partition("\n")[2]
            filled.paths.pid_file.write_text(f"{other.pid}\n{rest}")
            assert not filled.status().running
            assert answer(filled.start()) == 42
            assert zombie or other.poll() is None
        finally:
            other.kill()


def test_server_whose_socket_was_cleaned_away_comes_back(filled):
    shutil.rmtree(filled.paths.socket_folder)
    assert answer(filled.start()) == 42


def test_deleting_the_home_of_a_running_server_gives_a_fresh_start(filled):
    shutil.rmtree(filled.home)
    assert fetch_value(filled.start(), "SELECT to_regclass('kept')") is None


def test_home_that_moved_while_running_gets_no_second_server(filled, unstarted):
    filled.paths.folder.rename(unstarted.paths.folder)
    with pytest.raises(ServerError, match="Another server is using"):
        unstarted.start()
    filled.stop()
    assert answer(unstarted.start()) == 42


def test_interrupted_initdb_heals(unstarted):
    unstarted.program("initdb")
    starter = python(START, unstarted, start_new_session=True)
    assert wait_until(lambda: any(unstarted.paths.folder.glob("*/PG_VERSION")), PATIENCE_SECONDS)
    os.killpg(starter.pid, signal.SIGKILL)
    starter.communicate()
    assert fetch_value(unstarted.start(), "SELECT 1") == 1
    assert not any(unstarted.paths.folder.glob("*partial*"))


def test_interrupted_fetch_heals_and_keeps_off_stdout(unstarted, capfd):
    prefix = unstarted.home / "postgresql"
    code = f"from pathlib import Path; from knn_pg._embedded import binaries; binaries.fetch(Path('{prefix}'))"
    fetcher = python(code, unstarted, start_new_session=True)
    assert wait_until(lambda: any(unstarted.home.glob("*partial*/index")), PATIENCE_SECONDS)
    os.killpg(fetcher.pid, signal.SIGKILL)
    fetcher.communicate()
    psql = binaries.fetch(prefix) / "psql"
    assert b" 18." in subprocess.check_output([psql, "--version"])
    assert not any(unstarted.home.glob("*partial*"))
    printed = capfd.readouterr()
    assert (printed.out, "Fetching" in printed.err) == ("", True)


def test_failed_fetch_names_the_remedy(tmp_path, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        for name in ("https_proxy", "NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(ServerError, match=r"(?s)could not be fetched.*KNN_PG_DSN"):
            binaries.fetch(tmp_path / "postgresql")
    assert not (tmp_path / "postgresql").exists()


def test_failed_start_shows_the_log_and_keeps_the_data(filled):
    filled.stop()
    settings = filled.paths.data / "postgresql.auto.conf"
    settings.write_text("no_such_setting = 1\n")
    with pytest.raises(ServerError, match=r"(?s)did not start.*no_such_setting"):
        filled.start()
    settings.write_text("")
    assert answer(filled.start()) == 42


def test_socket_folder_that_others_can_enter_is_refused(unstarted):
    unstarted.paths.socket_folder.mkdir(parents=True)
    unstarted.paths.socket_folder.chmod(0o755)
    with pytest.raises(ServerError, match="would not be private"):
        unstarted.start()
    unstarted.paths.socket_folder.rmdir()


def test_home_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ServerError, match="KNN_PG_HOME"):
        Server(tmp_path / "file").start()


def test_unknown_program_is_refused(shared):
    with pytest.raises(ServerError, match="no program 'mysql'"):
        shared.program("mysql")


def test_tests_are_kept_away_from_the_users_data(tmp_path_factory):
    assert Server().home.is_relative_to(tmp_path_factory.getbasetemp())
    assert "KNN_PG_DSN" not in os.environ


def test_replica_follows_its_primary_and_refuses_writes(private_server, replica):
    execute(private_server.dsn, "CREATE TABLE kept AS SELECT 42 AS answer")
    catch_up(replica, private_server)
    assert answer(replica.dsn) == 42
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        execute(replica.dsn, "DELETE FROM kept")


def test_pgbouncer_shares_a_backend_between_clients(filled, pgbouncer_dsn):
    with (
        psycopg.connect(pgbouncer_dsn, autocommit=True) as one,
        psycopg.connect(pgbouncer_dsn, autocommit=True) as two,
    ):
        query = "SELECT pg_backend_pid(), answer FROM kept"
        assert one.execute(query).fetchone() == two.execute(query).fetchone()


def test_dump_restores(filled, pg_dump, pg_restore):
    dump = subprocess.check_output([pg_dump, "--format=custom", filled.dsn])
    execute(filled.dsn, "DROP TABLE kept")
    subprocess.run([pg_restore, "--dbname", filled.dsn], input=dump, check=True)
    assert answer(filled.dsn) == 42
