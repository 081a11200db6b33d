"""The commands that make a table and a model: load and create."""

from typing import Annotated, Any

from typer import Argument

from knn_pg._recipe.metrics import METRICS
from knn_pg._recipe.recipe import MISSING, TASKS
from knn_pg._recipe.scalings import SCALINGS
from knn_pg._recipe.weightings import WEIGHTS
from knn_pg.cli import files, options, parsing
from knn_pg.cli.connecting import connect
from knn_pg.cli.options import Dsn, Format, Many, Name, choice, flag, option
from knn_pg.cli.output import counted, note, show, show_json
from knn_pg.results.display import Table


def load(
    source: Annotated[str, Argument(metavar="FILE", help="A CSV, TSV, .xlsx, JSON or Parquet file; - is stdin.")],
    table: Annotated[str | None, option("NAME", "The table to fill. By default the file's name.")] = None,
    key: Annotated[
        Many, option("NAMES", "The column or columns that identify a row. By default id, or a new one.")
    ] = None,
    replace: Annotated[bool, flag("--replace", "Replace the table if it exists.")] = False,
    append: Annotated[bool, flag("--append", "Add to the table if it exists.")] = False,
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
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Put a file into a table.

    \b
    Example: knn-pg load houses.csv --table houses
    """
    layout = {"separator": separator, "encoding": encoding, "header": header, "footer": footer, "sheet": sheet}
    reading = options.reading(types, na_values, names, decimal=decimal, date_order=date_order, **layout)
    with connect(dsn) as db:
        loaded = db.load(
            files.source(source), table, key=parsing.key_names(key), replace=replace, append=append, **reading
        )
    named = ",".join(loaded.key) if isinstance(loaded.key, list) else loaded.key
    note(f"Loaded {counted(loaded.rows, 'row')} into {loaded.table}{f', with key {named}' * bool(named)}.")
    show_json(loaded) if format == "json" else show(Table(("column", "type"), list(loaded.columns.items())), format)


def create(
    name: Name,
    table: Annotated[str, option("NAME", "The table or view whose rows are the neighbours.")],
    features: Annotated[Many, option("NAMES", "The columns that make rows alike, or '*' for all usable ones.")] = None,
    target: Annotated[Many, option("NAMES", "The column to predict, or several.")] = None,
    key: Annotated[Many, option("NAMES", "A unique column, or several. By default the primary key.")] = None,
    task: Annotated[str | None, choice(TASKS, "Needed for an integer target")] = None,
    auto: Annotated[
        bool, flag("--auto", "Cross-validate the scaling, metric, k, weights and adjust not given.")
    ] = False,
    scoring: Annotated[str | None, option("NAME", "The score that --auto and --k auto go by.")] = None,
    groups: options.Groups = None,
    shared_fit: Annotated[
        bool | None, flag("--shared-fit/--no-shared-fit", "Under row-level security, allow a fit that reveals rows.")
    ] = None,
    k: Annotated[str | None, option("N", "How many neighbours (5), or auto to cross-validate.", "--k", "-k")] = None,
    metric: Annotated[str | None, choice(METRICS, "The distance. By default the first of")] = None,
    p: Annotated[float | None, option("POWER", "For minkowski.", "--p", "-p")] = None,
    weights: Annotated[str | None, choice(WEIGHTS, "How neighbours vote. By default the first of")] = None,
    adjust: Annotated[bool | None, flag("--adjust/--no-adjust", "Correct each neighbour for how it differs.")] = None,
    class_weight: Annotated[Many, option("LABEL=N", "How much each class's votes count, or balanced.")] = None,
    scaling: Annotated[Many, choice(SCALINGS, "For all numbers, or as FEATURE=NAME. By default the first of")] = None,
    feature_weights: Annotated[Many, option("NAME=N", "How much each feature counts, or auto to learn it.")] = None,
    categorical: Annotated[Many, option("NAMES", "Integer features that are ids, not amounts.")] = None,
    ignore: Annotated[Many, option("NAMES", "Columns to leave out of the features.")] = None,
    same: Annotated[Many, option("NAMES", "Columns in which a neighbour must equal the query.")] = None,
    before: Annotated[str | None, option("NAME", "A date, in which a neighbour must come before the query.")] = None,
    location: Annotated[
        Many, option("LAT,LON", "Two columns that are one more feature. Alone, distances are km.")
    ] = None,
    index: Annotated[
        bool | None, flag("--index/--no-index", "Without one, there are no triggers, and searches scan.")
    ] = None,
    where: Annotated[Many, option("JSON", """Only such rows are in the model: '{"deleted_at": null}'.""")] = None,
    missing: Annotated[str | None, choice(MISSING, "What to do with rows that lack a value")] = None,
    search_recall: Annotated[float | None, option("SHARE", "Search approximately, at this recall.")] = None,
    replace: Annotated[bool, flag("--replace", "Replace the model if it exists.")] = False,
    exist_ok: Annotated[bool, flag("--exist-ok", "Do nothing if a model of this very recipe exists.")] = False,
    dsn: Dsn = None,
) -> None:
    """Create a model over a table.

    \b
    Example: knn-pg create homes --table houses --features beds,sqft,city --target price --k 5
    Example: knn-pg create values --table houses --features '*' --target price --auto
    Example: knn-pg create sizes --table houses --features sqft --scaling '{"sqft": {"centre": 1500, "scale": 600}}'
    """
    choices: dict[str, Any] = {"task": task, "metric": metric, "weights": weights, "missing": missing}
    with connect(dsn) as db:
        model = db.create_model(
            name,
            table,
            parsing.items(features) or [],
            parsing.items(target),
            key=parsing.key_names(key),
            k=None if k is None else parsing.number_or_word(k),
            p=p,
            adjust=adjust,
            auto=auto,
            scoring=scoring,
            groups=parsing.items(groups),
            shared_fit=shared_fit,
            before=before,
            location=parsing.items(location),
            index=index,
            ignore=parsing.items(ignore),
            class_weight=parsing.word_or_weights(class_weight),
            scaling=parsing.word_or_mapping(scaling) or None,
            feature_weights=parsing.word_or_weights(feature_weights),
            categorical=parsing.items(categorical),
            same=parsing.items(same),
            where=parsing.mapping(where, empty=None),
            search_recall=search_recall,
            replace=replace,
            exist_ok=exist_ok,
            **choices,
        )
        made = model.status()
    said = f"Model {name} is" if exist_ok else f"Created model {name}"
    note(f"{said} on {made.table}: {made.task or 'search only'}, k={made.k}.")
    if made.chosen:
        note(made.choices())
    if made.skipped:
        note(f"It skips {counted(made.skipped, 'row')} for lack of a value.")
