"""Printing: data on stdout, all else on stderr. A value is never interpreted."""

import json
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from knn_pg.results.display import Result, Table, jsonable, render, shown_as
from knn_pg.results.files import csv_lines, json_lines

_COLUMN_WIDTHS = (60, 40, 28, 20)
_GAP = 2


def note(message: str) -> None:
    print(shown_as(message), file=sys.stderr)


def say(*lines: str) -> None:
    say_all(lines)


def say_all(lines: Iterable[str]) -> None:
    """Flushes, so that a closed pipe shows while Typer can still end quietly."""
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show(table: Table, format: str, keep: Collection[int] = (0,)) -> None:
    """The columns at the places in `keep` are shown whole in any terminal."""
    if format == "json":
        say_all(json_lines(table))
    elif format == "csv":
        say_all(map(shown_as, csv_lines(table)) if sys.stdout.isatty() else csv_lines(table))
    else:
        shown = _fitted(table, keep) if sys.stdout.isatty() else table
        say(render(*shown))
        if hidden := len(table.columns) - len(shown.columns):
            note(f"No room for {counted(hidden, 'more column')}. --format json shows all.")


def show_result(result: Result, format: str, records: Sequence[Mapping[str, Any]]) -> None:
    """CSV holds one table, so `records` stand in for the result there."""
    if format == "json":
        show_json(result)
    elif format == "csv":
        show(tabulated(records), format)
    else:
        for place, part in enumerate(result.parts()):
            say(*[""] * bool(place))
            show(part, format) if isinstance(part, Table) else say(shown_as(part))


def show_json(value: Any) -> None:
    say(json.dumps(jsonable(value), indent=2))


def tabulated(records: Sequence[Mapping[str, Any]]) -> Table:
    return Table(list(records[0]) if records else [], [list(each.values()) for each in records])


def _fitted(table: Table, keep: Collection[int]) -> Table:
    """Shortens long text, and then leaves out columns from the right."""
    from rich.cells import cell_len

    room = shutil.get_terminal_size().columns
    places = range(len(table.columns))
    columns = [[row[j] for row in table.rows] for j in places]
    for most in (room, *_COLUMN_WIDTHS):
        columns = [each if j in keep else [_shortened(v, most) for v in each] for j, each in enumerate(columns)]
        widths = {j: max(cell_len(shown_as(each)) for each in (table.columns[j], *columns[j])) + _GAP for j in places}
        if sum(widths.values()) - _GAP <= room:
            break
    for j in reversed(places):
        if j not in keep and sum(widths.values()) - _GAP > room:
            del widths[j]
    rows = list(zip(*(columns[j] for j in widths), strict=True))
    return Table([table.columns[j] for j in widths], rows, table.title)


def _shortened(value: Any, most: int) -> Any:
    from rich.cells import cell_len, set_cell_size

    if isinstance(value, str | list | dict) and cell_len(text := shown_as(value)) > most:
        return set_cell_size(text, most - 1) + "…"
    return value
