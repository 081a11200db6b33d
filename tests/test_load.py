import io
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pytest

import knn_pg
from knn_pg import Loaded
from knn_pg._db import binary_copy, drivers
from knn_pg._db.table_names import find_table, new_table
from knn_pg.errors import AlreadyExists, InvalidInput, PermissionDenied


def copied(sql, types, columns):
    sql.execute("CREATE EXTENSION vector")
    sql.execute(f"CREATE TABLE t ({', '.join(f'c{i} {kind}' for i, kind in enumerate(types))})")
    with sql.cursor().copy("COPY t FROM STDIN (FORMAT binary)") as stream:
        for block in binary_copy.HEADER, binary_copy.encode(columns), binary_copy.TRAILER:
            stream.write(block)
    return sql.execute("SELECT * FROM t").fetchall()


@pytest.mark.parametrize("text", [[], ["é"]])
def test_numpy_columns_arrive_unchanged(sql, text):
    types = ["int", "bigint", "real", "float8", "bool", "vector(2)"] + ["text"] * len(text)
    columns = [np.array([-1, 2], kind) for kind in ("i4", "i8", "f4", "f8")]
    columns += [np.array([True, False]), np.array([[1, 3], [2, 4]], "f4").T]
    columns += [np.array([word, word], object) for word in text]
    assert copied(sql, types, columns) == [
        (-1, -1, -1, -1, True, "[1,2]", *text),
        (2, 2, 2, 2, False, "[3,4]", *text),
    ]


@pytest.mark.parametrize("rows", [slice(0, 3), slice(1, 3), slice(1, 2), slice(2, 3), slice(0, 0)])
def test_arrow_columns_arrive_unchanged_with_their_nulls(sql, rows):
    values = {
        "bigint": [1, None, -(2**63)],
        "bool": [True, None, False],
        "text": ["", None, "a\tb\\N"],
        "date": [date(1969, 1, 2), None, date(2024, 2, 29)],
        "timestamp": [datetime(1900, 1, 1), None, datetime(2024, 1, 1, 1, 2, 3, 4)],
        "timestamptz": [datetime(1999, 1, 1, tzinfo=UTC), None, datetime(2024, 1, 1, tzinfo=UTC)],
        "time": [time(1, 2), None, time(23, 59, 59, 5)],
        "interval": [timedelta(days=-2), None, timedelta(seconds=1.5)],
        "text[]": [[], None, ["a", None, "{,}"]],
        "bigint[]": [[1, 2], None, [3]],
    }
    vectors = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2))
    columns = [pa.array(column)[rows] for column in values.values()] + [vectors[rows]]
    expected = list(zip(*values.values(), ["[1,2]", None, "[3,4]"], strict=True))
    assert copied(sql, [*values, "vector"], columns) == expected[rows]


def test_encoding_numpy_numbers_does_not_import_pyarrow():
    code = (
        "import sys, numpy; from knn_pg._db import binary_copy; binary_copy.encode([numpy.ones(2), numpy.ones((2, 2))])"
    )
    subprocess.run([sys.executable, "-c", code + "; assert 'pyarrow' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("houses", '"public"."houses"'),
        ("Houses", '"public"."Houses"'),
        ("My Table", '"public"."My Table"'),
        ("My Schema.My Table", '"My Schema"."My Table"'),
        ('"My Schema"."My Table"', '"My Schema"."My Table"'),
        ('"a.b"', '"public"."a.b"'),
        ('5" nails; --', '"public"."5"" nails; --"'),
    ],
)
def test_a_new_table_is_found_by_the_same_text(sql, name, found):
    sql.execute('CREATE SCHEMA "My Schema"')
    assert drivers.run(sql, find_table(name)) is None
    sql.execute(f"CREATE TABLE {new_table(name)} ()")
    assert drivers.run(sql, find_table(name)) == found


def test_a_table_is_found_by_its_sql_spelling_and_odd_names_find_nothing(sql):
    sql.execute(f"CREATE TABLE houses (); CREATE TABLE {'x' * 63} ()")
    assert drivers.run(sql, find_table("Public.HOUSES")) == '"public"."houses"'
    for name in "", ".", "a.b.c.d", '"', "houses\0", "x" * 64:
        assert drivers.run(sql, find_table(name)) is None
    with pytest.raises(InvalidInput, match="63 bytes"):
        new_table("é" * 32)


def loaded(sql, source, table="t", **options):
    return knn_pg.connect(sql).load(io.StringIO(source) if isinstance(source, str) else source, table, **options)


def rows_of(sql, table="t"):
    return sql.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()


