"""knn-pg-client answers as the complete package does, with psycopg alone, and names the install for all else."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from shop import FEATURES, ROW, stock

ROOT = Path(__file__).parents[1]

CALLS = """[
    kinds.neighbors(row, 3, columns=["kind"]), kinds.similar(3, filter={"kind": "東京"}), db.models(),
    kinds.predict([row]), kinds.predict(row, 1, exclude=[3]), kinds.predict([[12.5, 3]], among=[]), kinds.classes,
    kinds.predict_proba([row], among=[1, 4, 5]), kinds.predict_proba([row], probability_of="café"),
    kinds.predict_proba([row], among=[]), ratings.predict([row], filter={"size": {"gt": 3}}),
    ratings.predict([row], among=[]), both.predict([row]), both.predict_proba([row]), both.classes,
    repr(kinds.status()), kinds.export(), db.upgrade(), db.maintain(),
]"""
PROGRAM = f"""
import asyncio, json, sys
import knn_pg

db, row = knn_pg.connect(sys.argv[1]), {ROW}
kinds, ratings, both = map(db.model, ["kinds", "ratings", "both"])
print(json.dumps({CALLS}))

async def awaited():
    model = await (await knn_pg.aio.connect(sys.argv[1])).model("kinds")
    return await model.similar(1), await model.predict([row]), (await model.status()).rows
assert asyncio.run(awaited()) == (kinds.similar(1), kinds.predict([row]), 120)

for call in '''
    kinds.predict([row] * 2); kinds.kneighbors([row]); kinds.explain(row); kinds.transform([row]); kinds.shapes()
    ratings.predict_interval([row]); kinds.evaluate(); kinds.tune(); kinds.refresh(); kinds.outliers_table("odd")
    kinds.predict_table("items", "guesses"); db.create_model("m", "items", ["price"]); db.load("a.csv")
    kinds.predict_file("a.csv"); import knn_pg.langchain
    knn_pg.embedded(); knn_pg.KNeighborsClassifier; import knn_pg.estimators; from knn_pg import reference
'''.strip().replace("\\n", ";").split(";"):
    try:
        exec(call.strip())
    except knn_pg.NotInstalled as error:
        assert "complete package, knn-pg." in str(error) and "pip install" in str(error)
    else:
        sys.exit(call)

for call in (lambda: kinds.select_similar(1), lambda: kinds.select_neighbors(row)):
    try:
        sys.exit(str(call()))
    except knn_pg.NotInstalled as error:
        assert "pip install sqlalchemy" in str(error)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with psycopg and the client's wheel, which was built from its sdist."""
    folder = tmp_path_factory.mktemp("client")
    (sdist,) = SdistBuilder(str(ROOT / "client")).build(directory=str(folder))
    subprocess.run([sys.executable, "-m", "tarfile", "-e", sdist], cwd=folder, check=True)
    (wheel,) = WheelBuilder(sdist.removesuffix(".tar.gz")).build(directory=str(folder), versions=["standard"])
    shutil.unpack_archive(wheel, folder / "site", "zip")
    for needed in map(distribution, ("psycopg", "psycopg-binary", "typing-extensions")):
        for top in {file.parts[0] for file in needed.files} - {"__pycache__"}:
            (folder / "site" / top).symlink_to(needed.locate_file(top))
    return folder / "site"


def python_in(site, *arguments):
    environment = {name: each for name, each in os.environ.items() if name != "KNN_PG_HOME"}  # As users have it.
    return subprocess.run(
        [sys.executable, "-S", "-E", *arguments], cwd=site, env=environment, capture_output=True, text=True
    )


def flat(value):
    nested = isinstance(value, list | tuple | np.ndarray)
    return ["[", *(leaf for each in value for leaf in flat(each)), "]"] if nested else [value]


def test_it_answers_as_the_complete_package_does_and_names_that_for_the_rest(site, dsn, sql, db):
    stock(sql)
    kinds = db.create_model("kinds", "items", FEATURES, "kind", weights="distance")
    ratings = db.create_model("ratings", "items", FEATURES, "rating", weights="kernel")
    both = db.create_model("both", "items", ["price"], ["kind", "size"], task="classification")
    ran = python_in(site, "-c", PROGRAM, dsn)
    assert ran.returncode == 0, ran.stderr
    wanted = eval(CALLS, {"db": db, "row": ROW, "kinds": kinds, "ratings": ratings, "both": both})
    close = [pytest.approx(each, rel=1e-12, nan_ok=True) if isinstance(each, float) else each for each in flat(wanted)]
    assert flat(json.loads(ran.stdout)) == close


RESOLVE_ANNOTATIONS = """
import inspect, typing
import knn_pg

def resolve_hint(hint):
    for nested_hint in (hint.__value__,) if hasattr(hint, "__value__") else typing.get_args(hint):
        resolve_hint(nested_hint)

for cls in knn_pg.Database, knn_pg.Model, knn_pg.aio.AsyncDatabase, knn_pg.aio.AsyncModel:
    for name, member in inspect.getmembers_static(cls):
        if name[0] != "_" and inspect.isfunction(method := getattr(member, "fget", member)):
            for hint in typing.get_type_hints(method).values():
                resolve_hint(hint)
print(typing.get_type_hints(knn_pg.Model.similar)["return"] == list[knn_pg.Neighbor])
"""


def test_annotations_resolve_without_the_optional_libraries(site):
    process = python_in(site, "-c", RESOLVE_ANNOTATIONS)
    assert process.stdout == "True\n", process.stderr


def test_the_command_names_the_complete_package(site):
    ran = python_in(site, "-m", "knn_pg", "status")
    assert ran.returncode == 1 and ran.stderr.startswith("Error: This needs the complete package, knn-pg.")


def test_the_two_share_no_file_and_the_complete_one_wins(site, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as complete:
        assert not any((site / name).exists() for name in complete.namelist())
        complete.extractall(shutil.copytree(site, tmp_path / "both", symlinks=True))
    found = python_in(tmp_path / "both", "-c", "import knn_pg; print(knn_pg.__file__)").stdout
    assert Path(found.strip()).resolve() == (tmp_path / "both/knn_pg/__init__.py").resolve()


def test_it_is_small_and_keeps_step_with_the_complete_package(site):
    client, complete = (
        tomllib.loads((each / "pyproject.toml").read_text())["project"] for each in (ROOT / "client", ROOT)
    )
    assert client["dependencies"] == [each for each in complete["dependencies"] if each.startswith("psycopg")]
    assert (client["version"], client["requires-python"]) == (complete["version"], complete["requires-python"])
    files = [file for top in site.iterdir() for file in top.resolve().rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 25e6
