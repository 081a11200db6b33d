"""The shell gives Python's answers, takes what people type, and prints only what is safe."""

import csv
import inspect
import io
import json
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pyarrow.parquet
import pytest
from psycopg.conninfo import make_conninfo

import knn_pg
from knn_pg._inputs.reading import Options
from knn_pg._store.scripts import install_script as script
from knn_pg.cli import app, main, parsing
from knn_pg.cli.messages import as_flag
from knn_pg.errors import Option
from knn_pg.results import files

pytestmark = pytest.mark.installed("homes", "stores")

KNN_PG = [sys.executable, "-m", "knn_pg"]
COMMANDS = dict(app.group_of(app.COMMANDS).commands)
COMMANDS |= {f"server {name}": each for name, each in COMMANDS.pop("server").commands.items()}
ROW = {"beds": 3, "sqft": 2000, "city": "Oslo"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{1 + i % 5},{900 + 37 * i},{('Oslo', 'Bergen', 'York')[i % 3]},0{1230 + i % 4},{200_000.5 + 3_000 * i}"
        for i in range(60)
    ]
    Path("houses.csv").write_text("\n".join(["beds,sqft,city,zip,price", *rows]))
    Path("listings.csv").write_text("ref,BEDS,sqft,city\n=1+1,3,2000,Oslo\nb,,1500,York\n-c,2,-5,Bergen\n")
    return tmp_path


@pytest.fixture
def shell(dsn, folder, capsys, monkeypatch):
    """Runs a line, checks its exit status, and returns what it printed."""
    monkeypatch.setenv("KNN_PG_DSN", dsn)

    def run(line, status=0):
        found = main(shlex.split(line))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


@pytest.fixture
def homes(shell, db):
    shell("load houses.csv")
    shell("create homes --table houses --features beds,sqft --features city --target price")
    return db.model("homes")


def records(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def keys(printed):
    return [each["key"] for each in json.loads(printed.out)]


def test_every_command_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "shell.md").read_text()
    assert [name for name in COMMANDS if f"`knn-pg {name}" not in page] == []


def test_every_example_in_the_help_runs_on_the_embedded_server(folder, capsys):
    for name in [*(name for name in COMMANDS if name != "server stop"), "server stop"]:
        assert main([*name.split(), "--help"]) == 0
        examples = re.findall(r"Example: knn-pg (.*)", capsys.readouterr().out)
        assert examples and all(each.startswith(name) for each in examples)
        for arguments in map(shlex.split, examples):
            if name == "psql":
                assert subprocess.run([*KNN_PG, *arguments], capture_output=True).returncode == 0
            else:
                assert main(arguments) == 0, capsys.readouterr().err
                assert name.startswith(("server", "install")) or "embedded server" in capsys.readouterr().err


def test_every_python_argument_is_an_option_of_the_same_name():
    methods = {name: getattr(knn_pg.Model, name) for name in ("neighbors", "similar", "explain", "evaluate", "tune")}
    methods |= {"create": knn_pg.Database.create_model, "load": knn_pg.Database.load}
    for name, method in [
        *methods.items(),
        ("predict", knn_pg.Model.predict_table),
        ("predict", Options),
        ("load", Options),
    ]:
        wanted = set(inspect.signature(method).parameters) - {"self", "client"}
        assert wanted <= {each.name for each in COMMANDS[name].params}


def imported_by(*arguments):
    code = "import sys; from knn_pg.cli import main; assert main() == 0; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


def test_help_and_similar_import_nothing_heavy(homes):
    heavy = {"numpy", "pyarrow", "sqlalchemy", "sklearn", "numba", "rich.markdown", "markdown_it"}
    assert not imported_by("--help") & {*heavy, "psycopg", "rich"}
    assert not imported_by("similar", "homes", "1") & {*heavy, "knn_pg.cli.modelling"}
    assert not imported_by("neighbors", "homes", "3,2000.5,oslo") & heavy


def test_every_spelling_of_a_row_gets_the_answer_of_python(shell, homes):
    expected = [each.key for each in homes.neighbors(ROW, 4)]
    spellings = ["beds=3 SQFT=2000 city=Oslo", "beds=3,sqft=2000,city=Oslo", "3,2000,Oslo", "3 2000 Oslo"]
    for row in [*spellings, "3, 2000, Oslo", f"'{json.dumps(ROW)}'", """'[3, 2000, "Oslo"]'"""]:
        assert keys(shell(f"neighbors homes {row} -k 4 --format json")) == expected
        assert json.loads(shell(f"predict homes {row} --format json").out) == [{"prediction": homes.predict([ROW])[0]}]
    negative = [each.key for each in homes.neighbors([-1.5, 2000, "York"])]
    assert keys(shell("neighbors homes -1.5,2000,York --format json")) == negative