def test_a_file_becomes_a_table_of_its_name_with_an_id(sql, tmp_path):
    path = tmp_path / "sales.2024.csv"
    path.write_text('Zip Code,"50% ""off""; $1",big\n01234,2.5,123456789012345678901\n90210,,1\n')
    columns = {"id": "bigint", "Zip Code": "text", '50% "off"; $1': "double precision", "big": "numeric"}
    assert loaded(sql, path, None) == Loaded('"sales.2024"', 2, "id", columns)
    sql.execute('INSERT INTO "sales.2024" DEFAULT VALUES')
    assert rows_of(sql, '"sales.2024"') == [
        (1, "01234", 2.5, 123456789012345678901),
        (2, "90210", None, 1),
        (3, None, None, None),
    ]


def test_many_blocks_arrive_in_order_and_are_analysed(sql):
    values = np.random.default_rng(0).normal(size=300_000)
    loaded(sql, pd.DataFrame({"x": values}).to_csv(index=False))
    assert [x for _, x in rows_of(sql)] == values.tolist()
    assert sql.execute("SELECT reltuples FROM pg_class WHERE relname = 't'").fetchone() == (300_000,)


def test_the_key_is_the_named_column_or_the_files_own_id(sql):
    assert loaded(sql, "sku,id\na,1\nb,1\n", "named", key="SKU").key == "sku"
    assert loaded(sql, "ID,x\n7,a\n3,b\n").key == "ID"
    assert sql.execute("""INSERT INTO t (x) VALUES ('c') RETURNING "ID" """).fetchone() == (8,)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("id,x\n1,a\n2,b\n\n1,c\n", {}, "line 5.*'id' holds '1', a duplicate of line 2.*key="),
        ("id,x\n1,a\n,b\n", {}, "line 3.*no value"),
        ("a,b\n1,2\n", {"key": "c"}, "no column 'c'"),
        ("a,xmin\n1,2\n", {}, "'xmin'.*Rename"),
        (f"a,{'b' * 64}\n1,2\n", {}, "63 bytes"),
        pytest.param(pd.DataFrame(np.ones((1, 1601))), {}, "1,601 columns", id="wide"),
        ("a,b\n1,2\n", {"replace": True, "append": True}, "one of them"),
        ("a,b\n1,2\n", {"table": None}, "table="),
        ("a,b\n1,2\n", {"table": "absent.t"}, "absent"),
        (pd.DataFrame({"v": [[1.0, 2.0], [np.nan, 1.0]]}), {}, "row 2, column 'v'"),
        (pd.DataFrame({"v": [[1.0, 1e39]]}), {}, "row 1, column 'v'"),
        (pd.DataFrame({"a": ["x\0"]}), {}, "0x00"),
    ],
)
def test_a_refused_load_leaves_nothing(sql, source, options, message):
    with pytest.raises(InvalidInput, match=message):
        loaded(sql, source, **options)
    assert sql.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").fetchone() == (0,)


def test_a_pandas_frame_keeps_its_types_and_named_index(sql):
    sql.execute("CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions")
    frame = pd.DataFrame(
        {
            "x": [1.5, np.nan],
            "n": pd.array([1, None], "Int8"),
            "kind": pd.Categorical(["a", None]),
            "at": pd.to_datetime(["2024-01-31 01:00", None]).tz_localize("Europe/Oslo"),
            "tags": [["a", "b"], None],
            "v": [np.array([1.0, 2.0]), np.nan],
            "cost": [Decimal("1.10"), None],
            "huge": [10**30, None],
            "uuid": [UUID(int=1), None],
        },
        index=pd.Index(["p", "q"], name="sku"),
    )
    assert loaded(sql, frame, key="sku").columns["v"] == "extensions.vector(2)"
    midnight = datetime(2024, 1, 31, tzinfo=UTC)
    assert rows_of(sql) == [
        ("p", 1.5, 1, "a", midnight, ["a", "b"], "[1,2]", Decimal("1.10"), 10**30, UUID(int=1)),
        ("q", *[None] * 9),
    ]


def test_a_polars_frame_keeps_its_types_and_brings_pgvector(sql):
    frame = pl.DataFrame(
        {
            "kind": pl.Series(["a", None], dtype=pl.Categorical),
            "tags": pl.Series([["a"], []], dtype=pl.List(pl.Categorical)),
            "words": [["b"], []],
            "v": pl.Series([[1, 2], None], dtype=pl.Array(pl.Float32, 2)),
            "w": [None, [1.0, 2.0]],
            "n": pl.Series([2**64 - 1, 0], dtype=pl.UInt64),
            "empty": [None, None],
        }
    )
    loaded(sql, frame)
    assert rows_of(sql) == [
        (1, "a", ["a"], ["b"], "[1,2]", None, 2**64 - 1, None),
        (2, None, [], [], None, "[1,2]", 0, None),
    ]


