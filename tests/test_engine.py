"""The in-process search, with and without its kernels, against the reference."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import cKDTree
from tables import DIMS, KINDS, METRICS, SHAPES, as_rows, make_table, rows_of

import knn_pg
from knn_pg._engine.index import Index
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._recipe.recipe import SCALINGS, Feature, Recipe
from knn_pg.reference import Reference


def plain_index(x):
    recipe = Recipe(tuple(Feature(f"x{j}", scaling="none") for j in range(x.shape[1])))
    return Index(Space.fit(recipe, Rows.of(x)), Rows.of(x))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(("metric", "p"), METRICS)
@pytest.mark.parametrize("shape", SHAPES)
def test_search_equals_the_reference(shape, metric, p, compiled, monkeypatch):
    monkeypatch.setattr(Index, "_is_small", lambda *_: not compiled)
    rng = np.random.default_rng([len(shape), len(metric), int(p or 0)])
    table, queries = make_table(shape, rng, 1200), make_table(shape, rng, 8)
    plain = [name for name, each in SCALINGS.items() if not each.learned]
    scaling, weights = str(rng.choice(plain)), {name: float(rng.choice([0.5, 1, 3])) for name in table}
    features = tuple(
        Feature(n, kind=KINDS.get(n, "number"), dims=DIMS.get(n, 1), scaling=scaling, weight=weights[n]) for n in table
    )
    space = Space.fit(Recipe(features, metric=metric, p=p, missing="impute"), as_rows(table))
    index = Index(space, space.prepare(as_rows(table)))
    reference = Reference(
        table, range(1200), metric=metric, p=p, scaling=scaling, feature_weights=weights, missing="impute"
    )
    allowed = rng.random(1200) < 0.5
    everyone = index.search(space.prepare(as_rows(queries)), 7)
    some = index.search(space.prepare(as_rows(queries)), 40, allowed)
    for i, query in enumerate(rows_of(queries)):
        ranking = reference.neighbors(query, 1200)
        assert list(zip(everyone.positions[i], everyone.distances[i], strict=True)) == ranking[:7]
        expected = [pair for pair in ranking if allowed[pair[0]]][:40]
        assert list(zip(some.positions[i], some.distances[i], strict=True)) == expected


@pytest.mark.parametrize(("rows", "dims", "k"), [(70_000, 3, 300), (30_000, 24, 10), (6_000, 200, 5)])
def test_deep_trees_and_sweeps_agree_with_scipy(rows, dims, k):
    rng = np.random.default_rng(dims)
    x, queries = rng.normal(size=(rows, dims)), rng.normal(size=(600, dims))
    found = plain_index(x).search(Rows.of(queries), k)
    np.testing.assert_allclose(found.distances, cKDTree(x).query(queries, k)[0], rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_long_rows_of_very_unequal_lengths_are_ranked_exactly(unit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1530, 70)) * unit * rng.choice([1e-5, 1, 1, 1, 30, 1e5], (1530, 1))
    x[::3] = x[0] + 1e-5 * x[::3]  # Nearer to each other than a step of the grid.
    index = plain_index(x[30:])
    index._compiled()
    found = index.search(Rows.of(x[:30]), 20)
    np.testing.assert_allclose(found.distances, cKDTree(x[30:]).query(x[:30], 20)[0], rtol=1e-6)


def test_values_beyond_float32_are_still_ranked_exactly():
    x = np.random.default_rng(0).normal(size=(3000, 2)) * np.array([1e25, 1e-30])
    x[::2, 0] = 0
    index = plain_index(x)
    index._compiled()
    reference = Reference({"a": x[:, 0], "b": x[:, 1]}, range(3000), scaling="none")
    for (a, b), positions in zip(x[:6], index.search(Rows.of(x[:6]), 5).positions, strict=True):
        assert list(positions) == [key for key, _ in reference.neighbors({"a": a, "b": b})]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_threads_and_forked_children_get_the_same_answers():
    x = np.random.default_rng(0).normal(size=(20_000, 4))
    index = plain_index(x)
    expected = index.search(Rows.of(x[:5000]), 3).positions

    def agrees(_=None):
        return np.array_equal(index.search(Rows.of(x[:5000]), 3).positions, expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(8)))
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(0 if agrees() else 1))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_kernels_compile_where_no_folder_is_writable(tmp_path):
    shutil.copytree(Path(knn_pg.__file__).parent, tmp_path / "knn_pg", ignore=lambda *_: ["__pycache__"])
    (tmp_path / "knn_pg/_engine/__pycache__").write_text("A file in the folder's place stops even root.")
    script = "from knn_pg._engine.tree import *; x = np.eye(2, dtype='f'); print(Tree.build(x, x, np.r_[:2], 0).levels)"
    environment = {"HOME": "/dev/null", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"[0 1]", done.stderr
