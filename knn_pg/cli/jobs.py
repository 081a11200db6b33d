"""The commands that go through a whole table: duplicates, outliers, impute, and neighbors without a row."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import knn_pg
from knn_pg.cli.connecting import connect
from knn_pg.cli.options import Among, Dsn, Exclude, Filter, Format, Into, K, Name, Output, Replace, option, scope
from knn_pg.cli.output import counted, note, show
from knn_pg.errors import InvalidInput
from knn_pg.results.display import Table
from knn_pg.results.files import TABLE_ENDINGS, check_destination, write_table

if TYPE_CHECKING:
    import pyarrow as pa
    from psycopg import Connection

    from knn_pg import Model

_SHOWN = 10


def duplicates(
    name: Name,
    radius: Annotated[float, option("DISTANCE", "Rows this near are duplicates. By default only equal ones.")] = 0,
    into: Into = None,
    output: Output = None,
    replace: Replace = False,
    filter: Filter = None,
    among: Among = None,
    exclude: Exclude = None,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Find groups of rows that are the same, or nearly.

    \b
    Example: knn-pg duplicates homes --radius 0.01 --into twins
    """

    def job(model: "Model", **where: Any) -> Any:
        return model.duplicates_table(radius=radius, **where, **scope(model.recipe, filter, among, exclude))

    run(job, "2, 1", name, into, output, replace, format, dsn)


def outliers(
    name: Name,
    k: Annotated[int, option("N", "How many neighbours to compare each row with (20).", "--k", "-k")] = 20,
    method: Annotated[
        str, option("NAME", "lof, the local outlier factor, or distance, the mean distance to the neighbors.")
    ] = "lof",
    into: Into = None,
    output: Output = None,
    replace: Replace = False,
    filter: Filter = None,
    among: Among = None,
    exclude: Exclude = None,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Score how unusual each row is. Higher is rarer.

    \b
    Example: knn-pg outliers homes --output odd.csv
    """

    def job(model: "Model", **where: Any) -> Any:
        options = {"method": method, **where, **scope(model.recipe, filter, among, exclude)}
        return model.outliers_table(k=k, **options)

    run(job, "2 DESC NULLS LAST, 1", name, into, output, replace, format, dsn)


def impute(
    name: Name,
    k: K = None,
    into: Into = None,
    output: Output = None,
    replace: Replace = False,
    filter: Filter = None,
    among: Among = None,
    exclude: Exclude = None,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Copy the features, with each gap filled from neighbours.

    \b
    Example: knn-pg impute homes --into filled
    """

    def job(model: "Model", **where: Any) -> Any:
        return model.impute_table(k=k, **where, **scope(model.recipe, filter, among, exclude))

    run(job, "1", name, into, output, replace, format, dsn)


def run(
    job: Callable[..., Any],
    order: str,
    name: str,
    into: str | None,
    output: Path | None,
    replace: bool,
    format: str,
    dsn: str | None,
) -> None:
    """Run `job` and print its first rows. `order` is an ORDER BY list of column numbers."""
    import psycopg

    if output:
        check_destination(output, TABLE_ENDINGS, replace)
    if into == "":
        raise InvalidInput("--into is empty. Name a table, or leave the option out.")
    with connect(dsn) as db, psycopg.connect(db.dsn or "", autocommit=True, client_encoding="UTF8") as sql:
        model = knn_pg.connect(sql).model(name)
        sql.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        # The file must be complete before the table is committed. Otherwise the job runs its own transaction, in
        # which it can wait for a concurrent replacement.
        with sql.transaction() if into and output else nullcontext():
            if into:
                written = job(model, into=into, replace=replace)
                table, row_count, skipped_count = written.table, written.rows, written.skipped
                rows = _fetch_rows(sql, table, order, None if output else _SHOWN)
            else:
                result = job(model)
                table, row_count, skipped_count = None, len(result), int(result.schema.metadata[b"skipped"])
                rows = _sort_rows(result, order, None if output else _SHOWN)
            if output:
                _write_file(rows, output, replace)
    show(Table(rows.columns, rows.rows[:_SHOWN]), format)
    if destinations := " and ".join(str(each) for each in (table, output) if each):
        note(f"Wrote {counted(row_count, 'row')} to {destinations}.")
    else:
        note(f"{counted(row_count, 'row')} in all." + " --into or --output keeps them." * bool(row_count))
    if skipped_count:
        note(f"No answer for {counted(skipped_count, 'row')}, for lack of a value or of any neighbour.")


def _fetch_rows(sql: "Connection[Any]", table: str, order: str, limit: int | None) -> Table:
    cursor = sql.execute(f"SELECT * FROM {table} ORDER BY {order} LIMIT {limit or 'ALL'}".encode())
    columns = map(_plain, zip(*cursor, strict=True))
    return Table([column.name for column in cursor.description or ()], list(zip(*columns, strict=True)))


def _sort_rows(result: "pa.Table", order: str, limit: int | None) -> Table:
    from knn_pg._jobs.destination import sort_table

    terms = [term.split() for term in order.split(",")]
    sort_keys = [(int(term[0]) - 1, "descending" if "DESC" in term else "ascending") for term in terms]
    columns = (_plain(column.to_pylist()) for column in sort_table(result, sort_keys).slice(0, limit).columns)
    return Table(result.column_names, list(zip(*columns, strict=True)))


def _write_file(rows: Table, output: Path, replace: bool) -> None:
    import pyarrow as pa

    columns = [pa.array(each) for each in zip(*rows.rows, strict=True)] or [[]] * len(rows.columns)
    write_table(pa.table(columns, rows.columns), output, replace)


def _plain(column: Sequence[Any]) -> list[Any]:
    """Decimals as numbers, if none loses a digit. Other types that files lack, as text."""
    given = [each for each in column if each is not None]
    if all(isinstance(each, int | float | str | list) for each in given):
        return list(column)
    decimals = all(isinstance(each, Decimal) and each.is_finite() for each in given)
    exact = (
        kind for kind in (int, float) if decimals and all(Decimal(str(kind(x))) == x and abs(x) < 2**63 for x in given)
    )
    kind: Any = next(exact, str)
    return [None if each is None else kind(each) for each in column]