def test_an_existing_table_changes_only_when_asked(sql):
    loaded(sql, "x\n1\n")
    with pytest.raises(AlreadyExists, match=r"replace=.*append="):
        loaded(sql, "x\n2\n")
    assert loaded(sql, "X\n3\n4\n", append=True).rows == 2
    assert rows_of(sql) == [(1, 1), (2, 3), (3, 4)]


def test_replacing_with_the_same_columns_keeps_the_table(sql):
    loaded(sql, "x,y\n1.5,1\n2.5,2\n")
    sql.execute("CREATE VIEW v AS SELECT id, x FROM t")
    assert loaded(sql, "y,x\n0.5,7\n", replace=True).columns["y"] == "double precision"
    assert (rows_of(sql), rows_of(sql, "v")) == ([(1, 7, 0.5)], [(1, 7)])


def test_replacing_with_other_columns_never_takes_anything_else_along(sql):
    loaded(sql, "x\n1\n")
    sql.execute("CREATE TABLE child (id bigint REFERENCES t ON DELETE CASCADE); INSERT INTO child VALUES (1)")
    for source in "x\n2\n", "z\n2\n":
        with pytest.raises(InvalidInput, match=r"cannot be replaced.*child"):
            loaded(sql, source, replace=True)
    assert (rows_of(sql), rows_of(sql, "child")) == ([(1, 1)], [(1,)])
    sql.execute("DROP TABLE child")
    assert list(loaded(sql, "z\n2\n", replace=True).columns) == ["id", "z"]


def test_a_replacement_that_fails_keeps_the_old_rows(sql):
    loaded(sql, "x\n1\n")
    sql.execute("ALTER TABLE t ADD CHECK (x > 0)")
    with pytest.raises(InvalidInput, match="check constraint"):
        loaded(sql, "x\n-1\n", replace=True)
    loaded(sql, "x\n2\n", append=True)
    assert rows_of(sql) == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("kind", "field", "stored"),
    [
        ("int", "2.0", "2"),
        ("int", "", None),
        ("real", "0.123456789", "0.12345679"),
        ("float8", "3", "3"),
        ("numeric", "0.12345678901234567890123", "0.12345678901234567890123"),
        ("numeric", "1e-3", "0.001"),
        ("numeric(5,2)", "1.5", "1.50"),
        ("text", "1.50", "1.50"),
        ("varchar(5)", "yes", "yes"),
        ("bool", "1", "true"),
        ("date", "31/01/2024 00:00", "2024-01-31"),
        ("timestamp", "2024-01-31", "2024-01-31 00:00:00"),
        ("uuid", "A" * 32, "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
        ("jsonb", "[1]", "[1]"),
        ("text[]", "{a}", "{a}"),
        ("int[]", "1|2", "{1,2}"),
        ("time", "-", None),
    ],
)
def test_appending_converts_to_the_tables_types(sql, kind, field, stored):
    sql.execute(f"CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, x {kind})")
    loaded(sql, f"x,id\n{field},5\n", append=True)
    assert sql.execute("SELECT id, x::text FROM t").fetchall() == [(5, stored)]
    assert sql.execute("INSERT INTO t DEFAULT VALUES RETURNING id").fetchone() == (6,)


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("int", "2.5"),
        ("int", "01234"),
        ("int", "many"),
        ("smallint", "70000"),
        ("float8", "9007199254740993"),
        ("numeric(5,2)", "1.234"),
        ("varchar(2)", "abc"),
        ("date", "2024-01-31 10:00"),
        ("date", "today"),
        ("timestamp", "2024-01-31 10:00+05:30"),
        ("uuid", "x"),
    ],
)
def test_appending_refuses_a_value_that_would_change(sql, kind, field):
    sql.execute(f"CREATE TABLE t (x {kind})")
    with pytest.raises(InvalidInput, match="column 'x'"):
        loaded(sql, f"x\n{field}\n", append=True)
    assert rows_of(sql) == []


def test_appending_refuses_an_unknown_column_and_a_key_that_is_taken(sql):
    loaded(sql, "x\n1\n")
    for source, message in ("y\n1\n", "no column 'y'"), ("id,x\n2,2\n1,3\n", "already exists"):
        with pytest.raises(InvalidInput, match=message):
            loaded(sql, source, append=True)
    assert rows_of(sql) == [(1, 1)]


