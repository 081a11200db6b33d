"""An argument that is nested too deeply, or contains itself, raises InvalidInput."""

import asyncio
import inspect
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from shop import FEATURES, ROW, stock

import knn_pg

pytestmark = pytest.mark.installed

DEPTH_ERROR = "nested more than 100 levels deep"


def nest(wrap, depth=5000):
    return reduce(lambda value, _: wrap(value), range(depth), {"size": 1})


def create_cycle():
    conditions = []
    conditions += [{"$or": conditions}, {"$and": conditions}]
    return {"$or": conditions}


NESTED_VALUES = {
    "mappings": lambda: nest(lambda value: {"$not": value}),
    "mappings and lists": lambda: nest(lambda value: {"$and": [value]}),
    "tuples": lambda: nest(lambda value: (value,)),
    "cycle": create_cycle,
}


@pytest.fixture
def model(db, sql):
    stock(sql, 30)
    return db.create_model("m", "items", FEATURES, "rating")


@pytest.mark.parametrize("structure", NESTED_VALUES)
def test_every_argument_of_every_method_is_checked(db, model, structure):
    value, checked_methods = NESTED_VALUES[structure](), set()
    for owner in (db, model):
        for method_name, function in inspect.getmembers_static(type(owner), inspect.isfunction):
            if method_name[0] != "_" and hasattr(function, "__wrapped__"):
                for name in list(inspect.signature(function).parameters)[1:]:
                    with pytest.raises(knn_pg.InvalidInput, match=f"^{name} is {DEPTH_ERROR}"):
                        getattr(owner, method_name)(**{name: value})
                    checked_methods.add(method_name)
    assert {
        "similar",
        "predict",
        "create_model",
        "load",
        "tune",
        "neighbors_table",
        "select_similar",
    } <= checked_methods


@pytest.mark.parametrize("structure", NESTED_VALUES)
def test_positional_and_async_arguments_are_checked(dsn, model, structure):
    value = NESTED_VALUES[structure]()

    async def search():
        async with await knn_pg.aio.connect(dsn) as database:
            await (await database.model("m")).similar(1, filter=value)

    for call in (lambda: model.neighbors(value), lambda: model.select_similar(value), lambda: asyncio.run(search())):
        with pytest.raises(knn_pg.InvalidInput, match=DEPTH_ERROR):
            call()


@pytest.mark.parametrize("structure", NESTED_VALUES)
def test_nesting_inside_iterators_vectors_arrays_and_frames_is_rejected(db, model, structure):
    cells = np.empty(1, object)
    cells[0] = value = NESTED_VALUES[structure]()
    frame = pd.DataFrame({"price": cells, "size": [1]})
    for call in (
        lambda: model.similar(1, filter=nest(lambda condition: {"$and": iter([condition])})),
        lambda: model.similar(1, among=cells),
        lambda: model.neighbors([1.5, value]),
        lambda: model.neighbors(frame.iloc[0]),
        lambda: model.predict(frame),
        lambda: model.predict_file(frame),
        lambda: db.load(frame, "nested"),
    ):
        with pytest.raises(knn_pg.InvalidInput, match=DEPTH_ERROR):
            call()


def test_filter_at_the_depth_limit_of_sql_is_accepted(model):
    negated = nest(lambda value: {"$not": value}, 38)
    assert model.neighbors(ROW, filter=negated) == model.neighbors(ROW, filter={"size": 1}) != []
