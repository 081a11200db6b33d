"""How results read in a terminal, a notebook and JSON."""

import json
import math
import pickle
import subprocess
import sys
from dataclasses import replace
from datetime import date
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

from knn_pg.errors import KnnError
from knn_pg.results import Evaluation, Explanation, Neighbor, Tuning, Voter
from knn_pg.results.display import render

ODD = "[red]<b>x</b>\x1b[2J\n\u202e"

EVALUATION = Evaluation(
    task="classification",
    rows=4,
    scored=4,
    cv="leave-one-out",
    scores={"accuracy": 0.75},
    baseline={"accuracy": 0.5},
    std={"accuracy": math.nan},
    labels=[ODD, "b"],
    report={label: {"precision": 1.0, "recall": 0.5, "f1": 0.6, "support": 2} for label in (ODD, "b")},
    confusion_matrix=[[1, 1], [0, 2]],
)
TUNING = Tuning(
    best_params={"k": 3, "scaling": {ODD: "log"}},
    best_score=1.0,
    scoring="mae",
    results=[
        {"k": k, "scaling": {ODD: "log"}, "score": score, "std": 0.5, "rank": int(score)}
        for k, score in [(1, 3.0), (3, 1.0), (5, 2.0)]
    ],
    rows=9,
    scored=9,
    cv="3-fold cross-validation",
    notes=[ODD],
)
VOTER = Voter(key=7, distance=0.25, target="flat", vote=1.0, row={"sqft": 1900.0, "city": ODD})
EXPLANATION = Explanation(
    prediction="flat",
    query={"sqft": 2000, "city": "Oslo"},
    neighbors=[VOTER],
    votes={"flat": 1.0},
    shares={"sqft": 0.2, "city": 0.8},
)
RESULTS = pytest.mark.parametrize("result", [EVALUATION, TUNING, EXPLANATION], ids=type)


def test_a_table_lines_up_wide_characters_and_numbers():
    assert render(["city", "n"], [("東京", 1.23456), ("Ås", None), ("Oslo!", 1234567.0)], "Cities").split("\n") == [
        "Cities",
        "city         n",
        "-----  -------",
        "東京     1.235",
        "Ås",
        "Oslo!  1234567",
    ]


@RESULTS
def test_cell_text_stays_text(result):
    assert r"[red]<b>x</b>\x1b[2J\n\u202e" in str(result)
    assert "&lt;b&gt;x" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert not {"\x1b", "\u202e"} & set(repr(result) + result._repr_html_())


@RESULTS
def test_results_survive_json_and_pickle(result):
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_database_and_numpy_values_become_json():
    row = {"day": date(2020, 1, 2), "v": np.array([1.0, np.inf])}
    assert Neighbor(UUID(int=0), np.float32(0.5), Decimal("1.10"), row).to_dict() == {
        "key": "00000000-0000-0000-0000-000000000000",
        "distance": 0.5,
        "target": "1.10",
        "row": {"day": "2020-01-02", "v": [1.0, None]},
    }


def test_scores_are_attributes_and_print_beside_the_baseline():
    assert EVALUATION.accuracy == EVALUATION.scores["accuracy"]
    assert not hasattr(EVALUATION, "mae")
    assert ["accuracy", "0.75", "0.5"] in [line.split() for line in str(EVALUATION).splitlines()]


def test_an_explanation_reads_with_one_target_none_or_several():
    lines = [line.split() for line in str(EXPLANATION).splitlines()]
    assert ["Prediction:", "flat"] in lines
    assert ["city", "Oslo", "80%"] in lines
    bare = replace(EXPLANATION, prediction=None, votes=None, neighbors=[replace(VOTER, target=None)])
    assert not {"Prediction:", "target", "vote"} & set(str(bare).split())
    several = replace(EXPLANATION, prediction={"a": 1, "b": "x"}, votes={"a": {1: 1.0}, "b": {"x": 1.0}})
    assert "Prediction: a = 1, b = x" in str(several)
    assert "Votes on b" in str(several)


def test_the_plot_shows_each_score_its_spread_and_the_best(tmp_path):
    (axes,) = TUNING.plot(tmp_path / "k.png").axes
    curve, best = axes.lines
    assert curve.get_xydata().tolist() == [[1, 3], [3, 1], [5, 2]]
    assert best.get_xydata().tolist() == [[3, 1]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 3.5
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")


def test_plotting_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(KnnError, match=r"knn-pg\[plot\]"):
        TUNING.plot()


def test_importing_results_loads_no_heavy_library():
    script = "import sys, knn_pg.results; print({'numpy', 'rich', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"set()"


def test_explanation_prints_only_the_first_of_many_tied_rows(db, sql):
    sql.execute("CREATE TABLE tied (id int PRIMARY KEY, plan text, price float8)")
    sql.execute("INSERT INTO tied SELECT i, 'a', i FROM generate_series(1, 300) i")
    explanation = db.create_model("tied", "tied", ["plan"], "price").explain({"plan": "a"})
    assert len(explanation.neighbors) == 300
    assert "250 more rows are in .neighbors." in str(explanation)
    assert len(str(explanation).splitlines()) < 70
