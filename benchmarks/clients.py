"""What knn_pg adds to the same SQL on the application's own driver, and to the start of a process."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import asyncpg
import numpy as np
import psycopg2
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import knn_pg
from benchmarks import data
from benchmarks.harness import check, distances_of, once, report, spelled, state

SEARCH = "SELECT key, distance, target FROM knn.neighbors('m', {}, k => 10)"
MOST_ADDED = 2e-4
OURS = "import knn_pg\nfound = knn_pg.connect(dsn).model('m').neighbors(row, 10)"
BARE = f"""import json, psycopg
found = psycopg.connect(dsn, autocommit=True).execute({SEARCH.format("%s")!r}, [json.dumps(row)]).fetchall()"""


def run(bench, *parts, rows=100_000, queries=1000, starts=25):
    x = data.clustered(rows + queries)[0]
    x, asked = x[:rows], x[rows : rows + queries]
    bench.db.create_model("m", "t", bench.load("t", x))
    true = np.array([np.sort(np.linalg.norm((x - query) / x.std(axis=0), axis=1))[:10] for query in asked[:20]])
    if "drivers" in parts or not parts:
        asyncio.run(drivers(bench.dsn, asked.tolist(), true))
    if "start" in parts or not parts:
        start(bench.dsn, asked[0].tolist(), true[:1], starts)


async def drivers(dsn, queries, true):
    options = conninfo_to_dict(dsn)
    named = {name: options[name] for name in ("host", "port", "user", "password") if name in options}
    named["database"] = options["dbname"]
    statement = sa.text(SEARCH.format("CAST(:query AS jsonb)"))

    async def compare(job, model, plain):
        """Both in turn on each query, and each first for half of them, since the second finds its pages warm."""
        sides = [lambda query: model.neighbors(query, 10), lambda query: plain(json.dumps(query))]
        times, answers = ([], []), ([], [])
        for i, query in enumerate(queries):
            for side in (i % 2, 1 - i % 2):
                started = time.perf_counter()
                found = sides[side](query)
                answers[side].append(found if isinstance(found, list) else await found)
                times[side].append(time.perf_counter() - started)
        for found in answers:
            check(distances_of(found), true)
        assert [[str(row[0]) for row in rows] for rows in answers[0]] == [
            [row[0] for row in rows] for rows in answers[1]
        ]
        ours, theirs = map(statistics.median, times)
        report(job, ours, "the same SQL", theirs)
        added = f"{(ours - theirs) * 1000:+.2f} ms"
        state(f"{job}: added", added, f"at most {spelled(MOST_ADDED)}", ours - theirs <= MOST_ADDED)

    def on_psycopg2(query):
        with connection.cursor() as cursor:
            cursor.execute(SEARCH.format("%s"), [query])
            return cursor.fetchall()

    async def on_async_session(query):
        return (await session.execute(statement, {"query": query})).all()

    for mode in ("autocommit", "in a transaction"):
        connection = psycopg2.connect(dsn)
        connection.autocommit = mode == "autocommit"
        await compare(f"psycopg2, {mode}", knn_pg.connect(connection).model("m"), on_psycopg2)
        connection.close()
        bare = await asyncpg.connect(**named)
        async with nullcontext() if mode == "autocommit" else bare.transaction():
            model = await (await knn_pg.aio.connect(bare)).model("m")
            await compare(f"asyncpg, {mode}", model, lambda query, bare=bare: bare.fetch(SEARCH.format("$1"), query))
        await bare.close()
    with Session(sa.create_engine("postgresql+psycopg2://", connect_args=options, poolclass=sa.NullPool)) as session:
        model = knn_pg.connect(session).model("m")
        await compare("psycopg2, in a Session", model, lambda query: session.execute(statement, {"query": query}).all())
    engine = create_async_engine("postgresql+asyncpg://", connect_args=named, poolclass=sa.NullPool)
    async with AsyncSession(engine) as session:
        model = await (await knn_pg.aio.connect(session)).model("m")
        await compare("asyncpg, in an AsyncSession", model, on_async_session)


def start(dsn, row, true, starts):
    """Whole processes, in a new environment that holds only the client."""
    environment = {name: each for name, each in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "bin", "python")

        def call(*command):
            return subprocess.run(command, check=True, cwd=folder, env=environment, capture_output=True).stdout

        def size():
            return sum(each.stat().st_size for each in Path(folder, "lib").rglob("*") if each.is_file()) / 1e6

        call(sys.executable, "-m", "venv", "--without-pip", folder)
        call(
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "--compile",
            Path(__file__).parents[1] / "client",
        )
        state("knn-pg-client, installed with psycopg", f"{size():.1f} MB", "under 25 MB", size() < 25)
        times = {OURS: [], BARE: []}
        for _ in range(starts):
            for code, spent in times.items():
                script = f"dsn, row = {dsn!r}, {row!r}\n{code}\nprint([each[1] for each in found])"
                seconds, printed = once(lambda script=script: call(python, "-c", script))
                check(np.array([json.loads(printed)]), true)
                spent.append(seconds)
    ours, theirs = map(statistics.median, times.values())
    report("start, import the client and search once", ours, "bare psycopg", theirs, 1 / 1.2)
