"""The predict command: for one row, a file or a table."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from knn_pg.cli import answers, files, jobs, options, parsing
from knn_pg.cli.connecting import open_model
from knn_pg.cli.options import option
from knn_pg.cli.output import counted, note, show, show_json
from knn_pg.errors import InvalidInput
from knn_pg.results.files import TABLE_ENDINGS, as_rows, check_destination, write_table

if TYPE_CHECKING:
    from knn_pg import Model


def predict(
    name: options.Name,
    row: Annotated[
        options.Many,
        Argument(metavar="ROW|FILE", help=f"{options.ROW_HELP} Or a CSV, .xlsx, JSON or Parquet file; - is stdin."),
    ] = None,
    output: options.Output = None,
    table: Annotated[str | None, option("NAME", "Predict for every row of this table or view.")] = None,
    into: Annotated[str | None, option("NAME", "The table for the predictions of --table.")] = None,
    key: Annotated[
        options.Many, option("NAMES", "The column of --table that labels its predictions, or several.")
    ] = None,
    replace: options.Replace = False,
    coverage: Annotated[float | None, option("SHARE", "Add a range that holds the true value this often.")] = None,
    probability_of: Annotated[str | None, option("LABEL", "Give this label's probability, not the winner's.")] = None,
    k: options.K = None,
    filter: options.Filter = None,
    among: options.Among = None,
    exclude: options.Exclude = None,
    separator: options.Separator = None,
    decimal: options.DecimalMark = None,
    date_order: options.DateOrder = None,
    encoding: options.Encoding = None,
    types: options.Types = None,
    na_values: options.NaValues = None,
    header: options.Header = None,
    footer: options.Footer = None,
    names: options.Names = None,
    sheet: options.Sheet = None,
    format: options.Format = "table",
    dsn: options.Dsn = None,
) -> None:
    """Predict the target for a row, a file or a table.

    \b
    Example: knn-pg predict homes beds=3 sqft=2000 city=Oslo --coverage 0.9
    Example: knn-pg predict homes listings.csv --output prices.csv
    Example: knn-pg predict homes --table houses --into house_prices
    """

    def build_search_options(model: "Model") -> dict[str, Any]:
        return {"k": k, "probability_of": probability_of, **options.scope(model.recipe, filter, among, exclude)}

    if table and not row and coverage is None:

        def run_job(model: "Model", **destination: Any) -> Any:
            return model.predict_table(table, key=parsing.key_names(key), **destination, **build_search_options(model))

        if output or not into:
            return jobs.run(run_job, "1", name, into, output, replace, format, dsn)
        with open_model(dsn, name) as model:
            done = run_job(model, into=into, replace=replace)
        _report(done.rows, done.skipped, done.table)
        return show_json(done) if format == "json" else None
    if not row or table or into or key:
        raise InvalidInput(
            "Give a row or a file, which take --coverage; or else --table, which takes --into and --key."
        )
    if output:
        check_destination(output, TABLE_ENDINGS, replace)
    layout = {"separator": separator, "encoding": encoding, "header": header, "footer": footer, "sheet": sheet}
    reading = options.reading(types, na_values, names, decimal=decimal, date_order=date_order, **layout)
    with open_model(dsn, name) as model:
        search = build_search_options(model)
        if len(row) == 1 and files.is_file(row[0]):
            found = model.predict_file(
                files.source(row[0]), output, replace=replace, coverage=coverage, **search, **reading
            )
        else:
            found = answers.for_row(model, answers.row(model, row, **reading), coverage=coverage, **search)
            if output:
                write_table(found, output, replace)
        added = answers.added(model, found, coverage)
    if not output:
        show(as_rows(found), format, keep=added)
    _report(len(found), found.column(added[0]).null_count, output)


def _report(rows: int, skipped: int, destination: object) -> None:
    if destination:
        note(f"Wrote {counted(rows, 'row')} to {destination}.")
    if skipped:
        note(f"No prediction for {skipped:,} of {counted(rows, 'row')}, for lack of a value or of any neighbour.")
