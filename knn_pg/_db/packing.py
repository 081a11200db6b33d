"""Statements for the drivers other than psycopg 3, in a form that none of their conversions can touch.

psycopg 3 spells the parameters and reads the rows, as it does on its own connections. Each row travels as the
hexadecimal of its binary form, which no setting of the session changes. That comes inside a text[], as do bound
parameters, because asyncpg lets nobody replace the codec of an array.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from psycopg import adapters, pq
from psycopg.adapt import Transformer

from knn_pg._db.steps import Control, Query, Request, literal
from knn_pg.errors import InvalidInput

_SELECT = re.compile(r"\s*(DECLARE [\w ]+? CURSOR FOR )?(?=SELECT\b)")
# Quotes, names and comments are matched only so that a $1 inside them is passed over.
_TOKEN = re.compile(
    r"""\$(?P<place>\d+) | [Ee]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*" | [^\W\d][\w$]*
      | (?P<tag>\$\w*\$).*?(?P=tag) | --[^\n]* | /\*.*?\*/""",
    re.VERBOSE | re.DOTALL,
)
_load_row = Transformer().get_loader(adapters.types["record"].oid, pq.Format.BINARY).load


def packed(request: Request, driver: str, binds: bool) -> tuple[str, list[str], bool]:
    """The statement, the texts to bind as its $1 if the driver `binds`, and whether it gives rows."""
    if not isinstance(request, Query):
        raise _needs_psycopg(driver)
    if isinstance(request, Control) or request.text.startswith("CLOSE "):
        return request.text, [], False
    if (template := _template(request.text)) is None:
        raise _needs_psycopg(driver)
    (first, *pieces), places, gives_rows = template
    parts, bound = [first], []
    for place, following in zip(places, pieces, strict=True):
        value = request.params[place]
        if not isinstance(value, str) or "\0" in value:
            parts.append(f"({literal(value)})")
        elif binds and following.startswith("::"):  # Without a cast only a literal can take the type that is needed.
            bound.append(value)
            parts.append(f"($1::text[])[{len(bound)}]")
        else:
            parts.append(" E'" + value.replace("\\", "\\\\").replace("'", "''") + "'")
        parts.append(following)
    return "".join(parts), bound, gives_rows


def unpacked(rows: Iterable[Any]) -> list[Any]:
    return [_load_row(bytes.fromhex(text)) for ((text,),) in rows]


@lru_cache(256)
def _template(text: str) -> tuple[list[str], list[int], bool] | None:
    """The text between its parameters, which parameter goes into each gap, and whether it gives rows."""
    if text.startswith("FETCH "):  # Its cursor was declared with packed rows.
        return [text], [], True
    if (select := _SELECT.match(text)) is None:
        return None
    text = f"{select[0]}SELECT ARRAY[encode(record_send(ROW(_row.*)), 'hex')] FROM ({text[select.end() :]}\n) _row"
    found = [token for token in _TOKEN.finditer(text) if token["place"]]
    starts, ends = [0, *(token.end() for token in found)], [*(token.start() for token in found), None]
    pieces = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    return pieces, [int(token["place"]) - 1 for token in found], not select[1]


def _needs_psycopg(driver: str) -> InvalidInput:
    return InvalidInput(
        f"Through {driver}, knn_pg can search, predict and report, but this call would change the database."
        " Make it through a DSN, as in knn_pg.connect(dsn), or through a psycopg 3 connection."
    )