def test_search_options_reach_the_method(shell, homes):
    expected = homes.similar([42, 43], 3, filter={"price": {"lt": 350_000}, "city": "Oslo"}, exclude=[37], offset=1)
    options = """--k 3 --filter '{"price": {"lt": 350000}}' --filter city=Oslo --exclude 37 --offset 1"""
    found = records(shell(f"similar homes 42 43 {options} --columns zip --format csv").out)
    assert [(int(each["key"]), float(each["distance"])) for each in found] == [each[:2] for each in expected]
    assert list(found[0]) == ["rank", "key", "distance", "target", "zip"] and found[0]["rank"] == "2"
    assert sorted(keys(shell("similar homes 1,2 --among 7,9 --among 12 --format json"))) == [7, 9, 12]
    assert keys(shell("similar homes 1 --among '' --format json")) == []


def test_at_most_and_unlike_reach_the_method(shell, homes):
    narrowed = {"at_most": {"zip": 1}, "unlike": [36, 28]}
    options = "--at-most zip=1 --unlike 36,28 --format json"
    for line, search, query in (
        ("similar homes 42", homes.similar, 42),
        ("neighbors homes 3,2000,Oslo", homes.neighbors, ROW),
    ):
        assert keys(shell(f"{line} {options}")) == [each.key for each in search(query, **narrowed)]
        assert search(query, **narrowed) != search(query, at_most={"zip": 1}) != search(query)
    assert "whole numbers" in shell("similar homes 42 --at-most zip=two", 1).err


@pytest.fixture
def stores(shell):
    """Row i of either store is at i, and row 2 is gone."""
    rows = [f"{store},{i},{i},{i}.5,{'yes' if i == 2 else 'no'}" for store in (-3, 4) for i in range(1, 7)]
    Path("stores.csv").write_text("\n".join(["store,id,x,price,gone", *rows]))
    assert "with key store,id." in shell("load stores.csv --key store,id").err
    shell("create m --table stores --features x --target price --key store,id --where gone=false --scaling none -k 2")


def test_a_composite_key_can_be_typed_wherever_a_key_goes(shell, stores, sql):
    for key in ("-3,1", "'-3, 1'", "'[-3, 1]'", "'[[-3, 1]]'"):
        assert keys(shell(f"similar m {key} --format json")) == [[4, 1], [-3, 3]]
    assert keys(shell("similar m -3,1 4,1 --format json")) == [[-3, 3], [4, 3]]
    for given in ("{0} 4,3 {0} -3,4", "{0} '[4, 3]' {0} '[-3, 4]'", "{0} '[[4, 3], [-3, 4]]'"):
        assert keys(shell(f"neighbors m 3.4 {given.format('--among')} --format json")) == [[4, 3], [-3, 4]]
        assert keys(shell(f"neighbors m 3.4 {given.format('--exclude')} --format json")) == [[-3, 3], [4, 4]]
        assert keys(shell(f"neighbors m 3.4 {given.format('--unlike')} --format json")) == []
        assert json.loads(shell(f"predict m 1 {given.format('--among')} --format json").out) == [{"prediction": 4}]
    assert keys(shell("similar m 4,4 --unlike 4,3 -k 3 --format json")) == [[-3, 4], [-3, 5], [4, 5]]
    assert keys(shell("similar m 4,4 --among '' --format json")) == []
    for wrong in ("4", "4,1,4,3", "4,1 --among '[[4, 3], [4]]'"):
        assert "as store,id" in shell(f"similar m {wrong}", 1).err
    shell("predict m --table stores --into out --key id,store --among 4,6 --among -3,6")
    assert sql.execute("SELECT prediction FROM out WHERE key = '[1, -3]'").fetchall() == [(6.5,)]


def test_predict_for_a_table_prints_or_saves_without_into(shell, db, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x float8, y float8)")
    sql.execute("INSERT INTO t VALUES (1, 1, 10), (2, 2, 20), (3, 9, 90)")
    db.create_model("m", "t", ["x"], "y", k=1)
    expected = [{"key": 1, "prediction": 20}, {"key": 2, "prediction": 10}, {"key": 3, "prediction": 20}]
    assert json.loads(shell("predict m --table t --format json").out) == expected
    shell("predict m --table t --output saved.json --into saved")
    assert json.loads(Path("saved.json").read_text()) == expected
    assert sql.execute("SELECT * FROM saved ORDER BY key").fetchall() == [(1, 20), (2, 10), (3, 20)]


