"""The demo. Each table that it prints is the result of the SQL or the call printed above it."""

from inspect import cleandoc
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

from knn_pg.cli.connecting import connect
from knn_pg.cli.options import Dsn, flag
from knn_pg.cli.output import note, say
from knn_pg.errors import AlreadyExists
from knn_pg.results.display import render

if TYPE_CHECKING:
    from psycopg import Connection

    from knn_pg import Database, Scaling

_MARK = "Made by knn-pg demo, which replaces its tables"
_TABLES = ("knn_demo.films", "knn_demo.iris", "knn_demo.iris_test", "knn_demo.houses")
_MODELS = ("knn_demo.films", "knn_demo.iris", "knn_demo.houses", "knn_demo.houses_unscaled", "knn_demo.values")
_HOUSE = """'{"beds": 3, "sqft": 2000, "age": 10}'"""


def demo(
    remove: Annotated[bool, flag("--remove", "Remove the demo's models, tables and schema.")] = False, dsn: Dsn = None
) -> None:
    """See it work on films, flowers and houses.

    Its tables and models are all named knn_demo.*, and stay for you to try.

    \b
    Example: knn-pg demo
    """
    import psycopg

    with connect(dsn) as db, psycopg.connect(db.dsn or "", autocommit=True) as sql:
        _claim_names(db, sql)
        if remove:
            return _remove(db, sql)
        for chapter in (_films, _iris, _houses, _valuation):
            chapter(db, sql)
    note("Paste any of that SQL into `knn-pg psql`, or try `knn-pg similar knn_demo.films 1`.")
    note("`knn-pg demo --remove` clears the demo away.")


def _claim_names(db: "Database", sql: "Connection[Any]") -> None:
    """Only what an earlier demo made is ever replaced."""
    for name in set(_MODELS) & set(db.models()):
        if not db.model(name).recipe.table.replace('"', "").startswith("knn_demo."):
            raise AlreadyExists(f"Model {name} is not the demo's. Run the demo in another database.")
    found = sql.execute("SELECT obj_description(oid, 'pg_namespace') FROM pg_namespace WHERE nspname = 'knn_demo'")
    if (schema := found.fetchone()) is None:
        sql.execute(f"CREATE SCHEMA knn_demo; COMMENT ON SCHEMA knn_demo IS '{_MARK}'")
    elif schema != (_MARK,):
        raise AlreadyExists("Schema knn_demo is not the demo's. Run the demo in another database.")


def _remove(db: "Database", sql: "Connection[Any]") -> None:
    for name in set(_MODELS) & set(db.models()):
        db.model(name).drop()
    sql.execute(f"DROP TABLE IF EXISTS {', '.join(_TABLES)}")
    if sql.execute("SELECT FROM pg_depend WHERE refobjid = 'knn_demo'::regnamespace").rowcount:
        note("Schema knn_demo stays, because it holds something of yours.")
    else:
        sql.execute("DROP SCHEMA knn_demo")
    note("The demo is removed.")


def _films(db: "Database", sql: "Connection[Any]") -> None:
    from knn_pg.cli.demo_data import GENRES, films

    db.load(films(), "knn_demo.films", replace=True)
    db.create_model("knn_demo.films", "knn_demo.films", GENRES, scaling="none", replace=True)
    _heading("1. Similar rows: ten films")
    _ask(
        sql,
        "Each has a score for four genres. Which are nearest to film 1, The Matrix?",
        """
        SELECT f.title, round(n.distance::numeric, 2) AS distance
        FROM knn.similar('knn_demo.films', '1', k => 5) n
        JOIN knn_demo.films f ON f.id = n.key::bigint ORDER BY n.rank;
        """,
    )


def _iris(db: "Database", sql: "Connection[Any]") -> None:
    from knn_pg.cli.demo_data import MEASURES, iris

    train, test = iris()
    db.load(train, "knn_demo.iris", replace=True)
    db.load(test, "knn_demo.iris_test", replace=True)
    db.create_model("knn_demo.iris", "knn_demo.iris", MEASURES, "species", k=5, replace=True)
    _heading("2. Predicting a class: Fisher's irises")
    _ask(
        sql,
        f"The model has {len(train)} flowers, and the 5 nearest vote. What species is this one?",
        "SELECT * FROM knn.probabilities('knn_demo.iris', '[6.1, 2.8, 4.9, 1.6]');",
    )
    [(right, flowers)] = _ask(
        sql,
        "How many of the flowers that it has not seen does it get right?",
        """
        SELECT count(*) FILTER (WHERE species = guess) AS correct, count(*) AS flowers
        FROM knn_demo.iris_test t, knn.classify('knn_demo.iris', to_jsonb(t)) guess;
        """,
    )
    say(f"{right} of {flowers} right.", "")


def _houses(db: "Database", sql: "Connection[Any]") -> None:
    from knn_pg.cli.demo_data import houses

    db.load(houses(), "knn_demo.houses", replace=True)
    _heading("3. Predicting a number: house prices (made-up data)")
    errors = []
    variants: tuple[tuple[str, Scaling, str], ...] = (
        ("knn_demo.houses_unscaled", "none", "Which houses are like this one? Unscaled, size drowns the rest:"),
        ("knn_demo.houses", "standard", "With standard scaling, the default, all three count:"),
    )
    for name, scaling, question in variants:
        model = db.create_model(
            name, "knn_demo.houses", ["beds", "sqft", "age"], "price", scaling=scaling, replace=True
        )
        errors.append(model.evaluate().mae)
        nearest = f"""
            SELECT h.beds, h.sqft, h.age, h.price
            FROM knn.neighbors('{name}',
                               {_HOUSE}) n
            JOIN knn_demo.houses h ON h.id = n.key::bigint ORDER BY n.rank;
        """
        _ask(sql, question, nearest)
    price = f"SELECT knn.regress('knn_demo.houses',\n                   {_HOUSE}) AS price;"
    _ask(sql, "The prediction is the mean of those prices:", f"\n{price}")
    say(f"Cross-validated, it is off by {errors[1]:,.0f} on average; unscaled, by {errors[0]:,.0f}.", "")


def _valuation(db: "Database", sql: "Connection[Any]") -> None:
    _heading("4. One call from a table to an explained valuation")
    model = db.create_model("knn_demo.values", "knn_demo.houses", "*", "price", auto=True, replace=True)
    call = """db.create_model("knn_demo.values", "knn_demo.houses", "*", "price", auto=True).explain(key=42)"""
    say(indent(call, "    "), "", model.status().choices(), "", indent(repr(model.explain(key=42)), "  "), "")
    say(f"Cross-validated, it is off by {model.evaluate(3).mae:,.0f} on average.", "")


def _heading(title: str) -> None:
    say(title, "=" * len(title), "")


def _ask(sql: "Connection[Any]", question: str, query: str) -> list[Any]:
    query = cleandoc(query).rstrip()
    cursor = sql.execute(query)
    names, rows = [column.name for column in cursor.description or ()], cursor.fetchall()
    say(question, "", indent(query, "    "), "", indent(render(names, rows), "  "), "")
    return rows
