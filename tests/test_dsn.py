"""A SQLAlchemy URL is a DSN, and names the server that it names for SQLAlchemy."""

import asyncio

import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from shop import everything_in

import knn_pg
from knn_pg._db.dsn import parse_dsn
from knn_pg.cli.connecting import named_server


@pytest.mark.parametrize(
    "address",
    [
        "me:secret@localhost:6432/shop",
        "me:p%40ss%2F+%25@localhost/my%20shop",
        "me:a/b?c#d:e@localhost/shop",
        "me@tenant:secret@localhost/shop",
        "me@[::1]:5433/shop",
        "localhost/shop?sslmode=require&options=-c+search_path%3Dapp",
        "me@/shop?host=/run/postgresql&port=5433",
        "me@/shop?host=localhost:1&host=127.0.0.2:2",
        "me@/shop?host=localhost,127.0.0.2&port=1,2",
        "/shop",
    ],
)
def test_url_is_parsed_as_sqlalchemy_parses_it(address):
    url = sa.make_url(f"postgresql+psycopg2://{address}")
    _, expected = url.get_dialect()().create_connect_args(url)
    assert parse_dsn(f"postgresql+psycopg2://{address}") == {name: str(value) for name, value in expected.items()}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql+asyncpg://?ssl=verify-full&timeout=3", {"sslmode": "verify-full", "connect_timeout": "3"}),
        ("postgresql+asyncpg:///shop?prepared_statement_cache_size=0", {"dbname": "shop"}),
        ("postgresql+pg8000://?unix_sock=/run/postgresql/.s.PGSQL.5433", {"host": "/run/postgresql", "port": "5433"}),
    ],
)
def test_parameters_of_other_drivers_are_translated(url, expected):
    assert parse_dsn(url) == expected


@pytest.mark.parametrize(
    "address",
    ["me:my@hunter2@localhost/shop", "me:hunter2@localhost/shop?unknown=1", "localhost?password=a&hunter2=b"],
)
def test_malformed_url_is_rejected_without_its_password(address):
    with pytest.raises(knn_pg.InvalidInput, match="DSN cannot be read") as caught:
        parse_dsn(f"postgresql+asyncpg://{address}")
    assert "hunter2" not in everything_in(caught.value)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "psycopg2", "asyncpg", "pg8000"])
def test_every_entry_point_accepts_a_url(dsn, driver, monkeypatch):
    parameters = {name: value for name, value in conninfo_to_dict(dsn).items() if value}
    url = sa.URL.create(f"postgresql+{driver}", query=parameters).render_as_string(hide_password=False)

    async def list_models():
        async with await knn_pg.aio.connect(url) as database:
            return await database.models()

    assert asyncio.run(list_models()) == []
    monkeypatch.setenv("KNN_PG_DSN", url)
    with knn_pg.connect(replicas=[url]) as database:
        assert (database.models(), database.dsn) == ([], url)
    assert conninfo_to_dict(named_server(None)) == parameters  # The shell passes this to psql.
