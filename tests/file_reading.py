"""Parse files for tests that need no server."""

import io

from knn_pg._inputs.reading import Options
from knn_pg._inputs.tables import read_cells, typed


def read_table(source, **options):
    return typed(read_cells(source, Options(**options)), Options(**options), {}).table


def read_columns(content, **options):
    return read_table(io.BytesIO(content.encode() if isinstance(content, str) else content), **options).to_pydict()


def read_column(*fields, separator=",", **options):
    rows = "".join(f'1{separator}"{field.replace('"', '""')}"\n' for field in fields)
    return read_columns(f"n{separator}x\n{rows}", **options)["x"]
