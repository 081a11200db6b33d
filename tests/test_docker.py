"""What can be checked of docker/ with no engine: the compose file's meaning, and the init script."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from knn_pg._embedded import Server

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "docker" / "install-schema.sh"


@pytest.fixture
def compose_config():
    candidates = [["docker", "compose"], ["docker-compose"]]
    working = [
        command
        for command in candidates
        if shutil.which(command[0]) and not subprocess.run([*command, "version"], capture_output=True).returncode
    ]
    if not working:
        pytest.skip("Docker Compose is not installed")
    command = [*working[0], "--env-file", os.devnull, "-f", ROOT / "docker" / "compose.yaml"]
    return lambda password: subprocess.run(
        [*command, "config", "--format", "json"],
        env=os.environ | {"POSTGRES_PASSWORD": password},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def install_schema(dsn, sql):
    path = f"{Server().program('psql').parent}{os.pathsep}{os.defpath}"
    variables = {"PATH": path, "POSTGRES_USER": sql.info.user, "POSTGRES_DB": dsn}
    return lambda folder: subprocess.run(
        [SCRIPT], env=os.environ | variables | {"KNN_SQL": str(folder)}, capture_output=True, text=True
    )


def test_compose_has_no_default_password(compose_config):
    result = compose_config("")
    assert result.returncode != 0
    assert "set POSTGRES_PASSWORD" in result.stderr


def test_compose_binds_to_localhost_and_mounts_the_schema(compose_config):
    service = json.loads(compose_config("chosen").stdout)["services"]["postgres"]
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    mounted = {Path(volume["source"]) for volume in service["volumes"] if volume.get("read_only")}
    assert mounted == {ROOT / "sql", SCRIPT}


def test_script_installs_the_knn_schema(install_schema, sql):
    result = install_schema(ROOT / "sql")
    assert result.returncode == 0, result.stderr
    assert sql.execute("SELECT count(*) FROM knn.models").fetchone() == (0,)


def test_script_runs_the_files_in_name_order_after_pgvector(install_schema, sql, tmp_path):
    (tmp_path / "install.sql").write_text("-- include [0-9]*.sql\n")
    (tmp_path / "2 fill.sql").write_text("INSERT INTO points VALUES ('[1,2]');")
    (tmp_path / "1 create.sql").write_text("CREATE TABLE points (v vector);")
    assert install_schema(tmp_path).returncode == 0
    assert sql.execute("SELECT v::text FROM points").fetchall() == [("[1,2]",)]


def test_script_that_fails_leaves_nothing(install_schema, sql, tmp_path):
    (tmp_path / "install.sql").write_text("-- include [0-9]*.sql\n")
    (tmp_path / "1.sql").write_text("CREATE TABLE points (v vector);")
    (tmp_path / "2.sql").write_text("SELECT 1 / 0;")
    assert "division by zero" in install_schema(tmp_path).stderr
    assert sql.execute("SELECT to_regclass('points'), to_regtype('vector')").fetchone() == (None, None)
