"""Ways to steer and observe a search from outside."""

from knn_pg._batch import batch


def force_path(monkeypatch, path):
    """Make batches run in "sql" or in this "process", whatever their size."""
    monkeypatch.setattr(batch.Batch, "_is_worth_caching", lambda *_: _reply(path == "process"))


def _reply(answer):
    yield from ()
    return answer


def rows_read(sql, table, ask):
    """How many rows of a table the server reads while `ask` runs on this connection."""
    read = "SELECT seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_xact_user_tables WHERE relid = %s::regclass"
    with sql.transaction():
        (before,) = sql.execute(read, [table]).fetchone()
        ask()
        return sql.execute(read, [table]).fetchone()[0] - before


def index_use(sql, query, *params):
    """Whether a search read the model's "cells" alone, or had to "scan" the table. A plan's sample is no scan."""
    counts = """
        SELECT coalesce(sum(idx_scan) FILTER (WHERE relname ~ '^m.{12}_rows_'), 0),
               coalesce(sum(seq_scan) FILTER (WHERE schemaname <> 'knn_store'), 0),
               coalesce(sum(seq_tup_read) FILTER (WHERE schemaname <> 'knn_store'), 0)
        FROM pg_stat_xact_user_tables"""
    with sql.transaction():
        before = sql.execute(counts).fetchone()
        sql.execute(query, params or None).fetchall()
        cells, scans, rows = (b - a for a, b in zip(before, sql.execute(counts).fetchone(), strict=True))
    return "cells" if cells and not (scans and rows) else "scan"