def test_an_empty_value_in_a_filter_is_null(shell, sql, db):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x float8, gone date, note text)")
    sql.execute("INSERT INTO t VALUES (1, 1, NULL, ''), (2, 2, 'today', NULL), (3, 3, NULL, ''), (4, 4, NULL, NULL)")
    shell("create m --table t --features x --where gone=")
    assert db.model("m").status().rows == 3
    assert keys(shell("similar m 1 --filter note= --format json")) == [4]


def test_a_composite_key_prints_as_its_columns_or_as_json(shell, stores):
    header, _, first, _ = map(str.split, shell("similar m 4,1").out.splitlines())
    assert (header, first[:4]) == (["rank", "store", "id", "distance", "price", "x", "gone"], ["1", "-3", "1", "0"])
    assert [each["key"] for each in records(shell("similar m 4,1 --format csv").out)] == ["[-3, 1]", "[-3, 3]"]
    assert [each["key"] for each in records(shell("explain m 1 --exclude 4,1 --format csv").out)] == [
        "[-3, 1]",
        "[-3, 3]",
        "[4, 3]",  # It ties with the second row, and shares its vote.
    ]
    assert "[4, 1]" in shell("explain m 1").out
    assert json.loads(shell("status m --format json").out)["key"] == ["store", "id"]


def test_the_parts_of_a_typed_key_are_read_as_their_columns_types(shell, sql):
    sql.execute(
        "CREATE TABLE t (name text, day date, n numeric, ok bool, x int, PRIMARY KEY (name, day, n, ok));"
        "INSERT INTO t VALUES ('a,b', '2024-01-02', 0.10000000000000000001, true, 1),"
        " ('007', '2024-01-03', 2, false, 2)"
    )
    shell("create m --table t --features x")
    (printed,) = (each["key"] for each in records(shell("similar m 007,2024-01-03,2,false --format csv").out))
    for key in (
        printed,
        '"a,b",2024-01-02,0.10000000000000000001,true',
        '["a,b", "2024-01-02", 0.10000000000000000001, true]',
    ):
        assert keys(shell(f"similar m '{key}' --format json")) == [["007", "2024-01-03", "2", False]]


def test_the_dsn_may_come_before_or_after_the_command(shell, homes, dsn, monkeypatch):
    monkeypatch.setenv("KNN_PG_DSN", "not a dsn")
    for line in (f"--dsn {shlex.quote(dsn)} status", f"status --dsn {shlex.quote(dsn)}"):
        assert "homes" in shell(line).out
    assert "--dsn is empty" in shell("drop homes --dsn ''", 1).err