def test_a_load_joins_the_callers_transaction_and_leaves_its_settings(dsn, sql):
    with psycopg.connect(dsn, client_encoding="LATIN1") as own:
        loaded(own, "x\né\n", header=1)
        assert rows_of(own) == [(1, "é")]
        assert own.execute("SHOW client_encoding").fetchone() == ("LATIN1",)
        own.rollback()
    assert drivers.run(sql, find_table("t")) is None


def test_appending_obeys_row_level_security(sql):
    sql.execute("CREATE TABLE t (x bigint); ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    sql.execute("CREATE POLICY positive ON t USING (x > 0); SET ROLE pg_write_all_data")
    loaded(sql, "x\n1\n", append=True)
    with pytest.raises(PermissionDenied):
        loaded(sql, "x\n2\n-1\n", append=True)
    sql.execute("RESET ROLE")
    assert rows_of(sql) == [(1,)]


def test_appending_never_leaves_the_order_of_a_date_to_the_server(sql):
    sql.execute("CREATE TABLE t (day date)")
    frame = pd.DataFrame({"day": ["01/02/2024"]})
    with pytest.raises(InvalidInput, match="date_order="):
        loaded(sql, frame, append=True)
    loaded(sql, frame, append=True, date_order="dmy")
    assert rows_of(sql) == [(date(2024, 2, 1),)]


def test_vectors_in_a_csv_load_append_and_replace(sql):
    source = 'name,v\na,"[1,2,3]"\n'
    assert loaded(sql, source).columns["v"] == "vector(3)"
    loaded(sql, source, replace=True)
    loaded(sql, source, append=True)
    with pytest.raises(InvalidInput, match="column 'v'"):
        loaded(sql, 'name,v\na,"[1,2]"\n', append=True)
    assert rows_of(sql) == [(1, "a", "[1,2,3]"), (2, "a", "[1,2,3]")]


def test_a_composite_key_is_created_appended_to_and_kept(sql):
    key = ["tenant", "id"]
    assert loaded(sql, "id,tenant,x\n1,a,1\n1,b,2\n2,a,4\n", key=("Tenant", "id")).key == key
    model = knn_pg.connect(sql).create_model("m", "t", ["x"])
    assert loaded(sql, "tenant,id,x\nb,2,5\n", append=True).key == key
    assert [each.key for each in model.similar(("a", 2))] == [("b", 2), ("b", 1), ("a", 1)]
    for given in (None, key, key[::-1]):
        assert loaded(sql, "id,tenant,x\n1,c,1\n1,d,2\n", key=given, replace=True).key == key
        assert [each.key for each in model.similar(("c", 1))] == [("d", 1)]
    model.drop()
    assert loaded(sql, "id,tenant,x\n1,c,1\n1,d,2\n", key=["tenant"], replace=True).key == "tenant"


def test_a_table_may_count_one_part_of_its_key_itself(sql):
    sql.execute("CREATE TABLE t (tenant text, id serial, x int, PRIMARY KEY (tenant, id))")
    for mode in ("append", "replace"):
        assert loaded(sql, "tenant,x\na,5\na,6\n", **{mode: True}).key == ["tenant", "id"]
        assert sorted(rows_of(sql)) == [("a", 1, 5), ("a", 2, 6)]


def test_gaps_and_repeats_in_a_composite_key_are_named_and_change_nothing(sql):
    key = ["tenant", "id"]
    loaded(sql, "tenant,id\nz,9\n", key=key)
    for rows, says in [
        ("a,1\nb,2\na,2\nb,1\na,2\n", "line 6, the key columns 'tenant', 'id' hold 'a', '2', a duplicate of line 4"),
        ("a,1\nb,\n", "line 3, the key column 'id' has no value"),
        ("a,1\n,2\n", "line 3, the key column 'tenant' has no value"),
    ]:
        for options in ({"table": "new", "key": key}, {"append": True}, {"replace": True}):
            with pytest.raises(InvalidInput, match=says):
                loaded(sql, f"tenant,id\n{rows}", **options)
    for options, says in [
        ({"table": "new", "key": []}, "Name a column"),
        ({"table": "new", "key": 1}, "Name a column"),
        ({"table": "new", "key": ["id", "ID"]}, "'id' twice"),
        ({"append": True, "key": "id"}, "not the primary key"),
        ({"append": True}, "already exists"),
    ]:
        with pytest.raises(knn_pg.KnnError, match=says):
            loaded(sql, "tenant,id\nz,9\n", **options)
    assert rows_of(sql) == [("z", 9)] and sql.execute("SELECT to_regclass('new')").fetchone() == (None,)
