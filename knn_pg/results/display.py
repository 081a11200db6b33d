"""Tables as text and as HTML, and values as JSON. What a value holds is never interpreted."""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, time
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

from knn_pg.errors import KnnError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Control codes, line separators, overrides of the writing direction, and what UTF-8 cannot encode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_ITEMS = 6


class Share(float):
    """A part of a whole, shown as a percentage."""


class Table(NamedTuple):
    columns: Sequence[Any]
    rows: Sequence[Sequence[Any]]
    title: str | None = None


class Result(ABC):
    """A dataclass that describes itself once, for terminals and notebooks alike."""

    @abstractmethod
    def parts(self) -> Iterable[Table | str]:
        """The tables and sentences to show, in order."""

    def to_dict(self) -> dict[str, Any]:
        """Every field, in types that `json.dumps` takes."""
        return dict(jsonable(self))

    def __repr__(self) -> str:
        return "\n\n".join(render(*part) if isinstance(part, Table) else shown_as(part) for part in self.parts())

    def _repr_html_(self) -> str:
        parts = (render_html(*part) if isinstance(part, Table) else _tag("p", part) for part in self.parts())
        # These classes keep MathJax from reading a pair of dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def render(columns: Sequence[Any], rows: Iterable[Sequence[Any]], title: str | None = None) -> str:
    """A table in plain text, safe to print. Columns of numbers are aligned to the right."""
    rows = list(rows)
    padded = []
    for j, name in enumerate(columns):
        values = [row[j] for row in rows]
        texts = [shown_as(each) for each in (name, *values)]
        width = max(map(_width, texts))
        texts.insert(1, "-" * width)
        right = all(each is None or _is_amount(each) for each in values)
        gaps = (" " * (width - _width(text)) for text in texts)
        padded.append([gap + text if right else text + gap for text, gap in zip(texts, gaps, strict=True)])
    lines = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
    return "\n".join([shown_as(title), *lines] if title else lines)


def render_html(columns: Sequence[Any], rows: Iterable[Sequence[Any]], title: str | None = None) -> str:
    caption = _tag("caption", title) if title else ""
    head = "".join(_tag("th", name) for name in columns)
    body = "".join(f"<tr>{''.join(_tag('td', each) for each in row)}</tr>" for row in rows)
    return f"<table>{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def shown_as(value: Any) -> str:
    """One value on one line, with control codes spelled out."""
    value = _native(value)
    if isinstance(value, Share):
        return f"{value:.0%}"
    if isinstance(value, float):
        return f"{value:.2f}".removesuffix(".00") if 100 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        more = [f"... {len(value)} in all"] if len(value) > _MOST_ITEMS else []
        return f"[{', '.join([*map(shown_as, value[:_MOST_ITEMS]), *more])}]"
    return "" if value is None else _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become None. Keys, and types that it lacks, become text."""
    value = _native(value)
    if is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "_asdict"):
        return jsonable(value._asdict())
    if isinstance(value, Mapping):
        return {str(jsonable(key)): jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, date | time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


def new_figure(size: tuple[float, float]) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise KnnError("Plotting needs Matplotlib. Install it with: pip install 'knn-pg[plot]'") from error
    # Made through pyplot, so that a notebook draws it and pyplot.show() finds it.
    return pyplot.figure(figsize=size, layout="constrained")


def _width(text: str) -> int:
    """In a terminal's cells: marks take none, and East Asian characters and emoji take two."""
    shown = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in shown)


def _native(value: Any) -> Any:
    """NumPy's arrays and scalars as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_amount(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _tag(name: str, value: Any) -> str:
    import html

    return f"<{name}>{html.escape(shown_as(value))}</{name}>"
