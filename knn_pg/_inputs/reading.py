"""What settles the meaning of a file's cells, and how errors point at them. Needs no Arrow."""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from knn_pg.errors import InvalidInput

FieldType = Literal[
    "text", "integer", "number", "decimal", "boolean", "date", "time", "timestamp", "interval", "vector", "tags"
]
DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]
CHOICES = {"decimal": get_args(DecimalMark), "date_order": get_args(DateOrder)}

MISSING = ["NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NaT", "NULL", "null", r"\N"]
# Missing among dates or vectors. Among numbers they may mean 0, and among booleans false or a third label.
NONE_WORDS = ["none", "NONE", "nil"]
# Among text these may be real values: a roof of type None, a grade of -.
MISSING_UNLESS_TEXT = [
    *("na", "Na", "N/a", "n.a.", "N.A.", "Nan", "NAN", "-nan", "Null", "None", *NONE_WORDS),
    *("-", "--", "\u2013", "\u2014", ".", "?"),
]
TAG_MARKS = "|;,"
_TAG = r"""\s*(?:"((?:[^"\\]|\\.|"")*)"|'((?:[^'\\]|\\.)*)'|([^{0}]*?))\s*(?:[{0}]|\Z)"""
_NUMPY_ELEMENT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.]*+(?:e[-+]\d+)?"""
_NUMPY_ARRAY = re.compile(rf"\[\s*(?:{_NUMPY_ELEMENT})(?:\s+(?:{_NUMPY_ELEMENT}))+\s*\]")  # Printed without commas.
_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|.)|""')

# From a row's index to the words that let someone find it, such as "line 7".
Locate = Callable[[int], str]


class Bound(NamedTuple):
    """The existing column that cells are meant for."""

    kind: str
    is_integer: bool = False
    labels: Mapping[str, str] | None = None  # Cells that stand for a label of its own. None if its rows say nothing.


@dataclass
class Options:
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    types: Mapping[str, str] | None = None
    na_values: Sequence[str] | None = None
    header: int | None = None
    footer: int | None = None
    names: Sequence[str] | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        self.separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(self.separator or "", self.separator)
        for name in ("na_values", "names"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, [given] if isinstance(given, str) else [str(each).strip() for each in given])
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise InvalidInput(f"separator must be one ASCII character, 'tab' or 'space', not {self.separator!r}.")
        for name, choices in CHOICES.items():
            if getattr(self, name) is not None:
                _check_choice(name, getattr(self, name), choices)
        for column, kind in (self.types or {}).items():
            _check_choice(f"The type of {column!r}", kind, get_args(FieldType))
        if min(self.header or 0, self.footer or 0) < 0:
            raise InvalidInput("header and footer count lines, so they must be 0 or more.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidInput(f"There is no encoding {self.encoding!r}. Give one such as 'cp1252'.") from None


def _check_choice(name: str, given: object, choices: Sequence[str]) -> None:
    if given not in choices:
        raise InvalidInput(f"{name} must be one of {', '.join(map(repr, choices))}, not {given!r}.")


def tags_in(text: str, marks: str = TAG_MARKS) -> list[str | None]:
    """Split at the first of the marks that it has, or written as a list of JSON, Python or Postgres."""
    text = text.strip()
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{','.join(re.findall(_NUMPY_ELEMENT, text))}]"
    listed = text[:1] + text[-1:] in ("[]", "{}") and not re.search(r"[]}]\s*[|;,]\s*[\[{]", text)
    mark = "," if listed else next((mark for mark in marks if mark in text), marks[0])
    tags: list[str | None] = []
    for tag in re.finditer(_TAG.format(mark), text[1:-1] if listed else text):
        if tag[3] is None:  # By way of UTF-16, since JSON escapes an emoji as two halves.
            halves = _ESCAPE.sub(_unescaped, tag[1] or tag[2] or "").encode("utf-16", "surrogatepass")
            tags.append(halves.decode("utf-16", "replace"))
        elif tag[3]:
            tags.append(None if listed and tag[3] in ("NULL", "null", "None") else tag[3])
    return tags


def _unescaped(escape: re.Match[str]) -> str:
    rest = escape[0][1:]
    return chr(int(rest[1:], 16)) if rest[1:] else {"n": "\n", "t": "\t"}.get(rest, rest)


def shown(value: object) -> str:
    """A field for a message: short, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:37] + "...")
