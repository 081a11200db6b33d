"""Loading a CSV, and how soon the shell answers."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas

from benchmarks import data
from benchmarks.harness import repeated, report, spelled, state

PANDAS = """
import pandas, psycopg, sqlalchemy
engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))
pandas.read_csv({!r}).to_sql("theirs", engine, index=False, chunksize=50_000)
"""


def shell(*arguments):
    return subprocess.run(
        [Path(sys.executable).with_name("knn-pg"), *arguments], check=True, capture_output=True, text=True
    ).stdout


def run(bench):
    features = [f"x{j}" for j in range(16)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ours.csv")
        pandas.DataFrame(data.table("clustered").x.round(6), columns=features).to_csv(path, index=False)
        ours, peak = bench.in_new_process(f"import knn_pg; knn_pg.connect(dsn).load({str(path)!r})")
        report("load 1M x 16 CSV", ours, "read_csv and to_sql", bench.in_new_process(PANDAS.format(str(path)))[0], 5)
        again = f"import knn_pg; knn_pg.connect(dsn).load({str(path)!r}, 'more', append=True)"
        bench.sql.execute("CREATE TABLE more (LIKE ours INCLUDING ALL)")
        report("append it", bench.in_new_process(again)[0], "loading it", ours, 0.5)
        size = path.stat().st_size / 2**20
        state(f"its peak memory, for {size:.0f} MB", f"{peak:.0f} MB", f"{4 * size:.0f} MB", peak < 4 * size)
    sums = "SELECT count(*), sum(x0::numeric), sum(x15::numeric) FROM "
    assert bench.sql.execute(sums + "ours").fetchone() == bench.sql.execute(sums + "theirs").fetchone()

    bench.db.create_model("m", "ours", features)
    for arguments, limit in ((["--help"], 0.3), (["similar", "m", "42", "--dsn", bench.dsn], 0.6)):
        seconds = repeated(lambda arguments=arguments: shell(*arguments), 3)[0]
        state(f"knn-pg {arguments[0]}", spelled(seconds), f"{limit} s", seconds < limit)
    seconds = repeated(lambda: bench.in_new_process("import knn_pg"))[0]
    state("python -c 'import knn_pg'", spelled(seconds), "0.3 s", seconds < 0.3)
