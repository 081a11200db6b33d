"""Where the table is among a file's records, and what its columns are called."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, pairwise, zip_longest
from typing import NamedTuple

from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import MISSING, MISSING_UNLESS_TEXT, Options, shown
from knn_pg._inputs.records import Record
from knn_pg.errors import InvalidInput, Option

NO_DATA = "There is no data. Give a file or frame with column names and at least one row."
SAMPLE = 200

_NUMBER = re.compile(r"[-+$€£]?\d*[.,]?\d[\d.,]*([eE][-+]?\d+)?%?")
_YEAR = r"(1[89]|2[01])\d\d"
_NO_VALUE = {"", *MISSING, *MISSING_UNLESS_TEXT}


class HeaderInDoubt(InvalidInput, UserWarning):
    """A warning whose options each interface can spell."""


class Layout(NamedTuple):
    line: int  # Of the first record.
    has_header: bool  # Whether that is a header.
    names: list[str]  # Empty where a column has none.


def find_layout(rows: Iterator[Record], options: Options, known: Collection[str]) -> Layout:
    """`known` are names that the header is expected to have."""
    sample = list(islice(rows, SAMPLE))
    if not sample:
        raise InvalidInput(NO_DATA)
    top, *below = sample if options.header else sample[_titles(sample) :]
    cells = [field.strip() for field in top.fields]
    names = cells if options.names is None else check_names(options.names, top.extent, len(cells))
    if options.header is not None:
        return Layout(top.line, options.header > 0, names if options.header or options.names else [""] * len(cells))
    found = [cell for cell in cells if cell and match_name(cell, options.names or known)]
    if found and len(found) >= (len(options.names) if options.names else min(len(known), len(cells)) / 2):
        return Layout(top.line, True, names)
    columns = zip_longest(cells, *(record.fields for record in below), fillvalue="")
    body = [[each for field in column[1:] if (each := field.strip()) not in _NO_VALUE] for column in columns]
    hints = Option("header", top.line), Option("header", 0), Option("names")
    if options.names is None:
        # Columns that are matched by name need some.
        otherwise = "give {2}." if known else "pass {1} or give {2}."
        remedy = "If it has the columns' names, pass {0}. If the file has no header, " + otherwise
        _check_header(cells, body, top.line, remedy, *hints)
    elif found or "name" in map(_role, cells, body, strict=False):
        raise InvalidInput(
            f"Line {top.line} looks like a header, but names were given.",
            "To replace it pass {}; if it is a row, pass {}.",
            *hints,
        )
    return Layout(top.line, options.names is None, names)


def check_names(names: Collection[str], least: int, most: int) -> list[str]:
    if not least <= len(names) <= most:
        raise InvalidInput(f"There are {most} columns, but {len(names)} names.", "Give all in {}.", Option("names"))
    return [*names, *[""] * (most - len(names))]


def _titles(sample: list[Record]) -> int:
    """How many records are a lone field, a comment, or a short note above an empty line."""
    usual = Counter(len(record.fields) for record in reversed(sample)).most_common(1)[0][0]
    width = max(record.extent for record in sample if len(record.fields) == usual)
    start = 0
    for index, (record, below) in enumerate(pairwise(sample)):
        comment = record.fields[0].startswith("#") and len(record.fields) != usual
        if record.extent >= width and not comment:
            break
        lone = record.extent == 1 and start == index
        set_apart = below.line > record.line + 1 and below.extent >= width
        if comment or lone or set_apart:
            start = index + 1
    return start


def _shape(text: str) -> str:
    """What numbers, dates, codes and addresses have in common with their kind. Words have none."""
    if _NUMBER.fullmatch(text):
        return "9%" if text.endswith("%") else "9"
    if text.lower() in ("true", "false", "yes", "no"):
        return "yes"
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", text)) if re.search(r"\d|@|://", text) else ""


def _mostly(pattern: str, values: Iterable[str]) -> bool:
    return sum(1 if re.fullmatch(pattern, value) else -1 for value in values) > 0


def _role(cell: str, values: list[str]) -> str | None:
    """What the values below a cell suggest that it is: one more "value", their "name", or less surely a "heading"."""
    shapes = list(map(_shape, values))
    shape = "9" if cell and cell in _NO_VALUE else _shape(cell)  # A gap has the shape of the numbers around it.
    if cell in values or (shape and _mostly(re.escape(shape), shapes)):
        return "value"
    if not cell or shape.startswith(("9", "yes")):
        return None
    if _mostly("9[^a]*|yes", shapes):
        return "name"
    return "heading" if len(values) >= 10 * len(set(values)) > 0 or (not shape and shapes and all(shapes)) else None


def _check_header(cells: list[str], body: list[list[str]], line: int, remedy: str, *hints: Option) -> None:
    """Refuse a first record that is more like a row, and warn of one that nothing shows to be a header."""
    roles = list(map(_role, cells, body, strict=False))
    named, labelled = roles.count("name"), roles.count("heading")
    numbers = {j: cell for j, cell in enumerate(cells) if _NUMBER.fullmatch(cell)}
    numbers = {j: cell for j, cell in numbers.items() if "%" not in cell or not body[j] or "%" in "".join(body[j])}
    # A series of years may name columns, and pandas counts an array's from 0. Above values of their own kind, it must
    # be too long to be chance.
    series = list(numbers.values())
    years, counting = all(re.fullmatch(_YEAR, cell) for cell in series), series == list(map(str, range(len(series))))
    sure = not cells[0] or (len(set(series)) > 4 and (counting or sorted(series) == series))
    if years:
        unlike = not any(_mostly(rf"{_YEAR}(\.\d+)?", body[j]) for j in numbers)
    else:  # pandas writes a whole fraction as 1.0, and a word beside the count must name something.
        whole = any(value.lstrip("-").isdigit() for j in numbers for value in body[j])
        unlike = not whole and (labelled > 0 or len(series) == len(cells))
    is_series = (years or counting) and (named or sure or (len(series) > 1 and unlike))
    like_row = sum("." in cell for cell in series) >= named or 2 * len(series) >= len(list(filter(None, cells)))
    alike = [cell for cell, role in zip(cells, roles, strict=False) if role == "value" and cell not in series]
    if series and like_row and not is_series:
        raise InvalidInput(f"The header on line {line} holds numbers, so it may be a row.", remedy, *hints)
    if alike and len(alike) >= 2 * named + labelled:
        cause = f"The header on line {line} holds {shown(alike[0])}, like the values below it, so it may be a row."
        raise InvalidInput(cause, remedy, *hints)
    if len(alike) >= named + labelled + (sure or (years and bool(series))):
        cause = f"Line {line}, {shown(', '.join(cells))}, was taken for the header, but it may be a row."
        warnings.warn(HeaderInDoubt(cause, remedy, *hints), stacklevel=1)
