"""A type checker, `inspect` and `help` see the API as a user gets it."""

import asyncio
import importlib
import inspect
import os
import pydoc
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from matplotlib.figure import Figure
from shop import FEATURES, stock

import knn_pg
from knn_pg import aio

CLASSES = [knn_pg.Database, knn_pg.Model, aio.AsyncDatabase, aio.AsyncModel]

# Under --strict an ignore that silences nothing is itself an error, so each marks a line that must be refused.
PROGRAM = """
import asyncio
from pathlib import Path
from typing import Any, assert_type

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import knn_pg
from knn_pg import Neighbor, aio


class Base(DeclarativeBase): ...


class House(Base):
    id: Mapped[int] = mapped_column(primary_key=True)
    sqft: Mapped[float]


def blocking(db: knn_pg.Database, model: knn_pg.Model, metric: knn_pg.Metric, names: list[str]) -> None:
    assert_type(knn_pg.connect(), knn_pg.Database)
    assert_type(db.model("m"), knn_pg.Model)
    assert_type(db.models(), list[str])
    assert_type(db.load(Path("a.csv"), separator=";", decimal=",", types={"zip": "text"}).rows, int)
    assert_type(db.create_model("m", "t", names, "y", k="auto", metric=metric, scaling={"a": "log"}), knn_pg.Model)
    db.create_model("m", House, [House.sqft, "beds"], key=House.id, weights="distance", missing="skip")
    assert_type(model.similar(42, among=select(House.id), exclude={3}, columns="*"), list[Neighbor])
    assert_type(model.neighbors({"a": 1}, among=np.arange(3), columns=names), list[Neighbor])
    assert_type(model.predict([[1]]), np.ndarray)
    assert_type(model.classes, np.ndarray | Any)
    assert_type(model.evaluate("loo"), knn_pg.Evaluation)
    assert_type(model.tune(range(1, 9), metric=["cosine", "manhattan"], scaling=["log", {"a": "none"}]), knn_pg.Tuning)
    assert_type(knn_pg.Model.status(model), knn_pg.Status)
    assert_type(db.close(), None)

    knn_pg.conect()  # type: ignore[attr-defined]
    model.simliar(42)  # type: ignore[attr-defined]
    model.similar(42, k="3")  # type: ignore[arg-type]
    db.load("a.csv", seperator=";")  # type: ignore[call-arg]
    db.load("a.csv", date_order="nope")  # type: ignore[arg-type]
    db.create_model("m", "t", names, metric="nope")  # type: ignore[arg-type]
    db.create_model("m", "t", names, weights="nope")  # type: ignore[arg-type]
    db.create_model("m", "t", names, scaling="nope")  # type: ignore[arg-type]
    db.create_model("m", "t", names, scaling={"a": "nope"})  # type: ignore[dict-item]
    db.create_model("m", "t", names, task="nope")  # type: ignore[arg-type]
    db.create_model("m", "t", names, missing="nope")  # type: ignore[arg-type]
    model.tune(metric="nope")  # type: ignore[arg-type]
    model.tune(weights="nope")  # type: ignore[arg-type]
    model.tune(scaling="nope")  # type: ignore[arg-type]
    model.tune(metric=["cosine", "nope"])  # type: ignore[list-item]
    model.evaluate("nope")  # type: ignore[arg-type]


async def awaited(db: aio.AsyncDatabase, model: aio.AsyncModel) -> None:
    assert_type(await knn_pg.aio.connect(), aio.AsyncDatabase)
    assert_type(await db.model("m"), aio.AsyncModel)
    assert_type(await db.create_model("m", "t", ["a"]), aio.AsyncModel)
    assert_type(await model.similar(42), list[Neighbor])
    assert_type(asyncio.create_task(model.similar(42)), asyncio.Task[list[Neighbor]])
    assert_type(await model.classes, np.ndarray | Any)
    assert_type(model.features, list[str])
    assert_type(await db.close(), None)

    model.refresh()  # type: ignore[unused-coroutine]
    db.close()  # type: ignore[unused-coroutine]
    await db.create_model("m", "t", ["a"], metric="nope")  # type: ignore[arg-type]
    mistaken: knn_pg.Model = model  # type: ignore[assignment]
"""


