"""How well `features="*", auto=True` predicts held-out rows, and how long it takes."""

import json
import warnings

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score, mean_absolute_error, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import data, raw_tables
from benchmarks.harness import each, once, report, spelled, state

PARTS = ("developed", "unseen", "plain", "valuation", "speed")


def run(bench, *parts):
    warnings.simplefilter("ignore")
    parts, scores = parts or PARTS, []
    for part, tables in (("developed", raw_tables.DEVELOPED_ON), ("unseen", raw_tables.UNSEEN)):
        if part in parts:
            scores += [compare(bench, name, make(), boosting_too=True) for name, make in tables.items()]
    if scores:
        ours, theirs = np.mean(scores, axis=0)
        versus(f"mean of those {len(scores)}", ours, "boosting", theirs, 0)
    for name, make in raw_tables.PLAIN.items() if "plain" in parts else ():
        compare(bench, name, make(), boosting_too=False)
    if "valuation" in parts:
        valuation(bench)
    if "speed" in parts:
        speed(bench)


def versus(job, ours, peer, theirs, slack):
    verdict = "" if slack is None else f"{-slack:+g}" + " **missed**" * bool(ours < theirs - slack)
    print(f"| {job} | {ours:.3f} | {peer} | {theirs:.3f} | {ours - theirs:+.3f} | {verdict} |", flush=True)


def compare(bench, name, raw, boosting_too):
    """Over three folds: R2, AUC for two classes, and accuracy for more."""
    x, y, by_fold = raw.rows.drop(columns="target"), raw.rows.target, []
    labels = np.unique(y) if raw.classes else None
    for train, test in KFold(3, shuffle=True, random_state=0).split(x):
        bench.db.load(raw.rows.iloc[train].reset_index(drop=True), "t", replace=True)
        model = bench.db.create_model("m", "t", "*", "target", auto=True)
        peers = [fit(x.iloc[train], y.iloc[train], labels) for fit in (boosting, tuned_knn)]
        by_fold.append([score(each, x.iloc[test], y.iloc[test], labels) for each in (model, *peers)])
        model.drop()
    ours, boosted, plain = np.mean(by_fold, axis=0)
    versus(name, ours, "boosting", boosted, 0.04 if boosting_too else None)
    versus(name, ours, "tuned kNN", plain, 0.01)
    return ours, boosted


def score(model, x, y, labels):
    x = x if hasattr(model, "recipe") else as_categories(x)
    if labels is None:
        return r2_score(y, model.predict(x))
    if len(labels) == 2:
        return roc_auc_score(y == labels[1], model.predict_proba(x)[:, 1])
    return accuracy_score(y, model.predict(x))


def as_categories(x):
    return x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))


def boosting(x, y, labels):
    kind = HistGradientBoostingRegressor if labels is None else HistGradientBoostingClassifier
    return kind(random_state=0).fit(as_categories(x), y)


def tuned_knn(x, y, labels):
    encoding = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), make_column_selector(dtype_exclude="number")),
    )
    search = GridSearchCV(
        KNeighborsRegressor() if labels is None else KNeighborsClassifier(),
        {"n_neighbors": [1, 3, 5, 10, 20, 50], "weights": ["uniform", "distance"]},
        scoring="r2" if labels is None else "roc_auc" if len(labels) == 2 else "accuracy",
        cv=KFold(3, shuffle=True, random_state=0),
    )
    return make_pipeline(encoding, search).fit(as_categories(x), y)


def valuation(bench):
    """Both are fitted on the sales up to 2009. Ours then follows the table, as each later sale is added to it."""
    sales = data.frame("modeldata", "ames").drop(columns="rownames")
    sales["sold_on"] = pd.to_datetime({"year": sales.Year_Sold, "month": sales.Mo_Sold, "day": 1})
    past, new = (sales[(sales.Year_Sold == 2010) == wanted].reset_index(drop=True) for wanted in (False, True))
    bench.db.load(past, "sales")
    model = bench.db.create_model("sales", "sales", "*", "Sale_Price", before="sold_on", auto=True)
    low, high = model.predict_interval(new)  # Before those sales could help to calibrate it.
    bench.db.load(new, "sales", append=True)
    ours = mean_absolute_error(new.Sale_Price, model.predict(new))
    x, asked = (each.drop(columns=["Sale_Price", "sold_on"]) for each in (past, new))
    theirs = mean_absolute_error(new.Sale_Price, boosting(x, past.Sale_Price, None).predict(as_categories(asked)))
    verdict = "1.05x" + " **missed**" * (ours > 1.05 * theirs)
    figures = f"${ours:,.0f} | boosting | ${theirs:,.0f} | {ours / theirs:.3g}x"
    print(f"| Ames's 2010 sales, mean error | {figures} | {verdict} |")
    covered = new.Sale_Price.between(low, high).mean()
    state("their 90% intervals cover", f"{covered:.1%}", "87 to 93%", 0.87 <= covered <= 0.93)


def friedman(rows, seed=0):
    """Friedman's first problem: 5 features matter, two of them together, and 25 are noise."""
    x = np.random.default_rng(seed).random((rows, 31))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x[:, :30], y + stats.norm.ppf(x[:, 30])


def speed(bench):
    (x, y), (queries, actual), times = friedman(1_000_000), friedman(5000, seed=1), {}
    for rows in (1000, 50_000, 1_000_000):  # The first loads the libraries and the kernels.
        bench.load(f"t{rows}", x[:rows], y=y[:rows])
        times[rows], model = once(lambda n=rows: bench.db.create_model(f"m{n}", f"t{n}", "*", "y", auto=True))
    grid = {
        "learning_rate": stats.loguniform(0.03, 0.3),
        "max_leaf_nodes": [15, 31, 63],
        "min_samples_leaf": [10, 20, 50],
    }
    search = RandomizedSearchCV(HistGradientBoostingRegressor(), grid, n_iter=20, cv=5, n_jobs=-1, random_state=0)
    theirs = once(lambda: search.fit(x[:50_000], y[:50_000]))[0]
    report("auto=True on 50,000 x 30", times[50_000], "20 candidates of boosting, 5 folds", theirs, 5)
    ours = r2_score(actual, bench.db.model("m50000").predict(queries))
    versus("its R2", ours, "the best of those", r2_score(actual, search.predict(queries)), 0.04)
    growth = times[1_000_000] / times[50_000]
    state("auto=True on 1M x 30", f"{spelled(times[1_000_000])}: {growth:.2g} times as long", "3 times", growth <= 3)
    model.drop()
    for name, rows in (("50,000 x 30", None), *((n, raw_tables.DEVELOPED_ON[n]().rows) for n in _SEARCHED)):
        table, target, asked = "t50000", "y", [json.dumps(row) for row in queries[:300].tolist()]
        if rows is not None:
            table, target = bench.db.load(rows[300:].reset_index(drop=True), "real", replace=True).table, "target"
            asked = rows[:300].to_json(orient="records", lines=True).splitlines()
        spent = []
        for scaling in ("learned", "standard"):
            model = bench.db.create_model("m", table, "*", target, scaling=scaling, missing="impute")
            spent.append(each(bench.ours("m"), asked)[0])
            model.drop()
        report(f"{name}: a learned model's search", spent[0], "the plain one's", spent[1], spent[1] / (spent[1] + 2e-4))


_SEARCHED = ("diamonds", "credit_data", "ames, log price")
