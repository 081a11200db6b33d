"""A CSV or TSV file to columns of trimmed text."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import reduce
from itertools import dropwhile, islice, tee

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from knn_pg._inputs.dialects import Dialect, find_dialect
from knn_pg._inputs.layout import Layout, find_layout
from knn_pg._inputs.reading import Locate, Options, shown
from knn_pg._inputs.records import Record
from knn_pg.errors import InvalidInput, Option

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(
    data: bytes,
    read: Callable[[], bytes],
    encoding: str,
    options: Options,
    usual_separator: str,
    known: Collection[str],
) -> tuple[pa.Table, Locate, str]:
    """The rows below the header that are not empty, the way to find each in the file, and their separator."""
    dialect, first_line = find_dialect(decode_text(data, encoding), options, usual_separator, known)

    def rows() -> Iterator[Record]:  # Read afresh, so that the file need not stay in memory beside its columns.
        return dialect.records(decode_text(read(), encoding), first_line)

    layout = find_layout(rows(), options, known)
    return *below_header(rows, layout, options, _parse_tidy(data, encoding, dialect, layout)), dialect.separator


def below_header(
    rows: Callable[[], Iterator[Record]], layout: Layout, options: Options, columns: list[pa.ChunkedArray] | None = None
) -> tuple[pa.Table, Locate]:
    """`columns` are the same rows, if there was a quicker way to them."""

    def records() -> Iterator[Record]:
        return dropwhile(lambda record: record.line < layout.line, rows())

    def locate(row: int) -> str:
        return f"line {next(islice(records(), row + layout.has_header, None)).line}"

    footer = options.footer or 0
    columns = columns or _gathered(records(), layout, footer)
    for index in range(len(columns)):  # In place, so that only one column exists twice.
        columns[index] = pc.utf8_trim_whitespace(columns[index])
    filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    if not pc.all(filled).as_py():
        for index in range(len(columns)):
            columns[index] = columns[index].filter(filled)
    body = [column[int(layout.has_header) : max(len(column) - footer, 0)] for column in columns]
    return _named(body, layout, options, locate), locate


def detect_encoding(data: bytes) -> str:
    # The library's ranking is tuned for prose, and prefers Windows-1252 for some tables in UTF-8.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=float("inf"), preemptive_behaviour=False
    )
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def decode_text(data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line, problem = data.count(b"\n", 0, error.start) + 1, f"bytes that are not {encoding}"
    else:
        if "\0" not in text:
            return text
        line, problem = text.count("\n", 0, text.index("\0")) + 1, "a NUL character"
    raise InvalidInput(
        f"The file has {problem} on line {line}.",
        "Save it as CSV in UTF-8, or name its encoding, as in {}.",
        Option("encoding", "cp1250"),
    )


def _quotes_are_tidy(data: bytes, dialect: Dialect) -> bool:
    """Whether each quote opens a field, closes one or is doubled inside one."""
    if (q := dialect.quote).encode() not in data:
        return True
    ends = rf"\x{ord(dialect.separator):02x}\r\n"
    field = rf"(?:{q}(?:[^{q}]|{q}{q})*{q}|[^{q}{ends}]*)"
    whole = rf"^(?:\xef\xbb\xbf)?{field}(?:[{ends}]{field})*$"
    return bool(pc.match_substring_regex(pa.scalar(data, pa.large_binary()), whole).as_py())


def _parse_tidy(data: bytes, encoding: str, dialect: Dialect, layout: Layout) -> list[pa.ChunkedArray] | None:
    names = [str(index) for index in range(len(layout.names))]
    if not dialect.gap and _quotes_are_tidy(data, dialect):
        with suppress(pa.ArrowInvalid):  # Rows differ in length, or one is longer than a block.
            return pyarrow.csv.read_csv(  # type: ignore[no-any-return]
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=names, encoding=encoding, skip_rows=layout.line - 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.separator, quote_char=dialect.quote, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ).columns
    return None


def _gathered(records: Iterator[Record], layout: Layout, footer: int) -> list[pa.ChunkedArray]:
    records, ahead = tee(records)
    width, ahead = len(layout.names), islice(ahead, footer, None)
    named = max((i for i, name in enumerate(layout.names, 1) if name), default=width)

    def evened(record: Record) -> list[str]:
        if next(ahead, None) is None:  # A footer may have any fields. It only has to keep its place.
            return ["-"] * width
        if len(record.fields) < named or record.extent > width:
            raise InvalidInput(
                f"The row on line {record.line} has {len(record.fields)} field(s), but line {layout.line} has"
                f" {named}. Correct the row, which starts with {shown(record.fields[0])}, and quote any text that"
                " holds the separator.",
                "If the table starts or ends elsewhere, or is split otherwise, say so with {}, {} or {}.",
                Option("header"),
                Option("footer"),
                Option("separator"),
            )
        return (record.fields + [""] * width)[:width]

    blocks = iter(lambda: list(map(evened, islice(records, 2**12))), [])
    rows = pa.chunked_array(blocks, pa.list_(pa.string()))
    return [pc.list_element(rows, index) for index in range(width)]


def _named(columns: list[pa.ChunkedArray], layout: Layout, options: Options, locate: Locate) -> pa.Table:
    """Drop what a trailing separator leaves. Only the first column may lack a name, as an index does."""
    kept, names = [], []
    for number, (name, column) in enumerate(zip(layout.names, columns, strict=True), 1):
        row = 0 if name else pc.index(pc.not_equal(column, ""), True).as_py()
        if not name and row >= 0 and number > 1 and options.header is None and options.names is None:
            raise InvalidInput(
                f"Column {number} has no name on line {layout.line}, but holds {shown(column[row])} on {locate(row)}.",
                "Name it, or give the header's line, as in {}.",
                Option("header", layout.line + 1),
            )
        if row >= 0:
            kept.append(column)
            names.append(name or f"column_{number}")
    return pa.table(kept, names)