def test_mappings_and_ranges_reach_the_model(shell, homes, db):
    shell(
        "create cities --table houses --features beds,sqft --target city --k auto --scaling sqft=log"
        """ --feature-weights '{"beds": 0.5}' --class-weight Oslo=2 --metric minkowski --p 3"""
    )
    made = json.loads(shell("status cities --format json").out)
    assert (made["scaling"]["sqft"], made["feature_weights"]["beds"], made["p"]) == ("log", 0.5, 3)
    tried = records(shell("tune cities --k 1-3,7 --cv loo --apply --plot k.png --format csv").out)
    assert [each["k"] for each in tried] == ["1", "2", "3", "7"]
    assert [int(each["k"]) for each in tried if each["rank"] == "1"] == [db.model("cities").k]
    assert Path("k.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(shell("evaluate homes --format json").out)["scores"] == homes.evaluate().scores


def test_a_file_keeps_its_columns_and_rows_beside_the_predictions(shell, homes):
    printed = shell("predict homes listings.csv --coverage 0.8 --format csv")
    first, lacking, last = records(printed.out)
    assert list(first) == ["ref", "BEDS", "sqft", "city", "prediction", "low", "high"]
    assert [float(each["prediction"]) for each in (first, last)] == homes.predict(
        [[3, 2000, "Oslo"], [2, -5, "Bergen"]]
    ).tolist()
    assert float(first["low"]) == homes.predict_interval([ROW], 0.8)[0][0]
    assert (lacking["ref"], lacking["prediction"]) == ("b", "") and "1 of 3 rows" in printed.err
    assert (first["ref"], last["ref"], last["sqft"]) == ("'=1+1", "'-c", "-5")

    Path("empty.csv").write_text("beds,sqft,city\n,1500,York\n")
    assert json.loads(shell("predict homes empty.csv --format json").out)[0]["prediction"] is None


def test_codes_tags_vectors_and_several_targets_are_read_as_the_model_has_them(shell, sql, db):
    db.install()
    sql.execute(
        "CREATE TABLE things (id int PRIMARY KEY, code text, tags text[], v vector(2), shop text, a text, b bool);"
        "INSERT INTO things VALUES (1, '1.10', '{x,y}', '[1,0]', NULL, 'first', true),"
        " (2, '1.1', '{x,y}', '[1,0]', NULL, 'second', false), (3, '1.10', '{x}', '[1,0]', NULL, 'third', false)"
    )
    shell("create things --table things --features code,tags,v --target a,b --same shop -k 1")
    Path("new.csv").write_text('code,tags,v,shop\n1.10,"x,y","[1,0]",\n1.10,{x},"[1,0]",\n')
    found = json.loads(shell("predict things new.csv --format json").out)
    assert [(each["prediction_a"], each["prediction_b"], each["probability_a"]) for each in found] == [
        ("first", True, 1),
        ("third", False, 1),
    ]
    assert keys(shell("neighbors things code=1.1 tags=x,y v=[1,0] shop= --format json")) == [2]
    assert "second" in shell("explain things code=1.1 tags=x,y v=1,0 shop=").out


def test_an_output_file_is_never_overwritten_unasked(shell, homes):
    for name in ("out.csv", "out.json", "out.parquet"):
        Path(name).write_text("mine")
        Path(name).chmod(0o600)
        assert "--replace" in shell(f"predict homes listings.csv --output {name}", 1).err
        assert Path(name).read_text() == "mine"
        assert shell(f"predict homes listings.csv --output {name} --replace").out == ""
        assert Path(name).stat().st_mode & 0o777 == 0o600
    assert json.loads(Path("out.json").read_text()) == pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert len(records(Path("out.csv").read_text())) == 3


def test_an_interrupted_write_leaves_what_was_there(tmp_path):
    (path := tmp_path / "out.csv").write_text("mine")
    with pytest.raises(KeyboardInterrupt), files.writing(path, replace=True) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


def test_values_stay_text_and_tables_fit_the_terminal(shell, homes, sql, monkeypatch):
    hostile = "\x1b[2J[red]\r" + "x" * 200
    sql.execute("ALTER TABLE houses ADD distance text, ADD remark text")
    sql.execute("UPDATE houses SET distance = '@SUM(1)', remark = %s", [hostile])
    first = records(shell("similar homes 1 --format csv").out)[0]
    assert (first["distance_2"], first["remark"]) == ("'@SUM(1)", hostile)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for width, says in ((110, r"\x1b[2J[red]"), (50, "No room")):
        monkeypatch.setenv("COLUMNS", str(width))
        printed = shell("similar homes 1")
        assert says in printed.out + printed.err and max(map(len, printed.out.splitlines())) <= width
    assert "\x1b" not in shell("similar homes 1").out + shell("similar homes 1 --format csv").out


def test_a_role_without_every_column_sees_those_of_the_model(shell, homes, sql, dsn):
    role = f"reader_{uuid.uuid4().hex[:8]}"
    sql.execute(f"CREATE ROLE {role}; GRANT SELECT (id, beds, sqft, city, price) ON houses TO {role}")
    try:
        found = shell(f"similar homes 1 --dsn {shlex.quote(make_conninfo(dsn, options=f'-c role={role}'))}")
        assert "sqft" in found.out and "zip" not in found.out
    finally:
        sql.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_errors_are_short_and_in_the_spelling_of_the_shell(shell, homes):
    for line, status, says in [
        ("create m --table houses --features sqft --target beds", 1, "--task classification or --task regression"),
        ("load houses.csv", 1, "Pass --replace or --append,"),
        ("predict homes beds= sqft=1 city=Oslo", 1, "--missing impute"),
        ("load houses.csv --table other --key beds", 1, "with --key"),
        ("predict homes beds=3", 1, "sqft"),
        ("predict homes absent.csv", 1, "no file"),
        ("predict homes --into prices", 1, "--table"),
        ("neighbors homes {beds:3}", 1, "not JSON"),
        ("similar homes 1 --filter city=Oslo --filter city=York", 1, "twice"),
        ("status postgresql://me:secret@host/db", 1, "me:***@"),
        ("similar homes 1 --k many", 2, "--k"),
        ("similr", 2, "similar"),
    ]:
        printed = shell(line, status)
        assert says in printed.err and printed.out == "" and len(printed.err.splitlines()) <= 2


@pytest.mark.parametrize(
    ("text", "hints"),
    [
        ("a,b\n1,01/02/2024\n", ["--date-order dmy", "--date-order mdy"]),
        ("a;b\nx;1.234\n", ["--decimal '.'", "--decimal ','"]),
        ("a,b c\nx,1.5\ny,007\n", ["--types 'b c=text'", "--types 'b c=number'"]),
        ('a,"b=1, {c}"\nx,1.5\ny,007\n', ["""--types '{"b=1, {c}": "text"}'"""]),
        ("5.1,3.5\n4.9,3.0\n", ["--header 1", "--header 0"]),
        ("a,b\nNA,1\n2,not measured\n", ["--na-values 'NA,not measured'"]),
        ('a,b\nx,1\ny,"it\'s, -"\n', ["""--na-values '["it'"'"'s, -"]'"""]),
        ("group outcome\ncontrol died\n", ["--separator ','", "--separator space"]),
        ("Who,,Size,\na,b,c,d\n1,2,3,4\n", ["--header 2"]),
        ("a,b\nx,1\ny,2\nTotal,3\n", ["--footer 1", "--footer 0"]),
    ],
)
def test_hints_can_be_followed_as_printed(shell, text, hints):
    Path("odd.csv").write_text(text)
    refusal = shell("load odd.csv", 1).err
    for hint in hints:
        assert hint in refusal
        shell(f"load odd.csv --replace {hint}")


def test_a_users_text_is_never_taken_for_an_option(shell):
    Path("odd.csv").write_text("id\nk=3 {}\nk=3 {}\n")
    assert "holds 'k=3 {}', a duplicate of line 2. Name another column with --key," in shell("load odd.csv", 1).err


def test_an_error_keeps_its_options_between_processes():
    error = pickle.loads(pickle.dumps(knn_pg.InvalidInput("Rows lack {x}.", "Pass {}.", Option("missing", "skip"))))
    assert str(error) == "Rows lack {x}. Pass missing='skip'."
    assert error.worded(as_flag) == "Rows lack {x}. Pass --missing skip."


def test_commas_stay_inside_quotes_and_named_values():
    assert parsing.items(['"size, m2",beds', "age"]) == ["size, m2", "beds", "age"]
    assert parsing.mapping(["city=Washington, DC,beds=3"]) == {"city": "Washington, DC", "beds": "3"}


def test_a_closed_pipe_ends_quietly(homes):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*KNN_PG, "similar", "homes", "1"], stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_ctrl_c_ends_quietly(shell):
    os.mkfifo("slow.csv")
    with subprocess.Popen([*KNN_PG, "load", "slow.csv"], stderr=subprocess.PIPE) as process:
        with open("slow.csv", "w"):  # Returns once the command is reading.
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_removing_the_schema_takes_models_only_when_told(shell, homes, sql):
    assert shell("install --print --dsn 'not a dsn'").out == script()
    assert "homes" in shell("install --remove", 1).err
    shell("install --remove --drop-models")
    assert sql.execute("SELECT to_regnamespace('knn'), count(*) FROM houses").fetchone() == (None, 60)
    shell("install")
    assert sql.execute("SELECT count(*) FROM knn.models").fetchone() == (0,)


def test_psql_gets_its_arguments_but_no_password_on_its_command_line(tmp_path):
    (psql := tmp_path / "psql").write_text('#!/bin/sh\necho "$@"\necho "$PGPASSWORD"\nexit 3\n')
    psql.chmod(0o755)
    line = [*KNN_PG, "psql", "-At", "--dsn", "postgresql://me:secret@/shop", "-1", "-c", "SELECT 1"]
    done = subprocess.run(line, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("--dbname=user=me dbname=shop -At -1 -c SELECT 1\nsecret\n", 3)


def test_commands_and_choices_complete():
    for words, expected in (("knn-pg sim", "similar"), ("knn-pg create m --metric man", "manhattan")):
        asked = {"_KNN_PG_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        assert subprocess.check_output(KNN_PG, env=os.environ | asked, text=True).split() == [expected]