def test_mypy_accepts_what_is_right_and_refuses_what_is_wrong(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = os.environ | {"MYPYPATH": str(Path(knn_pg.__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("cls", CLASSES)
def test_help_shows_no_machinery(cls):
    shown = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    own = shown[: shown.index("inherited from")]
    assert not re.search(r"Steps|Generator|_Definition|\*args|\*\*kwargs|-> M\b", own)
    assert re.search(r"similar\([\s|]*self,[\s|]*key" if "Model" in cls.__name__ else "date_order", own)


def test_signatures_give_the_result_and_say_what_is_awaited():
    for database, model in ((knn_pg.Database, knn_pg.Model), (aio.AsyncDatabase, aio.AsyncModel)):
        assert inspect.signature(model.similar).return_annotation == list[knn_pg.Neighbor]
        assert inspect.signature(database.create_model).return_annotation is model
        assert inspect.signature(database.load).parameters["separator"].kind is inspect.Parameter.KEYWORD_ONLY
        for method in (model.similar, database.load, database.close):
            assert inspect.iscoroutinefunction(method) == (model is aio.AsyncModel)
        assert not inspect.iscoroutinefunction(model.select_similar)


@pytest.mark.parametrize("module", ["knn_pg", "knn_pg.aio", "knn_pg.langchain", "knn_pg.alembic"])
def test_every_public_signature_can_be_read_at_run_time(module):
    module = importlib.import_module(module)
    public = [getattr(module, name) for name in getattr(module, "__all__", dir(module)) if name[0] != "_"]
    members = [each for owner in filter(inspect.isclass, public) for _, each in inspect.getmembers_static(owner)]
    ours = [each for each in public + members if inspect.isfunction(each) and each.__module__.startswith("knn_pg")]
    assert [inspect.signature(each) for each in ours]


def get_public_methods(cls):
    members = {name: getattr(member, "fget", member) for name, member in inspect.getmembers_static(cls)}
    return {name: member for name, member in members.items() if name[0] != "_" and inspect.isfunction(member)}


@pytest.mark.parametrize("cls", CLASSES)
def test_get_type_hints_resolves_every_public_method(cls):
    hints = {name: typing.get_type_hints(method) for name, method in get_public_methods(cls).items()}
    assert all("return" in method_hints for method_hints in hints.values())
    if "predict" in hints:
        assert hints["predict"]["return"] is np.ndarray


def test_get_type_hints_resolves_every_method_of_a_result():
    exports = [getattr(knn_pg, name) for name in knn_pg.__all__]
    classes = [each for each in exports if inspect.isclass(each) and each.__module__.startswith("knn_pg.results")]
    hints = {each: typing.get_type_hints(each) for cls in classes for each in get_public_methods(cls).values()}
    assert hints[knn_pg.Shapes.plot]["return"] is hints[knn_pg.Tuning.plot]["return"] is Figure


@pytest.mark.parametrize("cls", CLASSES)
def test_every_public_method_has_a_tool_schema(cls):
    instance = object.__new__(cls)
    for name in get_public_methods(cls):
        if not isinstance(inspect.getattr_static(cls, name), property):
            method = getattr(instance, name)
            schema = convert_to_openai_tool(StructuredTool.from_function(method))["function"]["parameters"]
            parameters = inspect.signature(method).parameters.values()
            assert {each.name for each in parameters if each.kind != each.VAR_KEYWORD} <= set(schema["properties"])


def test_structured_tool_returns_the_result_of_the_method(db, sql):
    stock(sql)
    model = db.create_model("m", "items", FEATURES)
    arguments = {"key": 3, "k": 2, "filter": {"size": {"gt": 1}}, "exclude": [4], "columns": ["kind"], "unlike": [9]}
    assert StructuredTool.from_function(model.similar).invoke(arguments) == model.similar(**arguments) != []


def test_models_are_instances_of_their_public_classes(db, dsn, sql):
    async def found():
        async with await aio.connect(dsn) as awaited:
            return await awaited.model("m")

    sql.execute(
        "CREATE TABLE t AS SELECT i AS id, i AS x FROM generate_series(1, 9) i; ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    assert isinstance(db.create_model("m", "t", ["x"]), knn_pg.Model)
    assert isinstance(asyncio.run(found()), aio.AsyncModel)


def test_every_exported_name_exists():
    assert all(getattr(knn_pg, name) for name in knn_pg.__all__)
