"""The arguments and options that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from knn_pg._recipe.recipe import Recipe
from knn_pg.cli import parsing


def option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def choice(choices: Iterable[str], help: str, *names: str) -> Any:
    """Completes the choices, and leaves checking them to the method."""
    words = list(choices)
    return Option(*names, metavar="NAME", help=f"{help}: {', '.join(words)}.", autocompletion=lambda: words)


def flag(name: str, help: str) -> Any:
    return Option(name, help=help)


Many = list[str] | None  # Comma-separated, or repeated.
Style = Literal["table", "csv", "json"]

Dsn = Annotated[str | None, option("DSN", "The server. By default $KNN_PG_DSN, or else the embedded one.", "--dsn")]
Format = Annotated[Style, Option(help="How to print.")]
Name = Annotated[str, Argument(metavar="MODEL", help="The model's name.")]
ROW_HELP = """beds=3 city=Oslo, or 3,Oslo in feature order, or either as JSON."""
Row = Annotated[Many, Argument(metavar="ROW", help=ROW_HELP)]

K = Annotated[int | None, option("N", "How many neighbours. By default the model's.", "--k", "-k")]
Filter = Annotated[Many, option("JSON", """Only such rows: '{"price": {"lt": 500000}}', or city=Oslo.""")]
Among = Annotated[Many, option("KEYS", "Only these rows.")]
Exclude = Annotated[Many, option("KEYS", "Never these rows.")]
AtMost = Annotated[Many, option("NAME=N", "At most this many rows for each value of a column: brand=2.")]
Unlike = Annotated[Many, option("KEYS", "No row that is nearer to one of these than to the query.")]
Columns = Annotated[Many, option("NAMES", "The neighbours' columns to show. By default all.")]
Offset = Annotated[int, option("N", "Skip this many of the nearest.")]
Radius = Annotated[float | None, option("DISTANCE", "Only rows within this distance; without --k, all of them.")]

Into = Annotated[str | None, option("NAME", "Write this table.")]
Output = Annotated[Path | None, option("FILE", "Write a .csv, .xlsx, .json or .parquet file.", "--output", "-o")]
Replace = Annotated[bool, flag("--replace", "Overwrite --output or --into.")]

Cv = Annotated[str, Option(metavar="N", help="The number of folds, or loo to leave one out.")]
Groups = Annotated[Many, option("NAMES", "Rows that are equal in these columns stay on one side of each fold.")]
Seed = Annotated[int, Option(metavar="N", help="Decides which rows are in which fold.")]

Separator = Annotated[str | None, option("CHAR", "What is between the file's fields: one character, tab or space.")]
DecimalMark = Annotated[str | None, option("MARK", "The file's decimal mark: a point or a comma.")]
DateOrder = Annotated[str | None, choice(("dmy", "mdy", "ymd"), "How the file writes dates")]
Encoding = Annotated[str | None, option("NAME", "The file's encoding, such as cp1250.")]
Types = Annotated[
    Many,
    option(
        "NAME=TYPE", "Read as text, integer, number, decimal, boolean, date, time, timestamp, interval, vector or tags."
    ),
]
NaValues = Annotated[Many, option("TEXTS", "The fields that mean missing, in place of NA and the like.")]
Header = Annotated[int | None, option("LINE", "The line of the column names; 0 if there is none.")]
Footer = Annotated[int | None, option("N", "Leave out this many rows at the end.")]
Names = Annotated[Many, option("NAMES", "The columns' names, for a file that has no header.", "--names")]
Sheet = Annotated[str | None, option("NAME", "The workbook's sheet. By default the first that holds a table.")]


def scope(recipe: Recipe, filter: Many, among: Many, exclude: Many) -> dict[str, Any]:
    return {
        "filter": parsing.mapping(filter, empty=None),
        "among": parsing.key_list(among, recipe),
        "exclude": parsing.key_list(exclude, recipe),
    }


def variety(recipe: Recipe, at_most: Many, unlike: Many) -> dict[str, Any]:
    caps = {name: parsing.number_or_word(each) for name, each in (parsing.mapping(at_most) or {}).items()}
    return {"at_most": caps or None, "unlike": parsing.key_list(unlike, recipe)}


def reading(types: Many, na_values: Many, names: Many, **plain: Any) -> dict[str, Any]:
    return {
        "types": parsing.mapping(types),
        "na_values": parsing.items(na_values),
        "names": parsing.items(names),
        **plain,
    }
