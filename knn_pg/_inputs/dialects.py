"""How a text file writes its fields: what is between them, and what is around them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from knn_pg._inputs.dates import MOMENT
from knn_pg._inputs.layout import SAMPLE
from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import Options
from knn_pg._inputs.records import Record, records
from knn_pg.errors import InvalidInput, Option

_SEPARATORS = "\t;|,"  # A tie goes to the first: commas are the likeliest to be part of a value.
_LABELLED = re.compile(r'"[^"\n]*"(?: "|\r?\n"[^"\n]*" (?!\w[a-z]))| .*(?:\n\S.*)+\s*\Z')  # R's and pandas' rows.
_BRACKETED = re.compile(r"(?s)\[[^\[\]]*\]")
_EXCEL_HINT = re.compile(r"sep=([ -~\t])[\r\n]")


class Dialect(NamedTuple):
    separator: str
    quote: str = '"'
    gap: str = ""  # For columns that are aligned with spaces, the pattern of what is between them.
    indexed: bool = False  # Whether the rows have labels for which the first line has no name.

    def records(self, text: str, first_line: int) -> Iterator[Record]:
        if self.gap:
            q, edges = self.quote, r"(?<![^\r\n])[ \t]+|[ \t]+(?![^\r\n])"
            parts = rf"((?<!\S){q}(?:\\{q}|{q}{q}|[^{q}])*{q}(?!\S))|({edges})|{self.gap}"
            text = re.sub(parts, lambda part: part[1] or ("" if part[2] else self.separator), text)
        return records(self.separator * self.indexed + text, self.separator, first_line, self.quote)

    def sample(self, text: str, first_line: int) -> list[list[str]]:
        found: list[Record] = []
        with suppress(InvalidInput):  # Quotes seem unclosed under the wrong dialect.
            found += islice(self.records(_top(text) if self.gap else text, first_line), SAMPLE)
        return [fields for _, fields in found if not fields[0].startswith("#") and set(fields) != {"''"}]


def find_dialect(text: str, options: Options, usual_separator: str, known: Collection[str]) -> tuple[Dialect, int]:
    """With the first line that may hold the table."""
    hint = _EXCEL_HINT.match(text)
    line = options.header or (2 if hint else 1)
    separator = options.separator or (hint[1] if hint else None)
    if separator == " ":
        return _aligned(text, line, asked=True) or Dialect(" "), line
    if separator is None:
        samples = {mark: Dialect(mark).sample(text, line) for mark in _SEPARATORS}
        best = max(samples, key=lambda mark: _fit(samples[mark]))
        separator = best if _fit(samples[best])[0] >= 0.5 else None
        # A mark that the first line lacks is below a title, or else inside values such as 1,5.
        first = next(iter(samples[best]), [""])
        if len(first) == 1 and not match_name(first[0], known) and (aligned := _aligned(text, line, mark=separator)):
            return aligned, line
    return _quoted(Dialect(separator or usual_separator), text, line), line


def _top(text: str) -> str:
    """The first lines, whole."""
    return text[: text.find("\n", 2**17) + 1 or None]


def _fit(rows: list[list[str]]) -> tuple[float, int]:
    """The share of the lines that are split, and how many of them evenly."""
    split = Counter(len(row) for row in rows if len(row) > 1)
    share = split.total() / max(len(rows), 1)
    if rows and len(rows[0]) > 1:
        share = max(share, 0.5)  # A split header above lines that are not is ragged, not one column.
    elif split.total() < 2:
        share = 0  # No room for a header and a row below a title.
    return share, max(split.values(), default=0)


def _tight_gaps(top: str, line: int) -> str:
    """Beside its widest value, a padded column may have one space: where a word ends, or starts, on every line."""
    lines = [each for each in top.splitlines()[line - 1 :][:SAMPLE] if each.strip()] if "  " in top else []
    width, edges = max(map(len, lines), default=0), (r"(?<=\S) ", r" \S")
    sides = [Counter(m.start() for each in lines for m in re.finditer(edge, each.ljust(width))) for edge in edges]
    places = max(([at for at in side if side[at] == len(lines)] for side in sides), key=len)
    return "".join(rf"| (?<=(?<![^\r\n]).{{{at + 1}}})" for at in places)


def _aligned(text: str, line: int, asked: bool = False, mark: str | None = None) -> Dialect | None:
    """One column of text may hold spaces too, so it takes wide gaps, even lines or many numbers."""
    gaps = r"[ \t]+", r"[ \t]{2,}|\t" + _tight_gaps(_top(text), line)  # The second lets a value hold a space.
    samples = {(d := _quoted(Dialect("\t", gap=gap), text, line)): d.sample(text, line) for gap in gaps}
    (narrow, words), (_, cells) = samples.items()
    if not asked and words[1:] and all(_BRACKETED.fullmatch(" ".join(row)) for row in words[1:]):
        return None  # One column of vectors.
    even = len(words) > 1 and _fit(words)[1] == len(words)
    labelled = _LABELLED.match(_top(text))
    padded = len(cells) > 2 and len(cells[0]) > 2 and {len(row) - len(cells[0]) for row in cells} <= {0, 1}
    if mark and not padded and not (labelled and text[0] == '"'):  # A title may have as many words as the lines below.
        in_numbers = mark == "," and not any(re.search(r"(?<!\d),|,(?!\d)", word) for row in words for word in row)
        return narrow if even and len(words[0]) > 2 and (in_numbers or cells == words) else None
    prose = all(len(row) == 1 or re.search(r"[^\W\d][.!?]$", row[0]) for row in cells)  # Two spaces end a sentence.
    if asked or (labelled and text[0] == '"') or (_fit(cells)[0] > 0.5 and not prose):
        lacking = {dialect: {len(row) - len(rows[0]) for row in rows[1:]} for dialect, rows in samples.items()}
        best = max(samples, key=lambda dialect: (_fit(samples[dialect])[1], lacking[dialect] <= {0, 1}))
        return best._replace(indexed=bool(labelled) and line == 1 and lacking[best] == {1})
    if all(re.fullmatch(MOMENT, " ".join(row)) for row in words[1:]):  # One value, for all its spaces.
        return None
    numbers = [sum(bool(re.fullmatch(r"[-+.]*\d[-+\d.,/eE]*", word)) for word in row) for row in words]
    if even and len(words[0]) < 5 and max(numbers) < 2:
        raise InvalidInput(
            f"Every line has {len(words[0])} words, which may be one column or several.",
            "Pass {} for one, or {} for several.",
            Option("separator", ","),
            Option("separator", "space"),
        )
    # Below one short name, lines of numbers are values such as telephone numbers.
    several = numbers[0] or any(len(row) > 2 and not count for row, count in zip(words, numbers, strict=True))
    return narrow if even or (several and min(numbers[len(numbers) // 2 :]) > 2) else None


def _quoted(dialect: Dialect, text: str, line: int) -> Dialect:
    """Single quotes count where a tool wrote them: on a whole header or column, or just the text that needs them."""
    single, top = dialect._replace(quote="'"), "\n".join(_top(text).splitlines()[line - 1 :][:SAMPLE])
    if "'" not in top:
        return dialect
    opened = Counter(re.findall(rf"(?m)(?:^|[{re.escape(dialect.separator)}{' ' * bool(dialect.gap)}]) *(['\"])", top))
    bare, rows = dialect.sample(top, 1), single.sample(top, 1)
    worse = opened['"'] or not opened["'"] or len(rows) < len(bare) or _fit(rows)[1] < _fit(bare)[1]
    if worse or any(field.startswith("'") for row in rows for field in row):
        return single if bare and bare[0][1:] and all(re.fullmatch("'.*'", field) for field in bare[0]) else dialect
    columns = zip(*(row for row in bare[1:] or bare if len(row) == len(bare[-1])), strict=True)
    whole = any(all(re.fullmatch(r" *'.*' *", field) for field in each) for each in (*bare[:1], *columns))
    needed = sum(bool(re.search(r"[ ,']", field.strip())) for row in rows for field in row) == opened["'"]
    return single if whole or needed or _fit(rows)[1] > _fit(bare)[1] else dialect
