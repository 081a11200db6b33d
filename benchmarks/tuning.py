"""Choosing k, and the drop-in estimators, against scikit-learn."""

import numpy as np
import sklearn.neighbors
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_pg
from benchmarks import data
from benchmarks.harness import once, repeated, report, state

IRIS = """
from sklearn.datasets import load_iris
from {} import KNeighborsClassifier
x, y = load_iris(return_X_y=True)
KNeighborsClassifier().fit(x, y).predict(x)
"""


def run(bench):
    for name in ("diamonds", "weather", "movies"):
        split = data.table(name)
        labels = np.unique(split.labels, return_inverse=True)[1]  # Numbers are scikit-learn's quickest labels.
        model = bench.db.create_model(name, name, bench.load(name, split.x, label=split.labels), "label")
        model.tune(k=[1])
        ours, tuning = repeated(lambda name=name: knn_pg.connect(bench.sql).model(name).tune(k=range(1, 31), cv=5))
        grid = GridSearchCV(
            make_pipeline(StandardScaler(), sklearn.neighbors.KNeighborsClassifier()),
            {"kneighborsclassifier__n_neighbors": range(1, 31)},
            cv=StratifiedKFold(5, shuffle=True, random_state=0),
            scoring="balanced_accuracy",
            n_jobs=-1,
            refit=False,
        )
        theirs, _ = once(lambda grid=grid, split=split, labels=labels: grid.fit(split.x, labels))
        gap = np.abs(grid.cv_results_["mean_test_score"] - [row["score"] for row in tuning.results]).max()
        assert gap < 0.01, gap  # These tables have ties, which scikit-learn breaks as its tree happens to.
        report(f"{name}, tune over 30 k, reading included (scores within {gap:.1g})", ours, "GridSearchCV", theirs, 30)

    for name, rows in (("diamonds", 20_000), ("movies", 20_000), ("flights", 20_000), ("flights", 300_000)):
        (x, queries), labels = data.table(name).scaled(), data.table(name).labels[:rows]
        x, queries = x[:rows], queries[: rows // 4]
        times, predictions = zip(
            *(
                repeated(lambda module=module: module.KNeighborsClassifier(n_jobs=-1).fit(x, labels).predict(queries))  # noqa: B023
                for module in (knn_pg, sklearn.neighbors)
            ),
            strict=True,
        )
        assert np.mean(predictions[0] == predictions[1]) > 0.97
        report(f"{name}, fit on {rows:,} and predict {len(queries):,}", times[0], "scikit-learn", times[1], 2)

    ours, theirs = (
        repeated(lambda m=m: bench.in_new_process(IRIS.format(m)))[0] for m in ("knn_pg", "sklearn.neighbors")
    )
    report("iris, fit and predict in a new process", ours, "scikit-learn", theirs)
    bench.in_new_process(IRIS.format("knn_pg") + "import sys; assert 'numba' not in sys.modules")
    state("iris, compiler loaded", "no", "no")
