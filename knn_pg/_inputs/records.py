"""Text to records with their line numbers.

Arrow reads the bulk of a file far faster, but it counts no lines and lets an unclosed quote swallow rows.
So this reads the top of a file, any file that is not tidy, and the way to a field that an error names.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from knn_pg.errors import InvalidInput

_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|\Z)")
_BREAK = re.compile(r"\r\n|\r|\n|\Z")


class Record(NamedTuple):
    line: int
    fields: list[str]

    @property
    def extent(self) -> int:
        """How many fields there are up to the last that holds something."""
        return next((i for i in range(len(self.fields), 0, -1) if self.fields[i - 1].strip()), 0)


def records(text: str, separator: str, first_line: int = 1, quote: str = '"') -> Iterator[Record]:
    """Every record that is not empty."""
    field = _field_pattern(separator, quote)
    position, line = 0, 1
    while position < len(text) and (physical := _LINE.match(text, position)):
        fields, end = physical[1].split(separator), physical.end()
        if line >= first_line and quote in physical[1]:
            fields, end = _quoted_fields(text, position, field, line, quote)
        if line >= first_line and any(map(str.strip, fields)):
            yield Record(line, fields)
        line += 1 if end == physical.end() else len(_BREAK.findall(text[position:end].rstrip("\r\n")))
        position = end


def _field_pattern(separator: str, q: str) -> re.Pattern[str]:
    mark = re.escape(separator)
    spaces, other = rf"[^\S{mark}\r\n]*+", rf"[^{mark}\r\n]"
    doubled = rf"{spaces}{q}((?:[^{q}]++|{q}{q})*+){q}{spaces}"
    escaped = rf"{spaces}{q}((?:[^{q}\\]++|\\.)*+){q}{spaces}"  # As R, MySQL and Weka write.
    bare = rf"(?!{spaces}{q}){other}*+|{spaces}{q}[^{q}{mark}\r\n]*{q}{other}*+"  # 5" nails, or "Weird Al" Yankovic
    return re.compile(rf"(?:{doubled}|{escaped}|({bare}))(?:({mark})|{_BREAK.pattern})")


def _quoted_fields(text: str, position: int, field: re.Pattern[str], line: int, quote: str) -> tuple[list[str], int]:
    fields: list[str] = []
    while found := field.match(text, position):
        doubled, escaped, bare, more = found.groups("")
        fields.append(bare or doubled.replace(2 * quote, quote) or re.sub(rf"\\([\\{quote}])", r"\1", escaped))
        position = found.end()
        if not more:
            return fields, position
    raise InvalidInput(
        f"On line {line}, column {len(fields) + 1} has an unclosed quote."
        f" Close it, and write a quote inside quoted text as {2 * quote}."
    )
