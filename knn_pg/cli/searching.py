"""The commands that search once: neighbors, similar and explain."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from knn_pg._recipe.recipe import Recipe, parts_of
from knn_pg.cli import answers, jobs, options, parsing
from knn_pg.cli.connecting import open_model
from knn_pg.cli.options import Among, Columns, Dsn, Exclude, Filter, Format, K, Many, Name, Offset, Radius, Row, scope
from knn_pg.cli.output import note, show, show_json, show_result
from knn_pg.errors import InvalidInput, PermissionDenied
from knn_pg.results import Neighbor
from knn_pg.results.display import Table
from knn_pg.results.files import distinct

if TYPE_CHECKING:
    from knn_pg import Model, Written


def neighbors(
    name: Name,
    row: Row = None,
    k: K = None,
    filter: Filter = None,
    among: Among = None,
    exclude: Exclude = None,
    columns: Columns = None,
    offset: Offset = 0,
    radius: Radius = None,
    at_most: options.AtMost = None,
    unlike: options.Unlike = None,
    into: options.Into = None,
    output: options.Output = None,
    table: Annotated[
        str | None, options.option("NAME", "With those two: for this table's rows, not the model's.")
    ] = None,
    key: Annotated[Many, options.option("NAMES", "The column of --table that labels its rows, or several.")] = None,
    replace: options.Replace = False,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Find the rows nearest to some values or, with --into or --output, to every row.

    \b
    Example: knn-pg neighbors homes beds=3 sqft=2000 city=Oslo -k 3
    Example: knn-pg neighbors homes -k 3 --into top3
    """
    for_one, for_all = row or columns or offset or at_most or unlike, into is not None or output or table or key
    if (for_one and for_all) or not (row or into is not None or output):
        raise InvalidInput(
            "Give a row; or else --into or --output, which take --table and --key but no --columns, --offset,"
            " --at-most or --unlike."
        )
    if not row:

        def job(model: "Model", **where: Any) -> "Written":
            within = scope(model.recipe, filter, among, exclude)
            return model.neighbors_table(k=k, radius=radius, table=table, key=parsing.key_names(key), **where, **within)

        return jobs.run(job, "1, 2", name, into, output, replace, format, dsn)
    with open_model(dsn, name) as model:
        recipe = model.recipe
        within = scope(recipe, filter, among, exclude) | options.variety(recipe, at_most, unlike)
        search = partial(model.neighbors, answers.row(model, row), k, offset=offset, radius=radius, **within)
        _show(_with_columns(search, columns, recipe), recipe, offset, format)


def similar(
    name: Name,
    key: Annotated[
        list[str], Argument(metavar="KEY", help="The key of a row, or of several. A composite key is 3,42.")
    ],
    k: K = None,
    filter: Filter = None,
    among: Among = None,
    exclude: Exclude = None,
    columns: Columns = None,
    offset: Offset = 0,
    radius: Radius = None,
    at_most: options.AtMost = None,
    unlike: options.Unlike = None,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Find the rows most like a row of the table.

    \b
    Example: knn-pg similar homes 42 --filter '{"price": {"lt": 500000}}'
    """
    with open_model(dsn, name) as model:
        recipe = model.recipe
        within = scope(recipe, filter, among, exclude) | options.variety(recipe, at_most, unlike)
        search = partial(model.similar, parsing.keys(key, recipe), k, offset=offset, radius=radius, **within)
        _show(_with_columns(search, columns, recipe), recipe, offset, format)


def explain(
    name: Name,
    row: Row = None,
    key: Annotated[Many, options.option("KEY", "In place of a row, the key of one in the table.")] = None,
    columns: Annotated[Many, options.option("NAMES", "More of the neighbours' columns to show.")] = None,
    k: K = None,
    filter: Filter = None,
    among: Among = None,
    exclude: Exclude = None,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Show why a row gets its prediction.

    \b
    Example: knn-pg explain homes 3,2000,Oslo
    Example: knn-pg explain homes --key 42 --columns city
    """
    with open_model(dsn, name) as model:
        recipe = model.recipe
        result = model.explain(
            answers.row(model, row) if row else None,
            k,
            key=parsing.keys(key, recipe) if key else None,
            columns="*" if columns == ["*"] else parsing.items(columns),
            **scope(recipe, filter, among, exclude),
        )
    show_result(result, format, [each.to_dict() for each in result.neighbors])


def _with_columns(search: Callable[..., list[Neighbor]], columns: Many, recipe: Recipe) -> list[Neighbor]:
    if columns not in (None, ["*"]):
        return search(columns=parsing.items(columns))
    try:
        return search(columns="*")
    except PermissionDenied:
        found = search(columns=[column.name for column in recipe.columns])
        note("This role may not read every column, so these are the model's. --columns names others.")
        return found


def _show(found: list[Neighbor], recipe: Recipe, offset: int, format: str) -> None:
    if not found:
        note("No row was found.")
    if format == "json":
        return show_json([{"rank": rank, **each.to_dict()} for rank, each in enumerate(found, offset + 1)])
    key, targets = [part.name for part in parts_of(recipe.key)], [target.name for target in recipe.targets]
    own = list(found[0].row or ()) if found else []
    if format == "table":
        own = [name for name in own if name not in (*key, *targets)]
    else:  # A script finds the names that SQL has, whatever the model.
        key, targets = ["key"], ["target"] * bool(targets)
    rows = []
    for rank, each in enumerate(found, offset + 1):
        values = each.target if len(targets) > 1 else [each.target] * len(targets)
        parts = each.key if len(key) > 1 else [each.key]
        rows.append([rank, *parts, each.distance, *values, *map((each.row or {}).get, own)])
    show(Table(distinct(["rank", *key, "distance", *targets, *own]), rows), format, keep=range(len(key) + 2))
