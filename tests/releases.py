"""Run the code of an earlier release, and compare an upgraded database with a fresh one."""

import difflib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from servers import empty_database, fetch_value

import knn_pg
from knn_pg._embedded import Server

ROOT = Path(__file__).parents[1]
SCRIPT = """
import json, sys, knn_pg
assert knn_pg.__file__.startswith(sys.argv[1])
argument, result = json.loads(sys.argv[3]), None
with knn_pg.connect(sys.argv[2]) if sys.argv[2] else knn_pg.embedded() as db:
    exec(sys.argv[4])
print(json.dumps(result))
"""


class Release:
    def __init__(self, commit, directory):
        if subprocess.run(["sh", "-c", f"git cat-file -e {commit}"], cwd=ROOT, capture_output=True).returncode:
            pytest.skip(f"this clone lacks the release's commit {commit}")
        archive = subprocess.check_output(["git", "archive", commit, "knn_pg", "sql"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        self.directory = directory

    def run_code(self, dsn, code, argument=None):
        """Runs `code` with the variables `db` and `argument`, and returns its variable `result`."""
        command = [sys.executable, "-c", SCRIPT, str(self.directory), dsn, json.dumps(argument), code]
        environment = os.environ | {"PYTHONPATH": str(self.directory)}
        return json.loads(subprocess.check_output(command, cwd=self.directory, env=environment))

    def create_models(self, dsn, options_by_name):
        self.run_code(dsn, "for name, options in argument.items(): db.create_model(name, **options)", options_by_name)


def database(server_dsn, template=None):
    return empty_database(server_dsn, conninfo_to_dict(template or "").get("dbname", "template1"))


def opened(dsn):
    return psycopg.connect(dsn, autocommit=True)


def acting(dsn, role):
    return make_conninfo(dsn, options=f"-c role={role}")


def upgrade(dsn):
    with knn_pg.connect(dsn) as db:
        db.upgrade()


def format_of(sql):
    return sql.execute("SELECT knn.format_version()").fetchone()[0]


def knn_pg_command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "knn_pg", *arguments], text=True)


def psql(dsn, script, *options):
    command = [Server().program("psql"), "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", *options, "--file=-", dsn]
    done = subprocess.run(command, input=script, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def dump(dsn, *options):
    # Without a setting that earlier servers refuse, and a key that is random.
    script = subprocess.check_output([Server().program("pg_dump"), *options, dsn], text=True)
    return re.sub(r"(?m)^(SET transaction_timeout|\\(un)?restrict).*$", "", script)


def definitions(dsn):
    """Every object, with its body, owner and grants, but without what is random."""
    script = dump(dsn, "--schema-only")
    for id, name in fetch_value(dsn, "SELECT coalesce(array_agg(ARRAY[id, name]), '{}') FROM knn._recipes"):
        script = script.replace(id, f"<{name}>")
    script = re.sub(r"[0-9a-f]{8}-[0-9a-f-]{27}|Edition -?\d+|--\n-- PostgreSQL database dump complete\n--", "", script)
    return {definition.strip() for definition in script.split("\n--\n-- Name: ")}


def assert_same_definitions(found, right):
    actual_lines, expected_lines = ("\n".join(sorted(each)).splitlines() for each in (found - right, right - found))
    assert actual_lines == expected_lines, "\n".join(difflib.unified_diff(expected_lines, actual_lines, n=1))
