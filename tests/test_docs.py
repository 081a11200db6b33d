"""The manual's examples run and print what it shows, and its links lead somewhere."""

import ast
import asyncio
import inspect
import re
import runpy
import shlex
import zlib
from pathlib import Path

import asyncpg
import distributed
import numpy as np
import pytest
import sqlalchemy as sa
from alembic.config import Config
from alembic.operations import Operations
from alembic.runtime.environment import EnvironmentContext
from shop import engine_options
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from test_connections import django

import knn_pg
from knn_pg.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need something first, and have a test of their own: here, or in test_docs_recipes.py.
APART = {"README", "sql", "operations", "similar-items", "apps", "whole-table", "recipes"}
NEVER_RUN = {"benchmarks"}  # Its command takes over an hour.
SELF_CONTAINED = [
    page
    for page in PAGES
    if page.stem not in APART | NEVER_RUN and re.search(r"^```(?!text)\w", page.read_text(), re.MULTILINE)
]

pytestmark = [pytest.mark.installed, pytest.mark.filterwarnings("ignore:Not among the features")]


def examples(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def words_of(text):
    """Without the rules of a table."""
    words = (word for word in text.split() if word.strip("|+-"))
    return [float(word) if re.fullmatch(r"-?\d[\d.]*", word) else word for word in words]


def assert_shows(printed, shown):
    """The last digits of what is learned may differ between processors."""
    wanted = [word if isinstance(word, str) else pytest.approx(word, rel=1e-3) for word in words_of(shown)]
    found = words_of(printed)
    assert any(found[start : start + len(wanted)] == wanted for start in range(len(found))), printed


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@pytest.fixture
def run(dsn, sql, loop, tmp_path, monkeypatch, capsys):
    """Runs a page's blocks in order, and returns its variables. A text block is what the one before it prints."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KNN_PG_DSN", dsn)
    monkeypatch.setattr(knn_pg, "embedded", knn_pg.connect)  # Each page gets an empty database, and starts no server.

    def python(code, names):
        if inspect.isawaitable(result := eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)):
            loop.run_until_complete(result)

    def statements(code, _):
        for statement in code.removesuffix(";\n").split(";\n"):
            cursor = sql.execute(statement)
            assert cursor.rowcount > 0, statement
            print(*(column.name for column in cursor.description), *(value for row in cursor for value in row))

    def commands(code, _):
        for line in code.splitlines():
            if not line.startswith("python3 -m venv"):  # An install needs a registry. .ci/run does one.
                program, *arguments = shlex.split(line, comments=True)
                assert (program, main(arguments)) == ("knn-pg", 0), line

    def run_page(page, **names):
        for language, code in examples(page):
            printed = capsys.readouterr().out
            if language == "text":
                assert_shows(printed, code)
            else:
                {"python": python, "sql": statements, "sh": commands}[language](code, names)
        return names

    return run_page


@pytest.mark.parametrize("page", SELF_CONTAINED, ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(run, page):
    run(page)


def test_the_readme_runs_and_so_do_the_pages_that_use_its_model(run, db):
    run("README.md")
    run("docs/sql.md")
    run("docs/operations.md", db=db)


def test_ci_calls_the_readmes_test_command():
    (command,) = (code.strip() for _, code in examples("README.md") if "pytest" in code)
    assert command in (ROOT / ".ci/run").read_text()


def test_the_whole_table_jobs_run_also_on_a_cluster(run):
    with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        run("docs/whole-table.md", address=cluster.scheduler_address)


def test_the_guide_to_similar_items_runs_and_its_model_serves_every_kind_of_app(run, dsn, sql, db, loop):
    guide = run("docs/similar-items.md")
    wanted = guide["model"].similar(42, k=5)
    shop = runpy.run_path(str(ROOT / "examples/shop_api.py"), run_name=__name__)
    engine = sa.create_engine(**engine_options(dsn), poolclass=sa.NullPool)
    sql.execute("CREATE SCHEMA shop")
    shop["Base"].metadata.create_all(engine)
    sql.execute("INSERT INTO shop.products SELECT 3, id, name, brand, category, price, tags, '{}' FROM products")
    sql.execute("INSERT INTO shop.stock SELECT 3, id, in_stock::int FROM products")
    pool = asyncpg.create_pool(**engine_options(dsn, "asyncpg")["connect_args"], min_size=0, loop=loop)
    loop.run_until_complete(pool)
    context = EnvironmentContext(Config(), None)

    with Session(engine) as session, engine.connect() as migrating, django(dsn, atomic=False):
        names = run(
            "docs/apps.md",
            **{name: shop[name] for name in ("Product", "Stock", "select")},
            **dict.fromkeys(("dsn", "primary_dsn", "replica_dsn", "other_dsn"), dsn),
            knn_pg=knn_pg,
            db=db,
            pool=pool,
            tenant="3",
            engine=create_async_engine(**engine_options(dsn), poolclass=sa.NullPool),
            session=session,
            context=context,
            connection=migrating,
            target_metadata=shop["Base"].metadata,
            Item=django_item(),
        )
        names["op"] = Operations(context.get_context())
        names["upgrade"]()
        assert "by_price" in knn_pg.connect(migrating).models()
        names["downgrade"]()
    loop.run_until_complete(pool.close())
    assert names["neighbors"] == wanted
    assert len(names["found"]) == len(names["keys"]) == 5


def django_item():
    from django.apps import apps
    from django.db import models

    apps.populate([])

    class Item(models.Model):
        price, category = models.FloatField(), models.TextField()

        class Meta:
            app_label, db_table = "shop", "products"

    return Item


def test_semantic_search_example_routes_by_the_nearest_tickets(db, capsys):
    def count_words(texts):
        slots = ([zlib.crc32(word.encode()) % 256 for word in text.lower().split()] for text in texts)
        return np.array([np.bincount(each, minlength=256) for each in slots], float)

    route = runpy.run_path(str(ROOT / "examples/semantic_search.py"))["route"]
    assert route(db, count_words, "tracking number for parcel box") == "shipping"
    assert "The tracking number does not work" in capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_links_lead_somewhere_and_the_readme_links_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_every_block_names_its_language():
    """One that does not would never be run."""
    for page in PAGES:
        assert page.read_text().count("```") == 2 * len(examples(page)), page.name
